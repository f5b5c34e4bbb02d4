// Small conversions that keep arguments and results on the device. Unless it says otherwise, an item owns an element.

// `layout` holds the size and the stride of each axis.
long strided_index(__global const long* layout, long rank, long index) {
  long offset = 0;
  for (long axis = rank - 1; axis >= 0; index /= layout[2 * axis], axis--)
    offset += index % layout[2 * axis] * layout[2 * axis + 1];
  return offset;
}

KERNEL densify(ARRAY(source), ARRAY(layout), long rank, long count, ARRAY(result)) {
  long index = get_global_id(0);
  if (index >= count) return;
  WRITE(AS(STORED, result), index, READ(AS(STORED, source) + strided_index(AS(long, layout), rank, index), 0));
}

KERNEL to_integers(ARRAY(source), ARRAY(layout), long rank, long count, long not_whole, ARRAY(result)) {
  long index = get_global_id(0);
  if (index >= count) return;
  __global const STORED* from = AS(STORED, source) + strided_index(AS(long, layout), rank, index);
#if FLOAT_BITS
  Real value = READ(from, 0);
  AS(long, result)[index] = value == trunc(value) ? convert_long_sat(value) : not_whole;
#else
  AS(long, result)[index] = READ(from, 0);
#endif
}

KERNEL from_integers(ARRAY(source), long count, ARRAY(result)) {
  long index = get_global_id(0);
  if (index < count) WRITE(AS(STORED, result), index, AS(long, source)[index]);
}

// A work-group owns a column. One barrier follows the start of the minimum, and one precedes its use.
KERNEL count_leading(ARRAY(mask), long steps, long step_stride, long column_stride, long unread, ARRAY(result)) {
  __local int first_zero;
  long column = get_group_id(0), item = get_local_id(0);
  if (item == 0) first_zero = steps;
  barrier(CLK_LOCAL_MEM_FENCE);
  long step = unread + item;
  while (step < steps && READ(AS(STORED, mask) + step * step_stride + column * column_stride, 0) != 0) step += ITEMS;
  if (step < steps) atomic_min(&first_zero, (int)step);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item == 0) AS(long, result)[column] = first_zero;
}
