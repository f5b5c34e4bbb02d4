// First pass: one read of each frame in use gives its softmax statistics and the emissions that the sweep needs,
// as exp(score - the frame's maximum). GROUP lanes own a frame; nothing is shared between groups.
//
// Bound by:  memory traffic when there are many classes.
// Also:      clears the counters and the edges, which the sweep expects to be 0.
#pragma once
#include "loss/cuda/job.cuh"
#include "runtime/cuda/softmax.cuh"

constexpr int ROW_THREADS = 256;

DEVICE Value split_exp(Real score) {
  bool possible = score > LOWEST_SCORE && score <= 0;
  score = possible ? score : 0;
  Real power = rint(score * LOG2_E);
  Exponent exponent = possible ? (Exponent)power : ZERO;
  if constexpr (DOUBLE)
    return {exponential(fma(power, (Real)2.121944400546905827679e-4, fma(power, (Real)-0.693359375, score))), exponent};
  constexpr Real LOG2_E_REST = 1.4426950408889634074 - (double)LOG2_E;
  return {fast_exp2(fma(score, LOG2_E_REST, fma(score, LOG2_E, -power))), exponent};
}

KERNEL(ROW_THREADS) read_rows(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * ROW_THREADS + threadIdx.x;
  if (thread < 2) job.counters[thread] = 0;
  i64 edges = job.sequences * 2 * (job.strips - 1) * job.edge_stride;
#pragma unroll 1
  for (i64 i = thread; i < edges; i += (i64)gridDim.x * ROW_THREADS) job.edges[i] = {0, 0};
  if (job.frames == 0) return;

  int lane = threadIdx.x % GROUP;
  i64 rows = job.frames * job.sequences;
  Row at((unsigned)min(thread / GROUP, rows - 1), job.frames, job.sequences, job.frame_stride < job.sequence_stride);
  Extent sequence(job, at.sequence);
  // An idle group reads nothing, but takes part in its warp's shuffles.
  int classes = thread / GROUP < rows && at.step < sequence.frames ? job.classes : 0;
  const Score* row = job.scores + at.step * job.frame_stride + at.sequence * job.sequence_stride;

  // The first labels are fetched now, so that their latency passes under the row's.
  constexpr int EARLY_LABELS = 32 / GROUP;
  auto class_at = [&](int position) {
    return position < sequence.length ? sequence.label(job, position) : (int)job.blank;
  };
  int early[EARLY_LABELS];
#pragma unroll
  for (int i = 0; i < EARLY_LABELS; i++) early[i] = emissions_by_class(job) ? 0 : class_at(lane + i * GROUP);

  Softmax softmax;
  for (int start = 0; start < classes; start += TILE) {
    Real values[UNROLL];
    load_tile(values, row, start + lane, classes);
    softmax.add(values);
  }
  softmax.join_lanes();
  if (classes == 0) return;

  i64 index = at.sequence * job.frames + at.step;
  Real shift = softmax.shift();
  if (lane == 0) job.softmax[index] = {shift, softmax.reciprocal_sum()};
  Value* emissions = job.emissions + index * job.columns;
  if (emissions_by_class(job)) {
#pragma unroll 4
    for (int column = lane; column < classes; column += GROUP)
      emissions[column] = split_exp(widen(row[column]) - shift);
    return;
  }
  auto write = [&](int position, Real score) {
    emissions[position < sequence.length ? position : (int)job.width] = split_exp(score - shift);
  };
  Real scores[EARLY_LABELS];
#pragma unroll
  for (int i = 0; i < EARLY_LABELS; i++) scores[i] = widen(row[early[i]]);
#pragma unroll
  for (int i = 0; i < EARLY_LABELS; i++)
    if (lane + i * GROUP <= sequence.length) write(lane + i * GROUP, scores[i]);
#pragma unroll 2
  for (int position = 32 + lane; position <= sequence.length; position += GROUP)
    write(position, widen(row[class_at(position)]));
}
