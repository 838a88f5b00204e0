// Sharing a recurrent layer among the threads: a task is one sequence's steps through some strips of its state.
#include "runtime/pass.h"

namespace draftwood {
namespace {

constexpr int kConvolutionStrips = 16;  // in a task

}  // namespace

template <class Task>
void Pass::run_recurrent(const Node& node, int parts, size_t strip_size, const Task& task) {
  size_t thread_floats = 0;
  for (const StatePlan& plan : batch_->plans) thread_floats = std::max(thread_floats, plan.scratch_states * strip_size);
  float* scratch = workspace_.states.reserve(pool_.threads() * thread_floats);
  const int sequences = batch_->sequences();
  pool_.run(parts * sequences, [&](int index, int thread) {
    const StatePlan& plan = batch_->plans[index % sequences];
    task(index / sequences, Recurrence{plan.steps.data(), int(plan.steps.size()), plan.states.data(),
                                       int(plan.states.size()), scratch + thread * thread_floats, plan.records,
                                       plan.record_size, node.state_offset, node.record_offset});
  });
}

void Pass::convolve(const Node& node) {
  const int strips = ceil_div(width(node.inputs[0]), kPanel);
  const size_t strip_size = size_t(node.taps - 1) * kPanel;
  run_recurrent(node, ceil_div(strips, kConvolutionStrips), strip_size, [&](int part, Recurrence job) {
    const int first = part * kConvolutionStrips, column = first * kPanel;
    job.state_offset += first * strip_size;
    job.record_offset += column;
    kernels_.convolve(job, {columns(node.inputs[0], column), columns(node.outputs[0], column),
                            node.weight.data() + size_t(column) * (node.taps + 1), node.taps,
                            std::min(kConvolutionStrips, strips - first)});
  });
}

void Pass::delta_rule(const Node& node) {
  const DeltaHeads& heads = node.delta;
  const int count = int(heads.key_heads.size()), key_dim = heads.key_dim, value_dim = width(node.outputs[0]) / count;
  run_recurrent(node, count, size_t(key_dim) * kPanel, [&](int head, Recurrence job) {
    const int key_column = heads.key_heads[head] * key_dim;
    job.state_offset += size_t(head) * key_dim * padded(value_dim);
    job.record_offset += size_t(head) * delta_record_size(key_dim, value_dim);
    kernels_.delta_rule(job, {columns(node.inputs[0], key_column), columns(node.inputs[1], key_column),
                              columns(node.inputs[2], head * value_dim), columns(node.inputs[3], head),
                              columns(node.inputs.back(), head), columns(node.outputs[0], head * value_dim), key_dim,
                              value_dim, heads.decay_rates[head], heads.decay_biases[head], node.inputs.size() > 4});
  });
}

}  // namespace draftwood
