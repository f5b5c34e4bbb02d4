// Forced alignment. Constants: DTYPE, GROUP and UNROLL (how a row is read), and SILENCE_SHARE (of reference.py).
// Pair i is label i and the blank before it:
//
//   blank'[i] = max(blank[i], label[i-1]) + the blank's score
//   label'[i] = max(label[i], blank[i], label[i-1] unless the two labels are equal) + its score
//
// Scores count from their frame's best, and are summed in float64 with no normalising, so that every device has the
// same ties. Two bits a pair record the choices. A long batch is swept once without them, keeping a checkpoint for each
// segment. Then each segment is swept again, from the last to the first, but only over a window below the state at
// which the path is known to leave it. Blocks never wait for one another: the order of launches is all that joins them.
#include "lattice/extent.cuh"
#include "runtime/cuda/softmax.cuh"

constexpr int THREADS = 256, PAIRS = 4, STRETCH = 256, AHEAD = 8, TRACED = 28;

struct Frame {
  double top, blank, wildcard, outer_blank, normalizer;  // the others count from `top`
};
struct alignas(16) Pair {
  double blank, label;
};

struct Job {
  const Score* scores;
  i64 frame_stride, sequence_stride;
  i64 frames, sequences, classes, blank, width;
  Integers input_lengths, target_lengths, labels, label_starts;
  i64 label_stride, label_count, wildcard, skip_ends;
  double penalty;
  Frame* rows;             // (B, T)
  const Pair* before;      // (B, padded); null at frame 0
  Pair* after;
  unsigned char* choices;  // (B, segment, choice_stride): a byte for every PAIRS pairs of the window
  int* states;             // (B,): where the trace has got to, with label i as 2i + 1; -1 if there is no path
  i64 padded, segment, choice_stride, segment_start, first, tiles, records, windowed;
  i64* path;
  Real* totals;
  i64* ids;
  i64* counts;
  i64* starts;
  i64* ends;
  Real* confidences;
};

struct Sequence : Extent {
  using Extent::Extent;

  // -1 outside the target, and for what is no label.
  DEVICE int label(const Job& job, int position) const {
    if ((unsigned)position >= length) return -1;
    i64 given = job.labels[start + position];
    return (u64)given < job.classes + job.wildcard && given != job.blank ? given : -1;
  }
};

DEVICE double never() { return -infinity(); }
DEVICE double greater(double a, double b) { return a > b ? a : b; }

// Garbage moves up a pair a frame, so the window starts a segment's length below the path.
DEVICE int window_start(const Job& job, int state) {
  return job.windowed ? max(state / 2 - (int)job.segment, 0) / PAIRS * PAIRS : 0;
}

DEVICE unsigned char* choices_of(const Job& job, int sequence, int frame) {
  return job.choices + (sequence * job.segment + frame - job.segment_start) * job.choice_stride;
}

// GROUP lanes own a frame, and nothing is shared between groups.
KERNEL(THREADS) read_rows(const GRID_CONSTANT Job job) {
  i64 rows = job.frames * job.sequences, index = ((i64)blockIdx.x * THREADS + threadIdx.x) / GROUP;
  Row at((unsigned)min(index, rows - 1), job.frames, job.sequences, job.frame_stride < job.sequence_stride);
  int classes = index < rows && at.step < Sequence(job, at.sequence).frames ? job.classes : 0;
  const Score* row = job.scores + at.step * job.frame_stride + at.sequence * job.sequence_stride;
  Softmax softmax;
  for (int start = threadIdx.x % GROUP; start < classes; start += TILE) {
    Real values[UNROLL];
    load_tile(values, row, start, classes);
    softmax.add(values);
  }
  softmax.join_lanes();
  if (classes == 0 || threadIdx.x % GROUP != 0) return;
  double top = softmax.top, blank = widen(row[job.blank]) - top, anything = -job.penalty;
  job.rows[at.sequence * job.frames + at.step] = {top, blank, greater(blank - job.penalty * SILENCE_SHARE, anything),
                                                  job.skip_ends ? greater(blank, anything) : blank,
                                                  log((double)softmax.sum)};
}

