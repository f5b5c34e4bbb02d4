// A whole forward pass of one step and few sequences, as in a decoder's loop: W_ih x, W_hh h, and the cells.
// Two calls of cuBLAS would take the host longer than this takes the GPU. The sums are plain, in Real.
// `input_product` is W_ih x alone, for a few steps. It takes each step of each sequence as a sequence.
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

// A warp's share of so many rows of x. It has none if `last` is negative.
struct Share {
  int unit, direction, first, last;  // `last` counts from `first`

  DEVICE Share(int rows) {
    int warp = blockIdx.x * WARPS + threadIdx.x / 32;
    unit = warp % UNITS, direction = warp / UNITS % DIRECTIONS;
    first = warp / (UNITS * DIRECTIONS) * SEQUENCES, last = rows - 1 - first;
  }

  DEVICE void multiply_input(const Job& job, Real* products) const {
    const Score* weights = direction ? job.second_input_weights : job.input_weights;
    multiply(products, weights, job.x + first * job.inputs, last, job.inputs, unit);
  }
};

KERNEL(32 * WARPS) one_step(const GRID_CONSTANT Job job) {
  Share own(job.sequences);
  int lane = threadIdx.x % 32;
  if (own.last < 0) return;
  Real input[GATES], recurrent[GATES] = {};
  own.multiply_input(job, input);
  if (job.initial_hidden != nullptr) {
    const Score* h = job.initial_hidden + (own.direction * job.sequences + own.first) * UNITS;
    multiply(recurrent, own.direction ? job.second_hidden_weights : job.hidden_weights, h, own.last, UNITS, own.unit);
  }
  ForwardCell cell = {};
  cell.locate(job, own.first + lane / 4, own.direction, own.unit, lane % 4 == 0);
  if (!cell.exists) return;
  cell.load_state(job);
  Columns columns(job, own.unit);
  cell.advance(0, unit_of(job, own.direction, own.unit), input, recurrent);
  cell.store(columns, 0, job.cells != nullptr);
  if (!cell.active(0)) cell.pad(job, columns, 0);
  cell.store_state(job);
}

KERNEL(32 * WARPS) input_product(const GRID_CONSTANT Job job) {
  Share own(job.steps * job.sequences);
  int lane = threadIdx.x % 32;
  if (own.last < 0) return;
  Real input[GATES];
  own.multiply_input(job, input);
  if (lane % 4 != 0 || lane / 4 > own.last) return;
  Score* gates = in_row<SAVED_GATES>(job.gates + own.unit, (own.first + lane / 4) * DIRECTIONS + own.direction);
#pragma unroll
  for (int gate = 0; gate < GATES; gate++) gates[gate * UNITS] = narrow(input[gate]);
}
