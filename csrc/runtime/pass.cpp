#include "runtime/pass.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace draftwood {
namespace {

constexpr size_t kThreadBytes = 65536;  // reading fewer weights than this takes no longer than a barrier
constexpr int kMemoryBoundRows = 4;

// A linear node's matrices, cut into tasks of neighbouring panels.
class Products {
 public:
  struct Piece {
    int matrix, panel, panels;
  };

  explicit Products(const Node& node) : node_(node), panels_per_task_(node.matrices[0]->panels_per_task()) {
    for (size_t which = 0; which < node.matrices.size(); which++) {
      tasks += tasks_of(which);
      bytes_ += node.matrices[which]->panels() * node.matrices[which]->panel_bytes();
    }
  }

  // A small model's matrices get fewer threads than a large one's.
  Job job(const ThreadPool& pool, int rows) const {
    return {tasks, pool.job(tasks, bytes_ * ceil_div(rows, kMemoryBoundRows) / kThreadBytes).threads, true};
  }

  Piece locate(int task) const {
    int which = 0;
    while (task >= tasks_of(which)) task -= tasks_of(which++);
    const int panel = task * panels_per_task_;
    return {which, panel, std::min(panels_per_task_, node_.matrices[which]->panels() - panel)};
  }

  const char* weights(int task) const {
    const Piece piece = locate(std::min(task, tasks - 1));
    return node_.matrices[piece.matrix]->panel(piece.panel);
  }

  int tasks = 0;

 private:
  int tasks_of(size_t which) const { return (node_.matrices[which]->panels() - 1) / panels_per_task_ + 1; }

  const Node& node_;
  const int panels_per_task_;
  size_t bytes_ = 0;
};

}  // namespace

Pass::Pass(const Program& program, int rows, const Batch* batch, const KVCache* cache, ThreadPool& pool,
           Workspace& workspace)
    : program_(program),
      rows_(rows),
      batch_(batch),
      cache_(cache),
      kernels_(program.kernels),
      pool_(pool),
      workspace_(workspace) {
  require(program.finished, "the program is not finished");
  require(rows > 0 && rows < (1 << 20), "row count out of range");
  require(!batch == !cache, "a batch and a cache go together");
  if (batch) {
    require(batch->rows() == rows, "the batch and the inputs differ in rows");
    batch->check(cache->pages);
  }
  if (program.state_size) {
    require(batch && int(batch->plans.size()) == batch->sequences(), "each sequence needs a recurrent state");
    for (const StatePlan& plan : batch->plans) plan.check(rows, program.state_size, program.record_size);
  }
  for (const Node& node : program.nodes) check(node);

  size_t floats = 0;
  for (const Value& buffer : program.buffers) floats += size_t(this->rows(buffer)) * row_stride(buffer.width);
  float* next = workspace.values.reserve(floats);
  for (const Value& buffer : program.buffers) {
    buffers_.push_back(next);
    next += size_t(this->rows(buffer)) * row_stride(buffer.width);
  }
}

void Pass::check(const Node& node) const {
  const Operation operation = node.operation;
  const bool caches = operation == Operation::store || operation == Operation::attend;
  const bool reads_batch =
      operation == Operation::embed || operation == Operation::select || operation == Operation::rope;
  require(batch_ || !(caches || reads_batch), "the program needs a batch");
  if (operation == Operation::embed) {
    for (int token : batch_->tokens) require(token >= 0 && token < node.matrices[0]->outputs, "token id out of range");
  }
  if (!caches) return;
  const KVCache::Layer& layer = cache_->layer(node.layer);
  const bool stores = operation == Operation::store;
  const int heads = stores ? layer.heads : width(node.inputs[0]) / layer.head_dim;
  const size_t sinks = node.attention.sinks.size();
  require(heads % layer.heads == 0 && width(node.inputs[0]) == int64_t(heads) * layer.head_dim &&
              width(stores ? node.inputs[1] : node.outputs[0]) == int64_t(heads) * layer.value_dim &&
              (sinks == 0 || sinks == size_t(heads)),
          "the heads do not fit the cache");
  if (!node.sparse.groups) return;
  const KVCache::Layer& index = cache_->layer(node.sparse.layer);
  require(index.heads == 1 && width(node.inputs[1]) % index.head_dim == 0 &&
              width(node.inputs[1]) / index.head_dim <= kMaxQueries,
          "the index heads do not fit the cache");
}

