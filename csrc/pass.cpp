#include "pass.h"

#include <cmath>

namespace draftwood {
namespace {

constexpr int kTaskElements = 16384;  // less row-wise work than this is not worth another thread
constexpr size_t kTaskBytes = 32768;  // weights per task: small enough for threads to end together

// A linear step's matrices, cut into tasks of neighbouring panels.
class Products {
 public:
  struct Piece {
    int matrix, panel, panels;
  };

  explicit Products(const Step& step)
      : step_(step), panels_per_task_(int(std::max<size_t>(1, kTaskBytes / step.matrices[0]->panel_bytes()))) {
    for (size_t which = 0; which < step.matrices.size(); which++) tasks += tasks_of(which);
  }

  Piece locate(int task) const {
    int which = 0;
    while (task >= tasks_of(which)) task -= tasks_of(which++);
    const int panel = task * panels_per_task_;
    return {which, panel, std::min(panels_per_task_, blocks(step_.matrices[which]->outputs) - panel)};
  }

  const char* weights(int task) const {
    const Piece piece = locate(std::min(task, tasks - 1));
    return step_.matrices[piece.matrix]->panel(piece.panel);
  }

  int tasks = 0;

 private:
  int tasks_of(size_t which) const { return (blocks(step_.matrices[which]->outputs) - 1) / panels_per_task_ + 1; }

