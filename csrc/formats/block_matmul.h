// Products with the block formats other than the K-quants. Inputs are rounded to 8 bits, with a scale for every kGroup
// of them.
//
// A chunk of weights is unpacked once and then multiplied by every row of a tile: in registers for a few rows, and from
// the L1 cache for more. Its products are summed exactly, as integers, and then scaled into a float32 sum.
#pragma once

#include "formats/quantize.h"
#include "isa/amx.h"
#include "ops/matmul.h"

namespace draftwood {
namespace {

#ifdef __AMX_INT8__
constexpr int kBlockTileRows = 2 * kAmxRows;
#else
constexpr int kBlockTileRows = 30;
#endif
constexpr size_t kBlockPrefetchBytes = 8192;
// A register tile is this many vectors of columns by a few rows, so that each load serves several products.
constexpr int kTileVectors = kLanes == 4 && kAccumulators > 12 ? 4 : 2;

struct InputChunk {
  int8_t values[kGroup];
  float scale;
  union {
    int32_t offset;      // -kOffset * sum(values)
    int16_t offsets[2];  // the same for each half, for a format with two scales in a chunk
    float sum;           // of the rounded inputs, for a format with mins
  };
};

template <int Offset, bool Mins, int Parts>
void round_inputs(const float* x, InputChunk& out) {
  Floats peaks{}, totals{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) peaks = greater(peaks, magnitude(load(x + i)));
  const float peak = max_lanes(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) totals += round_to_bytes(load(x + i), inverse, out.values + i);
  const float total = sum_lanes(totals);
  out.scale = peak / 127 + nan_unless_finite(total);
  if (Mins) {
    out.sum = out.scale * total;
  } else if (Parts == 1) {
    out.offset = -Offset * int(total);
  } else {
    out.offsets[0] = out.offsets[1] = 0;
    for (int i = 0; i < kGroup; i++) out.offsets[2 * i / kGroup] -= Offset * out.values[i];
  }
}

// One chunk of a panel, which is unpacked as it is read. `column` is the first of a vector.
template <class Format>
struct PackedChunk {
  static constexpr unsigned kChunks = Format::kInputs / kGroup;
  static constexpr int kParts = Format::kParts;
  char* block;
  unsigned chunk;

  INLINE PackedChunk(const char* panel, size_t index)
      : block(const_cast<char*>(panel) + index / kChunks * Format::kBytes * kPanel), chunk(index % kChunks) {}
  INLINE Words codes(int column, int quad) const { return Format::codes({block, column}, chunk, quad); }
  INLINE Floats scale(int column, int part = 0) const { return Format::scale({block, column}, chunk, part); }
  INLINE Floats min([[maybe_unused]] int column) const {
    if constexpr (Format::kMins) return Format::min({block, column}, chunk);
    return Floats{};
  }
};

// The same, unpacked beforehand.
template <int Parts>
struct UnpackedChunk {
  static constexpr int kParts = Parts;
  struct {
    Words codes[kQuads];
    Floats scales[Parts], min;
  } vectors[kPanel / kLanes];

