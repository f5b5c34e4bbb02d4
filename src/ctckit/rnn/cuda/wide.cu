// On Hopper, the whole recurrence of a large layer in one launch, with or without a projection. Floats are
// multiplied as TF32. wide_product.cuh has the products, and says why the barriers suffice. A step is:
//
//   forwards    z = W_hh h (whole), the cells, and with a projection h = W_hr m (split)
//   backwards   with a projection dm = W_hr^T dh (whole), the cells, and dh = W_hh^T dz (split)
//
// Owners:    a group of BLOCKS blocks takes one direction of TILES tiles of 64 sequences. A block owns 16 units, and a
//            thread a quad of them in two sequences, whose gates are its own sums. A thread also *carries* a quad
//            of h or dh for those sequences: its own units, or with a projection the columns that it adds up.
// Bound by:  the latency of the exchanges.
// Constants: those of quads.cuh and wide_product.cuh.
#define TENSOR_CORE_GRADE true
#include "rnn/cuda/wide_product.cuh"

constexpr int PADDED_UNITS = 16 * BLOCKS;
constexpr int STATE_WIDTH = PROJECTION ? SIDE * SPLIT_GROUPS : PADDED_UNITS;
constexpr int WIDE_WIDTH = (BACKWARD ? GATES : 1) * PADDED_UNITS;
constexpr int CARRIERS = PROJECTION ? ADDERS * SPLIT_GROUPS : BLOCKS;
constexpr bool PREFETCHES = !PROJECTION;  // with one, it slows a step by 3%
static_assert(BLOCKS % ADDERS == 0 && (PROJECTION || SPLITS == ADDERS));

DEVICE int group_of_block(const Job& job) { return job.first_group + blockIdx.x / BLOCKS; }
DEVICE int direction_of_block(const Job& job) { return group_of_block(job) % DIRECTIONS; }
DEVICE int first_sequence_of(const Job& job, int place) {
  return (group_of_block(job) / DIRECTIONS * TILES + place) * SIDE;
}

// Of the longest sequence in the block's tiles. By a whole warp.
DEVICE int steps_of(const Job& job) {
  int steps = 0;
  for (int sequence = threadIdx.x % 32; sequence < TILES * SIDE; sequence += 32)
    steps = max(steps, length_of(job, first_sequence_of(job, 0) + sequence));
  return uniform((int)max_over_lanes<32>(steps));
}

// A thread's share of the layer: a quad of cells and a quad of h, in each of two sequences.
template <class Cells, class Hidden>
struct Share {
  Cells cells[2];
  Hidden hidden[2];
  int unit, column;  // the first of each kind of quad
  bool carries;

  DEVICE Share(const Job& job, const Warpgroup& group) {
    unit = 16 * group.rank + group.first_column();
    column = PROJECTION ? SIDE * group.split_group + 16 * group.split + group.first_column() : unit;
    carries = !PROJECTION || group.adds();
#pragma unroll
    for (int which = 0; which < 2; which++) {
      int sequence = first_sequence_of(job, group.place) + group.sequence(which);
      cells[which].locate(job, sequence, direction_of_block(job), unit);
      if (PROJECTION) hidden[which].locate(job, sequence, direction_of_block(job), column, carries);
      else (Place&)hidden[which] = cells[which];
    }
  }
};

DEVICE Score weight_or_zero(const Score* matrix, bool is_there, int index) {
  return is_there ? matrix[index] : narrow(0);
}

