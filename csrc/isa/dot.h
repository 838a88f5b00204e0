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
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));

// What is added to a weight of 8 full bits, for instructions that take only unsigned weights.
#if defined(DOT_IN_PAIRS) || defined(__ARM_FEATURE_DOTPROD)
constexpr int kByteOffset = 0;
#else
constexpr int kByteOffset = 128;
#endif

INLINE Ints four_inputs(const int8_t* inputs) { return load<int32_t>(inputs) - Ints{}; }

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

// Each lane's entry of the table.
INLINE Words gather(const uint32_t* table, Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, (__m512i)indices, table, 4);
#elif defined(__AVX2__)
  return (Words)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)indices, 4);
#else
  UNROLL for (int lane = 0; lane < kLanes; lane++) indices[lane] = table[indices[lane]];
  return indices;
#endif
}

// The same for indices that are one byte of each word in memory. With AVX2, plain loads beat the gather instruction.
INLINE Words gather(const uint32_t* table, const char* words, int byte) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  auto entry = [&](int lane) { return table[uint8_t(words[4 * lane + byte])]; };
  return Words{entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)};
#else
  return gather(table, load<Words>(words) >> 8 * byte & 255);
#endif
}

// In each lane, the sum of the two products of 16-bit numbers.
INLINE Ints dot_shorts(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
  const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return (Ints)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
  auto low = [](Shorts x) { return (Ints)((Words)x << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

#ifdef DOT_IN_PAIRS
// One byte of each lane, in both halves of that lane.
template <bool Signed>
INLINE Shorts repeat_byte(Words bytes, int index) {
  Words order;  // an index with its top bit set gives 0
  UNROLL for (int lane = 0; lane < kLanes; lane++) {
    order[lane] = (lane % 4 * 4 + index) * 0x01010101u | (Signed ? 0 : 0x80008000);
  }
#ifdef __AVX512F__
  const Shorts picked = (Shorts)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)order);
#else
  const Shorts picked = (Shorts)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order);
#endif
  return Signed ? picked >> 8 : picked;
}

#ifdef __AVX512F__
INLINE Shorts dot_two(Ints weights, Ints inputs) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}
INLINE Ints magnitudes(Ints bytes) { return (Ints)_mm512_abs_epi8((__m512i)bytes); }
INLINE Ints times_signs(Ints bytes, Ints signs) {
  return (Ints)((SignedBytes)signs < 0 ? -(SignedBytes)bytes : (SignedBytes)bytes);
}
#else
INLINE Shorts dot_two(Ints weights, Ints inputs) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
}
INLINE Ints magnitudes(Ints bytes) { return (Ints)_mm256_abs_epi8((__m256i)bytes); }
INLINE Ints times_signs(Ints bytes, Ints signs) { return (Ints)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs); }
#endif

INLINE Ints widen(Shorts pairs) { return dot_shorts(pairs, Shorts{} + 1); }

// A sum over `add`s with weights of this many bits, which is kept in 16 bits for as long as it cannot overflow.
template <int Bits>
struct DotProduct {
  static constexpr int kRun = Bits < 8 ? 128 >> Bits : 1;
  static constexpr int kRegisters = Bits > 4 ? 2 : 1;
  Ints wide{};
  Shorts narrow{};

  INLINE void start(int32_t) {}
  static INLINE Shorts products(Ints weights, Ints inputs) {
    return Bits < 8 ? dot_two(weights, inputs) : dot_two(magnitudes(weights), times_signs(inputs, weights));
  }
  INLINE void add(int step, Shorts pairs) {
    narrow = step % kRun ? narrow + pairs : pairs;
    if ((step + 1) % kRun) return keep_order(narrow);
    wide = step < kRun ? widen(narrow) : wide + widen(narrow);
    keep_order(wide);
  }
  INLINE Ints total(int32_t offset) const { return wide + offset; }
};

// A sum that stays in 16 bits. It may wrap around on the way, if its result fits.
struct NarrowDotProduct {
  UnsignedShorts narrow;

