// A block's product on tensor cores, with the left operand held on the chip for the whole kernel:
//
//   result[16 * TILES, COLUMNS] = weights[16 * TILES, depth] * operand[COLUMNS, depth]^T
//
// Depth is counted in chunks of 16 words (see operands.cuh). A lane takes four adjacent words of a chunk in one
// 16-byte load, and the weights are loaded in the same order, so no ldmatrix is needed. A tile's chunk is two
// fragments: its two halves in depth, or if SPLIT its high and its low parts.
//
// Of each thread's fragments, IN_REGISTERS live in registers and the next in shared memory. If that is not all,
// STREAMED, spread evenly among the others, come from the L2 at every step, some turns before their use.
// A block with more rows than it can unroll takes them in PASSES of 16 * TILES, and then streams every fragment.
#pragma once
#include "rnn/cuda/operands.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// In 16-byte units. An odd number of chunks puts neighbouring rows in different banks.
DEVICE constexpr int operand_stride(int chunks) { return 4 * (chunks | 1); }

// A 16 x 8 tile of results is 32 vectors, one from each lane, placed so that neither writing them nor reading
// 16 rows of two columns meets a bank conflict.
DEVICE int vector_slot(int row, int column_pair) { return column_pair * 8 + (row ^ 2 * column_pair); }
DEVICE int result_index(int row, int column) {
  return (column / 8 * 32 + vector_slot(row % 8, column % 8 / 2)) * 4 + row / 8 * 2 + column % 2;
}

DEVICE uint4 as_vector(const float* values) {
  auto word = [&](int index) { return bit_cast<unsigned>(values[index]); };
  return {word(0), word(1), word(2), word(3)};
}

// A weight's offset is the sum of the two. If either is negative, the weight is padding, and counts as 0.
struct WeightPlace {
  int across, along;
};

// A fragment has a *run* of neighbours from each of two rows of the weights.
constexpr int RUN = OPERANDS == TF32 ? 2 : 4;
struct Run {
  Score at[RUN];
};
using RunBits = Either<sizeof(Run) == 8, uint2, uint4>::Type;

struct Weights {
  const Score* start;
  float scale = 1;
  // If the depth runs along the rows in memory, their length. Where it allows, a run is loaded as one vector.
  int row_length = 1;

  DEVICE bool has_aligned_runs() const { return row_length % RUN == 0 && (u64)start % sizeof(Run) == 0; }
};

template <int TILES, int CHUNKS, int COLUMNS, int ROW_WARPS, int IN_REGISTERS, int STREAMED, int PASSES = 1>
struct Product {
  static constexpr int OCTETS = ceil_div(COLUMNS, 8), AHEAD = larger(smaller(STREAMED, 8), 1);
  static constexpr int DEPTH_WARPS = WARPS / ROW_WARPS;  // each leaves a partial sum
  static constexpr int OWN_TILES = ceil_div(TILES, ROW_WARPS), OWN_CHUNKS = ceil_div(CHUNKS, DEPTH_WARPS);
  static constexpr int STRIDE = operand_stride(OWN_CHUNKS * DEPTH_WARPS);
  static constexpr int FRAGMENTS = 2 * OWN_TILES * OWN_CHUNKS, KEPT = FRAGMENTS - STREAMED;
  static constexpr int HELD = smaller(KEPT, IN_REGISTERS), SHARED_VECTORS = (KEPT - HELD) * THREADS;
  static_assert(PASSES == 1 || KEPT == 0);
  static constexpr int AT_ONCE = smaller(OWN_TILES, OCTETS > (OPERANDS == SPLIT ? 1 : 2) ? 2 : 4);
  // Enough independent sums to hide the latency. SPLIT's small terms get their own, as tensor cores round down.
  static constexpr int CHAINS = OPERANDS == SPLIT || AT_ONCE * OCTETS < 4 ? 2 : 1;

  uint4 held[larger(HELD, 1)], arriving[AHEAD];
  uint4 *spilled, *stream;
  int operand_at;

