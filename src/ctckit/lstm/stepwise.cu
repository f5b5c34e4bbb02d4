// The tier that takes any size and precision: cuBLAS multiplies by the recurrent weights, then one of these
// kernels does a step's cells. A thread owns a cell, and the order of launches is the only synchronisation.
// The states wait in global memory between launches. A launch with step -1 comes before the forward pass and
// after the backward pass.
#include "cell.cuh"

constexpr int THREADS = 128;

DEVICE void locate(Place& place, const Job& job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, row = thread / UNITS;
  place.locate(job, row / DIRECTIONS, row % DIRECTIONS, thread % UNITS);
}

KERNEL(THREADS) step_forward(const GRID_CONSTANT Job job) {
  ForwardCell cell = {};
  locate(cell, job);
  if (!cell.exists) return;
  cell.h = cell.state(job, job.step < 0 ? job.initial_hidden : job.final_hidden);
  cell.c = cell.state(job, job.step < 0 ? job.initial_cell : job.final_cell);
  if (job.step >= 0) {
    const Real* product = job.product + cell.state_index(job, 4);
    Real recurrent[4] = {product[0], product[UNITS], product[2 * UNITS], product[3 * UNITS]};
    cell.load(job, job.step);
    cell.advance(job.step, UnitParameters(job, cell.direction, cell.unit), recurrent);
    cell.store(job, job.step);
  }
  cell.store_state(job);
}

KERNEL(THREADS) step_backward(const GRID_CONSTANT Job job) {
  BackwardCell cell = {};
  locate(cell, job);
  if (!cell.exists) return;
  bool is_first = job.step == job.steps - 1;
  Real dh = is_first ? 0 : cell.state(job, job.product), sums[SUMS];
  cell.d_final_h = cell.state(job, job.d_final_hidden);
  cell.dc = cell.state(job, is_first ? job.d_final_cell : job.carried_dc);
#pragma unroll
  for (int part = 0; part < SUMS; part++) sums[part] = is_first ? 0 : cell.own_sums(job)[part * UNITS];
  if (job.step < 0) {
    cell.store_state(job, dh);
  } else {
    if (cell.active(job.step)) cell.c = job.cells[cell.index(job, job.step)];
    cell.load(job, job.step);
    cell.retreat(job.step, UnitParameters(job, cell.direction, cell.unit), dh, sums);
    cell.store_dz(job.dz + cell.index(job, job.step, 4));
    cell.store_dz(job.step_dz + cell.state_index(job, 4));
    job.carried_dc[cell.state_index(job)] = cell.dc;
  }
#pragma unroll
  for (int part = 0; part < SUMS; part++) cell.own_sums(job)[part * UNITS] = sums[part];
}
