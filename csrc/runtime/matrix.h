// A weight matrix, packed into panels.
#pragma once

#include <vector>

#include "isa/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace draftwood {

class Matrix {
 public:
  // `source` is row-major [outputs][row_bytes]. `bias` is empty or has one entry per output.
  Matrix(const WeightFormat& format, const char* source, Encoding encoding, int outputs, size_t row_bytes,
         std::vector<float> bias, Arena& arena, ThreadPool& pool);

  // One output's weights: the matrix used as an embedding table.
  void read_row(int output, float* out) const { format.read_row(panel(output / kPanel), output % kPanel, inputs, out); }

  int panels() const { return ceil_div(outputs, kPanel); }
  int chunks() const { return ceil_div(inputs, kGroup); }
  size_t panel_bytes() const { return chunks() * format.chunk_bytes; }
  const char* panel(int index) const { return data_.get() + index * panel_bytes(); }
  const float* panel_bias(int index) const { return bias_.empty() ? nullptr : bias_.data() + index * kPanel; }

  const WeightFormat& format;
  const int outputs, inputs;

 private:
  std::vector<float> bias_;
  std::shared_ptr<char> data_;
};

}  // namespace draftwood
