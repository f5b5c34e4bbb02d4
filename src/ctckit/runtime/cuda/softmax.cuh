// The shift and the sum of a softmax, from one read of a row by a group of GROUP lanes, UNROLL loads at a time.
// Loads are of single elements, so the order of the sum does not depend on the row's alignment.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int TILE = GROUP * UNROLL;

// Issues every load before the first is used. Past `count` the values are -inf.
DEVICE void load_tile(Real (&values)[UNROLL], const Score* row, int first, int count) {
  Score raw[UNROLL], absent = narrow(-infinity());
#pragma unroll
  for (int i = 0; i < UNROLL; i++) raw[i] = first + i * GROUP < count ? (row + first)[i * GROUP] : absent;
#pragma unroll
  for (int i = 0; i < UNROLL; i++) values[i] = widen(raw[i]);
}

// The sum is NaN if a score is NaN or +inf, and 0 if all are -inf.
struct Softmax {
  Real top = -infinity(), sum = 0;

  DEVICE Real shift() const { return top == -infinity() ? 0 : top; }
  DEVICE Real reciprocal_sum() const { return sum == 0 ? 1 : 1 / sum; }

  DEVICE void raise_to(Real new_top) {
    Real old_top = top;
    top = new_top;
    sum *= exponential(old_top - shift());
  }

  template <int COUNT>
  DEVICE void add(const Real (&values)[COUNT]) {
    Real new_top = top;
#pragma unroll
    for (int i = 0; i < COUNT; i++) new_top = fmax(new_top, values[i]);
    raise_to(new_top);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sum += exponential(values[i] - shift());
  }

  DEVICE void join_lanes() {
    Real new_top = top;
#pragma unroll
    for (int distance = GROUP / 2; distance > 0; distance /= 2)
      new_top = fmax(new_top, __shfl_xor_sync(ALL_LANES, new_top, distance));
    raise_to(new_top);
    sum = sum_over_lanes<GROUP>(sum);
  }
};
