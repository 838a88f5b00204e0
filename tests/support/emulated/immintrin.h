// Software versions of the AVX-512 and AMX instructions that the kernels use, written from Intel's descriptions.
// With this folder on the include path, those kernels run on any processor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#pragma GCC push_options
#pragma GCC optimize("O2")  // the kernels around these would take minutes to optimize

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace emulated {

template <class Element, class Vector>
Element at(const Vector& vector, int index) {
  Element element;
  memcpy(&element, reinterpret_cast<const char*>(&vector) + index * sizeof element, sizeof element);
  return element;
}

template <class Element, class Vector = __m512i, class Lane>
Vector each(const Lane& lane) {
  Element elements[sizeof(Vector) / sizeof(Element)];
  for (size_t i = 0; i < sizeof(Vector) / sizeof(Element); i++) elements[i] = lane(int(i));
  return at<Vector>(elements, 0);
}

struct Tiles {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
  int8_t data[8][16][64];

  // The processor faults on a tile that is not configured.
  int rows_of(int tile) const { return palette == 1 && rows[tile] ? rows[tile] : (abort(), 0); }
};
inline thread_local Tiles tiles;

}  // namespace emulated

#define EMULATED static __attribute__((noinline, unused))
#define LANES(Element, ...) emulated::each<Element, ##__VA_ARGS__>
using emulated::at;

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return LANES(float, __m512)([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
EMULATED __m512 _mm512_maskz_cvtph_ps(int, __m256i halves) {
  return LANES(float, __m512)([&](int i) { return float(at<_Float16>(halves, i)); });
}
EMULATED __m256i _mm512_maskz_cvtps_ph(int, __m512 x, int) {
  return LANES(_Float16, __m256i)([&](int i) { return _Float16(x[i]); });
}
EMULATED __m512 _mm512_maskz_shuffle_ps(int, __m512 a, __m512 b, int order) {
  return LANES(float, __m512)([&](int i) { return (i % 4 < 2 ? a : b)[i / 4 * 4 + (order >> i % 4 * 2 & 3)]; });
}
EMULATED __m512 _mm512_maskz_shuffle_f32x4(int, __m512 a, __m512 b, int order) {
  return LANES(float, __m512)([&](int i) { return (i < 8 ? a : b)[(order >> i / 4 * 2 & 3) * 4 + i % 4]; });
}
EMULATED __m512i _mm512_maskz_broadcast_i32x4(int, __m128i x) {
  return LANES(int32_t)([&](int i) { return at<int32_t>(x, i % 4); });
}
EMULATED __m512i _mm512_mask_i32gather_epi32(__m512i, int, __m512i indices, const uint32_t* table, int) {
  return LANES(uint32_t)([&](int i) { return table[at<int32_t>(indices, i)]; });
}
EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i order) {
  return LANES(int8_t)([&](int i) {
    return at<int8_t>(order, i) < 0 ? 0 : at<int8_t>(table, i / 16 * 16 + (at<int8_t>(order, i) & 15));
  });
}
EMULATED __m512i _mm512_abs_epi8(__m512i x) {
  return LANES(uint8_t)([&](int i) { return abs(at<int8_t>(x, i)); });
}
EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  auto product = [&](int i) { return at<int16_t>(a, i) * at<int16_t>(b, i); };
  return LANES(int32_t)([&](int i) { return product(2 * i) + product(2 * i + 1); });
}
EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  auto product = [&](int i) { return at<uint8_t>(a, i) * at<int8_t>(b, i); };
  return LANES(int16_t)([&](int i) { return std::clamp(product(2 * i) + product(2 * i + 1), -32768, 32767); });
}
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return LANES(int32_t)([&](int i) {
    int sum = at<int32_t>(sums, i);
    for (int byte = 4 * i; byte < 4 * i + 4; byte++) sum += at<uint8_t>(a, byte) * at<int8_t>(b, byte);
    return sum;
  });
}

using emulated::tiles;

EMULATED void _tile_loadconfig(const void* config) { memcpy(&(tiles = {}), config, 64); }
EMULATED void _tile_release() { tiles = {}; }
EMULATED void _tile_zero(int tile) { memset(tiles.data[tile], 0, 64 * tiles.rows_of(tile)); }
EMULATED void _tile_loadd(int tile, const void* from, size_t stride) {
  for (int row = 0; row < tiles.rows_of(tile); row++) {
    memcpy(tiles.data[tile][row], static_cast<const char*>(from) + row * stride, tiles.row_bytes[tile]);
  }
}
EMULATED void _tile_stored(int tile, void* to, size_t stride) {
  for (int row = 0; row < tiles.rows_of(tile); row++) {
    memcpy(static_cast<char*>(to) + row * stride, tiles.data[tile][row], tiles.row_bytes[tile]);
  }
}
EMULATED void _tile_dpbsud(int sums, int a, int b) {
  const bool fits = tiles.rows_of(sums) == tiles.rows_of(a) && tiles.row_bytes[a] == 4 * tiles.rows_of(b) &&
                    tiles.row_bytes[sums] == tiles.row_bytes[b];
  if (!fits) abort();
  for (int row = 0; row < tiles.rows[sums]; row++) {
    for (int column = 0; column < tiles.row_bytes[sums] / 4; column++) {
      int32_t sum = at<int32_t>(tiles.data[sums][row], column);
      for (int i = 0; i < tiles.row_bytes[a]; i++) {
        sum += tiles.data[a][row][i] * uint8_t(tiles.data[b][i / 4][4 * column + i % 4]);
      }
      memcpy(tiles.data[sums][row] + 4 * column, &sum, 4);
    }
  }
}

#pragma GCC pop_options

#define asm(...)  // no register here holds such a vector
