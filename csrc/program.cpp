#include "program.h"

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
  steps.push_back({Operation::embed, {}, {out}, {table}});
  return out;
}

int Program::norm(int x, std::vector<float> weight, float eps, int group) {
  const Value in = known(x);
  require(!weight.empty() && in.width % weight.size() == 0, "the norm's weight must divide the width");
  if (group == 0) group = int(weight.size());
  require(group > 0 && weight.size() % group == 0, "the norm's group must divide its weight");
  const int out = make(in.width, in.selected);
  steps.push_back({Operation::norm, {x}, {out}, {}, std::move(weight), eps, 0, 0, group});
  return out;
}

std::vector<int> Program::linear(int x, std::vector<std::shared_ptr<Matrix>> matrices) {
  const Value in = known(x);
  require(!matrices.empty(), "linear needs a matrix");
  for (const auto& matrix : matrices) {
    require(matrix && matrix->inputs == in.width, "the matrix does not fit its input");
    require((matrix->format == Format::int8) == (matrices[0]->format == Format::int8),
            "mixed 8-bit and float matrices");
  }
  std::vector<int> results;
  for (const auto& matrix : matrices) results.push_back(make(matrix->outputs, in.selected));
  steps.push_back({Operation::linear, {x}, results, std::move(matrices)});
  return results;
}

int Program::rowwise(Operation operation, std::vector<int> operands) {
  const Value first = known(operands[0]);
  for (int operand : operands) {
    require(known(operand).width == first.width && known(operand).selected == first.selected,
            "the operands differ in shape");
  }
  const int out = make(first.width, first.selected);
  steps.push_back({operation, std::move(operands), {out}});
  return out;
}

int Program::gru(std::vector<int> gates, int state) {
  require(gates.size() == 6, "a GRU has six gates");
  gates.push_back(state);
  return rowwise(Operation::gru, std::move(gates));
}

int Program::concat(std::vector<int> parts) {
  require(!parts.empty(), "concat needs a part");
  int width = 0;
  for (int part : parts) {
    require(known(part).selected == known(parts[0]).selected, "the parts differ in rows");
    width = std::min(width + known(part).width, 1 << 26);
  }
  const int out = make(width, known(parts[0]).selected);
  steps.push_back({Operation::concat, std::move(parts), {out}});
  return out;
}

int Program::select(int x) {
  require(!known(x).selected, "the rows are selected already");
  const int out = make(known(x).width, true);
  steps.push_back({Operation::select, {x}, {out}});
  return out;
}

void Program::store(int keys, int new_values, int layer) {
  require(!known(keys).selected && !known(new_values).selected, "attention needs every row");
  steps.push_back({Operation::store, {keys, new_values}, {}, {}, {}, 0, layer});
}

int Program::attend(int queries, int layer, int window) {
  require(!known(queries).selected, "attention needs every row");
  require(window >= 0, "the window cannot be negative");
  const int out = make(known(queries).width, false);
  steps.push_back({Operation::attend, {queries}, {out}, {}, {}, 0, layer, window});
  return out;
}

void Program::finish(std::vector<int> results) {
  require(!finished, "the program is finished");
  for (int result : results) known(result);
  outputs = std::move(results);
  std::vector<size_t> last_read(values.size(), 0), busy_until;
  for (size_t index = 0; index < steps.size(); index++) {
    for (int value : steps[index].inputs) last_read[value] = index;
  }
  for (int value : outputs) last_read[value] = steps.size();
  auto place = [&](int index, size_t step) {
    Value& value = values[index];
    size_t buffer = 0;
    while (buffer < buffers.size() && (busy_until[buffer] >= step || buffers[buffer].width != value.width ||
                                       buffers[buffer].selected != value.selected)) {
      buffer++;
    }
    if (buffer == buffers.size()) {
      buffers.push_back(value);
      busy_until.push_back(0);
    }
    value.buffer = int(buffer);
    busy_until[buffer] = std::max(step, last_read[index]);
  };
  for (int value : inputs) place(value, 0);
  for (size_t index = 0; index < steps.size(); index++) {
    for (int value : steps[index].outputs) place(value, index);
  }
  finished = true;
}

}  // namespace draftwood
