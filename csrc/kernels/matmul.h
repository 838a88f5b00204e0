// Matrix products. Weights stream from memory once, however many rows there are.
#pragma once

#include "tile.h"

namespace draftwood {
namespace {

constexpr int kReusedChunks = 16;                 // weights that stay in cache while every tile reads them
constexpr size_t kPrefetchBytes = 16384;          // covers memory latency at full bandwidth
constexpr size_t kQuantizedPrefetchBytes = 8192;  // less, since a drafter's matrices are small
constexpr int kQuantizedTileRows = 16;

void quantize_chunk(const float* x, QuantizedChunk& out) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  Floats peaks{};
  UNROLL for (int i = 0; i < kBlock; i += kLanes) peaks = greater(peaks, (Floats)(load<Words>(x + i) & 0x7fffffff));
  const float peak = max_lanes(peaks);
  const float inverse = peak > 1e-30f ? 127 / peak : 0;
  Floats total{};
  UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    Floats shifted = multiply_add(load(x + i), splat(inverse), splat(kRounder));
    total += shifted - kRounder;
    Bytes values = __builtin_convertvector((Ints)shifted, Bytes);
    Bytes magnitudes = values < 0 ? -values : values;
    memcpy(out.values + i, &values, kLanes);
    memcpy(out.magnitudes + i, &magnitudes, kLanes);
  }
  out.scale = peak / 127;
  out.offset = -128 * int(sum_lanes(total));
}

// Packed rows are [tile][chunk][row of the tile], so that a tile reads one forward stream.
void pack_row(Format format, const float* x, int width, int row, int rows, void* packed) {
  const Tiling tiling(rows, format == Format::int8 ? kQuantizedTileRows : kTileRows);
  const int tile = tiling.holding(row), first = tiling.first(tile);
  size_t index = size_t(first) * blocks(width) + row - first;
  for (int start = 0; start < width; start += kBlock, index += tiling.size(tile)) {
    const float* chunk = x + start;
    float tail[kBlock];
    if (width - start < kBlock) {
      for (int i = 0; i < kBlock; i++) tail[i] = start + i < width ? chunk[i] : 0;
      chunk = tail;
    }
    if (format == Format::int8) {
      quantize_chunk(chunk, static_cast<QuantizedChunk*>(packed)[index]);
    } else {
      memcpy(static_cast<float*>(packed) + index * kBlock, chunk, sizeof tail);
    }
  }
}

template <class Reader>
void float_panel(const Matmul& job, const char* weights, float* sums) {
  constexpr size_t kBytes = Reader::kInputBytes * kBlock;
  const Tiling tiling(job.rows, kTileRows);
  const bool single_read = tiling.count == 1 && vector_pairs(job.rows) * kLanes == 16;
  const int step = single_read ? job.chunks : kReusedChunks;
  const size_t distance = single_read ? kPrefetchBytes : kPrefetchBytes + step * kBytes;
  for (int chunk = 0; chunk < job.chunks; chunk += step) {
    const int chunks = lesser(step, job.chunks - chunk);
    const char* block = weights + chunk * kBytes;
    const size_t share = chunks * kBytes / tiling.count;
    for (int tile = 0; tile < tiling.count; tile++) {
      const size_t first = tiling.first(tile), rows = tiling.size(tile);
      const float* x = static_cast<const float*>(job.packed) + (first * job.chunks + chunk * rows) * kBlock;
      multiply_rows<Reader>(rows, {block, chunks, x, rows * kBlock, sums + first * kBlock, chunk > 0,
                                   block + distance + tile * share, share});
    }
  }
}

// One chunk's weights sit in registers while the rows pass by.
INLINE void quantized_chunk(const char* weights, const QuantizedChunk* x, int rows, float* sums) {
  constexpr int kQuads = kBlock / 4, kVectors = kAccumulators > 2 * kQuads ? 2 : 1;
  UNROLL for (int first = 0; first < kBlock; first += kVectors * kLanes) {
    Ints quads[kVectors][kQuads];
    Floats scales[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      const int column = first + v * kLanes;
      Floats low, high;
      Bf16::read(weights, column % 16, low, high);
      scales[v] = column < 16 ? low : high;
      UNROLL for (int quad = 0; quad < kQuads; quad++) quads[v][quad] =
          dot_weights(weights + 64 + 4 * (quad * kBlock + column));
    }
    for (int row = 0; row < rows; row++) {
      Ints dots[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) dots[v] = dot_start(x[row]);
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        UNROLL for (int v = 0; v < kVectors; v++) dots[v] = dot_quad(dots[v], quads[v][quad], x[row], quad);
      }
      UNROLL for (int v = 0; v < kVectors; v++) {
        float* sum = sums + row * kBlock + first + v * kLanes;
        store(sum, multiply_add(__builtin_convertvector(dots[v], Floats), scales[v] * x[row].scale, load(sum)));
      }
    }
  }
}

void quantized_panel(const Matmul& job, const char* weights, float* sums) {
  constexpr size_t kBytes = kChunkBytes[int(Format::int8)];
  const Tiling tiling(job.rows, kQuantizedTileRows);
  const char* end = job.weights + size_t(job.panels) * job.chunks * kBytes;
  memset(sums, 0, job.rows * kBlock * sizeof(float));
  for (int tile = 0; tile < tiling.count; tile++) {
    const size_t first = tiling.first(tile), rows = tiling.size(tile);
    const QuantizedChunk* x = static_cast<const QuantizedChunk*>(job.packed) + first * job.chunks;
    for (int chunk = 0; chunk < job.chunks; chunk++) {
      const char* block = weights + chunk * kBytes;
      if (tile == 0) {
        const char* ahead = block + kQuantizedPrefetchBytes;
        if (ahead >= end) ahead = job.next_weights + (ahead - end);
        UNROLL for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line);
      }
      quantized_chunk(block, x + chunk * rows, rows, sums + first * kBlock);
    }
  }
}

void matmul(const Matmul& job) {
  alignas(64) float sums[kMaxMatmulRows * kBlock];
  for (int panel = 0; panel < job.panels; panel++) {
    const char* weights = job.weights + size_t(panel) * job.chunks * kChunkBytes[int(job.format)];
    switch (job.format) {
      case Format::bf16:
        float_panel<Bf16>(job, weights, sums);
        break;
      case Format::f16:
        float_panel<F16>(job, weights, sums);
        break;
      case Format::f32:
        float_panel<F32>(job, weights, sums);
        break;
      case Format::int8:
        quantized_panel(job, weights, sums);
        break;
    }
    for (int row = 0; row < job.rows; row++) {
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const int column = panel * kBlock + i;
        const Floats sum = load(sums + row * kBlock + i);
        store(job.out + row * job.out_stride + column, job.bias ? sum + load(job.bias + column) : sum);
      }
    }
  }
}

}  // namespace
}  // namespace draftwood
