// Lists the labels that pruning leaves in each frame, so that only those are copied to the host.
// Constants: DTYPE, GROUP and UNROLL (how a row is read).
//
// GROUP lanes own a frame. They read it once for its softmax and its best score. The few lanes that hold a survivor
// read their part again, and write to a stretch of `candidates` that the group claims with one atomic addition.
// Groups share nothing else, so there is no barrier. Bound by memory traffic.
#include "runtime/cuda/softmax.cuh"

constexpr int THREADS = 256;

struct Summary {  // records.py's SUMMARY
  double normalizer, blank;
  int first, count;
};

struct Candidate {  // its CANDIDATE
  double score;
  i64 token;
};

struct Job {
  const Score* scores;
  i64 frame_stride, sequence_stride;
  i64 frames, sequences, classes, blank;
  double threshold;
  Integers lengths, allowed;
  u64* claimed;        // from 0; it may end above `room`, and the lists are then not whole
  Summary* summaries;  // (B, T)
  Candidate* candidates;
  i64 room;
};

KERNEL(THREADS) shortlist(const GRID_CONSTANT Job job) {
  int lane = threadIdx.x % GROUP;
  i64 rows = job.frames * job.sequences, row_index = ((i64)blockIdx.x * THREADS + threadIdx.x) / GROUP;
  Row at((unsigned)min(row_index, rows - 1), job.frames, job.sequences, job.frame_stride < job.sequence_stride);
  int classes = row_index < rows && at.step < job.lengths.get(at.sequence, job.frames) ? job.classes : 0;
  const Score* row = job.scores + at.step * job.frame_stride + at.sequence * job.sequence_stride;
  auto is_label = [&](int index) { return index < classes && index != job.blank && job.allowed.get(index, 1); };

  Softmax softmax;
  Real values[UNROLL], own_best = -infinity(), blank = classes ? widen(row[job.blank]) : 0;
  for (int start = lane; start < classes; start += TILE) {
    load_tile(values, row, start, classes);
    softmax.add(values);
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
      if (is_label(start + i * GROUP)) own_best = fmax(own_best, values[i]);
  }
  softmax.join_lanes();
  Real best = fmax(own_best, blank);
#pragma unroll
  for (int distance = GROUP / 2; distance > 0; distance /= 2)
    best = fmax(best, __shfl_xor_sync(ALL_LANES, best, distance));

  // Rounding the floor can let a class more through, which the search then drops, but never one fewer.
  Real floor = best - job.threshold;
  auto survives = [&](int index, Real score) { return score >= floor && score > -infinity() && is_label(index); };
  int count = 0, first = classes, last = -1;
  for (int start = lane; start < classes && own_best >= floor; start += TILE) {
    load_tile(values, row, start, classes);
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
      if (survives(start + i * GROUP, values[i])) count++, last = start + i * GROUP, first = min(first, last);
  }

  int before = 0, total = count;
#pragma unroll
  for (int distance = 1; distance < GROUP; distance *= 2) {
    int beside = __shfl_xor_sync(ALL_LANES, total, distance);
    before += lane & distance ? beside : 0;
    total += beside;
  }
  i64 place = sum_over_lanes<GROUP>(lane == 0 && total > 0 ? (i64)atomicAdd(job.claimed, (u64)total) : 0LL);
  if (classes == 0 || place + total > job.room) return;
  if (lane == 0)
    job.summaries[at.sequence * job.frames + at.step] = {softmax.top + log((double)softmax.sum), blank, (int)place, total};
  for (int index = first; index <= last; index += GROUP)
    if (Real score = widen(row[index]); survives(index, score)) job.candidates[place + before++] = {score, index};
}
