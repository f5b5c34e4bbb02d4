// A whole forward pass of one step and few sequences, as in a decoder's loop: W_ih x, W_hh h, and the cells.
// Two calls of cuBLAS would take the host longer than this takes the GPU. The sums are plain, in Real.
//
// Owners:    a warp has one unit of one direction for eight sequences, and its lanes share the depth.
// Barriers:  none. Nothing that is written is read.
#define TENSOR_CORE_GRADE false
#include "rnn/cuda/cell.cuh"

constexpr int WARPS = 4, SEQUENCES = 8;

// Leaves in sums[0] of lane i the warp's total of sums[i]. At each turn a lane hands half of its sums over.
template <int HALF = 16>
DEVICE void add_up(Real (&sums)[32]) {
  bool upper = threadIdx.x & HALF;
#pragma unroll
  for (int i = 0; i < HALF; i++)
    sums[i] = (upper ? sums[i + HALF] : sums[i]) + __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[i + HALF], HALF);
  if constexpr (HALF > 1) add_up<HALF / 2>(sums);
}

// Gives lanes 4s to 4s + 3 the products of sequence s. A sequence that does not exist repeats the last.
DEVICE void multiply(Real* products, const Score* weights, const Score* rows, int last, int depth, int unit) {
  Real sums[32] = {};
#pragma unroll 4
  for (int k = threadIdx.x % 32; k < depth; k += 32) {
    Real weight[GATES];
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) weight[gate] = widen(weights[(i64)(gate * UNITS + unit) * depth + k]);
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (i % 4 < GATES) sums[i] = fma(weight[i % 4], widen(rows[(i64)min(i / 4, last) * depth + k]), sums[i]);
  }
  add_up(sums);
#pragma unroll
  for (int gate = 0; gate < GATES; gate++) products[gate] = __shfl_sync(ALL_LANES, sums[0], threadIdx.x % 32 / 4 * 4 + gate);
}

KERNEL(32 * WARPS) one_step(const GRID_CONSTANT Job job) {
  int warp = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  int unit = warp % UNITS, direction = warp / UNITS % DIRECTIONS, first = warp / (UNITS * DIRECTIONS) * SEQUENCES;
  int last = job.sequences - 1 - first;
  if (last < 0) return;
  Real input[GATES], recurrent[GATES] = {};
  const Score* x = job.x + first * job.inputs;
  multiply(input, direction ? job.second_input_weights : job.input_weights, x, last, job.inputs, unit);
  if (job.initial_hidden != nullptr) {
    const Score* h = job.initial_hidden + (direction * job.sequences + first) * UNITS;
    multiply(recurrent, direction ? job.second_hidden_weights : job.hidden_weights, h, last, UNITS, unit);
  }
  ForwardCell cell = {};
  cell.locate(job, first + lane / 4, direction, unit, lane % 4 == 0);
  if (!cell.exists) return;
  cell.load_state(job);
  Columns columns(job, unit);
  cell.advance(0, unit_of(job, direction, unit), input, recurrent);
  cell.store(columns, 0, job.cells != nullptr);
  if (!cell.active(0)) cell.pad(job, columns, 0);
  cell.store_state(job);
}
