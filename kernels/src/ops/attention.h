// Attention over cache pages with a running softmax. A query's arithmetic depends only on its own position,
// so it gives the same bits in any batch.
#pragma once

#include "isa.h"
#include "simd/simd.h"

namespace ktctl {
namespace {

constexpr int kQueryBlock = 6;
constexpr int kAttentionVectors =
    kRegisters / 8;  // 6 queries by these, plus the vectors, fill the registers.

void store_token(const float* key, const float* value, int size, int slot, uint16_t* page) {
  const int width = round_up(size, kHeadMultiple);
  for (int first = 0; first < size; first += kLanes) {
    Floats keys{}, values{};
    if (first + kLanes <= size) {
      keys = load<Floats>(key + first);
      values = load<Floats>(value + first);
    } else {
      __builtin_memcpy(&keys, key + first, (size - first) * sizeof(float));
      __builtin_memcpy(&values, value + first, (size - first) * sizeof(float));
    }
    uint16_t halves[kLanes];
    store_halves(halves, keys);
    for (int lane = 0; lane < kLanes; ++lane) page[(first + lane) * kPageTokens + slot] = halves[lane];
    store_halves(page + (kPageTokens + slot) * width + first, values);
  }
}

// target[query] = keep[query] * target[query] + left[query] x right, where right is [depth][columns] in
// halves.
struct HalfProduct {
  const float* left;
  int left_stride;
  const uint16_t* right;
  const uint16_t* prefetch;  // Laid out as `right`.
  int depth;
  int columns;
  const float* keep;  // Null starts from zero.
  float* target;
};

template <int kQueries, int kVectors = kAttentionVectors>
KTCTL_INLINE void multiply_halves(const HalfProduct& product, int column = 0) {
  const int columns = product.columns;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    Floats sums[kQueries][kVectors];
    float* target = product.target + column;
    KTCTL_UNROLL
    for (int i = 0; i < kQueries * kVectors; ++i) {
      const int query = i / kVectors, vector = i % kVectors;
      sums[query][vector] =
          product.keep ? load<Floats>(target + query * columns + vector * kLanes) * product.keep[query]
                       : Floats{};
    }
    for (int k = 0; k < product.depth; ++k) {
      Floats right[kVectors];
      KTCTL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const int offset = k * columns + column + vector * kLanes;
        if (vector % 2 == 0) prefetch_stream(product.prefetch + offset);
        right[vector] = load_halves(product.right + offset);
      }
      KTCTL_UNROLL
      for (int i = 0; i < kQueries * kVectors; ++i) {
        const int query = i / kVectors, vector = i % kVectors;
        const Floats left = splat(product.left[query * product.left_stride + k]);
        sums[query][vector] = multiply_add(left, right[vector], sums[query][vector]);
      }
    }
    KTCTL_UNROLL
    for (int i = 0; i < kQueries * kVectors; ++i) {
      store(target + i / kVectors * columns + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
  if constexpr (kVectors > 1) multiply_halves<kQueries, kVectors / 2>(product, column);
}

// Turns one page's scores into weights, and returns what the output so far must be multiplied by.
KTCTL_INLINE float update_softmax(float* scores, int visible, PartialSoftmax& softmax) {
  constexpr int kVectors = kPageTokens / kLanes;
  Floats masked[kVectors], peaks = splat(softmax.peak), totals{};
  KTCTL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    masked[i] = lane_numbers() + i * kLanes < visible ? load<Floats>(scores + i * kLanes) : splat(-kInfinity);
    peaks = larger(peaks, masked[i]);
  }
  const float peak = max_of(peaks);
  KTCTL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Floats weights = exponential(masked[i] - peak);
    store(scores + i * kLanes, weights);
    totals += weights;
  }
  const float keep = peak == softmax.peak ? 1 : exponential(splat(softmax.peak - peak))[0];
  softmax = {peak, softmax.total * keep + sum_of(totals)};
  return keep;
}

template <int kQueries = kQueryBlock>
void attend_page(const AttentionSpan& span, int page, const uint16_t* next, int query) {
  const int width = span.width, before = page * kPageTokens;
  for (; query + kQueries <= span.count; query += kQueries) {
    const int visible = lesser(span.visible[query + kQueries - 1] - before, kPageTokens);
    if (visible <= 0) continue;
    alignas(64) float scores[kQueries][kPageTokens];
    float keep[kQueries];
    const uint16_t* keys = span.pages[page];
    multiply_halves<kQueries>(
        {span.queries + query * width, width, keys, next, width, kPageTokens, nullptr, scores[0]});
    for (int i = 0; i < kQueries; ++i) {
      keep[i] = update_softmax(scores[i], span.visible[query + i] - before, span.softmax[query + i]);
    }
    const int values = kPageTokens * width;
    multiply_halves<kQueries>({scores[0], kPageTokens, keys + values, next + values, visible, width, keep,
                               span.outputs + query * width});
  }
  if constexpr (kQueries > 1) {
    if (query < span.count) attend_page<kQueries - 1>(span, page, next, query);
  }
}

void attend(const AttentionSpan& span) {
  __builtin_memset(span.outputs, 0, sizeof(float) * span.count * span.width);
  // Finite, so that a query that sees nothing here never subtracts infinity from itself.
  for (int query = 0; query < span.count; ++query) span.softmax[query] = {-1e30f, 0};
  const int pages = ceil_div(span.visible[span.count - 1], kPageTokens);
  for (int page = 0; page < pages; ++page) {
    attend_page(span, page, page + 1 < pages ? span.pages[page + 1] : span.next_page, 0);
  }
}

}  // namespace
}  // namespace ktctl
