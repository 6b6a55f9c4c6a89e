// From a sequence's logits to its next token, by the rules of ktctl/engine/sampling.py.
//
// Nothing is sorted. The vocabulary is cut into runs, whose peaks rule most of them out, and each filter's
// threshold is then found among the remaining tokens by bisection.
#include "common.cuh"

constexpr int kInPrompt = 1 << 30;  // in a token's count
// Weights are summed as integers, so that their order does not matter. A token below one unit is never drawn.
constexpr float kUnits = 0x1p32f, kLogOfUnit = -22.18f;

// As sampler.py writes them.
struct Settings {
  float temperature;  // 0 is greedy
  float top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  int top_k, has_bias, has_mask;
  unsigned seed_low, seed_high;
};

// With guesses, the kernels run once for each `row` of the one sequence, and draw while the guesses hold.
// Without, it is -1.
__device__ inline bool is_reached(const Token* tokens, const Sequence& sequence, const int* drawn, int row) {
  return row <= 0 || (row < sequence.count && drawn[row - 1] == tokens[row].id);
}

// Penalties, bias and mask. A warp takes one run of RUN tokens, and leaves its peak and its weights' sum.
extern "C" __global__ void adjust_logits(const Token* tokens, const Sequence* sequences, const int* drawn,
                                         int guess_row, const Settings* all_settings, const float* logits,
                                         int vocabulary, const int* counts, const float* biases,
                                         const unsigned* masks, float* adjusted, float2* summaries) {
  const int sampler = sequences[blockIdx.y].sampler, runs = ceil_div(vocabulary, RUN),
            lane = threadIdx.x % 32;
  const int run = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  await_previous_kernel();
  if (sampler < 0 || run >= runs || !is_reached(tokens, sequences[0], drawn, guess_row)) return;
  const Settings settings = all_settings[sampler];
  const bool penalizes =
      settings.presence_penalty || settings.frequency_penalty || settings.repetition_penalty != 1;
  const u64 row = u64(blockIdx.y) * vocabulary, own = u64(sampler) * vocabulary;
  float values[RUN / 32], peak = -infinity(), total = 0;
#pragma unroll
  for (int i = 0; i < RUN / 32; ++i) values[i] = logits[row + min(RUN * run + 32 * i + lane, vocabulary - 1)];
#pragma unroll
  for (int i = 0; i < RUN / 32; ++i) {
    const int token = RUN * run + 32 * i + lane;
    float& value = values[i];
    if (token >= vocabulary) {
      value = -infinity();
      continue;
    }
    if (const int count = penalizes ? counts[own + token] : 0) {
      value = value > 0 ? value / settings.repetition_penalty : value * settings.repetition_penalty;
      if (const int drawn = count & ~kInPrompt)
        value -= settings.frequency_penalty * drawn + settings.presence_penalty;
    }
    if (settings.has_bias) value += biases[own + token];
    if (value != value) value = infinity();
    if (settings.has_mask &&
        !(masks[(sampler * MASKS + max(guess_row, 0)) * ceil_div(vocabulary, 32) + token / 32] >> lane & 1))
      value = -infinity();
    adjusted[row + token] = value;
    peak = fmaxf(peak, value);
  }
  peak = warp_reduce<Max>(peak);
  if (settings.temperature && peak > -infinity())
    for (const float value : values) total += __expf((value - peak) / settings.temperature);
  total = warp_reduce<Sum>(total);
  if (lane == 0) summaries[blockIdx.y * runs + run] = {peak, total};
}

