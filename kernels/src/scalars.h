// The small float formats, one value at a time. Static for the reason given in format.h.
#pragma once

#include <cstdint>

namespace ktctl {

static inline float bf16_to_float(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

static inline float half_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, magnitude = bits & 0x7fffu;
  if (magnitude < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * magnitude;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224u << 23 : 112u << 23;
  return __builtin_bit_cast(float, sign | ((magnitude << 13) + rebias));
}

static inline uint16_t float_to_half(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude >= 143u << 23) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Adding 0.5 leaves a subnormal's count of 2^-24 in the low bits, rounded to even.
  if (magnitude < 113u << 23)
    return sign | (__builtin_bit_cast(uint32_t, __builtin_fabsf(value) + 0.5f) & 0x7ff);
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

// An e4m3 code moved into a half's fields is its value over kFp8Gain, subnormals included.
constexpr float kFp8Gain = 256;

static inline uint16_t fp8_as_half(uint8_t code) { return (code & 0x80) << 8 | (code & 0x7f) << 7; }

}  // namespace ktctl
