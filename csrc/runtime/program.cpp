#include "runtime/program.h"

#include <utility>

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

int Program::linear_by_head(int x, std::vector<std::shared_ptr<Matrix>> matrices, int kept) {
  const Value in = known(x);
  require(!matrices.empty() && matrices[0] && kept >= 0 && kept < in.width, "linear_by_head needs a matrix");
  const int64_t heads = matrices.size(), outputs = matrices[0]->outputs;
  for (const auto& matrix : matrices) {
    require(matrix && (kept + matrix->inputs) * heads == in.width && matrix->outputs == outputs,
            "the matrix does not fit its head");
  }
  const int out = make(int(std::min<int64_t>(heads * (kept + outputs), 1 << 26)), in.selected);
  nodes.emplace_back(Node{Operation::linear_by_head, {x}, {out}, std::move(matrices)}).start = kept;
  return out;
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

int Program::scale(int x, std::vector<float> weight) {
  require(!weight.empty() && known(x).width % weight.size() == 0, "the scale's weight must divide the width");
  Node& node = add_like_input(Operation::scale, {x});
  while (int(node.weight.size()) < values[x].width) node.weight.insert(node.weight.end(), weight.begin(), weight.end());
  return node.outputs[0];
}

int Program::gate_rows(int x, int gate) {
  require(known(gate).width == 1 && known(gate).selected == known(x).selected, "the gate needs one number per row");
  Node& node = add_like_input(Operation::gate_rows, {x});
  node.inputs.push_back(gate);
  return node.outputs[0];
}

int Program::scale_by_rms(int x, int like) {
  require(known(like).selected == known(x).selected, "the operands differ in rows");
  Node& node = add_like_input(Operation::scale_by_rms, {x});
  node.inputs.push_back(like);
  return node.outputs[0];
}

std::pair<int, int> Program::route(int logits, Router router) {
  const Value in = known(logits);
  require(router.top_k > 0 && router.top_k <= in.width && int(router.scales.size()) == in.width &&
              (router.bias.empty() || (router.sigmoid && int(router.bias.size()) == in.width)),
          "the router does not fit its logits");
  require(router.groups > 0 && in.width % router.groups == 0 && router.top_groups > 0 &&
              router.top_groups <= router.groups && router.top_k <= in.width / router.groups * router.top_groups,
          "the router's groups do not fit its logits");
  const int ids = make(router.top_k, in.selected), weights = make(router.top_k, in.selected);
  nodes.emplace_back(Node{Operation::route, {logits}, {ids, weights}}).router = std::move(router);
  return {ids, weights};
}

int Program::experts(int x, int ids, int weights, std::vector<std::shared_ptr<Matrix>> matrices,
                     const std::string& activation) {
  const Elementwise& function = find(kernels.elementwise, activation);
  const Value in = known(x);
  const size_t each = function.operands + 1;
  require(each <= 3 && !matrices.empty() && matrices.size() % each == 0 && known(ids).width == known(weights).width &&
              known(ids).selected == in.selected && known(weights).selected == in.selected,
          "the routing does not fit the experts");
  for (size_t i = 0; i < matrices.size(); i++) {
    require(matrices[i] != nullptr, "an expert lacks a matrix");
    const auto [inputs, outputs] = std::pair(matrices[i]->inputs, matrices[i]->outputs);
    const int inner = matrices[0]->outputs;
    require(i % each == each - 1 ? inputs == inner && outputs == in.width : inputs == in.width && outputs == inner,
            "an expert does not fit its input");
  }
  Node& node = add_like_input(Operation::experts, {x});
  node.inputs = {x, ids, weights};
  node.matrices = std::move(matrices);
  node.function = &function;
  return node.outputs[0];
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
  require(spec.rotated() > 0 && spec.rotated() <= spec.head_dim && known(x).width % spec.head_dim == 0 &&
              spec.growth_interval > 0,
          "the RoPE frequencies do not fit the heads");
  Node& node = add_like_input(Operation::rope, {x});
  auto same = [&](const Rope& other) {
    return other.frequencies == spec.frequencies && other.scale == spec.scale && other.head_dim == spec.head_dim &&
           other.growth == spec.growth && other.growth_interval == spec.growth_interval &&
           other.position_offset == spec.position_offset;
  };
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

std::vector<int> Program::split(int x, std::vector<int> widths) {
  const Value in = known(x);
  int64_t period = 0;
  for (int width : widths) {
    require(width > 0, "width out of range");
    period += width;
  }
  require(period > 0 && in.width % period == 0, "the parts must divide the width");
  std::vector<int> results;
  int start = 0;
  for (int width : widths) {
    Node& node = nodes.emplace_back(Node{Operation::split, {x}, {make(int(in.width / period) * width, in.selected)}});
    node.start = start;
    node.group = width;
    node.period = int(period);
    start += width;
    results.push_back(node.outputs[0]);
  }
  return results;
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

int Program::attend(int queries, int layer, AttentionSpec spec) {
  require(!known(queries).selected, "attention needs every row");
  require(spec.window >= 0, "the window cannot be negative");
  const int out = make(spec.output_width ? spec.output_width : known(queries).width, false);
  Node& node = nodes.emplace_back(Node{Operation::attend, {queries}, {out}});
  node.layer = layer;
  node.attention = std::move(spec);
  return out;
}

int Program::sparse_attend(int queries, int index_queries, int layer, AttentionSpec spec, SparseSpec sparse) {
  require(!known(index_queries).selected && sparse.group_size > 0 && sparse.groups > 0 && !spec.window && !spec.causal,
          "sparse attention needs every row, and no window");
  const int out = attend(queries, layer, std::move(spec));
  nodes.back().inputs.push_back(index_queries);
  nodes.back().sparse = sparse;
  return out;
}

int Program::on_host(int x, HostFunction function, int width) {
  const int out = make(width, known(x).selected);
  nodes.emplace_back(Node{Operation::on_host, {x}, {out}}).host = std::move(function);
  return out;
}

void Program::add_state(Node& node, size_t state_floats, size_t record_floats) {
  node.state_offset = std::exchange(state_size, state_size + state_floats);
  node.record_offset = std::exchange(record_size, record_size + record_floats);
}

int Program::convolve(int x, std::vector<float> weight, std::vector<float> bias) {
  const size_t channels = known(x).width, taps = weight.size() / channels;
  require(!known(x).selected, "a recurrent layer needs every row");
  require(taps > 1 && taps < 1024 && weight.size() == taps * channels && bias.size() == channels,
          "the convolution does not fit its input");
  Node& node = add_like_input(Operation::convolve, {x});
  node.taps = int(taps);
  node.weight.resize(padded(channels) * (taps + 1));
  for (size_t channel = 0; channel < channels; channel++) {
    float* packed = &node.weight[channel / kPanel * (taps + 1) * kPanel + channel % kPanel];
    for (size_t tap = 0; tap < taps; tap++) packed[tap * kPanel] = weight[channel * taps + tap];
    packed[taps * kPanel] = bias[channel];
  }
  add_state(node, padded(channels) * (taps - 1), padded(channels));
  return node.outputs[0];
}

int Program::delta_rule(std::vector<int> operands, DeltaHeads heads) {
  require(operands.size() == 4 || operands.size() == 5, "wrong number of operands");
  const int queries = operands[0], keys = operands[1], new_values = operands[2], decay_inputs = operands[3];
  for (int operand : operands) require(!known(operand).selected, "a recurrent layer needs every row");
  const size_t count = known(decay_inputs).width;
  bool fits = heads.key_dim > 0 && known(queries).width == known(keys).width && known(new_values).width % count == 0 &&
              known(operands.back()).width == int(count) && heads.key_heads.size() == count &&
              heads.decay_rates.size() == count && heads.decay_biases.size() == count;
  for (int head : heads.key_heads) fits = fits && head >= 0 && head < known(keys).width / heads.key_dim;
  require(fits, "the delta rule's heads do not fit its inputs");
  const int value_dim = int(known(new_values).width / count);
  Node& node = add_like_input(Operation::delta_rule, {new_values});
  node.inputs = operands;
  add_state(node, count * heads.key_dim * padded(value_dim), count * delta_record_size(heads.key_dim, value_dim));
  node.delta = std::move(heads);
  return node.outputs[0];
}

int Program::block_convolve(int x, int dynamic_weight, std::vector<float> weight, int block_size) {
  const Value in = known(x), dynamic = known(dynamic_weight);
  const int taps = int(weight.size() / in.width);
  require(!in.selected && !dynamic.selected, "a convolution needs every row");
  require(block_size > 0 && taps > 0 && weight.size() % in.width == 0 && dynamic.width % taps == 0 &&
              in.width % (dynamic.width / taps) == 0,
          "the convolution does not fit its input");
  Node& node = add_like_input(Operation::block_convolve, {x});
  node.inputs.push_back(dynamic_weight);
  node.weight = std::move(weight);
  node.taps = taps;
  node.block_size = block_size;
  return node.outputs[0];
}

int Program::shift_rows(int x, int first, int block_size) {
  require(!known(x).selected && block_size > 0, "a shift needs every row");
  Node& node = add_like_input(Operation::shift_rows, {x, first});
  node.block_size = block_size;
  return node.outputs[0];
}

void Program::finish(std::vector<int> results) {
  require(!finished, "the program is finished");
  for (int result : results) known(result);
  outputs = std::move(results);
  for (size_t index = 0; index + 1 < nodes.size(); index++) {  // a store moves down to its attention, to run with it
    if (nodes[index].operation == Operation::store && nodes[index + 1].row_local())
      std::swap(nodes[index], nodes[index + 1]);
  }
  std::vector<size_t> last_read(values.size(), 0), busy_until;
  for (size_t index = 0; index < nodes.size(); index++) {
    // The attention after a store may run with it, and must not write over its inputs.
    for (int value : nodes[index].inputs) last_read[value] = index + (nodes[index].operation == Operation::store);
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
