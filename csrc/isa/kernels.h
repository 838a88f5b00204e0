// The table of kernels that is compiled once per instruction set, and the arguments that they take.
//
// Every output element is one chain of multiply-adds in ascending logical order. Tiling, threads and the other
// rows of a pass only decide when each multiply-add runs, so they cannot change the result's bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace draftwood {

// A matrix is stored as panels of kPanel output columns, and a panel as chunks of kGroup inputs.
constexpr int kPanel = 32;
constexpr int kGroup = 32;     // in a quantized format, these inputs share a scale
constexpr int kPageSize = 32;  // tokens in a page of the KV cache

constexpr int kMaxMatmulRows = 256;  // accumulators for this many rows stay on the stack
constexpr int kMaxQueries = 48;      // queries that one attention task scores together

// Static, like everything in the kernels' own headers: the linker must never share one instruction set's copy of a
// function with another.
static constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
// Activation rows are padded to whole panels, so kernels may read and write whole vectors.
static constexpr int padded(int width) { return ceil_div(width, kPanel) * kPanel; }

// How a checkpoint stores the numbers that a matrix is packed from. `blocks` means already quantized, as in GGUF.
enum class Encoding { bfloat16, float16, float32, blocks };

// Up to kPanel rows of a checkpoint's row-major [outputs][inputs] tensor. `data` need not be aligned.
struct StoredRows {
  const char* data;
  Encoding encoding;
  int rows, inputs;
  const struct Codebook* codebook = nullptr;
};

// What the indices of an IQ type stand for. An entry has a nibble for each weight of a group: the first four weights in
// the low nibbles of its bytes, and any others in the high ones. A weight's sign is added to its nibble.
struct Codebook {
  int8_t codes[16];  // for each nibble: the weight's value, plus the largest value
  uint32_t entries[4096];
};

// Neighbouring panels times every packed input row.
struct Matmul {
  const char* weights;
  int panels;
  int chunks;          // in each panel
  const void* packed;  // from pack_input
  int rows;
  const float* bias;  // [panels * kPanel], or null
  float* out;         // [rows][out_stride]
  size_t out_stride;
  const char* next_weights;  // what this thread will probably read next, for prefetching
  const Codebook* codebook = nullptr;
};

// All that depends on how a matrix is kept in memory.
struct WeightFormat {
  const char* name;  // as in `draftwood.weights.formats`
  size_t chunk_bytes;
  int block_inputs, block_bytes;  // in one block of the checkpoint's
  bool has_codebook;
  bool (*accepts)(Encoding);
  void (*pack_panel)(const StoredRows&, char* panel);  // `panel` starts zeroed
  void (*read_row)(const char* panel, int column, int inputs, const Codebook*, float* out);
  // Writes input row `row` of `rows` where matmul expects it. `packed` has room for rows * chunks * kGroup floats.
  // Formats with the same function here can share the result.
  void (*pack_input)(const float* x, int width, int row, int rows, void* packed);
  void (*matmul)(const Matmul&);
};

constexpr int kMaxOperands = 8;

// It may read and write the rows' padding.
struct Elementwise {
  const char* name;  // as in `Ops.elementwise`
  int operands;
  void (*run)(const float* const* operands, int width, float* out);
};

// One row of the attention mask, in logical order: KV indices [0, prefix_length), then a branch of the draft tree.
struct MaskRow {
  int prefix_length;
  int branch_size;
  const int32_t* branch;
};

// Queries of one sequence that share a KV head.
struct Attention {
  const char* head;    // this layer's and head's part of page 0: keys [dim][token], values [dim / 32][token][32]
  size_t page_stride;  // in bytes
  const int32_t* pages;
  int head_dim, value_dim;
  float scale, softcap;
  int count;
  const float* queries[kMaxQueries];
  float* outputs[kMaxQueries];
  MaskRow masks[kMaxQueries];
  int window_starts[kMaxQueries];             // the first position that each query attends to
  float sinks[kMaxQueries];                   // -inf for none
  const uint8_t* hidden_groups[kMaxQueries];  // in sparse attention: for each whole group of positions, if it is hidden
  int group_size;
  int visible_pages;  // pages [0, visible_pages) hold every token that a query attends to
  float* scratch;     // count * (visible_pages * kPageSize + padded(head_dim) + padded(value_dim)) floats
};

// All that depends on how the KV cache keeps a number.
struct KVFormat {
  const char* name;
  size_t bytes;
  // Writes one token's key and value. `page` is one head's part of it, as in `Attention`.
  void (*store)(const float* key, const float* value, int head_dim, int value_dim, int token, char* page);
  void (*attend)(const Attention&);
  // For each whole group that the first query sees, the sum over the queries of relu(query * the group's last key).
  void (*score_groups)(const Attention&, float* scores);
};

// One token's update of a recurrent state. `draftwood.cache.recurrent.StateStep` documents the fields.
struct StateStep {
  int32_t row, record, source, target;
};

// One sequence's steps through one recurrent layer. A state is stored as strips of kPanel columns, which never
// interact.
struct Recurrence {
  const StateStep* steps;
  int step_count;
  float* const* states;
  int state_count;  // a step's higher numbers mean strips in `scratch`
  float* scratch;
  float* records;
  size_t record_stride;
  size_t state_offset, record_offset;  // of this task's first strip, and of its part of a record
};

// Some columns of a value in a pass.
struct Columns {
  float* data;
  size_t stride;
};

// Whole strips of a causal convolution. A state holds the last `width - 1` inputs, and a record one input.
struct Convolution {
  Columns x, out;
  const float* weights;  // [strip][the `width` taps, then the bias][kPanel]
  int width, strips;
};

// One head of a Gated DeltaNet. A state is [strip][key_dim][kPanel]. A record holds the update, the key and the decay.
struct DeltaRule {
  Columns queries, keys, values, decay_inputs, beta_inputs, out;
  int key_dim, value_dim;
  float decay_rate, decay_bias;
  bool corrects;  // if not, it is a head of Mamba-2, which has no beta
};

static constexpr int delta_record_size(int key_dim, int value_dim) { return padded(value_dim) + padded(key_dim + 1); }

template <class Entry>
struct Table {
  const Entry* entries;
  size_t size;
  const Entry* begin() const { return entries; }
  const Entry* end() const { return entries + size; }
};

struct Kernels {
  const char* name;
  Table<WeightFormat> formats;
  Table<Elementwise> elementwise;
  Table<KVFormat> kv_formats;
  void (*rms_norm)(const float* x, const float* weight, int width, float eps, float* out);
  void (*center)(const float* x, int width, float* out);
  // Rotates the first 2 * pairs channels of each head of a row. `rotation` holds the cosines, then the sines.
  void (*rope)(const float* x, const float* rotation, int width, int head_dim, int pairs, float* out);
  void (*convolve)(const Recurrence&, const Convolution&);
  void (*delta_rule)(const Recurrence&, const DeltaRule&);
  // log(sum(exp(x))). Also gives the largest x of every kPanel, and the entropy of softmax(x).
  double (*log_sum_exp)(const float* x, int width, float* peaks, float* entropy);
};

// Those that the build has and this processor supports. The first is the default.
Table<const Kernels*> usable_kernels();
// Call this before running them. False if the operating system refuses.
bool enable(const Kernels&);

}  // namespace draftwood