void Pass::run() {
  prepare_rotations();
  const Node* const end = program_.nodes.data() + program_.nodes.size();
  for (const Node* node = program_.nodes.data(); node < end; node++) {
    const Node* const first = node;
    while (node < end && node->row_local() && rows(node->outputs[0]) == rows(first->outputs[0])) node++;
    const Fused before{first, node};
    const bool packs = node < end && node->operation == Operation::linear &&
                       (node == first || rows(node->inputs[0]) == rows(first->outputs[0]));
    if (packs) {
      const int count = rows(node->inputs[0]);
      for (int row = 0; row < count; row += kMaxMatmulRows) {
        linear(before, *node, row, std::min(kMaxMatmulRows, count - row));
      }
    } else if (node > first) {
      run_fused(before);
      node--;
    } else if (node->operation == Operation::store && node + 1 < end && node[1].attends_to(node->layer)) {
      attend(node[1], node);
      node++;
    } else {
      run_alone(*node);
    }
  }
}

void Pass::run_alone(const Node& node) {
  switch (node.operation) {
    case Operation::store:
      return store(node);
    case Operation::attend:
      return attend(node, nullptr);
    case Operation::convolve:
      return convolve(node);
    case Operation::delta_rule:
      return delta_rule(node);
    case Operation::linear_by_head:
      return linear_by_head(node);
    case Operation::experts:
      return experts(node);
    case Operation::on_host: {
      const int x = node.inputs[0], out = node.outputs[0];
      return node.host(rows(x), row(x, 0), row_stride(width(x)), row(out, 0), row_stride(width(out)));
    }
    default:
      return run_fused({&node, &node + 1});
  }
}

int Pass::elements(Fused nodes) const {
  int64_t count = 0;
  for (const Node& node : nodes) {
    count += node.operation == Operation::route ? 8 * width(node.inputs[0]) : width(node.outputs[0]);
  }
  return int(std::min<int64_t>(count, kTaskElements));
}

void Pass::run_fused(Fused nodes) {
  for_rows(rows(nodes.first->outputs[0]), elements(nodes), [&](int index) {
    for (const Node& node : nodes) rowwise(node, index);
  });
}

void Pass::rowwise(const Node& node, int index) const {
  float* out = row(node.outputs[0], index);
  const int size = width(node.outputs[0]);
  auto in = [&](int which) { return row(node.inputs[which], index); };
  switch (node.operation) {
    case Operation::embed:
      node.matrices[0]->read_row(batch_->tokens[index], out);
      break;
    case Operation::elementwise: {
      const float* operands[kMaxOperands];
      for (size_t i = 0; i < node.inputs.size(); i++) operands[i] = in(i);
      node.function->run(operands, size, out);
      break;
    }
    case Operation::center:
      kernels_.center(in(0), size, out);
      break;
    case Operation::rope: {
      const Rope& rope = program_.ropes[node.rope];
      kernels_.rope(in(0), rotations_[node.rope] + size_t(index) * rope.rotated(), size, rope.head_dim,
                    rope.rotated() / 2, out);
      break;
    }
    case Operation::scale:
      std::transform(in(0), in(0) + size, node.weight.data(), out, std::multiplies<>());
      break;
    case Operation::gate_rows: {
      const float gate = 1 / (1 + std::exp(-*in(1)));
      std::transform(in(0), in(0) + size, out, [gate](float value) { return value * gate; });
      break;
    }
    case Operation::scale_by_rms: {
      const int count = width(node.inputs[1]);
      const float rms = std::sqrt(std::inner_product(in(1), in(1) + count, in(1), 0.f) / count);
      std::transform(in(0), in(0) + size, out, [rms](float value) { return value * rms; });
      break;
    }
    case Operation::shift_rows:
      if (const int place = index % node.block_size) {
        std::copy_n(row(node.inputs[place == 1], index - 1), size, out);
      } else {
        std::fill_n(out, size, 0.f);
      }
      break;
    case Operation::split:
      for (int start = node.start; start < width(node.inputs[0]); start += node.period)
        out = std::copy_n(in(0) + start, node.group, out);
      break;
    case Operation::route:
      route(node, index);
      break;
    case Operation::block_convolve:
      block_convolve(node, index);
      break;
    case Operation::select:
      std::copy_n(row(node.inputs[0], batch_->logits_indices[index]), size, out);
      break;
    case Operation::concat:
      for (int part : node.inputs) out = std::copy_n(row(part, index), width(part), out);
      break;
    case Operation::norm:
      for (int start = 0; start < size; start += node.group) {
        kernels_.rms_norm(in(0) + start, node.weight.data() + start % node.weight.size(), node.group, node.eps,
                          out + start);
      }
      break;
    default:
      break;
  }
}

