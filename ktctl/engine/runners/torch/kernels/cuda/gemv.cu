// A packed matrix times a few tokens. A block takes one panel, whose columns are summed in `parts`. A warp
// takes `own_parts` of them, so the work can be divided in several ways without a change to any sum.
//
// ENCODING is a decoder, and a warp keeps UNROLL chunks in flight. INDEXING says what blockIdx.y counts:
//   kDense   TOKENS tokens, which is 1 or 8; blockIdx.z is the matrix, as for the heads of latent attention
//   kPair    one token's choice of one expert; with 8 TOKENS, the first such pair stands for all
//   kChoices one token, with all its experts, whose weighted results are summed
#include "encodings.cuh"

enum { kDense, kPair, kChoices };
enum { kBf16, kFloat, kGated, kResidual };  // OUTPUT

constexpr int kMaxWarps = 16;

// With `squares`, the inputs are a norm's but for its division, and `squares` adds up to what it divides by.
// kResidual adds to the residual stream and, given the next norm's `gain`, leaves such inputs in turn.
extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, BLOCKS)
    gemv(const byte* weights, const int* slots_of, u64 matrix_bytes, const float* bias, int panel_bytes,
         int bias_rows, int rows, int columns, int parts, int own_parts, const bf16* inputs, int input_stride,
         int input_matrix_stride, int tokens, const float* squares, int num_squares, float epsilon,
         const int* ranks, const float* routing, int top_k, int first_rank, int count, void* outputs,
         float scale, float alpha, float limit, float up_offset, float* residual, const float* gain,
         float* output_squares, const float* gates, int gate_stride) {
  __shared__ float partial[kMaxWarps][TOKENS][kPanelRows];
  // Only four lanes need a lone token's inputs. To spare registers, all load a share and pass it on here.
  alignas(16) __shared__ bf16 staged[kMaxWarps][UNROLL][kChunkColumns];
  __shared__ int matrices[kMaxWarps];
#ifdef COLUMNS  // Divisions and bounds checks are otherwise a third of all instructions.
  columns = COLUMNS, parts = PARTS, own_parts = OWN_PARTS, top_k = TOP_K;
#endif
  // The shuffle tells the compiler that a warp's lanes branch together.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) % kMaxWarps;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int slots = INDEXING == kChoices ? top_k : OUTPUT == kGated ? 2 : 1;
  const int slot_warps = ceil_div(parts, own_parts), slot = warp / slot_warps;
  const int chunks = ceil_div(columns, kChunkColumns), part_chunks = ceil_div(chunks, parts);
  constexpr bool kShares = INDEXING == kPair && TOKENS > 1;
  const int first_row = INDEXING == kDense ? TOKENS * blockIdx.y : blockIdx.y;
  const int live_tokens = INDEXING == kDense ? min(TOKENS, tokens - first_row) : kShares ? tokens : 1;
  const int pair = INDEXING == kChoices ? blockIdx.y * top_k + min(slot, top_k - 1) : blockIdx.y;
  const int first_token = kShares ? 0 : INDEXING == kPair ? pair / top_k : first_row;

  // Only gate and up must wait to know their weights. Down follows them, by when the ranks are old.
  if (INDEXING == kPair) await_previous_kernel();
  // Thousands of warps read the same line, so those that have waited take it from L1.
  const auto read = [](const int* address) { return INDEXING == kPair ? *address : __ldcg(address); };
  int matrix = blockIdx.z, stored = matrix;
  int own_pair = 0;  // of token g with this expert, or -1
  if (INDEXING != kDense) {
    matrix = read(ranks + pair) - first_rank;
    if (kShares) {
      own_pair = -1;
#pragma unroll
      for (int choice = 0; choice < kMaxWarps && choice < top_k; choice += 4) {
        const int other = min(g, tokens - 1) * top_k + min(choice + t, top_k - 1);
        if (ranks[other] - first_rank == matrix && g < tokens) own_pair = other;
      }
      own_pair = warp_reduce<Max, 4>(own_pair);
      if (__ballot_sync(kAllLanes, own_pair >= 0 && own_pair < pair)) return;
    }
    stored = unsigned(matrix) >= count ? -1 : slots_of ? read(slots_of + matrix) : matrix;
    if (INDEXING == kPair && stored < 0) return;
  }
  const bool works = __shfl_sync(kAllLanes, slot < slots && stored >= 0, 0);
  const byte* panel = weights + stored * matrix_bytes +
                      u64(OUTPUT == kGated ? 2 * blockIdx.x + slot : blockIdx.x) * panel_bytes;
  const bf16* input = inputs + u64(INDEXING == kChoices ? pair : first_token + g % TOKENS) * input_stride +
                      blockIdx.z * input_matrix_stride;

  int part = warp % slot_warps * own_parts;
  const int last_part = slot < slots ? min(parts, part + own_parts) : 0;
  const int first = part * part_chunks, own_chunks = own_parts * part_chunks;
  const bool is_even = columns == slot_warps * own_chunks * kChunkColumns;
  const auto owns = [&](int index) {
    return works && index < own_chunks && (is_even || first + index < chunks);
  };
  input += first * kChunkColumns + (TOKENS == 1 ? threadIdx.x % 32 * 4 : 8 * t);

  ENCODING chunk[UNROLL];
  uint2 shares[UNROLL] = {};
  uint4 values[UNROLL][kChunkBlocks] = {};
  const auto load_chunk = [&](int i, int index) {
    chunk[i].load(panel, first + index, is_even || is_whole(first + index, columns));
  };
  const auto load_values = [&](int i, int index) {
    const bf16* own = input + index * kChunkColumns;
    const int left = columns - (first + index) * kChunkColumns;
    if (TOKENS == 1) {
      shares[i] = is_even || int(threadIdx.x % 32 * 4) < left ? load<uint2>(own) : uint2{};
    } else if (g < live_tokens && own_pair >= 0) {
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block)
        values[i][block] = is_even || kBlockColumns * block + 8 * t < left
                               ? load<uint4>(own + kBlockColumns * block)
                               : uint4{};
    }
  };
