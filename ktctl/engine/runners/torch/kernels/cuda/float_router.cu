// A router whose weights are float32, for a few tokens. A block takes one row for one token. See `gemv` for
// `squares`.
#include "common.cuh"

constexpr int kQuads = 4;  // that a thread loads at once

extern "C" __global__ void float_router(const float* weights, const float* bias, int hidden,
                                        const bf16* inputs, const float* squares, int num_squares,
                                        float epsilon, float* logits) {
  const int token = blockIdx.y, step = 4 * blockDim.x;
  Quad row[kQuads];
  const auto load_row = [&](int first) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      if (first + i * step < hidden)
        row[i] = load<Quad>(weights + u64(blockIdx.x) * hidden + first + i * step);
  };
  load_row(4 * threadIdx.x);
  const float own_bias = bias[blockIdx.x];
  await_previous_kernel();
  float sum = 0, square = 0;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < num_squares; i += 32) square += squares[token * num_squares + i];
  for (int first = 4 * threadIdx.x; first < hidden; load_row(first += kQuads * step)) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (first + i * step >= hidden) continue;
      const Quad values = load_quad(inputs + token * hidden + first + i * step);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum += row[i].at[j] * values.at[j];
    }
  }
  sum = block_reduce<Sum>(sum);
  if (squares) sum *= rsqrtf(warp_reduce<Sum>(square) / hidden + epsilon);
  if (threadIdx.x == 0) logits[token * gridDim.x + blockIdx.x] = sum + own_bias;
}
