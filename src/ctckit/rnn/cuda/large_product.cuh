// A block's product by its WARPGROUPS, with the weights held on the chip for the whole kernel:
//
//   result[ROWS, SEQUENCES] = weights[ROWS, DEPTH] * operand[SEQUENCES, DEPTH]^T
//
// A *band* is 64 rows, and a *chunk* is 64 halves of the depth. One instruction takes a *slice*, a quarter of a chunk.
// ROW_GROUPS warpgroups share the bands; if that is 1, they share the depth and each leaves a partial sum.
// Of a warpgroup's chunks of weights, IN_REGISTERS stay in its registers, spread evenly among the others, which stay
// in shared memory. The tensor cores read them from either place by themselves.
#pragma once
#include "rnn/cuda/quads.cuh"
#include "runtime/cuda/hopper.cuh"

constexpr int GROUP_THREADS = 128, THREADS = WARPGROUPS * GROUP_THREADS;
constexpr int BAND_ROWS = 64, CHUNK_DEPTH = 64, SLICE_DEPTH = 16;
constexpr int OCTETS = SEQUENCES / 8;         // an octet is eight sequences
constexpr int CHUNK_VECTORS = 8 * BAND_ROWS;  // of weights

// In shared memory a matrix lies chunk after chunk, and the eight vectors of each row of a chunk are swizzled.
template <int ROWS>
DEVICE int swizzled_vector(int row, unsigned vector) {
  return (vector / 8 * ROWS + row) * 8 + (vector % 8 ^ row % 8);
}

template <int ROWS>
DEVICE Score* swizzled_values(uint4* matrix, int row, unsigned k) {
  return (Score*)(matrix + swizzled_vector<ROWS>(row, k / 8)) + k % 8;
}

// Four neighbours in memory, or zeros if the index is negative. The caller's weights need not be aligned.
// There is no branch here, so that the loads are all in flight together.
template <bool IS_ALIGNED>
DEVICE Four<Score> four_weights(const Score* weights, int index) {
  const Score* first = weights + max(index, 0);
  uint2 bits = IS_ALIGNED ? *(const uint2*)first : bit_cast<uint2>(Four<Score>{first[0], first[1], first[2], first[3]});
  return bit_cast<Four<Score>>(index < 0 ? uint2{} : bits);
}

template <int ROWS, int DEPTH, int ROW_GROUPS, int IN_REGISTERS>
struct GroupProduct {
  static constexpr int DEPTH_GROUPS = WARPGROUPS / ROW_GROUPS;
  static constexpr int OWN_BANDS = ceil_div(ceil_div(ROWS, BAND_ROWS), ROW_GROUPS);
  static constexpr int BAND_CHUNKS = ceil_div(ceil_div(DEPTH, CHUNK_DEPTH), DEPTH_GROUPS);  // of a warpgroup
  static constexpr int OWN_OPERAND_VECTORS = BAND_CHUNKS * SEQUENCES * 8;
  static constexpr int OPERAND_VECTORS = DEPTH_GROUPS * OWN_OPERAND_VECTORS;
  static constexpr int CHUNKS = OWN_BANDS * BAND_CHUNKS;
  static constexpr int HELD = smaller(IN_REGISTERS, CHUNKS), IN_SHARED = CHUNKS - HELD;
  // Held chunks pass through shared memory too, so there is room for as many as are loaded at once.
  static constexpr int LOADED_AT_ONCE = 2, OWN_SHARED_VECTORS = larger(IN_SHARED, LOADED_AT_ONCE) * CHUNK_VECTORS;
  static constexpr int SHARED_VECTORS = WARPGROUPS * OWN_SHARED_VECTORS;
  // The bands go in sets, and one set's results are given out while the next is multiplied.
  static constexpr int SET_OCTETS = 4, SET_BANDS = smaller(SET_OCTETS / OCTETS, OWN_BANDS);
  static constexpr int SETS = ceil_div(OWN_BANDS, SET_BANDS);
  using SetSums = float[SET_BANDS][4 * OCTETS];

  uint4 held[larger(HELD, 1)][4];
  Operand<Score> shared_weights, operand;
  int warpgroup = uniform((int)threadIdx.x / GROUP_THREADS), depth_group = warpgroup / ROW_GROUPS;
  int first_band_row = warpgroup % ROW_GROUPS * OWN_BANDS * BAND_ROWS;
  int first_row = first_band_row + uniform((int)threadIdx.x / 32 % 4 * 16);  // a warp has 16 rows of each band

  // A warpgroup's chunks are numbered by band, and then by depth.
  DEVICE static constexpr int held_before(int chunk) { return chunk * HELD / CHUNKS; }
  DEVICE static constexpr int nth_held(int n) { return ceil_div((n + 1) * CHUNKS, larger(HELD, 1)) - 1; }
  DEVICE static constexpr int nth_shared(int n) { return n * CHUNKS / larger(IN_SHARED, 1); }

