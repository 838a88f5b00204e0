// Operations that mix the columns of one row.
#pragma once

#include "isa/simd.h"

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

void rope(const float* x, const float* rotation, int width, int head_dim, int half, float* out) {
  const float *cosines = rotation, *sines = rotation + half;
  for (int start = 0; start < width; start += head_dim, x += head_dim, out += head_dim) {
    for (int i = 0; i < half; i++) out[i] = x[i] * cosines[i] - x[half + i] * sines[i];
    for (int i = 0; i < half; i++) out[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
    for (int i = 2 * half; i < head_dim; i++) out[i] = x[i];
  }
}

double log_sum_exp(const float* x, int width, float* peaks, float* entropy) {
  const int whole = width / kPanel;
  float tail[kPanel];
  for (int i = 0; i < kPanel; i++) tail[i] = whole * kPanel + i < width ? x[whole * kPanel + i] : -kInfinity;
  auto block = [&](int index) { return index < whole ? x + index * kPanel : tail; };
  float peak = -kInfinity;
  for (int index = 0; index < ceil_div(width, kPanel); index++) {
    Floats lanes = splat(-kInfinity);
    UNROLL for (int i = 0; i < kPanel; i += kLanes) lanes = greater(load(block(index) + i), lanes);
    peaks[index] = max_lanes(lanes);
    peak = greater(peaks[index], peak);
  }
  constexpr int kRun = 16;  // blocks that are summed in float32; over more, the small weights would be lost
  const int blocks = ceil_div(width, kPanel);
  double total = 0;
  Floats moments{};
  for (int first = 0; first < blocks; first += kRun) {
    Floats totals{};
    for (int index = first; index < lesser(first + kRun, blocks); index++) {
      if (peaks[index] < peak - 30) continue;  // a million such weights add up to less than the rounding
      Floats below[kPanel / kLanes], weights[kPanel / kLanes];
      UNROLL for (int v = 0; v < kPanel / kLanes; v++) weights[v] = below[v] = load(block(index) + v * kLanes) - peak;
      exponentials(weights);
      UNROLL for (int v = 0; v < kPanel / kLanes; v++) {
        totals += weights[v];
        moments = multiply_add(weights[v], greater(below[v], splat(-100)), moments);  // 0 * -inf would be NaN
      }
    }
    total += sum_lanes(totals);
  }
  *entropy = __builtin_log(total) - sum_lanes(moments) / total;
  return peak + __builtin_log(total);
}

}  // namespace
}  // namespace draftwood
