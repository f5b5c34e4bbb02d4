// First pass: one read of each frame in use gives its softmax statistics and the emissions that the sweep needs,
// as exp(score - the frame's maximum). GROUP lanes own a frame; nothing is shared between groups.
//
// Bound by:  memory traffic when there are many classes.
// Also:      clears the counters and the edges, which the sweep expects to be 0.
#pragma once
#include "lattice.cuh"
#include "softmax.cuh"

constexpr int ROW_THREADS = 256;

DEVICE Value split_exp(Real score) {
  if (!(score > LOWEST_SCORE && score <= 0)) return zero();
  Real power = rint(score * LOG2_E);
  if constexpr (DOUBLE)
    return {exponential(fma(power, (Real)2.121944400546905827679e-4, fma(power, (Real)-0.693359375, score))),
            (Exponent)power};
  constexpr Real LOG2_E_REST = 1.4426950408889634074 - (double)LOG2_E;
  return {fast_exp2(fma(score, LOG2_E_REST, fma(score, LOG2_E, -power))), (Exponent)power};
}

KERNEL(ROW_THREADS) read_rows(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * ROW_THREADS + threadIdx.x;
  if (thread < 2) job.counters[thread] = 0;
  i64 edges = job.sequences * 2 * (job.strips - 1) * job.edge_stride;
  for (i64 i = thread; i < edges; i += (i64)gridDim.x * ROW_THREADS) job.edges[i] = {0, 0};
  if (job.frames == 0) return;

  int lane = threadIdx.x % GROUP;
  i64 rows = job.frames * job.sequences;
  Row at(min(thread / GROUP, rows - 1), job.frames, job.sequences, job.frame_stride < job.sequence_stride);
  Sequence sequence(job, at.sequence);
  // An idle group reads nothing, but takes part in its warp's shuffles.
  int classes = thread / GROUP < rows && at.step < sequence.frames ? job.classes : 0;
  const Score* row = job.logits + at.step * job.frame_stride + at.sequence * job.sequence_stride;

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
  if (lane == 0) job.softmax[index] = {shift, softmax.sum == 0 ? 1 : 1 / softmax.sum};
  Value* emissions = job.emissions + index * job.columns;
  if (emissions_by_class(job)) {
#pragma unroll 4
    for (int column = lane; column < classes; column += GROUP)
      emissions[column] = split_exp(widen(row[column]) - shift);
    return;
  }
#pragma unroll 4
  for (int position = lane; position <= sequence.length; position += GROUP) {
    bool is_label = position < sequence.length;
    Real score = widen(row[is_label ? sequence.label(job, position) : job.blank]);
    emissions[is_label ? position : job.width] = split_exp(score - shift);
  }
}
