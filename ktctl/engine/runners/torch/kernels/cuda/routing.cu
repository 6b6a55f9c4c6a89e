// From the router's logits to each token's experts, which are known by their rank from here on.
#include "common.cuh"

constexpr int kWarps = 4;

// A warp takes one token, and a lane EXPERTS_PER_LANE scores. `Router` in ktctl/model/decoder.py has the
// rules. Blocks with a y of 1 guess the next layer's choices, from its logits `next_logits` further on.
extern "C" __global__ void __launch_bounds__(32 * kWarps)
    route(const Token* tokens, int num_tokens, const float* logits, int logit_stride, int next_logits,
          int experts, const float* corrections, int uses_sigmoid, int top_k, int normalizes, float scale,
          int groups, int top_groups, int sums_two, const int* rank_of, int* ranks, float* routing,
          u64* counts) {
  __shared__ float all_scores[kWarps][32 * EXPERTS_PER_LANE], all_biased[kWarps][32 * EXPERTS_PER_LANE];
  __shared__ int all_ranks[kWarps][32 * EXPERTS_PER_LANE];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, token = blockDim.x / 32 * blockIdx.x + warp;
  if (blockIdx.y) {
    logits += next_logits, rank_of += experts, ranks += num_tokens * top_k;
    if (corrections) corrections += experts;
  }
  float *shared_scores = all_scores[warp], *shared_biased = all_biased[warp];
  float scores[EXPERTS_PER_LANE], biased[EXPERTS_PER_LANE], peak = -infinity();
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    const int expert = min(32 * i + lane, experts - 1);
    all_ranks[warp][32 * i + lane] = rank_of[expert];
    biased[i] = corrections ? corrections[expert] : 0;
  }
  const bool is_live = token < num_tokens && tokens[token].position >= 0;
  await_previous_kernel();
  if (!is_live) {
    if (token < num_tokens && lane < top_k) ranks[token * top_k + lane] = -1;
    return;
  }
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    scores[i] = 32 * i + lane < experts ? logits[u64(token) * logit_stride + 32 * i + lane] : -infinity();
    peak = fmaxf(peak, scores[i]);
  }
  peak = warp_reduce<Max>(peak);
  float total = 0;
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    const float score = uses_sigmoid ? sigmoid(scores[i]) : __expf(scores[i] - peak);
    total += score;
    shared_scores[32 * i + lane] = score;
    shared_biased[32 * i + lane] = biased[i] += uses_sigmoid ? score : scores[i];
  }
  __syncwarp();

  // A lane scores one group, and counts the groups that beat it.
  unsigned open_groups = kAllLanes;
  const int group_size = experts / groups;
  if (top_groups < groups) {
    float best = -infinity(), second = -infinity();
    for (int i = 0; i < group_size && lane < groups; ++i) {
      const float score = shared_biased[lane * group_size + (i + lane) % group_size];
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    const unsigned own = sort_key(sums_two ? best + second : best);
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      const unsigned theirs = __shfl_sync(kAllLanes, own, other);
      better += theirs > own || (theirs == own && other < lane);
    }
    open_groups = __ballot_sync(kAllLanes, better < top_groups);
  }
  unsigned keys[EXPERTS_PER_LANE];
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    const int expert = 32 * i + lane;
    const bool is_open =
        expert < experts && (top_groups == groups || open_groups >> (expert / group_size) & 1);
    keys[i] = is_open ? sort_key(biased[i]) | 1 : 0;
  }

  int chosen = 0;
  for (int choice = 0; choice < top_k; ++choice) {
    unsigned best = 0, best_expert = 0;
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; ++i)
      if (keys[i] > best) best = keys[i], best_expert = 32 * i + lane;
    const unsigned winner =
        __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? best_expert : ~0u);
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; ++i)
      if (32u * i + lane == winner) keys[i] = 0;
    if (lane == choice) chosen = winner;
  }
  const float score = lane < top_k ? shared_scores[chosen] : 0;
  total = normalizes ? warp_reduce<Sum>(score) + 1e-20f : uses_sigmoid ? 1 : warp_reduce<Sum>(total);
  if (lane >= top_k) return;
  ranks[token * top_k + lane] = all_ranks[warp][chosen];
  if (blockIdx.y) return;
  routing[token * top_k + lane] = scale * score / total;
  atomicAdd(counts + chosen, 1);
}

// One block sorts the (token, expert) pairs into tiles of one expert each. Spare places get -1.
extern "C" __global__ void sort_pairs(const int* ranks, int num_pairs, int experts, int tile, int num_tiles,
                                      int* tile_ranks, int* tile_pairs) {
  __shared__ int sizes[32 * EXPERTS_PER_LANE], cursors[32 * EXPERTS_PER_LANE], used_tiles;
  for (int rank = threadIdx.x; rank < 32 * EXPERTS_PER_LANE; rank += blockDim.x) sizes[rank] = 0;
  await_previous_kernel();
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < num_pairs; pair += blockDim.x)
    if (ranks[pair] >= 0) atomicAdd(sizes + ranks[pair], 1);
  __syncthreads();
  if (threadIdx.x < 32) {
    int before = 0;
    for (int rank = threadIdx.x; rank < 32 * EXPERTS_PER_LANE; rank += 32) {
      const int own = ceil_div(sizes[rank], tile);
      int through = own;
      for (unsigned step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_sync(kAllLanes, through, threadIdx.x - step);
        if (threadIdx.x >= step) through += earlier;
      }
      cursors[rank] = (before + through - own) * tile;
      before += __shfl_sync(kAllLanes, through, 31);
    }
    if (threadIdx.x == 0) used_tiles = before;
  }
  __syncthreads();
  for (int rank = threadIdx.x / 32; rank < experts; rank += blockDim.x / 32) {
    const int start = cursors[rank], tiles = ceil_div(sizes[rank], tile), lane = threadIdx.x % 32;
    for (int i = lane; i < tiles; i += 32) tile_ranks[start / tile + i] = rank;
    for (int i = sizes[rank] + lane; i < tiles * tile; i += 32) tile_pairs[start + i] = -1;
  }
  for (int i = used_tiles + threadIdx.x; i < num_tiles; i += blockDim.x) tile_ranks[i] = -1;
  __syncthreads();
  // The order within an expert varies from run to run, but no result depends on it.
#pragma unroll 4
  for (int pair = threadIdx.x; pair < num_pairs; pair += blockDim.x)
    if (ranks[pair] >= 0) tile_pairs[atomicAdd(cursors + ranks[pair], 1)] = pair;
}
