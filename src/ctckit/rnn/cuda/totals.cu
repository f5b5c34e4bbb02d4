// What a layer's large products need besides cuBLAS.
//
// add_up            adds the sequences' sums up for the biases and peepholes, in a fixed order. A block owns 32
//                   columns, and each of its warps every eighth sequence. One barrier comes before the last sum.
// clear_fresh_rows  zeroes hidden_dz where a step follows a reset, as that step began with h = 0 and not with its
//                   neighbour's output. ROW_THREADS threads own a row.
// carry_initial     copies the initial h, with zeros where a reset drops it. A thread owns a value.
// copy_rows         copies a matrix to wider rows, padded with zeros, or back. A warp owns a row.
#include "rnn/cuda/job.cuh"

constexpr int WARPS = 8, ROW_THREADS = 8, COLUMNS = DIRECTIONS * SUMMED_ROWS * UNITS;

DEVICE i64 thread_of_grid() { return (i64)blockIdx.x * 32 * WARPS + threadIdx.x; }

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

KERNEL(32 * WARPS) clear_fresh_rows(const GRID_CONSTANT Job job) {
  constexpr int ROW_BYTES = GATES * UNITS * sizeof(Score);
  using Word = Either<ROW_BYTES % sizeof(uint4) == 0, uint4, Score>::Type;
  i64 row = thread_of_grid() / ROW_THREADS;
  // Running backwards, a step is entered from the frame after it, where the next sequence begins.
  bool backwards = job.reverse || row % DIRECTIONS == 1;
  i64 reset = row / DIRECTIONS + (backwards ? job.sequences : 0);
  if (reset >= job.steps * job.sequences || !job.resets[reset]) return;
  Word* words = (Word*)(job.hidden_dz + row * GATES * UNITS);
  for (int at = threadIdx.x % ROW_THREADS; at < ROW_BYTES / sizeof(Word); at += ROW_THREADS) words[at] = Word{};
}

KERNEL(32 * WARPS) carry_initial(const GRID_CONSTANT Job job) {
  i64 at = thread_of_grid(), row = at / (job.projection ? job.projection : UNITS);
  if (row >= DIRECTIONS * job.sequences) return;
  bool backwards = job.reverse || row >= job.sequences;
  bool is_dropped = !backwards && job.resets[row];
  job.carried_initial[at] = is_dropped ? narrow(0) : job.initial_hidden[at];
}

template <class Word>
DEVICE void copy_row(Word* to, const Word* from, int columns, int copy_columns) {
#pragma unroll 8
  for (int at = threadIdx.x % 32; at < copy_columns; at += 32) to[at] = at < columns ? from[at] : Word{};
}

KERNEL(32 * WARPS) copy_rows(const GRID_CONSTANT Job job) {
  i64 row = thread_of_grid() / 32;
  if (row >= job.rows) return;
  const Score* from = job.source + row * job.source_stride;
  Score* to = job.copy + row * job.copy_stride;
  constexpr int PER_WORD = sizeof(uint2) / sizeof(Score);
  if (((u64)from | (u64)to) % sizeof(uint2) == 0 && job.columns % PER_WORD == 0)
    copy_row((uint2*)to, (const uint2*)from, job.columns / PER_WORD, job.copy_columns / PER_WORD);
  else copy_row(to, from, job.columns, job.copy_columns);
}
