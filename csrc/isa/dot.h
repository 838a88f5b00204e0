// Dot products of bytes. A lane holds one column's weights for four inputs, and those four inputs are in every lane.
// The sums are exact integers, so they do not depend on the order of the additions.
#pragma once

#include "isa/simd.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define DOT_VNNI
#elif defined(__AVX2__)
#define DOT_IN_PAIRS  // products are added in pairs to 16 bits, and must then be widened
#elif !defined(__ARM_FEATURE_DOTPROD)
#define DOT_EMULATED
#endif

namespace draftwood {
namespace {

typedef int8_t SignedBytes __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// What is added to a weight of 8 full bits, for instructions that take only unsigned weights.
#if defined(DOT_IN_PAIRS) || defined(__ARM_FEATURE_DOTPROD)
constexpr int kByteOffset = 0;
#else
constexpr int kByteOffset = 128;
#endif

INLINE Ints four_inputs(const int8_t* inputs) { return load<int32_t>(inputs) - Ints{}; }

// Without this the compiler gathers a tile's additions at the end, and runs out of registers.
template <class Vector>
INLINE void keep_order([[maybe_unused]] Vector& sum) {
#ifdef __AVX2__
  asm("" : "+v"(sum));
#endif
}

// Each byte of `indices`, which is below 16, is replaced by that entry of `table`.
INLINE Words look_up(const int8_t (&table)[16], Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  SignedBytes bytes = (SignedBytes)indices;
  for (int i = 0; i < 4 * kLanes; i++) bytes[i] = table[bytes[i]];
  return (Words)bytes;
#endif
}

#ifdef DOT_IN_PAIRS
#ifdef __AVX512F__
INLINE Shorts dot_two(Ints weights, Ints inputs) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}
INLINE Ints widen(Shorts pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
INLINE Ints magnitudes(Ints bytes) { return (Ints)_mm512_abs_epi8((__m512i)bytes); }
INLINE Ints times_signs(Ints bytes, Ints signs) {
  return (Ints)((SignedBytes)signs < 0 ? -(SignedBytes)bytes : (SignedBytes)bytes);
}
#else
INLINE Shorts dot_two(Ints weights, Ints inputs) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
}
INLINE Ints widen(Shorts pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
INLINE Ints magnitudes(Ints bytes) { return (Ints)_mm256_abs_epi8((__m256i)bytes); }
INLINE Ints times_signs(Ints bytes, Ints signs) { return (Ints)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs); }
#endif

// A sum over `add`s with weights of this many bits, which is kept in 16 bits for as long as it cannot overflow.
template <int Bits>
struct DotProduct {
  static constexpr int kRun = Bits < 8 ? 128 >> Bits : 1;
  static constexpr int kRegisters = Bits > 4 ? 2 : 1;
  Ints wide{};
  Shorts narrow{};

  INLINE void start(int32_t) {}
  INLINE void add(int step, Ints weights, Ints inputs) {
    const Shorts pairs =
        Bits < 8 ? dot_two(weights, inputs) : dot_two(magnitudes(weights), times_signs(inputs, weights));
    narrow = step % kRun ? narrow + pairs : pairs;
    if ((step + 1) % kRun) return keep_order(narrow);
    wide = step < kRun ? widen(narrow) : wide + widen(narrow);
    keep_order(wide);
  }
  INLINE Ints total(int32_t offset) const { return wide + offset; }
};
#else
// The weights are unsigned, except on Arm.
INLINE Ints dot_four(Ints sum, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
  // Each product fits in 16 bits.
  typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
  auto halves = [](Shorts products) { return ((Ints)((Words)products << 16) >> 16) + ((Ints)products >> 16); };
  const Shorts even = (Shorts)((UnsignedShorts)weights & 0xff) * ((Shorts)((UnsignedShorts)inputs << 8) >> 8);
  const Shorts odd = (Shorts)((UnsignedShorts)weights >> 8) * ((Shorts)inputs >> 8);
  return sum + halves(even) + halves(odd);
#endif
}

// Callers pass the same offset to `start` and `total`. Each variant adds it in whichever of the two is cheaper.
template <int Bits>
struct DotProduct {
  static constexpr int kRegisters = 1;
  Ints sum{};

  INLINE void start(int32_t offset) { sum = offset - Ints{}; }
  INLINE void add(int, Ints weights, Ints inputs) { keep_order(sum = dot_four(sum, weights, inputs)); }
  INLINE Ints total(int32_t) const { return sum; }
};
#endif

}  // namespace
}  // namespace draftwood
