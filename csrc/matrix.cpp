#include "matrix.h"

#include <cmath>
#include <cstring>

namespace draftwood {
namespace {

float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

float element(const void* data, Format format, size_t index) {
  if (format == Format::f32) return static_cast<const float*>(data)[index];
  const uint32_t half = static_cast<const uint16_t*>(data)[index];
  if (format == Format::bf16) return from_bits(half << 16);
  return from_bits(to_bits(from_bits((half & 0x7fff) << 13) * 0x1p112f) | (half & 0x8000) << 16);
}

// Where a column sits among the 32 elements of one input.
int column_slot(Format format, int column) { return format == Format::bf16 ? column % 16 * 2 + column / 16 : column; }

size_t quantized_offset(int column, int input) { return 64 + (input / 4 * kBlock + column) * 4 + input % 4; }

template <class Element>
void scatter_column(const void* source, size_t start, int count, int slot, char* chunk) {
  const Element* from = static_cast<const Element*>(source) + start;
  for (int input = 0; input < count; input++) reinterpret_cast<Element*>(chunk)[input * kBlock + slot] = from[input];
}

void quantize_column(const void* source, Format format, size_t start, int count, int column, char* chunk) {
  float weights[kBlock] = {};
  for (int input = 0; input < count; input++) weights[input] = element(source, format, start + input);
  uint32_t peak = 0;  // magnitudes order like their bits
  for (float weight : weights) peak = std::max(peak, to_bits(weight) & 0x7fffffff);
  const uint16_t scale = (to_bits(from_bits(peak) / 127) + 0xffff) >> 16;  // rounded up, so that nothing clips
  reinterpret_cast<uint16_t*>(chunk)[column_slot(Format::bf16, column)] = scale;
  const float inverse = from_bits(peak) > 1e-30f ? 1 / from_bits(uint32_t(scale) << 16) : 0;
  uint8_t rounded[kBlock];
  for (int input = 0; input < kBlock; input++) rounded[input] = to_bits(weights[input] * inverse + 0x1.8p23f) + 128;
  for (int input = 0; input < kBlock; input += 4) memcpy(chunk + quantized_offset(column, input), rounded + input, 4);
}

}  // namespace

Matrix::Matrix(const void* source, Format source_format, int outputs, int inputs, std::vector<float> bias,
               bool quantize, Arena& arena, Pool& pool)
    : format(quantize ? Format::int8 : source_format), outputs(outputs), inputs(inputs), bias_(std::move(bias)) {
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  require(bias_.empty() || int(bias_.size()) == outputs, "the bias needs one entry per output");
  if (!bias_.empty()) bias_.resize(padded(outputs));
  data_ = arena.take(blocks(outputs) * panel_bytes());  // zeroed, which pads both edges
  pool.run(blocks(outputs), [&](int index, int) {
    char* chunk = data_.get() + index * panel_bytes();
    for (int input = 0; input < inputs; input += kBlock, chunk += kChunkBytes[int(format)]) {
      const int count = std::min(kBlock, inputs - input);
      for (int column = 0; column < std::min(kBlock, outputs - index * kBlock); column++) {
        const size_t start = size_t(index * kBlock + column) * inputs + input;
        if (quantize) {
          quantize_column(source, source_format, start, count, column, chunk);
        } else if (format == Format::f32) {
          scatter_column<float>(source, start, count, column, chunk);
        } else {
          scatter_column<uint16_t>(source, start, count, column_slot(format, column), chunk);
        }
      }
    }
  });
}

void Matrix::read_row(int output, float* out) const {
  const char* data = panel(output / kBlock);
  const int column = output % kBlock;
  for (int input = 0; input < inputs; input++) {
    if (format == Format::int8) {
      const char* chunk = data + input / kBlock * kChunkBytes[int(format)];
      const float scale = element(chunk, Format::bf16, column_slot(Format::bf16, column));
      out[input] = scale * (uint8_t(chunk[quantized_offset(column, input % kBlock)]) - 128);
    } else {
      out[input] = element(data, format, size_t(input) * kBlock + column_slot(format, column));
    }
  }
}

}  // namespace draftwood