  const Step& step_;
  const int panels_per_task_;
};

}  // namespace

Pass::Pass(const Program& program, int rows, const Span* span, const Cache* cache, const Rotary* rotary,
           const Kernels& kernels, Pool& pool, Workspace& workspace)
    : program_(program),
      rows_(rows),
      span_(span),
      cache_(cache),
      rotary_(rotary),
      kernels_(kernels),
      pool_(pool),
      workspace_(workspace) {
  require(program.finished, "the program is not finished");
  require(rows > 0 && rows < (1 << 20), "row count out of range");
  require(!span == !cache && !span == !rotary, "a span, a cache and rotary settings go together");
  if (span) {
    require(span->rows() == rows, "the span and the inputs differ in rows");
    require(int(rotary->frequencies.size()) * 2 == cache->head_dim, "the rotary frequencies do not fit the cache");
    span->check(cache->pages);
  }
  for (const Step& step : program.steps) check(step);

  size_t floats = 0;
  for (const Value& buffer : program.buffers) floats += size_t(this->rows(buffer)) * padded(buffer.width);
  float* next = workspace.values.reserve(floats);
  for (const Value& buffer : program.buffers) {
    buffers_.push_back(next);
    next += size_t(this->rows(buffer)) * padded(buffer.width);
  }
}

void Pass::check(const Step& step) const {
  const Operation operation = step.operation;
  const bool caches = operation == Operation::store || operation == Operation::attend;
  require(span_ || !(caches || operation == Operation::embed || operation == Operation::select),
          "the program needs a span");
  if (operation == Operation::embed) {
    for (int token : span_->tokens) require(token >= 0 && token < step.matrices[0]->outputs, "token id out of range");
  }
  if (!caches) return;
  require(step.layer >= 0 && step.layer < cache_->layers, "layer out of range");
  const int cached_width = cache_->heads * cache_->head_dim;
  for (int input : step.inputs) {
    require(operation == Operation::store ? width(input) == cached_width : width(input) % cached_width == 0,
            "the heads do not fit the cache");
  }
}

void Pass::run() {
  if (span_) prepare_rotations();
  for (const Step& step : program_.steps) {
    if (step.operation == Operation::store) {
      store(step);
    } else if (step.operation == Operation::attend) {
      attend(step);
    } else if (step.operation == Operation::linear) {
      const int count = rows(step.inputs[0]);
      for (int first = 0; first < count; first += kMaxMatmulRows)
        linear(step, first, std::min(kMaxMatmulRows, count - first));
    } else {
      for_rows(rows(step.outputs[0]), width(step.outputs[0]), [&](int index) { rowwise(step, index); });
    }
  }
}

template <class Action>
void Pass::for_rows(int count, int width, const Action& action) {
  const int per_task = (kTaskElements + width - 1) / width;
  pool_.run((count + per_task - 1) / per_task, [&](int task, int) {
    for (int index = task * per_task; index < std::min(count, (task + 1) * per_task); index++) action(index);
  });
}

void Pass::rowwise(const Step& step, int index) const {
  float* out = row(step.outputs[0], index);
  const int size = width(step.outputs[0]);
  auto in = [&](int which) { return row(step.inputs[which], index); };
  switch (step.operation) {
    case Operation::embed:
      step.matrices[0]->read_row(span_->tokens[index], out);
      break;
    case Operation::add:
      kernels_.add(in(0), in(1), size, out);
      break;
    case Operation::swiglu:
      kernels_.swiglu(in(0), in(1), size, out);
      break;
    case Operation::center:
      kernels_.center(in(0), size, out);
      break;
    case Operation::silu:
      kernels_.silu(in(0), size, out);
      break;
    case Operation::gru: {
      const float* gates[] = {in(0), in(1), in(2), in(3), in(4), in(5)};
      kernels_.gru(gates, in(6), size, out);
      break;
    }
    case Operation::select:
      std::copy_n(row(step.inputs[0], span_->wanted[index]), size, out);
      break;
    case Operation::concat:
      for (int part : step.inputs) out = std::copy_n(row(part, index), width(part), out);
      break;
    case Operation::norm:
      for (int start = 0; start < size; start += step.group) {
        kernels_.rms_norm(in(0) + start, step.weight.data() + start % step.weight.size(), step.group, step.eps,
                          out + start);
      }
      break;
    default:
      break;
  }
}

void Pass::linear(const Step& step, int first_row, int count) {
  const int x = step.inputs[0];
  const Matrix& leading = *step.matrices[0];
  float* packed = workspace_.packed.reserve(size_t(count) * padded(width(x)));
  for_rows(count, width(x), [&](int index) {
    kernels_.pack_row(leading.format, row(x, first_row + index), width(x), index, count, packed);
  });

  const Products products(step);
  const Step* later = &step + 1;
  const Step* const end = program_.steps.data() + program_.steps.size();
  while (later < end && later->operation != Operation::linear) later++;
  const Products following(later < end ? *later : step);
  pool_.run(products.tasks, [&](int task, int thread) {
    const auto [which, panel, panels] = products.locate(task);
    const Matrix& matrix = *step.matrices[which];
    const bool ends_run = task + 1 == pool_.first_task(thread + 1, products.tasks) || task + 1 == products.tasks;
    const char* next =
        ends_run ? following.weights(pool_.first_task(thread, following.tasks)) : products.weights(task + 1);
    kernels_.matmul({matrix.format, matrix.panel(panel), panels, blocks(matrix.inputs), packed, count,
                     matrix.panel_bias(panel), row(step.outputs[which], first_row) + panel * kBlock,
                     size_t(padded(matrix.outputs)), next});
  });
}

void Pass::prepare_rotations() {
  const int half = cache_->head_dim / 2;
  rotations_ = workspace_.rotations.reserve(size_t(rows_) * 2 * half);
  for (int index = 0; index < rows_; index++) {
    float* cosines = rotations_ + size_t(index) * 2 * half;
    for (int pair = 0; pair < half; pair++) {
      const float angle = float(span_->positions[index]) * rotary_->frequencies[pair];
      cosines[pair] = std::cos(angle) * rotary_->scale;
      cosines[half + pair] = std::sin(angle) * rotary_->scale;
    }
  }
}

void Pass::rotate(const float* head, int row, float* out) const {
  const int half = cache_->head_dim / 2;
  const float *cosines = rotations_ + size_t(row) * 2 * half, *sines = cosines + half;
  for (int i = 0; i < half; i++) out[i] = head[i] * cosines[i] - head[half + i] * sines[i];
  for (int i = 0; i < half; i++) out[half + i] = head[half + i] * cosines[i] + head[i] * sines[i];
}

void Pass::store(const Step& step) {
  const int head_dim = cache_->head_dim;
  const size_t thread_floats = padded(head_dim);
  float* scratch = workspace_.attention.reserve(pool_.threads() * thread_floats);
  pool_.run(cache_->heads, [&](int head, int thread) {
    float* key = scratch + thread * thread_floats;
    for (int sequence = 0; sequence < span_->sequences(); sequence++) {
      for (int index = span_->row_offsets[sequence]; index < span_->row_offsets[sequence + 1]; index++) {
        rotate(row(step.inputs[0], index) + head * head_dim, index, key);
        cache_->write(cache_->head(step.layer, head), span_->slot(sequence, index), key,
                      row(step.inputs[1], index) + head * head_dim);
      }
    }
  });
}

std::vector<Pass::QueryRun> Pass::split_queries(int group) const {
  std::vector<QueryRun> runs;
  // Longer runs read the cache fewer times; shorter ones keep every thread busy.
  const int splits = (pool_.threads() + cache_->heads - 1) / cache_->heads;
  const int most = std::min(kMaxQueries, (rows_ * group + splits - 1) / splits);
  for (int sequence = 0; sequence < span_->sequences(); sequence++) {
    const int end = span_->row_offsets[sequence + 1] * group;
    for (int first = span_->row_offsets[sequence] * group; first < end; first += most) {
      const int count = std::min(most, end - first);
      int cells = 0;
      for (int index = first / group; index <= (first + count - 1) / group; index++) {
        const Sight sight = span_->sight(index);
        cells = std::max(cells, sight.branch_size ? sight.branch[sight.branch_size - 1] + 1 : sight.lead);
      }
      runs.push_back({sequence, first, count, blocks(cells)});
    }
  }
  return runs;
}

void Pass::attend(const Step& step) {
  const int head_dim = cache_->head_dim, group = width(step.inputs[0]) / (cache_->heads * head_dim);
  const std::vector<QueryRun> runs = split_queries(group);
  size_t thread_floats = 0;
  for (const QueryRun& run : runs) {
    thread_floats = std::max(thread_floats, size_t(run.count) * kBlock * (run.seen_pages + 2 * blocks(head_dim)));
  }
  float* scratch = workspace_.attention.reserve(pool_.threads() * thread_floats);
  pool_.run(cache_->heads * int(runs.size()), [&](int task, int thread) {
    const int head = task / int(runs.size());
    const QueryRun& run = runs[task % runs.size()];
    Attention job;
    job.head = cache_->head(step.layer, head);
    job.page_stride = cache_->page_stride();
    job.pages = span_->pages.data() + span_->page_offsets[run.sequence];
    job.head_dim = head_dim;
    job.window = step.window;
    job.count = run.count;
    job.seen_pages = run.seen_pages;
    job.scratch = scratch + thread * thread_floats;
    for (int i = 0; i < run.count; i++) {
      const int index = (run.first + i) / group, column = (head * group + (run.first + i) % group) * head_dim;
      job.heads[i] = row(step.outputs[0], index) + column;
      rotate(row(step.inputs[0], index) + column, index, job.heads[i]);
      job.sights[i] = span_->sight(index);
    }
    kernels_.attend(job);
  });
}

}  // namespace draftwood
