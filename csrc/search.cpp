// The two steps of `auto`'s search that run at every level. On arrays this small, NumPy's time is all overhead.
//
// They mirror `draftwood.core.calibrated_scores` and `GainRule.frontier`, which document them and which a GPU runs.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "runtime/memory.h"

namespace nb = nanobind;

namespace draftwood {
namespace {

using Numbers = std::vector<double>;

// A NumPy array, with checked indices. As in broadcasting, an axis of length 1 stands for any index.
template <class Element, size_t Axes>
struct View {
  nb::ndarray<Element, nb::ndim<Axes>, nb::device::cpu> array;

  explicit View(nb::handle given) : array(nb::cast<decltype(array)>(given, std::is_const_v<Element>)) {}
  size_t size(size_t axis = Axes - 1) const { return array.shape(axis); }
  template <class... Indices>
  Element& operator()(Indices... indices) const {
    int64_t offset = 0;
    size_t axis = 0;
    for (size_t index : {size_t(indices)...}) {
      require(index < size(axis) || size(axis) == 1, "the arrays of a level differ in shape");
      offset += size(axis) == 1 ? 0 : index * array.stride(axis);
      axis++;
    }
    return array.data()[offset];
  }
};

template <class Element>
nb::object to_numpy(std::vector<Element>& values, std::initializer_list<size_t> shape) {
  return nb::ndarray<nb::numpy, Element>(values.data(), shape).cast(nb::rv_policy::copy);
}

size_t depth_of(nb::handle beam) { return nb::list(beam.attr("levels")).size(); }
double sum(const Numbers& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double largest(const Numbers& values) { return *std::max_element(values.begin(), values.end()); }
void sort_descending(Numbers& values) { std::sort(values.begin(), values.end(), std::greater<>()); }

struct NgramDrafts {
  View<const int64_t, 2> tokens;
  View<const double, 3> weights;
  View<double, 2> probs, drafted;
  View<int64_t, 2> columns;

  // Those of the beam, if it has any, with their nodes in the newest level found.
  static std::optional<NgramDrafts> follow(nb::handle beam) {
    const nb::object inputs = beam.attr("inputs");
    if (!nb::hasattr(inputs, "ngram_tokens")) return {};
    NgramDrafts drafts{decltype(tokens)(inputs.attr("ngram_tokens")), decltype(weights)(inputs.attr("ngram_weights")),
                       decltype(probs)(inputs.attr("ngram_probs")), decltype(drafted)(inputs.attr("ngram_drafted")),
                       decltype(columns)(inputs.attr("ngram_columns"))};
    if (const size_t depth = depth_of(beam)) drafts.find_in(beam.attr("levels")[depth - 1], depth);
    return drafts;
  }

  void find_in(nb::handle level, size_t depth) const {
    const View<const int64_t, 2> nodes(level.attr("tokens")), parents(level.attr("parents"));
    const View<const double, 2> scores(level.attr("scores"));
    for (size_t row = 0; row < nodes.size(0); row++) {
      columns(row, depth) = -1;
      for (size_t node = 0; node < nodes.size(); node++) {
        if (nodes(row, node) == tokens(row, depth - 1) && parents(row, node) == columns(row, depth - 1) &&
            scores(row, node) > -INFINITY) {
          columns(row, depth) = node;
        }
      }
    }
  }

  void append_tails(Numbers& path_probs) const {
    for (size_t row = 0; row < probs.size(0); row++) {
      size_t shared = 0;
      for (size_t depth = 1; depth < columns.size(); depth++) shared += columns(row, depth) >= 0;
      double prob = 1;
      for (size_t depth = 0; depth < probs.size() && (prob *= probs(row, depth)) > 0; depth++) {
        if (depth >= shared) path_probs.push_back(prob);
      }
    }
  }
};

// A request's settings, and the noise of one node's children.
struct Sampling {
  double temperature, top_k, top_p, min_p;
  Numbers noise;
};

void add_gumbel_bonus(const Sampling& sampling, Numbers& scores) {
  const double peak = largest(scores);
  Numbers weights;
  for (double score : scores) weights.push_back(std::exp((score - peak) / std::max(sampling.temperature, 1e-9)));
  double before = 0;
  const double kept = sampling.top_p * sum(weights);
  for (size_t child = 0; child < scores.size(); before += weights[child++]) {
    const double noise = child < sampling.noise.size() ? sampling.noise[child] : 1;
    const bool dropped = before > kept || weights[child] < sampling.min_p || child >= sampling.top_k;
    scores[child] += sampling.temperature * (dropped ? std::min(noise, 0.0) - 1 : noise);
  }
}

Numbers confidence_of(Numbers scores, const std::optional<Sampling>& sampling, double error_scale) {
  double listed = 0, least = 0;
  for (double logprob : scores) {
    listed += std::exp(logprob);
    if (std::exp(logprob) > 0) least = std::min(least, logprob);
  }
  const double spread = std::max(sampling ? sampling->temperature : 0, error_scale);
  scores.push_back(least + spread * (std::log(std::max(1 - listed, 1e-9)) - least));
  if (sampling) add_gumbel_bonus(*sampling, scores);
  const double peak = largest(scores);
  for (double& score : scores) score = std::exp((score - peak) / error_scale);
  const double total = sum(scores);
  scores.pop_back();
  for (double& score : scores) score = score / total > 0 ? score / total : 0;
  return scores;
}

template <class IsDrafted>
void merge_ngram(const NgramDrafts& ngrams, size_t row, size_t depth, double max_prob, const IsDrafted& is_drafted,
                 Numbers& probs) {
  double drafted = 0;
  for (size_t child = 0; child < probs.size(); child++) drafted += is_drafted(child) * probs[child];
  const double clipped = std::clamp(drafted, 1 - max_prob, max_prob);
  const double log_odds =
      ngrams.weights(row, depth, 0) + ngrams.weights(row, depth, 1) * std::log(clipped / (1 - clipped));
  const double merged =
      std::min(std::max(1 / (1 + std::exp(-log_odds)), ngrams.weights(row, depth, 2) * drafted), max_prob);
  ngrams.probs(row, depth) = merged;
  ngrams.drafted(row, depth) = drafted;
  for (size_t child = 0; child < probs.size(); child++) {
    probs[child] *= is_drafted(child) ? merged / std::max(drafted, 1e-30) : (1 - merged) / std::max(1 - drafted, 1e-9);
  }
}

nb::object calibrated_scores(nb::handle beam, nb::handle children, nb::handle expanded_nodes, nb::handle gumbel_noise,
                             double error_scale, double max_prob, double max_total) {
  const nb::object inputs = beam.attr("inputs");
  const View<const int64_t, 3> tokens(children.attr("tokens"));
  const View<const double, 3> logprobs(children.attr("logprobs"));
  const View<const bool, 2> expanded(expanded_nodes);
  const View<const double, 2> ratios(inputs.attr("ratios"));
  const View<const double, 1> edges(inputs.attr("bin_edges"));
  std::optional<View<const double, 3>> noise;
  std::optional<View<const double, 2>> settings;
  if (!gumbel_noise.is_none()) noise.emplace(gumbel_noise), settings.emplace(inputs.attr("sampling"));
  const auto ngrams = NgramDrafts::follow(beam);
  const size_t depth = depth_of(beam), count = logprobs.size();

  Numbers all_scores, all_confidence;
  for (size_t row = 0; row < expanded.size(0); row++) {
    for (size_t node = 0; node < expanded.size(); node++) {
      Numbers probs(count);
      for (size_t child = 0; child < count; child++) probs[child] = logprobs(row, node, child);
      std::optional<Sampling> sampling;
      if (settings) {
        sampling = {(*settings)(row, 0), (*settings)(row, 1), (*settings)(row, 2), (*settings)(row, 3), {}};
        for (size_t child = 0; child < count; child++) sampling->noise.push_back((*noise)(row, node, child));
      }
      probs = confidence_of(std::move(probs), sampling, error_scale);
      all_confidence.insert(all_confidence.end(), probs.begin(), probs.end());
      for (double& prob : probs) {
        size_t bin = 0;
        while (bin < edges.size() && edges(bin) < prob) bin++;
        prob *= ratios(row, bin);
      }
      const double excess = std::max(sum(probs) / max_total, 1.0);
      for (double& prob : probs) prob /= excess;
      if (ngrams && ngrams->columns(row, depth) == int64_t(node) && expanded(row, node) &&
          ngrams->tokens(row, depth) >= 0) {
        auto is_drafted = [&](size_t child) { return tokens(row, node, child) == ngrams->tokens(row, depth); };
        merge_ngram(*ngrams, row, depth, max_prob, is_drafted, probs);
      }
      for (double prob : probs) all_scores.push_back(std::log(std::min(prob, 1.0)));
    }
  }
  const std::initializer_list<size_t> shape{expanded.size(0), expanded.size(), count};
  return nb::make_tuple(to_numpy(all_scores, shape), to_numpy(all_confidence, shape));
}

struct BestTree {
  double gain = 0, least_prob = INFINITY;
};

BestTree best_tree(Numbers path_probs, const View<const double, 1>& row_prices) {
  sort_descending(path_probs);
  BestTree best;
  double tokens = 0;
  for (size_t size = 1; size <= path_probs.size() && size < row_prices.size() && path_probs[size - 1] > 0; size++) {
    tokens += path_probs[size - 1];
    if (tokens - row_prices(size) > best.gain) best = {tokens - row_prices(size), path_probs[size - 1]};
  }
  return best;
}

bool expansion_pays(const Numbers& known, const Numbers& parents, const View<const double, 1>& rates, double price,
                    int64_t left, int64_t most, const View<const double, 1>& row_prices) {
  const double gain = best_tree(known, row_prices).gain;
  for (int64_t levels : {int64_t(1), int64_t(4), left}) {
    if (levels > left) continue;
    Numbers nodes = known;
    for (int64_t depth = 0; depth < std::min(levels, most); depth++) {
      const double decay = std::pow(rates(0), depth);
      for (double parent : parents)
        nodes.insert(nodes.end(), {decay * (rates(0) * parent), decay * (rates(1) * parent)});
    }
    if (best_tree(std::move(nodes), row_prices).gain - price * levels > gain) return true;
  }
  return false;
}

nb::object gain_frontier(nb::handle beam, int64_t most, double optimistic_rate) {
  const nb::object inputs = beam.attr("inputs");
  const int64_t depth = depth_of(beam), left = View<const int64_t, 1>(inputs.attr("depth"))(0) - depth;
  const View<const double, 2> newest(beam.attr("levels")[depth - 1].attr("scores")), scores(beam.attr("scores"));
  const View<const double, 1> row_prices(inputs.attr("row_prices")), level_prices(inputs.attr("level_prices")),
      rates(inputs.attr("rates"));
  std::optional<View<const bool, 2>> looked_ahead;
  if (!beam.attr("looked_ahead").is_none()) looked_ahead.emplace(beam.attr("looked_ahead"));

  Numbers known;
  struct Node {
    double prob;
    size_t row;
    bool free;
  };
  std::vector<Node> ranked;
  for (size_t row = 0; row < newest.size(0); row++) {
    for (size_t node = 0; node < scores.size(); node++) known.push_back(std::exp(scores(row, node)));
    for (size_t node = 0; node < newest.size(); node++) {
      const double prob = std::exp(newest(row, node));
      if (prob > 0) ranked.push_back({prob, row, looked_ahead && (*looked_ahead)(row, node)});
    }
  }
  known.erase(std::remove_if(known.begin(), known.end(), [](double prob) { return !(prob > 0); }), known.end());
  if (const auto ngrams = NgramDrafts::follow(beam)) ngrams->append_tails(known);
  std::stable_sort(ranked.begin(), ranked.end(), [](const Node& a, const Node& b) { return a.prob > b.prob; });

  std::vector<int64_t> widths(newest.size(0));
  Numbers estimate{0};
  if (!ranked.empty() && left > 0) {
    Numbers hoped = known, parents;
    for (const Node& node : ranked) hoped.push_back(node.prob * optimistic_rate);
    const double cut = best_tree(std::move(hoped), row_prices).least_prob;
    size_t count = 0, rows = 0, best_rows = 0;
    double tokens = 0, best_gain = -INFINITY;
    for (const Node& node : ranked) {
      if (node.prob * optimistic_rate < std::min(cut, ranked[0].prob * optimistic_rate)) break;
      parents.push_back(node.prob);
      rows += !node.free;
      tokens += node.prob * rates(0);
      if (const double gain = tokens - level_prices(rows); gain > best_gain || !count) {
        best_gain = gain, best_rows = rows, count = parents.size();
      }
    }
    parents.resize(count);
    if (best_rows ? expansion_pays(known, parents, rates, level_prices(best_rows), left, most, row_prices)
                  : ranked[0].prob >= cut * optimistic_rate) {
      for (const Node& node : ranked) widths[node.row] += node.prob >= parents.back();
      estimate[0] = level_prices(best_rows);
    }
  }
  return nb::make_tuple(to_numpy(widths, {widths.size()}), to_numpy(estimate, {1}));
}

}  // namespace

void bind_search(nb::module_ module) {
  using nb::arg;
  module.def("calibrated_scores", calibrated_scores, arg(), arg(), arg(), arg().none(), arg(), arg(), arg());
  module.def("gain_frontier", gain_frontier);
}

}  // namespace draftwood
