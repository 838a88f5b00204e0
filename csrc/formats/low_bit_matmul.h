// Products with the types of low_bit.h and codebooks.h. A span is unpacked to bytes in the L1 cache, and the K-quants'
// tiles multiply it. So these types share their tiles.
#pragma once

#include "formats/codebooks.h"
#include "formats/k_matmul.h"

namespace draftwood {
namespace {

// What the tiles see. A code's offset counts as a min.
struct Unpacked : BlockLayout<256, 0, 28, 5, 0, true> {
  static constexpr int kParts = 2;
  using Input = InputSpan;
  static void round(const float* x, Input& out) { round_span<true>(x, out); }
};

#ifdef DOT_IN_PAIRS
struct WideInputSpan {
  int8_t values[kSpan];
  int32_t offsets[kSpan / 8];
  float scale;
};

// Large codes overflow 16 bits sooner. Two quads fit, if their offset is cancelled inside the sum.
template <int Offset>
struct WideUnpacked : BlockLayout<256, 0, 28, 7, Offset> {
  static constexpr int kParts = 2;
  using Input = WideInputSpan;
  static void round(const float* x, Input& out) {
    out.scale = round_span_values(x, out.values);
    UNROLL for (int run = 0; run < kSpan / 8; run++) {
      const auto [first, second] = pair_sums<8>(out.values + 8 * run);
      out.offsets[run] = two_offsets(Offset, first, second);
    }
  }
};
template <class Layout>
using UnpackedOf = std::conditional_t<(Layout::kLargestCode > 32), WideUnpacked<Layout::kOffset>, Unpacked>;
#else
template <class Layout>
using UnpackedOf = Unpacked;
#endif

template <class Format>
struct UnpackedSpan : SpanScales<Format> {
  Words codes[kSpanChunks][kPanel / kLanes][kQuads];
};

template <class Layout>
INLINE Floats min_factor(PackedLanes<Layout> in) {
  if constexpr (Layout::kMins) return -in.half(1);
  return -Layout::factor(in);
}

// Of the parts 0 and 2 of a word's four, or of 1 and 3.
template <class Layout>
INLINE Shorts mins_of(PackedLanes<Layout> in, int word, int odd) {
  if constexpr (Layout::kMins) return (Shorts)(Layout::min_bytes(in, word) >> 8 * odd & 0x00ff00ff);
  return ((Shorts)(Layout::scale_bytes(in, word) << 8 * !odd) >> 8) * int16_t(Layout::kOffset);
}

template <class Layout, class Lanes>
INLINE void unpack_scales(PackedLanes<Layout> in, int half, Lanes& out) {
  out.factor = Layout::factor(in);
  out.min_factor = min_factor(in);
  UNROLL for (int word = 0; word < 2; word++) {
    const Words bytes = Layout::scale_bytes(in, 2 * half + word);
    UNROLL for (int i = 0; i < 4; i++) {
      out.scales[4 * word + i] = ScaledSum<UnpackedOf<Layout>>::scale(bytes, i, out.factor);
    }
    if constexpr (UnpackedOf<Layout>::kMins) {
      UNROLL for (int odd = 0; odd < 2; odd++) out.mins[2 * word + odd] = mins_of(in, 2 * half + word, odd);
    }
  }
}

template <class Layout, int Half>
INLINE void unpack_half(char* block, const Codebook* codebook, UnpackedSpan<UnpackedOf<Layout>>& span) {
#pragma GCC unroll 1
  for (int vector = 0; vector < kPanel / kLanes; vector++) {
    const PackedLanes<Layout> in{block, vector * kLanes};
    UNROLL for (int chunk = 0; chunk < kSpanChunks; chunk++) {
      Layout::codes(in, Half * kSpanChunks + chunk, codebook, span.codes[chunk][vector]);
    }
    unpack_scales(in, Half, span.vectors[vector]);
  }
}

template <class Layout>
__attribute__((noinline)) void unpack_span(const char* panel, int index, const Codebook* codebook,
                                           UnpackedSpan<UnpackedOf<Layout>>& span) {
  char* block = const_cast<char*>(panel) + size_t(index) / 2 * Layout::kBytes * kPanel;
  index % 2 ? unpack_half<Layout, 1>(block, codebook, span) : unpack_half<Layout, 0>(block, codebook, span);
}

template <class Format>
__attribute__((noinline)) void multiply_unpacked(UnpackedSpan<Format>& span, const typename Format::Input* x, int rows,
                                                 float* sums, Prefetcher ahead) {
#ifdef __AMX_INT8__
  if (rows >= kAmxRows) return amx_span(span, {**span.codes}, x, rows, sums, ahead);
#endif
  span_tiles<Format, kLaterRows, 1>(span, {**span.codes}, x, rows, sums, ahead);
}

// A cursor like `PackedCodes`.
template <class Layout>
struct LowBitCodes {
  char* at;
  INLINE Words operator()(int vector, int quad) const {
    Words quads[kQuads];
    Layout::codes({at, vector * kLanes}, 0, nullptr, quads);
    return quads[quad];
  }
  INLINE void advance(int chunks, int vectors) {
    at = opaque(at + 4 * (chunks * Layout::kChunkWords * kPanel + vectors * kLanes));
  }
};

// All rows fit one register tile, so the codes are unpacked in registers.
template <class Layout, int Rows>
__attribute__((noinline)) void few_rows_low_bit(const Matmul& job, const char* weights, float* sums) {
  if constexpr (Rows > 1) {
    if (job.rows < Rows) return few_rows_low_bit<Layout, Rows - 1>(job, weights, sums);
  }
  const InputSpan* x = static_cast<const InputSpan*>(job.packed);
  for (int index = 0; index < job.chunks / kSpanChunks; index++, x += Rows) {
    Prefetcher ahead{weights_ahead<Layout>(job, weights, index * kSpanChunks),
                     chunk_bytes<Layout>() / (kPanel / kLanes)};
    char* block = const_cast<char*>(weights) + size_t(index) / 2 * Layout::kBytes * kPanel;
    SpanScales<Unpacked> span;
    UNROLL for (int vector = 0; vector < kPanel / kLanes; vector++) {
      unpack_scales(PackedLanes<Layout>{block, vector * kLanes}, index % 2, span.vectors[vector]);
    }
    LowBitCodes<Layout> codes{block};
    codes.advance(index % 2 * kSpanChunks, 0);
    span_tile<Unpacked, Rows, 1>(span, codes, x, sums, ahead);
  }
}

template <class Layout>
void low_bit_panel(const Matmul& job, const char* weights, float* sums) {
  memset(sums, 0, job.rows * kPanel * sizeof(float));
  if constexpr (Layout::kChunkWords > 0) {
    if (job.rows <= kFewRows) return few_rows_low_bit<Layout, kFewRows>(job, weights, sums);
  }
#ifdef __AMX_INT8__
  const AmxShapes<kQuads / 2> shapes;
#endif
  const int spans = job.chunks / kSpanChunks;
  const Tiling tiling(job.rows, kSpanTileRows);
  UnpackedSpan<UnpackedOf<Layout>> span;
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const auto* x = static_cast<const typename UnpackedOf<Layout>::Input*>(job.packed) + first * spans;
    const size_t step = chunk_bytes<Layout>() / (kPanel / kLanes) / ceil_div(rows, kLaterRows);
    for (int index = 0; index < spans; index++) {
      unpack_span<Layout>(weights, index, job.codebook, span);
      multiply_unpacked(span, x + index * rows, rows, sums + first * kPanel,
                        {weights_ahead<Layout>(job, weights, index * kSpanChunks), step});
    }
  }
}

template <class Layout>
void read_low_bit_row(const char* panel, int column, int inputs, const Codebook* codebook, float* out) {
  const int lane = column % kLanes;
  for (int input = 0; input < inputs; input += kGroup) {
    const PackedLanes<Layout> in{const_cast<char*>(panel) + size_t(input) / 256 * Layout::kBytes * kPanel,
                                 column - lane};
    const int chunk = input / kGroup % kBlockChunks;
    Words quads[kQuads];
    Layout::codes(in, chunk, codebook, quads);
    for (int i = 0; i < kGroup; i++) {
      const int part = 2 * chunk + i / 16;
      const float scale = Layout::factor(in)[lane] * signed_byte(Layout::scale_bytes(in, part / 4), part % 4)[lane];
      out[input + i] = scale * (uint8_t(quads[i / 4][lane] >> i % 4 * 8) - Layout::kOffset);
      if constexpr (Layout::kMins) {
        out[input + i] -= in.half(1)[lane] * signed_byte(Layout::min_bytes(in, part / 4), part % 4)[lane];
      }
    }
  }
}

// Columns past the last row repeat it.
template <class Type>
void convert_panel(const StoredRows& source, char* panel) {
  using Layout = typename Type::Layout;
  const size_t blocks = source.inputs / Layout::kInputs;
  for (int column = 0; column < kPanel; column += kLanes) {
    for (size_t block = 0; block < blocks; block++) {
      StoredLanes in{{}, source.codebook};
      for (int lane = 0; lane < kLanes; lane++) {
        in.blocks[lane] = source.data + (lesser(column + lane, source.rows - 1) * blocks + block) * Type::kStoredBytes;
      }
      Type::convert(in, PackedLanes<Layout>{panel + block * Layout::kBytes * kPanel, column});
    }
  }
}

template <class Type>
constexpr WeightFormat low_bit_format(const char* name, bool has_codebook = true) {
  using Layout = typename Type::Layout;
  return {name,
          chunk_bytes<Layout>(),
          Layout::kInputs,
          Type::kStoredBytes,
          has_codebook,
          [](Encoding encoding) { return encoding == Encoding::blocks; },
          convert_panel<Type>,
          read_low_bit_row<Layout>,
          pack_input<typename UnpackedOf<Layout>::Input, kSpanTileRows, UnpackedOf<Layout>::round, kSpan>,
          matmul<chunk_bytes<Layout>(), low_bit_panel<Layout>>};
}

}  // namespace
}  // namespace draftwood
