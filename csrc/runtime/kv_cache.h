// Keys and values, in pages. A token's slot is page * kPageSize plus its place in the page.
#pragma once

#include <cstring>

#include "isa/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace draftwood {

class KVCache {
 public:
  KVCache(const KVFormat& format, int layers, int heads, int head_dim, int pages)
      : format(format),
        layers(layers),
        heads(heads),
        head_dim(head_dim),
        pages(pages),
        half_(size_t(padded(head_dim)) * kPageSize * format.bytes),
        // One spare head: with a power-of-two stride, all of a head's pages would share a few CPU cache sets.
        page_stride_((size_t(layers) * heads + 1) * 2 * half_) {
    require(layers > 0 && heads > 0 && head_dim > 0 && head_dim % 2 == 0 && pages > 0, "bad cache shape");
    require(pages < (1 << 26) && page_stride_ < (size_t(1) << 34), "the cache is too large");
    memory_ = map_memory(pages * page_stride_);
  }

  size_t page_stride() const { return page_stride_; }
  char* head(int layer, int index) const { return memory_.get() + (size_t(layer) * heads + index) * 2 * half_; }

  void write(char* head, int slot, const float* key, const float* value) const {
    format.store(key, value, head_dim, slot % kPageSize, head + slot / kPageSize * page_stride_);
  }

  // Copies slots in the order given.
  void copy(const int32_t* sources, const int32_t* targets, size_t count, ThreadPool& pool) const {
    for (size_t i = 0; i < count; i++) {
      require(std::min(sources[i], targets[i]) >= 0 && std::max(sources[i], targets[i]) < pages * kPageSize,
              "slot out of range");
    }
    pool.run(layers * heads, [&](int index, int) {
      char* data = head(index / heads, index % heads);
      for (size_t i = 0; i < count; i++) {
        if (sources[i] == targets[i]) continue;
        format.bytes == 2 ? copy_slot<2>(data, sources[i], targets[i]) : copy_slot<4>(data, sources[i], targets[i]);
      }
    });
  }

  const KVFormat& format;
  const int layers, heads, head_dim, pages;

 private:
  template <size_t Size>
  void copy_slot(char* head, int source, int target) const {
    constexpr size_t kRow = kPageSize * Size;
    char *from = head + source / kPageSize * page_stride_, *to = head + target / kPageSize * page_stride_;
    source %= kPageSize;
    target %= kPageSize;
    for (int dim = 0; dim < head_dim; dim++)
      memcpy(to + dim * kRow + target * Size, from + dim * kRow + source * Size, Size);
    for (int dim = 0; dim < head_dim; dim += kPageSize) {
      memcpy(to + half_ + (dim + target) * kRow, from + half_ + (dim + source) * kRow, kRow);
    }
  }

  const size_t half_;  // bytes in one head's keys, or values, of one page
  const size_t page_stride_;
  std::shared_ptr<char> memory_;
};

}  // namespace draftwood
