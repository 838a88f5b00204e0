// A mixture of experts. The rows are grouped by expert, so that a pass reads each expert that it uses once.
// A row's results are summed from its best expert down, whatever the other rows chose.
#include <cmath>
#include <numeric>
#include <tuple>

#include "runtime/pass.h"

namespace draftwood {
namespace {

// A row and one of the experts that it is routed to.
struct Choice {
  int expert, row;
  float weight;
  int place;  // its index once all choices are sorted by expert
};

// The run of sorted choices that go to one expert.
struct Group {
  int expert, first, size;
};

// Only the experts of the groups with the highest sum of their two best keys can be chosen.
void drop_weak_groups(const Router& router, std::vector<float>& keys) {
  const size_t size = keys.size() / router.groups;
  std::vector<float> sums;
  for (auto group = keys.begin(); group != keys.end(); group += size) {
    float best = -INFINITY, second = -INFINITY;
    for (auto key = group; key != group + size; key++) {
      second = std::max(second, std::min(best, *key));
      best = std::max(best, *key);
    }
    sums.push_back(size > 1 ? best + second : best);
  }
  for (int group = 0; group < router.groups; group++) {
    int better = 0;
    for (int other = 0; other < router.groups; other++) {
      better += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
    }
    if (better >= router.top_groups) std::fill_n(keys.begin() + group * size, size, -INFINITY);
  }
}

}  // namespace

// The lower index wins a tie. Ids are stored as floats, like every value.
void Pass::route(const Node& node, int index) const {
  const Router& router = node.router;
  const int count = width(node.inputs[0]), top_k = router.top_k;
  const float* logits = row(node.inputs[0], index);
  float *ids = row(node.outputs[0], index), *weights = row(node.outputs[1], index);
  auto sigmoid = [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); };
  std::vector<float> keys(logits, logits + count);
  for (size_t expert = 0; expert < router.bias.size(); expert++) keys[expert] = sigmoid(expert) + router.bias[expert];
  if (router.top_groups < router.groups) drop_weak_groups(router, keys);
  for (int expert = 0; expert < count; expert++) {  // `weights` holds the keys of those chosen so far
    const float key = keys[expert];
    int rank = std::min(expert, top_k);
    for (; rank > 0 && key > weights[rank - 1]; rank--) {
      if (rank < top_k) std::tie(ids[rank], weights[rank]) = std::pair(ids[rank - 1], weights[rank - 1]);
    }
    if (rank < top_k) std::tie(ids[rank], weights[rank]) = std::pair(float(expert), key);
  }
  const float peak = logits[int(ids[0])];
  auto score = [&](int expert) { return router.sigmoid ? sigmoid(expert) : std::exp(logits[expert] - peak); };
  const int summed = router.normalize ? top_k : router.sigmoid ? 0 : count;
  float total = summed ? 0 : 1;
  for (int i = 0; i < summed; i++) total += score(router.normalize ? int(ids[i]) : i);
  for (int rank = 0; rank < top_k; rank++)
    weights[rank] = score(int(ids[rank])) / total * router.scales[int(ids[rank])];
}

void Pass::experts(const Node& node) {
  const int x = node.inputs[0], count = rows(x), top_k = width(node.inputs[1]), hidden = width(x);
  const int inner = node.matrices[0]->outputs;
  const bool gated = node.function->operands == 2;
  if (!count) return;
  require(int64_t(count) * top_k < (1 << 26), "too many rows");
  std::vector<Choice> choices;
  for (int index = 0; index < count; index++) {
    for (int rank = 0; rank < top_k; rank++) {
      const float id = row(node.inputs[1], index)[rank];
      require(id >= 0 && id < node.matrices.size() / (2 + gated), "expert id out of range");
      choices.push_back({int(id), index, row(node.inputs[2], index)[rank], 0});
    }
  }

  const int places = int(choices.size());
  std::vector<int> order(places), group_of(places);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return choices[a].expert < choices[b].expert; });
  std::vector<Group> groups;
  for (int place = 0; place < places; place++) {
    Choice& choice = choices[order[place]];
    if (groups.empty() || groups.back().expert != choice.expert || groups.back().size == kMaxMatmulRows) {
      groups.push_back({choice.expert, place, 0});
    }
    groups.back().size++;
    choice.place = place;
    group_of[place] = int(groups.size()) - 1;
  }

  // By matrix of an expert (gate, up, down): its packed inputs and its outputs, with a row for each place.
  // An expert with no gate has its up in the first place, and leaves the second unused.
  const size_t in_strides[] = {size_t(padded(hidden)), size_t(padded(hidden)), size_t(padded(inner))};
  const size_t out_strides[] = {size_t(padded(inner)), size_t(padded(inner)), size_t(padded(hidden))};
  float *inputs[3], *outputs[3], *next = workspace_.experts.reserve(3 * places * (in_strides[0] + out_strides[0]));
  for (int which = 0; which < 3; which++) {
    inputs[which] = next;
    outputs[which] = inputs[which] + places * in_strides[which];
    next = outputs[which] + places * out_strides[which];
  }
  auto matrix = [&](const Group& group, int which) -> const Matrix& {
    return *node.matrices[gated ? 3 * group.expert + which : 2 * group.expert + which / 2];
  };
  auto packed = [&](const Group& group, int which) {
    const bool shared = which == 1 && matrix(group, 1).format.pack_input == matrix(group, 0).format.pack_input;
    return inputs[shared ? 0 : which] + group.first * in_strides[which];
  };
  auto pack = [&](int place, int which, const float* values) {
    const Group& group = groups[group_of[place]];
    if (which == 1 && packed(group, 1) == packed(group, 0)) return;
    const Matrix& each = matrix(group, which);
    each.format.pack_input(values, each.inputs, place - group.first, group.size, packed(group, which));
  };
  auto multiply_all = [&](std::initializer_list<int> matrices) {
    std::vector<PanelProduct> products;
    for (const Group& group : groups) {
      for (int which : matrices) {
        const Matrix& each = matrix(group, which);
        for (int panel = 0; panel < each.panels(); panel += each.panels_per_task()) {
          products.push_back({&each, panel, std::min(each.panels_per_task(), each.panels() - panel),
                              packed(group, which), group.size,
                              outputs[which] + group.first * out_strides[which] + panel * kPanel, out_strides[which]});
        }
      }
    }
    multiply(products, pool_);
  };

  for_rows(places, hidden, [&](int place) {
    for (int which : {0, 1}) pack(place, which, row(x, choices[order[place]].row));
  });
  gated ? multiply_all({0, 1}) : multiply_all({0});
  for_rows(places, inner, [&](int place) {
    float* gate = outputs[0] + place * out_strides[0];
    const float* operands[] = {gate, outputs[1] + place * out_strides[1]};
    node.function->run(operands, inner, gate);
    pack(place, 2, gate);
  });
  multiply_all({2});
  for_rows(count, hidden * top_k, [&](int index) {
    float* __restrict out = row(node.outputs[0], index);
    std::fill_n(out, hidden, 0.f);
    for (int rank = 0; rank < top_k; rank++) {
      const Choice choice = choices[index * top_k + rank];
      const float* result = outputs[2] + choice.place * out_strides[2];
      for (int i = 0; i < hidden; i++) out[i] += choice.weight * result[i];
    }
  });
}

}  // namespace draftwood
