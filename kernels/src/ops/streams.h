// Reading long runs of memory as fast as one core can.
#pragma once

#include "isa.h"
#include "simd/simd.h"

namespace ktctl {
namespace {

KTCTL_INLINE Cache stream_cache() { return streams_into_first_cache() ? Cache::kFirst : Cache::kSecond; }

// How far ahead to prefetch one stream. Zen 4 is the exception, and in practice the only CPU with BF16, no
// AMX and this cache: its own prefetcher is a third faster than ours, if we stay behind it and the loop does
// so little that its loads run ahead too.
constexpr size_t stream_distance([[maybe_unused]] Cache cache, [[maybe_unused]] bool little_work) {
#ifdef KTCTL_ISA_AVX512_BF16
  if (cache == Cache::kSecond && little_work) return 1024;
#endif
  return 8192;
}

template <Cache kCache>
struct StreamPrefetcher {
  const uint8_t* next;

  KTCTL_INLINE void advance() {
    prefetch_stream<kCache>(next);
    next += kLineBytes;
  }
};

template <Cache kCache>
uint32_t read_streams(const uint8_t* data, size_t size, int streams) {
  // An odd number of lines keeps the streams out of each other's cache sets.
  const size_t length = ((size / streams / kLineBytes - 1) | 1) * kLineBytes;
  Bits seen{};
  for (size_t offset = 0; offset < length; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      prefetch_stream<kCache>(data + stream * length + offset + 2048);
      seen ^= load<Bits>(data + stream * length + offset);
    }
  }
  return sum_of(seen);
}

// Reads every cache line, as several interleaved streams. The result keeps the reads alive.
uint32_t read_memory(const uint8_t* data, size_t size, int streams) {
  return stream_cache() == Cache::kFirst ? read_streams<Cache::kFirst>(data, size, streams)
                                         : read_streams<Cache::kSecond>(data, size, streams);
}

}  // namespace
}  // namespace ktctl
