// Matrix products. Weights stream from memory once, however many rows there are.
#pragma once

#include "quantized.h"
#include "tile.h"

namespace draftwood {
namespace {

// Wider vectors come with larger caches, and get through the weights faster.
constexpr int kReusedChunks = kLanes == 16 ? 16 : 8;  // weights that stay in cache while every tile reads them
constexpr size_t kPrefetchBytes = kLanes == 16 ? 16384 : 4096;  // covers memory latency at full bandwidth
constexpr size_t kQuantizedPrefetchBytes = 8192;                // less, since a drafter's matrices are small
constexpr int kQuantizedTileRows = 21;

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