  DEVICE static int first_tile() { return threadIdx.x / 32 % ROW_WARPS * OWN_TILES; }
  DEVICE static int own_slot() { return vector_slot(threadIdx.x % 32 / 4, threadIdx.x % 4); }
  DEVICE static int depth_warp() { return threadIdx.x / 32 / ROW_WARPS; }

  // Fragments are numbered in the order of their use: by set of AT_ONCE tiles, by chunk, by half, by tile.
  DEVICE static constexpr int set_size(int first) { return smaller(AT_ONCE, OWN_TILES - first); }
  DEVICE static constexpr int kept_before(int fragment) { return fragment * KEPT / FRAGMENTS; }
  DEVICE static constexpr int nth_kept(int n) { return ceil_div((n + 1) * FRAGMENTS, larger(KEPT, 1)) - 1; }
  DEVICE static constexpr int nth_streamed(int n) { return n * FRAGMENTS / larger(STREAMED, 1); }

  // `place_of(row, k)` says where in `weights` each one is.
  // There is no branch here, so that the loads are all in flight together.
  template <bool BY_RUNS, class Places>
  DEVICE static uint4 fetch(int pass, unsigned fragment, const Weights& weights, Places place_of) {
    int first = fragment / (2 * AT_ONCE * OWN_CHUNKS) * AT_ONCE, in_set = fragment % (2 * AT_ONCE * OWN_CHUNKS);
    int turn = set_size(first) == AT_ONCE ? in_set / AT_ONCE : in_set / larger(OWN_TILES % AT_ONCE, 1);
    int tile = pass * TILES + first_tile() + first + in_set - turn * set_size(first);
    int lane = threadIdx.x % 32, row = tile * 16 + lane / 4;
    int word = (depth_warp() * OWN_CHUNKS + turn / 2) * 16 + lane % 4 * 4, half = turn % 2;
    int first_k = OPERANDS == SPLIT ? word : (word + 2 * half) * PER_WORD;
    unsigned words[4] = {};
#pragma unroll
    for (int which = 0; which < 2; which++) {
      Run run;
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        WeightPlace place = place_of(row + which * 8, first_k + (BY_RUNS ? 0 : i));
        bool real = (place.across | place.along) >= 0;
        const Score* source = weights.start + (real ? place.across + place.along : 0);
        if (!BY_RUNS) run.at[i] = *source;
        else if (i == 0) run = bit_cast<Run>(*(const RunBits*)source);
        unsigned bits;
        if constexpr (OPERANDS == HALVES) bits = bit_cast<unsigned short>(run.at[i]);
        else bits = operand_bits(widen(run.at[i]) * weights.scale);
        if (OPERANDS == SPLIT) bits = half ? bits & 0xFFFF : bits >> 16;
        words[i / (RUN / 2) * 2 + which] |= (real ? bits : 0) << (i % (RUN / 2) * 16);
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // Blocks with the same weights write the same stream, and a thread reads only what it has written itself.
  template <class Places>
  DEVICE Product(uint4* shared, uint4* global, const Weights& weights, Places place_of)
      : spilled(shared + threadIdx.x), stream(global + threadIdx.x) {
    int column = threadIdx.x % 32 / 4 % COLUMNS;  // with fewer than eight, the spare lanes repeat them
    operand_at = pinned(column * STRIDE + depth_warp() * OWN_CHUNKS * 4 + threadIdx.x % 4);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass++) load_weights(pass, weights, place_of);
#pragma unroll
    for (int n = 0; n < smaller(AHEAD, STREAMED); n++) arriving[n] = load_relaxed(streamed(0, n));
  }

  DEVICE uint4* streamed(int pass, int n) const { return stream + (pass * STREAMED + n) * THREADS; }

  // Held ones first, then shared, then streamed. Unrolled whole, the loads would all come first, and spill.
  template <class Places>
  DEVICE void load_weights(int pass, const Weights& weights, Places place_of) {
    constexpr int BATCH = smaller(FRAGMENTS, 8);
#pragma unroll 1
    for (int first = 0; first < FRAGMENTS; first += BATCH) {
      uint4 fetched[BATCH];
      auto fragment = [&](int i) {
        unsigned n = smaller(first + i, FRAGMENTS - 1);
        return n < KEPT ? nth_kept(n) : nth_streamed(n - KEPT);
      };
      if (weights.has_aligned_runs()) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) fetched[i] = fetch<true>(pass, fragment(i), weights, place_of);
      } else {
#pragma unroll
        for (int i = 0; i < BATCH; i++) fetched[i] = fetch<false>(pass, fragment(i), weights, place_of);
      }
#pragma unroll
      for (int n = 0; n < HELD; n++)
        if (n / BATCH * BATCH == first) held[n] = fetched[n % BATCH];
#pragma unroll
      for (int i = 0, n = first; i < BATCH; i++, n++) {
        if (HELD < KEPT && n >= HELD && n < KEPT) spilled[(n - HELD) * THREADS] = fetched[i];
        if (STREAMED > 0 && n >= KEPT && n < FRAGMENTS) store_relaxed(streamed(pass, n - KEPT), fetched[i]);
      }
    }
  }

  DEVICE uint4 take(int pass, int fragment) {
    int kept = kept_before(fragment), n = fragment - kept;
    if (kept_before(fragment + 1) > kept)
      return kept < HELD ? held[smaller(kept, larger(HELD - 1, 0))] : spilled[(kept - HELD) * THREADS];
    uint4 arrived = arriving[n % AHEAD];
    int next_pass = pass + 1 < PASSES ? pass + 1 : 0;
    arriving[n % AHEAD] = load_relaxed(n + AHEAD < STREAMED ? streamed(pass, n + AHEAD) : streamed(next_pass, n % AHEAD));
    return arrived;
  }

  // Calls `emit(tile, octet, sums)` for this thread's results; the tile counts from `first_tile()`.
  // Passes must come in turn.
  template <class Emit>
  DEVICE void multiply(const uint4* operands, Emit emit, int pass = 0) {
#pragma unroll
    for (int first = 0; first < OWN_TILES; first += AT_ONCE) {
      // The compiler would keep the operand in registers from one set to the next, however long it is.
      const uint4* operand = operands + (first > 0 && OCTETS * OWN_CHUNKS > 8 ? pinned(operand_at) : operand_at);
      float sums[AT_ONCE][OCTETS][CHAINS][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < OWN_CHUNKS; chunk++) {
        uint4 right[OCTETS];
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) right[octet] = operand[octet * 8 * STRIDE + chunk * 4];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
          int half = i / AT_ONCE, tile = i % AT_ONCE;
          if (tile >= set_size(first)) continue;
          uint4 left = take(pass, 2 * first * OWN_CHUNKS + (2 * chunk + half) * set_size(first) + tile);
#pragma unroll
          for (int octet = 0; octet < OCTETS; octet++) {
            uint4 b = right[octet];
            float (&chains)[CHAINS][4] = sums[tile][octet];
            if (OPERANDS == SPLIT && !half) mma(chains[0], left, b.z, b.w);
            mma(chains[OPERANDS == SPLIT ? CHAINS - 1 : half % CHAINS], left, half ? b.z : b.x, half ? b.w : b.y);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * OCTETS; i++) {
        int tile = i / OCTETS, octet = i % OCTETS;
        if (first + tile >= OWN_TILES || (TILES % ROW_WARPS != 0 && first_tile() + first + tile >= TILES)) continue;
        float (&chains)[CHAINS][4] = sums[tile][octet];
#pragma unroll
        for (int j = 0; CHAINS == 2 && j < 4; j++)
          chains[0][j] = fma(chains[CHAINS - 1][j], OPERANDS == SPLIT ? 1 / LOW_SCALE : 1.0f, chains[0][j]);
        emit(first + tile, octet, chains[0]);
      }
    }
  }
};
