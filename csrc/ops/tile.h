// The innermost float32 loop: a few rows times one panel, with the sums held in registers.
#pragma once

#include "isa/simd.h"

namespace draftwood {
namespace {

static_assert(kPanel == 32, "the readers take a panel as two halves of 16 columns");

constexpr int kTileRows = kAccumulators / 2;
constexpr int kIntoL2 = 2, kIntoL1 = 3;  // prefetch hints; L1 is kept for the inputs

// `read` widens columns [column, column + kLanes) of one input, and the same columns plus 16.
// `slot` is where a column is stored among the weights of one input.
struct Bf16 {
  static constexpr Encoding kEncoding = Encoding::bfloat16;
  // Word j holds column j in its low half and column 16 + j in its high half, so widening needs no shuffle.
  static INLINE int slot(int column) { return column % 16 * 2 + column / 16; }
  static constexpr int kInputBytes = 64;
  static INLINE void read(const char* input, int column, Floats& low, Floats& high) {
    Words words = load<Words>(input + 4 * column);
    low = (Floats)(words << 16);
    high = (Floats)(words & 0xffff0000);
  }
};

struct F16 {
  static constexpr Encoding kEncoding = Encoding::float16;
  static INLINE int slot(int column) { return column; }
  static constexpr int kInputBytes = 64;
  static INLINE void read(const char* input, int column, Floats& low, Floats& high) {
    low = load_f16(input + 2 * column);
    high = load_f16(input + 2 * column + 32);
  }
};

struct F32 {
  static constexpr Encoding kEncoding = Encoding::float32;
  static INLINE int slot(int column) { return column; }
  static constexpr int kInputBytes = 128;
  static INLINE void read(const char* input, int column, Floats& low, Floats& high) {
    low = load(input + 4 * column);
    high = load(input + 4 * column + 64);
  }
};

struct Tile {
  const char* weights;
  int chunks;
  const float* x;   // [chunk][row][kGroup]
  size_t x_stride;  // floats from one chunk to the next
  float* sums;      // [row][kPanel]
  bool resume;      // go on from `sums` instead of zero
  // Memory that is needed next. Tiles that reread the same weights each fetch a share, so that the
  // memory bus stays busy during all of the arithmetic.
  const char* ahead;
  size_t ahead_bytes;
};

// Few rows leave registers for more columns, and need them to hide the multiply-add's latency.
constexpr int vector_pairs(int rows) {
  int pairs = 16 / kLanes;
  while (2 * pairs * rows > kAccumulators) pairs /= 2;
  return pairs;
}

template <class Reader, int Rows>
void multiply_tile(const Tile& tile) {
  constexpr int kPairs = vector_pairs(Rows), kSlices = 16 / (kPairs * kLanes);
  const char* ahead = tile.ahead;
  const size_t ahead_step = (tile.ahead_bytes - 1) / (size_t(kSlices) * tile.chunks * kGroup) + 1;
  for (int first = 0; first < 16; first += kPairs * kLanes) {
    Floats sums[Rows][kPairs][2];
    auto stored = [&](int row, int pair, int half) {
      return tile.sums + row * kPanel + first + pair * kLanes + 16 * half;
    };
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int i = 0; i < 2 * kPairs; i++) {
        sums[row][i / 2][i % 2] = tile.resume ? load(stored(row, i / 2, i % 2)) : Floats{};
      }
    }
    const char* weights = tile.weights;
    for (int chunk = 0; chunk < tile.chunks; chunk++) {
      const float* x = tile.x + chunk * tile.x_stride;
      const float* inputs[] = {x, x};
      // With every register taken, reading an input twice beats spilling a sum to keep it.
      if (kPairs > 1 && 2 * kPairs * Rows == kAccumulators) asm("" : "+r"(inputs[1]));
#pragma GCC unroll 2
      for (int input = 0; input < kGroup; input++, weights += Reader::kInputBytes, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, kIntoL2);
        if (Reader::kInputBytes > 64 * kSlices) __builtin_prefetch(ahead + 64, 0, kIntoL2);
        UNROLL for (int pair = 0; pair < kPairs; pair++) {
          Floats low, high;
          Reader::read(weights, first + pair * kLanes, low, high);
          UNROLL for (int row = 0; row < Rows; row++) {
            Floats value = splat(inputs[pair % 2][row * kGroup + input]);
            sums[row][pair][0] = multiply_add(value, low, sums[row][pair][0]);
            sums[row][pair][1] = multiply_add(value, high, sums[row][pair][1]);
          }
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int i = 0; i < 2 * kPairs; i++) store(stored(row, i / 2, i % 2), sums[row][i / 2][i % 2]);
    }
  }
}

template <class Reader, int Rows = 1>
INLINE void multiply_rows(int rows, const Tile& tile) {
  if (rows == Rows) {
    multiply_tile<Reader, Rows>(tile);
  } else if constexpr (Rows < kTileRows) {
    multiply_rows<Reader, Rows + 1>(rows, tile);
  }
}

// Rows split evenly into as few tiles as possible: a leftover tile of one row would run at half speed.
struct Tiling {
  int count, small, larger;  // the first `larger` tiles hold one row more than `small`
  Tiling(int rows, int most) : count((rows + most - 1) / most), small(rows / count), larger(rows % count) {}
  int first(int tile) const { return tile * small + lesser(tile, larger); }
  int size(int tile) const { return small + (tile < larger); }
  int holding(int row) const { return row < first(larger) ? row / (small + 1) : (row - larger) / small; }
};

}  // namespace
}  // namespace draftwood
