// How values are given to the tensor cores. OPERANDS picks the way:
//
//   HALVES   a layer's own float16 or bfloat16.
//   TF32     float32, rounded to 11 significant bits.
//   SCALED   the same 11 bits in half the room: float16, after a power of two has brought the values into its range.
//   SPLIT    true float32: scaled likewise, then cut into a high and a low float16, 22 bits in all. A product is
//            high * high + (high * low + low * high); the fourth term is below float32's rounding.
//
// A word holds two values, or one. Four SPLIT values fill 16 bytes with their low parts and then their high ones.
#pragma once
#include "runtime/cuda/common.cuh"

enum { HALVES, TF32, SCALED, SPLIT };
constexpr int PER_WORD = OPERANDS == HALVES || OPERANDS == SCALED ? 2 : 1;
constexpr bool IS_SCALED = OPERANDS == SCALED || OPERANDS == SPLIT;
constexpr float LOW_SCALE = 2048;  // keeps low parts as far from underflow as high ones
using Half = Either<OPERANDS == HALVES && sizeof(Score) == 2, Score, float16>::Type;

// Magnitudes order as their bits do, with NaN above all.
DEVICE unsigned magnitude(float value) { return bit_cast<unsigned>(value) & 0x7FFFFFFF; }

// The power of two that brings a largest magnitude to between 2^14 and 2^15, and its inverse.
struct Scale {
  float up = 1, down = 1;

  DEVICE static Scale of(unsigned largest) {
    if (!IS_SCALED) return {};
    int exponent = min(max((int)(largest >> 23), 15), 254);
    return {bit_cast<float>((268 - exponent) << 23), bit_cast<float>((exponent - 14) << 23)};
  }
};

DEVICE unsigned half_bits(float value) { return narrow<Half>(value).bits; }

// Of a value that has been scaled.
DEVICE unsigned operand_bits(float value) {
  if (OPERANDS == TF32) return tf32_bits(value);
  if (OPERANDS != SPLIT) return half_bits(value);
  return half_bits(value) << 16 | half_bits((value - widen(narrow<Half>(value))) * LOW_SCALE);
}

// An operand whose lowest bit is a polled message's mark (see polling.cuh), which its reader must clear. A half is
// rounded to the nearest one whose lowest bit is 0. Zeros, infinities and NaN so stay what they are.
DEVICE unsigned marked_operand(float value, unsigned mark) {
  unsigned bits = operand_bits(value);
  bool rounds_up = PER_WORD == 2 && fabs(widen(narrow<Half>(value))) < fabs(value);
  return ((bits + rounds_up) & ~1u) | mark;
}

// In bytes. It is linear in multiples of four.
DEVICE constexpr int operand_offset(int index) {
  return OPERANDS == SPLIT ? index / 4 * 16 + index % 4 * 2 : index * (4 / PER_WORD);
}

DEVICE void store_operand(void* operands, int offset, unsigned bits) {
  char* place = (char*)operands + offset;
  if (OPERANDS == TF32) *(unsigned*)place = bits;
  else *(unsigned short*)place = bits;
  if (OPERANDS == SPLIT) *(unsigned short*)(place + 8) = bits >> 16;
}

DEVICE void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  if constexpr (OPERANDS == TF32) mma_tf32(sums, a, b0, b1);
  else if constexpr (same_type<Half, bfloat16>) mma_bfloat16(sums, a, b0, b1);
  else if constexpr (SHORT_MMA) short_mma_float16(sums, a, b0, b1);
  else mma_float16(sums, a, b0, b1);
}