DEVICE void load_all_weights(const Job& job, Shared& shared) {
  int rank = blockIdx.x % BLOCKS, first_k = rank % SPLITS * SPLIT_CHUNKS * DEPTH;
  const Score* hidden = direction_of_block(job) ? job.second_hidden_weights : job.hidden_weights;
  const Score* projection = direction_of_block(job) ? job.second_projection_weights : job.projection_weights;
  load_weights<WHOLE_CHUNKS, WHOLE_ROWS, !BACKWARD>(shared.whole_weights(), [&](int row, int k) {
    int unit = 16 * rank + column_of_row(row), gate = set_of_row(row);
    if (BACKWARD) return weight_or_zero(projection, unit < UNITS && k < HIDDEN, k * UNITS + unit);
    return weight_or_zero(hidden, gate < GATES && unit < UNITS && k < HIDDEN, (gate * UNITS + unit) * HIDDEN + k);
  });
  load_weights<SPLIT_CHUNKS, SIDE, !BACKWARD>(shared.split_weights(), [&](int row, int k) {
    int column = rank / SPLITS * SIDE + 16 * set_of_row(row) + column_of_row(row);
    int gate = (first_k + k) / PADDED_UNITS, unit = (first_k + k) % PADDED_UNITS;
    bool is_there = gate < WIDE_WIDTH / PADDED_UNITS && unit < UNITS && column < HIDDEN;
    if (BACKWARD) return weight_or_zero(hidden, is_there, (gate * UNITS + unit) * HIDDEN + column);
    return weight_or_zero(projection, is_there, column * UNITS + unit);
  });
}

DEVICE void serve(const Job& job, const Values& maps, Shared& shared, int place, int steps) {
  Courier courier(job, shared, place);
#pragma unroll 1
  for (int round = 0; round < steps; round++) {
    if (WHOLE_CHUNKS > 0) courier.serve_whole_product(maps, round, CARRIERS, !PROJECTION || courier.adds());
    if (SPLIT_CHUNKS > 0) courier.serve_split_product(maps, round);
  }
}

#if !BACKWARD

DEVICE void compute(const Job& job, Shared& shared) {
  Warpgroup group(shared);
  Share<ForwardCells, ForwardHidden> own(job, group);
  int steps = steps_of(job);
  FourUnits units(job, direction_of_block(job), own.unit);
  auto send_h = [&](int round) {
    if (!own.carries || round >= steps) return;
#pragma unroll
    for (int which = 0; which < 2; which++)
      put_operands(group.operand_row(job.state_operands, STATE_WIDTH, round, which) + own.column,
                   narrowed(own.hidden[which].h));
    group.has_written();
  };
#pragma unroll
  for (int which = 0; which < 2; which++) {
    own.hidden[which].begin(job);
    own.cells[which].begin(job);
  }

  send_h(0);
  if (steps > 0) group.wait_until_signalled(0);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    float sums[SIDE / 2];
    group.whole_product(sums);
    Advanced advanced[2];
#pragma unroll
    for (int which = 0; which < 2; which++) {
      Real from_h[GATES][4];
#pragma unroll
      for (int i = 0; i < 4 * GATES; i++) from_h[i / 4][i % 4] = sums[sum_index(i / 4, which, i % 4)];
      advanced[which] = own.cells[which].advance(step, units, from_h);
      if (!PROJECTION) own.hidden[which].advance(step, advanced[which].m);
    }

    // What other blocks wait for goes first.
    if (PROJECTION) {
#pragma unroll
      for (int which = 0; which < 2; which++)
        put_operands(group.operand_row(job.wide_operands, WIDE_WIDTH, step, which) + own.unit,
                     narrowed(advanced[which].m));
      group.has_written();
    } else {
      send_h(step + 1);
    }
    if (step + 1 < steps) group.wait_until_signalled(step + 1);
#pragma unroll
    for (ForwardCells& cells : own.cells) {
      cells.load(job, step + 1);
      if (PREFETCHES) cells.prefetch_gates(job, step + PREFETCH_STEPS);
    }
#pragma unroll
    for (int which = 0; which < 2; which++) own.cells[which].save(job, step, advanced[which]);
    if (PROJECTION) {
      Real totals[2][4] = {};
      group.split_product(job, step, totals);
#pragma unroll
      for (int which = 0; which < 2; which++) own.hidden[which].advance(step, totals[which]);
      send_h(step + 1);
    }
#pragma unroll
    for (const ForwardHidden& hidden : own.hidden) hidden.store(job, step);
  }

