// Operations on one row.
#pragma once

#include "simd.h"

namespace draftwood {
namespace {

void rms_norm(const float* x, const float* weight, int width, float eps, float* out) {
  const int whole = width / kLanes * kLanes;
  Floats squares{};
  for (int i = 0; i < whole; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
  float total = sum_lanes(squares);
  for (int i = whole; i < width; i++) total += x[i] * x[i];
  const float scale = 1 / __builtin_sqrtf(total / width + eps);
  for (int i = 0; i < width; i++) out[i] = weight[i] * (x[i] * scale);
}

void center(const float* x, int width, float* out) {
  const int whole = width / kLanes * kLanes;
  Floats sums{};
  for (int i = 0; i < whole; i += kLanes) sums += load(x + i);
  float total = sum_lanes(sums);
  for (int i = whole; i < width; i++) total += x[i];
  const float mean = total / width;
  for (int i = 0; i < width; i++) out[i] = x[i] - mean;
}

void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load(a + i) + load(b + i));
}

void silu(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) / (1 + exponential(-load(x + i))));
}

void swiglu(const float* gate, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load(gate + i);
    store(out + i, x / (1 + exponential(-x)) * load(up + i));
  }
}

void gru(const float* const* gates, const float* state, int width, float* out) {
  auto sigmoid = [](Floats x) { return 1 / (1 + exponential(-x)); };
  for (int i = 0; i < width; i += kLanes) {
    const Floats reset = sigmoid(load(gates[0] + i) + load(gates[3] + i));
    const Floats update = sigmoid(load(gates[1] + i) + load(gates[4] + i));
    const Floats fresh = 2 * sigmoid(2 * (load(gates[2] + i) + reset * load(gates[5] + i))) - 1;  // tanh
    store(out + i, fresh + update * (load(state + i) - fresh));
  }
}

float log_sum_exp(const float* x, int width, float* peaks, float* entropy) {
  const int whole = width / kBlock;
  float tail[kBlock];
  for (int i = 0; i < kBlock; i++) tail[i] = whole * kBlock + i < width ? x[whole * kBlock + i] : -kInfinity;
  auto block = [&](int index) { return index < whole ? x + index * kBlock : tail; };
  float peak = -kInfinity;
  for (int index = 0; index < blocks(width); index++) {
    Floats lanes = splat(-kInfinity);
    UNROLL for (int i = 0; i < kBlock; i += kLanes) lanes = greater(load(block(index) + i), lanes);
    peaks[index] = max_lanes(lanes);
    peak = greater(peaks[index], peak);
  }
  Floats totals{}, moments{};
  for (int index = 0; index < blocks(width); index++) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Floats below = load(block(index) + i) - peak, weights = exponential(below);
      totals += weights;
      moments = multiply_add(weights, greater(below, splat(-100)), moments);  // not 0 times infinity
    }
  }
  const float total = sum_lanes(totals), log_total = __builtin_logf(total);
  *entropy = log_total - sum_lanes(moments) / total;
  return peak + log_total;
}

}  // namespace
}  // namespace draftwood
