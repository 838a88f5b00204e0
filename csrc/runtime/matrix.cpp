#include "runtime/matrix.h"

namespace draftwood {
namespace {

int inputs_in(size_t row_bytes, Encoding encoding, const WeightFormat& format) {
  require(format.accepts(encoding), "the format cannot be packed from this encoding");
  const size_t inputs = encoding == Encoding::blocks ? format.block_inputs : 1;
  const size_t size = encoding == Encoding::blocks ? format.block_bytes : encoding == Encoding::float32 ? 4 : 2;
  require(row_bytes % size == 0, "a row does not hold whole numbers or blocks");
  return int(row_bytes / size * inputs);
}

}  // namespace

Matrix::Matrix(const WeightFormat& format, const char* source, Encoding encoding, int outputs, size_t row_bytes,
               std::vector<float> bias, std::shared_ptr<Codebook> codebook, Arena& arena, ThreadPool& pool)
    : format(format),
      outputs(outputs),
      inputs(inputs_in(row_bytes, encoding, format)),
      codebook(std::move(codebook)),
      bias_(std::move(bias)) {
  require(format.has_codebook == bool(this->codebook), "the codebook does not fit the format");
  require(chunks() * kGroup % format.block_inputs == 0, "the inputs do not fill the format's blocks");
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  require(bias_.empty() || int(bias_.size()) == outputs, "the bias needs one entry per output");
  if (!bias_.empty()) bias_.resize(padded(outputs));
  data_ = arena.take(panels() * panel_bytes());  // zeroed, which pads both edges
  pool.run(panels(), [&](int index, int) {
    const int first = index * kPanel;
    format.pack_panel(
        {source + first * row_bytes, encoding, std::min(kPanel, outputs - first), inputs, this->codebook.get()},
        data_.get() + index * panel_bytes());
  });
}

void multiply(const std::vector<PanelProduct>& products, ThreadPool& pool) {
  pool.run(int(products.size()), [&](size_t task, int) {
    const PanelProduct &product = products[task], &next = products[std::min(task + 1, products.size() - 1)];
    const Matrix& matrix = *product.matrix;
    matrix.format.matmul({matrix.panel(product.panel), product.panels, matrix.chunks(), product.packed, product.rows,
                          matrix.panel_bias(product.panel), product.out, product.out_stride,
                          next.matrix->panel(next.panel), matrix.codebook.get()});
  });
}

}  // namespace draftwood
