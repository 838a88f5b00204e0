// Products with the block formats. Inputs are rounded to 8 bits, with a scale for every kGroup of them.
//
// A chunk of weights is unpacked once, into the L1 cache, and then multiplied by every row of a tile. Its products are
// summed exactly, as integers, and then scaled into a float32 sum.
#pragma once

#include "formats/quantize.h"
#include "ops/matmul.h"

namespace draftwood {
namespace {

constexpr int kBlockTileRows = 30;
constexpr size_t kBlockPrefetchBytes = 4096;
constexpr int kPanelVectors = kPanel / kLanes;
// A register tile is this many vectors of columns by a few rows, so that each load serves several products.
constexpr int kTileVectors = kLanes == 4 && kAccumulators > 12 ? 4 : 2;

struct InputChunk {
  int8_t values[kGroup];
  float scale;
  union {
    int32_t offsets[2];  // for each part of the chunk: -kOffset * sum(values)
    float sum;           // of the rounded inputs, for a format with mins
  };
};

template <int Offset, int Parts, bool Mins>
void round_inputs(const float* x, InputChunk& out) {
  Floats peaks{}, totals[Parts] = {};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) peaks = greater(peaks, magnitude(load(x + i)));
  const float peak = max_lanes(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    totals[i * Parts / kGroup] += round_to_bytes(load(x + i), inverse, out.values + i);
  }
  out.scale = peak / 127;
  if (Mins) out.sum = out.scale * sum_lanes(totals[0]);
  UNROLL for (int part = 0; part < Parts * !Mins; part++) out.offsets[part] = -Offset * int(sum_lanes(totals[part]));
}

template <int Bits, int Parts, bool Mins, int Rows>
INLINE void block_tile(const UnpackedLanes* weights, const InputChunk* x, float* sums) {
  constexpr int kSteps = kQuads / Parts;
#pragma GCC unroll 1
  for (int first = 0; first < kPanel; first += kTileVectors * kLanes, weights += kTileVectors) {
    UNROLL for (int part = 0; part < Parts; part++) {
      auto offset = [&](int row) { return Mins ? 0 : x[row].offsets[part]; };
      DotProduct<Bits> dots[Rows][kTileVectors];
      asm volatile("" ::: "memory");  // reading the inputs again beats spilling them
      UNROLL for (int i = 0; i < Rows * kTileVectors; i++) dots[i / kTileVectors][i % kTileVectors].start(
          offset(i / kTileVectors));
      UNROLL for (int step = 0; step < kSteps; step++) {
        const int quad = part * kSteps + step;
        Ints codes[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; v++) codes[v] = (Ints)weights[v].quads[quad];
        UNROLL for (int row = 0; row < Rows; row++) {
          const Ints inputs = four_inputs(x[row].values + 4 * quad);
          UNROLL for (int v = 0; v < kTileVectors; v++) dots[row][v].add(step, codes[v], inputs);
        }
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < kTileVectors; v++) {
          float* at = sums + row * kPanel + first + v * kLanes;
          const Floats dot = __builtin_convertvector(dots[row][v].total(offset(row)), Floats);
          const Floats sum = multiply_add(dot, weights[v].scales[part] * x[row].scale, load(at));
          store(at, Mins ? multiply_add(weights[v].mins, splat(x[row].sum), sum) : sum);
        }
      }
    }
  }
}

template <int Bits, int Parts, bool Mins, int Rows>
INLINE void block_tiles(const UnpackedLanes* weights, const InputChunk* x, int rows, float* sums) {
  for (; rows >= Rows; rows -= Rows, x += Rows, sums += Rows * kPanel) {
    block_tile<Bits, Parts, Mins, Rows>(weights, x, sums);
  }
  if constexpr (Rows > 1) block_tiles<Bits, Parts, Mins, Rows - 1>(weights, x, rows, sums);
}

