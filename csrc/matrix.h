// A weight matrix, packed into panels of 32 output columns.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "pool.h"

namespace draftwood {

class Matrix {
 public:
  // `source` is row-major [outputs][inputs] in a float format. `bias` is empty or has one entry per output.
  Matrix(const void* source, Format source_format, int outputs, int inputs, std::vector<float> bias, bool quantize,
         Arena& arena, Pool& pool);

  // One output's weights: the matrix used as an embedding table.
  void read_row(int output, float* out) const;

  size_t panel_bytes() const { return blocks(inputs) * kChunkBytes[int(format)]; }
  const char* panel(int index) const { return data_.get() + index * panel_bytes(); }
  const float* panel_bias(int index) const { return bias_.empty() ? nullptr : bias_.data() + index * kBlock; }

  const Format format;
  const int outputs, inputs;

 private:
  std::vector<float> bias_;
  std::shared_ptr<char> data_;
};

}  // namespace draftwood
