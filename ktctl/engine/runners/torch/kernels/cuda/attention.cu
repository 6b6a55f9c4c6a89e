// Attention for a few tokens. A block takes eight heads of one token, which share their keys, over one split
// of its context, and a warp takes sixteen keys at a time. The last block to finish merges the splits.
//
// Heads are KEY and VALUE wide. With LATENT, a whole key is the value followed by the stored key.
#include "kv_cache.cuh"

constexpr int kHeads = 8, kWarpKeys = 16, kMergedAtOnce = 32, kValueRuns = (VALUE + 63) / 64;
// Finite, so that a part with no keys gets no weight rather than NaN.
constexpr float kUnseen = -1e30f;

// Four columns of a weighted mean, whose weights add up to `total` times e to the `peak`.
struct Mean {
  Quad sums = {};
  float peak = kUnseen, total = 0;

  template <int kCount>
  __device__ void add(const uint2 (&parts)[kCount], const float (&log_weights)[kCount]) {
    const float old_peak = peak;
    for (const float log_weight : log_weights) peak = fmaxf(peak, log_weight);
    const float fade = __expf(old_peak - peak);
    total *= fade;
    for (float& sum : sums.at) sum *= fade;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = __expf(log_weights[i] - peak);
      total += weight;
      sums.at[0] += weight * low(parts[i].x), sums.at[1] += weight * high(parts[i].x);
      sums.at[2] += weight * low(parts[i].y), sums.at[3] += weight * high(parts[i].y);
    }
  }

  __device__ void write(bf16* target) {
    for (float& sum : sums.at) sum = __fdividef(sum, total);
    store_quad(target, sums);
  }
};

// Lane 4g + t has part of head g's query, and of the keys g and g + 8.
template <int kWidth>
struct Operands {
  static constexpr int kRuns = (kWidth + 31) / 32;
  uint4 query[kRuns];
  KV::Eight keys[kRuns][2];

