// Gated DeltaNet. `delta_step` runs each sequence's last SNAPSHOT_MARGIN tokens, one by one. The tokens
// before them go through `delta_convolve`, the chunked kernels of delta_chunks.py and `delta_gate`.
//
// A row of `inputs` is queries, keys and values (the convolution's channels), then z, b and a.
#include "common.cuh"

constexpr int kKeys = KEY_HEADS * KEY, kValues = VALUE_HEADS * VALUE, kChannels = 2 * kKeys + kValues;
constexpr int kGates = kChannels + kValues, kParts = 4, kOwnRows = KEY / kParts;
constexpr float kL2Epsilon = 1e-6f;

// A value head's first column in the outputs. A GGUF's may hold one of each key head's in turn.
__device__ inline int output_column(int head) {
  constexpr int kGroup = VALUE_HEADS / KEY_HEADS;
  return VALUE * (TILED_OUTPUT ? head % kGroup * KEY_HEADS + head / kGroup : head);
}

// The convolution's inputs for one sequence. Those of earlier passes are in a ring, by position, which has
// room for a pass to write its own while other blocks still read the old ones.
struct Window {
  const bf16* inputs;  // from the sequence's first token in the batch
  int stride, first_position;
  bf16* ring;

  __device__ bf16* in_ring(int token) const {
    return ring + (first_position + token + RING) % RING * kChannels;
  }

  // Null before the start of the sequence.
  __device__ const bf16* row(int token) const {
    return token >= 0 ? inputs + u64(token) * stride : first_position + token >= 0 ? in_ring(token) : nullptr;
  }
};

__device__ inline Window window_of(const Sequence& sequence, const Token* tokens, const bf16* inputs,
                                   int stride, bf16* rings) {
  return {inputs + u64(sequence.start) * stride, stride, tokens[sequence.start].position,
          rings + u64(sequence.state) * RING * kChannels};
}

__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float log_decay(const bf16* row, int head, float rate, float bias) {
  const float x = low(row[kGates + VALUE_HEADS + head]) + bias;
  return -rate * (x > 20 ? x : log1pf(__expf(x)));
}

// All that a token does to one head's state.
struct Update {
  float key[KEY], corrections[VALUE], decay;
};

__device__ inline void apply(float (&state)[kOwnRows], float decay, const float* key, float correction) {
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) state[i] = fmaf(key[i], correction, decay * state[i]);
}

