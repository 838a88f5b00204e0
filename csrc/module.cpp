// The Python binding. Arguments are checked here or in the constructors called here, before any kernel runs.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/pass.h"
#include "runtime/top.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace draftwood {

void bind_search(nb::module_ module);  // in search.cpp

namespace {

template <class Element>
using Rows = nb::ndarray<const Element, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class Element>
using Result = nb::ndarray<nb::numpy, Element, nb::ndim<2>>;
using Indices = std::vector<int32_t>;
using Slots = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;  // recurrent states or records

template <class Element>
Result<Element> to_numpy(std::unique_ptr<Element[]> data, size_t rows, size_t columns) {
  nb::capsule owner(data.get(), [](void* held) noexcept { delete[] static_cast<Element*>(held); });
  return Result<Element>(data.release(), {rows, columns}, owner);
}

template <class Type>
Type attribute(nb::handle object, const char* name) {
  return nb::cast<Type>(object.attr(name));
}

std::vector<float> optional_vector(nb::handle object, const char* name) {
  return object.attr(name).is_none() ? std::vector<float>() : attribute<std::vector<float>>(object, name);
}

AttentionSpec attention_spec(nb::handle spec) {
  return {attribute<float>(spec, "scale"),   attribute<int>(spec, "window"), attribute<bool>(spec, "causal"),
          attribute<float>(spec, "softcap"), optional_vector(spec, "sinks"), attribute<int>(spec, "output_width")};
}

int record_host_function(Program& program, int x, nb::callable function, int width) {
  const size_t inputs = program.values.at(x).width;
  auto call = [=](int rows, const float* in, size_t in_stride, float* out, size_t out_stride) {
    std::unique_ptr<float[]> copy(new float[rows * inputs]);
    for (int row = 0; row < rows; row++) std::copy_n(in + row * in_stride, inputs, &copy[row * inputs]);
    nb::gil_scoped_acquire acquired;
    const auto result = nb::cast<Rows<float>>(function(to_numpy(std::move(copy), rows, inputs)));
    require(int(result.shape(0)) == rows && int(result.shape(1)) == width, "a host function gave the wrong shape");
    for (int row = 0; row < rows; row++)
      std::copy_n(result.data() + size_t(row) * width, width, out + row * out_stride);
  };
  return program.on_host(x, call, width);
}

// It points into the tables, which the caller keeps alive.
StatePlan state_plan(nb::handle given, int first_row, const Slots& states, const Slots& records) {
  StatePlan plan{{},
                 {},
                 states.shape(1),
                 attribute<int>(given, "scratch_states"),
                 records.data(),
                 records.shape(0),
                 records.shape(1)};
  for (size_t slot : attribute<std::vector<size_t>>(given, "states")) {
    require(slot < states.shape(0), "state slot out of range");
    plan.states.push_back(states.data() + slot * states.shape(1));
  }
  for (const auto& [row, record, source, target] :
       attribute<std::vector<std::tuple<int, int, int, int>>>(given, "steps")) {
    require(row < (1 << 20), "a recurrent step is out of range");
    plan.steps.push_back({row < 0 ? row : first_row + row, record, source, target});
  }
  return plan;
}

// The operands, and then the heads.
int record_recurrence(Program& program, nb::args arguments) {
  require(arguments.size() > 0, "wrong number of operands");
  std::vector<int> operands;
  for (size_t i = 0; i + 1 < arguments.size(); i++) operands.push_back(nb::cast<int>(arguments[i]));
  const nb::handle heads = arguments[arguments.size() - 1];
  return program.delta_rule(
      operands,
      {attribute<int>(heads, "key_dim"), attribute<std::vector<int>>(heads, "key_heads"),
       attribute<std::vector<float>>(heads, "decay_rates"), attribute<std::vector<float>>(heads, "decay_biases")});
}

class Runtime {
 public:
  Runtime(const std::string& instructions, int threads) : threads_(threads) {
    require(threads > 0 && threads <= ThreadPool::kMaxThreads, "thread count out of range");
    for (const Kernels* kernels : usable_kernels()) {
      if (instructions == kernels->name) kernels_ = kernels;
    }
    require(kernels_ != nullptr, "this processor lacks those instructions");
    require(enable(*kernels_), "the operating system does not allow those instructions");
  }

