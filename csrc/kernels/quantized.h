// The innermost 8-bit loop. A chunk's products are summed exactly, as integers, and then scaled into a float32 sum.
#pragma once

#include "tile.h"

namespace draftwood {
namespace {

// A lane holds one column's weights for four inputs. `dot_eight` adds the products of two such vectors with eight
// inputs to `sum`, and `extent` bounds what those inputs may be scaled to.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// Four products are added in 16 bits before they are widened, which saves a third of the multiplications. With weights
// of up to 255, the positive inputs among those four may then add up to 128, and so may the negative ones.
constexpr float kLargestExtent = 126;  // rounding adds up to 2

INLINE Floats extent(Floats x) {
  auto fours = [](Floats parts) {
    const Floats pairs = parts + _mm256_permute_ps(parts, 0xb1);
    return pairs + _mm256_permute2f128_ps(pairs, pairs, 1);
  };
  return greater(fours(greater(x, Floats{})), fours(greater(-x, Floats{})));
}

INLINE Ints dot_eight(Ints sum, Ints first, Ints second, const int8_t* inputs) {
  const __m256i early = _mm256_maddubs_epi16((__m256i)first, _mm256_set1_epi32(load<int32_t>(inputs)));
  const __m256i late = _mm256_maddubs_epi16((__m256i)second, _mm256_set1_epi32(load<int32_t>(inputs + 4)));
  return sum + (Ints)_mm256_madd_epi16(_mm256_add_epi16(early, late), _mm256_set1_epi16(1));
}
#else
constexpr float kLargestExtent = 127;

INLINE Floats extent(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Ints dot_four(Ints sum, Ints weights, const int8_t* inputs) {
  const Ints quad = load<int32_t>(inputs) - Ints{};
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)quad);
#else
  // Each product fits in 16 bits.
  typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
  typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
  auto halves = [](Shorts products) { return ((Ints)((Words)products << 16) >> 16) + ((Ints)products >> 16); };
  const Shorts even = (Shorts)((UnsignedShorts)weights & 0xff) * ((Shorts)((UnsignedShorts)quad << 8) >> 8);
  const Shorts odd = (Shorts)((UnsignedShorts)weights >> 8) * ((Shorts)quad >> 8);
  return sum + halves(even) + halves(odd);
#endif
}

INLINE Ints dot_eight(Ints sum, Ints first, Ints second, const int8_t* inputs) {
  return dot_four(dot_four(sum, first, inputs), second, inputs + 4);
}
#endif

void quantize_chunk(const float* x, QuantizedChunk& out) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  Floats peaks{};
  UNROLL for (int i = 0; i < kBlock; i += kLanes) peaks = greater(peaks, extent(load(x + i)));
  const float peak = max_lanes(peaks);
  const float inverse = peak > 1e-30f ? kLargestExtent / peak : 0;
  Floats total{};
  UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    const Floats shifted = multiply_add(load(x + i), splat(inverse), splat(kRounder));
    total += shifted - kRounder;
    const Bytes values = __builtin_convertvector((Ints)shifted, Bytes);
    memcpy(out.values + i, &values, kLanes);
  }
  out.scale = peak / kLargestExtent;
  out.offset = -128 * int(sum_lanes(total));
}

// Each input meets two vectors of weights, and each of those several rows, which keeps the multipliers fed.
template <int Rows>
INLINE void quantized_tile(const char* weights, const QuantizedChunk* x, float* sums) {
  UNROLL for (int first = 0; first < 16; first += kLanes) {  // with the columns 16 further on
    Ints dots[Rows][2];
    UNROLL for (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = x[row].offset - Ints{};
    asm volatile("" ::: "memory");  // reading the inputs again beats spilling them
    UNROLL for (int input = 0; input < kBlock; input += 8) {
      Ints quads[2][2];
      UNROLL for (int i = 0; i < 4; i++) {
        quads[i / 2][i % 2] = load<Ints>(weights + 64 + (input + i % 2 * 4) * kBlock + 4 * (first + i / 2 * 16));
      }
      UNROLL for (int i = 0; i < 2 * Rows; i++) {
        Ints& dot = dots[i / 2][i % 2];
        dot = dot_eight(dot, quads[i % 2][0], quads[i % 2][1], x[i / 2].values + input);
#ifdef __AVX2__
        asm("" : "+v"(dot));  // or the compiler gathers the additions at the end, and runs out of registers
#endif
      }
    }
    Floats scales[2];
    Bf16::read(weights, first, scales[0], scales[1]);
    UNROLL for (int i = 0; i < 2 * Rows; i++) {
      float* sum = sums + i / 2 * kBlock + first + i % 2 * 16;
      const Floats dot = __builtin_convertvector(dots[i / 2][i % 2], Floats);
      store(sum, multiply_add(dot, scales[i % 2] * x[i / 2].scale, load(sum)));
    }
  }
}

template <int Rows = kAccumulators / 4>
INLINE void quantized_chunk(const char* weights, const QuantizedChunk* x, int rows, float* sums) {
  for (; rows >= Rows; rows -= Rows, x += Rows, sums += Rows * kBlock) quantized_tile<Rows>(weights, x, sums);
  if constexpr (Rows > 1) quantized_chunk<Rows - 1>(weights, x, rows, sums);
}

}  // namespace
}  // namespace draftwood
