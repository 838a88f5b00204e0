// What the matrix products of all weight formats share. Weights stream from memory once, however many rows there are.
#pragma once

#include "ops/tile.h"

namespace draftwood {
namespace {

// Packed inputs are [tile][chunk][row of the tile], so that a tile reads one forward stream.
template <class Chunk, int TileRows, void (*Pack)(const float*, Chunk&), int Inputs = kGroup>
void pack_input(const float* x, int width, int row, int rows, void* packed) {
  const Tiling tiling(rows, TileRows);
  const int tile = tiling.holding(row), first = tiling.first(tile);
  size_t index = size_t(first) * ceil_div(width, Inputs) + row - first;
  for (int start = 0; start < width; start += Inputs, index += tiling.size(tile)) {
    const float* chunk = x + start;
    float tail[Inputs];
    if (width - start < Inputs) {
      for (int i = 0; i < Inputs; i++) tail[i] = start + i < width ? chunk[i] : 0;
      chunk = tail;
    }
    Pack(chunk, static_cast<Chunk*>(packed)[index]);
  }
}

constexpr int kPrefetchedRows = 8;

// `Panel` multiplies one panel by every row, into sums of [row][kPanel].
template <size_t ChunkBytes, void (*Panel)(const Matmul&, const char* weights, float* sums)>
void matmul(const Matmul& job) {
  alignas(64) float sums[kMaxMatmulRows * kPanel];
  for (int panel = 0; panel < job.panels; panel++) {
    for (int row = 0; row < lesser(job.rows, kPrefetchedRows); row++) {  // another core may have read these last
      UNROLL for (int i = 0; i < kPanel; i += 16)
          __builtin_prefetch(job.out + row * job.out_stride + panel * kPanel + i, 1);
    }
    Panel(job, job.weights + size_t(panel) * job.chunks * ChunkBytes, sums);
    for (int row = 0; row < job.rows; row++) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const int column = panel * kPanel + i;
        const Floats sum = load(sums + row * kPanel + i);
        store(job.out + row * job.out_stride + column, job.bias ? sum + load(job.bias + column) : sum);
      }
    }
  }
}

}  // namespace
}  // namespace draftwood
