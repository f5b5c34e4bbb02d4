// Greedy decoding in two kernels. Constants: LANES and UNROLL (how a row is read), CONFIDENCE and RESTRICTED.
#define NO_CLASS 0x7FFFFFFF
#define FAN 8

// -1 for a length out of range.
long frames_in_use(ARRAY(lengths), long frames, long sequence) {
  long given = PRESENT(lengths) ? AS(long, lengths)[sequence] : frames;
  return given >= 0 && given <= frames ? given : -1;
}

// What is known of part of a row. `sum` is that of exp(score - top).
typedef struct {
  Real best, top, sum;
  int winner, first_allowed;
} Part;

Real rescaled(Real sum, Real old_top, Real top) { return sum * exp(old_top - (top == -INFINITY ? 0 : top)); }

Part joined(Part a, Part b) {
  if (b.best > a.best || (b.best == a.best && b.winner < a.winner)) a.best = b.best, a.winner = b.winner;
  if (RESTRICTED) a.first_allowed = min(a.first_allowed, b.first_allowed);
  if (CONFIDENCE) {
    Real top = fmax(a.top, b.top);
    a.sum = rescaled(a.sum, a.top, top) + rescaled(b.sum, b.top, top), a.top = top;
  }
  return a;
}

// Each frame's arg max, from one read. LANES items own a frame. Bound by memory traffic.
// Their parts are joined FAN at a time. Each round begins with a barrier, and writes only slots that no other item
// reads in that round.
KERNEL pick_winners(ARRAY(scores), long frame_stride, long sequence_stride, long frames, long sequences, long classes,
                    ARRAY(lengths), ARRAY(allowed), ARRAY(winners), ARRAY(probabilities)) {
  __local Part parts[ITEMS];
  int item = get_local_id(0), lane = item % LANES;
  uint index = get_global_id(0) / LANES, inner = frame_stride < sequence_stride ? frames : sequences;
  long frame = frame_stride < sequence_stride ? index % inner : index / inner;
  long sequence = frame_stride < sequence_stride ? index / inner : index % inner;
  bool in_use = index < frames * sequences && frame < frames_in_use(lengths_buffer, lengths_offset, frames, sequence);
  int count = in_use ? classes : 0;
  __global const STORED* row = AS(STORED, scores) + frame * frame_stride + sequence * sequence_stride;

  Part own = {-INFINITY, -INFINITY, 0, NO_CLASS, RESTRICTED ? NO_CLASS : 0};
  for (int start = lane; start < count; start += LANES * UNROLL) {
    Real values[UNROLL], top = own.top;
    // A load under a condition would be waited for before the next is issued.
#pragma unroll
    for (int i = 0; i < UNROLL; i++) values[i] = READ(row, min(start + i * LANES, count - 1));
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      int candidate = start + i * LANES;
      if (candidate >= count) values[i] = -INFINITY;
      top = fmax(top, values[i]);
      if (RESTRICTED && !(candidate < count && AS(long, allowed)[candidate])) continue;
      if (RESTRICTED) own.first_allowed = min(own.first_allowed, candidate);
      if (values[i] > own.best) own.best = values[i], own.winner = candidate;
    }
    if (!CONFIDENCE) continue;
    own.sum = rescaled(own.sum, own.top, top), own.top = top;
#pragma unroll
    for (int i = 0; i < UNROLL; i++) own.sum += rescaled(1, values[i], top);
  }
  parts[item] = own;
  for (int left = LANES; left > 1; left = max(left / FAN, 1)) {
    int joiners = max(left / FAN, 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < joiners) {
      for (int other = joiners; other < left; other += joiners) own = joined(own, parts[item + other]);
      parts[item] = own;
    }
  }
  if (!in_use || lane != 0) return;
  // The search starts at the first class, and nothing is greater than a NaN there.
  Real first_score = READ(row, own.first_allowed);
  if (own.winner == NO_CLASS || isnan(first_score)) own.best = first_score, own.winner = own.first_allowed;
  AS(int, winners)[sequence * frames + frame] = own.winner;
  if (CONFIDENCE) AS(Real, probabilities)[sequence * frames + frame] = rescaled(1, own.best, own.top) / own.sum;
}

// Packs each sequence's tokens to the left. A work-group owns a sequence, and an item a stretch of its frames. An item
// counts the tokens that start in its stretch; after the one barrier, the counts before it give its first slot.
KERNEL collapse(long frames, long blank, long merge_repeated, ARRAY(lengths), ARRAY(winners), ARRAY(probabilities),
                ARRAY(ids), ARRAY(counts), ARRAY(starts), ARRAY(ends), ARRAY(confidences)) {
  __local int starting[ITEMS];
  int item = get_local_id(0);
  long sequence = get_group_id(0), offset = sequence * frames;
  int length = frames_in_use(lengths_buffer, lengths_offset, frames, sequence);
  int stretch = (length + ITEMS - 1) / ITEMS, first = item * stretch, last = min(first + stretch, length);
  __global const int* winner = AS(int, winners) + offset;
#define STARTS(frame) (winner[frame] != blank && !(merge_repeated && frame > 0 && winner[frame - 1] == winner[frame]))

  int own = 0;
  for (int frame = first; frame < last; frame++) own += STARTS(frame);
  starting[item] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  int before = 0, total = 0;
  for (int other = 0; other < ITEMS; other++) before += other < item ? starting[other] : 0, total += starting[other];

  long slot = offset + before;
  for (int frame = first; frame < last; frame++) {
    if (!STARTS(frame)) continue;
    int end = frame;
    Real sum = 0;
    do sum += CONFIDENCE ? AS(Real, probabilities)[offset + end] : 0;
    while (++end < length && merge_repeated && winner[end] == winner[frame]);
    AS(long, ids)[slot] = winner[frame], AS(long, starts)[slot] = frame, AS(long, ends)[slot] = end;
    if (CONFIDENCE) AS(Real, confidences)[slot] = sum / (end - frame);
    slot++;
  }
  if (item == 0) AS(long, counts)[sequence] = length < 0 ? -1 : total;
  for (slot = offset + total + item; slot < offset + frames; slot += ITEMS) {
    AS(long, ids)[slot] = AS(long, starts)[slot] = AS(long, ends)[slot] = -1;
    if (CONFIDENCE) AS(Real, confidences)[slot] = 0;
  }
}
