// The one decoder of the block encodings, in which a weight is scale * level - minimum. A block's scale and
// then each weight are rounded to bfloat16. The end of encodings.cuh includes this.
#pragma once

// One row's part of a header, for one block.
struct ScaleBits {
  unsigned group, first, second;
  int chunk;
};

// A header has kGroup bytes a row, then kFirst for each block and row, then kSecond for each.
template <int kGroup, int kFirst, bool kMinimums, int kSecond = 0>
struct ScaleLayout {
  static constexpr int kGroupBytes = kGroup, kFirstBytes = kFirst, kSecondBytes = kSecond, kBlocksPerItem = 1;
  static constexpr bool kHasMinimums = kMinimums;
};

// Each gives a block's scale and minimum.
struct HalfScales : ScaleLayout<0, 2, false> {
  static __device__ float2 decode(ScaleBits bits) { return {low_half(bits.first), 0}; }
};

struct HalfScalesAndMinimums : ScaleLayout<0, 4, true> {
  static __device__ float2 decode(ScaleBits bits) { return {low_half(bits.first), high_half(bits.first)}; }
};

struct Steps : ScaleLayout<4, 1, false> {
  static __device__ float2 decode(ScaleBits bits) {
    return {__uint_as_float(bits.group) * static_cast<signed char>(bits.first), 0};
  }
};

struct OddSteps : ScaleLayout<4, 1, false> {
  static constexpr int kBlocksPerItem = 2;
  static __device__ float2 decode(ScaleBits bits) {
    return {__uint_as_float(bits.group) * (2 * (bits.first >> bits.chunk % 2 * 4 & 15) + 1), 0};
  }
};

struct E4m3Steps : ScaleLayout<4, 1, false> {
  static __device__ float2 decode(ScaleBits bits) {
    return {__uint_as_float(bits.group) * (__uint_as_float((bits.first & 127) << 20) * 0x1p120f), 0};
  }
};

template <int kBits>
struct StepsAndMinimums : ScaleLayout<4, kBits / 4, true> {
  static __device__ float2 decode(ScaleBits bits) {
    constexpr unsigned kMask = (1 << kBits) - 1;
    return {low_half(bits.group) * (bits.first & kMask),
            high_half(bits.group) * (bits.first >> kBits & kMask)};
  }
};

struct Exponents : ScaleLayout<0, 1, false> {
  static __device__ float2 decode(ScaleBits bits) {
    const unsigned code = bits.first & 255;
    return {__uint_as_float(code > 2 ? (code - 2) << 23 : code << 21), 0};
  }
};

__device__ inline float2 with_zero_point(unsigned scale, unsigned zero_point) {
  return {__uint_as_float(scale), __uint_as_float(scale) * (zero_point & 15)};
}

struct ZeroPoints : ScaleLayout<0, 2, true, 1> {
  static __device__ float2 decode(ScaleBits bits) {
    return with_zero_point(bits.first << 16 | (bits.second & 0xF0) << 8, bits.second);
  }
};

struct GroupZeroPoints : ScaleLayout<4, 0, true> {
  static __device__ float2 decode(ScaleBits bits) { return with_zero_point(bits.group & ~15u, bits.group); }
};

struct FloatScales : ScaleLayout<0, 4, true, 4> {
  static __device__ float2 decode(ScaleBits bits) {
    return {__uint_as_float(bits.first), __uint_as_float(bits.second)};
  }
};

// Two neighbouring rows' items of a header. They are taken apart only when they are used, not to wait for
// them.
template <int kBytes>
struct ItemPair {
  uint2 bits;

  __device__ void load(const byte* items, unsigned index) {
    const byte* own = items + (index * kPanelRows + threadIdx.x % 32 / 4 * 2) * kBytes;
    if (kBytes == 4) bits = load_weights(own);
    if (kBytes == 2) bits.x = ::load<unsigned>(own);
    if (kBytes == 1) bits.x = ::load<unsigned short>(own);
  }

  // What lies above the item's own bits is not defined.
  __device__ unsigned of(bool odd) const {
    return kBytes == 0 ? 0 : !odd ? bits.x : kBytes == 4 ? bits.y : bits.x >> 8 * kBytes % 32;
  }
};

// A level is its code less kZeroCode.
template <int kZeroCode>
struct Linear {
  static constexpr int kZero = kZeroCode;
  static __device__ uint2 bytes(unsigned, uint2 codes) { return codes; }
};

