// A network, recorded once as a list of steps so that a whole pass runs in one call.
// Recording checks every shape. The operations are those of `draftwood.backends.base.Ops`.
#pragma once

#include <vector>

#include "matrix.h"

namespace draftwood {

// Values are named by their index. Each is [rows][padded(width)] float32.
struct Value {
  int width;
  bool selected;  // holds only the span's wanted rows
  int buffer = -1;
};

enum class Operation { embed, norm, linear, center, add, silu, swiglu, gru, concat, select, store, attend };

struct Step {
  Operation operation;
  std::vector<int> inputs, outputs;
  std::vector<std::shared_ptr<Matrix>> matrices = {};
  std::vector<float> weight = {};
  float eps = 0;
  int layer = 0, window = 0, group = 0;
};

class Program {
 public:
  int input(int width);
  int embed(std::shared_ptr<Matrix> table);
  int norm(int x, std::vector<float> weight, float eps, int group);
  std::vector<int> linear(int x, std::vector<std::shared_ptr<Matrix>> matrices);
  int center(int x) { return rowwise(Operation::center, {x}); }
  int add(int a, int b) { return rowwise(Operation::add, {a, b}); }
  int silu(int x) { return rowwise(Operation::silu, {x}); }
  int swiglu(int gate, int up) { return rowwise(Operation::swiglu, {gate, up}); }
  int gru(std::vector<int> gates, int state);
  int concat(std::vector<int> parts);
  int select(int x);
  void store(int keys, int values, int layer);
  int attend(int queries, int layer, int window);
  // Ends the recording, and gives values whose lives do not overlap the same buffer.
  void finish(std::vector<int> results);

  std::vector<Value> values;
  std::vector<Step> steps;
  std::vector<int> inputs, outputs;
  std::vector<Value> buffers;
  bool finished = false;

 private:
  int make(int width, bool selected);
  Value known(int value) const;
  int rowwise(Operation operation, std::vector<int> operands);  // all of one shape, as is the result
};

}  // namespace draftwood
