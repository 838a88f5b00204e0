// Intel's tile unit. It computes the same integer sums as `multiply_quads`, for 16 rows at once. The vector code then
// scales them as usual, so a row's bits do not depend on whether it went through here.
#pragma once

#include "isa/dot.h"

#ifdef __AMX_INT8__
namespace draftwood {
namespace {

constexpr int kAmxRows = 16;

// The sums of one run of quads, for 16 rows and a whole panel.
struct AmxDots {
  Ints rows[kAmxRows][2];
};

// While one lives, this thread's tile registers are shaped for runs of this many quads. There are two sets, so that one
// can compute while the other is stored: sums in 0 to 3, inputs in 4 and 5, and codes in 6 and 7.
template <int Quads>
class AmxShapes {
 public:
  AmxShapes() { _tile_loadconfig(&kConfig); }
  AmxShapes(const AmxShapes&) = delete;
  ~AmxShapes() { _tile_release(); }

 private:
  struct alignas(64) Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig{
      1, {}, {64, 64, 64, 64, 4 * Quads, 4 * Quads, 64, 64}, {16, 16, 16, 16, 16, 16, Quads, Quads}};
};

// `left` and `right` are the quads of the panel's two halves. The rows of `inputs` are `stride` bytes apart.
INLINE void amx_multiply(int set, const int8_t* inputs, size_t stride, const Words* left, const Words* right,
                         AmxDots& out) {
  // GCC does not know that tiles are loaded from memory.
  asm volatile("" : : : "memory");

// The registers' numbers must be literals.
#define MULTIPLY_TILES(left_sums, right_sums, x)                \
  _tile_zero(left_sums);                                        \
  _tile_zero(right_sums);                                       \
  _tile_loadd(x, inputs, stride);                               \
  _tile_loadd(6, left, sizeof(Words));                          \
  _tile_dpbsud(left_sums, x, 6);                                \
  _tile_loadd(7, right, sizeof(Words));                         \
  _tile_dpbsud(right_sums, x, 7);                               \
  _tile_stored(left_sums, &out.rows[0][0], sizeof out.rows[0]); \
  _tile_stored(right_sums, &out.rows[0][1], sizeof out.rows[0]);
  if (set) {
    MULTIPLY_TILES(2, 3, 5)
  } else {
    MULTIPLY_TILES(0, 1, 4)
  }
#undef MULTIPLY_TILES
}

// In place of a register tile's codes: its sums, from `row` on. A chunk has this many runs.
template <int Runs>
struct AmxResults {
  const AmxDots* runs;
  int row;
  INLINE void advance(int chunks, int) { runs += chunks * Runs; }
};

template <int Quads, class Dot, int Rows, int Runs>
INLINE void multiply_quads(Dot (&dots)[Rows][2], const AmxResults<Runs>& results, int first, const int8_t*, size_t) {
  UNROLL for (int i = 0; i < 2 * Rows; i++) {
    dots[i / 2][i % 2].sum += results.runs[first / Quads].rows[results.row + i / 2][i % 2];
  }
}

}  // namespace
}  // namespace draftwood
#endif