  // `index_of(row, k)` says where in `weights` each one is, or is negative for padding. Neighbours in memory are
  // neighbours in depth, or backwards in rows. Before it multiplies, the caller must `show_to_products`.
  template <class Indices>
  DEVICE GroupProduct(uint4* shared, const uint4* all_operand, const Score* weights, Indices index_of) {
    uint4* room = shared + warpgroup * OWN_SHARED_VECTORS;
    shared_weights = Operand<Score>::at((const Score*)room);
    operand = Operand<Score>::at((const Score*)(all_operand + depth_group * OWN_OPERAND_VECTORS));
#pragma unroll
    for (int first = 0; first < HELD; first += LOADED_AT_ONCE) {
      load_chunks(room, HELD - first, [&](int i) { return nth_held(first + i); }, weights, index_of);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < LOADED_AT_ONCE; i++)
        if (first + i < HELD) hold_chunk(held[first + i], room + i * CHUNK_VECTORS);
      __syncthreads();
    }
#pragma unroll 1
    for (int first = 0; first < IN_SHARED; first += LOADED_AT_ONCE) {
      auto chunk_of = [&](int i) { return nth_shared(first + i); };
      load_chunks(room + first * CHUNK_VECTORS, IN_SHARED - first, chunk_of, weights, index_of);
    }
  }

  // Copies LOADED_AT_ONCE chunks, unless fewer are `left`. A thread has two *squares* of 4 x 4 weights in each. It
  // loads a square as four *lines*, and backwards transposes it.
  template <class Chunks, class Indices>
  DEVICE void load_chunks(uint4* to, int left, Chunks chunk_of, const Score* weights, Indices index_of) const {
    constexpr int SQUARES = 2 * LOADED_AT_ONCE;
    int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    int along = 4 * (lane % 8 + warp % 2 * 8);  // in the direction that is contiguous in memory
    auto across = [&](int square) { return 4 * (lane / 8 + warp / 2 * 4 + square % 2 * 8); };
    auto index_of_line = [&](int square, int line) {
      unsigned chunk = chunk_of(min(square / 2, left - 1));
      int row = first_band_row + chunk / BAND_CHUNKS * BAND_ROWS;
      int k = (depth_group * BAND_CHUNKS + chunk % BAND_CHUNKS) * CHUNK_DEPTH;
      return BACKWARD ? index_of(row + along, k + across(square) + line)
                      : index_of(row + across(square) + line, k + along);
    };
    Four<Score> lines[SQUARES][4];
    if ((u64)weights % sizeof(uint2) == 0) {
#pragma unroll
      for (int i = 0; i < 4 * SQUARES; i++)
        lines[i / 4][i % 4] = four_weights<true>(weights, index_of_line(i / 4, i % 4));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * SQUARES; i++)
        lines[i / 4][i % 4] = four_weights<false>(weights, index_of_line(i / 4, i % 4));
    }
#pragma unroll
    for (int square = 0; square < SQUARES; square++) {
      if (square / 2 >= left) continue;
      const auto& own = lines[square];
      int row = BACKWARD ? along : across(square), k = square / 2 * CHUNK_DEPTH + (BACKWARD ? across(square) : along);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        Four<Score> transposed = {own[0].at[i], own[1].at[i], own[2].at[i], own[3].at[i]};
        put_four(swizzled_values<BAND_ROWS>(to, row + i, k), BACKWARD ? transposed : own[i]);
      }
    }
  }

  DEVICE static void hold_chunk(uint4 (&slices)[4], uint4* chunk) {
    int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int slice = 0; slice < 4; slice++) {
      int k = slice * SLICE_DEPTH + threadIdx.x % 4 * 2;
      auto word = [&](int down, int on) { return *(unsigned*)swizzled_values<BAND_ROWS>(chunk, row + down, k + on); };
      slices[slice] = {word(0, 0), word(8, 0), word(0, 8), word(8, 8)};
    }
  }

  DEVICE void start_set(int set, SetSums& sums) {
    constexpr int SLICES = DEPTH_GROUPS == 1 ? ceil_div(DEPTH, SLICE_DEPTH) : 4 * BAND_CHUNKS;
    Operand<Score> all_left = shared_weights.renewed(), all_right = operand.renewed();
#pragma unroll
    for (auto& of_band : sums) {
#pragma unroll
      for (float& sum : of_band) sum = 0;
      hold(of_band);
    }
    begin_products(sums[0]);
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int band = 0; band < SET_BANDS; band++) {
        int chunk = (set * SET_BANDS + band) * BAND_CHUNKS + slice / 4, n = held_before(chunk);
        if (chunk >= CHUNKS) continue;
        Operand<Score> right = all_right.advanced(slice / 4 * SEQUENCES * 8 + slice % 4 * 2);
        if (held_before(chunk + 1) > n)
          warpgroup_product(sums[band], held[smaller(n, larger(HELD - 1, 0))][slice % 4], right);
        else warpgroup_product(sums[band], all_left.advanced((chunk - n) * CHUNK_VECTORS + slice % 4 * 2), right);
      }
    end_products<1>();
  }

  // Calls `meanwhile()` once the product is under way, and then `emit(row, octet, sums)` for this thread's results.
  // The row counts from `first_row`, and the sums are laid out as in ptx.cuh's `mma_float16`.
  template <class Meanwhile, class Emit>
  DEVICE void multiply(Meanwhile meanwhile, Emit emit) {
    SetSums sums[2];
    start_set(0, sums[0]);
    meanwhile();
#pragma unroll
    for (int set = 0; set < SETS; set++) {
      if (set + 1 < SETS) start_set(set + 1, sums[(set + 1) % 2]);
      else wait_for_products(sums[set % 2][0]);
#pragma unroll
      for (int band = 0; band < SET_BANDS; band++) {
        int row = (set * SET_BANDS + band) * BAND_ROWS;
        hold(sums[set % 2][band]);
        bool is_padding =
            row >= OWN_BANDS * BAND_ROWS || (ROWS % (BAND_ROWS * ROW_GROUPS) != 0 && first_row + row >= ROWS);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
          if (!is_padding) emit(row, octet, sums[set % 2][band] + 4 * octet);
      }
    }
  }
};
