// A group times many tokens, in AMX tiles. Sixteen lines of a panel are a tile as they lie.
// Registers: 0 to 3 hold sums, 4 and 5 tokens, 6 and 7 weights.
#pragma once

#include "ops/group.h"

namespace ktctl {
namespace {

constexpr int kAmxRows = 16;
constexpr int kAmxMinTokens = 5;  // Below this, vectors keep up with memory and waste no rows.

class AmxScope {
 public:
  AmxScope() {
    struct alignas(64) Config {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Config kConfig = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kConfig);
  }
  ~AmxScope() { _tile_release(); }
};

// GCC's tile intrinsics do not say that they touch memory.
KTCTL_INLINE void tile_memory_barrier(const void* used) { asm volatile("" : : "r"(used) : "memory"); }

constexpr int amx_passes(int tokens) { return ceil_div(tokens, 2 * kAmxRows); }

using AmxSums = uint32_t[2 * kAmxRows][kTileRows];

template <Method kMethod>
KTCTL_INLINE void accumulate_tiles(const Group& group, const AmxSums& sums, int first_token, int begin,
                                   int end) {
  const Floats scales[] = {weight_scales<kMethod>(group, 0), weight_scales<kMethod>(group, 1)};
  for (int token = begin; token < end; ++token) {
    KTCTL_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint32_t* raw = sums[token] + vector * kLanes;
      if constexpr (is_integer(kMethod)) {
        const Ints sum = load<Ints>(raw) + group.summary(first_token + token).byte_offset;
        accumulate<kMethod>(group, first_token + token, vector, sum, scales[vector]);
      } else {
        accumulate<kMethod>(group, first_token + token, vector, load<Floats>(raw), scales[vector]);
      }
    }
  }
}

#define KTCTL_TILE_DOT(sums, tokens, weights) \
  if constexpr (is_integer(kMethod)) {        \
    _tile_dpbsud(sums, tokens, weights);      \
  } else {                                    \
    _tile_dpbf16ps(sums, tokens, weights);    \
  }

// Each block's sums are scaled during the next block's tile work, which keeps both units busy.
template <Method kMethod>
__attribute__((noinline)) void multiply_with_amx(const Group& shared, int tokens, Prefetcher& prefetcher) {
  const Group group = shared;
  Prefetcher ahead = prefetcher;
  alignas(64) AmxSums sums;
  int waiting = 0, waiting_first = 0;
  for (int first = 0; first < tokens; first += 2 * kAmxRows) {
    const bool both_halves = tokens - first > kAmxRows;
    const uint8_t* values = group.values + first * group.row_bytes;
    tile_memory_barrier(group.lines.first);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    int scaled = 0;
    for (int line = 0; line < group.line_count; line += kAmxRows, values += kLineBytes) {
      _tile_stream_loadd(4, values, group.row_bytes);
      _tile_loadd(6, group.lines.at(0) + line * kLineBytes, kLineBytes);
      KTCTL_TILE_DOT(0, 4, 6)
      _tile_loadd(7, group.lines.at(1) + line * kLineBytes, kLineBytes);
      KTCTL_TILE_DOT(1, 4, 7)
      if (both_halves) {
        _tile_stream_loadd(5, values + kAmxRows * group.row_bytes, group.row_bytes);
        KTCTL_TILE_DOT(2, 5, 6)
        KTCTL_TILE_DOT(3, 5, 7)
      }
      for (int i = 0; i < kAmxRows; ++i) ahead.advance();
      const int share = lesser(waiting, scaled + kAmxRows / 2);
      accumulate_tiles<kMethod>(group, sums, waiting_first, scaled, share);
      scaled = share;
    }
    accumulate_tiles<kMethod>(group, sums, waiting_first, scaled, waiting);
    tile_memory_barrier(sums);
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][kPanelRows], sizeof sums[0]);
    if (both_halves) {
      _tile_stored(2, &sums[kAmxRows][0], sizeof sums[0]);
      _tile_stored(3, &sums[kAmxRows][kPanelRows], sizeof sums[0]);
    }
    tile_memory_barrier(sums);
    waiting = lesser(tokens - first, 2 * kAmxRows);
    waiting_first = first;
  }
  accumulate_tiles<kMethod>(group, sums, waiting_first, 0, waiting);
  prefetcher = ahead;
}

}  // namespace
}  // namespace ktctl
