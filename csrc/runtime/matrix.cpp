#include "runtime/matrix.h"

namespace draftwood {
namespace {

int elements_in(size_t bytes, Encoding encoding) {
  const size_t size = encoding == Encoding::float32 ? 4 : 2;
  require(bytes % size == 0, "a row does not hold whole numbers");
  return int(bytes / size);
}

}  // namespace

Matrix::Matrix(const WeightFormat& format, const char* source, Encoding encoding, int outputs, size_t row_bytes,
               std::vector<float> bias, Arena& arena, ThreadPool& pool)
    : format(format), outputs(outputs), inputs(elements_in(row_bytes, encoding)), bias_(std::move(bias)) {
  require(format.accepts(encoding), "the format cannot be packed from this encoding");
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  require(bias_.empty() || int(bias_.size()) == outputs, "the bias needs one entry per output");
  if (!bias_.empty()) bias_.resize(padded(outputs));
  data_ = arena.take(panels() * panel_bytes());  // zeroed, which pads both edges
  pool.run(panels(), [&](int index, int) {
    const int first = index * kPanel;
    format.pack_panel({source + first * row_bytes, encoding, std::min(kPanel, outputs - first), inputs},
                      data_.get() + index * panel_bytes());
  });
}

}  // namespace draftwood
