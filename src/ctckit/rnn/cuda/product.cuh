// A block's product on tensor cores, with the left operand held on the chip for the whole kernel:
//
//   result[16 * TILES, SEQUENCES] = weights[16 * TILES, depth] * operand[SEQUENCES, depth]^T
//
// Depth is counted in chunks of 16 words, a word being two halves or one TF32. A lane takes four adjacent words
// of a chunk in one 16-byte load, and the weights are loaded in the same order, so no ldmatrix is needed.
// The first REGISTER_FRAGMENTS fragments of each thread live in registers, the rest in shared memory.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int PER_WORD = 4 / sizeof(Score);
constexpr int OCTETS = SEQUENCES / 8;
using Bits = Either<PER_WORD == 2, unsigned short, unsigned>::Type;

// A value as the tensor cores take it. They cut TF32's spare bits off, so it is rounded first.
DEVICE unsigned operand_bits(Real value) {
  if constexpr (PER_WORD == 2) return bit_cast<Bits>(narrow(value));
  return value != value ? 0x7FC00000 : (bit_cast<unsigned>(value) + 0x1000) & ~0x1FFFu;
}

DEVICE void store_operand(void* words, int index, unsigned bits) { ((Bits*)words)[index] = bits; }

// In 16-byte units. An odd number of chunks puts neighbouring rows in different banks.
DEVICE constexpr int operand_stride(int chunks) { return 4 * (chunks | 1); }

// A 16 x 8 tile of results is 32 vectors, one from each lane, placed so that neither writing them nor reading
// 16 rows of two columns meets a bank conflict.
DEVICE int vector_slot(int row, int column_pair) { return column_pair * 8 + (row ^ 2 * column_pair); }
DEVICE int result_index(int row, int column) {
  return (column / 8 * 32 + vector_slot(row % 8, column % 8 / 2)) * 4 + row / 8 * 2 + column % 2;
}

template <int TILES, int CHUNKS, int ROW_WARPS>
struct Product {
  static constexpr int DEPTH_WARPS = WARPS / ROW_WARPS;  // each leaves a partial sum
  static constexpr int OWN_TILES = ceil_div(TILES, ROW_WARPS), OWN_CHUNKS = ceil_div(CHUNKS, DEPTH_WARPS);
  static constexpr int STRIDE = operand_stride(OWN_CHUNKS * DEPTH_WARPS);
  static constexpr int FRAGMENTS = 2 * OWN_TILES * OWN_CHUNKS, HELD = smaller(FRAGMENTS, REGISTER_FRAGMENTS);
  static constexpr int SHARED_VECTORS = (FRAGMENTS - HELD) * THREADS;
  static constexpr int AT_ONCE = smaller(OWN_TILES, OCTETS > 2 ? 2 : 4);
  static constexpr int CHAINS = AT_ONCE * OCTETS < 4 ? 2 : 1;  // enough independent sums to hide the latency

  uint4 held[HELD];
  uint4* spilled;
  int operand_offset;

  DEVICE static int first_tile() { return threadIdx.x / 32 % ROW_WARPS * OWN_TILES; }
  DEVICE static int own_slot() { return vector_slot(threadIdx.x % 32 / 4, threadIdx.x % 4); }
  DEVICE static int depth_warp() { return threadIdx.x / 32 / ROW_WARPS; }

  // A weight is at `weights[row_offset(row) + depth_offset(k)]`; either offset is negative for padding.
  // There is no branch here, so that the loads are all in flight together.
  template <class Rows, class Depth>
  DEVICE static uint4 fetch(int fragment, const Score* weights, Rows row_offset, Depth depth_offset) {
    int lane = threadIdx.x % 32, row = (first_tile() + fragment / 2 / OWN_CHUNKS) * 16 + lane / 4;
    int word = (depth_warp() * OWN_CHUNKS + fragment / 2 % OWN_CHUNKS) * 16 + lane % 4 * 4 + fragment % 2 * 2;
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * PER_WORD; i++) {
      int across = row_offset(row + i % 2 * 8), along = depth_offset((word + i / 2 % 2) * PER_WORD + i / 4);
      bool real = (across | along) >= 0;
      Score weight = weights[real ? across + along : 0];
      if constexpr (PER_WORD == 2) words[i % 4] |= (real ? bit_cast<Bits>(weight) : 0u) << (i / 4 * 16);
      else words[i] = real ? operand_bits(widen(weight)) : 0;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  template <class... Source>
  DEVICE Product(uint4* shared, Source... source) : spilled(shared + threadIdx.x) {
    operand_offset = pinned(threadIdx.x % 32 / 4 * STRIDE + depth_warp() * OWN_CHUNKS * 4 + threadIdx.x % 4);
#pragma unroll 8
    for (int fragment = HELD; fragment < FRAGMENTS; fragment++)
      spilled[(fragment - HELD) * THREADS] = fetch(fragment, source...);
#pragma unroll
    for (int fragment = 0; fragment < HELD; fragment++) held[fragment] = fetch(fragment, source...);
  }

  DEVICE static void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    if constexpr (SHORT_MMA) short_mma_float16(sums, a, b0, b1);
    else if constexpr (same_type<Score, float16>) mma_float16(sums, a, b0, b1);
    else if constexpr (same_type<Score, bfloat16>) mma_bfloat16(sums, a, b0, b1);
    else mma_tf32(sums, a, b0, b1);
  }

  // Calls `emit(tile, octet, vector)` for this thread's results; the tile counts from `first_tile()`.
  template <class Emit>
  DEVICE void multiply(const uint4* operand, Emit emit) const {
    operand += operand_offset;
#pragma unroll
    for (int first = 0; first < OWN_TILES; first += AT_ONCE) {
      float sums[AT_ONCE][OCTETS][CHAINS][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < OWN_CHUNKS; chunk++) {
        uint4 right[OCTETS];
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) right[octet] = operand[octet * 8 * STRIDE + chunk * 4];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
          int half = i / AT_ONCE, tile = i % AT_ONCE, fragment = ((first + tile) * OWN_CHUNKS + chunk) * 2 + half;
          if (fragment >= FRAGMENTS) continue;
          uint4 left = fragment < HELD ? held[smaller(fragment, HELD - 1)] : spilled[(fragment - HELD) * THREADS];
#pragma unroll
          for (int octet = 0; octet < OCTETS; octet++) {
            uint4 b = right[octet];
            mma(sums[tile][octet][half % CHAINS], left, half ? b.z : b.x, half ? b.w : b.y);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * OCTETS; i++) {
        int tile = i / OCTETS, octet = i % OCTETS;
        if (first + tile >= OWN_TILES || (TILES % ROW_WARPS != 0 && first_tile() + first + tile >= TILES)) continue;
        unsigned bits[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
          float (&chains)[CHAINS][4] = sums[tile][octet];
          bits[j] = bit_cast<unsigned>(CHAINS == 2 ? chains[0][j] + chains[CHAINS - 1][j] : chains[0][j]);
        }
        emit(first + tile, octet, uint4{bits[0], bits[1], bits[2], bits[3]});
      }
    }
  }
};
