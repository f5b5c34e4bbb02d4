// Third pass: gradient = weight * (softmax - occupancy), with one read and one write of each frame in the window.
//
// Bound by:  memory traffic. Frames are taken last to first, as the first pass left the last ones in the L2.
// Owners:    a group of GROUP lanes has TILE classes of a frame, and their totals in shared memory.
// Sums:      a class's positions are added as integers, so the order of the atomics does not matter. The blank
//            gets what the labels leave of 1.
// Barriers:  warp barriers around the atomics; no group reads another's totals.
#pragma once
#include "loss/cuda/rows.cuh"

using Fixed = Either<DOUBLE, u64, unsigned>::Type;
constexpr Fixed FIXED_ONE = (Fixed)1 << (DOUBLE ? 61 : 30);
constexpr int SCANNED_AT_ONCE = 8;

KERNEL(ROW_THREADS) write_gradient(const GRID_CONSTANT Job job) {
  int lane = threadIdx.x % GROUP, tiles = ceil_div(job.classes, TILE);
  i64 frames = min(job.window, job.frames - job.alpha_start);
  i64 task = frames * job.sequences * tiles - 1 - ((i64)blockIdx.x * ROW_THREADS + threadIdx.x) / GROUP;
  // Rows of several tiles are long, so tasks still number under 2^32 on any GPU.
  unsigned row_index = (unsigned)max(task, 0LL) / tiles;
  int first = ((unsigned)max(task, 0LL) - row_index * tiles) * TILE, classes = task < 0 ? 0 : job.classes;
  Row at(row_index, frames, job.sequences, job.gradient_frame_stride < job.gradient_sequence_stride);
  int frame = job.alpha_start + at.step;
  Outcome outcome = job.outcomes[at.sequence];
  Real weight = outcome.weight;
  bool in_use = task >= 0 && frame < outcome.frames && weight != 0;

  Real scores[UNROLL];
  load_tile(scores, job.scores + frame * job.frame_stride + at.sequence * job.sequence_stride, first + lane,
            in_use ? classes : 0);
  Frame softmax = in_use ? job.softmax[at.sequence * job.frames + frame] : Frame{0, 0};
  if (job.upstream != nullptr) weight *= job.upstream[at.sequence * job.upstream_stride];
  if (job.posteriors) weight = -weight;
  if (job.posteriors || !job.normalize) softmax.reciprocal_sum = job.as_torch ? exponential(softmax.shift) : 0;

  // Groups interleave their totals, which keeps a warp's accesses in different banks.
  Fixed* totals = (Fixed*)shared_memory() + threadIdx.x / 32 * 32 * UNROLL + threadIdx.x % 32 - lane;
#pragma unroll
  for (int i = 0; i < UNROLL; i++) totals[32 * i + lane] = 0;
  __syncwarp();
  // A label can only be reached once each before it has had a frame, and must leave one for each after it.
  const Value* products = job.lattice + (at.sequence * job.window + at.step) * job.width;
  int end = in_use ? min(outcome.length, frame + 1) : 0;
  Real scale = FIXED_ONE / outcome.total.mantissa;
  Fixed taken = 0;
  for (int start = max(outcome.length - outcome.frames + frame, 0) + lane; start < end;
       start += SCANNED_AT_ONCE * GROUP) {
    Value found[SCANNED_AT_ONCE];
    Fixed shares[SCANNED_AT_ONCE];
    int labels[SCANNED_AT_ONCE];
#pragma unroll
    for (int i = 0; i < SCANNED_AT_ONCE; i++) found[i] = start + i * GROUP < end ? products[start + i * GROUP] : zero();
#pragma unroll
    for (int i = 0; i < SCANNED_AT_ONCE; i++) {
      Real share = shrunk(found[i].mantissa * scale, found[i].exponent - outcome.total.exponent);
      shares[i] = start + i * GROUP < end ? (Fixed)rint(share) : 0;
      // Most shares are 0, as the paths keep to a narrow band.
      labels[i] = shares[i] != 0 ? job.labels.low_word(outcome.start + start + i * GROUP) : -1;
    }
#pragma unroll
    for (int i = 0; i < SCANNED_AT_ONCE; i++) {
      unsigned slot = labels[i] - first;
      taken += shares[i];
      if (slot < TILE) atomicAdd(totals + slot / GROUP * 32 + slot % GROUP, shares[i]);
    }
  }
  taken = sum_over_lanes<GROUP>(taken);
  __syncwarp();

  Fixed left = taken < FIXED_ONE ? FIXED_ONE - taken : 0;
  int blank = job.blank - first - lane;
  Score* gradient = job.gradient + frame * job.gradient_frame_stride + at.sequence * job.gradient_sequence_stride;
#pragma unroll
  for (int i = 0; i < UNROLL; i++) {
    Real score = scores[i] - softmax.shift;
    Fixed total = i * GROUP == blank && score > LOWEST_SCORE ? left : totals[32 * i + lane];
    Real value = exponential(score) * softmax.reciprocal_sum * weight - (Real)total * ((Real)1 / FIXED_ONE) * weight;
    if (first + lane + i * GROUP < classes) (gradient + first + lane)[i * GROUP] = narrow(in_use ? value : 0);
  }
}
