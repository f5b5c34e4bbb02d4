// Each row of the result is a row of the source, or the fill pattern. STORED is the widest type to which every row
// is aligned.
//
// Bound by:  memory traffic. A filled row is never read, and in place a kept row is not touched.
// Owners:    `row_lanes` items in each of `row_tiles` work-groups share a row. Nothing is exchanged.
// Guards:    lengths are clamped to 0..T.
enum Mode { MASK, REVERSE, LAST, SPREAD };

// The step that a row comes from; -1 for the fill pattern.
long source_step(long mode, long step, long length) {
  if (mode == MASK) return step < length ? step : -1;
  if (mode == REVERSE) return step < length ? length - 1 - step : step;
  return length - 1;  // SPREAD is only ever a gradient, and OpenCL arrays have none
}

KERNEL move_rows(ARRAY(source), long source_step_stride, long source_sequence_stride, ARRAY(result),
                 long result_step_stride, long result_sequence_stride, long steps, long result_steps, long sequences,
                 long row_size, ARRAY(lengths), long mode, long in_place, long pattern, long row_lanes,
                 long row_tiles) {
  uint lanes = row_lanes, tiles = row_tiles, group = get_group_id(0), item = get_local_id(0);
  long index = (long)(group / tiles) * (ITEMS / lanes) + item / lanes;
  if (index >= result_steps * sequences) return;
  bool batch_major = result_step_stride < result_sequence_stride;
  long inner_count = batch_major ? result_steps : sequences, outer = index / inner_count;
  long step = batch_major ? index - outer * inner_count : outer;
  long sequence = batch_major ? outer : index - outer * inner_count;
  long origin = source_step(mode, step, PRESENT(lengths) ? clamp(AS(long, lengths)[sequence], 0L, steps) : steps);
  if (origin >= 0 && in_place) return;

  source_offset += origin * source_step_stride + sequence * source_sequence_stride;
  result_offset += step * result_step_stride + sequence * result_sequence_stride;
  long first = (long)(group % tiles) * UNROLL * lanes + item % lanes;
  int count = min(row_size / (long)sizeof(STORED) - first, (long)UNROLL * lanes);
  __global const STORED* from = AS(STORED, source) + first;
  __global STORED* to = AS(STORED, result) + first;
  STORED values[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; i++) values[i] = origin >= 0 && i * (int)lanes < count ? from[i * lanes] : (STORED)pattern;
#pragma unroll
  for (int i = 0; i < UNROLL; i++)
    if (i * (int)lanes < count) to[i * lanes] = values[i];
}
