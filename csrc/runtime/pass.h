// One forward pass: a program run over a batch.
#pragma once

#include "runtime/batch.h"
#include "runtime/kv_cache.h"
#include "runtime/program.h"

namespace draftwood {

constexpr int kTaskElements = 8192;  // less row-wise work than this is not worth another thread

// With a power of two, the same column of every row would fall into the same few cache sets.
constexpr size_t row_stride(int width) { return padded(width) + (padded(width) % 256 ? 0 : kPanel); }

// Reused from pass to pass, while the thread pool's lock is held.
struct Workspace {
  Scratch values, packed, rotations, attention, states, experts;
};

class Pass {
 public:
  // Checks the batch and the cache against the program. Both are null for a program that needs neither.
  Pass(const Program& program, int rows, const Batch* batch, const KVCache* cache, ThreadPool& pool,
       Workspace& workspace);

  void run();
  int rows(int value) const { return rows(program_.values[value]); }
  int width(int value) const { return program_.values[value].width; }
  float* row(int value, int index) const {
    return buffers_[program_.values[value].buffer] + size_t(index) * row_stride(width(value));
  }

 private:
  // Neighbouring queries of one sequence; query q is head q % group of row q / group.
  struct QueryRun {
    int sequence, first, count, visible_pages;
  };

  // Neighbouring row-local nodes. A thread takes a row through all of them, so they need no barrier in between.
  struct Fused {
    const Node *first = nullptr, *last = nullptr;
    const Node* begin() const { return first; }
    const Node* end() const { return last; }
  };

  int rows(const Value& value) const { return value.selected ? int(batch_->logits_indices.size()) : rows_; }
  void check(const Node& node) const;
  template <class Action>
  void for_rows(int count, int width, const Action& action) {
    const int per_task = (kTaskElements + width - 1) / width;
    pool_.run((count + per_task - 1) / per_task, [&](int task, int) {
      for (int index = task * per_task; index < std::min(count, (task + 1) * per_task); index++) action(index);
    });
  }
  void rowwise(const Node& node, int index) const;
  void run_alone(const Node& node);
  int elements(Fused nodes) const;  // the work in one row
  void run_fused(Fused nodes);
  void linear(Fused before, const Node& node, int first_row, int count);
  void linear_by_head(const Node& node);
  void prepare_rotations();
  void store(const Node& node);
  void store(const Node& node, int head, int sequence) const;
  std::vector<QueryRun> split_queries(int heads, int group) const;
  std::vector<std::vector<uint8_t>> hidden_groups(const Node& node);
  void attend(const Node& node, const Node* stores);
  void block_convolve(const Node& node, int index) const;
  // In experts.cpp.
  void route(const Node& node, int index) const;
  void experts(const Node& node);
  // In recurrent.cpp.
  Columns columns(int value, int first) const { return {row(value, 0) + first, row_stride(width(value))}; }
  template <class Task>
  void run_recurrent(const Node& node, int parts, size_t strip_size, const Task& task);
  void convolve(const Node& node);
  void delta_rule(const Node& node);

  const Program& program_;
  const int rows_;
  const Batch* batch_;
  const KVCache* cache_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Workspace& workspace_;
  std::vector<float*> buffers_;
  std::vector<float*> rotations_;  // for each of the program's ropes: [row][cosines, then sines]
};

}  // namespace draftwood
