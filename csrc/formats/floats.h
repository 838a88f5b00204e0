// Weights in bfloat16, float16 or float32, kept as the checkpoint has them. A panel is [input][kPanel], with the
// columns in the order that the format's reader in ops/tile.h expects. Products are computed in float32.
#pragma once

#include "formats/encodings.h"
#include "ops/matmul.h"

namespace draftwood {
namespace {

// Wider vectors come with larger caches, and get through the weights faster.
constexpr int kReusedChunks = kLanes == 16 ? 16 : 8;  // weights that stay in cache while every tile reads them
constexpr size_t kPrefetchBytes = kLanes == 16 ? 16384 : 4096;  // covers memory latency at full bandwidth

typedef uint32_t Quad __attribute__((vector_size(16)));

// Writes the transpose of a 4 x 4 block of words, with `stride` bytes between its rows.
INLINE void store_transposed(const Quad (&rows)[4], char* out, size_t stride) {
  auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = low(rows[0], rows[2]), b = low(rows[1], rows[3]), c = high(rows[0], rows[2]),
             d = high(rows[1], rows[3]);
  const Quad columns[] = {low(a, b), high(a, b), low(c, d), high(c, d)};
  UNROLL for (int i = 0; i < 4; i++) memcpy(out + i * stride, &columns[i], sizeof(Quad));
}

// Packs a full panel of 16-bit weights, 8 columns by 8 inputs at a time. Returns how many inputs it has packed.
template <class Reader>
int pack_halves(const StoredRows& source, char* panel) {
  const int whole = source.inputs / 8 * 8;
  const char* rows[kPanel];  // by slot
  for (int column = 0; column < kPanel; column++) {
    rows[Reader::slot(column)] = source.data + size_t(column) * source.inputs * 2;
  }
  for (int slot = 0; slot < kPanel; slot += 8) {
    for (int input = 0; input < whole; input += 8) {
      Quad even[4], odd[4];  // inputs; each word holds two neighbouring slots
      UNROLL for (int i = 0; i < 4; i++) {
        const Quad low = load<Quad>(rows[slot + 2 * i] + 2 * input),
                   high = load<Quad>(rows[slot + 2 * i + 1] + 2 * input);
        even[i] = (low & 0xffff) | high << 16;
        odd[i] = low >> 16 | (high & 0xffff0000);
      }
      char* out = panel + size_t(input) * Reader::kInputBytes + 2 * slot;
      store_transposed(even, out, 2 * Reader::kInputBytes);
      store_transposed(odd, out + Reader::kInputBytes, 2 * Reader::kInputBytes);
    }
  }
  return whole;
}

template <class Reader>
void pack_float_panel(const StoredRows& source, char* panel) {
  constexpr size_t kSize = Reader::kInputBytes / kPanel;
  int packed = 0;
  if constexpr (kSize == 2) packed = source.rows == kPanel ? pack_halves<Reader>(source, panel) : 0;
  for (int first = packed; first < source.inputs; first += kGroup) {
    for (int column = 0; column < source.rows; column++) {
      for (size_t input = first; input < size_t(lesser(first + kGroup, source.inputs)); input++) {
        memcpy(panel + (input * kPanel + Reader::slot(column)) * kSize,
               source.data + (size_t(column) * source.inputs + input) * kSize, kSize);
      }
    }
  }
}

template <class Reader>
void read_float_row(const char* panel, int column, int inputs, const Codebook*, float* out) {
  for (int input = 0; input < inputs; input++) {
    out[input] = decode(panel, Reader::kEncoding, size_t(input) * kPanel + Reader::slot(column));
  }
}

struct FloatChunk {
  float values[kGroup];
};

INLINE void copy_chunk(const float* x, FloatChunk& out) { memcpy(&out, x, sizeof out); }

template <class Reader>
void float_panel(const Matmul& job, const char* weights, float* sums) {
  constexpr size_t kBytes = Reader::kInputBytes * kGroup;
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
      const float* x = static_cast<const float*>(job.packed) + (first * job.chunks + chunk * rows) * kGroup;
      multiply_rows<Reader>(rows, {block, chunks, x, rows * kGroup, sums + first * kPanel, chunk > 0,
                                   block + distance + tile * share, share});
    }
  }
}

template <class Reader>
bool is_own_encoding(Encoding encoding) {
  return encoding == Reader::kEncoding;
}

template <class Reader>
constexpr WeightFormat float_format(const char* name) {
  constexpr size_t kBytes = Reader::kInputBytes * kGroup;
  return {name,
          kBytes,
          1,
          0,
          false,
          is_own_encoding<Reader>,
          pack_float_panel<Reader>,
          read_float_row<Reader>,
          pack_input<FloatChunk, kTileRows, copy_chunk>,
          matmul<kBytes, float_panel<Reader>>};
}

}  // namespace
}  // namespace draftwood
