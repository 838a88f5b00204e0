// Recurrent layers. Prefill, plain decoding and trees all take the same step for each token, so they give the same
// bits.
//
// A strip of the state stays in the L1 cache while all of a sequence's steps run on it.
#pragma once

#include "isa/simd.h"

namespace draftwood {
namespace {

constexpr int kStripVectors = kPanel / kLanes;

// Calls step(row, record, source, target) for each of the sequence's steps. Record and target may be null.
template <class Step>
INLINE void walk_strip(const Recurrence& job, int strip, size_t strip_size, const Step& step) {
  auto state = [&](int index) -> float* {
    if (index < 0) return nullptr;
    return index < job.state_count ? job.states[index] + job.state_offset + strip * strip_size
                                   : job.scratch + (index - job.state_count) * strip_size;
  };
  for (const StateStep* each = job.steps; each < job.steps + job.step_count; each++) {
    float* record = each->record < 0 ? nullptr : job.records + each->record * job.record_stride + job.record_offset;
    step(each->row, record, state(each->source), state(each->target));
  }
}

void convolve(const Recurrence& job, const Convolution& layer) {
  const int history = layer.width - 1;
  for (int strip = 0; strip < layer.strips; strip++) {
    const float* taps = layer.weights + strip * (layer.width + 1) * kPanel;
    walk_strip(job, strip, history * kPanel, [&](int row, float* record, const float* source, float* target) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const int column = strip * kPanel + i;
        const Floats input = load(row < 0 ? record + column : layer.x.data + row * layer.x.stride + column);
        Floats sum = load(taps + layer.width * kPanel + i);
        for (int tap = 0; tap < layer.width; tap++) {
          const Floats value = tap < history ? load(source + tap * kPanel + i) : input;
          sum = multiply_add(load(taps + tap * kPanel + i), value, sum);
          if (target && tap) store(target + (tap - 1) * kPanel + i, value);
        }
        if (row < 0) continue;
        store(layer.out.data + row * layer.out.stride + column, sum);
        if (record) store(record + column, input);
      }
    });
  }
}

// Adds up terms in two chains, of the even and the odd ones, which hides the multiply-add's latency.
template <class Term>
INLINE void sum_over_keys(int key_dim, Floats* totals, const Term& add) {
  Floats even[kStripVectors] = {}, odd[kStripVectors] = {};
  int i = 0;
  for (; i + 1 < key_dim; i += 2) {
    UNROLL for (int v = 0; v < kStripVectors; v++) add(i, v, even[v]);
    UNROLL for (int v = 0; v < kStripVectors; v++) add(i + 1, v, odd[v]);
  }
  UNROLL for (int v = 0; v < kStripVectors; v++) {
    if (i < key_dim) add(i, v, even[v]);
    totals[v] = even[v] + odd[v];
  }
}

// target = decay * source + key * update. With `Reads`, `read` becomes the product of the query and that new state.
template <bool Writes, bool Reads>
INLINE void update_state(int key_dim, float decay, const float* key, const Floats* update, const float* query,
                         const float* source, float* target, Floats* read) {
  sum_over_keys(
      key_dim, read, [&](int i, int v, Floats& sum) __attribute__((always_inline)) {
        const Floats state = multiply_add(splat(key[i]), update[v], load(source + i * kPanel + v * kLanes) * decay);
        if (Writes) store(target + i * kPanel + v * kLanes, state);
        if (Reads) sum = multiply_add(splat(query[i]), state, sum);
      });
}

INLINE float time_step(const DeltaRule& head, int row) {
  const float x = head.decay_inputs.data[row * head.decay_inputs.stride] + head.decay_bias;
  return x > 20 ? x : __builtin_log1pf(__builtin_expf(x));
}

void delta_rule(const Recurrence& job, const DeltaRule& head) {
  const int key_dim = head.key_dim, key_at = padded(head.value_dim);
  for (int column = 0; column < head.value_dim; column += kPanel) {
    const size_t bytes = lesser(kPanel, head.value_dim - column) * sizeof(float);
    walk_strip(job, column / kPanel, key_dim * kPanel, [&](int row, float* record, const float* source, float* target) {
      Floats update[kStripVectors], read[kStripVectors];
      if (row < 0) {
        memcpy(update, record + column, sizeof update);
        const float* key = record + key_at;
        return update_state<true, false>(key_dim, key[key_dim], key, update, nullptr, source, target, read);
      }
      const float *key = head.keys.data + row * head.keys.stride,
                  *query = head.queries.data + row * head.queries.stride;
      const float time = time_step(head, row), log_decay = -head.decay_rate * time;
      const float decay = log_decay < -40 ? 0 : __builtin_expf(log_decay);  // subnormal products would be slow
      float values[kPanel] = {};
      memcpy(values, head.values.data + row * head.values.stride + column, bytes);
      if (head.corrects) {
        const float beta = 1 / (1 + __builtin_expf(-head.beta_inputs.data[row * head.beta_inputs.stride]));
        sum_over_keys(
            key_dim, read, [&](int i, int v, Floats& sum) __attribute__((always_inline)) {
              sum = multiply_add(splat(key[i]), load(source + i * kPanel + v * kLanes), sum);
            });
        UNROLL for (int v = 0; v < kStripVectors; v++) update[v] = (load(values + v * kLanes) - read[v] * decay) * beta;
      } else {
        UNROLL for (int v = 0; v < kStripVectors; v++) update[v] = load(values + v * kLanes) * time;
      }
      target ? update_state<true, true>(key_dim, decay, key, update, query, source, target, read)
             : update_state<false, true>(key_dim, decay, key, update, query, source, target, read);
      UNROLL for (int v = 0; v < kStripVectors; v++) store(values + v * kLanes, read[v]);
      memcpy(head.out.data + row * head.out.stride + column, values, bytes);
      if (!record) return;
      UNROLL for (int v = 0; v < kStripVectors; v++) store(record + column + v * kLanes, update[v]);
      if (column) return;
      memcpy(record + key_at, key, key_dim * sizeof(float));
      record[key_at + key_dim] = decay;
    });
  }
}

}  // namespace
}  // namespace draftwood