void Pass::block_convolve(const Node& node, int index) const {
  const int size = width(node.outputs[0]), groups = width(node.inputs[1]) / node.taps, group = size / groups;
  float* out = row(node.outputs[0], index);
  std::fill_n(out, size, 0.f);
  for (int tap = 0; tap < std::min(node.taps, index % node.block_size + 1); tap++) {
    const float *x = row(node.inputs[0], index - tap), *weight = node.weight.data() + size_t(tap) * size;
    for (int each = 0; each < groups; each++) {
      const float dynamic = row(node.inputs[1], index)[tap * groups + each];
      for (int i = each * group; i < (each + 1) * group; i++) out[i] += (weight[i] + dynamic) * x[i];
    }
  }
}

void Pass::linear(Fused before, const Node& node, int first_row, int count) {
  const int x = node.inputs[0];
  const Matrix& leading = *node.matrices[0];
  float* packed = workspace_.packed.reserve(count * leading.packed_row_floats());
  for_rows(count, elements(before) + width(x), [&](int index) {
    for (const Node& each : before) rowwise(each, first_row + index);
    leading.format.pack_input(row(x, first_row + index), width(x), index, count, packed);
  });

  const Products products(node);
  const Node* later = &node + 1;
  const Node* const end = program_.nodes.data() + program_.nodes.size();
  while (later < end && later->operation != Operation::linear) later++;
  const Products following(later < end ? *later : node);
  const Job job = products.job(pool_, count), next_job = following.job(pool_, count);
  pool_.run(job, [&](int task, int thread) {
    const auto [which, panel, panels] = products.locate(task);
    const Matrix& matrix = *node.matrices[which];
    const bool ends_run = task + 1 == job.first_task(thread + 1) || task + 1 == products.tasks;
    const char* next = ends_run ? following.weights(next_job.first_task(thread)) : products.weights(task + 1);
    matrix.format.matmul({matrix.panel(panel), panels, matrix.chunks(), packed, count, matrix.panel_bias(panel),
                          row(node.outputs[which], first_row) + panel * kPanel, row_stride(matrix.outputs), next,
                          matrix.codebook.get()});
  });
}

void Pass::linear_by_head(const Node& node) {
  const int x = node.inputs[0], out = node.outputs[0], kept = node.start;
  const int inputs = node.matrices[0]->inputs, outputs = node.matrices[0]->outputs;
  const int most = std::min(rows(x), kMaxMatmulRows);
  const size_t packed_floats = size_t(most) * padded(inputs), thread_floats = packed_floats + most * padded(outputs);
  float* scratch = workspace_.experts.reserve(pool_.threads() * thread_floats);
  pool_.run(int(node.matrices.size()), [&](size_t head, int thread) {
    const Matrix& matrix = *node.matrices[head];
    const char* next = node.matrices[std::min(head + 1, node.matrices.size() - 1)]->panel(0);
    float *packed = scratch + thread * thread_floats, *products = packed + packed_floats;
    for (int first = 0; first < rows(x); first += most) {
      const int count = std::min(most, rows(x) - first);
      auto input = [&](int index) { return row(x, first + index) + head * (kept + inputs); };
      for (int index = 0; index < count; index++)
        matrix.format.pack_input(input(index) + kept, inputs, index, count, packed);
      matrix.format.matmul({matrix.panel(0), matrix.panels(), matrix.chunks(), packed, count, matrix.panel_bias(0),
                            products, size_t(padded(outputs)), next, matrix.codebook.get()});
      for (int index = 0; index < count; index++) {
        float* rest = std::copy_n(input(index), kept, row(out, first + index) + head * (kept + outputs));
        std::copy_n(products + index * padded(outputs), outputs, rest);
      }
    }
  });
}

