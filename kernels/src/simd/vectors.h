// Vectors of the widest size that the instruction set has, as compiler vector types.
#pragma once

#include "format.h"
#include "scalars.h"

#if defined(KTCTL_ISA_AMX) || defined(KTCTL_ISA_AVX512_BF16)
#define KTCTL_BF16_DOT
#endif
#if defined(KTCTL_BF16_DOT) || defined(KTCTL_ISA_AVX512)
#define KTCTL_AVX512
#endif

#define KTCTL_INLINE inline __attribute__((always_inline))
#define KTCTL_UNROLL _Pragma("GCC unroll 32")

namespace ktctl {
namespace {

#if defined(KTCTL_AVX512)
constexpr int kLanes = 16;
#elif defined(KTCTL_ISA_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint16_t __attribute__((vector_size(kLanes * 4)));
using SignedWords = int16_t __attribute__((vector_size(kLanes * 4)));
using LaneWords = uint16_t __attribute__((vector_size(kLanes * 2)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

template <class T>
KTCTL_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
KTCTL_INLINE void store(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Into the second-level cache.
KTCTL_INLINE void prefetch_stream(const void* address) { __builtin_prefetch(address, 0, 2); }

KTCTL_INLINE Floats splat(float value) { return value - Floats{}; }
KTCTL_INLINE Ints splat(int32_t value) { return value + Ints{}; }
KTCTL_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
KTCTL_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }

}  // namespace
}  // namespace ktctl
