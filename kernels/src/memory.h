// Page-aligned memory on huge pages, optionally bound to a NUMA node.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ktctl {

using Memory = std::shared_ptr<uint8_t>;

// Zeroed, and not resident until touched. Throws std::bad_alloc.
Memory map_memory(size_t size);

// Whether the system lets this process bind memory to `node`.
bool can_bind(int node);

// Hands out pieces of large mappings, so that small matrices share huge pages.
class Arena {
 public:
  explicit Arena(int node) : node_(node) {}  // -1 leaves the memory unbound.
  Memory allocate(size_t size);

 private:
  int node_;
  Memory chunk_;
  size_t used_ = 0, capacity_ = 0;
};

// A reusable buffer. Growing it loses its contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity_) {
      memory_ = map_memory(count * sizeof(T));
      capacity_ = count * sizeof(T);
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Memory memory_;
  size_t capacity_ = 0;
};

}  // namespace ktctl
