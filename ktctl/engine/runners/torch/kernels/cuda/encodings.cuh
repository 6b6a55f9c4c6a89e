// A decoder for each encoding of docs/weight-format.md. All of them use integer operations and bfloat16
// arithmetic alone, so none needs FP8 units.
//
// A warp decodes a panel in chunks of four blocks of 32 columns. Of each block, lane 4g + t gets rows 2g and
// 2g + 1, columns 8t to 8t + 7, which is how `mma` takes its left operand once the columns are renumbered.
#pragma once

#include "common.cuh"

constexpr int kChunkColumns = 128, kChunkBlocks = 4, kBlockColumns = 32, kLineBytes = 64, kPanelRows = 16;

// A matrix is padded to 64 columns, so its last chunk may be half there.
__device__ inline bool is_whole(int chunk, int columns) { return columns - chunk * kChunkColumns > 64; }

// Eight columns of two rows, exact in bfloat16 but still without the rows' scales.
struct Fragment {
  uint4 even, odd;
};

__device__ inline void multiply(float (&sums)[4], const Fragment& weights, uint4 inputs) {
  mma(sums, weights.even.x, weights.odd.x, weights.even.y, weights.odd.y, inputs.x, inputs.y);
  mma(sums, weights.even.z, weights.odd.z, weights.even.w, weights.odd.w, inputs.z, inputs.w);
}

constexpr unsigned kOnes = 0x3F803F80, kMinusZeros = 0x80008000;

// These two decode bytes 0 and 2. With 128 for its exponent, a bfloat16's mantissa counts in ones.
__device__ inline unsigned decode_int8(unsigned bytes) {
  return fma_pair(mask_and_flip(bytes, 0x007F007F, 0x43004300), kOnes,
                  mask_and_flip(bytes, 0x00800080, 0xC380C380));
}

__device__ inline unsigned decode_e4m3(unsigned bytes) {
  constexpr unsigned kRebias = 0x7B807B80;  // 2^120
  return fma_pair((bytes << 4 & 0x07F007F0) | (bytes << 8 & 0x80008000), kRebias, kMinusZeros);
}

// A lane's lines of one chunk. Each line holds a word for each row.
template <int kLinesPerLane, int kGroupChunks, int kHeaderBytes>
struct Lines {
  static constexpr int kChunkBytes = kChunkBlocks * 4 * kLinesPerLane * kLineBytes;
  static constexpr bool kScaled = kHeaderBytes > 0;
  static constexpr int kChunksPerScale = kGroupChunks;

  uint2 words[kChunkBlocks][kLinesPerLane];
  float2 scales;  // of the even row and the odd one

  // Returns the group's header.
  __device__ const byte* load(const byte* panel, unsigned chunk, bool is_whole) {
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const byte* group = panel + chunk / kGroupChunks * (kHeaderBytes + kGroupChunks * kChunkBytes);
    const byte* lines = group + chunk % kGroupChunks * kChunkBytes + (8 * g + t * kLinesPerLane * kLineBytes);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
#pragma unroll
      for (int line = 0; line < kLinesPerLane; ++line) {
        words[block][line] = {0, 0};
        if (block < 2 || is_whole)
          words[block][line] =
              load_weights(lines + kHeaderBytes + (4 * block * kLinesPerLane + line) * kLineBytes);
      }
    }
    scales = {1, 1};
    if (kScaled) {
      const uint2 bits = load_weights(group + 8 * g);
      scales = {__uint_as_float(bits.x), __uint_as_float(bits.y)};
    }
    return group;
  }
};

struct Int4 : Lines<1, 2, 192> {
  uint2 steps;  // of block t, for eight rows

  __device__ void load(const byte* panel, unsigned chunk, bool is_whole) {
    const byte* header = Lines::load(panel, chunk, is_whole);
    steps = load_weights(header + 64 + (chunk % 2 * kChunkBlocks + threadIdx.x % 4) * kPanelRows +
                         threadIdx.x % 32 / 16 * 8);
  }

  __device__ Fragment decode(int block) const {
    const int lane = threadIdx.x % 32, row = lane / 4 % 4 * 2;
    const unsigned own = decode_int8(__byte_perm(steps.x, steps.y, row * 0x101 + 0x100) ^ 0x00800080);
    const unsigned both = __shfl_sync(kAllLanes, own, (lane & ~3) | block);
    return {decode_row(words[block][0].x, low_twice(both)), decode_row(words[block][0].y, high_twice(both))};
  }

  // step * (128 + nibble) - step * 136, of which the second term and the result are exact.
  static __device__ uint4 decode_row(unsigned word, unsigned step) {
    const unsigned offset = fma_pair(step, 0xC308C308, kMinusZeros), bytes = __byte_perm(word, 0, 0x3120);
    const auto pair = [&](int shift) {
      return fma_pair(mask_and_flip(bytes >> shift, 0x000F000F, 0x43004300), step, offset);
    };
    return {pair(0), pair(8), pair(4), pair(12)};
  }
};

struct Int8 : Lines<2, 2, 64> {
  __device__ Fragment decode(int block) const {
    const uint2* lines = words[block];
    return {decode_row(lines[0].x, lines[1].x), decode_row(lines[0].y, lines[1].y)};
  }

  static __device__ uint4 decode_row(unsigned first, unsigned second) {
    return {decode_int8(__byte_perm(first, 0, 0x0100)), decode_int8(__byte_perm(first, 0, 0x0302)),
            decode_int8(__byte_perm(second, 0, 0x0100)), decode_int8(__byte_perm(second, 0, 0x0302))};
  }
};

struct Fp8 : Lines<2, 1, 64> {
  __device__ Fragment decode(int block) const {
    const uint2* lines = words[block];
    return {decode_row(lines[0].x, lines[1].x), decode_row(lines[0].y, lines[1].y)};
  }

  static __device__ uint4 decode_row(unsigned first, unsigned second) {
    return {decode_e4m3(first), decode_e4m3(first >> 8), decode_e4m3(second), decode_e4m3(second >> 8)};
  }
};

struct Bf16 : Lines<4, 1, 0> {
  __device__ Fragment decode(int block) const {
    const uint2* lines = words[block];
    return {{lines[0].x, lines[1].x, lines[2].x, lines[3].x},
            {lines[0].y, lines[1].y, lines[2].y, lines[3].y}};
  }
};

// These two round each weight to bfloat16.
struct F16 : Bf16 {
  __device__ Fragment decode(int block) const {
    const auto pair = [](unsigned both) { return make_pair(low_half(both), high_half(both)); };
    const auto row = [&](uint4 all) { return uint4{pair(all.x), pair(all.y), pair(all.z), pair(all.w)}; };
    const Fragment halves = Bf16::decode(block);
    return {row(halves.even), row(halves.odd)};
  }
};

struct F32 : Lines<8, 1, 0> {
  __device__ Fragment decode(int block) const {
    const auto pair = [&](int line, bool odd) {
      const uint2 first = words[block][line], second = words[block][line + 1];
      return make_pair(__uint_as_float(odd ? first.y : first.x), __uint_as_float(odd ? second.y : second.x));
    };
    const auto row = [&](bool odd) { return uint4{pair(0, odd), pair(2, odd), pair(4, odd), pair(6, odd)}; };
    return {row(false), row(true)};
  }
};

#include "block_encodings.cuh"
