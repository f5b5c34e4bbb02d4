"""The gradients of x and of the parameters on the CPU, from the rows of dz that the recurrence left.

A task has a block of a result. Small weights have too few blocks for many threads, so their sums over the rows are
split as well. Where they split follows from the sizes alone, and `add_up` adds the parts in order.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import SAVED_BLOCKS
from ctckit.rnn.cpu import paired
from ctckit.rnn.cpu.backward_pass import Deltas
from ctckit.rnn.cpu.tiles import Batch, add, fetch_ahead, starts_afresh
from ctckit.rnn.cpu.weights import Operand, Rows, add_paired_product, add_product, is_paired, pack_columns, row
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.gemm import PANEL, multiply, panels_for
from ctckit.runtime.cpu.kernel import Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import as_bfloat16, clear, copy, is_null
from ctckit.runtime.target import LANES

BLOCK_ROWS = 96
BLOCK_DEPTH = 256
LEAST_SPLIT_ROWS = 1024
ADDED_AT_ONCE = 8192


class Gradients(NamedTuple):
    """The job of this file's three kernels."""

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
    """Returns the sequence that a row in use belongs to, searching on from `sequence`."""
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
    """Returns one direction's part of a packed operand that is `width` columns wide."""
    return packed + direction * panels_for(width) * _panel_size(job)


