// A network, recorded once as a list of operations so that a whole pass runs in one call.
// Recording checks every shape. The operations are those of `draftwood.backends.base.Ops`.
#pragma once

#include <string>
#include <vector>

#include "runtime/matrix.h"

namespace draftwood {

// Values are named by their index. Each is [rows][padded(width)] float32.
struct Value {
  int width;
  bool selected;  // holds only the rows in the batch's `logits_indices`
  int buffer = -1;
};

struct Rope {
  std::vector<float> frequencies;  // [head_dim / 2]
  float scale;
  int head_dim() const { return 2 * int(frequencies.size()); }
};

enum class Operation { embed, norm, linear, center, elementwise, rope, concat, select, store, attend };

struct Node {
  Operation operation;
  std::vector<int> inputs, outputs;
  // Each remaining field is used only by the operations named beside it.
  std::vector<std::shared_ptr<Matrix>> matrices = {};  // embed, linear
  std::vector<float> weight = {};                      // norm
  float eps = 0;                                       // norm
  int group = 0;                                       // norm
  const Elementwise* function = nullptr;               // elementwise
  int rope = 0;                                        // rope: an index into the program's `ropes`
  int layer = 0;                                       // store, attend
  int window = 0;                                      // attend
  float scale = 0;                                     // attend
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
  int center(int x);
  int elementwise(const std::string& name, std::vector<int> operands);
  int rope(int x, Rope spec);
  int concat(std::vector<int> parts);
  int select(int x);
  void store(int keys, int values, int layer);
  int attend(int queries, int layer, float scale, int window);
  // Ends the recording, and gives values whose lifetimes do not overlap the same buffer.
  void finish(std::vector<int> results);

  const Kernels& kernels;
  std::vector<Rope> ropes;  // distinct ones
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<int> inputs, outputs;
  std::vector<Value> buffers;
  bool finished = false;

 private:
  int make(int width, bool selected);
  Value known(int value) const;
  Node& add_like_input(Operation operation, std::vector<int> operands);  // all of one shape, as is the result
};

}  // namespace draftwood
