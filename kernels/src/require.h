#pragma once

#include <sstream>
#include <stdexcept>

namespace ktctl {

// The boundary's check: throws std::invalid_argument, which Python sees as ValueError.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) [[likely]]
    return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

// Far above any model's dimensions, and low enough that products of sizes cannot overflow.
constexpr long kMaxDimension = 1 << 22;

inline int checked_size(long size, const char* name, long limit = kMaxDimension) {
  require(size >= 1 && size <= limit, name, " must be between 1 and ", limit, ", not ", size);
  return static_cast<int>(size);
}

}  // namespace ktctl
