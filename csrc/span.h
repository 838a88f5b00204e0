// The rows of one pass. The fields mirror `draftwood.core.span.Span`, which documents them.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "memory.h"

namespace draftwood {

struct Span {
  std::vector<int32_t> tokens, positions, cells, leads, branch_offsets, branches, row_offsets, page_offsets, pages,
      wanted;

  int rows() const { return int(tokens.size()); }
  int sequences() const { return int(row_offsets.size()) - 1; }
  Sight sight(int row) const {
    return {leads[row], branch_offsets[row + 1] - branch_offsets[row], branches.data() + branch_offsets[row]};
  }
  int slot(int sequence, int row) const {
    return pages[page_offsets[sequence] + cells[row] / kBlock] * kBlock + cells[row] % kBlock;
  }

  // After this, no index in the span can lead outside a buffer.
  void check(int cache_pages) const {
    const size_t count = tokens.size();
    require(positions.size() == count && cells.size() == count && leads.size() == count,
            "span columns differ in length");
    require(branch_offsets.size() == count + 1 && page_offsets.size() == row_offsets.size(),
            "span offsets differ in length");
    require(partitions(branch_offsets, branches.size()) && partitions(row_offsets, count) &&
                partitions(page_offsets, pages.size()),
            "span offsets are out of order");
    for (int page : pages) require(page >= 0 && page < cache_pages, "page out of range");
    for (int row : wanted) require(row >= 0 && row < rows(), "wanted row out of range");
    for (int sequence = 0; sequence < sequences(); sequence++) {
      const int64_t capacity = int64_t(page_offsets[sequence + 1] - page_offsets[sequence]) * kBlock;
      require(capacity < (1 << 30), "sequence too long");
      for (int row = row_offsets[sequence]; row < row_offsets[sequence + 1]; row++) {
        const Sight seen = sight(row);
        require(cells[row] >= 0 && cells[row] < capacity, "cell out of range");
        require(seen.lead >= 0 && seen.lead <= capacity && (seen.lead > 0 || seen.branch_size > 0),
                "lead out of range");
        for (int i = 0, previous = seen.lead - 1; i < seen.branch_size; previous = seen.branch[i++]) {
          require(seen.branch[i] > previous && seen.branch[i] < capacity,
                  "branch cells must ascend within the sequence");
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