template <int kOffset, int... kLevels>
struct Table {
  static constexpr int kZero = kOffset;

  static constexpr __device__ unsigned word(int index) {
    constexpr int kAll[] = {kLevels...};
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= unsigned(kAll[4 * index + i] + kOffset) << 8 * i;
    return result;
  }

  // A permutation looks up four nibbles among eight bytes, and their top bits choose between two such.
  static __device__ uint2 bytes(unsigned nibbles, uint2) {
    constexpr unsigned kWords[] = {word(0), word(1), word(2), word(3)};
    const unsigned low = nibbles & 0x77777777, choice = mask_and_flip(nibbles >> 1, 0x44444444, 0x32103210);
    const auto four = [&](int shift) {
      return __byte_perm(__byte_perm(kWords[0], kWords[1], low >> shift),
                         __byte_perm(kWords[2], kWords[3], low >> shift), choice >> shift);
    };
    const unsigned first = four(0), second = four(16);
    return {__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531)};
  }
};

using Iq4Levels = Table<128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using Iq3SLevels = Table<15, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;
using Iq3XxsLevels = Table<62, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62>;
using E2m1Levels = Table<12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

// A code has kLow bits in the lines and kHigh in the header. The four lanes of a pair of rows each work out a
// quarter of a chunk's scales, and pass them round.
template <int kLow, int kHigh, int kScaleColumns, int kGroupChunks, class Scales, class Levels>
struct Blocks {
  static constexpr bool kScaled = false;
  static constexpr int kChunksPerScale = 1;
  static constexpr int kSlots = kBlockColumns / kScaleColumns,
                       kItems = 4 * kSlots * kGroupChunks / Scales::kBlocksPerItem;
  static constexpr int kFirstAt = kPanelRows * Scales::kGroupBytes;
  static constexpr int kSecondAt = kFirstAt + kPanelRows * kItems * Scales::kFirstBytes;
  static constexpr int kHighAt = kSecondAt + kPanelRows * kItems * Scales::kSecondBytes;
  static constexpr int kBytesPerBit = 4 * kLineBytes, kLowAt = kHighAt + kGroupChunks * kHigh * kBytesPerBit;
  // Levels that start at 0 are counted from their middle, which halves what the scale's rounding costs.
  static constexpr int kMiddle = Levels::kZero ? 0 : 1 << (kLow + kHigh - 1);

  uint2 low_words[kLow], high_words[kHigh ? kHigh : 1];
  ItemPair<Scales::kGroupBytes> whole;
  ItemPair<Scales::kFirstBytes> first[kSlots];
  ItemPair<Scales::kSecondBytes> second[kSlots];
  int index;
  float2 scales;