__device__ inline float from_sort_key(unsigned key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

// The highest value between `floor` and `peak` such that the items from there up weigh `needed`, or else
// `floor`.
template <class Weigh>
__device__ inline float threshold(const float2* items, int count, float floor, float peak, u64 needed,
                                  Weigh weigh) {
  if (count <= 256 && count <= blockDim.x) {  // each of a few items is tried at once
    const float own = threadIdx.x < count ? items[threadIdx.x].x : -infinity();
    __shared__ float values[256];
    __shared__ u64 weights[256];
    if (threadIdx.x < count) values[threadIdx.x] = own, weights[threadIdx.x] = weigh(own);
    __syncthreads();
    u64 sum = 0;
    if (threadIdx.x < count) {
#pragma unroll 8
      for (int i = 0; i < count; ++i) sum += values[i] >= own ? weights[i] : 0;
    }
    return block_reduce<Max>(sum >= needed ? fmaxf(own, floor) : floor, floor);
  }
  unsigned lowest = sort_key(floor), highest = sort_key(peak);
  while (lowest < highest) {
    const unsigned middle = highest - (highest - lowest) / 2;
    u64 sum = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      if (const float value = items[i].x; sort_key(value) >= middle) sum += weigh(value);
    if (block_reduce<Sum>(sum) >= needed) {
      lowest = middle;
    } else {
      highest = middle - 1;
    }
  }
  return from_sort_key(lowest);
}

// SplitMix64's finalizer.
__device__ inline u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// A block takes one sequence. `drawn` gets -1 if the logits are not finite.
extern "C" __global__ void draw_token(const Token* tokens, const Sequence* sequences,
                                      const Settings* all_settings, const float* adjusted,
                                      const float2* summaries, int vocabulary, float2* candidates,
                                      int* counts, int* last_drawn, int* drawn, int guess_row) {
  __shared__ int num_candidates;
  const Sequence sequence = sequences[blockIdx.x];
  await_previous_kernel();
  if (sequence.sampler < 0) return;
  if (!is_reached(tokens, sequence, drawn, guess_row)) {
    if (threadIdx.x == 0) drawn[guess_row] = -1;
    return;
  }
  drawn += max(guess_row, 0);
  const Settings settings = all_settings[sequence.sampler];
  const int runs = ceil_div(vocabulary, RUN), lane = threadIdx.x % 32;
  const float temperature = settings.temperature;
  adjusted += u64(blockIdx.x) * vocabulary;
  candidates += u64(blockIdx.x) * vocabulary;
  summaries += blockIdx.x * runs;
  if (threadIdx.x == 0) num_candidates = 0;

  float own_peak = -infinity();
  for (int run = threadIdx.x; run < runs; run += blockDim.x) own_peak = fmaxf(own_peak, summaries[run].x);
  const float peak = block_reduce<Max>(own_peak, -infinity());
  if (fabsf(peak) == infinity()) {
    if (threadIdx.x == 0) drawn[blockIdx.x] = -1, last_drawn[sequence.sampler] = 0;
    return;
  }
  const auto one = [](float) { return u64(1); };
  const auto weight = [&](float value) { return u64(kUnits * __expf((value - peak) / temperature)); };
  const bool has_top_k = temperature && settings.top_k, has_top_p = temperature && settings.top_p < 1;
  const float min_p_floor = peak + temperature * fmaxf(logf(settings.min_p), kLogOfUnit);
  float floor = has_top_p ? peak + temperature * kLogOfUnit : min_p_floor, total = 0;
  if (has_top_k) {
    // No more than a bound: `top_k` threads each have a run that reaches it.
    float ceiling = peak;
    for (int step = 0; step < 8; ++step) {
      const float middle = (floor + ceiling) / 2;
      (__syncthreads_count(own_peak >= middle) >= settings.top_k ? floor : ceiling) = middle;
    }
  } else if (has_top_p) {
    for (int run = threadIdx.x; run < runs; run += blockDim.x)
      total += summaries[run].y * __expf((summaries[run].x - peak) / temperature);
    total = block_reduce<Sum>(total);
    // Even a whole vocabulary of tokens below this would not fill what top_p leaves out.
    floor = fmaxf(floor, peak + temperature * fminf(0, logf((1 - settings.top_p) * total / vocabulary)));
  }

  for (int first = threadIdx.x - lane; first < runs; first += blockDim.x) {
    unsigned open = __ballot_sync(kAllLanes, first + lane < runs && summaries[first + lane].x >= floor);
    for (; open; open &= open - 1) {
      const int start = RUN * (first + __ffs(open) - 1) + lane;
      float values[RUN / 32];
#pragma unroll
      for (int i = 0; i < RUN / 32; ++i)
        values[i] = start + 32 * i < vocabulary ? adjusted[start + 32 * i] : -infinity();
#pragma unroll
      for (int i = 0; i < RUN / 32; ++i)
        if (values[i] >= floor)
          candidates[atomicAdd(&num_candidates, 1)] = {values[i], __uint_as_float(start + 32 * i)};
    }
  }
  __syncthreads();
  const int count = num_candidates;
  if (has_top_k) floor = threshold(candidates, count, floor, peak, settings.top_k, one);
  if (has_top_p) {
    u64 kept = 0;
    for (int i = threadIdx.x; has_top_k && i < count; i += blockDim.x)
      if (candidates[i].x >= floor) kept += weight(candidates[i].x);
    const float whole = has_top_k ? block_reduce<Sum>(kept) : kUnits * total;
    floor =
        fmaxf(min_p_floor, threshold(candidates, count, floor, peak, u64(settings.top_p * whole), weight));
  }

  // The largest logit plus Gumbel noise. The noise depends on the seed, the position and the token alone.
  const u64 stream = mix(mix(u64(settings.seed_high) << 32 | settings.seed_low) +
                         tokens[guess_row < 0 ? sequence.last : guess_row].position);
  u64 best = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const unsigned token = __float_as_uint(candidates[i].y);
    if (candidates[i].x < floor) continue;
    const float uniform = ((mix(stream + 0x9E3779B97F4A7C15 * token) >> 41) + 0.5f) * 0x1p-23f;
    const float score = temperature ? (candidates[i].x - peak) / temperature - logf(-logf(uniform)) : 0;
    best = Max()(best, u64(sort_key(score)) << 32 | ~token);
  }
  const int token = ~unsigned(block_reduce<Max>(best));
  if (threadIdx.x == 0) {
    drawn[blockIdx.x] = last_drawn[sequence.sampler] = token;
    ++counts[u64(sequence.sampler) * vocabulary + token];
  }
}