void Pass::prepare_rotations() {
  size_t floats = 0;
  for (const Rope& rope : program_.ropes) floats += size_t(rows_) * rope.rotated();
  float* next = workspace_.rotations.reserve(floats);
  for (const Rope& rope : program_.ropes) {
    rotations_.push_back(next);
    const int half = rope.rotated() / 2;
    for (int index = 0; index < rows_; index++, next += 2 * half) {
      const int position = batch_->positions[index];
      const float scale = rope.scale * (1 + rope.growth * std::log1p(float(position / rope.growth_interval)));
      for (int pair = 0; pair < half; pair++) {
        const float angle = float(position + rope.position_offset) * rope.frequencies[pair];
        next[pair] = std::cos(angle) * scale;
        next[half + pair] = std::sin(angle) * scale;
      }
    }
  }
}

void Pass::store(const Node& node) {
  pool_.run(cache_->layer(node.layer).heads, [&](int head, int) {
    for (int sequence = 0; sequence < batch_->sequences(); sequence++) store(node, head, sequence);
  });
}

void Pass::store(const Node& node, int head, int sequence) const {
  const KVCache::Layer& layer = cache_->layer(node.layer);
  for (int index = batch_->row_offsets[sequence]; index < batch_->row_offsets[sequence + 1]; index++) {
    cache_->write(layer, head, batch_->slot(sequence, index), row(node.inputs[0], index) + head * layer.head_dim,
                  row(node.inputs[1], index) + head * layer.value_dim);
  }
}

std::vector<Pass::QueryRun> Pass::split_queries(int heads, int group) const {
  std::vector<QueryRun> runs;
  // Longer runs read the cache fewer times; shorter ones keep every thread busy.
  const int splits = ceil_div(pool_.threads(), heads);
  const int most = std::min(kMaxQueries, (rows_ * group + splits - 1) / splits);
  for (int sequence = 0; sequence < batch_->sequences(); sequence++) {
    const int end = batch_->row_offsets[sequence + 1] * group;
    for (int first = batch_->row_offsets[sequence] * group; first < end; first += most) {
      const int count = std::min(most, end - first);
      int length = 0;
      for (int index = first / group; index <= (first + count - 1) / group; index++) {
        const MaskRow mask = batch_->mask_row(index);
        length = std::max(length, mask.branch_size ? mask.branch[mask.branch_size - 1] + 1 : mask.prefix_length);
      }
      runs.push_back({sequence, first, count, ceil_div(length, kPageSize)});
    }
  }
  return runs;
}

