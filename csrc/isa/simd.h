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
#if defined(__AVX512VNNI__)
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

// Contraction is off in the build, so that the compiler cannot fuse in one tile and not in another.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512VNNI__)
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
#if defined(__AVX512VNNI__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
#else
  Words bits = __builtin_convertvector(load<Halves>(from), Words);
  Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
  return (Floats)((Words)magnitude | (bits & 0x8000) << 16);
#endif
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

// exp(x) to about one unit in the last place. Exactly 0 below -80, which keeps subnormals out of sums.
INLINE Floats exponential(Floats x) {
  Floats clamped = lesser(greater(x, splat(-80)), splat(88));
  Floats shifted = multiply_add(clamped, splat(1.442695041f), splat(kRounder));
  Floats twos = shifted - kRounder;
  Floats rest = multiply_add(twos, splat(-0.693359375f), clamped);  // ln 2 in two parts
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f};
  Floats series = splat(1 / 5040.f);
  UNROLL for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -80 ? Floats{} : series * power;
}

}  // namespace
}  // namespace draftwood
