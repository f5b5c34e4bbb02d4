// The cells' activation functions, numbered as in layer.py.
// TENSOR_CORE_GRADE allows the hardware's tanh, which is as exact as the products then are.
#pragma once
#include "runtime/cuda/common.cuh"

enum Activation { SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID, CLAMPED_SIGMOID };

template <int KIND>
DEVICE Real activate(Real x) {
  if (KIND == RELU) return x < 0 ? 0 : x;
  if (KIND == LINEAR) return x;
  if (KIND == HARD_SIGMOID) return x<(Real)-2.5 ? 0 : x>(Real) 2.5 ? 1 : fma(x, (Real)0.2, (Real)0.5);
  if (KIND == CLAMPED_SIGMOID) x = x < -40 ? -40 : (13 < x ? 13 : x);
  if constexpr (TENSOR_CORE_GRADE) return KIND == TANH ? fast_tanh(x) : fma(fast_tanh(0.5f * x), 0.5f, 0.5f);
  else if constexpr (DOUBLE) return KIND == TANH ? tanh(x) : 1 / (1 + exp(-x));
  else return KIND == TANH ? tanh(x) : fast_reciprocal(1 + exp(-x));
}

// The derivative, from the activation's output.
template <int KIND>
DEVICE Real slope(Real y) {
  if (KIND == SIGMOID || KIND == CLAMPED_SIGMOID) return fma(-y, y, y);
  if (KIND == TANH) return fma(-y, y, (Real)1);
  if (KIND == RELU) return y > 0;
  if (KIND == HARD_SIGMOID) return y > 0 && y < 1 ? (Real)0.2 : 0;
  return 1;
}
