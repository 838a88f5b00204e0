// Zeroed, page-aligned memory that the system commits only as it is touched.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace draftwood {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

#ifdef _WIN32
inline std::shared_ptr<char> map_memory(size_t bytes) {
  void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!start) throw std::bad_alloc();
  return {static_cast<char*>(start), [](char* mapped) { VirtualFree(mapped, 0, MEM_RELEASE); }};
}
#else
#ifndef MAP_NORESERVE
#define MAP_NORESERVE 0
#endif
inline std::shared_ptr<char> map_memory(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);  // streaming through small pages is bound by TLB misses
#endif
  return {static_cast<char*>(start), [bytes](char* mapped) { munmap(mapped, bytes); }};
}
#endif

// Lays matrices end to end: small ones share huge pages, and prefetching past one reaches the next.
class Arena {
 public:
  std::shared_ptr<char> take(size_t bytes) {
    if (used_ + bytes > size_) {
      const size_t size = std::max(bytes, kRegionBytes);
      region_ = map_memory(size);
      size_ = size;
      used_ = 0;
    }
    used_ += bytes;
    return {region_, region_.get() + used_ - bytes};
  }

 private:
  static constexpr size_t kRegionBytes = size_t(256) << 20;
  std::shared_ptr<char> region_;
  size_t size_ = 0, used_ = 0;
};

// Working space that keeps its largest size. Growing discards the contents.
class Scratch {
 public:
  float* reserve(size_t floats) {
    if (floats > capacity_) {
      memory_ = map_memory(2 * floats * sizeof(float));
      capacity_ = 2 * floats;
    }
    return reinterpret_cast<float*>(memory_.get());
  }

 private:
  std::shared_ptr<char> memory_;
  size_t capacity_ = 0;
};

}  // namespace draftwood
