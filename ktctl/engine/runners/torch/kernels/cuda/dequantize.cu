// A packed matrix as plain bfloat16, for cuBLAS. A warp takes one chunk of one panel.
#include "encodings.cuh"

__device__ inline uint4 scaled(uint4 values, float scale) {
  const auto pair = [&](unsigned both) { return make_pair(low(both) * scale, high(both) * scale); };
  return {pair(values.x), pair(values.y), pair(values.z), pair(values.w)};
}

extern "C" __global__ void dequantize(const byte* weights, int panel_bytes, int rows, int columns,
                                      bf16* outputs) {
  const int index = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32;
  const int row = kPanelRows * blockIdx.x + threadIdx.x % 32 / 4 * 2;
  const bool works = index * kChunkColumns < columns;
  ENCODING chunk;
  if (works) chunk.load(weights + u64(blockIdx.x) * panel_bytes, index, is_whole(index, columns));
  await_previous_kernel();
  if (!works) return;
#pragma unroll
  for (int block = 0; block < kChunkBlocks; ++block) {
    const Fragment fragment = chunk.decode(block);
    const int column = index * kChunkColumns + block * kBlockColumns + threadIdx.x % 4 * 8;
    bf16* target = outputs + u64(row) * columns + column;
    if (column < columns && row < rows) store(target, scaled(fragment.even, chunk.scales.x));
    if (column < columns && row + 1 < rows) store(target + columns, scaled(fragment.odd, chunk.scales.y));
  }
}
