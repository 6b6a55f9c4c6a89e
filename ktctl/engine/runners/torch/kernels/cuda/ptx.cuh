// The instructions that C++ has no words for. Compute capability 8.0 has all that are not guarded.
#pragma once

// A kernel may start while the one before it still runs, and must call this before it reads that one's
// results or writes anything. Results of any earlier kernel are ready from the start.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8], in bfloat16 pairs spread over a warp.
__device__ inline void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                           unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ inline unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline unsigned make_pair(float low, float high) {
  unsigned result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

// One half of a pair for both, which costs no instruction as an operand of `fma_pair`.
__device__ inline unsigned low_twice(unsigned pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}

__device__ inline unsigned high_twice(unsigned pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  return pair;
}

// The float16 in each half of a word.
__device__ inline float low_half(unsigned bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(static_cast<unsigned short>(bits)));
  return result;
}

__device__ inline float high_half(unsigned bits) { return low_half(bits >> 16); }

// (a & mask) ^ flip in one instruction, which the compiler does not find for two constants.
__device__ inline unsigned mask_and_flip(unsigned a, unsigned mask, unsigned flip) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(mask), "r"(flip));
  return result;
}

// Volatile, so that it stays ahead of `await_previous_kernel`.
__device__ inline uint2 load_weights(const unsigned char* address) {
  uint2 result;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
               : "=r"(result.x), "=r"(result.y)
               : "l"(address));
  return result;
}

// Sixteen bytes to shared memory, or zeros.
__device__ inline void copy_async(void* target, const void* source, bool present) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(target))),
      "l"(source), "r"(present ? 16 : 0));
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
