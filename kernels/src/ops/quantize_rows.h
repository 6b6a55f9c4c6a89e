// Activations in the form that each method multiplies with.
#pragma once

#include "simd/simd.h"

namespace ktctl {
namespace {

// The size of one prepared value.
constexpr int value_bytes(Method method) {
#ifdef KTCTL_BF16_DOT
  if (method == Method::kFp8 || method == Method::kBf16) return 2;
#endif
  return is_integer(method) ? 1 : 4;
}

size_t row_bytes(Method method, int columns) {
  size_t size = round_up(columns, kColumnMultiple) * value_bytes(method);
  if (is_integer(method)) size += ceil_div(columns, kIntegerGroup) * sizeof(GroupSummary);
  // An odd number of lines spreads a column of rows over all cache sets.
  return (ceil_div(size, kLineBytes) | 1) * kLineBytes;
}

void quantize_group(const float* values, int size, uint8_t* target, GroupSummary& summary) {
  // Compared as integers, a NaN is the largest, so it reaches the scale instead of being rounded away.
  Ints peaks{};
  for (int i = 0; i < size; i += kLanes) {
    const auto magnitudes = (Ints)absolute(load<Floats>(values + i));
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  const float peak = __builtin_bit_cast(float, max_of(peaks));
  const float inverse = peak > 1e-30f ? 127 / peak : 0;
  uint32_t total = 0;
  for (int block = 0; block < size / kStepColumns; ++block) {
    Bits sums{};
    for (int i = block * kStepColumns; i < (block + 1) * kStepColumns; i += kLanes) {
      const Floats scaled = load<Floats>(values + i) * inverse;
      const Ints rounded = nearest_ints(scaled == scaled ? scaled : Floats{});
      store_bytes(target + i, rounded);
      sums += (Bits)rounded;
    }
    const uint32_t sum = sum_of(sums);
    summary.nibble_offsets[block] = -8 * static_cast<int32_t>(sum);
    total += sum;
  }
  summary.byte_offset = -128 * static_cast<int32_t>(total);
  summary.scale = peak / 127;
}

void round_group(Method method, const float* values, int size, uint8_t* target) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats exact = load<Floats>(values + i);
    const Bits rounded = method == Method::kF32 ? (Bits)exact : round_to_bf16(exact);
    if (value_bytes(method) == 2) {
      store(target + 2 * i, __builtin_convertvector(rounded >> 16, LaneWords));
    } else {
      store(target + 4 * i, rounded);
    }
  }
}

void prepare_row(Method method, const float* values, int columns, uint8_t* row) {
  const int padded = round_up(columns, kColumnMultiple);
  for (int first = 0; first < padded; first += kIntegerGroup) {
    const int size = lesser(kIntegerGroup, padded - first);
    const float* group = values + first;
    float ragged[kIntegerGroup];
    if (first + size > columns) {
      for (int i = 0; i < size; ++i) ragged[i] = first + i < columns ? group[i] : 0;
      group = ragged;
    }
    if (is_integer(method)) {
      quantize_group(group, size, row + first,
                     reinterpret_cast<GroupSummary*>(row + padded)[first / kIntegerGroup]);
    } else {
      round_group(method, group, size, row + first * value_bytes(method));
    }
  }
}

}  // namespace
}  // namespace ktctl
