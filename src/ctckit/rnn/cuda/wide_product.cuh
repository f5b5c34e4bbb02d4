// The products of wide.cu and the exchange between them. A block's weights stay in its shared memory, up to 64 rows of
// each matrix. The other operand has a row for each of a tile's 64 sequences. Every block writes its part of that to
// the L2 cache, and then reads as much of it as it needs, by the bulk copy engine. A *chunk* is 128 bytes of each row.
//
//   whole product   a block multiplies all the depth, for its own cells.
//   split product   SPLITS blocks each multiply a part of the depth, for the same 64 columns. The first four then
//                   each add up 16 of the columns, so that a thread ends with four columns of two sequences.
//
// Owners:    each of a block's TILES has a warpgroup, which computes, and a courier, one thread that does all the
//            waiting for other blocks. Two tiles take turns with one ring of stages, and so with the tensor cores.
//            They run the same number of steps.
// Barriers:  a warpgroup tells its courier that it has `written`. The courier adds 1 to a counter in global memory,
//            with release, and waits with acquire until all writers have done so. It then fetches the operand, stage by
//            stage (`filled`, `emptied`), or says that the partial sums have `arrived`. A courier begins to fetch only
//            on its `turn`, when the other has asked for all its chunks, so it is never a whole lap ahead in the ring.
//            A warpgroup can be, and so each tile has its own `filled`.
//            Without a projection the warpgroup also waits until its courier has `signalled`. That cannot happen twice
//            unseen, since the next signal needs all of the warpgroup to have written again.
//            An operand alternates between two buffers: a block writes round r + 2 only after all have signalled round
//            r + 1, which they do after reading round r. Partial sums need one buffer, as they are read before their
//            reader signals the operand that the next are made from.
// Constants: BLOCKS, TILES, STAGES, WHOLE_ROWS, WHOLE_CHUNKS, SPLITS, SPLIT_CHUNKS, SPLIT_GROUPS, SHARED_BYTES.
#pragma once
#include "rnn/cuda/quads.cuh"
#include "runtime/cuda/hopper.cuh"

constexpr int SIDE = 64;                    // sequences of a tile, and rows of weights
constexpr int DEPTH = 128 / sizeof(Score);  // of a chunk
constexpr int GROUP_THREADS = 128, THREADS = GROUP_THREADS * (TILES + 1), ADDERS = 4;
constexpr int STATE_OPERAND = 0, WIDE_OPERAND = 1,
              FIRST_SUM = 2;        // the two operands, and the counters of those and of the sums
constexpr int COUNTER_STRIDE = 32;  // a cache line

struct Values {
  TensorMap operands[2];  // STATE_OPERAND is read by the whole product, and WIDE_OPERAND by the split one
};

struct ChunkRow {
  Score values[DEPTH];  // its vectors are swizzled
};
using Chunk = ChunkRow[SIDE];

struct TileBarriers {
  u64 filled[STAGES], written, arrived, turn, signalled;
};

struct Shared {
  ChunkRow weights[WHOLE_CHUNKS * WHOLE_ROWS + SPLIT_CHUNKS * SIDE];
  Chunk stages[STAGES];
  u64 emptied[STAGES];
  TileBarriers barriers[TILES];

  DEVICE ChunkRow* whole_weights() { return weights; }
  DEVICE ChunkRow* split_weights() { return weights + WHOLE_CHUNKS * WHOLE_ROWS; }
};
constexpr int CHUNK_ALIGNMENT = 1024;
static_assert(sizeof(Shared) + CHUNK_ALIGNMENT == SHARED_BYTES);

template <class T>
DEVICE T as_operand(T value) {
  if constexpr (same_type<T, float>) return bit_cast<float>(tf32_bits(value));
  else return value;
}

DEVICE void put_operands(Score* to, Four<Score> values) {
#pragma unroll
  for (Score& value : values.at) value = as_operand(value);
  put_four(to, values);
}

DEVICE Shared& set_up_shared() {
  char* start = shared_memory();
  Shared& shared = *(Shared*)(start + -shared_address(start) % CHUNK_ALIGNMENT);
  if (threadIdx.x < TILES) {
    TileBarriers& own = shared.barriers[threadIdx.x];
    for (int stage = 0; stage < STAGES; stage++) {
      barrier_init(own.filled + stage);
      if (threadIdx.x == 0) barrier_init(shared.emptied + stage, 4);
    }
    barrier_init(&own.written, GROUP_THREADS), barrier_init(&own.arrived);
    barrier_init(&own.turn), barrier_init(&own.signalled);
  }
  return shared;
}