  template <class Format>
  INLINE explicit UnpackedChunk(const PackedChunk<Format>& packed) {
    for (int column = 0; column < kPanel; column += kLanes) {
      auto& out = vectors[column / kLanes];
      UNROLL for (int quad = 0; quad < kQuads; quad++) out.codes[quad] = packed.codes(column, quad);
      UNROLL for (int part = 0; part < Parts; part++) out.scales[part] = packed.scale(column, part);
      if (Format::kMins) out.min = packed.min(column);
    }
  }
  INLINE Words codes(unsigned column, int quad) const { return vectors[column / kLanes].codes[quad]; }
  INLINE Floats scale(unsigned column, int part) const { return vectors[column / kLanes].scales[part]; }
  INLINE Floats min(unsigned column) const { return vectors[column / kLanes].min; }
};

// What `multiply_quads` takes, for the columns from `first` on.
template <class Chunk>
INLINE auto codes_from(const Chunk& chunk, int first) {
  return [&chunk, first ](int vector, int quad) __attribute__((always_inline)) {
    return chunk.codes(first + vector * kLanes, quad);
  };
}

#ifdef __AMX_INT8__
// A chunk whose products the tile unit has summed already.
struct MultipliedChunk {
  static constexpr int kParts = 1;
  const UnpackedChunk<1>& chunk;
  AmxResults<1> results;
  INLINE Floats scale(unsigned column, int) const { return chunk.scale(column, 0); }
  INLINE Floats min(unsigned column) const { return chunk.min(column); }
};
INLINE AmxResults<1> codes_from(const MultipliedChunk& chunk, int) { return chunk.results; }
#endif

template <int Bits, bool Mins, int Rows, int Part = 0, class Chunk>
INLINE void block_tile(const Chunk& weights, const InputChunk* x, float* __restrict sums) {
  constexpr int kRun = kQuads / Chunk::kParts;
#pragma GCC unroll 1
  for (int first = 0; first < kPanel; first += kTileVectors * kLanes) {
    auto offset = [&](int row) { return Mins ? 0 : Chunk::kParts > 1 ? x[row].offsets[Part] : x[row].offset; };
    DotProduct<Bits> dots[Rows][kTileVectors];
    if (Rows > 1) asm volatile("" ::: "memory");  // reading the inputs again beats spilling them
    UNROLL for (int i = 0; i < Rows * kTileVectors; i++) dots[i / kTileVectors][i % kTileVectors].start(
        offset(i / kTileVectors));
    multiply_quads<kRun>(dots, codes_from(weights, first), Part * kRun, x->values, sizeof *x);
    Floats scales[kTileVectors], mins[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      scales[v] = weights.scale(first + v * kLanes, Part);
      mins[v] = Mins ? weights.min(first + v * kLanes) : Floats{};
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      const float input_scale = x[row].scale, input_sum = Mins ? x[row].sum : 0;
      UNROLL for (int v = 0; v < kTileVectors; v++) {
        float* at = sums + row * kPanel + first + v * kLanes;
        const Floats dot = __builtin_convertvector(dots[row][v].total(offset(row)), Floats);
        const Floats sum = multiply_add(dot, scales[v] * input_scale, load(at));
        store(at, Mins ? multiply_add(mins[v], splat(input_sum), sum) : sum);
      }
    }
  }
  if constexpr (Part + 1 < Chunk::kParts) block_tile<Bits, Mins, Rows, Part + 1>(weights, x, sums);
}

// An emulated dot product takes a dozen instructions, so a tile of several rows takes minutes to compile.
#ifdef DOT_EMULATED
template <int Bits>
constexpr int kFittingRows = 1;
#else
template <int Bits>
constexpr int kFittingRows = kAccumulators / kTileVectors / DotProduct<Bits>::kRegisters;
#endif

// The most rows for which unpacking in registers is faster. With 16 registers, a few spills are worth it.
template <int Bits>
constexpr int few_rows() {
  if (kLanes == 8) return Bits == 4 ? 6 : 5;
  return kFittingRows<Bits> < 10 ? kFittingRows<Bits> - 1 : 10;
}

template <int Bits, bool Mins, int Rows, int Parts>
INLINE void block_tiles(const UnpackedChunk<Parts>& weights, const InputChunk* x, int rows, float* sums) {
  for (; rows >= Rows; rows -= Rows, x += Rows, sums += Rows * kPanel) {
    block_tile<Bits, Mins, Rows>(weights, x, sums);
  }
  if constexpr (Rows > 1) block_tiles<Bits, Mins, Rows - 1>(weights, x, rows, sums);
}

template <int Bits, bool Mins, int Parts>
__attribute__((noinline)) void multiply_chunk(const UnpackedChunk<Parts>& weights, const InputChunk* x, int rows,
                                              float* sums) {
#ifdef __AMX_INT8__
  if constexpr (Parts == 1) {
    for (int set = 0; rows >= kAmxRows; rows -= kAmxRows, set ^= 1) {
      AmxDots dots;
      amx_multiply(set, x->values, sizeof *x, weights.vectors[0].codes, weights.vectors[1].codes, dots);
      for (int row = 0; row < kAmxRows; row += 4, x += 4, sums += 4 * kPanel) {
        block_tile<Bits, Mins, 4>(MultipliedChunk{weights, {&dots, row}}, x, sums);
      }
    }
  }
#endif
  block_tiles<Bits, Mins, (kFittingRows<Bits> < 5 ? kFittingRows<Bits> : 5)>(weights, x, rows, sums);
}

template <class Format>
constexpr size_t chunk_bytes() {
  return Format::kBytes * kPanel * kGroup / Format::kInputs;
}

// What to prefetch while this chunk is multiplied.
template <class Format>
INLINE const char* weights_ahead(const Matmul& job, const char* panel, int chunk) {
  const char* end = job.weights + size_t(job.panels) * job.chunks * chunk_bytes<Format>();
  const char* ahead = panel + chunk * chunk_bytes<Format>() + Format::kBytes * kPanel + kBlockPrefetchBytes;
  return ahead < end ? ahead : job.next_weights + (ahead - end);
}

template <class Format>
INLINE void prefetch_chunk(const Matmul& job, const char* panel, int chunk) {
  const char* ahead = weights_ahead<Format>(job, panel, chunk);
  constexpr size_t kBytes = chunk_bytes<Format>();
  UNROLL for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line, 0, kIntoL2);
}

// With one row, unpacking is most of the work. A block's chunks are unrolled, so that their shifts are constants, and
// they share the loads and conversions of the block's fields.
template <class Format>
void one_row_panel(const Matmul& job, const char* weights, float* out) {
  constexpr int kChunks = PackedChunk<Format>::kChunks;
  const InputChunk* x = static_cast<const InputChunk*>(job.packed);
  alignas(64) float sums[kPanel] = {};
  for (int first = 0; first < job.chunks; first += kChunks) {
    const char* block = weights + size_t(first / kChunks) * Format::kBytes * kPanel;
    UNROLL for (int chunk = 0; chunk < kChunks; chunk++) {
      prefetch_chunk<Format>(job, weights, first + chunk);
      block_tile<Format::kBits, Format::kMins, 1>(PackedChunk<Format>(block, chunk), x++, sums);
    }
  }
  memcpy(out, sums, sizeof sums);
}

// All rows fit one register tile, so the weights are unpacked in registers.
template <class Format, int Rows>
void few_rows_panel(const Matmul& job, const char* weights, float* sums) {
  if constexpr (Rows > 2) {
    if (job.rows < Rows) return few_rows_panel<Format, Rows - 1>(job, weights, sums);
  }
  const InputChunk* x = static_cast<const InputChunk*>(job.packed);
  for (int chunk = 0; chunk < job.chunks; chunk++, x += Rows) {
    prefetch_chunk<Format>(job, weights, chunk);
    block_tile<Format::kBits, Format::kMins, Rows>(PackedChunk<Format>(weights, chunk), x, sums);
  }
}

template <class Format>
void block_panel(const Matmul& job, const char* weights, float* sums) {
  constexpr int kFewRows = few_rows<Format::kBits>();
  memset(sums, 0, job.rows * kPanel * sizeof(float));
  if constexpr (kFewRows > 0) {
    if (job.rows == 1) return one_row_panel<Format>(job, weights, sums);
    if (job.rows <= kFewRows) return few_rows_panel<Format, kFewRows>(job, weights, sums);
  }
#ifdef __AMX_INT8__
  const AmxShapes<kQuads> shapes;
#endif
  const Tiling tiling(job.rows, kBlockTileRows);
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const InputChunk* x = static_cast<const InputChunk*>(job.packed) + first * job.chunks;
    for (int chunk = 0; chunk < job.chunks; chunk++) {
      if (tile == 0) prefetch_chunk<Format>(job, weights, chunk);
      multiply_chunk<Format::kBits, Format::kMins>(UnpackedChunk<Format::kParts>(PackedChunk<Format>(weights, chunk)),
                                                   x + chunk * rows, rows, sums + first * kPanel);
    }
  }
}

