// The vector type of this compilation, and the few operations that differ between instruction sets.
#pragma once

#include <cstring>

#include "isa/kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace draftwood {
namespace {

// kAccumulators is the register count, less those that hold weights and inputs.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 28;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Floats value) { memcpy(to, &value, sizeof value); }
INLINE Floats splat(float value) { return value - Floats{}; }

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

// Without this the compiler gathers a tile's additions at the end, and runs out of registers.
template <class Vector>
INLINE void keep_order([[maybe_unused]] Vector& sum) {
#ifdef __AVX2__
  asm("" : "+v"(sum));
#endif
}

// 0 if x is finite, else NaN. Adding it keeps a rounding or a maximum from hiding damaged weights.
template <class T>
INLINE T nan_unless_finite(T x) {
  return x * 0;
}

// Contraction is off in the build, so that the compiler cannot fuse in one tile and not in another.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

INLINE Floats load_f16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
#else
  Words bits = __builtin_convertvector(load<Halves>(from), Words);
  Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
  const Words not_finite = (Words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Floats)((Words)magnitude | not_finite | (bits & 0x8000) << 16);
#endif
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// Rounds to the nearest float16, and saturates. Infinities become NaN.
INLINE void store_f16(void* to, Floats x) {
  constexpr float kLargest = 65504;
  x = lesser(splat(kLargest), greater(splat(-kLargest), x)) + nan_unless_finite(x);
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const float16x4_t halves = vcvt_f16_f32((float32x4_t)x);
#else
  const Words bits = (Words)magnitude(x), normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(magnitude(x) + 0.5f) - (Words)splat(0.5f);
  const Words sign = (Words)x >> 16 & 0x8000;
  const Halves halves = __builtin_convertvector(
      (magnitude(x) < 0x1p-14f ? subnormal : normal) | sign | ((Words)(x != x) & 0x7e00), Halves);
#endif
  memcpy(to, &halves, sizeof halves);
}

// A tree reduction: combining the lanes one after another would have four times the latency.
template <class Combine>
INLINE float fold(Floats vector, Combine combine) {
  float lanes[kLanes];
  store(lanes, vector);
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    UNROLL for (int i = 0; i < width; i++) lanes[i] = combine(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

INLINE float sum_lanes(Floats vector) {
  return fold(vector, [](float a, float b) { return a + b; });
}
INLINE float max_lanes(Floats vector) {
  return fold(vector, [](float a, float b) { return greater(a, b); });
}

// Adding this leaves the nearest integer in a float's low mantissa bits.
constexpr float kRounder = 0x1.8p23f;

// Stores `x * factor` as bytes, which it must fit, and returns the same integers.
INLINE Floats round_to_bytes(Floats x, float factor, int8_t* to) {
  const Floats shifted = multiply_add(x, splat(factor), splat(kRounder));
#if defined(__AVX2__) && !defined(__AVX512F__)  // the compiler's own narrowing takes a lane at a time
  const __m256i lows = _mm256_shuffle_epi8((__m256i)shifted, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector((Ints)shifted, Bytes);
#endif
  memcpy(to, &bytes, kLanes);
  return shifted - kRounder;
}

// exp(x) to about one unit in the last place. Exactly 0 below -80, which keeps subnormals out of sums.
// Each step is taken for all the vectors in turn, since one alone is bound by latency.
template <int Count>
INLINE void exponentials(Floats (&x)[Count]) {
  Floats shifted[Count], rest[Count], series[Count];
  UNROLL for (int i = 0; i < Count; i++) {
    const Floats clamped = lesser(greater(x[i], splat(-80)), splat(88));
    shifted[i] = multiply_add(clamped, splat(1.442695041f), splat(kRounder));
    const Floats twos = shifted[i] - kRounder;
    rest[i] = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), clamped));  // ln 2
    series[i] = splat(1 / 5040.f);
  }
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f};
  UNROLL for (float coefficient : kTaylor) {
    UNROLL for (int i = 0; i < Count; i++) keep_order(series[i] = multiply_add(series[i], rest[i], splat(coefficient)));
  }
  UNROLL for (int i = 0; i < Count; i++) {
    x[i] = x[i] < -80 ? Floats{} : series[i] * (Floats)(((Words)shifted[i] + 127) << 23);
  }
}

INLINE Floats exponential(Floats x) {
  Floats alone[] = {x};
  exponentials(alone);
  return alone[0];
}

}  // namespace
}  // namespace draftwood
