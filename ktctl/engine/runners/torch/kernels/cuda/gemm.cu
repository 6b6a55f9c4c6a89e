// A packed matrix times many tokens. A block takes TILE tokens, and each of its WARPS two panels, whose
// weights go straight to registers.
//
// With `tile_ranks` a tile is one expert's, and `tile_pairs` lists its (token, expert) pairs. Without, tokens
// come in order and blockIdx.z is the matrix.
#include "encodings.cuh"

enum { kBf16, kFloat, kGated };  // OUTPUT

// Padded so that two tokens' blocks lie in different banks.
constexpr int kTilePitch = kChunkColumns + 32, kCopiesPerRow = kChunkColumns / 8;
constexpr int kCopyRows = 32 * WARPS / kCopiesPerRow;

// The sums are kept in units of the current scale, which therefore must not be 0.
__device__ inline float usable(float scale) { return fabsf(scale) < 1e-20f ? 1e-20f : scale; }

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    gemm(const byte* weights, const int* slots_of, u64 matrix_bytes, const float* bias, int panels,
         int panel_bytes, int bias_rows, int rows, int columns, const bf16* inputs, int input_stride,
         int input_matrix_stride, int tokens, const int* tile_ranks, const int* tile_pairs,
         int pairs_per_input, int first_rank, int count, void* outputs, float scale, float alpha, float limit,
         float up_offset) {
  alignas(16) __shared__ bf16 tiles[2][TILE][kTilePitch];
  __shared__ int pairs[TILE];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, chunks = ceil_div(columns, kChunkColumns);
  const int panel_pair = WARPS * blockIdx.x + threadIdx.x / 32;
  await_previous_kernel();
  const int matrix = tile_ranks ? tile_ranks[blockIdx.y] - first_rank : blockIdx.z;
  if (matrix < 0 || matrix >= count) return;
  const int stored = slots_of ? slots_of[matrix] : matrix;
  if (stored < 0) return;
  const byte* panel = weights + stored * matrix_bytes + u64(min(2 * panel_pair, panels - 2)) * panel_bytes;

  ENCODING next[2];
  const auto load_chunks = [&](int chunk) {
    next[0].load(panel, chunk, is_whole(chunk, columns));
    next[1].load(panel + panel_bytes, chunk, is_whole(chunk, columns));
  };
  load_chunks(0);
  if (threadIdx.x < TILE) {
    const int place = TILE * blockIdx.y + threadIdx.x;
    pairs[threadIdx.x] = tile_ranks ? tile_pairs[place] : place < tokens ? place : -1;
  }
  __syncthreads();

  const int copy_row = threadIdx.x / kCopiesPerRow, copy_column = threadIdx.x % kCopiesPerRow * 8;
  int sources[TILE / kCopyRows];
#pragma unroll
  for (int i = 0; i < TILE / kCopyRows; ++i) {
    const int pair = pairs[copy_row + i * kCopyRows];
    sources[i] = pair < 0 ? -1 : pair / pairs_per_input;
  }
  inputs += blockIdx.z * input_matrix_stride;
  const auto copy_tile = [&](int chunk) {
    const int column = chunk * kChunkColumns + copy_column;
#pragma unroll
    for (int i = 0; i < TILE / kCopyRows; ++i) {
      const bool present = sources[i] >= 0 && column < columns;
      copy_async(&tiles[chunk % 2][copy_row + i * kCopyRows][copy_column],
                 present ? inputs + u64(sources[i]) * input_stride + column : inputs, present);
    }
  };
  copy_tile(0);

  float sums[2][TILE / 8][4] = {}, units[2][2] = {{1, 1}, {1, 1}};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const ENCODING current[2] = {next[0], next[1]};
    await_copies();
    __syncthreads();
    if (chunk + 1 < chunks) {
      copy_tile(chunk + 1);
      load_chunks(chunk + 1);
    }
    if (ENCODING::kScaled && chunk % ENCODING::kChunksPerScale == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float unit = usable(i % 2 ? current[i / 2].scales.y : current[i / 2].scales.x);
        const float ratio = __fdividef(units[i / 2][i % 2], unit);
        units[i / 2][i % 2] = unit;
#pragma unroll
        for (int j = 0; j < TILE / 4; ++j) sums[i / 2][j / 2][i % 2 * 2 + j % 2] *= ratio;
      }
    }
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Fragment first = current[0].decode(block), second = current[1].decode(block);
#pragma unroll
      for (int n = 0; n < TILE / 8; ++n) {
        const uint4 values = load<uint4>(&tiles[chunk % 2][8 * n + g][block * kBlockColumns + 8 * t]);
        multiply(sums[0][n], first, values);
        multiply(sums[1][n], second, values);
      }
    }
  }

  float biases[2][2] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = (2 * panel_pair + i / 2) * kPanelRows + 2 * g + i % 2;
    if (bias && row < bias_rows) biases[i / 2][i % 2] = bias[matrix * bias_rows + row];
  }
#pragma unroll
  for (int j = 0; j < TILE / 4; ++j) {
    const int pair = pairs[j / 2 * 8 + 2 * t + j % 2];
    if (pair < 0) continue;
    const auto result = [&](int own, int odd) {
      return sums[own][j / 2][2 * odd + j % 2] * units[own][odd] + biases[own][odd];
    };
    const auto write = [&](int own_panel, float even, float odd) {
      const int row = own_panel * kPanelRows + 2 * g;
      const u64 place = (u64(pair) * gridDim.z + blockIdx.z) * rows + row;
      if (row >= rows) return;
      if (OUTPUT != kFloat) return store(static_cast<bf16*>(outputs) + place, make_pair(even, odd));
      static_cast<float*>(outputs)[place] = even;
      if (row + 1 < rows) static_cast<float*>(outputs)[place + 1] = odd;
    };
    if (OUTPUT == kGated) {
      write(panel_pair, activate(result(0, 0), result(1, 0), alpha, limit, up_offset),
            activate(result(0, 1), result(1, 1), alpha, limit, up_offset));
    } else {
      write(2 * panel_pair, scale * result(0, 0), scale * result(0, 1));
      write(2 * panel_pair + 1, scale * result(1, 0), scale * result(1, 1));
    }
  }
}