template <class Format>
void pack_block_panel(const StoredRows& source, char* panel) {
  if constexpr (Format::kMins) {
    if (source.encoding != Encoding::blocks) return quantize_blocks<Format>(source, panel);
  }
  const size_t blocks = source.inputs / Format::kInputs;
  for (size_t block = 0; block < blocks; block++) {
    for (int column = 0; column < source.rows; column++) {
      const char* stored = source.data + (column * blocks + block) * Format::kStoredBytes;
      const PackedLanes<Format> out{panel + block * Format::kBytes * kPanel, column};
      for (int i = 0; i < Format::kHalves; i++) memcpy(out.half_at(i), stored + Format::kHalvesAt + 2 * i, 2);
      for (int i = 0; i < Format::kWords; i++) memcpy(out.word_at(i), stored + Format::kWordsAt + 4 * i, 4);
    }
    for (int column = 0; column < kPanel; column += kLanes) {
      Format::rearrange(PackedLanes<Format>{panel + block * Format::kBytes * kPanel, column});
    }
  }
}

template <class Format>
void read_block_row(const char* panel, int column, int inputs, const Codebook*, float* out) {
  const int lane = column % kLanes;
  for (int input = 0; input < inputs; input += 4) {
    const PackedChunk<Format> chunk(panel, input / kGroup);
    const uint32_t codes = chunk.codes(column - lane, input % kGroup / 4)[lane];
    const float scale = chunk.scale(column - lane, input % kGroup * Format::kParts / kGroup)[lane];
    const float min = chunk.min(column - lane)[lane];
    for (int i = 0; i < 4 && input + i < inputs; i++) {
      const uint8_t byte = codes >> 8 * i;
      out[input + i] = scale * (Format::kOffset ? byte - Format::kOffset : int8_t(byte)) + min;
    }
  }
}

template <class Format>
bool packs_from(Encoding encoding) {
  return Format::kMins || encoding == Encoding::blocks;
}

// All block formats are packed and read alike. They differ in how inputs are rounded and a panel is multiplied.
template <class Format, auto PackInput, auto Panel>
constexpr WeightFormat format_with(const char* name) {
  return {name,
          chunk_bytes<Format>(),
          Format::kInputs,
          Format::kStoredBytes,
          false,
          packs_from<Format>,
          pack_block_panel<Format>,
          read_block_row<Format>,
          PackInput,
          matmul<chunk_bytes<Format>(), Panel>};
}

template <class Format>
constexpr WeightFormat block_format(const char* name) {
  constexpr auto kPackInput =
      &pack_input<InputChunk, kBlockTileRows, round_inputs<Format::kOffset, Format::kMins, Format::kParts>>;
  return format_with<Format, kPackInput, &block_panel<Format>>(name);
}

}  // namespace
}  // namespace draftwood
