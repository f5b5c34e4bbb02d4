// Types and small helpers for every kernel. No toolkit header is included, so NVRTC alone can compile them.
#pragma once
#include "runtime/cuda/ptx.cuh"

using i64 = long long;
using u64 = unsigned long long;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};
using float32 = float;
using float64 = double;

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;
template <bool first, class A, class B>
struct Either {
  using Type = A;
};
template <class A, class B>
struct Either<false, A, B> {
  using Type = B;
};

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Tensor cores cut TF32's spare bits off, so a value is rounded before they get it.
DEVICE unsigned tf32_bits(float value) {
  return value != value ? 0x7FC00000 : (bit_cast<unsigned>(value) + 0x1000) & ~0x1FFFu;
}

DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }

// The caller's lengths or labels, as they are: int64, or int32 if bit 0 of the address is set.
struct Integers {
  u64 address;
  DEVICE bool present() const { return address != 0; }
  DEVICE i64 operator[](i64 index) const {
    return address & 1 ? ((const int*)(address - 1))[index] : ((const i64*)address)[index];
  }
  // One load with no branch, for values that were checked elsewhere or are checked after being cut to 32 bits.
  DEVICE int low_word(i64 index) const { return ((const int*)(address & ~1ULL))[index << (~address & 1)]; }
  DEVICE i64 get(i64 index, i64 if_absent) const { return present() ? (*this)[index] : if_absent; }
};

// Numbers the (step, sequence) rows of an array in the order of its memory.
struct Row {
  int step, sequence;
  template <class Index>
  DEVICE Row(Index index, int steps, int sequences, bool batch_major) {
    Index inner_count = batch_major ? steps : sequences;
    int outer = index / inner_count, inner = index - outer * inner_count;
    step = batch_major ? inner : outer;
    sequence = batch_major ? outer : inner;
  }
};

// Lane 0's value. The compiler then knows that a branch on it keeps the warp together.
template <class T>
DEVICE T uniform(T value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

// Over each aligned group of LANES lanes, in a fixed order; every lane gets the result.
template <int LANES, class T>
DEVICE T sum_over_lanes(T value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

template <int LANES>
DEVICE unsigned max_over_lanes(unsigned value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

#ifdef DTYPE
using Score = DTYPE;  // how values are stored
constexpr bool DOUBLE = same_type<Score, double>;
using Real = Either<DOUBLE, double, float>::Type;  // how they are computed with
constexpr Real LOG2_E = 1.4426950408889634074;

DEVICE float widen(float16 x) { return float16_to_float(x.bits); }
DEVICE float widen(bfloat16 x) { return bit_cast<float>((unsigned)x.bits << 16); }
DEVICE Real widen(Real x) { return x; }

template <class T = Score>
DEVICE T narrow(Real x) {
  if constexpr (same_type<T, float16>) return {float_to_float16(x)};
  else if constexpr (same_type<T, bfloat16>) return {float_to_bfloat16(x)};
  else return x;
}

DEVICE Real infinity() { return bit_cast<float>(0x7F800000); }
DEVICE Real not_a_number() { return bit_cast<float>(0x7FC00000); }
DEVICE float exponential(float x) { return fast_exp2(x * (float)LOG2_E); }
DEVICE double exponential(double x) { return exp(x); }
#endif
