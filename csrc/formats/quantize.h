// Rounding float weights to the block formats that have a scale and a min. Each lane works on a column of its own.
#pragma once

#include "formats/blocks.h"
#include "formats/encodings.h"

namespace draftwood {
namespace {

typedef Floats Group[kGroup];

struct Grid {
  Floats scale, min;  // the min is never positive, since the K formats cannot store one that is
};

INLINE Floats nearest(Floats x, float largest) {
  return lesser(greater(x, Floats{}), splat(largest)) + kRounder - kRounder;
}

INLINE Floats reciprocal(Floats x) { return x > 1e-30f ? 1 / x : Floats{}; }

// Tries ranges a little narrower and wider than the weights'. Each gives a set of codes, to which a grid is fitted by
// least squares. Errors in large weights count for more.
Grid search_grid(const Group& weights, float largest) {
  Floats low{}, high{}, squares{};
  for (Floats weight : weights) {
    low = lesser(low, weight);
    high = greater(high, weight);
    squares = multiply_add(weight, weight, squares);
  }
  Group importance;
  Floats total{}, sum_w{}, typical;
  for (int lane = 0; lane < kLanes; lane++) typical[lane] = __builtin_sqrtf(squares[lane] / kGroup);
  for (int i = 0; i < kGroup; i++) {
    importance[i] = multiply_add(magnitude(weights[i]), reciprocal(typical), splat(1));
    total += importance[i];
    sum_w = multiply_add(importance[i], weights[i], sum_w);
  }

  const Floats step = (high - low) / largest;
  Grid best = {step, low};
  Floats most_explained{};                           // of the weighted squares, so the error is what remains of them
  constexpr float kMargins[] = {-0.3f, 0.1f, 0.5f};  // in steps, inwards
  for (float below : kMargins) {
    for (float above : kMargins) {
      const Floats inverse = reciprocal(step * (1 - (below + above) / largest));
      const Floats shift = -(low + below * step) * inverse;
      Floats sum_q{}, sum_qq{}, sum_qw{};
      for (int i = 0; i < kGroup; i++) {
        const Floats code = nearest(multiply_add(weights[i], inverse, shift), largest), counted = importance[i] * code;
        sum_q += counted;
        sum_qq = multiply_add(counted, code, sum_qq);
        sum_qw = multiply_add(counted, weights[i], sum_qw);
      }
      const Floats min =
          lesser((sum_qq * sum_w - sum_q * sum_qw) * reciprocal(total * sum_qq - sum_q * sum_q), Floats{});
      const Floats scale = (sum_qw - min * sum_q) * reciprocal(sum_qq), explained = scale * sum_qw + min * sum_w;
      const auto better = explained > most_explained;
      best = {better ? scale : best.scale, better ? min : best.min};
      most_explained = better ? explained : most_explained;
    }
  }
  return {best.scale + nan_unless_finite(squares), best.min};
}

INLINE void set_bits(char* word, Words bits) {
  bits |= load<Words>(word);
  memcpy(word, &bits, sizeof bits);
}

template <int Bits, class Lanes>
INLINE void round_chunk(const Group& weights, Grid grid, Lanes out, size_t first_word) {
  Words quads[kQuads] = {};
  for (int i = 0; i < kGroup; i++) {
    const Floats code = nearest((weights[i] - grid.min) * reciprocal(grid.scale), (1 << Bits) - 1);
    quads[i / 4] |= (Words) __builtin_convertvector(code, Ints) << i % 4 * 8;
  }
  set_codes<Bits>(out, first_word, quads);
}

template <int Bits>
void quantize_block(const Group* weights, PackedLanes<SmallBlock<Bits, true>> out) {
  const Grid grid = search_grid(*weights, (1 << Bits) - 1);
  store_f16(out.half_at(0), grid.scale);
  store_f16(out.half_at(1), grid.min);
  round_chunk<Bits>(*weights, {out.half(0), out.half(1)}, out, 0);
}

template <int Bits>
void quantize_block(const Group* weights, PackedLanes<SuperBlock<Bits>> out) {
  using Format = SuperBlock<Bits>;
  constexpr float kLargest = (1 << Bits) - 1;
  constexpr int kChunks = Format::kInputs / kGroup;
  Floats fields[2][kChunks];
  for (int chunk = 0; chunk < kChunks; chunk++) {
    const Grid grid = search_grid(weights[chunk], kLargest);
    fields[0][chunk] = grid.scale;
    fields[1][chunk] = -grid.min;
  }
  for (int field = 0; field < 2; field++) {
    Floats peak{};
    for (Floats value : fields[field]) peak = greater(peak, value) + nan_unless_finite(peak);
    store_f16(out.half_at(field), peak / 63);
    for (int chunk = 0; chunk < kChunks; chunk++) {
      const int shift = chunk % 4 * 8;
      const Words bits =
          (Words) __builtin_convertvector(nearest(fields[field][chunk] * reciprocal(out.half(field)), 63), Ints);
      set_bits(out.word_at(field), chunk < 4 ? bits << shift : (bits & 0x30) << (shift + 2));
      if (chunk >= 4) set_bits(out.word_at(2), (bits & 15) << (shift + 4 * field));
    }
  }
  for (int chunk = 0; chunk < kChunks; chunk++) {
    const Grid grid = {Format::scale(out, chunk, 0), Format::min(out, chunk)};
    round_chunk<Bits>(weights[chunk], grid, out, Format::kScaleWords + Bits * chunk);
  }
}

template <class Format>
void quantize_blocks(const StoredRows& source, char* panel) {
  constexpr int kChunks = Format::kInputs / kGroup;
  for (int column = 0; column < source.rows; column += kLanes) {
    for (int block = 0; block < ceil_div(source.inputs, Format::kInputs); block++) {
      Group weights[kChunks];
      for (int lane = 0; lane < kLanes; lane++) {
        for (int chunk = 0; chunk < kChunks; chunk++) {
          float row[kGroup];
          decode_chunk(source, column + lane, (block * kChunks + chunk) * kGroup, row);
          UNROLL for (int i = 0; i < kGroup; i++)
              memcpy(reinterpret_cast<float*>(&weights[chunk][i]) + lane, row + i, 4);
        }
      }
      quantize_block(weights, PackedLanes<Format>{panel + size_t(block) * Format::kBytes * kPanel, column});
    }
  }
}

}  // namespace
}  // namespace draftwood
