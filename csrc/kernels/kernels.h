// Data layouts, and the table of kernels that is compiled once per instruction set.
//
// Every output element is one chain of multiply-adds in ascending logical order. Tiling, threads and
// the other rows of a pass only decide when a link of that chain runs, so they cannot change its bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace draftwood {

// Columns in a weight panel, inputs in a chunk, and cells in a cache page. One number for all three lets
// attention run on the matrix kernel: a page of keys is a panel, and its scores are a chunk.
constexpr int kBlock = 32;
constexpr int kMaxMatmulRows = 256;  // accumulators for this many rows stay on the stack
constexpr int kMaxQueries = 48;      // queries that one attention task scores together

// How one chunk (32 inputs) of one panel (32 columns) is stored.
enum class Format {
  bf16,  // [input][16] words: column j in the low half of word j, column 16 + j in the high half
  f16,   // [input][32]
  f32,   // [input][32]
  int8,  // 32 column scales laid out like one bf16 input, then [input / 4][32][4] bytes, each a weight plus 128
};

constexpr size_t kChunkBytes[] = {2048, 2048, 4096, 1088};  // by Format

// One chunk of one activation row in 8 bits. The scale never spans rows.
struct QuantizedChunk {
  int8_t values[kBlock];
  float scale;
  int32_t offset;  // -128 * sum(values): undoes the 128 that the weights carry
};

// A run of neighbouring panels times every packed row.
struct Matmul {
  Format format;
  const char* weights;
  int panels;
  int chunks;
  const void* packed;  // from pack_row
  int rows;
  const float* bias;  // [panels * 32], or null
  float* out;         // [rows][out_stride]
  size_t out_stride;
  const char* next_weights;  // what this thread will probably read next
};

// What one row attends to, in logical order: cells [0, lead), then its branch of the tree.
struct Sight {
  int lead;
  int branch_size;
  const int32_t* branch;
};

// Queries of one sequence that share a key/value head.
struct Attention {
  const float* head;  // this layer's and head's part of page 0: keys [dim][cell], values [dim / 32][cell][32]
  size_t page_stride;
  const int32_t* pages;
  int head_dim;
  int window;  // 0: unlimited
  int count;
  float* heads[kMaxQueries];  // a rotated query on entry, its result on return
  Sight sights[kMaxQueries];
  int seen_pages;  // pages [0, seen_pages) hold every visible cell
  float* scratch;  // count * 32 * (seen_pages + 2 * ceil(head_dim / 32)) floats
};

struct Kernels {
  const char* name;
  // Writes row `row` of `rows` where matmul expects it. `packed` holds rows * chunks * 32 floats.
  void (*pack_row)(Format, const float* x, int width, int row, int rows, void* packed);
  void (*matmul)(const Matmul&);
  void (*attend)(const Attention&);
  void (*rms_norm)(const float* x, const float* weight, int width, float eps, float* out);
  void (*center)(const float* x, int width, float* out);
  // These four round `width` up to whole blocks; rows are padded for it.
  void (*add)(const float* a, const float* b, int width, float* out);
  void (*silu)(const float* x, int width, float* out);
  void (*swiglu)(const float* gate, const float* up, int width, float* out);
  void (*gru)(const float* const* gates, const float* state, int width, float* out);  // six gates
  // log(sum(exp(x))). Also gives the largest x of each block, and the entropy of softmax(x).
  float (*log_sum_exp)(const float* x, int width, float* peaks, float* entropy);
};

extern const Kernels portable_kernels;
#ifdef DRAFTWOOD_X86
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
#endif

// Static, like everything in the kernels' own headers: the linker must never share one instruction
// set's copy of a function with another.
static constexpr int blocks(int count) { return (count + kBlock - 1) / kBlock; }
static constexpr int padded(int count) { return blocks(count) * kBlock; }

}  // namespace draftwood