// Takes the lattice through STRETCH frames.
//
// Bound by:  the latency of dependent steps, so scores are loaded AHEAD frames before their use.
// Owners:    a thread has PAIRS neighbouring pairs. A block has a tile of them, which overlaps the tile below by
//            STRETCH pairs. It recomputes those, wrongly at the low end, and writes only the rest, which are exact.
// Barriers:  one a frame. Each thread's last label goes through shared slots that alternate with the frame's parity, so
//            a thread that runs ahead cannot overwrite what its neighbour has yet to read.
KERNEL(THREADS) sweep(const GRID_CONSTANT Job job) {
  Frame* rows = (Frame*)shared_memory();
  double (*passed)[THREADS + 1] = (double (*)[THREADS + 1])(rows + STRETCH);
  int index = blockIdx.x / job.tiles, tile = blockIdx.x % job.tiles, state = job.windowed ? job.states[index] : 0;
  Sequence sequence(job, index);
  int offset = tile * (PAIRS * THREADS - STRETCH), base = window_start(job, state);
  int highest = job.windowed ? state / 2 : sequence.length;
  if (state < 0 || base + offset + (tile ? STRETCH : 0) > highest) return;
  int frames = min(sequence.frames - (int)job.first, STRETCH), pair = base + offset + threadIdx.x * PAIRS;
  bool is_read = pair <= highest, is_written = is_read && (tile == 0 || threadIdx.x * PAIRS >= STRETCH);
  for (int frame = threadIdx.x; frame < frames; frame += blockDim.x)
    rows[frame] = job.rows[index * job.frames + job.first + frame];
  if (threadIdx.x < 2) passed[threadIdx.x][0] = never();

  Pair own[PAIRS];
  const Score* columns[PAIRS];
  bool is_wildcard[PAIRS], is_outer[PAIRS], may_skip[PAIRS];
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    int label = sequence.label(job, pair + i);
    is_wildcard[i] = label == job.classes, is_outer[i] = pair + i == 0 || pair + i == sequence.length;
    may_skip[i] = label != sequence.label(job, pair + i - 1);
    columns[i] = job.scores + job.first * job.frame_stride + index * job.sequence_stride;
    columns[i] += label < 0 || is_wildcard[i] ? 0 : label;
    own[i] = {pair + i == 0 ? 0 : never(), never()};
    if (is_read && job.before != nullptr) own[i] = job.before[index * job.padded + pair + i];
  }
  unsigned char* choices = choices_of(job, index, job.first) + (pair - base) / PAIRS;
  Score coming[AHEAD][PAIRS];
  for (int start = -AHEAD; start < frames && frames > 0; start += AHEAD) {
#pragma unroll
    for (int step = 0; step < AHEAD; step++) {
      int frame = start + step, choice = 0;
      if (frame >= 0 && frame < frames) {
        passed[step % 2][threadIdx.x + 1] = own[PAIRS - 1].label;
        __syncthreads();
        double previous = passed[step % 2][threadIdx.x];
        Frame row = rows[frame];
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
          bool from_previous = previous > own[i].blank;
          double into_blank = from_previous ? previous : own[i].blank;
          double entering = may_skip[i] ? into_blank : own[i].blank;
          bool enters = entering > own[i].label;
          choice |= (from_previous | enters << 1) << 2 * i;
          previous = own[i].label;
          own[i].blank = into_blank + (is_outer[i] ? row.outer_blank : row.blank);
          own[i].label =
              (enters ? entering : previous) + (is_wildcard[i] ? row.wildcard : widen(coming[step][i]) - row.top);
        }
        if (job.records && is_written) choices[frame * job.choice_stride] = choice;
      }
#pragma unroll
      for (int i = 0; i < PAIRS; i++) coming[step][i] = columns[i][min(frame + AHEAD, frames - 1) * job.frame_stride];
    }
  }
#pragma unroll
  for (int i = 0; i < PAIRS; i++)
    if (is_written) job.after[index * job.padded + pair + i] = own[i];
}

