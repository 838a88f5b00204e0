// A network, recorded once as a list of operations so that a whole pass runs in one call.
// Recording checks every shape. The operations are those of `draftwood.backends.base.Ops`.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/matrix.h"

namespace draftwood {

// Values are named by their index. Each is [rows][row_stride(width)] float32.
struct Value {
  int width;
  bool selected;  // holds only the rows in the batch's `logits_indices`
  int buffer = -1;
};

struct Rope {
  std::vector<float> frequencies;  // one for each pair of channels that is rotated
  float scale;
  int head_dim;
  float growth = 0;  // as in `RopeSpec`
  int growth_interval = 1;
  int position_offset = 0;
  int rotated() const { return 2 * int(frequencies.size()); }
};

struct DeltaHeads {
  int key_dim;
  std::vector<int> key_heads;  // this and the next two have an entry for each value head
  std::vector<float> decay_rates, decay_biases;
};

struct AttentionSpec {
  float scale;
  int window = 0;
  bool causal = false;
  float softcap = 0;
  std::vector<float> sinks = {};  // one for each query head, or none
  int output_width = 0;
};

struct SparseSpec {
  int layer = 0, group_size = 0, groups = 0;
};

// From some rows to as many others. Each pair is a first row and the stride.
using HostFunction = std::function<void(int rows, const float*, size_t, float*, size_t)>;

struct Router {
  int top_k;
  bool normalize, sigmoid;
  std::vector<float> scales, bias;  // one for each expert; there may be no bias
  int groups = 1, top_groups = 1;
};

enum class Operation {
  // These are row-local: they read and write only one row at a time.
  embed,
  norm,
  scale,
  gate_rows,
  scale_by_rms,
  route,
  center,
  elementwise,
  rope,
  concat,
  split,
  // These are not.
  linear,
  linear_by_head,
  experts,
  select,
  store,
  attend,
  convolve,
  delta_rule,
  block_convolve,
  shift_rows,
  on_host
};

struct Node {
  Operation operation;
  std::vector<int> inputs, outputs;
  // Each remaining field is used only by the operations named beside it.
  std::vector<std::shared_ptr<Matrix>> matrices = {};  // embed, both linears; experts: each one's, with its down last
  std::vector<float> weight = {};                      // norm, scale, convolve, block_convolve
  float eps = 0;                                       // norm
  int group = 0;                                       // norm; split: the columns that it takes of each period
  int start = 0, period = 0;                           // split; linear_by_head: `start` is `kept`
  const Elementwise* function = nullptr;               // elementwise, experts
  int rope = 0;                                        // rope: an index into the program's `ropes`
  int layer = 0;                                       // store, attend
  AttentionSpec attention = {};                        // attend
  SparseSpec sparse = {};                              // attend, if it has index queries as a second input
  HostFunction host = {};                              // on_host
  Router router = {};                                  // route
  DeltaHeads delta = {};                               // delta_rule
  int taps = 0;                                        // convolve, block_convolve
  int block_size = 0;                                  // block_convolve, shift_rows
  size_t state_offset = 0, record_offset = 0;          // convolve, delta_rule

  bool row_local() const { return operation < Operation::linear; }
  bool attends_to(int cache_layer) const { return operation == Operation::attend && layer == cache_layer; }
};

template <class Entry>
const Entry& find(const Table<Entry>& table, const std::string& name) {
  for (const Entry& entry : table) {
    if (name == entry.name) return entry;
  }
  throw std::invalid_argument("no kernel is named " + name);
}

class Program {
 public:
  explicit Program(const Kernels& kernels) : kernels(kernels) {}

  int input(int width);
  int embed(std::shared_ptr<Matrix> table);
  int norm(int x, std::vector<float> weight, float eps, int group);
  std::vector<int> linear(int x, std::vector<std::shared_ptr<Matrix>> matrices);
  int linear_by_head(int x, std::vector<std::shared_ptr<Matrix>> matrices, int kept);
  int scale(int x, std::vector<float> weight);
  std::pair<int, int> route(int logits, Router router);
  int experts(int x, int ids, int weights, std::vector<std::shared_ptr<Matrix>> matrices,
              const std::string& activation);
  int gate_rows(int x, int gate);
  int scale_by_rms(int x, int like);
  int center(int x);
  int elementwise(const std::string& name, std::vector<int> operands);
  int rope(int x, Rope spec);
  int concat(std::vector<int> parts);
  std::vector<int> split(int x, std::vector<int> widths);
  int select(int x);
  void store(int keys, int values, int layer);
  int attend(int queries, int layer, AttentionSpec spec);
  int sparse_attend(int queries, int index_queries, int layer, AttentionSpec spec, SparseSpec sparse);
  int on_host(int x, HostFunction function, int width);
  int convolve(int x, std::vector<float> weight, std::vector<float> bias);
  // The operands are those of `Ops.delta_rule`, or without the last, of `Ops.state_space`.
  int delta_rule(std::vector<int> operands, DeltaHeads heads);
  int shift_rows(int x, int first, int block_size);
  int block_convolve(int x, int dynamic_weight, std::vector<float> weight, int block_size);
  // Ends the recording, and gives values whose lifetimes do not overlap the same buffer.
  void finish(std::vector<int> results);

  const Kernels& kernels;
  std::vector<Rope> ropes;  // distinct ones
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<int> inputs, outputs;
  std::vector<Value> buffers;
  size_t state_size = 0, record_size = 0;  // in floats, over all recurrent layers
  bool finished = false;

 private:
  int make(int width, bool selected);
  Value known(int value) const;
  Node& add_like_input(Operation operation, std::vector<int> operands);  // all of one shape, as is the result
  void add_state(Node& node, size_t state_floats, size_t record_floats);
};

}  // namespace draftwood
