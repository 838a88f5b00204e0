// Keys and values, in pages. A token's slot is page * kPageSize plus its place in the page.
#pragma once

#include <cstring>
#include <vector>

#include "isa/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace draftwood {

class KVCache {
 public:
  struct Layer {
    int heads, head_dim, value_dim;  // no heads if the layer stores nothing
    size_t offset = 0;               // in a page
  };

  KVCache(const KVFormat& format, std::vector<Layer> shapes, int pages)
      : format(format), pages(pages), layers_(std::move(shapes)) {
    size_t spare = 0;
    for (Layer& layer : layers_) {
      require(layer.heads >= 0 && layer.heads < (1 << 24) && std::min(layer.head_dim, layer.value_dim) > 0 &&
                  std::max(layer.head_dim, layer.value_dim) < (1 << 24),
              "bad cache shape");
      layer.offset = page_stride_;
      page_stride_ += layer.heads * head_bytes(layer);
      require(page_stride_ < (size_t(1) << 34), "the cache is too large");
      if (layer.heads) spare = head_bytes(layer);
    }
    require(spare > 0 && pages > 0, "bad cache shape");
    require(pages < (1 << 26), "the cache is too large");
    // One spare head: with a power-of-two stride, all of a head's pages would share a few CPU cache sets.
    page_stride_ += spare;
    memory_ = map_memory(pages * page_stride_);
  }

  size_t page_stride() const { return page_stride_; }
  char* head(const Layer& layer, int index) const { return memory_.get() + layer.offset + index * head_bytes(layer); }

  const Layer& layer(int index) const {
    require(index >= 0 && index < int(layers_.size()) && layers_[index].heads, "layer out of range");
    return layers_[index];
  }

  void write(const Layer& layer, int index, int slot, const float* key, const float* value) const {
    format.store(key, value, layer.head_dim, layer.value_dim, slot % kPageSize,
                 head(layer, index) + slot / kPageSize * page_stride_);
  }

  // Copies slots in the order given.
  void copy(const int32_t* sources, const int32_t* targets, size_t count, ThreadPool& pool) const {
    for (size_t i = 0; i < count; i++) {
      require(std::min(sources[i], targets[i]) >= 0 && std::max(sources[i], targets[i]) < pages * kPageSize,
              "slot out of range");
    }
    pool.run(int(layers_.size()), [&](int index, int) {
      const Layer& layer = layers_[index];
      for (int each = 0; each < layer.heads; each++) {
        for (size_t i = 0; i < count; i++) {
          if (sources[i] == targets[i]) continue;
          format.bytes == 2 ? copy_slot<2>(layer, head(layer, each), sources[i], targets[i])
                            : copy_slot<4>(layer, head(layer, each), sources[i], targets[i]);
        }
      }
    });
  }

  const KVFormat& format;
  const int pages;

 private:
  // The bytes in one head's keys, or values, of one page.
  size_t bytes(int dim) const { return size_t(padded(dim)) * kPageSize * format.bytes; }
  size_t head_bytes(const Layer& layer) const { return bytes(layer.head_dim) + bytes(layer.value_dim); }

  template <size_t Size>
  void copy_slot(const Layer& layer, char* head, int source, int target) const {
    constexpr size_t kRow = kPageSize * Size;
    const int head_dim = layer.head_dim;
    const size_t values = bytes(head_dim);
    char *from = head + source / kPageSize * page_stride_, *to = head + target / kPageSize * page_stride_;
    source %= kPageSize;
    target %= kPageSize;
    for (int dim = 0; dim < head_dim; dim++)
      memcpy(to + dim * kRow + target * Size, from + dim * kRow + source * Size, Size);
    for (int dim = 0; dim < layer.value_dim; dim += kPageSize) {
      memcpy(to + values + (dim + target) * kRow, from + values + (dim + source) * kRow, kRow);
    }
  }

  std::vector<Layer> layers_;
  size_t page_stride_ = 0;
  std::shared_ptr<char> memory_;
};

}  // namespace draftwood