// Checks the labels, adds up the normalisers in a fixed order, and picks the last state. A block owns a sequence, and
// its one barrier comes between the threads' sums and their total.
KERNEL(THREADS) choose_ends(const GRID_CONSTANT Job job) {
  double *parts = (double*)shared_memory(), normalizer = 0;
  int index = blockIdx.x;
  Sequence sequence(job, index);
  for (int frame = threadIdx.x; frame < sequence.frames; frame += THREADS)
    normalizer += job.rows[index * job.frames + frame].normalizer;
  for (int position = threadIdx.x; position < sequence.length; position += THREADS)
    if (sequence.label(job, position) < 0) normalizer = not_a_number();
  normalizer = sum_over_lanes<32>(normalizer);
  parts[threadIdx.x] = normalizer;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < THREADS / 32; warp++) normalizer += parts[32 * warp];
  const Pair* last = job.after + index * job.padded + sequence.length;
  double blank = job.frames ? last->blank : 0, label = sequence.length ? last[-1].label : never();
  double total = greater(label, blank) - normalizer;
  bool found = sequence.valid && total > never() && total < infinity();
  job.totals[index] = found ? total : never(), job.counts[index] = found ? sequence.length : -1;
  job.states[index] = found ? 2 * sequence.length - (label > blank) : -1;
}

// Follows the choices back through a segment, and leaves each frame's state in `path`. A warp owns a sequence. The path
// drops a pair a frame at most, so each of TRACED lanes loads all of one frame's choices that it could need.
KERNEL(32) trace(const GRID_CONSTANT Job job) {
  int index = blockIdx.x, lane = threadIdx.x, state = uniform(job.states[index]);
  if (state < 0) return;
  Sequence sequence(job, index);
  int base = window_start(job, state), first = job.segment_start;
  for (int end = min(first + job.segment, (i64)sequence.frames); end > first; end -= TRACED) {
    int top_byte = (state / 2 - base) / PAIRS, low_byte = max(top_byte - 7, 0), lowest = base + PAIRS * low_byte;
    int frame = end - 1 - lane, steps = min(end - first, TRACED), own_state = 0;
    u64 choices = 0;
#pragma unroll
    for (int byte = 0; byte < 8; byte++)
      if (lane < steps && low_byte + byte <= top_byte)
        choices |= (u64)choices_of(job, index, frame)[low_byte + byte] << 8 * byte;
    unsigned may_skip =
        __ballot_sync(ALL_LANES, sequence.label(job, lowest + lane) != sequence.label(job, lowest + lane - 1));
#pragma unroll
    for (int step = 0; step < TRACED; step++) {
      int place = state / 2 - lowest, choice = __shfl_sync(ALL_LANES, choices, step) >> 2 * place & 3;
      if (lane == step) own_state = state;
      state -= state & 1 ? (choice >> 1) * (1 + (choice & may_skip >> place & 1)) : choice & 1;
    }
    if (lane < steps) job.path[index * job.frames + frame] = own_state;
  }
  if (lane == 0) job.states[index] = state;
}

// A thread owns a frame, and the token that starts there.
KERNEL(THREADS) write_tokens(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (thread >= job.sequences * job.frames) return;
  int index = thread / job.frames, frame = thread % job.frames, count = job.counts[index];
  if (frame >= count) job.ids[thread] = job.starts[thread] = job.ends[thread] = -1, job.confidences[thread] = 0;
  Sequence sequence(job, index);
  if (count < 0 || frame >= sequence.frames) return;
  const i64* states = job.path + index * job.frames;
  int state = states[frame], label = sequence.label(job, state / 2), end = frame;
  if (state % 2 == 0 || (frame > 0 && states[frame - 1] == state)) return;
  double mass = 0;
  for (; end < sequence.frames && states[end] == state; end++) {
    Frame row = job.rows[index * job.frames + end];
    const Score* scores = job.scores + end * job.frame_stride + index * job.sequence_stride;
    mass +=
        exponential((Real)((label == job.classes ? row.wildcard : widen(scores[label]) - row.top) - row.normalizer));
  }
  i64 slot = index * job.frames + state / 2;
  job.ids[slot] = label, job.starts[slot] = frame, job.ends[slot] = end, job.confidences[slot] = mass / (end - frame);
}

// Turns each state into its class.
KERNEL(THREADS) write_path(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (thread >= job.sequences * job.frames) return;
  int index = thread / job.frames;
  Sequence sequence(job, index);
  if (job.counts[index] < 0 || thread % job.frames >= sequence.frames) job.path[thread] = -1;
  else job.path[thread] = job.path[thread] % 2 ? sequence.label(job, job.path[thread] / 2) : job.blank;
}
