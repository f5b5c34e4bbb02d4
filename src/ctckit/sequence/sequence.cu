// Each row of the result is a row of the source, or the fill pattern. `unit` is the size of the widest type to which
// every row is aligned.
//
// Bound by:  memory traffic. A filled row is never read, and in place a kept row is not touched.
// Owners:    `row_lanes` threads in each of `row_tiles` blocks share a row. Nothing is exchanged.
// Guards:    lengths are clamped to 0..T.
#include "runtime/cuda/common.cuh"

constexpr int THREADS = 256, UNROLL = 8;
enum Mode { MASK, REVERSE, LAST, SPREAD };

struct Job {
  const char* source;
  i64 source_step_stride, source_sequence_stride;
  char* result;
  i64 result_step_stride, result_sequence_stride;
  i64 steps, result_steps, sequences, row_size;
  Integers lengths;
  i64 mode, in_place, pattern;
  i64 unit, row_lanes, row_tiles;
};

// The step that a row comes from; -1 for the fill pattern.
DEVICE int source_step(int mode, int step, int length) {
  if (mode == MASK) return step < length ? step : -1;
  if (mode == REVERSE) return step < length ? length - 1 - step : step;
  if (mode == LAST) return length - 1;
  return step == length - 1 ? 0 : -1;
}

template <class Unit>
DEVICE void move(const Job& job) {
  unsigned lanes = job.row_lanes, tiles = job.row_tiles;
  i64 row_index = (i64)(blockIdx.x / tiles) * (THREADS / lanes) + threadIdx.x / lanes;
  if (row_index >= job.result_steps * job.sequences) return;
  Row at(row_index, job.result_steps, job.sequences, job.result_step_stride < job.result_sequence_stride);
  int origin = source_step(job.mode, at.step, max(min(job.lengths.get(at.sequence, job.steps), job.steps), 0LL));
  if (origin >= 0 && job.in_place) return;

  const Unit* from =
      (const Unit*)(job.source + origin * job.source_step_stride + at.sequence * job.source_sequence_stride);
  Unit* to = (Unit*)(job.result + at.step * job.result_step_stride + at.sequence * job.result_sequence_stride);
  i64 pattern[2] = {job.pattern, job.pattern};
  Unit fill, values[UNROLL];
  memcpy(&fill, pattern, sizeof fill);
  i64 units = job.row_size / sizeof(Unit), tile = UNROLL * lanes;
  for (i64 first = blockIdx.x % tiles * tile + threadIdx.x % lanes; first < units; first += tiles * tile) {
    unsigned count = min(units - first, tile);
#pragma unroll
    for (int i = 0; i < UNROLL; i++) values[i] = origin >= 0 && i * lanes < count ? from[first + i * lanes] : fill;
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
      if (i * lanes < count) to[first + i * lanes] = values[i];
  }
}

KERNEL(THREADS) move_rows(const GRID_CONSTANT Job job) {
  if (job.unit == 16) move<uint4>(job);
  else if (job.unit == 8) move<uint2>(job);
  else if (job.unit == 4) move<int>(job);
  else if (job.unit == 2) move<short>(job);
  else move<char>(job);
}