  int threads() const { return ThreadPool::shared(threads_).threads(); }

  uint64_t barriers() const { return Turn(threads_).pool.barriers(); }

  Program program() const { return Program(*kernels_); }

  std::shared_ptr<Matrix> matrix(Rows<uint8_t> bytes, Encoding encoding, const std::string& format,
                                 std::vector<float> bias, std::shared_ptr<Codebook> codebook) {
    require(bytes.shape(0) < (1 << 26) && bytes.shape(1) < (1 << 26), "bad matrix shape");
    Turn turn(threads_);
    return std::make_shared<Matrix>(find(kernels_->formats, format), reinterpret_cast<const char*>(bytes.data()),
                                    encoding, bytes.shape(0), bytes.shape(1), std::move(bias), std::move(codebook),
                                    arena_, turn.pool);
  }

  KVCache cache(const std::string& format, const std::vector<std::tuple<int, int, int>>& shapes, int pages) const {
    std::vector<KVCache::Layer> layers;
    for (const auto& [heads, head_dim, value_dim] : shapes) layers.push_back({heads, head_dim, value_dim});
    return {find(kernels_->kv_formats, format), std::move(layers), pages};
  }

  std::vector<Result<float>> run(const Program& program, const std::vector<Rows<float>>& inputs, Batch* batch,
                                 const KVCache* cache, const nb::list& plans, const std::vector<Slots>& tables) {
    if (batch) {
      require(plans.size() == 0 || int(plans.size()) == batch->sequences(), "each sequence needs a recurrent state");
      batch->plans.clear();
      for (size_t i = 0; i < plans.size(); i++)
        batch->plans.push_back(state_plan(plans[i], batch->row_offsets[i], tables.at(0), tables.at(1)));
    }
    require(inputs.size() == program.inputs.size() && (batch || !inputs.empty()), "wrong number of inputs");
    const size_t rows = batch ? batch->tokens.size() : inputs[0].shape(0);
    std::vector<std::unique_ptr<float[]>> outputs;
    std::vector<std::pair<size_t, size_t>> shapes;
    {
      Turn turn(threads_);
      Pass pass(program, int(std::min<size_t>(rows, INT32_MAX)), batch, cache, turn.pool, workspace_);
      for (size_t i = 0; i < inputs.size(); i++) {
        const size_t width = pass.width(program.inputs[i]);
        require(inputs[i].shape(0) == rows && inputs[i].shape(1) == width, "an input has the wrong shape");
        for (size_t row = 0; row < rows; row++)
          std::copy_n(inputs[i].data() + row * width, width, pass.row(program.inputs[i], row));
      }
      pass.run();
      for (int value : program.outputs) {
        const auto [count, width] = shapes.emplace_back(pass.rows(value), pass.width(value));
        float* out = outputs.emplace_back(new float[count * width]).get();
        for (size_t row = 0; row < count; row++) std::copy_n(pass.row(value, row), width, out + row * width);
      }
    }
    std::vector<Result<float>> results;
    for (size_t i = 0; i < outputs.size(); i++)
      results.push_back(to_numpy(std::move(outputs[i]), shapes[i].first, shapes[i].second));
    return results;
  }

  void copy(const KVCache& cache, const Indices& sources, const Indices& targets) {
    require(sources.size() == targets.size(), "sources and targets differ in length");
    Turn turn(threads_);
    cache.copy(sources.data(), targets.data(), sources.size(), turn.pool);
  }