#pragma unroll
  for (int i = 0; i < UNROLL; ++i)
    if (owns(i)) load_chunk(i, i);
  if (INDEXING != kPair) await_previous_kernel();
#pragma unroll
  for (int i = 0; i < UNROLL; ++i)
    if (owns(i)) load_values(i, i);

  // In the end a thread has one row of one token. What it needs then is fetched now.
  const int token = threadIdx.x / kPanelRows, row = kPanelRows * blockIdx.x + threadIdx.x % kPanelRows;
  const int output_row = kShares ? __shfl_sync(kAllLanes, own_pair, 4 * token) : first_row + token;
  const bool finishes = token < live_tokens && row < rows && output_row >= 0;
  const u64 place = (u64(output_row) * gridDim.z + blockIdx.z) * rows + row;
  float square_sum = 0, old = 0, own_gain = 0, gate = infinity(), weight = 1;
  if (OUTPUT == kResidual && finishes) {
    old = residual[place];
    if (gain) own_gain = gain[row];
    if (gates) gate = gates[(first_token + token) * gate_stride];
  }
  if (INDEXING == kChoices && works) weight = routing[pair];
  if (OUTPUT != kResidual && squares && token < live_tokens) {
#pragma unroll 8
    for (int i = threadIdx.x % kPanelRows; i < num_squares; i += kPanelRows)
      square_sum += squares[(first_token + token) * num_squares + i];
  }

  float sums[4] = {};
  const auto end_part = [&] {
#pragma unroll
    for (int j = 0; j < 2; ++j)
      if (2 * t + j < TOKENS)
        store(&partial[slot * parts + part][2 * t + j][2 * g],
              float2{weight * sums[j], weight * sums[2 + j]});
    for (float& sum : sums) sum = 0;
    ++part;
  };
#pragma unroll 1
  for (int done = 0; owns(done); done += UNROLL) {
    if (TOKENS == 1) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) store(&staged[warp][i][threadIdx.x % 32 * 4], shares[i]);
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      if (i && !(is_even && own_chunks % UNROLL == 0) && !owns(done + i)) break;
      float own[4] = {};
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block)
        multiply(
            own, chunk[i].decode(block),
            TOKENS == 1 ? load<uint4>(&staged[warp][i][block * kBlockColumns + 8 * t]) : values[i][block]);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[j] = fmaf(own[j], j < 2 ? chunk[i].scales.x : chunk[i].scales.y, sums[j]);
      if (const int next = done + i + UNROLL; owns(next)) load_chunk(i, next), load_values(i, next);
      if (own_parts > 1 && first + done + i + 1 == (part + 1) * part_chunks) end_part();
    }
  }
#pragma unroll 1
  while (part < last_part) end_part();
  if (INDEXING == kChoices && threadIdx.x % 32 == 0) matrices[slot] = works ? matrix : -1;
  __syncthreads();
  if (warp >= ceil_div(live_tokens, 2)) return;

  const float inverse = squares ? rsqrtf(warp_reduce<Sum, kPanelRows>(square_sum) / columns + epsilon) : 1;
  const auto total = [&](int first_part, int count, int bias_row) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += partial[first_part + i][token % TOKENS][threadIdx.x % kPanelRows];
    sum *= inverse;
    if (!bias || !finishes) return sum;
    if (INDEXING != kChoices) return sum + bias[matrix * bias_rows + bias_row];
    for (int i = 0; i < top_k; ++i)
      if (const int own = matrices[i]; own >= 0)
        sum += routing[first_row * top_k + i] * bias[own * bias_rows + bias_row];
    return sum;
  };
  float result;
  if (OUTPUT == kGated) {
    const int gate_row = row + kPanelRows * blockIdx.x;
    result = activate(total(0, parts, gate_row), total(parts, parts, gate_row + kPanelRows), alpha, limit,
                      up_offset);
  } else {
    result = scale * total(0, slots * parts, row);
  }
  if (OUTPUT == kResidual) {
    result = finishes ? old + sigmoid(gate) * result : 0;
    if (finishes) residual[place] = result;
    if (!gain) return;
    const float own_squares = warp_reduce<Sum, kPanelRows>(result * result);
    if (finishes && threadIdx.x % kPanelRows == 0)
      output_squares[(first_row + token) * gridDim.x + blockIdx.x] = own_squares;
    result *= own_gain;
  }
  if (!finishes) return;
  if (OUTPUT == kFloat) {
    static_cast<float*>(outputs)[place] = result;
  } else {
    static_cast<bf16*>(outputs)[place] = make_pair(result, 0);
  }
}
