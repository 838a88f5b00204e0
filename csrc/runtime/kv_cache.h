// Float32 keys and values, in pages. A token's slot is page * kPageSize plus its place in the page.
#pragma once

#include "isa/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace draftwood {

class KVCache {
 public:
  KVCache(int layers, int heads, int head_dim, int pages)
      : layers(layers),
        heads(heads),
        head_dim(head_dim),
        pages(pages),
        half_(size_t(padded(head_dim)) * kPageSize),
        // One spare head: with a power-of-two stride, all of a head's pages would share a few CPU cache sets.
        page_stride_((size_t(layers) * heads + 1) * 2 * half_) {
    require(layers > 0 && heads > 0 && head_dim > 0 && head_dim % 2 == 0 && pages > 0, "bad cache shape");
    require(pages < (1 << 26) && page_stride_ < (size_t(1) << 32), "the cache is too large");
    memory_ = map_memory(pages * page_stride_ * sizeof(float));
  }

  size_t page_stride() const { return page_stride_; }
  float* head(int layer, int index) const {
    return reinterpret_cast<float*>(memory_.get()) + (size_t(layer) * heads + index) * 2 * half_;
  }

  void write(float* head, int slot, const float* key, const float* value) const {
    float *keys = key_at(head, slot), *values = value_at(head, slot);
    for (int dim = 0; dim < head_dim; dim++) keys[dim * kPageSize] = key[dim];
    for (int dim = 0; dim < head_dim; dim += kPageSize)
      std::copy_n(value + dim, std::min(kPageSize, head_dim - dim), values + dim * kPageSize);
  }

  // Copies slots in the order given.
  void copy(const int32_t* sources, const int32_t* targets, size_t count, ThreadPool& pool) const {
    for (size_t i = 0; i < count; i++) {
      require(std::min(sources[i], targets[i]) >= 0 && std::max(sources[i], targets[i]) < pages * kPageSize,
              "slot out of range");
    }
    pool.run(layers * heads, [&](int index, int) {
      float* data = head(index / heads, index % heads);
      for (size_t i = 0; i < count; i++) {
        if (sources[i] == targets[i]) continue;
        const float *key = key_at(data, sources[i]), *value = value_at(data, sources[i]);
        float *keys = key_at(data, targets[i]), *values = value_at(data, targets[i]);
        for (int dim = 0; dim < head_dim; dim++) keys[dim * kPageSize] = key[dim * kPageSize];
        for (int dim = 0; dim < head_dim; dim += kPageSize)
          std::copy_n(value + dim * kPageSize, kPageSize, values + dim * kPageSize);
      }
    });
  }

  const int layers, heads, head_dim, pages;

 private:
  float* key_at(float* head, int slot) const { return head + slot / kPageSize * page_stride_ + slot % kPageSize; }
  float* value_at(float* head, int slot) const {
    return head + slot / kPageSize * page_stride_ + half_ + slot % kPageSize * kPageSize;
  }

  const size_t half_;  // floats in one head's keys, or values, of one page
  const size_t page_stride_;
  std::shared_ptr<char> memory_;
};

}  // namespace draftwood