  Result<float> linear_panels(Rows<float> x, const Matrix& matrix, const Indices& panels) {
    require(x.shape(1) == size_t(matrix.inputs), "an input has the wrong shape");
    require(x.shape(0) < (1 << 20) && panels.size() < (1 << 20), "too many rows");
    for (int panel : panels) require(panel >= 0 && panel < matrix.panels(), "panel out of range");
    const size_t width = panels.size() * kPanel;
    std::unique_ptr<float[]> out(new float[x.shape(0) * width]);
    {
      Turn turn(threads_);
      for (size_t first = 0; first < x.shape(0); first += kMaxMatmulRows) {
        const int count = std::min(kMaxMatmulRows, int(x.shape(0) - first));
        float* packed = workspace_.packed.reserve(count * matrix.packed_row_floats());
        for (int row = 0; row < count; row++)
          matrix.format.pack_input(x.data() + (first + row) * matrix.inputs, matrix.inputs, row, count, packed);
        std::vector<PanelProduct> products;
        for (size_t i = 0; i < panels.size(); i++)
          products.push_back({&matrix, panels[i], 1, packed, count, &out[first * width + i * kPanel], width});
        multiply(products, turn.pool);
      }
    }
    return to_numpy(std::move(out), x.shape(0), width);
  }

  Result<float> lookup(const Matrix& table, const Indices& ids) {
    require(ids.size() < (1 << 26), "too many rows");
    for (int id : ids) require(id >= 0 && id < table.outputs, "token id out of range");
    const size_t width = table.inputs;
    std::unique_ptr<float[]> rows(new float[ids.size() * width]);
    {
      Turn turn(threads_);
      turn.pool.run(int(ids.size()), [&](size_t row, size_t) { table.read_row(ids[row], &rows[row * width]); });
    }
    return to_numpy(std::move(rows), ids.size(), width);
  }

  double log_sum_exp(nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu> logits) const {
    require(logits.size() > 0 && logits.size() < (1 << 26), "width out of range");
    std::vector<float> peaks(ceil_div(logits.size(), kPanel));
    float entropy;
    return kernels_->log_sum_exp(logits.data(), logits.size(), peaks.data(), &entropy);
  }

  std::tuple<Result<int64_t>, Result<float>, Result<float>> top(Rows<float> logits, size_t width, size_t count) {
    require(count > 0 && count <= width && width <= logits.shape(1) && width < (1 << 26),
            "count or width out of range");
    require(logits.shape(0) < (1 << 20), "too many rows");
    const size_t rows = logits.shape(0);
    std::unique_ptr<int64_t[]> tokens(new int64_t[rows * count]);
    std::unique_ptr<float[]> logprobs(new float[rows * count]), entropies(new float[rows]);
    {
      Turn turn(threads_);
      std::vector<float> peaks(turn.pool.threads() * ceil_div(width, kPanel));
      std::vector<std::pair<float, int>> heaps(turn.pool.threads() * count);
      turn.pool.run(int(rows), [&](size_t row, size_t thread) {
        top_logprobs(*kernels_, logits.data() + row * logits.shape(1), width, count,
                     &peaks[thread * ceil_div(width, kPanel)], &heaps[thread * count], &tokens[row * count],
                     &logprobs[row * count], &entropies[row]);
      });
    }
    return {to_numpy(std::move(tokens), rows, count), to_numpy(std::move(logprobs), rows, count),
            to_numpy(std::move(entropies), rows, 1)};
  }

 private:
  // Releases the GIL and locks the thread pool.
  struct Turn {
    explicit Turn(int threads) : pool(ThreadPool::shared(threads)), lock(pool.turn) { pool.adapt_to_load(); }
    ThreadPool& pool;
    nb::gil_scoped_release released;
    std::lock_guard<std::mutex> lock;
  };

  const Kernels* kernels_ = nullptr;
  const int threads_;
  Arena arena_;
  Workspace workspace_;
};

}  // namespace
}  // namespace draftwood

