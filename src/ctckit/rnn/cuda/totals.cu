// What a layer's large products need besides cuBLAS.
//
// add_up         adds the sequences' sums up for the biases and peepholes, in a fixed order. A block owns 32 columns,
//                and each of its warps every eighth sequence. One barrier comes before the last sum.
// carry_states   copies each h that a step may have started from, or zeros if a reset came between. ROW_THREADS
//                threads own a row. To clear the few rows of dz instead would be quicker, but an h may be infinite.
// copy_rows      copies a matrix to wider rows, padded with zeros, or back. LONG_ROW_THREADS threads own a row.
#include "rnn/cuda/job.cuh"

constexpr int WARPS = 8, COLUMNS = DIRECTIONS * SUMMED_ROWS * UNITS;
constexpr int ROW_THREADS = 8;        // as in backward.py; a whole warp would be mostly idle on a narrow layer's row
constexpr int LONG_ROW_THREADS = 64;  // as in passes.py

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

// By so many THREADS. The copy has zeros past the first `kept` words.
template <int THREADS, class Word>
DEVICE void copy_words(Word* to, const Word* from, int kept, int words) {
  constexpr int AT_ONCE = 4;  // loads that are under way before the first store waits for one
  for (int first = threadIdx.x % THREADS; first < words; first += AT_ONCE * THREADS) {
    Word loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0, at = first; i < AT_ONCE; i++, at += THREADS)
      if (at < kept) loaded[i] = from[at];
#pragma unroll
    for (int i = 0, at = first; i < AT_ONCE; i++, at += THREADS)
      if (at < words) to[at] = loaded[i];
  }
}

// The same for values, in the widest words that their addresses and numbers allow.
template <int THREADS>
DEVICE void copy_row(Score* to, const Score* from, int kept, int values) {
  int kept_bytes = kept * sizeof(Score), bytes = values * sizeof(Score);
  unsigned alignment = (u64)to | (u64)from | kept_bytes | bytes;
  if (alignment % 16 == 0) copy_words<THREADS>((uint4*)to, (const uint4*)from, kept_bytes / 16, bytes / 16);
  else if (alignment % 8 == 0) copy_words<THREADS>((uint2*)to, (const uint2*)from, kept_bytes / 8, bytes / 8);
  else copy_words<THREADS>(to, from, kept, values);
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
  copy_row<ROW_THREADS>(to, from, is_dropped ? 0 : width, width);
}

KERNEL(32 * WARPS) copy_rows(const GRID_CONSTANT Job job) {
  i64 row = ((i64)blockIdx.x * 32 * WARPS + threadIdx.x) / LONG_ROW_THREADS;
  if (row >= job.rows) return;
  const Score* from = job.source + row * job.source_stride;
  copy_row<LONG_ROW_THREADS>(job.copy + row * job.copy_stride, from, job.columns, job.copy_columns);
}
