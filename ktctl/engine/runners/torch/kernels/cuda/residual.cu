// The residual stream: its start, and sums into it. A block takes one token.
#include "common.cuh"

// A poll takes a microsecond or more. The host gives up before this and sets `abandoned`, unless it is
// blocked.
constexpr int kMaxPolls = 1 << 27;
enum { kWork = 1, kNothing };  // as in offload.h

// Also writes the cosine and sine by which each of the token's pairs is rotated, in every layer.
// With `follows` it embeds the next token instead: `following`'s, the batch's, or else the one just drawn.
extern "C" __global__ void embed(const Token* tokens, const Sequence* sequences, const int* last_drawn,
                                 const bf16* embeddings, int hidden, float scale, float* residual,
                                 const float* frequencies, int num_frequencies, float rope_scale,
                                 float2* rotations, int follows, const int* following) {
  await_previous_kernel();
  const Token token = tokens[blockIdx.x];
  const Sequence sequence = sequences[token.sequence];
  int id = token.id;
  if (following) {
    id = max(following[blockIdx.x], 0);
  } else if (follows && token.position >= 0) {
    id = blockIdx.x < sequence.last ? tokens[blockIdx.x + 1].id : sequence.sampler < 0 ? id : -1;
  }
  if (id < 0) id = last_drawn[sequence.sampler];
  for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x) {
    Quad values = {};
    if (token.position >= 0) values = load_quad(embeddings + u64(id) * hidden + column);
    for (float& value : values.at) value *= scale;
    store(residual + u64(blockIdx.x) * hidden + column, values);
  }
  for (int i = threadIdx.x; i < num_frequencies; i += blockDim.x) {
    const float angle = token.position * frequencies[i];
    rotations[blockIdx.x * num_frequencies + i] = {rope_scale * cosf(angle), rope_scale * sinf(angle)};
  }
}

__device__ inline void add(Quad& sum, float weight, const Quad& term) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] += weight * term.at[i];
}

// Adds whichever of these it is given: a product, perhaps under a sigmoid gate; the results of the experts
// that rank below `num_ranks` and are not left out of `slots`; and the CPU's, once `finished` is set. Given a
// `gain`, it then normalizes.
extern "C" __global__ void add_norm(float* residual, int accumulates, int hidden, float scale,
                                    const bf16* product, int product_stride, const float* gates,
                                    int gate_stride, const bf16* experts, const int* ranks,
                                    const float* routing, int top_k, int num_ranks, const int* slots,
                                    const int* has_cpu_work, const float* host_results, const int* finished,
                                    int* abandoned, const float* gain, float epsilon, bf16* outputs) {
  const u64 token = blockIdx.x;
  await_previous_kernel();
  const float product_weight = gates ? sigmoid(gates[token * gate_stride]) : 1;
  const bool from_host = host_results && (!has_cpu_work || *has_cpu_work) && ranks[token * top_k] >= 0;
  float host_weight = 1;
  if (from_host) {
    if (threadIdx.x == 0) {
      int polls = 0;
      while (!__ldcv(finished) && polls < kMaxPolls)
        polls = polls % 64 == 63 && __ldcv(abandoned) ? kMaxPolls : polls + 1;
      __threadfence_system();
      // Results that never came must not pass for an answer.
      if (polls == kMaxPolls) host_weight = infinity() - infinity(), *abandoned = 1;
    }
    __syncthreads();
  }
  residual += token * hidden;
  float squares = 0;
  for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x) {
    Quad values = {}, sum = {};
    if (accumulates) values = load<Quad>(residual + column);
    if (product) add(sum, product_weight, load_quad(product + token * product_stride + column));
    if (experts) {
#pragma unroll 4
      for (u64 pair = token * top_k; pair < (token + 1) * top_k; ++pair)
        if (unsigned(ranks[pair]) < unsigned(num_ranks) && (!slots || slots[ranks[pair]] >= 0))
          add(sum, routing[pair], load_quad(experts + pair * hidden + column));
    }
    if (from_host) {
      const float4 results = __ldcv(reinterpret_cast<const float4*>(host_results + token * hidden + column));
      add(sum, host_weight, {{results.x, results.y, results.z, results.w}});
    }
    add(values, scale, sum);
    store(residual + column, values);
    squares += sum_of_squares(values);
  }
  if (!gain) return;
  const float inverse = rsqrtf(block_reduce<Sum>(squares) / hidden + epsilon);
  for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x) {
    Quad values = load<Quad>(residual + column);
    const Quad gains = load<Quad>(gain + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] *= inverse * gains.at[i];
    store_quad(outputs + token * hidden + column, values);
  }
}

// Puts the norms of the residual stream and of `states` side by side, and clears the stream.
extern "C" __global__ void join_normed(float* residual, const bf16* states, int hidden,
                                       const float* residual_gain, const float* state_gain, float epsilon,
                                       bf16* outputs) {
  const u64 first = u64(blockIdx.x) * hidden;
  await_previous_kernel();
  for (int part = 0; part < 2; ++part) {
    const auto values_at = [&](int column) {
      return part ? load_quad(states + first + column) : load<Quad>(residual + first + column);
    };
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x)
      squares += sum_of_squares(values_at(column));
    const float inverse = rsqrtf(block_reduce<Sum>(squares) / hidden + epsilon);
    for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x) {
      Quad values = values_at(column);
      const Quad gains = load<Quad>((part ? state_gain : residual_gain) + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) values.at[i] *= inverse * gains.at[i];
      store_quad(outputs + 2 * first + part * hidden + column, values);
      store(residual + first + column, Quad{});
    }
  }
}

// Hands a layer's tokens to the CPU, in pinned memory, and then sets `requested`. See `gemv` for `squares`.
extern "C" __global__ void request_experts(const bf16* inputs, int hidden, const float* squares,
                                           int num_squares, float epsilon, const int* ranks,
                                           const float* routing, int top_k, int first_rank, const int* slots,
                                           const int* has_cpu_work, float* host_inputs, int* host_ids,
                                           float* host_routing, int* arrivals, int* requested,
                                           int* finished) {
  const u64 token = blockIdx.x;
  await_previous_kernel();
  if (has_cpu_work && !*has_cpu_work) {
    if (token == 0 && threadIdx.x == 0) *static_cast<volatile int*>(requested) = kNothing;
    return;
  }
  float inverse = 1;
  if (squares) {
    float sum = 0;
    for (int i = threadIdx.x % 32; i < num_squares; i += 32) sum += squares[token * num_squares + i];
    inverse = rsqrtf(warp_reduce<Sum>(sum) / hidden + epsilon);
  }
  for (u64 pair = token * top_k + threadIdx.x; pair < (token + 1) * top_k; pair += blockDim.x) {
    const int rank = ranks[pair];
    host_ids[pair] = rank < first_rank || (slots && slots[rank] >= 0) ? -1 : rank - first_rank;
    host_routing[pair] = routing[pair];
  }
  for (int column = 4 * threadIdx.x; column < hidden; column += 4 * blockDim.x) {
    Quad values = {};
    add(values, inverse, load_quad(inputs + token * hidden + column));
    store(host_inputs + token * hidden + column, values);
  }
  if (gridDim.x > 1) {
    __threadfence_system();
    if (!arrives_last(arrivals, gridDim.x)) return;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *static_cast<volatile int*>(finished) = 0;
    __threadfence_system();
    *static_cast<volatile int*>(requested) = kWork;
  }
}