NB_MODULE(_native, module) {
  using namespace draftwood;
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  module.attr("PAGE_SIZE") = kPageSize;
  module.attr("PANEL_SIZE") = kPanel;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  bind_search(module.def_submodule("search"));
  nb::enum_<Encoding>(module, "Encoding")
      .value("bfloat16", Encoding::bfloat16)
      .value("float16", Encoding::float16)
      .value("float32", Encoding::float32)
      .value("blocks", Encoding::blocks);
  nb::class_<Codebook>(module, "Codebook").def("__init__", [](Codebook* codebook, nb::bytes given) {
    require(given.size() == sizeof *codebook, "a codebook has the wrong size");
    memcpy(codebook, given.data(), sizeof *codebook);
  });
  nb::class_<Matrix>(module, "Matrix");
  nb::class_<KVCache>(module, "KVCache");
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<Indices, Indices, Indices, Indices, Indices, Indices, Indices, Indices, Indices, Indices>(),
           "tokens"_a, "positions"_a, "kv_indices"_a, "prefix_lengths"_a, "branch_offsets"_a, "branches"_a,
           "row_offsets"_a, "page_offsets"_a, "pages"_a, "logits_indices"_a);
  nb::class_<Program>(module, "Program")
      .def("input", &Program::input)
      .def("embed", &Program::embed)
      .def("norm", &Program::norm, "x"_a, "weight"_a, "eps"_a, "group"_a = 0)
      .def("linear", &Program::linear)
      .def("center", &Program::center)
      .def("elementwise",
           [](Program& program, const std::string& name, nb::args operands) {
             return program.elementwise(name, nb::cast<std::vector<int>>(operands));
           })
      .def("rope",
           [](Program& program, int x, nb::handle spec) {
             return program.rope(x,
                                 {attribute<std::vector<float>>(spec, "frequencies"), attribute<float>(spec, "scale"),
                                  attribute<int>(spec, "head_dim"), attribute<float>(spec, "growth"),
                                  attribute<int>(spec, "growth_interval"), attribute<int>(spec, "position_offset")});
           })
      .def("route",
           [](Program& program, int logits, nb::handle router) {
             return program.route(logits, {attribute<int>(router, "top_k"), attribute<bool>(router, "normalize"),
                                           attribute<bool>(router, "sigmoid"), optional_vector(router, "scales"),
                                           optional_vector(router, "bias"), attribute<int>(router, "groups"),
                                           attribute<int>(router, "top_groups")});
           })
      .def("experts",
           [](Program& program, int x, int ids, int weights, nb::handle experts) {
             std::vector<std::shared_ptr<Matrix>> matrices;
             for (nb::handle expert : experts.attr("matrices")) {
               for (nb::handle matrix : expert) matrices.push_back(nb::cast<std::shared_ptr<Matrix>>(matrix));
             }
             return program.experts(x, ids, weights, std::move(matrices),
                                    attribute<std::string>(experts, "activation"));
           })
      .def("delta_rule", &record_recurrence)
      .def("state_space", &record_recurrence)
      .def("linear_by_head", &Program::linear_by_head)
      .def("scale_by_rms", &Program::scale_by_rms)
      .def("shift_rows", &Program::shift_rows)
      .def("convolve", &Program::convolve)
      .def("block_convolve", &Program::block_convolve)
      .def("scale", &Program::scale)
      .def("gate_rows", &Program::gate_rows)
      .def("split", &Program::split)
      .def("concat", &Program::concat)
      .def("select", &Program::select)
      .def("store", &Program::store)
      .def("attend", [](Program& program, int queries, int layer,
                        nb::handle spec) { return program.attend(queries, layer, attention_spec(spec)); })
      .def("sparse_attend",
           [](Program& program, int queries, int index_queries, int layer, nb::handle spec, nb::handle sparse) {
             return program.sparse_attend(queries, index_queries, layer, attention_spec(spec),
                                          {attribute<int>(sparse, "layer"), attribute<int>(sparse, "group_size"),
                                           attribute<int>(sparse, "groups")});
           })
      .def("on_host", &record_host_function)
      .def("finish", &Program::finish);
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("threads", &Runtime::threads)
      .def_prop_ro("barriers", &Runtime::barriers)
      .def("program", &Runtime::program)
      .def("matrix", &Runtime::matrix, "bytes"_a, "encoding"_a, "format"_a, "bias"_a, "codebook"_a.none() = nb::none())
      .def("cache", &Runtime::cache)
      .def("run", &Runtime::run, "program"_a, "inputs"_a, "batch"_a.none() = nb::none(), "cache"_a.none() = nb::none(),
           "plans"_a, "tables"_a.noconvert())
      .def("copy", &Runtime::copy)
      .def("linear_panels", &Runtime::linear_panels)
      .def("lookup", &Runtime::lookup)
      .def("log_sum_exp", &Runtime::log_sum_exp)
      .def("top", &Runtime::top);
}
