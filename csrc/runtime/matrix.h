// A weight matrix, packed into panels.
#pragma once

#include <vector>

#include "isa/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace draftwood {

constexpr size_t kTaskBytes = 32768;  // weights per task: small enough for threads to end together

class Matrix {
 public:
  // `source` is row-major [outputs][row_bytes]. `bias` is empty or has one entry per output.
  Matrix(const WeightFormat& format, const char* source, Encoding encoding, int outputs, size_t row_bytes,
         std::vector<float> bias, std::shared_ptr<Codebook> codebook, Arena& arena, ThreadPool& pool);

  // One output's weights: the matrix used as an embedding table.
  void read_row(int output, float* out) const {
    format.read_row(panel(output / kPanel), output % kPanel, inputs, codebook.get(), out);
  }

  int panels() const { return ceil_div(outputs, kPanel); }
  int chunks() const { return ceil_div(inputs, kGroup); }
  size_t panel_bytes() const { return chunks() * format.chunk_bytes; }
  int panels_per_task() const { return int(std::max<size_t>(1, kTaskBytes / panel_bytes())); }
  size_t packed_row_floats() const { return size_t(chunks()) * kGroup; }  // the room that an input row takes
  const char* panel(int index) const { return data_.get() + index * panel_bytes(); }
  const float* panel_bias(int index) const { return bias_.empty() ? nullptr : bias_.data() + index * kPanel; }

  const WeightFormat& format;
  const int outputs, inputs;
  const std::shared_ptr<Codebook> codebook;  // if the format has one

 private:
  std::vector<float> bias_;
  std::shared_ptr<char> data_;
};

// Some panels of a matrix times at most kMaxMatmulRows packed rows: one thread's task.
struct PanelProduct {
  const Matrix* matrix;
  int panel, panels;
  const float* packed;
  int rows;
  float* out;  // for the first of those panels
  size_t out_stride;
};

void multiply(const std::vector<PanelProduct>& products, ThreadPool& pool);

}  // namespace draftwood
