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
  const uint32_t not_finite = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return from_bits(to_bits(from_bits((half & 0x7fff) << 13) * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

template <Encoding Stored>
INLINE void decode_chunk(const char* data, size_t start, int count, float (&out)[kGroup]) {
  if (count >= kGroup) {  // a loop of fixed length is vectorized
    for (int i = 0; i < kGroup; i++) out[i] = decode(data, Stored, start + i);
  } else {
    for (int i = 0; i < kGroup; i++) out[i] = i < count ? decode(data, Stored, start + i) : 0;
  }
}

// Of floats, from input `first` on. Past the last row or input it gives zeros.
INLINE void decode_chunk(const StoredRows& source, int row, int first, float (&out)[kGroup]) {
  const size_t start = size_t(row) * source.inputs + first;
  const int count = row < source.rows ? source.inputs - first : 0;
  if (source.encoding == Encoding::bfloat16) return decode_chunk<Encoding::bfloat16>(source.data, start, count, out);
  if (source.encoding == Encoding::float16) return decode_chunk<Encoding::float16>(source.data, start, count, out);
  decode_chunk<Encoding::float32>(source.data, start, count, out);
}

}  // namespace
}  // namespace draftwood
