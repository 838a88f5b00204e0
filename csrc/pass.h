// One run of a program over a span.
#pragma once

#include "cache.h"
#include "program.h"
#include "span.h"

namespace draftwood {

struct Rotary {
  std::vector<float> frequencies;  // [head_dim / 2]
  float scale;
};

// Reused from pass to pass, under the pool's turn.
struct Workspace {
  Scratch values, packed, rotations, attention;
};

class Pass {
 public:
  // Checks the span and the cache against the program. Both are null for a program that needs neither.
  Pass(const Program& program, int rows, const Span* span, const Cache* cache, const Rotary* rotary,
       const Kernels& kernels, Pool& pool, Workspace& workspace);

  void run();
  int rows(int value) const { return rows(program_.values[value]); }
  int width(int value) const { return program_.values[value].width; }
  float* row(int value, int index) const {
    return buffers_[program_.values[value].buffer] + size_t(index) * padded(width(value));
  }

 private:
  // Neighbouring queries of one sequence; query q is head q % group of row q / group.
  struct QueryRun {
    int sequence, first, count, seen_pages;
  };

  int rows(const Value& value) const { return value.selected ? int(span_->wanted.size()) : rows_; }
  void check(const Step& step) const;
  template <class Action>
  void for_rows(int count, int width, const Action& action);
  void rowwise(const Step& step, int index) const;
  void linear(const Step& step, int first_row, int count);
  void prepare_rotations();
  void rotate(const float* head, int row, float* out) const;
  void store(const Step& step);
  std::vector<QueryRun> split_queries(int group) const;
  void attend(const Step& step);

  const Program& program_;
  const int rows_;
  const Span* span_;
  const Cache* cache_;
  const Rotary* rotary_;
  const Kernels& kernels_;
  Pool& pool_;
  Workspace& workspace_;
  std::vector<float*> buffers_;
  float* rotations_ = nullptr;  // [row][cosines, then sines]
};

}  // namespace draftwood
