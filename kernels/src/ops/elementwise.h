// Operations on single rows.
#pragma once

#include "isa.h"
#include "simd/simd.h"

namespace ktctl {
namespace {

void apply_gate(const Gating& gating, const float* sums, int tokens, float* outputs, size_t stride) {
  for (int token = 0; token < tokens; ++token, sums += kTileRows, outputs += stride) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      const Floats gate = smaller(splat(gating.limit), load<Floats>(sums + row));
      const Floats up = clamp(load<Floats>(sums + kPanelRows + row), -gating.limit, gating.limit);
      store(outputs + row, gate * (up + gating.up_offset) / (1.f + exponential(gate * -gating.alpha)));
    }
  }
}

void add_scaled(float* __restrict target, const float* __restrict source, float scale, int size) {
  for (int i = 0; i < size; ++i) target[i] += source[i] * scale;
}

void scatter_add(float* targets, size_t target_stride, const Visit* visits, int count, const float* sources,
                 size_t source_stride, int size) {
  constexpr int kAhead = 8;  // Rows are far apart, so the hardware cannot guess the next.
  for (int row = 0; row < count; ++row, sources += source_stride) {
    float* target = targets + visits[row].token * target_stride;
    const float* later = targets + visits[lesser(row + kAhead, count - 1)].token * target_stride;
    const float weight = visits[row].weight;
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      __builtin_prefetch(later + i, 1);
      __builtin_prefetch(sources + kAhead * source_stride + i);
      store(target + i, load<Floats>(target + i) + load<Floats>(sources + i) * weight);
    }
    for (; i < size; ++i) target[i] += sources[i] * weight;
  }
}

void rms_norm(const float* values, const float* weights, float epsilon, int size, float* outputs) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    squares = multiply_add(load<Floats>(values + i), load<Floats>(values + i), squares);
  }
  float total = sum_of(squares);
  for (; i < size; ++i) total += values[i] * values[i];
  const float scale = 1 / __builtin_sqrtf(total / size + epsilon);
  for (i = 0; i < size; ++i) outputs[i] = values[i] * scale * weights[i];
}

void rotate(float* __restrict head, const float* cosines, const float* sines, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cosines[i] - second * sines[i];
    head[half + i] = second * cosines[i] + first * sines[i];
  }
}

// Reads every cache line, as several interleaved streams. The result keeps the reads alive.
uint32_t read_memory(const uint8_t* data, size_t size, int streams) {
  // An odd number of lines keeps the streams out of each other's cache sets.
  const size_t length = ((size / streams / kLineBytes - 1) | 1) * kLineBytes;
  Bits seen{};
  for (size_t offset = 0; offset < length; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      prefetch_stream(data + stream * length + offset + 2048);
      seen ^= load<Bits>(data + stream * length + offset);
    }
  }
  return sum_of(seen);
}

}  // namespace
}  // namespace ktctl
