#include "runtime/program.h"

namespace draftwood {

int Program::make(int width, bool selected) {
  require(!finished, "the program is finished");
  require(width > 0 && width < (1 << 26), "width out of range");
  values.push_back({width, selected});
  return int(values.size()) - 1;
}

Value Program::known(int value) const {
  require(!finished, "the program is finished");
  require(value >= 0 && value < int(values.size()), "unknown value");
  return values[value];
}

int Program::input(int width) { return inputs.emplace_back(make(width, false)); }

int Program::embed(std::shared_ptr<Matrix> table) {
  require(table != nullptr, "embed needs a table");
  const int out = make(table->inputs, false);
  nodes.push_back({Operation::embed, {}, {out}, {table}});
  return out;
}

int Program::norm(int x, std::vector<float> weight, float eps, int group) {
  const Value in = known(x);
  require(!weight.empty() && in.width % weight.size() == 0, "the norm's weight must divide the width");
  if (group == 0) group = int(weight.size());
  require(group > 0 && weight.size() % group == 0, "the norm's group must divide its weight");
  Node& node = add_like_input(Operation::norm, {x});
  node.weight = std::move(weight);
  node.eps = eps;
  node.group = group;
  return node.outputs[0];
}

std::vector<int> Program::linear(int x, std::vector<std::shared_ptr<Matrix>> matrices) {
  const Value in = known(x);
  require(!matrices.empty(), "linear needs a matrix");
  for (const auto& matrix : matrices)
    require(matrix && matrix->inputs == in.width, "the matrix does not fit its input");
  std::vector<int> results;
  for (size_t i = 0; i < matrices.size(); i++) {
    // Adjacent matrices that pack their input in the same way share a node, so that it is packed once.
    if (i == 0 || matrices[i]->format.pack_input != matrices[i - 1]->format.pack_input) {
      nodes.push_back({Operation::linear, {x}, {}});
    }
    nodes.back().matrices.push_back(matrices[i]);
    nodes.back().outputs.push_back(results.emplace_back(make(matrices[i]->outputs, in.selected)));
  }
  return results;
}

Node& Program::add_like_input(Operation operation, std::vector<int> operands) {
  const Value first = known(operands[0]);
  for (int operand : operands) {
    require(known(operand).width == first.width && known(operand).selected == first.selected,
            "the operands differ in shape");
  }
  const int out = make(first.width, first.selected);
  return nodes.emplace_back(Node{operation, std::move(operands), {out}});
}

int Program::center(int x) { return add_like_input(Operation::center, {x}).outputs[0]; }

int Program::elementwise(const std::string& name, std::vector<int> operands) {
  const Elementwise& function = find(kernels.elementwise, name);
  require(int(operands.size()) == function.operands, "wrong number of operands");
  Node& node = add_like_input(Operation::elementwise, std::move(operands));
  node.function = &function;
  return node.outputs[0];
}

int Program::rope(int x, Rope spec) {
  require(!known(x).selected, "RoPE needs every row");
  require(spec.head_dim() > 0 && known(x).width % spec.head_dim() == 0, "the RoPE frequencies do not fit the heads");
  Node& node = add_like_input(Operation::rope, {x});
  auto same = [&](const Rope& other) { return other.frequencies == spec.frequencies && other.scale == spec.scale; };
  node.rope = int(std::find_if(ropes.begin(), ropes.end(), same) - ropes.begin());
  if (node.rope == int(ropes.size())) ropes.push_back(std::move(spec));
  return node.outputs[0];
}

int Program::concat(std::vector<int> parts) {
  require(!parts.empty(), "concat needs a part");
  int width = 0;
  for (int part : parts) {
    require(known(part).selected == known(parts[0]).selected, "the parts differ in rows");
    width = std::min(width + known(part).width, 1 << 26);
  }
  const int out = make(width, known(parts[0]).selected);
  nodes.push_back({Operation::concat, std::move(parts), {out}});
  return out;
}

int Program::select(int x) {
  require(!known(x).selected, "the rows are selected already");
  const int out = make(known(x).width, true);
  nodes.push_back({Operation::select, {x}, {out}});
  return out;
}

void Program::store(int keys, int new_values, int layer) {
  require(!known(keys).selected && !known(new_values).selected, "attention needs every row");
  nodes.emplace_back(Node{Operation::store, {keys, new_values}, {}}).layer = layer;
}

int Program::attend(int queries, int layer, float scale, int window) {
  require(!known(queries).selected, "attention needs every row");
  require(window >= 0, "the window cannot be negative");
  Node& node = add_like_input(Operation::attend, {queries});
  node.layer = layer;
  node.scale = scale;
  node.window = window;
  return node.outputs[0];
}

void Program::finish(std::vector<int> results) {
  require(!finished, "the program is finished");
  for (int result : results) known(result);
  outputs = std::move(results);
  std::vector<size_t> last_read(values.size(), 0), busy_until;
  for (size_t index = 0; index < nodes.size(); index++) {
    for (int value : nodes[index].inputs) last_read[value] = index;
  }
  for (int value : outputs) last_read[value] = nodes.size();
  auto place = [&](int index, size_t node) {
    Value& value = values[index];
    size_t buffer = 0;
    while (buffer < buffers.size() && (busy_until[buffer] >= node || buffers[buffer].width != value.width ||
                                       buffers[buffer].selected != value.selected)) {
      buffer++;
    }
    if (buffer == buffers.size()) {
      buffers.push_back(value);
      busy_until.push_back(0);
    }
    value.buffer = int(buffer);
    busy_until[buffer] = std::max(node, last_read[index]);
  };
  for (int value : inputs) place(value, 0);
  for (size_t index = 0; index < nodes.size(); index++) {
    for (int value : nodes[index].outputs) place(value, index);
  }
  finished = true;
}

}  // namespace draftwood