// A block takes one value head of one sequence, and a thread a quarter of a column of its state.
// Given `updates`, it leaves those and the old state, in row 0, for `delta_roll_back`.
extern "C" __global__ void __launch_bounds__(kParts* VALUE)
    delta_step(const Token* tokens, const Sequence* sequences, const bf16* inputs, int stride,
               const float* taps, const float* rates, const float* rate_biases, const float* gain,
               float epsilon, float* states, bf16* rings, bf16* outputs, Update* updates) {
  constexpr int kInputs = 2 * KEY + VALUE;
  alignas(16) __shared__ float all_vectors[SNAPSHOT_MARGIN][kInputs];
  __shared__ float output_gates[SNAPSHOT_MARGIN][VALUE], betas[SNAPSHOT_MARGIN], decays[SNAPSHOT_MARGIN];
  __shared__ float column_sums[kParts][2][VALUE], dots[kParts][3];
  const Sequence sequence = sequences[blockIdx.y];
  if (!sequence.count) return await_previous_kernel();
  const int head = blockIdx.x, key_head = head / (VALUE_HEADS / KEY_HEADS);
  const int column = threadIdx.x % VALUE, part = threadIdx.x / VALUE;
  const int first = max(0, sequence.count - SNAPSHOT_MARGIN);
  const Window window = window_of(sequence, tokens, inputs, stride, rings);
  const auto channel_of = [&](int i) {
    return i < 2 * KEY ? i / KEY * kKeys + key_head * KEY + i % KEY : 2 * kKeys + head * VALUE + i - 2 * KEY;
  };
  float* stored =
      states + ((u64(sequence.state) * VALUE_HEADS + head) * KEY + part * kOwnRows) * VALUE + column;
  float state[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    state[i] = window.first_position + first ? __ldcg(stored + i * VALUE) : 0;
  const float rate = rates[head], rate_bias = rate_biases[head], own_gain = gain[column];
  await_previous_kernel();
  if (first) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) stored[kValues * KEY + i * VALUE] = state[i];
  }
  if (updates) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) states[(head * KEY + part * kOwnRows + i) * VALUE + column] = state[i];
  }

  // Every token's inputs are fetched at once, so that the loop below never waits for memory.
  const int count = sequence.count - first;
  for (int token = part; token < count; token += kParts) {
    const bf16* row = window.row(first + token);
    output_gates[token][column] = silu(low(row[kChannels + head * VALUE + column]));
    if (column == 0)
      betas[token] = sigmoid(low(row[kGates + head])),
      decays[token] = __expf(log_decay(row, head, rate, rate_bias));
  }
  for (int i = threadIdx.x; i < kInputs; i += blockDim.x) {
    const int channel = channel_of(i);
    float values[TAPS - 1 + SNAPSHOT_MARGIN], weights[TAPS];
#pragma unroll
    for (int at = 0; at < TAPS - 1 + SNAPSHOT_MARGIN; ++at) {
      const bf16* row = at < TAPS - 1 + count ? window.row(first + at - TAPS + 1) : nullptr;
      values[at] = row ? low(row[channel]) : 0;
    }
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) weights[tap] = taps[tap * kChannels + channel];
#pragma unroll
    for (int token = 0; token < SNAPSHOT_MARGIN; ++token) {
      if (token >= count) break;
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(values[token + tap], weights[tap], sum);
      all_vectors[token][i] = silu(sum);
    }
  }
  __syncthreads();

  for (int token = 0; token < count; ++token) {
    const float *vectors = all_vectors[token], decay = decays[token];
    const float *query = vectors + part * kOwnRows, *key = query + KEY;
    float recalled = 0, read = 0, key_key = 0, query_query = 0, query_key = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      recalled += state[i] * key[i];
      read += state[i] * query[i];
      key_key += key[i] * key[i];
      query_query += query[i] * query[i];
      query_key += query[i] * key[i];
    }
    column_sums[part][0][column] = recalled;
    column_sums[part][1][column] = read;
    if (column == 0) dots[part][0] = key_key, dots[part][1] = query_query, dots[part][2] = query_key;
    __syncthreads();
    recalled = read = key_key = query_query = query_key = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      recalled += column_sums[i][0][column];
      read += column_sums[i][1][column];
      key_key += dots[i][0], query_query += dots[i][1], query_key += dots[i][2];
    }
    // The L2 norms of key and query are applied to these sums, not to the vectors.
    const float key_norm = rsqrtf(key_key + kL2Epsilon);
    const float correction =
        key_norm * betas[token] * (vectors[2 * KEY + column] - decay * key_norm * recalled);
    apply(state, decay, key, correction);
    if (updates) {
      Update& update = updates[token * VALUE_HEADS + head];
      for (int i = threadIdx.x; i < KEY; i += blockDim.x) update.key[i] = vectors[KEY + i];
      if (part == 0) update.corrections[column] = correction;
      if (threadIdx.x == 0) update.decay = decay;
    }
    const float result = rsqrtf(KEY * (query_query + kL2Epsilon)) * (decay * read + query_key * correction);
    const float inverse = rsqrtf(block_reduce<Sum>(part == 0 ? result * result : 0) / VALUE + epsilon);
    if (part == 0)
      outputs[u64(sequence.start + first + token) * kValues + output_column(head) + column] =
          make_pair(result * inverse * own_gain * output_gates[token][column], 0);
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) stored[i * VALUE] = state[i];

  const bool owns_keys = head % (VALUE_HEADS / KEY_HEADS) == 0;
  for (int i = (owns_keys ? 0 : 2 * KEY) + threadIdx.x; i < 2 * KEY + VALUE; i += blockDim.x) {
    const int channel = channel_of(i);
    for (int token = first - TAPS + 1; first && token < first; ++token)
      if (const bf16* row = window.row(token))
        window.in_ring(token)[RING * kChannels + channel] = row[channel];
    for (int token = updates ? 0 : max(0, sequence.count - TAPS + 1); token < sequence.count; ++token)
      window.in_ring(token)[channel] = window.row(token)[channel];
  }
}