  INLINE void start(int32_t two_offsets) { narrow = (UnsignedShorts)(two_offsets - Ints{}); }
  static INLINE Shorts products(Ints weights, Ints inputs) { return dot_two(weights, inputs); }
  INLINE void add(int, Shorts pairs) { keep_order(narrow += (UnsignedShorts)pairs); }
};

template <class Dot>
INLINE void add_to_both(Dot* dots, int step, const Ints* weights, Ints inputs) {
  Shorts first = Dot::products(weights[0], inputs), second = Dot::products(weights[1], inputs);
  asm("" : "+v"(first), "+v"(second));  // two multiplications in a row are spread better over the vector units
  dots[0].add(step, first);
  dots[1].add(step, second);
}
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
  INLINE Ints total(int32_t) const { return sum; }
};

template <class Dot>
INLINE void add_to_both(Dot* dots, int, const Ints* weights, Ints inputs) {
  UNROLL for (int i = 0; i < 2; i++) keep_order(dots[i].sum = dot_four(dots[i].sum, weights[i], inputs));
}
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
// One instruction multiplies 8 inputs of two rows by two columns, so it does twice the work of a dot product.
template <int Quads, class Dot, int Rows, int Vectors, class Codes>
INLINE void multiply_row_pairs(Dot (&dots)[Rows][Vectors], const Codes& codes, int first, const int8_t* inputs,
                               size_t stride) {
  auto zip = [](Ints a, Ints b, int high) {
    return (Ints)(high ? vzip2q_s64((int64x2_t)a, (int64x2_t)b) : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
  };
  auto transpose = [&] {  // between a vector for each row, and one for each half of the columns
    UNROLL for (int i = 0; i < Rows / 2 * Vectors; i++) {
      Ints &upper = dots[i / Vectors * 2][i % Vectors].sum, &lower = dots[i / Vectors * 2 + 1][i % Vectors].sum;
      const Ints left = zip(upper, lower, 0);
      lower = zip(upper, lower, 1);
      upper = left;
    }
  };
  transpose();
  UNROLL for (int quad = first; quad < first + Quads; quad += 2) {
    UNROLL for (int v = 0; v < Vectors; v++) {
      const Ints quads[] = {(Ints)codes(v, quad), (Ints)codes(v, quad + 1)};
      const int32x4x2_t halves = vzipq_s32((int32x4_t)quads[0], (int32x4_t)quads[1]);
      UNROLL for (int row = 0; row + 1 < Rows; row += 2) {
        const int8_t* at = inputs + row * stride + 4 * quad;
        const int8x16_t both = vcombine_s8(vld1_s8(at), vld1_s8(at + stride));
        UNROLL for (int half = 0; half < 2; half++) {
          Ints& sum = dots[row + half][v].sum;
          sum = (Ints)vmmlaq_s32((int32x4_t)sum, both, (int8x16_t)halves.val[half]);
        }
      }
      UNROLL for (int i = 0; i < Rows % 2 * 2; i++) {
        Ints& sum = dots[Rows - 1][v].sum;
        sum = dot_four(sum, quads[i], four_inputs(inputs + (Rows - 1) * stride + 4 * (quad + i)));
      }
    }
  }
  transpose();
}
#endif

// Adds the products of some quads, from the `first` on, to a register tile. `codes(vector, quad)` gives the weights.
// The rows of `inputs` are `stride` bytes apart.
template <int Quads, class Dot, int Rows, int Vectors, class Codes>
INLINE void multiply_quads(Dot (&dots)[Rows][Vectors], const Codes& codes, int first, const int8_t* inputs,
                           size_t stride) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  if constexpr (Rows > 1) return multiply_row_pairs<Quads>(dots, codes, first, inputs, stride);
#endif
  UNROLL for (int step = 0; step < Quads; step++) {
    Ints weights[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) weights[v] = (Ints)codes(v, first + step);
    UNROLL for (int row = 0; row < Rows; row++) {
      const Ints four = four_inputs(inputs + row * stride + 4 * (first + step));
      UNROLL for (int v = 0; v < Vectors; v += 2) add_to_both(dots[row] + v, step, weights + v, four);
    }
  }
}

}  // namespace
}  // namespace draftwood