template <int Bits, int Parts, bool Mins>
__attribute__((noinline)) void multiply_chunk(const UnpackedLanes* weights, const InputChunk* x, int rows,
                                              float* sums) {
  constexpr int kFitting = kAccumulators / kTileVectors / DotProduct<Bits>::kRegisters;
  block_tiles<Bits, Parts, Mins, (kFitting < 5 ? kFitting : 5)>(weights, x, rows, sums);
}

template <class Format>
INLINE PackedLanes<Format> lanes_of(const char* panel, int chunk, int column) {
  const size_t block = chunk / (Format::kInputs / kGroup);
  return {const_cast<char*>(panel) + block * Format::kBytes * kPanel, column};
}

template <class Format>
void block_panel(const Matmul& job, const char* weights, float* sums) {
  constexpr unsigned kChunks = Format::kInputs / kGroup;
  constexpr size_t kChunkBytes = Format::kBytes * kPanel / kChunks;
  const Tiling tiling(job.rows, kBlockTileRows);
  const char* end = job.weights + size_t(job.panels) * job.chunks * kChunkBytes;
  UnpackedLanes unpacked[kPanelVectors];
  memset(sums, 0, job.rows * kPanel * sizeof(float));
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const InputChunk* x = static_cast<const InputChunk*>(job.packed) + first * job.chunks;
    for (int chunk = 0; chunk < job.chunks; chunk++) {
      if (tile == 0) {
        const char* ahead = weights + chunk * kChunkBytes + kBlockPrefetchBytes + (kChunks - 1) * kChunkBytes;
        if (ahead >= end) ahead = job.next_weights + (ahead - end);
        UNROLL for (size_t line = 0; line < kChunkBytes; line += 64) __builtin_prefetch(ahead + line);
      }
      for (int v = 0; v < kPanelVectors; v++) {
        Format::unpack(lanes_of<Format>(weights, chunk, v * kLanes), chunk % kChunks, unpacked[v]);
      }
      multiply_chunk<Format::kBits, Format::kParts, Format::kMins>(unpacked, x + chunk * rows, rows,
                                                                   sums + first * kPanel);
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
      const char* stored = source.data + (column * blocks + block) * Format::kBytes;
      const PackedLanes<Format> out{panel + block * Format::kBytes * kPanel, column};
      for (int i = 0; i < Format::kHalves; i++) memcpy(out.half_at(i), stored + Format::kHalvesAt + 2 * i, 2);
      for (int i = 0; i < Format::kWords; i++) {
        const uint32_t word = Format::packed_word(i, load<uint32_t>(stored + Format::kWordsAt + 4 * i));
        memcpy(out.word_at(i), &word, 4);
      }
    }
  }
}

template <class Format>
void read_block_row(const char* panel, int column, int inputs, float* out) {
  const int lane = column % kLanes;
  UnpackedLanes lanes{};
  for (int input = 0; input < inputs; input++) {
    const int chunk = input / kGroup, place = input % kGroup;
    if (!place)
      Format::unpack(lanes_of<Format>(panel, chunk, column - lane), chunk % (Format::kInputs / kGroup), lanes);
    const uint8_t byte = lanes.quads[place / 4][lane] >> place % 4 * 8;
    const int code = Format::kOffset ? byte - Format::kOffset : int8_t(byte);
    out[input] = lanes.scales[place * Format::kParts / kGroup][lane] * code + lanes.mins[lane];
  }
}

template <class Format>
bool packs_from(Encoding encoding) {
  return Format::kMins || encoding == Encoding::blocks;
}

template <class Format>
constexpr WeightFormat block_format(const char* name) {
  constexpr size_t kChunkBytes = Format::kBytes * kPanel * kGroup / Format::kInputs;
  return {name,
          kChunkBytes,
          Format::kInputs,
          packs_from<Format>,
          pack_block_panel<Format>,
          read_block_row<Format>,
          pack_input<InputChunk, kBlockTileRows, round_inputs<Format::kOffset, Format::kParts, Format::kMins>>,
          matmul<kChunkBytes, block_panel<Format>>};
}

}  // namespace
}  // namespace draftwood