  __device__ void load(const byte* panel, unsigned chunk, bool is_whole) {
    const unsigned t = threadIdx.x % 4, place = chunk % kGroupChunks, rows_at = threadIdx.x % 32 / 4 * 8;
    const byte* group = panel + chunk / kGroupChunks * (kLowAt + kGroupChunks * kLow * kBytesPerBit);
    const byte* low = group + (rows_at + (kLow == 8 ? 2 : 1) * t * kLineBytes) + place * kLow * kBytesPerBit;
    const byte* high = group + (rows_at + t * kLineBytes) + place * kHigh * kBytesPerBit;
#pragma unroll
    for (int i = 0; i < kLow; ++i) {
      low_words[i] = {0, 0};
      if (i < kLow / 2 || is_whole)
        low_words[i] = load_weights(low + kLowAt + (kLow == 8 ? i / 2 * 8 + i % 2 : 4 * i) * kLineBytes);
    }
#pragma unroll
    for (int i = 0; i < kHigh; ++i) high_words[i] = load_weights(high + kHighAt + i * kBytesPerBit);
    whole.load(group, 0);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int item = (4 * kSlots * place + (kSlots == 1 ? t : 4 * slot + t % 2 * 2 + t / 2)) % kItems;
      first[slot].load(group + kFirstAt, item);
      second[slot].load(group + kSecondAt, item);
    }
    index = chunk;
    scales = {1, 1};
  }

  __device__ Fragment decode(int block) const {
    const int lane = threadIdx.x % 32, slot = kSlots == 1 ? 0 : block / 2;
    const int source = kSlots == 1 ? (lane & ~3) | block : (lane & ~1) | block % 2;
    const auto of_row = [&](bool odd) {
      return Scales::decode({whole.of(odd), first[slot].of(odd), second[slot].of(odd), index});
    };
    const auto share = [&](float even, float odd) {
      const unsigned both = make_pair(even, odd);
      return Scales::kFirstBytes ? __shfl_sync(kAllLanes, both, source) : both;
    };
    const float2 even = of_row(false), odd = of_row(true);
    const unsigned scale = share(even.x, odd.x);
    const unsigned offset =
        Scales::kHasMinimums ? share(kMiddle * even.x - even.y, kMiddle * odd.x - odd.y) : kMinusZeros;
    return {decode_row(block, false, low_twice(scale), low_twice(offset)),
            decode_row(block, true, high_twice(scale), high_twice(offset))};
  }

  __device__ uint4 decode_row(int block, bool odd, unsigned scale, unsigned offset) const {
    const auto word = [&](uint2 both) { return odd ? both.y : both.x; };
    const auto codes = [&](int half) {
      if (kLow == 8) return word(low_words[(2 * block + half) % kLow]);
      const int bit = (2 * block + half) * kLow, high_bit = (2 * block + half) * kHigh;
      const unsigned low = word(low_words[bit / 8]) >> bit % 8 & ((1 << kLow) - 1) * 0x01010101u;
      if (!kHigh) return low;
      const unsigned high = word(high_words[high_bit / 8]);
      const int shift = high_bit % 8 - kLow;
      return mask_and_flip(shift < 0 ? high << -shift : high >> shift,
                           (((1 << kHigh) - 1) << kLow) * 0x01010101u, low);
    };
    const uint2 bytes = Levels::bytes(word(low_words[block % kLow]), {codes(0), codes(1)});
    const auto pair = [&](unsigned four, int which) {
      constexpr unsigned kLess = (0xC300 + Levels::kZero + kMiddle) * 0x10001u;
      const unsigned levels = Levels::kZero == 128
                                  ? decode_int8(four >> 8 * which)
                                  : fma_pair(__byte_perm(four, 0x43, 0x4240 + 0x101 * which), kOnes, kLess);
      return fma_pair(levels, scale, offset);
    };
    return {pair(bytes.x, 0), pair(bytes.x, 1), pair(bytes.y, 0), pair(bytes.y, 1)};
  }
};

using Q4_0 = Blocks<4, 0, 32, 1, HalfScales, Linear<8>>;
using Q5_0 = Blocks<4, 1, 32, 1, HalfScales, Linear<16>>;
using Q8_0 = Blocks<8, 0, 32, 1, HalfScales, Linear<128>>;
using Iq4_Nl = Blocks<4, 0, 32, 1, HalfScales, Iq4Levels>;
using Q4_1 = Blocks<4, 0, 32, 1, HalfScalesAndMinimums, Linear<0>>;
using Q5_1 = Blocks<4, 1, 32, 1, HalfScalesAndMinimums, Linear<0>>;
using Q2_K = Blocks<2, 0, 16, 2, StepsAndMinimums<4>, Linear<0>>;
using Q3_K = Blocks<2, 1, 16, 2, Steps, Linear<4>>;
using Q4_K = Blocks<4, 0, 32, 2, StepsAndMinimums<8>, Linear<0>>;
using Q5_K = Blocks<4, 1, 32, 2, StepsAndMinimums<8>, Linear<0>>;
using Q6_K = Blocks<4, 2, 16, 2, Steps, Linear<32>>;
using Iq4_Xs = Blocks<4, 0, 32, 2, Steps, Iq4Levels>;
using Iq3_S = Blocks<4, 0, 32, 2, OddSteps, Iq3SLevels>;
using Iq3_Xxs = Blocks<4, 0, 32, 2, OddSteps, Iq3XxsLevels>;
using Mxfp4 = Blocks<4, 0, 32, 1, Exponents, E2m1Levels>;
using Nvfp4 = Blocks<4, 0, 16, 2, E4m3Steps, E2m1Levels>;
using Int4_G32 = Blocks<4, 0, 32, 1, ZeroPoints, Linear<0>>;
using Int4_G128 = Blocks<4, 0, 32, 1, GroupZeroPoints, Linear<0>>;
using Q8_F32 = Blocks<8, 0, 16, 1, FloatScales, Linear<128>>;
