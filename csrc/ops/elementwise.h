// The element-wise operations. `draftwood.backends.torch.ops.ELEMENTWISE` has the same table for PyTorch.
#pragma once

#include "isa/simd.h"

namespace draftwood {
namespace {

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// Each function takes one vector from each operand.
INLINE Floats add(const Floats* x) { return x[0] + x[1]; }
INLINE Floats silu(const Floats* x) { return x[0] / (1 + exponential(-x[0])); }
INLINE Floats swiglu(const Floats* x) { return silu(x) * x[1]; }
INLINE Floats multiply(const Floats* x) { return x[0] * x[1]; }
INLINE Floats sigmoid_gate(const Floats* x) { return sigmoid(x[0]) * x[1] + nan_unless_finite(x[0]); }
INLINE Floats tanh(const Floats* x) { return 2 * sigmoid(2 * x[0]) - 1 + nan_unless_finite(x[0]); }

INLINE Floats geglu(const Floats* x) {
  return x[0] * sigmoid(1.5957691216f * (x[0] + 0.044715f * x[0] * x[0] * x[0])) * x[1];
}

// gpt-oss's, which bounds both operands.
INLINE Floats clamped_swiglu(const Floats* x) {
  const Floats gate = lesser(splat(7), x[0]), up = lesser(splat(7), greater(splat(-7), x[1]));
  return gate * sigmoid(1.702f * gate) * (up + 1);
}

INLINE Floats relu2(const Floats* x) { return greater(Floats{}, x[0]) * x[0]; }

// Qwen4's.
INLINE Floats signed_sqrt(const Floats* x) {
  Floats roots = greater(splat(1e-6f), magnitude(x[0]));
  for (int lane = 0; lane < kLanes; lane++) roots[lane] = __builtin_sqrtf(roots[lane]);
  return x[0] > 0 ? roots : x[0] < 0 ? -roots : x[0];
}

INLINE Floats gru(const Floats* x) {
  const Floats reset = sigmoid(x[0] + x[3]), update = sigmoid(x[1] + x[4]);
  const Floats candidate = 2 * sigmoid(2 * (x[2] + reset * x[5])) - 1;  // tanh
  return candidate + update * (x[6] - candidate);
}

template <Floats (*Function)(const Floats*), int Operands>
void map_row(const float* const* operands, int width, float* out) {
  static_assert(Operands <= kMaxOperands);
  for (int i = 0; i < width; i += kLanes) {
    Floats x[Operands];
    UNROLL for (int operand = 0; operand < Operands; operand++) x[operand] = load(operands[operand] + i);
    store(out + i, Function(x));
  }
}

template <Floats (*Function)(const Floats*), int Operands>
constexpr Elementwise entry(const char* name) {
  return {name, Operands, map_row<Function, Operands>};
}

constexpr Elementwise kElementwise[] = {
    entry<add, 2>("add"),
    entry<silu, 1>("silu"),
    entry<swiglu, 2>("swiglu"),
    entry<multiply, 2>("multiply"),
    entry<sigmoid_gate, 2>("sigmoid_gate"),
    entry<tanh, 1>("tanh"),
    entry<geglu, 2>("geglu"),
    entry<clamped_swiglu, 2>("clamped_swiglu"),
    entry<relu2, 1>("relu2"),
    entry<signed_sqrt, 1>("signed_sqrt"),
    entry<gru, 7>("gru"),
};

}  // namespace
}  // namespace draftwood
