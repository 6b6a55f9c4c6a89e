// A group times some tokens, in vector registers.
#pragma once

#include "ops/group.h"
#include "ops/streams.h"

namespace ktctl {
namespace {

// Adds `count` lines to the sums of kTokens tokens by kVectors vectors of rows.
template <class Codec, int kTokens, int kVectors>
KTCTL_INLINE void add_lines(typename Codec::Sum (&sums)[kTokens][kVectors], PanelPair& lines,
                            const uint8_t*& values, size_t row_bytes, int count, auto& prefetcher) {
  for (int line = 0; line < count; ++line, lines.first += kLineBytes, values += 4 * Codec::kTerms) {
    prefetcher.advance();
    typename Codec::Term terms[kVectors][Codec::kTerms];
    KTCTL_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) Codec::decode(lines.at(vector), terms[vector]);
    KTCTL_UNROLL
    for (int term = 0; term < Codec::kTerms; ++term) {
      KTCTL_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const Ints value = splat(load<int32_t>(values + token * row_bytes + 4 * term));
        KTCTL_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[token][vector] = Codec::add(sums[token][vector], terms[vector][term], value);
        }
      }
    }
  }
}

// Runs a whole group for the block of tokens and rows that starts at `first_token` and `first_vector`. One
// token's few sums wait on each other's latency, unless lines take turns between several chains of them.
template <Method kMethod, class Codec, int kTokens, int kVectors, int kChains>
KTCTL_INLINE void multiply_block(const Group& shared, int first_token, int first_vector, auto& prefetcher) {
  const Group group = shared;
  auto ahead = prefetcher;
  PanelPair lines{group.lines.at(first_vector), group.lines.stride};
  const uint8_t* values = group.values + first_token * group.row_bytes;
  typename Codec::Sum sums[kTokens][kVectors];
  const auto for_each_sum = [&](auto visit) __attribute__((always_inline)) {
    KTCTL_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      KTCTL_UNROLL
      for (int token = 0; token < kTokens; ++token) visit(token, vector);
    }
  };
  for_each_sum([&](int token, int vector) {
    sums[token][vector] = typename Codec::Sum{};
    if constexpr (__is_same(Codec, Int8Codec) && kDotKeepsOffset) {
      sums[token][vector] += group.summary(first_token + token).byte_offset;
    }
  });
  if constexpr (__is_same(Codec, Int4Codec)) {
    constexpr int kBlockLines = kStepColumns / line_columns(Method::kInt4);
    for (int block = 0; block < group.line_count / kBlockLines; ++block) {
      Ints parts[kTokens][kVectors] = {};
      add_lines<Codec>(parts, lines, values, group.row_bytes, kBlockLines, ahead);
      for_each_sum([&](int token, int vector) {
        const Ints steps =
            load_bytes(group.header.at(first_vector + vector, 1) + kScalesBytes + block * kPanelRows);
        const int32_t offset = group.summary(first_token + token).nibble_offsets[block];
        sums[token][vector] += (finish_nibbles(parts[token][vector]) + offset) * steps;
      });
    }
  } else if constexpr (kChains > 1) {
    typename Codec::Sum chains[kChains][1][kVectors] = {};
    for (int line = 0; line < group.line_count; line += kChains) {
      KTCTL_UNROLL
      for (auto& chain : chains) add_lines<Codec>(chain, lines, values, group.row_bytes, 1, ahead);
    }
    KTCTL_UNROLL
    for (auto& chain : chains) for_each_sum([&](int, int vector) { sums[0][vector] += chain[0][vector]; });
  } else {
    add_lines<Codec>(sums, lines, values, group.row_bytes, group.line_count, ahead);
  }
  for_each_sum([&](int token, int vector) {
    accumulate<kMethod>(group, first_token + token, first_vector + vector, sums[token][vector],
                        weight_scales<kMethod>(group, first_vector + vector));
  });
  prefetcher = ahead;
}

// Tokens in a block of two vectors: as many sums as leave registers for the terms and one value.
template <class Codec>
constexpr int kBlockTokens =
    kRegisters == 32 ? (Codec::kTerms > 1 ? 4 : 8) : (__is_same(Codec, F32Codec) ? 6 : 4);

template <class Codec>
constexpr int vector_passes(int tokens) {
  return ceil_div(tokens, kBlockTokens<Codec>) * (kTileVectors / 2);
}

// The matrix-matrix path: full blocks of tokens, then one block of the rest.
template <Method kMethod, class Codec, int kTokens = kBlockTokens<Codec>>
__attribute__((noinline)) void multiply_blocks(const Group& group, int token, int tokens,
                                               Prefetcher& prefetcher) {
  constexpr int kChains = kTokens == 1 && kMethod == Method::kFp8 ? 2 : 1;
  for (; token + kTokens <= tokens; token += kTokens) {
    for (int vector = 0; vector < kTileVectors; vector += 2) {
      multiply_block<kMethod, Codec, kTokens, 2, kChains>(group, token, vector, prefetcher);
    }
  }
  if constexpr (kTokens > 1) {
    if (token < tokens) multiply_blocks<kMethod, Codec, kTokens - 1>(group, token, tokens, prefetcher);
  }
}

// The matrix-vector path reads one panel after another. That is one unbroken stream, also from task to task,
// which the hardware's prefetcher follows far better than two short ones.
template <Method kMethod, class Codec, Streaming kStreaming>
void multiply_panels(const Product& product) {
  constexpr int kPanelVectors = kPanelRows / kLanes;
  const int columns = round_up(product.columns, kColumnMultiple);
  const uint8_t* weights = product.weights;
  for (int panel = 0; panel < 2 * product.tiles; ++panel) {
    for (int first = 0; first < columns; first += group_columns(kMethod)) {
      const Group group = group_at<kMethod>(product, first, {weights, 0}, product.sums + panel * kPanelRows);
      StreamPrefetcher<kStreaming> prefetcher(weights);
      for (int i = 0; i < header_bytes(kMethod) / kLineBytes; ++i) prefetcher.advance();
      multiply_block<kMethod, Codec, 1, kPanelVectors, 4 / kPanelVectors>(group, 0, 0, prefetcher);
      weights = group.lines.first + group.line_count * kLineBytes;
    }
  }
}

// Says whether it did. On a Xeon, lines that need decoding are a twentieth faster with both panels at once,
// as they are taken for several tokens.
template <Method kMethod, class Codec>
bool multiply_as_one_stream(const Product& product) {
  using enum Streaming;
  constexpr bool kWide = kLanes == kPanelRows, kShortLoop = kWide && kMethod != Method::kFp8;
  const Streaming streaming = best_streaming();
  if (streaming == kIntoFirstCache) {
    multiply_panels<kMethod, Codec, kIntoFirstCache>(product);
  } else if (kShortLoop && streaming == kLeftToHardware) {
    multiply_panels<kMethod, Codec, kLeftToHardware>(product);
  } else if (kWide && Codec::kTerms > 1 && streaming == kIntoSecondCache) {
    return false;
  } else {
    multiply_panels<kMethod, Codec, kIntoSecondCache>(product);
  }
  return true;
}

}  // namespace
}  // namespace ktctl