@noinline
def _pack_row(job: Gradients, packed: Pointer, used: int, row: Pointer, count: int, width: int, spare: Pointer) -> None:
    """Packs `count` values, and zeros up to `width`, as the row `used` of an operand."""
    size = _panel_size(job)
    is_last = used + 1 == job.batch.row_starts[job.batch.sequences]
    for panel in range(panels_for(width)):
        start = packed + panel * size
        first = panel * PANEL
        if is_paired(job.input_weights):
            paired.pack_row(start + used // 2 * PANEL, used % 2 == 1, row + first, count - first, spare)
            if is_last:
                padding = (used // 2 + 1) * PANEL
                clear(start + padding, size - padding)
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
            backwards = direction == 1 or batch.reverse != 0
            before = time + 1 if backwards else time - 1
            count = hidden
            source = job.output + ((before * batch.sequences + sequence) * batch.directions + direction) * hidden
            if not 0 <= before < batch.lengths[sequence]:
                source = job.initial_hidden + (direction * batch.sequences + sequence) * hidden
                count = 0 if is_null(job.initial_hidden) else hidden
            if starts_afresh(batch, sequence, time, backwards):
                count = 0
            _pack_row(job, _packed(job, job.packed_previous, direction, hidden), used, source, count, hidden, spare)
            if batch.projects:
                source = batch.saved + ((direction * rows + used) * batch.saved_size + SAVED_BLOCKS * batch.padded)
                packed = _packed(job, job.packed_unprojected, direction, batch.units)
                _pack_row(job, packed, used, source, batch.units, batch.units, spare)


@inline
def _split_rows(job: Gradients) -> int:
    """Returns how many rows of dz each part of the weights' sums has."""
    rows = job.batch.row_starts[job.batch.sequences]
    return max(LEAST_SPLIT_ROWS, (rows // (job.most_splits * BLOCK_DEPTH) + 1) * BLOCK_DEPTH)


class _Block(NamedTuple):
    """Some columns of one direction's dz, which give as many rows of the gradients of one or two matrices."""

    dz_column: int  # where those columns start in a row of dz
    first: int
    columns: int
    padded: int  # the columns of a gate in dz, of which the first `units` are no padding
    units: int
    factors: tuple[Factor, Factor]  # one that is not needed has no width


@inline
def _block_of(job: Gradients, number: int, result: Pointer) -> _Block:
    """Works out which product a block is of: dz^T @ [x, previous h], either half of that with two dz, or dh^T @ m.

    `result` has room for the gradients of all matrices.
    """
    batch = job.batch
    directions = batch.directions
    hidden = batch.hidden
    direction = number % directions
    first = number // directions * BLOCK_ROWS
    dz_column = direction * job.deltas.dz_width
    columns = batch.gates * batch.padded
    gates = batch.gates * batch.units
    is_second = first >= columns  # of the two parts of a row of dz
    if is_second:
        dz_column = dz_column + columns
        first = first - (columns + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS

    if is_second and batch.projects:
        d_projection = result + (directions * gates * (batch.inputs + hidden) + direction * hidden * batch.units)
        unprojected = _packed(job, job.packed_unprojected, direction, batch.units)
        factors = Factor(unprojected, batch.units, d_projection), Factor(unprojected, 0, d_projection)
        return _Block(dz_column + first, first, min(BLOCK_ROWS, hidden - first), hidden, hidden, factors)

    d_input_weights = result + direction * gates * batch.inputs
    d_hidden_weights = result + gates * (directions * batch.inputs + direction * hidden)
    previous = _packed(job, job.packed_previous, direction, hidden)
    x_width = batch.inputs if is_second or not batch.two_dz else 0
    h_width = 0 if is_second else hidden
    factors = Factor(job.packed_x, x_width, d_input_weights), Factor(previous, h_width, d_hidden_weights)
    return _Block(dz_column + first, first, min(BLOCK_ROWS, columns - first), batch.padded, batch.units, factors)


@inline
def _add_rows(job: Gradients, block: _Block, start: int, depth: int, sums: Rows, second: int, left: Pointer) -> None:
    """Adds the products of `depth` rows of dz to a block's sums. The second factor's start at column `second`."""
    stride = job.deltas.dz_stride
    corner = start * stride + block.dz_column
    size = _panel_size(job)
    if is_paired(job.input_weights):
        spare = row(sums, BLOCK_ROWS)
        uses_amx = job.input_weights.uses_amx
        paired.pair_columns(spare, as_bfloat16(job.deltas.dz) + corner, stride, block.columns, depth)
        for index, factor in enumerate(block.factors):
            to = sums.start + index * second
            right = factor.packed + start // 2 * PANEL
            panels = panels_for(factor.width)
            paired.add_product(to, sums.stride, spare, block.columns, depth, right, size, panels, uses_amx)
        return
    dz = Rows(job.deltas.dz + corner, stride)
    for k in range(depth):
        fetch_ahead(row(dz, k + 8), block.columns)
        copy(left + k * BLOCK_ROWS, row(dz, k), block.columns)
    for index, factor in enumerate(block.factors):
        to = sums.start + index * second
        right = factor.packed + start * PANEL
        multiply(to, sums.stride, left, 1, BLOCK_ROWS, right, size, block.columns, panels_for(factor.width), depth)


@inline
def _weight_gradients(job: Gradients, task: int, scratch: Pointer) -> None:
    """Computes one block of the matrices' gradients, summed over one split of the rows of dz."""
    split, number = divmod(task, job.batch.directions * job.blocks)
    first_row = split * _split_rows(job)
    end_row = min(first_row + _split_rows(job), job.batch.row_starts[job.batch.sequences])
    if split > 0 and first_row >= end_row:  # the tasks are counted as if no step were padding
        return
    result = job.parts + (split - 1) * job.matrix_size if split else job.d_input_weights
    block = _block_of(job, number, result)

    first_factor, second_factor = block.factors
    second_column = panels_for(first_factor.width) * PANEL
    width = second_column + panels_for(second_factor.width) * PANEL
    sums = Rows(scratch + BLOCK_DEPTH * BLOCK_ROWS, width + LANES)
    clear(sums.start, block.columns * sums.stride)
    for start in range(first_row, end_row, BLOCK_DEPTH):
        _add_rows(job, block, start, min(BLOCK_DEPTH, end_row - start), sums, second_column, scratch)

    for column in range(block.columns):
        gate, unit = divmod(block.first + column, block.padded)
        if unit >= block.units:
            continue
        for index, factor in enumerate(block.factors):
            to = factor.result + (gate * block.units + unit) * factor.width
            copy(to, row(sums, column) + index * second_column, factor.width)


@inline
def _input_gradient(job: Gradients, task: int, scratch: Pointer) -> None:
    """Computes dz @ W_ih, for a block of rows and some panels."""
    batch = job.batch
    panels = job.input_weights.panels
    groups = (panels + job.dx_panels - 1) // job.dx_panels
    block, group = divmod(task, groups)
    top = block * BLOCK_ROWS
    first = group * job.dx_panels
    last = min((group + 1) * job.dx_panels, panels)
    count = min(BLOCK_ROWS, batch.row_starts[batch.sequences] - top)
    width = (last - first) * PANEL
    if count <= 0:
        return
    sums = Rows(scratch + -first * PANEL, width + LANES)  # so that the task's first column is at `scratch`
    spare = scratch + count * (width + LANES)
    clear(scratch, count * sums.stride)
    input_dz = batch.gates * batch.padded if batch.two_dz else 0  # where that starts in a direction's row
    for direction in range(batch.directions):
        corner = top * job.deltas.dz_stride + direction * job.deltas.dz_width + input_dz
        if is_paired(job.input_weights):
            halves = Rows(as_bfloat16(job.deltas.dz) + corner, job.deltas.dz_stride)
            add_paired_product(sums, halves, count, job.input_weights, direction, range(first, last), spare)
        else:
            dz = Rows(job.deltas.dz + corner, job.deltas.dz_stride)
            add_product(sums, dz, count, job.input_weights, direction, first * PANEL, last * PANEL, spare)
    sequence = 0
    for used in range(top, top + count):
        sequence = _sequence_of(batch.row_starts, used, sequence)
        time = used - batch.row_starts[sequence]
        to = job.dx + (time * batch.sequences + sequence) * batch.inputs
        copy(to + first * PANEL, row(sums, used - top) + first * PANEL, min(width, batch.inputs - first * PANEL))


@Kernel
def run_products(job: Gradients, task: int, worker: int) -> None:
    """Computes a block of the matrices' gradients, or, after `weight_tasks` tasks, of dx."""
    scratch = job.batch.scratch + worker * job.batch.scratch_stride
    if task < job.weight_tasks:
        _weight_gradients(job, task, scratch)
    else:
        _input_gradient(job, task - job.weight_tasks, scratch)


@Kernel
def add_up(job: Gradients, task: int, worker: int) -> None:
    """Finishes the parameters' gradients.

    The first tasks each add one of the summed rows over the sequences, and the others a stretch of the parts.
    """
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
        if index < copied:
            copy(totals + -copied * units, totals, units)
        return
    start = (task - vectors) * ADDED_AT_ONCE
    later_splits = (batch.row_starts[batch.sequences] - 1) // _split_rows(job)
    for split in range(later_splits):
        part = job.parts + (split * job.matrix_size + start)
        add(job.d_input_weights + start, part, min(ADDED_AT_ONCE, job.matrix_size - start))
