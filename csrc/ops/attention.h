// Tree attention over paged keys and values.
//
// A row's scores are moved to their logical positions before any sum is taken. A tree node therefore
// adds the same numbers in the same order as the same token would in plain decoding or in a prefill.
#pragma once

#include "ops/elementwise.h"
#include "ops/tile.h"

namespace draftwood {
namespace {

// Attention runs on the matrix kernel: a page of keys is a panel, and its scores are a chunk of inputs for the values.
constexpr int kBlock = kPageSize;
static_assert(kPanel == kBlock && kGroup == kBlock);

template <class Reader>
class AttentionTask {
  static constexpr size_t kChunkBytes = Reader::kInputBytes * kBlock;

 public:
  explicit AttentionTask(const Attention& job)
      : job_(job),
        dim_chunks_(ceil_div(job.head_dim, kBlock)),
        value_chunks_(ceil_div(job.value_dim, kBlock)),
        stride_(size_t(job.count) * kBlock),
        tiling_(job.count, kTileRows),
        queries_(job.scratch),
        sums_(queries_ + dim_chunks_ * stride_),
        scores_(sums_ + value_chunks_ * stride_) {}

  void run() {
    int first_page = job_.visible_pages, common_pages = job_.visible_pages;
    for (int query = 0; query < job_.count; query++) {
      first_page = lesser(first_page, window_start(query) / kBlock);
      common_pages = lesser(common_pages, job_.masks[query].prefix_length / kBlock);
    }
    pack_queries();
    for (int page = first_page; page < job_.visible_pages; page++) {
      const char* next = page + 1 < job_.visible_pages ? keys(page + 1) : values(first_page);
      multiply(keys(page), dim_chunks_, queries_, scores_ + page * stride_, false, next);
    }
    float totals[kMaxQueries];
    for (int query = 0; query < job_.count; query++) totals[query] = exponentiate(query, first_page);

    // Pages that all queries see in full go through the tile kernel; each query then finishes alone.
    memset(sums_, 0, value_chunks_ * stride_ * sizeof(float));
    for (int page = first_page; page < common_pages; page++) {
      const char* next = values(lesser(page + 1, job_.visible_pages - 1));
      for (int chunk = 0; chunk < value_chunks_; chunk++) {
        const size_t offset = chunk * kChunkBytes;
        multiply(values(page) + offset, 1, scores_ + page * stride_, sums_ + chunk * stride_, true, next + offset);
      }
    }
    for (int query = 0; query < job_.count; query++) {
      finish(query, greater(common_pages * kBlock, window_start(query)), totals[query]);
    }
  }

  void score_groups(float* out) {
    pack_queries();
    for (int page = 0; page < job_.visible_pages; page++) {
      multiply(keys(page), dim_chunks_, queries_, scores_ + page * stride_, false,
               keys(lesser(page + 1, job_.visible_pages - 1)));
    }
    const MaskRow& mask = job_.masks[0];
    for (int last = job_.group_size - 1; last < length(0); last += job_.group_size) {
      const int index = last < mask.prefix_length ? last : mask.branch[last - mask.prefix_length];
      float total = 0;
      for (int query = 0; query < job_.count; query++) total += greater(0.f, at(scores_, query, index));
      *out++ = total == total ? total : 0;
    }
  }

 private:
  const char* keys(int page) const { return job_.head + job_.pages[page] * job_.page_stride; }
  const char* values(int page) const { return keys(page) + dim_chunks_ * kChunkBytes; }
  int length(int query) const { return job_.masks[query].prefix_length + job_.masks[query].branch_size; }
  int window_start(int query) const { return job_.window_starts[query]; }
  // All three buffers are [index / 32][query][index % 32].
  float& at(float* buffer, int query, unsigned index) const {
    return buffer[index / kBlock * stride_ + query * kBlock + index % kBlock];
  }

  void pack_queries() {
    for (int query = 0; query < job_.count; query++) {
      for (int start = 0; start < job_.head_dim; start += kBlock) {
        const int size = lesser(kBlock, job_.head_dim - start);
        float* chunk = &at(queries_, query, start);
        for (int i = 0; i < size; i++) chunk[i] = job_.queries[query][start + i] * job_.scale;
        for (int i = size; i < kBlock; i++) chunk[i] = 0;
      }
    }
  }

  void multiply(const char* panel, int chunks, const float* x, float* sums, bool resume, const char* next) const {
    const size_t share = chunks * kChunkBytes / tiling_.count;
    for (int tile = 0; tile < tiling_.count; tile++) {
      const int offset = tiling_.first(tile) * kBlock;
      multiply_rows<Reader>(tiling_.size(tile),
                            {panel, chunks, x + offset, stride_, sums + offset, resume, next + tile * share, share});
    }
  }