// Fills chunks with `weight_at(row, k)`. Neighbouring threads read along the depth, or else along the rows.
template <int CHUNKS, int ROWS, bool ALONG_DEPTH, class WeightAt>
DEVICE void load_weights(ChunkRow* chunks, WeightAt weight_at) {
  constexpr int VECTORS = 8 * CHUNKS;  // of a row
  constexpr int PER_VECTOR = DEPTH / 8;
#pragma unroll 2
  for (int index = threadIdx.x; index < ROWS * VECTORS; index += THREADS) {
    int row = ALONG_DEPTH ? index / larger(VECTORS, 1) : index % ROWS;
    int vector = ALONG_DEPTH ? index % larger(VECTORS, 1) : index / ROWS;
    struct alignas(16) {
      Score at[PER_VECTOR];
    } values;
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) values.at[i] = as_operand(weight_at(row, PER_VECTOR * vector + i));
    ((uint4*)chunks[vector / 8 * ROWS + row].values)[vector % 8 ^ row % 8] = bit_cast<uint4>(values);
  }
}

// A thread's sums are, for each of two sequences, four *sets* of four neighbouring columns. These say which of a
// block's 64 rows of weights belongs to which set and to which of its 16 columns. 16 rows give one set.
DEVICE int set_of_row(int row) { return row / 16; }
DEVICE int column_of_row(int row) { return row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
DEVICE constexpr int sum_index(int set, int sequence, int i) { return 8 * set + i / 2 * 4 + 2 * sequence + i % 2; }

// What a tile's warpgroup and its courier both know.
struct Tile {
  Shared& shared;
  TileBarriers& barriers;
  int place;   // among the block's tiles
  int number;  // among the launch's
  int rank, split_group, split;
  int stage = 0, stage_parity = 0;

  DEVICE Tile(Shared& all, int its_place) : shared(all), barriers(all.barriers[its_place]), place(its_place) {
    number = blockIdx.x / BLOCKS * TILES + place, rank = blockIdx.x % BLOCKS;
    split_group = rank / SPLITS, split = rank % SPLITS;
  }

  DEVICE bool has_split() const { return split_group < SPLIT_GROUPS; }
  DEVICE bool adds() const { return has_split() && split < ADDERS; }
  DEVICE int first_operand_row(int round) const { return (2 * number + round % 2) * SIDE; }
  DEVICE void next_stage() {
    if (++stage == STAGES) stage = 0, stage_parity ^= 1;
  }
  // Passes over the stages that the other tile uses.
  DEVICE void skip_stages(int count) {
    stage += count % STAGES;
    stage_parity ^= (count / STAGES + (stage >= STAGES)) & 1;
    if (stage >= STAGES) stage -= STAGES;
  }
};

struct Courier : Tile {
  unsigned* counters;
  int written_parity = 0, turn_parity = place == 0;  // the first tile need not wait for its first turn

  DEVICE Courier(const Job& job, Shared& all, int its_place) : Tile(all, its_place) {
    counters = job.counters + number * (FIRST_SUM + SPLIT_GROUPS) * COUNTER_STRIDE;
  }

  DEVICE void signal(int counter) {
    barrier_wait(&barriers.written, written_parity);
    written_parity ^= 1;
    count_with_release(counters + counter * COUNTER_STRIDE);
    if (!PROJECTION && counter < FIRST_SUM) barrier_arrive(&barriers.signalled);
  }

  DEVICE void wait(int counter, unsigned writers, unsigned round) const {
    while ((int)(load_with_acquire(counters + counter * COUNTER_STRIDE) - writers * (round + 1)) < 0) still_waiting();
  }

  DEVICE void fetch(const TensorMap* operand, int round, int first_chunk, int chunks) {
    show_to_copy_engine();
    if (TILES > 1) barrier_wait(&barriers.turn, turn_parity);
    turn_parity ^= 1;
    if (place == 1) skip_stages(chunks);
#pragma unroll
    for (int i = 0; i < chunks; i++, next_stage()) {
      barrier_wait(shared.emptied + stage, stage_parity ^ 1);
      barrier_expect(barriers.filled + stage, sizeof(Chunk));
      int column = (first_chunk + i) * sizeof(ChunkRow) / 2;  // a map counts 16-bit words
      copy_box<1>(shared.stages[stage], operand, column, first_operand_row(round), barriers.filled + stage);
    }
    if (TILES > 1) barrier_arrive(&shared.barriers[1 - place].turn);
    if (TILES > 1 && place == 0) skip_stages(chunks);
  }

  // The state is written by so many blocks, of which this may be one.
  DEVICE void serve_whole_product(const Values& maps, int round, int writers, bool is_writer) {
    if (is_writer) signal(STATE_OPERAND);
    wait(STATE_OPERAND, writers, round);
    fetch(maps.operands + STATE_OPERAND, round, 0, WHOLE_CHUNKS);
  }

  DEVICE void serve_split_product(const Values& maps, int round) {
    signal(WIDE_OPERAND);
    if (!has_split()) return;
    wait(WIDE_OPERAND, BLOCKS, round);
    fetch(maps.operands + WIDE_OPERAND, round, split * SPLIT_CHUNKS, SPLIT_CHUNKS);
    signal(FIRST_SUM + split_group);
    if (!adds()) return;
    wait(FIRST_SUM + split_group, SPLITS, round);
    barrier_arrive(&barriers.arrived);
  }
};

struct Warpgroup : Tile {
  int thread = threadIdx.x % GROUP_THREADS;
  unsigned filled_parities = 0;  // a bit for each stage

  DEVICE Warpgroup(Shared& all) : Tile(all, uniform(threadIdx.x / GROUP_THREADS)) {}

  DEVICE int sequence(int which) const { return thread / 32 * 16 + thread % 32 / 4 + 8 * which; }
  DEVICE int first_column() const { return thread % 4 * 4; }  // of a set's 16
  DEVICE Score* operand_row(Score* operands, int width, int round, int which) const {
    return operands + (i64)(first_operand_row(round) + sequence(which)) * width;
  }
  DEVICE void has_written() const { barrier_arrive(&barriers.written); }

  // The courier's release is slowed by every access that the multiprocessor has begun. So those that no other block
  // waits for come after this. With a projection they are few, beside a step's three exchanges.
  DEVICE void wait_until_signalled(int round) const {
    if (!PROJECTION) barrier_wait(&barriers.signalled, round % 2);
  }

  DEVICE void has_read(int read_stage) const {
    if (thread % 32 == 0) barrier_arrive(shared.emptied + read_stage);
  }

  template <int CHUNKS, int ROWS>
  DEVICE void multiply(const ChunkRow* weights, float (&sums)[ROWS / 2]) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    int last_stage = -1;
    if (place == 1) skip_stages(CHUNKS);
    auto all_left = Operand<Score>::at(shared.stages[0][0].values).renewed();
    auto all_right = Operand<Score>::at(weights->values).renewed();
    // Rolled up, the loop takes longer than its products. Unrolled whole, it leaves the backward pass no registers.
#pragma unroll(BACKWARD ? 4 : larger(CHUNKS, 1))
    for (int chunk = 0; chunk < CHUNKS; chunk++, next_stage()) {
      Operand<Score> left = all_left.advanced(stage * 8 * SIDE), right = all_right.advanced(chunk * 8 * ROWS);
      barrier_wait(barriers.filled + stage, filled_parities >> stage & 1);
      filled_parities ^= 1 << stage;
      begin_products(sums);
#pragma unroll
      for (int vector = 0; vector < 8; vector += 2)
        warpgroup_product(sums, left.advanced(vector), right.advanced(vector));
      end_products<1>(sums);
      if (last_stage >= 0) has_read(last_stage);
      last_stage = stage;
    }
    if (TILES > 1 && place == 0) skip_stages(CHUNKS);
    wait_for_products(sums);
    has_read(last_stage);
  }

  DEVICE void whole_product(float (&sums)[WHOLE_ROWS / 2]) {
    multiply<WHOLE_CHUNKS, WHOLE_ROWS>(shared.whole_weights(), sums);
  }

  // Only a block that `adds` gets the totals, which are those of the set whose number is its `split`.
  DEVICE void split_product(const Job& job, int round, Real (&totals)[2][4]) {
    if (!has_split()) return;
    float sums[SIDE / 2];
    multiply<SPLIT_CHUNKS, SIDE>(shared.split_weights(), sums);
    auto partial = [&](int set, int from, int which) {
      i64 adder = ((i64)number * SPLIT_GROUPS + split_group) * ADDERS + set;
      return job.mailboxes + ((adder * SPLITS + from) * 2 + which) * GROUP_THREADS + thread;
    };
#pragma unroll
    for (int part = 0; part < 2 * ADDERS; part++) {
      Four<float> own;
#pragma unroll
      for (int i = 0; i < 4; i++) own.at[i] = sums[sum_index(part / 2, part % 2, i)];
      store_relaxed(partial(part / 2, split, part % 2), bit_cast<uint4>(own));
    }
    has_written();
    if (!adds()) return;

    barrier_wait(&barriers.arrived, round % 2);
    constexpr int AT_ONCE = smaller(SPLITS, 8);  // blocks whose parts are in flight together
#pragma unroll
    for (int i = 0; i < 8; i++) totals[i / 4][i % 4] = 0;
#pragma unroll 1
    for (int first = 0; first < SPLITS; first += AT_ONCE) {
      uint4 parts[2 * AT_ONCE];
#pragma unroll
      for (int part = 0; part < 2 * AT_ONCE; part++)
        parts[part] = first + part / 2 < SPLITS ? load_relaxed(partial(split, first + part / 2, part % 2)) : uint4{};
#pragma unroll
      for (int i = 0; i < 8 * AT_ONCE; i++) totals[i / 4 % 2][i % 4] += bit_cast<Four<float>>(parts[i / 4]).at[i % 4];
    }
  }
};