struct Layer {
  float* states;
  const Update* updates;
};

// As `delta_step`, but blockIdx.y counts layers. The convolution's ring goes by position, so it needs
// nothing.
extern "C" __global__ void __launch_bounds__(kParts* VALUE)
    delta_roll_back(const Layer* layers, int row, int kept) {
  const Layer layer = layers[blockIdx.y];
  const int head = blockIdx.x, column = threadIdx.x % VALUE, first = threadIdx.x / VALUE * kOwnRows;
  float *old = layer.states + (head * KEY + first) * VALUE + column, state[kOwnRows];
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) state[i] = old[i * VALUE];
  for (int token = 0; token < kept; ++token) {
    const Update& update = layer.updates[token * VALUE_HEADS + head];
    apply(state, update.decay, update.key + first, update.corrections[column]);
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) old[u64(row) * kValues * KEY + i * VALUE] = state[i];
}

__device__ inline bool is_chunked(const Token& token, const Sequence* sequences, int row) {
  const Sequence& sequence = sequences[token.sequence];
  return token.position >= 0 && row < sequence.start + sequence.count - SNAPSHOT_MARGIN;
}

// A warp takes one head of one token. It leaves normalized queries and keys, values, and each value head's
// beta and log decay.
extern "C" __global__ void delta_convolve(const Token* tokens, const Sequence* sequences, const bf16* inputs,
                                          int stride, const float* taps, const float* rates,
                                          const float* rate_biases, bf16* rings, bf16* convolved,
                                          float2* gates) {
  const int row = blockIdx.x, lane = threadIdx.x % 32,
            vector = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32;
  await_previous_kernel();
  if (vector >= 2 * KEY_HEADS + VALUE_HEADS || !is_chunked(tokens[row], sequences, row)) return;
  const Sequence sequence = sequences[tokens[row].sequence];
  const Window window = window_of(sequence, tokens, inputs, stride, rings);
  const int head = vector - 2 * KEY_HEADS, token = row - sequence.start;
  const int channel = (head < 0 ? vector * KEY : 2 * kKeys + head * VALUE) + 4 * lane;
  const bool present = 4 * lane < (head < 0 ? KEY : VALUE);
  Quad sums = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const bf16* earlier = window.row(token - TAPS + 1 + tap);
    if (!earlier || !present) continue;
    const Quad values = load_quad(earlier + channel), weights = load<Quad>(taps + tap * kChannels + channel);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[i] += values.at[i] * weights.at[i];
  }
  for (float& sum : sums.at) sum = silu(sum);
  if (head < 0) {
    const float norm =
        rsqrtf((vector < KEY_HEADS ? KEY : 1) * (warp_reduce<Sum>(sum_of_squares(sums)) + kL2Epsilon));
    for (float& sum : sums.at) sum *= norm;
  } else if (lane == 0) {
    const bf16* own = window.row(token);
    gates[u64(row) * VALUE_HEADS + head] = {sigmoid(low(own[kGates + head])),
                                            log_decay(own, head, rates[head], rate_biases[head])};
  }
  if (present) store_quad(convolved + u64(row) * kChannels + channel, sums);
}

// The gated norm, in place. A warp takes one value head of one token.
extern "C" __global__ void delta_gate(const Token* tokens, const Sequence* sequences, const bf16* inputs,
                                      int stride, const float* gain, float epsilon, bf16* outputs) {
  const int row = blockIdx.x, column = threadIdx.x % 32 * 4,
            head = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32;
  await_previous_kernel();
  if (head >= VALUE_HEADS || !is_chunked(tokens[row], sequences, row)) return;
  bf16* own = outputs + u64(row) * kValues + output_column(head) + column;
  Quad values = {}, z = {};
  if (column < VALUE)
    values = load_quad(own), z = load_quad(inputs + u64(row) * stride + kChannels + head * VALUE + column);
  const float inverse = rsqrtf(warp_reduce<Sum>(sum_of_squares(values)) / VALUE + epsilon);
  if (column >= VALUE) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) values.at[i] *= inverse * gain[column + i] * silu(z.at[i]);
  store_quad(own, values);
}
