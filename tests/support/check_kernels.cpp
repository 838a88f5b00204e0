// The kernel and exactness checks as a program of its own, for a processor that is only emulated and has no Python.
//
//   check_kernels FOLDER
//
// For each block format, FOLDER has NAME.blocks with kOutputs rows, and NAME.floats with gguf's dequantization of them.
// NAME.codebook is there for a format that has one.
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>

#include "runtime/pass.h"

using namespace draftwood;

namespace {

constexpr int kOutputs = 72, kInputs = 512, kRows = 69, kHeadDim = 36;
using Rows = std::vector<std::vector<float>>;

ThreadPool& pool = ThreadPool::shared(2);
Workspace workspace;
Arena arena;
std::string subject;
int failures = 0;

void expect(bool holds, const char* what) {
  if (!holds) printf("FAILED %s: %s\n", subject.c_str(), what), failures++;
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

Rows random_rows(int count, int seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Rows rows(count, std::vector<float>(kInputs));
  for (auto& row : rows) std::generate(row.begin(), row.end(), [&] { return normal(random); });
  for (int i = 0; i < kInputs; i++) rows[0][i] = i / 32 % 2 ? 1 : -1;  // the largest integer sums
  return rows;
}

Rows run(const Program& program, const Rows& inputs, const Batch* batch = nullptr, const KVCache* cache = nullptr) {
  Pass pass(program, inputs.size(), batch, cache, pool, workspace);
  for (size_t i = 0; i < inputs.size(); i++) std::copy_n(inputs[i].data(), kInputs, pass.row(program.inputs[0], i));
  pass.run();
  Rows outputs;
  for (size_t i = 0; i < inputs.size(); i++) {
    const float* row = pass.row(program.outputs[0], i);
    outputs.emplace_back(row, row + pass.width(program.outputs[0]));
  }
  return outputs;
}

// Each weight is within `tolerance` of `expected`, relative to the largest.
void check_weights(const Matrix& matrix, const float* expected, float tolerance) {
  float row[kInputs], worst = 0, peak = 0;
  for (int output = 0; output < kOutputs; output++, expected += kInputs) {
    matrix.read_row(output, row);
    for (int i = 0; i < kInputs; i++) {
      worst = std::max(worst, std::isfinite(row[i]) ? std::abs(row[i] - expected[i]) : INFINITY);
      peak = std::max(peak, std::abs(expected[i]));
    }
  }
  expect(worst <= tolerance * peak, "the weights are wrong");
}

void check_products(const Kernels& kernels, const std::shared_ptr<Matrix>& matrix) {
  Program program(kernels);
  program.finish(program.linear(program.input(kInputs), {matrix}));
  const Rows x = random_rows(kRows, 1), together = run(program, x);
  for (int count = 1; count <= 17; count++) {
    const Rows some = run(program, Rows(x.end() - count, x.end()));
    expect(std::equal(some.begin(), some.end(), together.end() - count), "a row depends on the others");
  }
  float weights[kInputs];
  bool close = true;
  for (int output = 0; output < kOutputs; output++) {
    matrix->read_row(output, weights);
    const double length = std::sqrt(std::inner_product(weights, weights + kInputs, weights, 0.0));
    for (int row = 0; row < kRows; row++) {
      const double exact = std::inner_product(weights, weights + kInputs, x[row].begin(), 0.0);
      close &= std::abs(together[row][output] - exact) <= 0.07 * length;  // rounding the inputs costs 0.005 to 0.013
    }
  }
  expect(close, "the products are wrong");
}

// One sequence, whose rows attend to the first `prefix` entries and then to their branches.
Batch batch_of(int prefix, const std::vector<std::vector<int>>& branches) {
  Batch batch{{}, {}, {}, {}, {0}, {}, {0, int(branches.size())}, {0, 3}, {2, 0, 1}, {}};
  for (const auto& branch : branches) {
    batch.tokens.push_back(0);
    batch.positions.push_back(prefix + branch.size() - 1);
    batch.kv_indices.push_back(branch.back());
    batch.prefix_lengths.push_back(prefix);
    batch.branches.insert(batch.branches.end(), branch.begin(), branch.end());
    batch.branch_offsets.push_back(batch.branches.size());
  }
  return batch;
}

void check_tree(const Kernels& kernels, const std::shared_ptr<Matrix>& matrix, const KVFormat& format) {
  Program program(kernels);
  const int normed = program.norm(program.input(kInputs), std::vector<float>(kInputs, 0.05f), 1e-6f, 0);
  const int values = program.elementwise("silu", program.linear(normed, {matrix}));
  const int keys = program.rope(values, {std::vector<float>(kHeadDim / 2, 0.3f), 1, kHeadDim});
  program.store(keys, values, 0);
  program.finish({program.attend(keys, 0, {0.1f})});

  const KVCache cache(format, {{kOutputs / kHeadDim, kHeadDim, kHeadDim}}, 3);
  const Rows x = random_rows(kRows + 4, 2);
  Rows plain;
  for (int i = 0; i < kRows + 2; i++) {
    const Batch step = batch_of(i, {{i}});
    plain.push_back(run(program, {x[i]}, &step, &cache)[0]);
  }
  const int n = kRows;
  const Batch tree = batch_of(n, {{n}, {n + 1}, {n, n + 2}, {n + 1, n + 3}});
  const Rows nodes = run(program, {x[n + 2], x[n], x[n + 3], x[n + 1]}, &tree, &cache);
  expect(nodes[1] == plain[n] && nodes[3] == plain[n + 1], "a tree differs from plain decoding");
  expect(nodes[0] != plain[n] && std::isfinite(nodes[3][0]), "attention ignores its input");

  Program alone(kernels);  // the first token attends only to itself
  alone.finish({alone.elementwise(
      "silu", alone.linear(alone.norm(alone.input(kInputs), std::vector<float>(kInputs, 0.05f), 1e-6f, 0), {matrix}))});
  const std::vector<float> first = run(alone, {x[0]})[0];
  for (int i = 0; i < kOutputs; i++) {
    expect(std::abs(plain[0][i] - first[i]) <= 5e-4f * std::abs(first[i]) + 1e-7f, "the cache changes a value");
  }
}

void check_format(const Kernels& kernels, const WeightFormat& format, const std::string& folder) {
  std::shared_ptr<Codebook> codebook;
  if (format.has_codebook) {
    codebook = std::make_shared<Codebook>();
    read_file(folder + "/" + format.name + ".codebook").copy(reinterpret_cast<char*>(codebook.get()), sizeof *codebook);
  }
  auto check = [&](const std::string& bytes, Encoding encoding, const std::string& floats, float tolerance) {
    const auto matrix = std::make_shared<Matrix>(format, bytes.data(), encoding, kOutputs, bytes.size() / kOutputs,
                                                 std::vector<float>(), codebook, arena, pool);
    check_weights(*matrix, reinterpret_cast<const float*>(floats.data()), tolerance);
    check_products(kernels, matrix);
    for (const KVFormat& kv_format : kernels.kv_formats) check_tree(kernels, matrix, kv_format);
  };
  const std::string name = format.name, stem = folder + "/" + name, floats = read_file(folder + "/float32.floats");
  const Encoding own = name == "bfloat16"  ? Encoding::bfloat16
                       : name == "float16" ? Encoding::float16
                       : name == "float32" ? Encoding::float32
                                           : Encoding::blocks;
  if (format.accepts(own)) check(read_file(stem + ".blocks"), own, read_file(stem + ".floats"), 0);
  if (own == Encoding::blocks && format.accepts(Encoding::float32)) check(floats, Encoding::float32, floats, 0.1f);
}

}  // namespace

int main(int, char** arguments) {
  for (const Kernels* kernels : usable_kernels()) {
    expect(enable(*kernels), "it is not allowed");
    for (const WeightFormat& format : kernels->formats) {
      subject = std::string(kernels->name) + " " + format.name;
      check_format(*kernels, format, arguments[1]);
    }
    printf("%s: %zu formats\n", kernels->name, kernels->formats.size);
  }
  return failures > 0;
}
