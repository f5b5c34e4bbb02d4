// Probabilities held as a mantissa and an integer power of two, which cannot underflow and add without a logarithm.
#pragma once
#include "runtime/cuda/common.cuh"

using Exponent = Either<DOUBLE, i64, int>::Type;
constexpr int FRACTION_BITS = DOUBLE ? 52 : 23, EXPONENT_BIAS = DOUBLE ? 1023 : 127;
constexpr Exponent ZERO = -(1 << 29);  // the exponent of probability 0; anything under half of it counts as 0 too
constexpr Real LOWEST_SCORE = -2.9e6;  // a class further below its frame's best has probability 0
constexpr double LN_2 = 0.69314718055994530942;

struct alignas(2 * sizeof(Real)) Value {
  Real mantissa;
  Exponent exponent;
};

DEVICE Value zero() { return {1, ZERO}; }

DEVICE Real times_power_of_two(Real mantissa, Exponent power) {
  return bit_cast<Real>(bit_cast<Exponent>(mantissa) + power * ((Exponent)1 << FRACTION_BITS));
}

// The floor keeps the number normal, and is so low that it vanishes in any sum.
DEVICE Real shrunk(Real mantissa, Exponent power) {
  return times_power_of_two(mantissa, max(power, (Exponent)(DOUBLE ? -200 : -90)));
}

DEVICE Value operator+(Value a, Value b) {
  Exponent exponent = max(a.exponent, b.exponent);
  return {shrunk(a.mantissa, a.exponent - exponent) + shrunk(b.mantissa, b.exponent - exponent), exponent};
}

DEVICE Value operator*(Value a, Value b) { return {a.mantissa * b.mantissa, max(a.exponent + b.exponent, ZERO)}; }

// Brings the mantissa back to [1, 2). This is exact, so results do not depend on when it is done.
DEVICE Value normalized(Value a) {
  Exponent excess = (bit_cast<Exponent>(a.mantissa) >> FRACTION_BITS) - EXPONENT_BIAS;
  return {times_power_of_two(a.mantissa, -excess), max(a.exponent + excess, ZERO)};
}

// exp(x), which is 0 for NaN.
DEVICE Value value_of_log(double x) {
  if (!(x > ZERO / 2 * LN_2)) return zero();
  double power = rint(x * (1 / LN_2));
  return {exponential((Real)fma(power, -LN_2, x)), (Exponent)power};
}

DEVICE bool is_zero(Value a) { return a.exponent < ZERO / 2; }
