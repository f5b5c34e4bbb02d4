// The tier that takes any size and precision: cuBLAS multiplies by the recurrent weights, then one of these
// kernels does a step's cells. A thread owns a cell, and the order of launches is the only synchronisation.
// The states wait in global memory between launches. Backwards, cuBLAS adds its product to the dh that the
// kernel leaves: 0, or the final state's gradient if the sequence has not begun.
//
// With a projection, the cells see h before it, and cuBLAS projects it between launches. The kernels move the
// projected h, or its gradient, between the rows of a step and those of its frames; that takes one launch more.
#define TENSOR_CORE_GRADE false
#include "rnn/cuda/cell.cuh"

constexpr int THREADS = 128;

DEVICE void locate(Place& place, const Job& job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, row = thread / UNITS;
  place.locate(job, row / DIRECTIONS, row % DIRECTIONS, thread % UNITS);
}

// Whichever way a sequence runs, the frames from its length on are padding.
DEVICE bool pads(const Place& place, const Job& job) { return !place.active(job.step) && job.step < job.steps; }

// Calls `move(latest, frame)` with the indices of the thread's share of the projected h, for that row of frames.
template <class Move>
DEVICE void share_projected(const Place& place, const Job& job, int row, Move move) {
  i64 latest = (place.direction * job.sequences + place.sequence) * job.projection;
  for (int i = place.unit; i < job.projection; i += UNITS) move(latest + i, row * job.projection + i);
}

DEVICE void keep_projected(const Place& place, const Job& job, int step) {
  if (step < 0 || step >= job.steps) return;
  int row = place.active(step) ? place.row(step) : place.row_of_frame(job, step);
  share_projected(place, job, row, [&](i64 latest, i64 frame) {
    job.projected_steps[frame] = place.active(step) ? job.projected[latest] : narrow(place.bad_length ? not_a_number() : 0);
  });
}

KERNEL(THREADS) step_forward(const GRID_CONSTANT Job job) {
  ForwardCell cell = {};
  locate(cell, job);
  if (!cell.exists) return;
  if (job.step == 0) cell.load_state(job);
  else cell.h = cell.state(job, job.final_hidden), cell.c = cell.state(job, job.carried);
  Columns columns(job, cell.unit);
  Real recurrent[GATES] = {};
#pragma unroll
  for (int gate = 0; gate < GATES; gate++)
    if (job.product != nullptr) recurrent[gate] = job.product[cell.state_index(job, GATES) + gate * UNITS];
  cell.load(columns, job.step);
  cell.advance(job.step, unit_of(job, cell.direction, cell.unit), recurrent);
  __syncwarp();
  cell.store(columns, job.step, job.cells != nullptr);
  if (pads(cell, job)) cell.pad(job, columns, job.step);
  job.carried[cell.state_index(job)] = cell.c;
  cell.store_state(job);
  keep_projected(cell, job, job.step - 1);
  if (job.step == job.steps && cell.length == 0 && !cell.bad_length)
    share_projected(cell, job, 0, [&](i64 latest, i64) {
      job.projected[latest] = job.given_projected != nullptr ? job.given_projected[latest] : narrow(0);
    });
}

KERNEL(THREADS) step_backward(const GRID_CONSTANT Job job) {
  BackwardCell cell = {};
  locate(cell, job);
  if (!cell.exists) return;
  bool is_first = job.turn == 0;
  Columns columns(job, cell.unit);
  cell.dh = is_first ? cell.state(job, job.d_final_hidden) : cell.state(job, job.product);
  cell.dc = is_first ? cell.state(job, job.d_final_cell) : cell.state(job, job.carried);
  Real sums[SUMMED_ROWS];
#pragma unroll
  for (int part = 0; part < SUMMED_ROWS; part++)
    sums[part] = is_first || part >= CHANGING_ROWS ? 0 : cell.own_sums(job)[part * UNITS];
  cell.load(columns, job.step, job.projection == 0);
  cell.retreat(job.step, unit_of(job, cell.direction, cell.unit), sums);
  cell.store_dz(columns, cell.row(job.step), cell.active(job.step));
  cell.store_step_dz(job);
  if (pads(cell, job)) cell.pad(job, columns, job.step);
  if (cell.active(job.step)) cell.dh = 0;
  job.product[cell.state_index(job)] = cell.dh, job.carried[cell.state_index(job)] = cell.dc;
  if (job.step == 0) cell.store_state(job);
#pragma unroll
  for (int part = 0; part < SUMMED_ROWS; part++)
    if (is_first || part < CHANGING_ROWS) cell.own_sums(job)[part * UNITS] = sums[part];
  if (job.projected_steps != nullptr) keep_projected(cell, job, job.step);
  // What the step before gets from outside. cuBLAS adds what it gets from this one.
  share_projected(cell, job, cell.row(job.step - 1), [&](i64 latest, i64 frame) {
    Real given = job.step == cell.length && job.given_projected != nullptr ? widen(job.given_projected[latest]) : 0;
    job.projected[latest] = narrow(cell.active(job.step - 1) ? given + widen(job.d_projected_output[frame]) : given);
  });
}