  // Turns one query's scores into unnormalised weights by logical position, and returns their sum.
  float exponentiate(int query, int first_page) {
    const MaskRow& mask = job_.masks[query];
    const int begin = first_page * kBlock, end = padded(length(query));
    for (int i = 0; i < mask.branch_size; i++) {
      if (mask.prefix_length + i >= begin)
        at(scores_, query, mask.prefix_length + i) = at(scores_, query, mask.branch[i]);
    }
    for (int position = begin; job_.softcap && position < end; position += kLanes) {
      const Floats scaled = load(&at(scores_, query, position)) / job_.softcap;
      store(&at(scores_, query, position), tanh(&scaled) * job_.softcap);
    }
    for (int position = begin; position < window_start(query); position++) at(scores_, query, position) = -kInfinity;
    for (int position = length(query); position < end; position++) at(scores_, query, position) = -kInfinity;
    for (int group = 0; job_.hidden_groups[query] && group < length(query) / job_.group_size; group++) {
      if (!job_.hidden_groups[query][group]) continue;
      for (int i = 0; i < job_.group_size; i++) at(scores_, query, group * job_.group_size + i) = -kInfinity;
    }
    float *const first = &at(scores_, query, begin), *const last = first + (end - begin) / kBlock * stride_;
    Floats peaks = splat(job_.sinks[query]), totals{};
    for (const float* page = first; page < last; page += stride_) {
      Floats most = load(page);
      UNROLL for (int i = kLanes; i < kBlock; i += kLanes) most = greater(most, load(page + i));
      peaks = greater(peaks, most);
    }
    const float peak = max_lanes(peaks);
    for (float* page = first; page < last; page += stride_) {
      Floats below[kBlock / kLanes], weights[kBlock / kLanes];
      UNROLL for (int v = 0; v < kBlock / kLanes; v++) weights[v] = below[v] = load(page + v * kLanes) - peak;
      exponentials(weights);
      UNROLL for (int v = 0; v < kBlock / kLanes; v++) {
        weights[v] = below[v] == below[v] ? weights[v] : below[v];  // a NaN must reach the logits
        store(page + v * kLanes, weights[v]);
        totals += weights[v];
      }
    }
    return sum_lanes(totals) + exponential(splat(job_.sinks[query] - peak))[0];
  }

  void finish(int query, int begin, float total) {
    constexpr int kVectors = kBlock / kLanes;
    const MaskRow& mask = job_.masks[query];
    for (int start = 0; start < job_.value_dim; start += kBlock) {
      float* chunk = &at(sums_, query, start);
      Floats sums[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) sums[v] = load(chunk + v * kLanes);
      for (int position = begin, end = length(query); position < end; position++) {
        const unsigned index = position < mask.prefix_length ? position : mask.branch[position - mask.prefix_length];
        const char* value = values(index / kBlock) + (start + index % kBlock) * Reader::kInputBytes;
        const Floats weight = splat(at(scores_, query, position));
        UNROLL for (int v = 0; v < kVectors / 2; v++) {
          Floats low, high;
          Reader::read(value, v * kLanes, low, high);
          sums[v] = multiply_add(weight, low, sums[v]);
          sums[v + kVectors / 2] = multiply_add(weight, high, sums[v + kVectors / 2]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++) store(chunk + v * kLanes, sums[v] / total);
      memcpy(job_.outputs[query] + start, chunk, lesser(kBlock, job_.value_dim - start) * sizeof(float));
    }
  }

  const Attention& job_;
  const int dim_chunks_, value_chunks_;
  const size_t stride_;
  const Tiling tiling_;
  float *const queries_, *const sums_, *const scores_;
};

template <class Reader>
void attend(const Attention& job) {
  AttentionTask<Reader>(job).run();
}

template <class Reader>
void score_groups(const Attention& job, float* scores) {
  AttentionTask<Reader>(job).score_groups(scores);
}

template <class Reader>
void store_kv(const float* key, const float* value, int head_dim, int value_dim, int token, char* page) {
  constexpr size_t kSize = Reader::kInputBytes / kBlock;
  auto encode = [](const float* numbers, int size, char* out) {
    float whole[kBlock] = {};
    if (size < kBlock) numbers = static_cast<float*>(memcpy(whole, numbers, size * sizeof(float)));
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      kSize == 2 ? store_f16(out + 2 * i, load(numbers + i)) : void(memcpy(out + 4 * i, numbers + i, 4 * kLanes));
    }
  };
  for (int start = 0; start < head_dim; start += kBlock) {
    const int size = lesser(kBlock, head_dim - start);
    char keys[Reader::kInputBytes];
    encode(key + start, size, keys);
    for (int i = 0; i < size; i++)
      memcpy(page + (start + i) * Reader::kInputBytes + token * kSize, keys + i * kSize, kSize);
  }
  char* values = page + padded(head_dim) * Reader::kInputBytes;
  for (int start = 0; start < value_dim; start += kBlock)
    encode(value + start, lesser(kBlock, value_dim - start), values + (start + token) * Reader::kInputBytes);
}

template <class Reader>
constexpr KVFormat kv_format(const char* name) {
  return {name, Reader::kInputBytes / kBlock, store_kv<Reader>, attend<Reader>, score_groups<Reader>};
}

}  // namespace
}  // namespace draftwood
