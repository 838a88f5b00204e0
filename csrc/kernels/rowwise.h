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

void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load(a + i) + load(b + i));
}

void swiglu(const float* gate, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load(gate + i);
    store(out + i, x / (1 + exponential(-x)) * load(up + i));
  }
}

float log_sum_exp(const float* x, int width, float* peaks) {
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
  Floats totals{};
  for (int index = 0; index < blocks(width); index++) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) totals += exponential(load(block(index) + i) - peak);
  }
  return peak + __builtin_logf(sum_lanes(totals));
}

}  // namespace
}  // namespace draftwood
