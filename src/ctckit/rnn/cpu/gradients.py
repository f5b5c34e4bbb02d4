"""The gradients of x and of the parameters on the CPU, from the rows of dz that the recurrence left.

A task has a block of a result. Small weights have too few blocks for many threads, so their sums over the rows are
split as well. Where they split follows from the sizes alone, and `add_up` adds the parts in order.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import SAVED_BLOCKS
from ctckit.rnn.cpu import paired
from ctckit.rnn.cpu.backward_pass import Deltas
from ctckit.rnn.cpu.tiles import Batch, add, fetch_ahead, starts_afresh
from ctckit.rnn.cpu.weights import Operand, Rows, add_product, is_paired, pack_columns, row
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.gemm import PANEL, multiply, panels_for
from ctckit.runtime.cpu.kernel import Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import clear, copy, is_null
from ctckit.runtime.target import LANES

BLOCK_ROWS = 96
BLOCK_DEPTH = 256
LEAST_SPLIT_ROWS = 1024
ADDED_AT_ONCE = 8192


class Gradients(NamedTuple):
    batch: Batch
    deltas: Deltas
    x: Reals
    initial_hidden: Reals
    output: Reals
    packed_x: Reals  # k runs over the rows of dz
    packed_previous: Reals  # for each direction, the h that each step started from
    packed_unprojected: Reals  # for each direction
    input_weights: Operand
    dx: Reals
    dx_panels: int  # that one task has
    d_input_weights: Reals  # the other matrices' follow, `matrix_size` in all
    matrix_size: int
    parts: Reals  # (splits - 1, matrix_size)
    most_splits: int
    blocks: int  # of one direction's matrices
    weight_tasks: int
    d_vectors: Reals  # for each direction, the two biases' and the peepholes'


class Factor(NamedTuple):
    """What dz is multiplied by, and where the product goes."""

    packed: Pointer
    width: int
    result: Pointer


@noinline
def _sequence_of(row_starts: Pointer, used: int, sequence: int) -> int:
    while row_starts[sequence + 1] <= used:
        sequence += 1
    return sequence


@inline
def _panel_size(job: Gradients) -> int:
    """Returns the size of a panel of an operand whose k runs over the rows of dz."""
    rows = job.batch.row_starts[job.batch.sequences]
    return PANEL * (paired.pairs_in(rows) if job.input_weights.is_paired else rows)


@inline
def _packed(job: Gradients, packed: Pointer, direction: int, width: int) -> Pointer:
    return packed + direction * panels_for(width) * _panel_size(job)


@noinline
def _pack_row(job: Gradients, packed: Pointer, used: int, row: Pointer, count: int, width: int, spare: Pointer) -> None:
    size = _panel_size(job)
    is_last = used + 1 == job.batch.row_starts[job.batch.sequences]
    for panel in range(panels_for(width)):
        start = packed + panel * size
        first = panel * PANEL
        if is_paired(job.input_weights):
            paired.pack_row(start + used // 2 * PANEL, used % 2 == 1, row + first, count - first, spare)
            padding = (used // 2 + 1) * PANEL
            clear(start + padding, size - padding if is_last else 0)
        else:
            pack_columns(start + used * PANEL, row + first, count - first)


@Kernel
def pack_inputs(job: Gradients, task: int, worker: int) -> None:
    """Packs what a block of rows was fed."""
    batch = job.batch
    hidden = job.batch.hidden
    sequence = 0
    rows = batch.row_starts[batch.sequences]
    spare = batch.scratch + worker * batch.scratch_stride
    for used in range(task * BLOCK_ROWS, min((task + 1) * BLOCK_ROWS, rows)):
        sequence = _sequence_of(batch.row_starts, used, sequence)
        time = used - batch.row_starts[sequence]
        source = job.x + (time * batch.sequences + sequence) * batch.inputs
        fetch_ahead(source + 2 * batch.sequences * batch.inputs, batch.inputs)
        _pack_row(job, job.packed_x, used, source, batch.inputs, batch.inputs, spare)
        for direction in range(batch.directions):
            before = time + 1 if direction or batch.reverse else time - 1
            count = hidden
            source = job.output + ((before * batch.sequences + sequence) * batch.directions + direction) * hidden
            if not 0 <= before < batch.lengths[sequence]:
                source = job.initial_hidden + (direction * batch.sequences + sequence) * hidden
                count = 0 if is_null(job.initial_hidden) else hidden
            if starts_afresh(batch, sequence, time, direction == 1 or batch.reverse != 0):
                count = 0
            _pack_row(job, _packed(job, job.packed_previous, direction, hidden), used, source, count, hidden, spare)
            if batch.projects:
                source = batch.saved + ((direction * rows + used) * batch.saved_size + SAVED_BLOCKS * batch.padded)
                packed = _packed(job, job.packed_unprojected, direction, batch.units)
                _pack_row(job, packed, used, source, batch.units, batch.units, spare)


@inline
def _split_rows(job: Gradients) -> int:
    rows = job.batch.row_starts[job.batch.sequences]
    return max(LEAST_SPLIT_ROWS, (rows // (job.most_splits * BLOCK_DEPTH) + 1) * BLOCK_DEPTH)


@inline
def _weight_gradients(job: Gradients, task: int, scratch: Pointer) -> None:
    """Computes a block of one direction's columns: dz^T @ [x, previous h], or that with two dz, or dh^T @ m."""
    batch = job.batch
    split, block = divmod(task, job.batch.directions * job.blocks)
    rows = batch.row_starts[batch.sequences]
    directions = batch.directions
    units = batch.units
    hidden = batch.hidden
    span = range(split * _split_rows(job), min((split + 1) * _split_rows(job), rows))
    if split > 0 and len(span) == 0:  # the tasks are counted as if no step were padding
        return
    direction = block % directions
    first = block // directions * BLOCK_ROWS
    dz = job.deltas.dz + direction * job.deltas.dz_width
    columns = batch.gates * batch.padded
    padded = batch.padded
    result = job.parts + (split - 1) * job.matrix_size if split else job.d_input_weights
    gates = batch.gates * units
    is_second = first >= columns  # of the two parts of a row of dz
    if is_second:
        dz = dz + columns
        first = first - (columns + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS
    if not (is_second and batch.projects):
        previous = _packed(job, job.packed_previous, direction, hidden)
        has_x = is_second or not batch.two_dz
        factors = (
            Factor(job.packed_x, batch.inputs * has_x, result + direction * gates * batch.inputs),
            Factor(
                previous, hidden * (not is_second), result + gates * (directions * batch.inputs + direction * hidden)
            ),
        )
    else:
        result = result + (directions * gates * (batch.inputs + hidden) + direction * hidden * units)
        unprojected = _packed(job, job.packed_unprojected, direction, units)
        factors = Factor(unprojected, units, result), Factor(unprojected, 0, result)
        columns = padded = units = hidden
    count = min(BLOCK_ROWS, columns - first)
    left = scratch
    second_column = panels_for(factors[0].width) * PANEL
    sums = Rows(scratch + BLOCK_DEPTH * BLOCK_ROWS, second_column + panels_for(factors[1].width) * PANEL + LANES)
    clear(sums.start, count * sums.stride)
    for start in range(span.start, span.stop, BLOCK_DEPTH):
        depth = min(BLOCK_DEPTH, span.stop - start)
        if is_paired(job.input_weights):
            spare = row(sums, BLOCK_ROWS)
            size = _panel_size(job)
            paired.round_columns(spare, dz + (start * job.deltas.dz_stride + first), job.deltas.dz_stride, count, depth)
            for index, factor in enumerate(factors):
                to = sums.start + index * second_column
                right = factor.packed + start // 2 * PANEL
                panels = panels_for(factor.width)
                uses_amx = job.input_weights.uses_amx
                paired.add_product(to, sums.stride, spare, count, depth, right, size, panels, uses_amx)
            continue
        for k in range(depth):
            fetch_ahead(dz + ((start + k + 8) * job.deltas.dz_stride + first), count)
            copy(left + k * BLOCK_ROWS, dz + ((start + k) * job.deltas.dz_stride + first), count)
        for index, factor in enumerate(factors):
            to = sums.start + index * second_column
            right = factor.packed + start * PANEL
            multiply(to, sums.stride, left, 1, BLOCK_ROWS, right, rows * PANEL, count, panels_for(factor.width), depth)
    for each in range(count):
        gate, unit = divmod(first + each, padded)
        for index, factor in enumerate(factors):
            to = factor.result + (gate * units + unit) * factor.width
            copy(to, row(sums, each) + index * second_column, factor.width if unit < units else 0)


@inline
def _input_gradient(job: Gradients, task: int, scratch: Pointer) -> None:
    """Computes dz @ W_ih, for a block of rows and some panels."""
    batch, panels = job.batch, job.input_weights.panels
    block, group = divmod(task, (panels + job.dx_panels - 1) // job.dx_panels)
    top = block * BLOCK_ROWS
    first = group * job.dx_panels
    last = min((group + 1) * job.dx_panels, panels)
    count = min(BLOCK_ROWS, batch.row_starts[batch.sequences] - top)
    width = (last - first) * PANEL
    if count <= 0:
        return
    sums = Rows(scratch + -first * PANEL, width + LANES)
    spare = scratch + count * (width + LANES)
    clear(scratch, count * sums.stride)
    for direction in range(batch.directions):
        column = direction * job.deltas.dz_width + batch.two_dz * batch.gates * batch.padded
        dz = Rows(job.deltas.dz + (top * job.deltas.dz_stride + column), job.deltas.dz_stride)
        add_product(sums, dz, count, job.input_weights, direction, first * PANEL, last * PANEL, spare)
    sequence = 0
    for used in range(top, top + count):
        sequence = _sequence_of(batch.row_starts, used, sequence)
        to = job.dx + ((used - batch.row_starts[sequence]) * batch.sequences + sequence) * batch.inputs
        copy(to + first * PANEL, row(sums, used - top) + first * PANEL, min(width, batch.inputs - first * PANEL))


@Kernel
def run_products(job: Gradients, task: int, worker: int) -> None:
    scratch = job.batch.scratch + worker * job.batch.scratch_stride
    if task < job.weight_tasks:
        _weight_gradients(job, task, scratch)
    else:
        _input_gradient(job, task - job.weight_tasks, scratch)


@Kernel
def add_up(job: Gradients, task: int, worker: int) -> None:
    """The first tasks each add one of the summed rows over the sequences, and the others a stretch of the parts."""
    batch = job.batch
    units = job.batch.units
    vectors = job.batch.directions * job.batch.summed_rows
    if task < vectors:
        direction, index = divmod(task, batch.summed_rows)
        copied = 0 if batch.two_dz else batch.gates
        totals = job.d_vectors + (direction * (copied + batch.summed_rows) + copied + index) * units
        clear(totals, units)
        for sequence in range(batch.sequences):
            add(totals, job.deltas.sums + (sequence * vectors + task) * batch.padded, units)
        # Two biases with the same gradient get a copy each, because a gradient is scaled and clipped in place.
        copy(totals + -copied * units, totals, units if index < copied else 0)
        return
    start = (task - vectors) * ADDED_AT_ONCE
    for split in range((batch.row_starts[batch.sequences] - 1) // _split_rows(job)):
        part = job.parts + (split * job.matrix_size + start)
        add(job.d_input_weights + start, part, min(ADDED_AT_ONCE, job.matrix_size - start))
