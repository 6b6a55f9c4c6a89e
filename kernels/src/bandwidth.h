#pragma once

#include <cstddef>
#include <vector>

namespace ktctl {

// Bytes a second with a thread on each CPU: the best pass over `size` bytes, at several numbers of streams.
double read_bandwidth(const std::vector<int>& cpus, size_t size, double seconds);

}  // namespace ktctl
