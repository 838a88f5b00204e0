// Products with the K-quants: Q4_K, Q5_K and Q6_K. Inputs are rounded to 8 bits, with a scale for each span of 128.
//
// Within a span, only the weights' small integer scales differ from chunk to chunk. So the chunks' products are summed
// in registers, and the input's scale and the block's float factors are applied once for the whole span.
#pragma once

#include <type_traits>
#include <utility>

#include "formats/block_matmul.h"

namespace draftwood {
namespace {

constexpr int kSpan = 128, kSpanChunks = kSpan / kGroup;
constexpr int kSpanTileRows = 64;
// The rows of a register tile: one that is alone, the first of several, and the later ones.
#ifdef DOT_EMULATED
constexpr int kFewRows = 1, kFirstRows = 1, kLaterRows = 1;
#else
constexpr int kFewRows = kLanes == 16 ? 10 : kLanes == 8 ? 6 : 4, kFirstRows = kLanes == 16 ? 6 : 4;
constexpr int kLaterRows = kLanes == 16 ? 6 : kLanes == 8 ? 5 : 4;
#endif

// One span of one input row. All three formats share it.
struct InputSpan {
  int8_t values[kSpan];
  union {
    int32_t offsets[2 * kSpanChunks];    // for every 16 inputs: what cancels Q6_K's kOffset, as `ScaledSum` takes it
    int16_t half_sums[2 * kSpanChunks];  // with `HalfSums`: those inputs' sum, in the order 0, 2, 1, 3, 4, 6, 5, 7
  };
  int16_t sums[kSpanChunks];  // chunks 0, 2, 1 and 3, for the mins
  float scale;
};

// Returns the scale.
INLINE float round_span_values(const float* x, int8_t* values) {
  Floats peaks{}, totals{};
  UNROLL for (int i = 0; i < kSpan; i += kLanes) peaks = greater(peaks, magnitude(load(x + i)));
  const float peak = max_lanes(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  UNROLL for (int i = 0; i < kSpan; i += kLanes) totals += round_to_bytes(load(x + i), inverse, values + i);
  return peak / 127 + nan_unless_finite(sum_lanes(totals));
}

// Over `Count` inputs, the sum of inputs 0 and 1 of each quad, and that of 2 and 3.
template <int Count>
INLINE std::pair<int, int> pair_sums(const int8_t* values) {
  uint64_t fields = 0;  // with 128 added, the bytes are summed in its 16-bit fields
  UNROLL for (int i = 0; i < Count; i += 8) {
    const uint64_t bytes = load<uint64_t>(values + i) ^ 0x8080808080808080;
    fields += (bytes & 0x00ff00ff00ff00ff) + (bytes >> 8 & 0x00ff00ff00ff00ff);
  }
  fields += fields >> 32;
  return {int(fields & 0xffff) - Count / 2 * 128, int(fields >> 16 & 0xffff) - Count / 2 * 128};
}

// What a `NarrowDotProduct` starts from, to cancel its codes' offset.
INLINE int32_t two_offsets(int offset, int first, int second) {
  return uint16_t(-offset * first) | uint32_t(-offset * second) << 16;
}

template <bool HalfSums>
void round_span(const float* x, InputSpan& out) {
  out.scale = round_span_values(x, out.values);
  int32_t sums[2 * kSpanChunks];
  UNROLL for (int part = 0; part < 2 * kSpanChunks; part++) {
    const auto [first, second] = pair_sums<16>(out.values + 16 * part);
    sums[part] = first + second;
    if (HalfSums) {
      out.half_sums[part / 4 * 4 + part % 2 * 2 + part / 2 % 2] = sums[part];
      continue;
    }
#ifdef DOT_IN_PAIRS
    out.offsets[part] = two_offsets(Q6_K::kOffset, first, second);
#else
    out.offsets[part] = -Q6_K::kOffset * sums[part];
#endif
  }
  UNROLL for (int chunk = 0; chunk < kSpanChunks; chunk++) {
    out.sums[chunk % 2 * 2 + chunk / 2] = sums[2 * chunk] + sums[2 * chunk + 1];
  }
}

// A *run* is as many quads as share a scale and fit a `Dot`. `ScaledSum` adds up runs times their scales.
#ifdef DOT_IN_PAIRS
// Widening a run from 16 bits takes a multiplication anyway, so the scale costs nothing. A Q6_K run may wrap around on
// the way, but fits once its offset is counted.
template <class Format>
struct ScaledSum {
  static constexpr int kRun = Format::kBits == 4 ? 8 : Format::kBits == 7 ? 2 : 4;
  using Dot = NarrowDotProduct;
  using Scale = Shorts;
  Ints total{};

  static INLINE Scale scale(Words bytes, int index, Floats) { return repeat_byte<Format::kParts == 2>(bytes, index); }
  INLINE void add(Dot dot, Scale scale) { total += dot_shorts((Shorts)dot.narrow, scale); }
  INLINE Floats times(Floats factor) const { return __builtin_convertvector(total, Floats) * factor; }
};
#else
template <class Format>
struct ScaledSum {
  static constexpr int kRun = kQuads / Format::kParts;
  using Dot = DotProduct<Format::kBits>;
  using Scale = Floats;  // with the block's factor
  Floats total{};

  static INLINE Scale scale(Words bytes, int index, Floats factor) {
    return __builtin_convertvector((Ints)(bytes << (24 - 8 * index)) >> 24, Floats) * factor;
  }
  INLINE void add(Dot dot, Scale scale) {
    total = multiply_add(__builtin_convertvector(dot.sum, Floats), scale, total);
  }
  INLINE Floats times(Floats) const { return total; }
};
#endif

// Hides where a pointer came from. The compiler then neither unrolls the loop over it, which would overflow the
// micro-op cache, nor works out each address anew.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The next three are cursors, each at some chunk and column of a span's codes. This one unpacks them as they are read.
template <class Format>
struct PackedCodes {
  char* at;
  INLINE Words operator()(int vector, int quad) const { return Format::codes({at, vector * kLanes}, 0, quad); }
  INLINE void advance(int chunks, int vectors) {
    at = opaque(at + 4 * (chunks * Format::kBits * kPanel + vectors * kLanes));
  }
};

struct UnpackedCodes {
  static constexpr int kVectors = kPanel / kLanes;
  Words* at;  // [chunk][vector][quad]
  INLINE Words& operator()(int vector, int quad) const { return at[vector * kQuads + quad]; }
  INLINE void advance(int chunks, int vectors) { at = opaque(at + (chunks * kVectors + vectors) * kQuads); }
};

// It keeps what it unpacks, for the tiles that follow.
template <class Format>
struct KeptCodes {
  PackedCodes<Format> packed;
  UnpackedCodes kept;
  INLINE Words operator()(int vector, int quad) const { return kept(vector, quad) = packed(vector, quad); }
  INLINE void advance(int chunks, int vectors) { packed.advance(chunks, vectors), kept.advance(chunks, vectors); }
};

template <class Format>
struct SpanScales {
  struct Lanes {
    typename ScaledSum<Format>::Scale scales[kSpanChunks * Format::kParts];
    Floats factor, min_factor;
    Shorts mins[Format::kMins ? 2 * Format::kParts : 2];  // in pairs, in the order of the input's sums
  } vectors[kPanel / kLanes];
};

// One span of a panel. Its scales are unpacked at once, and its codes as they are read.
template <class Format>
struct Span : SpanScales<Format> {
  PackedCodes<Format> codes;

  INLINE Span(const char* panel, size_t index) {
    char* block = const_cast<char*>(panel) + index / 2 * Format::kBytes * kPanel;
    codes = {block};
    codes.advance(index % 2 * kSpanChunks, 0);
    UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      const PackedLanes<Format> in{block, column};
      auto& out = this->vectors[column / kLanes];
      out.factor = in.half(0);
      UNROLL for (int word = 0; word < Format::kParts; word++) {
        const Words bytes = Format::scale_bytes(in, index % 2 * Format::kParts + word);
        UNROLL for (int i = 0; i < 4; i++) out.scales[4 * word + i] = ScaledSum<Format>::scale(bytes, i, out.factor);
      }
      if constexpr (Format::kMins) {
        out.min_factor = -in.half(1);
        const Words bytes = Format::six_bits(in, 1, index % 2);
        UNROLL for (int odd = 0; odd < 2; odd++) out.mins[odd] = (Shorts)(bytes >> 8 * odd & 0x00ff00ff);
      }
    }
  }
};

// Fetches the weights that come later a few lines at a time, all through the arithmetic. A burst of prefetches would
// fill the core's miss buffers, and stall it.
struct Prefetcher {
  const char* at;
  size_t step;  // for each chunk and vector of a tile

