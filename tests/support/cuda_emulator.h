// Runs CUDA C++ on one CPU thread. It defines what NVRTC builds in, and takes the place of ptx.cuh.
//
// Blocks run one after another, and a block's threads are coroutines. A warp's lanes take turns at each of its
// collective operations, and the warps at each barrier. Lanes that disagree on what comes next abort.
#include <stdio.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define rintf __builtin_rintf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define __logf __builtin_logf
#define __expf __builtin_expf
#define exp2f __builtin_exp2f
#define sinf __builtin_sinf
#define cosf __builtin_cosf
#define __ffs __builtin_ffs
#define __threadfence __sync_synchronize
#define __threadfence_system __sync_synchronize

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Wait { kWarp, kBlock, kExit };
constexpr int kMaxThreads = 1024, kStackBytes = 1 << 16;

static void* contexts[kMaxThreads + 1][5];  // the last is the caller's
static bool has_exited[kMaxThreads / 32];
static Wait waits[kMaxThreads];
static unsigned num_started, turns[kMaxThreads];
static unsigned long long offers[2][32][3];
static void (*body)();

[[gnu::noinline]] static void jump(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] static void transfer(unsigned from, unsigned to) {
  threadIdx.x = to;
  if (!__builtin_setjmp(contexts[from])) jump(contexts[to]);
}

static void yield(Wait wait) {
  const unsigned self = threadIdx.x, warps = blockDim.x / 32;
  waits[self] = wait;
  if (self % 32 && waits[self - 1] != wait) {
    fprintf(stderr, "thread %u of block %u left its warp\n", self, blockIdx.x);
    __builtin_abort();
  }
  if (self % 32 < 31) return transfer(self, self + 1);
  if (wait == kWarp) return transfer(self, self - 31);
  has_exited[self / 32] = wait == kExit;
  for (unsigned step = 1; step <= warps; ++step)
    if (const unsigned warp = (self / 32 + step) % warps; !has_exited[warp]) return transfer(self, 32 * warp);
  transfer(self, kMaxThreads);
}

static void thread() {
  transfer(num_started, kMaxThreads);
  for (;;) {
    turns[threadIdx.x] = 0;
    body();
    yield(kExit);
  }
}

[[gnu::noipa]] static void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {__builtin_malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, thread, 0);
  if (!__builtin_setjmp(contexts[kMaxThreads])) setcontext(&context);
}

// Every lane's `value`, by lane.
template <class T>
static auto gather(const T& value) {
  auto* all = offers[turns[threadIdx.x]++ % 2];
  __builtin_memcpy(all[threadIdx.x % 32], &value, sizeof value);
  yield(kWarp);
  return [all](unsigned lane) -> const T& { return *reinterpret_cast<const T*>(all[lane % 32]); };
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...), void** arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

template <auto kKernel>
static void launch(unsigned x, unsigned y, unsigned z, unsigned threads, void** arguments) {
  static void** current;
  current = arguments;
  body = [] { call(kKernel, current); };
  for (; num_started < threads; ++num_started) start_thread();
  gridDim = {x, y, z};
  blockDim = {threads, 1, 1};
  for (unsigned block = 0; block < x * y * z; ++block) {
    blockIdx = {block % x, block / x % y, block / x / y};
    __builtin_memset(has_exited, 0, sizeof has_exited);
    transfer(kMaxThreads, 0);
  }
}

}  // namespace emulator

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline void __syncthreads() { emulator::yield(emulator::kBlock); }

inline int __syncthreads_count(bool vote) {
  static int votes;
  votes += vote;
  __syncthreads();
  const int count = votes;
  __syncthreads();
  votes = 0;
  __syncthreads();
  return count;
}

inline void __syncwarp() { emulator::gather(0); }

template <class T>
T __ldcg(const T* address) { return *address; }

template <class T>
T __ldcv(const T* address) { return __sync_synchronize(), *address; }

template <class T>
T atomicAdd(T* address, long long value) { return __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST); }

inline int atomicExch(int* address, int value) { return __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST); }

template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) { return emulator::gather(value)(lane); }

template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned mask) { return emulator::gather(value)(threadIdx.x ^ mask); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto of = emulator::gather(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(of(lane)) << lane;
  return votes;
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto of = emulator::gather(value);
  for (int lane = 0; lane < 32; ++lane) value = of(lane) > value ? of(lane) : value;
  return value;
}

inline unsigned __reduce_min_sync(unsigned mask, unsigned value) { return ~__reduce_max_sync(mask, ~value); }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(b) << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// What ptx.cuh has.

inline float half_of(unsigned pair, int half) { return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16); }

inline unsigned make_pair(float low, float high) {
  const auto round = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  const auto fma = [&](int half) { return double(half_of(a, half)) * half_of(b, half) + half_of(c, half); };
  return make_pair(fma(0), fma(1));
}

inline void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  struct Operands { unsigned a[4], b[2]; };
  const auto of = emulator::gather(Operands{{a0, a1, a2, a3}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const unsigned a = of(4 * g + k % 4).a[k / 4 * 2 + i / 2], b = of(4 * (2 * t + i % 2) + k % 4).b[k / 4];
      sums[i] += half_of(a, 0) * half_of(b, 0) + half_of(a, 1) * half_of(b, 1);
    }
  }
}

inline void await_previous_kernel() {}
inline void await_copies() {}
inline unsigned low_twice(unsigned pair) { return (pair & 0xFFFF) * 0x10001; }
inline unsigned high_twice(unsigned pair) { return (pair >> 16) * 0x10001; }
inline float high_half(unsigned bits) { return __uint_as_float(int(bits) >> 3 & 0x8FFFE000) * 0x1p112f; }
inline float low_half(unsigned bits) { return high_half(bits << 16); }

inline unsigned mask_and_flip(unsigned a, unsigned mask, unsigned flip) { return (a & mask) ^ flip; }
inline uint2 load_weights(const unsigned char* address) { return *reinterpret_cast<const uint2*>(address); }

inline void copy_async(void* target, const void* source, bool present) {
  *static_cast<uint4*>(target) = present ? *static_cast<const uint4*>(source) : uint4{};
}
