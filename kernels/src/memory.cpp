#include "memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <vector>

#include "format.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

namespace ktctl {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kChunkBytes = 256 << 20;

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

bool bind(void* start, size_t size, int node) {
  constexpr int kBindPolicy = 2, kWordBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(node / kWordBits + 2);
  mask[node / kWordBits] = 1ul << node % kWordBits;
  return syscall(SYS_mbind, start, size, kBindPolicy, mask.data(), mask.size() * kWordBits, 0) == 0;
}

}  // namespace

Memory map_memory(size_t size) {
  const size_t mapped = size + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* aligned = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(start), kHugePage));
  madvise(aligned, size, MADV_HUGEPAGE);
  ASAN_POISON_MEMORY_REGION(start, mapped);
  ASAN_UNPOISON_MEMORY_REGION(aligned, size);
  return Memory(aligned, [=](uint8_t*) {
    ASAN_UNPOISON_MEMORY_REGION(start, mapped);
    munmap(start, mapped);
  });
}

bool can_bind(int node) { return bind(map_memory(page_bytes()).get(), page_bytes(), node); }

Memory Arena::allocate(size_t size) {
  // Whole pages, so that a GPU driver can pin each piece by itself.
  const size_t taken = round_up(size + 1, page_bytes());
  if (used_ + taken > capacity_) {
    const size_t capacity = std::max(taken, kChunkBytes);
    chunk_ = map_memory(capacity);
    capacity_ = capacity;
    used_ = 0;
    if (node_ >= 0) bind(chunk_.get(), capacity_, node_);
  }
  Memory piece(chunk_, chunk_.get() + used_);
  ASAN_POISON_MEMORY_REGION(piece.get() + size, taken - size);
  used_ += taken;
  return piece;
}

}  // namespace ktctl
