// Reading single numbers in the encodings that checkpoints use.
#pragma once

#include "isa/simd.h"

namespace draftwood {
namespace {

INLINE float from_bits(uint32_t bits) { return load<float>(&bits); }
INLINE uint32_t to_bits(float value) { return load<uint32_t>(&value); }

INLINE float decode(const char* data, Encoding encoding, size_t index) {
  if (encoding == Encoding::float32) return load<float>(data + 4 * index);
  const uint32_t half = load<uint16_t>(data + 2 * index);
  if (encoding == Encoding::bfloat16) return from_bits(half << 16);
  return from_bits(to_bits(from_bits((half & 0x7fff) << 13) * 0x1p112f) | (half & 0x8000) << 16);
}

}  // namespace
}  // namespace draftwood