#pragma unroll
  for (int which = 0; which < 2; which++) {
    own.cells[which].finish(job);
    own.hidden[which].finish(job);
  }
}

#else

DEVICE void compute(const Job& job, Shared& shared) {
  Warpgroup group(shared);
  Share<BackwardCells, BackwardHidden> own(job, group);
  int steps = steps_of(job);
  FourUnits units(job, direction_of_block(job), own.unit);
  UnitSums sums = {};
#pragma unroll
  for (int which = 0; which < 2; which++) {
    own.hidden[which].begin(job, steps);
    own.cells[which].begin(job, steps);
  }

#pragma unroll 1
  for (int round = 0; round < steps; round++) {
    int step = steps - 1 - round;
    Real dm[2][4];
#pragma unroll
    for (int which = 0; which < 2; which++) own.hidden[which].gradient(step, dm[which]);
    if (PROJECTION) {
#pragma unroll
      for (int which = 0; own.carries && which < 2; which++)
        put_operands(group.operand_row(job.state_operands, STATE_WIDTH, round, which) + own.column,
                     narrowed(dm[which]));
      if (own.carries) group.has_written();
#pragma unroll
      for (int which = 0; which < 2; which++) own.hidden[which].store(job, step, dm[which]);
      float products[WHOLE_ROWS / 2];
      group.whole_product(products);
#pragma unroll
      for (int i = 0; i < 8; i++) dm[i / 4][i % 4] = products[sum_index(0, i / 4, i % 4)];
    }
    Retreated retreated[2];
#pragma unroll
    for (int which = 0; which < 2; which++) retreated[which] = own.cells[which].retreat(step, units, dm[which], sums);

    // What other blocks wait for goes first.
#pragma unroll
    for (int i = 0; i < 2 * GATES; i++) {
      int which = i / GATES, gate = i % GATES;
      Score* row = group.operand_row(job.wide_operands, WIDE_WIDTH, round, which);
      put_operands(row + gate * PADDED_UNITS + own.unit, retreated[which].hidden_dz(gate));
    }
    group.has_written();
    group.wait_until_signalled(round);
#pragma unroll
    for (int which = 0; which < 2; which++) {
      if (PREFETCHES) own.cells[which].prefetch(job, step - PREFETCH_STEPS);
      if (PREFETCHES) own.hidden[which].prefetch(job, step - PREFETCH_STEPS);
      own.cells[which].load(job, step - 1);
      own.hidden[which].load(job, step - 1);
    }
#pragma unroll
    for (int which = 0; which < 2; which++) own.cells[which].store(job, step, retreated[which]);

    Real totals[2][4] = {};
    group.split_product(job, round, totals);
#pragma unroll
    for (int which = 0; which < 2; which++) own.hidden[which].retreat(step, totals[which]);
  }

#pragma unroll
  for (int which = 0; which < 2; which++) {
    own.cells[which].finish(job, sums, which == 0);
    own.hidden[which].finish(job, own.cells[which]);
  }
}

#endif

RESIDENT_KERNEL(THREADS) wide_recurrence(const GRID_CONSTANT Job job, const GRID_CONSTANT Values maps) {
  Shared& shared = set_up_shared();
  load_all_weights(job, shared);
  show_to_products();
  __syncthreads();
  int courier = uniform((int)threadIdx.x / 32) - 4 * TILES;
  if (courier < 0) {
    if (TILES > 1) take_registers<232>();
    compute(job, shared);
  } else {
    if (TILES > 1) give_registers<40>();
    if (courier >= TILES) return;
    int steps = steps_of(job);
    if (threadIdx.x % 32 == 0) serve(job, maps, shared, courier, steps);
  }
}