  __device__ void load_from(const bf16* own_query, const KV::Element* cache, const u64 (&rows)[2]) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = 32 * run + threadIdx.x % 4 * 8;
      const bool present = 32 * run + 32 <= kWidth || column < kWidth;
      query[run] = present ? load<uint4>(own_query + column) : uint4{};
#pragma unroll
      for (int half = 0; half < 2; ++half)
        keys[run][half] = load<KV::Eight>(cache + rows[half] * kWidth + present * column);
    }
  }

  // The lane gets its head's scores for keys 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ void score(float (&scores)[4]) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const uint4 own = query[i / 2], key = KV::decode(keys[i / 2][i % 2]);
      mma(sums[i % 2], own.x, 0, own.y, 0, key.x, key.y);
      mma(sums[i % 2], own.z, 0, own.w, 0, key.z, key.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = sums[i / 2][i % 2];
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    attend(const Token* tokens, const int* pages, int pages_stride, const bf16* queries,
           const bf16* latent_queries, const KV::Element* key_cache, const KV::Element* value_cache,
           const float* key_scales, const float* value_scales, int heads, int kv_heads, float scale,
           int window, const float* sinks, const bf16* gates, int gate_stride, int shortest_split,
           bf16* parts, float* part_logs, int* arrivals, bf16* outputs) {
  alignas(16) __shared__ bf16 warp_means[WARPS][kHeads][64 * kValueRuns];
  __shared__ float warp_logs[WARPS][kHeads];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = blockIdx.x;
  const int group = heads / kv_heads, tiles = ceil_div(group, kHeads), kv_head = blockIdx.y / tiles;
  const int first_head = kv_head * group + blockIdx.y % tiles * kHeads;
  const int live_heads = min(kHeads, group - int(blockIdx.y) % tiles * kHeads);
  const Token token = tokens[row];
  const int oldest = max(0, token.position - window + 1), base = oldest / kWarpKeys * kWarpKeys;
  const int length = token.position + 1 - base;
  const int share =
      ceil_div(max(ceil_div(length, gridDim.z), shortest_split), WARPS * kWarpKeys) * WARPS * kWarpKeys;
  const int splits = max(1, ceil_div(length, share)), end = base + min(length, int(blockIdx.z + 1) * share);
  pages += token.sequence * pages_stride;
  int start = base + blockIdx.z * share + warp * kWarpKeys;
  int slot = start < end ? slot_of(pages, start) : 0;
  if (blockIdx.z >= splits) return;  // before the wait, to make room for blocks that have work
  await_previous_kernel();

  const u64 query_row = u64(row) * heads + first_head + min(g, live_heads - 1);
  float mixed[kValueRuns][4][4] = {}, peak = kUnseen, total = 0;
  while (start < end) {
    // Keys out of sight may hold anything, so one in sight is read in their place.
    const auto stored = [&](int key) {
      return u64(slot + min(max(key, oldest - start), end - 1 - start)) * kv_heads + kv_head;
    };
    const auto own_key = [&](int i) { return 2 * t + i % 2 + i / 2 * 8; };
    const u64 scored[2] = {stored(g), stored(g + 8)};
    const int following = start + WARPS * kWarpKeys,
              next_slot = following < end ? slot_of(pages, following) : 0;
    KV::Eight values[kValueRuns][4];
    const auto load_values = [&](int run) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[run][i] =
            load<KV::Eight>(value_cache + stored(own_key(i)) * VALUE + min(64 * run + 8 * g, VALUE - 8));
    };
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run)
      if (!LATENT) load_values(run);

    Operands<KEY> operands;
    operands.load_from(queries + query_row * KEY, key_cache, scored);
    __syncwarp();  // or the compiler puts off some loads, and the warp waits for memory several times
    float scores[4], latent_scores[4] = {}, scales[4], best = peak;
    operands.score(scores);
    if (LATENT) {
      Operands<VALUE> latent;
      latent.load_from(latent_queries + query_row * VALUE, value_cache, scored);
      latent.score(latent_scores);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = start + own_key(i);
      scales[i] = KV::kLargest ? value_scales[stored(own_key(i))] : 1;
      if (KV::kLargest) scores[i] *= key_scales[stored(own_key(i))];
      if (LATENT) scores[i] += latent_scores[i] * scales[i];
      scores[i] = position >= oldest && position < end ? scores[i] * scale : -infinity();
      best = fmaxf(best, scores[i]);
    }
    best = warp_reduce<Max, 4>(best);
    const float fade = __expf(peak - best);
    peak = best;
    total *= fade;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = __expf(scores[i] - best);
      total += scores[i];
      scores[i] *= scales[i];
    }

    // Transposed, so that no half of the product is wasted: the lane gets heads 2t and 2t + 1.
    const float fades[2] = {__shfl_sync(kAllLanes, fade, 8 * t), __shfl_sync(kAllLanes, fade, 8 * t + 4)};
    const unsigned early = make_pair(scores[0], scores[1]), late = make_pair(scores[2], scores[3]);
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run) {
      if (LATENT) load_values(run);
      unsigned pairs[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 eight = KV::decode(values[run][i]);
        pairs[i][0] = eight.x, pairs[i][1] = eight.y, pairs[i][2] = eight.z, pairs[i][3] = eight.w;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) mixed[run][j][i] *= fades[i % 2];
        mma(mixed[run][j], __byte_perm(pairs[0][j], pairs[1][j], 0x5410),
            __byte_perm(pairs[0][j], pairs[1][j], 0x7632), __byte_perm(pairs[2][j], pairs[3][j], 0x5410),
            __byte_perm(pairs[2][j], pairs[3][j], 0x7632), early, late);
      }
    }
    start = following;
    slot = next_slot;
  }

  total = fmaxf(warp_reduce<Sum, 4>(total), 1e-30f);
  if (t == 0) warp_logs[warp][g] = peak + __logf(total);
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const float inverse = __fdividef(1, __shfl_sync(kAllLanes, total, 8 * t + 4 * odd));
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run) {
      const auto pair = [&](int j) {
        return make_pair(mixed[run][j][odd] * inverse, mixed[run][j][2 + odd] * inverse);
      };
      store(&warp_means[warp][2 * t + odd][64 * run + 8 * g], uint4{pair(0), pair(1), pair(2), pair(3)});
    }
  }
  __syncthreads();

  const auto finish = [&](Mean& mean, int head, int column) {
    if (sinks) mean.add<1>({uint2{}}, {sinks[head]});
    if (gates) {
      const Quad gate = load_quad(gates + u64(row) * gate_stride + head * VALUE + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) mean.sums.at[i] *= sigmoid(gate.at[i]);
    }
    mean.write(outputs + (u64(row) * heads + head) * VALUE + column);
  };
  for (int item = 4 * threadIdx.x; item < live_heads * VALUE; item += 4 * blockDim.x) {
    const int head = item / VALUE, column = item % VALUE;
    uint2 means[WARPS];
    float logs[WARPS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i)
      means[i] = load<uint2>(&warp_means[i][head][column]), logs[i] = warp_logs[i][head];
    Mean mean;
    mean.add(means, logs);
    if (splits == 1) {
      finish(mean, first_head + head, column);
    } else {
      const u64 part = (u64(row) * heads + first_head + head) * gridDim.z + blockIdx.z;
      mean.write(parts + part * VALUE + column);
      if (column == 0) part_logs[part] = mean.peak + __logf(mean.total);
    }
  }
  if (splits == 1 || !arrives_last(arrivals + row * gridDim.y + blockIdx.y, splits)) return;
  for (int item = 4 * threadIdx.x; item < live_heads * VALUE; item += 4 * blockDim.x) {
    const int head = first_head + item / VALUE, column = item % VALUE;
    const u64 first_part = (u64(row) * heads + head) * gridDim.z;
    const bf16* own_parts = parts + first_part * VALUE + column;
    Mean mean;
    for (int batch = 0; batch < splits; batch += kMergedAtOnce) {
      uint2 means[kMergedAtOnce];
      float logs[kMergedAtOnce];
#pragma unroll
      for (int i = 0; i < kMergedAtOnce; ++i) {
        const bool present = batch + i < splits;
        means[i] =
            present ? __ldcg(reinterpret_cast<const uint2*>(own_parts + (batch + i) * VALUE)) : uint2{};
        logs[i] = present ? __ldcg(part_logs + first_part + batch + i) : -infinity();
      }
      mean.add(means, logs);
    }
    finish(mean, head, column);
  }
}
