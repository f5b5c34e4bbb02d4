// The tier that takes any size and precision: cuBLAS multiplies by the recurrent weights, then one of these
// kernels does a step's cells. A thread owns a cell, and the order of launches is the only synchronisation.
// The states wait in global memory between launches. A launch with step -1 comes before the forward pass and
// after the backward pass.
#define TENSOR_CORE_GRADE false
#include "rnn/cells/lstm.cuh"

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
  cell.c = cell.state(job, job.step < 0 ? job.initial_cell : job.carried);
  Columns columns(job, cell.unit);
  if (job.step < 0) {
    cell.fill_padding(job, columns);
  } else {
    const Real* product = job.product + cell.state_index(job, 4);
    Real recurrent[4] = {product[0], product[UNITS], product[2 * UNITS], product[3 * UNITS]};
    cell.load(columns, job.step);
    cell.advance(job.step, UnitParameters(job, cell.direction, cell.unit), recurrent);
    __syncwarp();
    cell.store(columns, job.step, job.cells != nullptr);
  }
  job.carried[cell.state_index(job)] = cell.c;
  cell.store_state(job);
}

KERNEL(THREADS) step_backward(const GRID_CONSTANT Job job) {
  BackwardCell cell = {};
  locate(cell, job);
  if (!cell.exists) return;
  bool is_first = job.step == job.steps - 1;
  Columns columns(job, cell.unit);
  if (is_first) cell.fill_padding(job, columns);
  cell.dh = cell.active(job.step + 1) ? cell.state(job, job.product) : cell.state(job, job.d_final_hidden);
  cell.dc = is_first ? cell.state(job, job.d_final_cell) : cell.state(job, job.carried);
  Real sums[SUMMED_ROWS];
#pragma unroll
  for (int part = 0; part < SUMMED_ROWS; part++) sums[part] = is_first ? 0 : cell.own_sums(job)[part * UNITS];
  if (job.step < 0) {
    cell.store_state(job);
  } else {
    cell.load(columns, job.step);
    cell.retreat(job.step, UnitParameters(job, cell.direction, cell.unit), sums);
    cell.store_dz(in_row<4>(columns.dz, cell.row(job.step)), cell.active(job.step));
    cell.store_dz(job.step_dz + cell.state_index(job, 4), true);
    job.carried[cell.state_index(job)] = cell.dc;
  }
#pragma unroll
  for (int part = 0; part < SUMMED_ROWS; part++) cell.own_sums(job)[part * UNITS] = sums[part];
}
