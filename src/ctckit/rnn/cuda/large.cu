// On Hopper, the whole recurrence of a large layer of halves in one launch, with or without a projection. The weights
// stay in registers and shared memory. large_product.cuh multiplies, large_exchange.cuh passes values between blocks,
// and large_block.cuh joins the two. A step is:
//
//   forwards    gather h, z = W_hh h (whole), the cells, and with a projection h = W_hr m (split) and its sum
//   backwards   with a projection gather dh and dm = W_hr^T dh (whole), the cells, dh = W_hh^T dz (split) and its sum
//
// Owners:    a group of BLOCKS blocks takes one direction of SEQUENCES sequences. A block owns BLOCK_UNITS units.
//            As many blocks as it takes also own BLOCK_COLUMNS columns of h each. A thread has at most one quad of
//            units and one of columns (see quads.cuh).
// Bound by:  the exchanges, products and cells, which follow one another. Loads and stores go beside a product.
// Barriers:  shared memory holds an operand, then sums, then an operand again, and so on. A block barrier lies between
//            the writing and the reading of each. So the next one's barrier lies between that reading and the next
//            writing of the same place. That is also why the sums of both products can have the same room.
// Constants: those of quads.cuh, WARPGROUPS, BLOCKS, BLOCK_UNITS, BLOCK_COLUMNS, SEQUENCES, WHOLE_ROW_GROUPS,
//            WHOLE_IN_REGISTERS, SPLIT_IN_REGISTERS, SHARED_BYTES.
#define TENSOR_CORE_GRADE true
#define OPERANDS HALVES  // for operands.cuh, as is the next
#define SHORT_MMA false
#include "rnn/cuda/large_block.cuh"

#if !BACKWARD

RESIDENT_KERNEL(THREADS) large_recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  WholeProduct whole(job, self);
#if PROJECTION
  SplitProduct split(job, self);
#endif
  ForwardCells cells;
  ForwardHidden hidden;
  self.locate(cells, hidden, job);
  cells.begin(job);
  hidden.begin(job);

  // Nobody waits for these, so they are left until the next step's product is under way.
  Advanced advanced = {};
  auto load_and_store = [&](int step) {
    if (self.has_cells()) {
      cells.load(job, step + 1);
      cells.save(job, step, advanced);
      cells.prefetch_gates(job, step + PREFETCH_STEPS);
    }
    if (self.has_hidden()) hidden.store(job, step);
  };

#pragma unroll 1
  for (int step = 0; step < self.steps; step++) {
    if (self.has_hidden()) whole.gathering.send(step, hidden.h);
    whole.gather_and_multiply(step, [&] { load_and_store(step - 1); });
    FourUnits units = self.own_units();  // loaded while other warps finish
    __syncthreads();
    advanced = {};
    if (self.has_cells()) {
      Real from_h[GATES][4];
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) whole.result(gate, from_h[gate]);
      advanced = cells.advance(step, units, from_h);
    }
#if PROJECTION
    if (self.has_cells()) split.put_operand(0, narrowed(advanced.m));
    split.multiply_and_send(step, [] {});
    split.collect(step);
    if (self.has_hidden()) {
      Real new_h[4];
      split.result(new_h);
      hidden.advance(step, new_h);
    }
#else
    hidden.advance(step, advanced.m);
#endif
  }

  load_and_store(self.steps - 1);
  cells.finish(job);
  hidden.finish(job);
}

#else

RESIDENT_KERNEL(THREADS) large_recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  SplitProduct split(job, self);
#if PROJECTION
  WholeProduct whole(job, self);
#endif
  BackwardCells cells;
  BackwardHidden hidden;
  UnitSums sums = {};
  self.locate(cells, hidden, job);
  cells.begin(job, self.steps);
  hidden.begin(job, self.steps);

#pragma unroll 1
  for (int round = 0; round < self.steps; round++) {
    int step = self.steps - 1 - round;
    Real dm[4];
    hidden.gradient(step, dm);
#if PROJECTION
    if (self.has_hidden()) {
      whole.gathering.send(round, dm);
      hidden.store(job, step, dm);
    }
    whole.gather_and_multiply(round, [] {});
    __syncthreads();
    if (self.has_cells()) whole.result(0, dm);
#endif
    Retreated retreated = {};
    if (self.has_cells()) {
      retreated = cells.retreat(step, self.own_units(), dm, sums);
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) split.put_operand(gate, retreated.hidden_dz(gate));
    }
    split.multiply_and_send(round, [&] {
      if (self.has_cells()) {
        cells.load(job, step - 1);
        cells.store(job, step, retreated);
        cells.prefetch(job, step - PREFETCH_STEPS);
      }
      if (self.has_hidden()) {
        hidden.load(job, step - 1);
        hidden.prefetch(job, step - PREFETCH_STEPS);
      }
    });
    split.collect(round);
    if (self.has_hidden()) {
      Real earlier_dh[4];
      split.result(earlier_dh);
      hidden.retreat(step, earlier_dh);
    }
  }

  cells.finish(job, sums, true);
  hidden.finish(job, cells);
}

#endif
