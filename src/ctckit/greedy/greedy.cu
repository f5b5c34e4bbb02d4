// Greedy decoding in two kernels. Constants: DTYPE, GROUP and UNROLL (how a row is read).
#include "runtime/cuda/softmax.cuh"

constexpr int THREADS = 256;

struct Job {
  const Score* scores;
  i64 frame_stride, sequence_stride;
  i64 frames, sequences, classes, blank, merge_repeated;
  Integers lengths, allowed;
  int* winners;         // (B, T)
  Real* probabilities;  // (B, T), of the winners; only written for confidences
  i64* ids;
  i64* counts;
  i64* starts;
  i64* ends;
  Real* confidences;
};

// -1 for a length out of range.
DEVICE int frames_in_use(const Job& job, int sequence) {
  i64 given = job.lengths.get(sequence, job.frames);
  return (u64)given <= job.frames ? given : -1;
}

// Each frame's arg max, from one read. GROUP lanes own a frame, and nothing is shared between groups.
// Bound by memory traffic.
template <bool PLAIN>
DEVICE void pick(const Job& job) {
  int lane = threadIdx.x % GROUP;
  i64 rows = job.frames * job.sequences, row_index = ((i64)blockIdx.x * THREADS + threadIdx.x) / GROUP;
  Row at((unsigned)min(row_index, rows - 1), job.frames, job.sequences, job.frame_stride < job.sequence_stride);
  int classes = row_index < rows && at.step < frames_in_use(job, at.sequence) ? job.classes : 0;
  const Score* row = job.scores + at.step * job.frame_stride + at.sequence * job.sequence_stride;

  constexpr int NO_CLASS = 0x7FFFFFFF;
  Real best = -infinity();
  int winner = NO_CLASS, first_allowed = PLAIN ? 0 : NO_CLASS;
  Softmax softmax;
  for (int start = lane; start < classes; start += TILE) {
    Real values[UNROLL];
    load_tile(values, row, start, classes);
    if (!PLAIN && job.confidences != nullptr) softmax.add(values);
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      int index = start + i * GROUP;
      if (!PLAIN && !(index < classes && job.allowed.get(index, 1))) continue;
      if (!PLAIN) first_allowed = min(first_allowed, index);
      if (values[i] > best) best = values[i], winner = index;
    }
  }
#pragma unroll
  for (int distance = GROUP / 2; distance > 0; distance /= 2) {
    Real other_best = __shfl_xor_sync(ALL_LANES, best, distance);
    int other = __shfl_xor_sync(ALL_LANES, winner, distance);
    if (other_best > best || (other_best == best && other < winner)) best = other_best, winner = other;
    if (!PLAIN) first_allowed = min(first_allowed, __shfl_xor_sync(ALL_LANES, first_allowed, distance));
  }
  if (!PLAIN) softmax.join_lanes();
  if (classes == 0 || lane != 0) return;
  // The search starts at the first class, and nothing is greater than a NaN there.
  Real first_score = widen(row[first_allowed]);
  if (winner == NO_CLASS || first_score != first_score) best = first_score, winner = first_allowed;
  i64 index = at.sequence * job.frames + at.step;
  job.winners[index] = winner;
  if (!PLAIN && job.confidences != nullptr)
    job.probabilities[index] = exponential(best - softmax.shift()) / softmax.sum;
}

KERNEL(THREADS) pick_winners(const GRID_CONSTANT Job job) { pick<true>(job); }
KERNEL(THREADS) pick_winners_with_options(const GRID_CONSTANT Job job) { pick<false>(job); }

// Packs each sequence's tokens to the left. A block owns a sequence and takes blockDim.x frames a round; a token's
// slot is the number of starts before it. One barrier a round suffices, as the warps' counts alternate between
// two sets of shared slots.
KERNEL(1024) collapse(const GRID_CONSTANT Job job) {
  int (*warp_counts)[32] = (int (*)[32])shared_memory();
  int sequence = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int frames = frames_in_use(job, sequence), count = 0;
  i64 offset = sequence * job.frames;
  const int* winners = job.winners + offset;
  for (int start = 0, parity = 0; start < frames; start += blockDim.x, parity ^= 1) {
    int frame = start + threadIdx.x, winner = frame < frames ? winners[frame] : job.blank;
    bool is_token = winner != job.blank;
    bool starts = is_token && !(job.merge_repeated && frame > 0 && winners[frame - 1] == winner);
    bool ends = is_token && !(job.merge_repeated && frame + 1 < frames && winners[frame + 1] == winner);
    unsigned starting = __ballot_sync(ALL_LANES, starts);
    if (lane == 0) warp_counts[parity][warp] = __popc(starting);
    __syncthreads();
    int of_warp = lane < blockDim.x / 32 ? warp_counts[parity][lane] : 0;
    int before = count + sum_over_lanes<32>(lane < warp ? of_warp : 0);
    count += sum_over_lanes<32>(of_warp);
    i64 slot = offset + before + __popc(starting << (31 - lane)) - 1;
    if (ends) job.ends[slot] = frame + 1;
    if (!starts) continue;
    job.ids[slot] = winner;
    job.starts[slot] = frame;
    if (job.confidences == nullptr) continue;
    double total = 0;
    int end = frame;
    do total += job.probabilities[offset + end++];
    while (job.merge_repeated && end < frames && winners[end] == winner);
    job.confidences[slot] = total / (end - frame);
  }
  if (threadIdx.x == 0) job.counts[sequence] = frames < 0 ? -1 : count;
  for (i64 slot = offset + count + threadIdx.x; slot < offset + job.frames; slot += blockDim.x) {
    job.ids[slot] = job.starts[slot] = job.ends[slot] = -1;
    if (job.confidences != nullptr) job.confidences[slot] = 0;
  }
}
