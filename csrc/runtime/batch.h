// A forward batch. The fields mirror `draftwood.core.batch.FlatBatch`, which documents them.
#pragma once

#include <vector>

#include "isa/kernels.h"
#include "runtime/memory.h"

namespace draftwood {

// One sequence's work in the recurrent layers, as in `draftwood.cache.recurrent.StatePlan`.
struct StatePlan {
  std::vector<StateStep> steps;  // their rows count from the batch's first
  std::vector<float*> states;
  size_t state_size;
  int scratch_states;
  float* records;
  size_t record_count, record_size;

  void check(int rows, size_t state_floats, size_t record_floats) const {
    require(state_size == state_floats && record_size == record_floats, "a recurrent state does not fit the program");
    require(scratch_states >= 0 && scratch_states <= int(steps.size()), "scratch state count out of range");
    const int count = int(states.size()) + scratch_states;
    for (const StateStep& step : steps) {
      require(step.row < rows && step.record < int64_t(record_count) && step.source >= 0 && step.source < count &&
                  step.target < count && (step.row >= 0 || (step.record >= 0 && step.target >= 0)),
              "a recurrent step is out of range");
    }
  }
};

struct Batch {
  std::vector<int32_t> tokens, positions, kv_indices, prefix_lengths, branch_offsets, branches, row_offsets,
      page_offsets, pages, logits_indices;
  std::vector<StatePlan> plans = {};  // one for each sequence, if the program has recurrent layers

  int rows() const { return int(tokens.size()); }
  int sequences() const { return int(row_offsets.size()) - 1; }
  MaskRow mask_row(int row) const {
    return {prefix_lengths[row], branch_offsets[row + 1] - branch_offsets[row], branches.data() + branch_offsets[row]};
  }
  int slot(int sequence, int row) const {
    return pages[page_offsets[sequence] + kv_indices[row] / kPageSize] * kPageSize + kv_indices[row] % kPageSize;
  }

  // After this, no index in the batch can reach outside a buffer.
  void check(int cache_pages) const {
    const size_t count = tokens.size();
    require(positions.size() == count && kv_indices.size() == count && prefix_lengths.size() == count,
            "batch columns differ in length");
    require(branch_offsets.size() == count + 1 && page_offsets.size() == row_offsets.size(),
            "batch offsets differ in length");
    require(partitions(branch_offsets, branches.size()) && partitions(row_offsets, count) &&
                partitions(page_offsets, pages.size()),
            "batch offsets are out of order");
    for (int page : pages) require(page >= 0 && page < cache_pages, "page out of range");
    for (int row : logits_indices) require(row >= 0 && row < rows(), "logits index out of range");
    for (int sequence = 0; sequence < sequences(); sequence++) {
      const int64_t capacity = int64_t(page_offsets[sequence + 1] - page_offsets[sequence]) * kPageSize;
      require(capacity < (1 << 30), "sequence too long");
      for (int row = row_offsets[sequence]; row < row_offsets[sequence + 1]; row++) {
        const MaskRow mask = mask_row(row);
        require(kv_indices[row] >= 0 && kv_indices[row] < capacity, "KV index out of range");
        require(mask.prefix_length >= 0 && mask.prefix_length <= capacity &&
                    (mask.prefix_length > 0 || mask.branch_size > 0),
                "prefix length out of range");
        for (int i = 0, previous = mask.prefix_length - 1; i < mask.branch_size; previous = mask.branch[i++]) {
          require(mask.branch[i] > previous && mask.branch[i] < capacity,
                  "a branch's KV indices must ascend within the sequence");
        }
      }
    }
  }

 private:
  static bool partitions(const std::vector<int32_t>& offsets, size_t total) {
    return !offsets.empty() && offsets.front() == 0 && size_t(offsets.back()) == total &&
           std::is_sorted(offsets.begin(), offsets.end());
  }
};

}  // namespace draftwood
