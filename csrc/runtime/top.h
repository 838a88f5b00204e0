// A row's most likely tokens.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "isa/kernels.h"

namespace draftwood {

// Writes the `count` best of log_softmax(logits), best first; the lower id wins a tie.
// `peaks` has room for ceil_div(width, kPanel) floats and `heap` for `count` entries.
inline void top_logprobs(const Kernels& kernels, const float* logits, int width, int count, float* peaks,
                         std::pair<float, int>* heap, int64_t* tokens, float* logprobs, float* entropy) {
  const float normalizer = kernels.log_sum_exp(logits, width, peaks, entropy);
  auto better = [](const auto& a, const auto& b) {
    return a.first > b.first || (a.first == b.first && a.second < b.second);
  };
  std::fill_n(heap, count, std::pair(-INFINITY, 0));  // the worst entry is on top
  for (int block = 0; block < ceil_div(width, kPanel); block++) {
    if (!(peaks[block] > heap[0].first)) continue;
    for (int token = block * kPanel; token < std::min(width, (block + 1) * kPanel); token++) {
      if (!(logits[token] > heap[0].first)) continue;
      std::pop_heap(heap, heap + count, better);
      heap[count - 1] = {logits[token], token};
      std::push_heap(heap, heap + count, better);
    }
  }
  std::sort_heap(heap, heap + count, better);
  for (int rank = 0; rank < count; rank++) {
    const float logprob = heap[rank].first - normalizer;
    tokens[rank] = heap[rank].second;
    logprobs[rank] = std::isnan(logprob) ? -INFINITY : std::min(logprob, 0.f);
  }
}

}  // namespace draftwood