// For each row, which whole groups it does not see. None are listed for a row that sees all.
std::vector<std::vector<uint8_t>> Pass::hidden_groups(const Node& node) {
  const SparseSpec& sparse = node.sparse;
  std::vector<std::vector<uint8_t>> hidden(rows_);
  if (!sparse.groups) return hidden;
  std::vector<QueryRun> runs;  // each is one row's index queries
  const KVCache::Layer& layer = cache_->layer(sparse.layer);
  const int heads = width(node.inputs[1]) / layer.head_dim;
  int most_pages = 0;
  for (int sequence = 0; sequence < batch_->sequences(); sequence++) {
    for (int index = batch_->row_offsets[sequence]; index < batch_->row_offsets[sequence + 1]; index++) {
      const MaskRow mask = batch_->mask_row(index);
      const int groups = (mask.prefix_length + mask.branch_size) / sparse.group_size;
      if (groups <= sparse.groups) continue;
      hidden[index].assign(groups, 1);
      const int end = mask.branch_size ? mask.branch[mask.branch_size - 1] + 1 : mask.prefix_length;
      runs.push_back({sequence, index, heads, ceil_div(end, kPageSize)});
      most_pages = std::max(most_pages, runs.back().visible_pages);
    }
  }
  if (runs.empty()) return hidden;
  const size_t positions = size_t(most_pages) * kPageSize;
  const size_t task_floats = heads * (positions + padded(layer.head_dim) + padded(layer.value_dim));
  float* scratch = workspace_.attention.reserve(pool_.threads() * (task_floats + positions));
  std::vector<int> orders(pool_.threads() * positions);
  pool_.run(int(runs.size()), [&](int task, int thread) {
    const QueryRun& run = runs[task];
    Attention job;
    job.head = cache_->head(layer, 0);
    job.page_stride = cache_->page_stride();
    job.pages = batch_->pages.data() + batch_->page_offsets[run.sequence];
    job.head_dim = layer.head_dim;
    job.value_dim = layer.value_dim;
    job.scale = 1;
    job.count = heads;
    job.group_size = sparse.group_size;
    job.visible_pages = run.visible_pages;
    job.scratch = scratch + thread * (task_floats + positions);
    job.masks[0] = batch_->mask_row(run.first);
    for (int head = 0; head < heads; head++) job.queries[head] = row(node.inputs[1], run.first) + head * layer.head_dim;
    float* scores = job.scratch + task_floats;
    cache_->format.score_groups(job, scores);
    int *order = orders.data() + thread * positions, *end = order + hidden[run.first].size();
    std::iota(order, end, 0);
    std::nth_element(order, order + sparse.groups, end,
                     [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
    for (int i = 0; i < sparse.groups; i++) hidden[run.first][order[i]] = 0;
  });
  return hidden;
}

void Pass::attend(const Node& node, const Node* stores) {
  const std::vector<std::vector<uint8_t>> hidden = hidden_groups(node);
  const KVCache::Layer& layer = cache_->layer(node.layer);
  const AttentionSpec& spec = node.attention;
  const int head_dim = layer.head_dim, group = width(node.inputs[0]) / (layer.heads * head_dim);
  const std::vector<QueryRun> runs = split_queries(layer.heads, group);
  // If one task has all of a head's queries, it can write that head's keys and values itself, which saves a barrier.
  if (stores && runs.size() > 1) store(*std::exchange(stores, nullptr));
  size_t thread_floats = 0;
  for (const QueryRun& run : runs) {
    const size_t query_floats = run.visible_pages * kPageSize + padded(head_dim) + padded(layer.value_dim);
    thread_floats = std::max(thread_floats, run.count * query_floats);
  }
  float* scratch = workspace_.attention.reserve(pool_.threads() * thread_floats);
  pool_.run(layer.heads * int(runs.size()), [&](int task, int thread) {
    const int head = task / int(runs.size());
    const QueryRun& run = runs[task % runs.size()];
    if (stores) store(*stores, head, run.sequence);
    Attention job;
    job.head = cache_->head(layer, head);
    job.page_stride = cache_->page_stride();
    job.pages = batch_->pages.data() + batch_->page_offsets[run.sequence];
    job.head_dim = head_dim;
    job.value_dim = layer.value_dim;
    job.scale = spec.scale;
    job.softcap = spec.softcap;
    job.group_size = node.sparse.group_size;
    job.count = run.count;
    job.visible_pages = run.visible_pages;
    job.scratch = scratch + thread * thread_floats;
    for (int i = 0; i < run.count; i++) {
      const int index = (run.first + i) / group, query_head = head * group + (run.first + i) % group;
      job.outputs[i] = row(node.outputs[0], index) + query_head * layer.value_dim;
      job.queries[i] = row(node.inputs[0], index) + query_head * head_dim;
      job.hidden_groups[i] = hidden[index].empty() ? nullptr : hidden[index].data();
      job.sinks[i] = spec.sinks.empty() ? -INFINITY : spec.sinks[query_head];
      MaskRow& mask = job.masks[i] = batch_->mask_row(index);
      const int64_t position = std::max(0, batch_->positions[index]);
      if (const int ahead = spec.causal ? 1 : spec.window; ahead && !mask.branch_size) {
        mask.prefix_length = int(std::min<int64_t>(mask.prefix_length, position + ahead));
      }
      const int last = mask.prefix_length + mask.branch_size - 1;
      job.window_starts[i] = spec.window ? int(std::clamp<int64_t>(position + 1 - spec.window, 0, last)) : 0;
    }
    cache_->format.attend(job);
  });
}

}  // namespace draftwood