  template <size_t MostStep, int Vectors, int Cache = kIntoL2>
  INLINE void fetch() {
    UNROLL for (size_t line = 0; line < MostStep * Vectors; line += 64) __builtin_prefetch(at + line, 0, Cache);
    at += step * Vectors;
  }
};

// At least `Tiles` tiles read this span, and share its prefetching.
template <class Format, int Rows, int Tiles, class Codes, class Input>
INLINE void span_tile(const SpanScales<Format>& span, Codes weights, const Input* x, float* __restrict sums,
                      Prefetcher& ahead) {
  using Sum = ScaledSum<Format>;
  constexpr int kVectors = Rows == 1 && kLanes == 8 ? 4 : kTileVectors;
  constexpr int kRuns = kQuads / Sum::kRun;
  const auto* lanes = span.vectors;
  constexpr size_t kInputStep = Rows * sizeof *x / kSpanChunks / (kPanel / kLanes);
  Prefetcher later_inputs{reinterpret_cast<const char*>(x + 2 * Rows), kInputStep};
  do {
    Sum totals[Rows][kVectors];
    const int8_t* values = opaque(x->values);
    const int32_t* offsets = x->offsets;
    const auto* scales = lanes->scales;
    do {
      ahead.fetch<chunk_bytes<Format>() * kLanes / kPanel / Tiles, kVectors>();
      if (std::is_same_v<Codes, UnpackedCodes>) later_inputs.fetch<kInputStep, kVectors, kIntoL1>();
      UNROLL for (int run = 0; run < kRuns; run++) {
        typename Sum::Dot dots[Rows][kVectors];
        UNROLL for (int row = 0; row < Rows; row++) {
          const int32_t offset = Format::kOffset ? offsets[row * sizeof *x / sizeof *offsets + run] : 0;
          UNROLL for (int v = 0; v < kVectors; v++) dots[row][v].start(offset);
        }
        multiply_quads<Sum::kRun>(dots, weights, run * Sum::kRun, values, sizeof *x);
        UNROLL for (int v = 0; v < kVectors; v++) {
          const auto scale = scales[v * sizeof *lanes / sizeof *scales + run * Format::kParts / kRuns];
          UNROLL for (int row = 0; row < Rows; row++) totals[row][v].add(dots[row][v], scale);
        }
      }
      weights.advance(1, 0);
      values = opaque(values + kGroup);
      scales = opaque(scales + Format::kParts);
      if (Format::kOffset) offsets = opaque(offsets + kRuns);
    } while (values != x->values + kSpan);
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        Floats total = totals[row][v].times(lanes[v].factor);
        if constexpr (Format::kMins) {
          const int16_t* input_sums = Format::kParts == 2 ? x[row].half_sums : x[row].sums;
          Ints weighted{};
          UNROLL for (int pair = 0; pair < 2 * Format::kParts; pair++) {
            weighted += dot_shorts(lanes[v].mins[pair], (Shorts)(load<int32_t>(input_sums + 2 * pair) - Ints{}));
          }
          total = multiply_add(__builtin_convertvector(weighted, Floats), lanes[v].min_factor, total);
        }
        float* at = sums + row * kPanel + v * kLanes;
        store(at, multiply_add(total, splat(x[row].scale), load(at)));
      }
    }
    weights.advance(-kSpanChunks, kVectors);
    sums += kVectors * kLanes;
    lanes = opaque(lanes + kVectors);
    x = opaque(x);
  } while (kVectors * kLanes < kPanel && lanes != span.vectors + kPanel / kLanes);
}

