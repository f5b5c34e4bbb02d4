// What a layer's large products need besides cuBLAS.
//
// add_up         adds the sequences' sums up for the biases and peepholes, in a fixed order. A block owns 32 columns,
//                and each of its warps every eighth sequence. One barrier comes before the last sum.
// carry_states   copies each h that a step may have started from, or zeros if a reset came between. ROW_THREADS
//                threads own a row. To clear the few rows of dz instead would be quicker, but an h may be infinite.
// copy_rows      copies a matrix to wider rows, padded with zeros, or back. A warp owns a row.
#include "rnn/cuda/job.cuh"

constexpr int WARPS = 8, COLUMNS = DIRECTIONS * SUMMED_ROWS * UNITS;
constexpr int ROW_THREADS = 8;  // as in backward.py; a whole warp would be mostly idle on a narrow layer's row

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

template <class Word>
DEVICE void carry_row(Word* to, const Word* from, int bytes, bool is_dropped) {
  constexpr int AT_ONCE = 4;  // loads that are under way before the first store waits for one
  int words = bytes / sizeof(Word);
  for (int first = threadIdx.x % ROW_THREADS; first < words; first += AT_ONCE * ROW_THREADS) {
    Word loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0, at = first; i < AT_ONCE; i++, at += ROW_THREADS)
      if (at < words && !is_dropped) loaded[i] = from[at];
#pragma unroll
    for (int i = 0, at = first; i < AT_ONCE; i++, at += ROW_THREADS)
      if (at < words) to[at] = loaded[i];
  }
}

KERNEL(32 * WARPS) carry_states(const GRID_CONSTANT Job job) {
  i64 row = ((i64)blockIdx.x * 32 * WARPS + threadIdx.x) / ROW_THREADS;
  i64 output_rows = job.steps * job.sequences * DIRECTIONS;
  i64 state = row - output_rows, width = job.projection ? job.projection : UNITS;
  bool is_initial = state >= 0;
  if (is_initial && (state >= DIRECTIONS * job.sequences || job.initial_hidden == nullptr || job.steps == 0)) return;
  bool backwards = job.reverse || (is_initial ? state / job.sequences : row % DIRECTIONS) == 1;
  // The reset that stands between this state and the step that would read it.
  i64 reset = is_initial ? state % job.sequences : row / DIRECTIONS + (backwards ? 0 : job.sequences);
  bool is_dropped = !(is_initial && backwards) && reset < job.steps * job.sequences && job.resets[reset];
  const Score* from = is_initial ? job.initial_hidden + state * width : job.output + row * width;
  Score* to = is_initial ? job.carried_initial + state * width : job.carried_output + row * width;
  int bytes = width * sizeof(Score);
  if (((u64)from | bytes) % sizeof(uint4) == 0) carry_row((uint4*)to, (const uint4*)from, bytes, is_dropped);
  else if (((u64)from | bytes) % sizeof(uint2) == 0) carry_row((uint2*)to, (const uint2*)from, bytes, is_dropped);
  else carry_row(to, from, bytes, is_dropped);
}

template <class Word>
DEVICE void copy_row(Word* to, const Word* from, int columns, int copy_columns) {
#pragma unroll 8
  for (int at = threadIdx.x % 32; at < copy_columns; at += 32) to[at] = at < columns ? from[at] : Word{};
}

KERNEL(32 * WARPS) copy_rows(const GRID_CONSTANT Job job) {
  i64 row = (i64)blockIdx.x * WARPS + threadIdx.x / 32;
  if (row >= job.rows) return;
  const Score* from = job.source + row * job.source_stride;
  Score* to = job.copy + row * job.copy_stride;
  constexpr int PER_WORD = sizeof(uint2) / sizeof(Score);
  if (((u64)from | (u64)to) % sizeof(uint2) == 0 && job.columns % PER_WORD == 0)
    copy_row((uint2*)to, (const uint2*)from, job.columns / PER_WORD, job.copy_columns / PER_WORD);
  else copy_row(to, from, job.columns, job.copy_columns);
}
