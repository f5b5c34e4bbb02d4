// Where alpha and beta meet: the probability of the target, and from it the loss and its reduction.
// One warp does a sequence, in an order that depends on nothing but that sequence.
#pragma once
#include "loss/cuda/job.cuh"

// The sum over states of alpha, stepped into the middle frame, times beta, which already has that frame's
// emission. Beta numbers its pairs from the end.
DEVICE Value probability_of_target(const Job& job, const Sequence& sequence, int index) {
  const Pair* alpha = job.alpha_out + index * (job.width + 1);
  const Pair* beta = job.beta_out + index * (job.width + 1);
  int length = sequence.length, lane = threadIdx.x % 32;
  Value total = zero();
#pragma unroll 4
  for (int pair = lane; pair <= length; pair += 32) {
    Pair own = alpha[pair];
    Value into_blank = own.blank + (pair > 0 ? alpha[pair - 1].label : zero());
    total = total + into_blank * beta[length - pair].blank;
    if (pair == length) continue;
    bool repeats = MERGE_REPEATED && pair > 0 && sequence.label(job, pair) == sequence.label(job, pair - 1);
    Value into_label = repeats ? own.blank : into_blank;
    total = total + (MERGE_REPEATED ? into_label + own.label : into_label) * beta[length - 1 - pair].label;
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    total = total + Value{__shfl_xor_sync(ALL_LANES, total.mantissa, distance),
                          __shfl_xor_sync(ALL_LANES, total.exponent, distance)};
  return normalized(total);
}

// The last warp to finish adds the losses up, in the order of the batch.
DEVICE void reduce(const Job& job, int index, double loss) {
  int lane = threadIdx.x;
  unsigned finished = 0;
  if (lane == 0) {
    job.losses[index] = loss;
    __threadfence();
    finished = atomicInc(job.counters + 1, job.sequences - 1);
  }
  if (__shfl_sync(ALL_LANES, finished, 0) != job.sequences - 1) return;
  __threadfence();
  double total = 0;
#pragma unroll 4
  for (i64 i = lane; i < job.sequences; i += 32) total += ((volatile double*)job.losses)[i];
  total = sum_over_lanes<32>(total);
  if (lane == 0) *job.result = total;
}

DEVICE void score(const Job& job, int index) {
  Sequence sequence(job, index);
  int lane = threadIdx.x, bad_labels = !sequence.valid;
  int repeats = 0;
#pragma unroll 4
  for (int position = lane; position < sequence.length; position += 32) {
    bad_labels |= sequence.is_bad_label(job, position);
    repeats += MERGE_REPEATED && position > 0 && sequence.label(job, position) == sequence.label(job, position - 1);
  }
  bool too_short = sequence.length + sum_over_lanes<32>(repeats) > sequence.frames;
  bad_labels = __any_sync(ALL_LANES, bad_labels);

  // What the loss of the shifted scores falls short by. A NaN sum must show in either case.
  double offset = 0;
#pragma unroll 8
  for (int frame = lane; frame < sequence.frames; frame += 32) {
    Frame softmax = job.softmax[index * job.frames + frame];
    offset -= job.normalize ? log(softmax.reciprocal_sum) : softmax.shift + 0 * softmax.reciprocal_sum;
  }
  offset = sum_over_lanes<32>(offset);

  Value total = probability_of_target(job, sequence, index);
  double loss = offset - log(total.mantissa) - total.exponent * 0.69314718055994530942;
  Real share = job.reduction == MEAN ? 1 / ((Real)job.sequences * max(sequence.length, 1)) : 1, weight = share;
  if (job.normalize && loss < 0) loss = 0;
  if (bad_labels) {
    loss = not_a_number(), weight = 0;
  } else if (loss != loss && !too_short) {
    weight = not_a_number();  // so that a gradient scaler sees the overflow
  } else if (is_zero(total)) {
    loss = job.zero_infinity ? 0 : infinity(), weight = 0;
  }
  if (lane == 0) job.outcomes[index] = {total, weight, sequence.frames, sequence.length, sequence.start};
  if (job.result == nullptr) return;
  if (job.reduction != NONE) reduce(job, index, loss * share);
  else if (lane == 0) job.result[index] = loss;
}
