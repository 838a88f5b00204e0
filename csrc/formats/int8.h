// Weights in 8 bits, with a bfloat16 scale for every kGroup of them. Inputs are quantized in the same groups.
// A chunk's products are summed exactly, as integers, and then scaled into a float32 sum.
#pragma once

#include "formats/encodings.h"
#include "isa/dot.h"
#include "ops/matmul.h"

namespace draftwood {
namespace {

// A chunk is kPanel scales, laid out like one input of `Bf16`, then [input / 4][kPanel][4] bytes.
// Each byte is a weight plus kInt8Offset.
constexpr size_t kScaleBytes = 2 * kPanel, kInt8ChunkBytes = kScaleBytes + kGroup * kPanel;
constexpr size_t kInt8PrefetchBytes = 8192;  // short, since a drafter's matrices are small
constexpr int kInt8TileRows = 21;

// One chunk of one input row. A scale never covers two rows, so a row's result does not depend on the others.
struct QuantizedChunk {
  int8_t values[kGroup];
  float scale;
  int32_t offset;  // -kInt8Offset * sum(values), which cancels the offset that is added to each weight
};

// `multiply_int8` adds a chunk's products to a register tile, and `extent` bounds what the inputs may be scaled to.
#ifdef DOT_IN_PAIRS
// Four products are added in 16 bits before they are widened, which saves a third of the multiplications. With weights
// of up to 255, the positive inputs among those four may then add up to 128, and so may the negative ones.
constexpr float kLargestExtent = 126;  // rounding adds up to 2
constexpr int kInt8Offset = 128;

INLINE Floats extent(Floats x) {
  auto fours = [](Floats parts) {
#ifdef __AVX512F__
    const Floats pairs = parts + _mm512_maskz_shuffle_ps(0xffff, parts, parts, 0xb1);
    return pairs + _mm512_maskz_shuffle_f32x4(0xffff, pairs, pairs, 0xb1);
#else
    const Floats pairs = parts + _mm256_permute_ps(parts, 0xb1);
    return pairs + _mm256_permute2f128_ps(pairs, pairs, 1);
#endif
  };
  return greater(fours(greater(x, Floats{})), fours(greater(-x, Floats{})));
}

template <int Rows, class Codes>
INLINE void multiply_int8(Ints (&sums)[Rows][2], const Codes& codes, const QuantizedChunk* x) {
  UNROLL for (int quad = 0; quad < kGroup / 4; quad += 2) {
    const Ints quads[2][2] = {{codes(0, quad), codes(0, quad + 1)}, {codes(1, quad), codes(1, quad + 1)}};
    UNROLL for (int i = 0; i < 2 * Rows; i++) {
      const int8_t* inputs = x[i / 2].values + 4 * quad;
      const Shorts fours =
          dot_two(quads[i % 2][0], four_inputs(inputs)) + dot_two(quads[i % 2][1], four_inputs(inputs + 4));
      keep_order(sums[i / 2][i % 2] += widen(fours));
    }
  }
}
#else
constexpr float kLargestExtent = 127;
constexpr int kInt8Offset = kByteOffset;

INLINE Floats extent(Floats x) { return magnitude(x); }

template <int Rows, class Codes>
INLINE void multiply_int8(Ints (&sums)[Rows][2], const Codes& codes, const QuantizedChunk* x) {
  DotProduct<8> dots[Rows][2];
  UNROLL for (int i = 0; i < 2 * Rows; i++) dots[i / 2][i % 2].sum = sums[i / 2][i % 2];
  multiply_quads<kGroup / 4>(dots, codes, 0, x->values, sizeof *x);
  UNROLL for (int i = 0; i < 2 * Rows; i++) sums[i / 2][i % 2] = dots[i / 2][i % 2].sum;
}
#endif

INLINE size_t weight_offset(int column, int input) {
  return kScaleBytes + (input / 4 * kPanel + column) * 4 + input % 4;
}

INLINE void quantize_weights(const float (&weights)[kGroup], int column, char* chunk) {
  uint32_t peak = 0;  // magnitudes order like their bits
  for (float weight : weights) peak = greater(peak, to_bits(weight) & 0x7fffffff);
  peak = lesser(peak, to_bits(kInfinity));                                 // rounding a NaN up could wrap around
  const uint16_t scale = (to_bits(from_bits(peak) / 127) + 0xffff) >> 16;  // rounded up, so that nothing clips
  memcpy(chunk + 2 * Bf16::slot(column), &scale, 2);
  const float inverse = from_bits(peak) > 1e-30f ? 1 / from_bits(uint32_t(scale) << 16) : 0;
  uint8_t rounded[kGroup];
  for (int input = 0; input < kGroup; input++)
    rounded[input] = to_bits(weights[input] * inverse + kRounder) + kInt8Offset;
  for (int input = 0; input < kGroup; input += 4) memcpy(chunk + weight_offset(column, input), rounded + input, 4);
}

void pack_int8_panel(const StoredRows& source, char* panel) {
  for (int column = 0; column < source.rows; column++) {
    for (int first = 0; first < source.inputs; first += kGroup) {
      float weights[kGroup];
      decode_chunk(source, column, first, weights);
      quantize_weights(weights, column, panel + first / kGroup * kInt8ChunkBytes);
    }
  }
}

void read_int8_row(const char* panel, int column, int inputs, const Codebook*, float* out) {
  for (int input = 0; input < inputs; input++) {
    const char* chunk = panel + input / kGroup * kInt8ChunkBytes;
    const float scale = decode(chunk, Encoding::bfloat16, Bf16::slot(column));
    out[input] = scale * int8_t(chunk[weight_offset(column, input % kGroup)] - kInt8Offset);
  }
}

void quantize_chunk(const float* x, QuantizedChunk& out) {
  Floats peaks{}, total{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) peaks = greater(peaks, extent(load(x + i)));
  const float peak = max_lanes(peaks);
  const float inverse = peak > 1e-30f ? kLargestExtent / peak : 0;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) total += round_to_bytes(load(x + i), inverse, out.values + i);
  out.scale = peak / kLargestExtent + nan_unless_finite(sum_lanes(total));
  out.offset = -kInt8Offset * int(sum_lanes(total));
}

// Each input is reused for two vectors of weights, and each of those for several rows, so loads do not limit speed.
template <int Rows>
INLINE void quantized_tile(const char* weights, const QuantizedChunk* x, float* sums) {
  UNROLL for (int first = 0; first < 16; first += kLanes) {  // with the columns 16 further on
    Ints dots[Rows][2];
    UNROLL for (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = x[row].offset - Ints{};
    asm volatile("" ::: "memory");  // reading the inputs again beats spilling them
    auto codes = [&](int half, int quad) { return load<Ints>(weights + weight_offset(first + 16 * half, 4 * quad)); };
    multiply_int8(dots, codes, x);
    Floats scales[2];
    Bf16::read(weights, first, scales[0], scales[1]);
    UNROLL for (int i = 0; i < 2 * Rows; i++) {
      float* sum = sums + i / 2 * kPanel + first + i % 2 * 16;
      const Floats dot = __builtin_convertvector(dots[i / 2][i % 2], Floats);
      store(sum, multiply_add(dot, scales[i % 2] * x[i / 2].scale, load(sum)));
    }
  }
}

template <int Rows = kAccumulators / 4>
INLINE void quantized_chunk(const char* weights, const QuantizedChunk* x, int rows, float* sums) {
  for (; rows >= Rows; rows -= Rows, x += Rows, sums += Rows * kPanel) quantized_tile<Rows>(weights, x, sums);
  if constexpr (Rows > 1) quantized_chunk<Rows - 1>(weights, x, rows, sums);
}

void int8_panel(const Matmul& job, const char* weights, float* sums) {
  const Tiling tiling(job.rows, kInt8TileRows);
  const char* end = job.weights + size_t(job.panels) * job.chunks * kInt8ChunkBytes;
  memset(sums, 0, job.rows * kPanel * sizeof(float));
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const QuantizedChunk* x = static_cast<const QuantizedChunk*>(job.packed) + first * job.chunks;
    for (int chunk = 0; chunk < job.chunks; chunk++) {
      const char* block = weights + chunk * kInt8ChunkBytes;
      if (tile == 0) {
        const char* ahead = block + kInt8PrefetchBytes;
        if (ahead >= end) ahead = job.next_weights + (ahead - end);
        UNROLL for (size_t line = 0; line < kInt8ChunkBytes; line += 64) __builtin_prefetch(ahead + line);
      }
      quantized_chunk(block, x + chunk * rows, rows, sums + first * kPanel);
    }
  }
}

bool is_float(Encoding encoding) { return encoding != Encoding::blocks; }

constexpr WeightFormat kInt8Format = {"int8",
                                      kInt8ChunkBytes,
                                      1,
                                      0,
                                      false,
                                      is_float,
                                      pack_int8_panel,
                                      read_int8_row,
                                      pack_input<QuantizedChunk, kInt8TileRows, quantize_chunk>,
                                      matmul<kInt8ChunkBytes, int8_panel>};

}  // namespace
}  // namespace draftwood
