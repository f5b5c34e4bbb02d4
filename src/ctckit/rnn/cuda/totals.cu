// Adds the sequences' sums up into the gradients of the biases and peepholes, in a fixed order.
// A block owns 32 columns, and each of its warps every eighth sequence. One barrier comes before the last sum.
#include "rnn/cuda/job.cuh"

constexpr int WARPS = 8, COLUMNS = DIRECTIONS * SUMMED_ROWS * UNITS;

KERNEL(32 * WARPS) add_up(const GRID_CONSTANT Job job) {
  Real* parts = (Real*)shared_memory();
  int column = blockIdx.x * 32 + threadIdx.x % 32;
  Real total = 0;
#pragma unroll 8
  for (i64 sequence = threadIdx.x / 32; sequence < job.sequences; sequence += WARPS)
    total += column < COLUMNS ? job.sums[sequence * COLUMNS + column] : 0;
  parts[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= 32 || column >= COLUMNS) return;
  for (int warp = 1; warp < WARPS; warp++) total += parts[32 * warp + threadIdx.x];
  // Two biases with the same gradient get a copy each, because a gradient is scaled and clipped in place.
  constexpr int COPIED = TWO_DZ ? 0 : GATES;
  int index = column % (SUMMED_ROWS * UNITS);
  Score* vectors = job.d_vectors + column / (SUMMED_ROWS * UNITS) * (SUMMED_ROWS + COPIED) * UNITS;
  vectors[COPIED * UNITS + index] = narrow(total);
  if (index < COPIED * UNITS) vectors[index] = narrow(total);
}