template <class Format, int Rows, int Tiles = 2, class Input>
INLINE void span_tiles(const SpanScales<Format>& span, UnpackedCodes codes, const Input* x, int rows, float* sums,
                       Prefetcher& ahead) {
  for (; rows >= Rows; rows -= Rows, x += Rows, sums += Rows * kPanel) {
    span_tile<Format, Rows, Tiles>(span, codes, x, sums, ahead);
  }
  if constexpr (Rows > 1) span_tiles<Format, Rows - 1, Tiles>(span, codes, x, rows, sums, ahead);
}

#ifdef __AMX_INT8__
template <class Format>
INLINE void amx_span(const SpanScales<Format>& span, UnpackedCodes codes, const InputSpan* x, int rows, float* sums,
                     Prefetcher& ahead) {
  constexpr int kRuns = Format::kParts, kRun = kQuads / kRuns;
  for (; rows >= kAmxRows; rows -= kAmxRows) {
    AmxDots dots[kSpanChunks * kRuns];
    UNROLL for (int run = 0; run < kSpanChunks * kRuns; run++) {
      const Words* left = &codes(run / kRuns * 2, run % kRuns * kRun);
      amx_multiply(run % 2, x->values + 4 * kRun * run, sizeof *x, left, left + kQuads, dots[run]);
    }
    for (int row = 0; row < kAmxRows; row += 4, x += 4, sums += 4 * kPanel) {
      span_tile<Format, 4, 2>(span, AmxResults<kRuns>{dots, row}, x, sums, ahead);
    }
  }
  span_tiles<Format, kLaterRows>(span, codes, x, rows, sums, ahead);
}
#endif

// The first tile unpacks the codes, and the others read them from the L1 cache.
template <class Format>
__attribute__((noinline)) void multiply_span(const char* weights, int index, const InputSpan* x, int rows, float* sums,
                                             Prefetcher ahead) {
  const Span<Format> span(weights, index);
  Words unpacked[kSpanChunks * kQuads * kPanel / kLanes];
#ifdef __AMX_INT8__
  if (rows >= kAmxRows) {
    KeptCodes<Format> unpacking{span.codes, {unpacked}};
    for (int chunk = 0; chunk < kSpanChunks; chunk++, unpacking.advance(1, 0)) {
      UNROLL for (int i = 0; i < 2 * kQuads; i++) unpacking(i / kQuads, i % kQuads);
    }
    return amx_span(span, {unpacked}, x, rows, sums, ahead);
  }
#endif
  span_tile<Format, kFirstRows, 2>(span, KeptCodes<Format>{span.codes, {unpacked}}, x, sums, ahead);
  span_tiles<Format, kLaterRows>(span, {unpacked}, x + kFirstRows, rows - kFirstRows, sums + kFirstRows * kPanel,
                                 ahead);
}

// All rows fit one register tile, so the codes are unpacked in registers.
template <class Format, int Rows>
__attribute__((noinline)) void few_rows_spans(const Matmul& job, const char* weights, float* sums) {
  if constexpr (Rows > 1) {
    if (job.rows < Rows) return few_rows_spans<Format, Rows - 1>(job, weights, sums);
  }
  const InputSpan* x = static_cast<const InputSpan*>(job.packed);
  for (int index = 0; index < job.chunks / kSpanChunks; index++, x += Rows) {
    Prefetcher ahead{weights_ahead<Format>(job, weights, index * kSpanChunks),
                     chunk_bytes<Format>() / (kPanel / kLanes)};
    const Span<Format> span(weights, index);
    span_tile<Format, Rows, 1>(span, span.codes, x, sums, ahead);
  }
}

template <class Format>
void k_panel(const Matmul& job, const char* weights, float* sums) {
  memset(sums, 0, job.rows * kPanel * sizeof(float));
  if (job.rows <= kFewRows) return few_rows_spans<Format, kFewRows>(job, weights, sums);
#ifdef __AMX_INT8__
  const AmxShapes<ScaledSum<Format>::kRun> shapes;
#endif
  const int spans = job.chunks / kSpanChunks;
  const Tiling tiling(job.rows, kSpanTileRows);
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const InputSpan* x = static_cast<const InputSpan*>(job.packed) + first * spans;
    const size_t step = chunk_bytes<Format>() / (kPanel / kLanes) / (1 + ceil_div(rows - kFirstRows, kLaterRows));
    for (int span = 0; span < spans; span++) {
      multiply_span<Format>(weights, span, x + span * rows, rows, sums + first * kPanel,
                            {weights_ahead<Format>(job, weights, span * kSpanChunks), step});
    }
  }
}

template <class Format>
constexpr WeightFormat k_format(const char* name) {
  return format_with<Format, &pack_input<InputSpan, kSpanTileRows, round_span<false>, kSpan>, &k_panel<Format>>(name);
}

}  // namespace
}  // namespace draftwood
