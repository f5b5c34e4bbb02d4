"""The LSTM's backward pass on the CPU.

`run_backward` walks the forward pass's tasks in reverse and leaves dz, the gradient of the gates, with a row for
each step in use. Sequences lie end to end there in the caller's order, so the sums in `run_products` come out
the same however the batch was tiled.
"""

from typing import NamedTuple

from ctckit.rnn.cells.lstm import Cells, step_backward
from ctckit.rnn.cpu.forward_pass import SAVED_BLOCKS, load_state, running
from ctckit.rnn.cpu.gemm import DEPTH, PANEL, multiply, pack_row, panels_for
from ctckit.rnn.layer import SUMMED_ROWS
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int64s, Kernel, Reals, inline
from ctckit.runtime.cpu.memory import clear, copy, is_null
from ctckit.runtime.target import LANES

BLOCK_ROWS = 96  # of a product's result that one task computes


class Backward(NamedTuple):
    steps: int
    sequences: int
    inputs: int
    units: int
    padded: int
    directions: int
    reverse: int
    gate: int
    candidate: int
    state: int
    output_gate: int
    lengths: Int64s
    order: Int64s
    row_starts: Int64s
    tiles: int
    tile_size: int
    x: Reals
    input_weights: Reals
    hidden_weights: Reals
    peepholes: Reals
    second_input_weights: Reals
    second_hidden_weights: Reals
    second_peepholes: Reals
    initial_hidden: Reals
    output: Reals
    saved: Reals
    d_output: Reals
    d_final_hidden: Reals
    d_final_cell: Reals
    packed_input_weights: Reals  # k runs over both directions' gates
    packed_hidden_weights: Reals  # for each direction
    packed_x: Reals  # k runs over the rows of dz
    packed_previous: Reals  # for each direction, the h that each step started from
    dz: Reals
    dz_stride: int
    dx: Reals
    d_projected: Reals
    d_input_weights: Reals
    d_hidden_weights: Reals
    sums: Reals  # (B, D, SUMMED_ROWS, H)
    d_vectors: Reals  # for each direction, the two biases' and the peepholes'
    d_initial_hidden: Reals
    d_initial_cell: Reals
    weight_tasks: int
    scratch: Reals
    scratch_stride: int


@inline
def _packed_hidden_weights(job: Backward, direction: int) -> Pointer:
    return job.packed_hidden_weights + direction * panels_for(job.units) * 4 * job.padded * PANEL


@inline
def _packed_previous(job: Backward, direction: int) -> Pointer:
    return job.packed_previous + direction * panels_for(job.units) * job.row_starts[job.sequences] * PANEL


@Kernel
def pack_weights(job: Backward, task: int, worker: int) -> None:
    """Packs one gate of one direction."""
    direction, gate = task // 4, task % 4
    input_weights = job.second_input_weights if direction else job.input_weights
    hidden_weights = job.second_hidden_weights if direction else job.hidden_weights
    panel_stride = 4 * job.padded * PANEL
    for unit in range(job.padded):
        row, real = gate * job.units + unit, unit < job.units
        to = _packed_hidden_weights(job, direction) + (gate * job.padded + unit) * PANEL
        pack_row(to, panel_stride, hidden_weights + row * job.units, real * job.units, job.units)
        if not is_null(job.dx):
            to = job.packed_input_weights + (task * job.padded + unit) * PANEL
            source = input_weights + row * job.inputs
            pack_row(to, job.directions * panel_stride, source, real * job.inputs, job.inputs)


@inline
def _pack_inputs(job: Backward, direction: int, sequence: int, backwards: bool) -> None:
    """Packs what one sequence's steps were fed, for the weights' gradients."""
    length, panel_stride = job.lengths[sequence], job.row_starts[job.sequences] * PANEL
    for time in range(length):
        offset = (job.row_starts[sequence] + time) * PANEL
        if direction == 0:
            row = job.x + (time * job.sequences + sequence) * job.inputs
            pack_row(job.packed_x + offset, panel_stride, row, job.inputs, job.inputs)
        before = time + 1 if backwards else time - 1
        row = job.output + ((before * job.sequences + sequence) * job.directions + direction) * job.units
        count = job.units
        if not 0 <= before < length:
            row = job.initial_hidden + (direction * job.sequences + sequence) * job.units
            count = 0 if is_null(job.initial_hidden) else job.units
        pack_row(_packed_previous(job, direction) + offset, panel_stride, row, count, job.units)


@Kernel
def run_backward(job: Backward, task: int, worker: int) -> None:
    direction, tile = task % job.directions, task // job.directions
    backwards = direction == 1 or job.reverse != 0
    order, count = job.order + tile, (job.sequences - tile + job.tiles - 1) // job.tiles
    peepholes = job.second_peepholes if direction else job.peepholes
    cells = Cells(job.units, job.padded, peepholes, job.gate, job.candidate, job.state, job.output_gate)
    gates, panels, weights = 4 * job.padded, panels_for(job.units), _packed_hidden_weights(job, direction)
    state_stride, dz_stride, sums_stride = panels * PANEL + LANES, gates + LANES, SUMMED_ROWS * job.padded
    dh = job.scratch + worker * job.scratch_stride
    dc = dh + job.tile_size * state_stride
    dz = dc + job.tile_size * state_stride
    sums = dz + job.tile_size * dz_stride
    saved = job.saved + direction * job.row_starts[job.sequences] * SAVED_BLOCKS * job.padded

    clear(sums, count * sums_stride)
    for slot in range(count):
        offset = (direction * job.sequences + order[slot * job.tiles]) * job.units
        load_state(dh + slot * state_stride, job.padded, job.d_final_hidden, offset, job.units)
        load_state(dc + slot * state_stride, job.padded, job.d_final_cell, offset, job.units)

    for step in range(job.lengths[order[0]] - 1, -1, -1):
        active = running(order, job.tiles, job.lengths, count, step)
        for slot in range(active):
            sequence = order[slot * job.tiles]
            time = job.lengths[sequence] - 1 - step if backwards else step
            row = job.row_starts[sequence] + time
            step_backward(
                cells,
                saved + row * SAVED_BLOCKS * job.padded,
                job.d_output + ((time * job.sequences + sequence) * job.directions + direction) * job.units,
                dh + slot * state_stride,
                dc + slot * state_stride,
                dz + slot * dz_stride,
                sums + slot * sums_stride,
            )
            copy(job.dz + (row * job.dz_stride + direction * gates), dz + slot * dz_stride, gates)
            for gate in range(0 if is_null(job.d_projected) else 4):
                to = job.d_projected + ((time * job.sequences + sequence) * 4 + gate) * job.units
                copy(to, dz + (slot * dz_stride + gate * job.padded), job.units)
        clear(dh, active * state_stride)
        multiply(dh, state_stride, dz, dz_stride, 1, weights, gates * PANEL, active, panels, gates)

    for slot in range(count):
        sequence = order[slot * job.tiles]
        offset = (direction * job.sequences + sequence) * job.units
        if not is_null(job.d_initial_hidden):
            copy(job.d_initial_hidden + offset, dh + slot * state_stride, job.units)
            copy(job.d_initial_cell + offset, dc + slot * state_stride, job.units)
        for part in range(SUMMED_ROWS):
            to = job.sums + ((sequence * job.directions + direction) * SUMMED_ROWS + part) * job.units
            copy(to, sums + (slot * sums_stride + part * job.padded), job.units)
        if job.weight_tasks:
            _pack_inputs(job, direction, sequence, backwards)
        dx, width = (job.dx, job.inputs) if is_null(job.d_projected) else (job.d_projected, 4 * job.units)
        if direction == 0 and not is_null(dx):
            for time in range(job.lengths[sequence], job.steps):
                clear(dx + (time * job.sequences + sequence) * width, width)


@inline
def _weight_gradients(job: Backward, task: int, scratch: Pointer) -> None:
    """dz^T @ [x, previous h], for one block of one direction's gates."""
    direction, first = task % job.directions, task // job.directions * BLOCK_ROWS
    count, rows = min(BLOCK_ROWS, 4 * job.padded - first), job.row_starts[job.sequences]
    input_panels, hidden_panels = panels_for(job.inputs), panels_for(job.units)
    stride = (input_panels + hidden_panels) * PANEL + LANES
    block, for_inputs = scratch, scratch + DEPTH * BLOCK_ROWS
    for_hidden = for_inputs + input_panels * PANEL
    clear(for_inputs, count * stride)
    for start in range(0, rows, DEPTH):
        depth = min(DEPTH, rows - start)
        for k in range(depth):
            copy(
                block + k * BLOCK_ROWS,
                job.dz + ((start + k) * job.dz_stride + direction * 4 * job.padded + first),
                count,
            )
        x, previous = job.packed_x + start * PANEL, _packed_previous(job, direction) + start * PANEL
        multiply(for_inputs, stride, block, 1, BLOCK_ROWS, x, rows * PANEL, count, input_panels, depth)
        multiply(for_hidden, stride, block, 1, BLOCK_ROWS, previous, rows * PANEL, count, hidden_panels, depth)
    for index in range(count):
        gate, unit = divmod(first + index, job.padded)
        if unit < job.units:
            row = (direction * 4 + gate) * job.units + unit
            copy(job.d_input_weights + row * job.inputs, for_inputs + index * stride, job.inputs)
            copy(job.d_hidden_weights + row * job.units, for_hidden + index * stride, job.units)


@inline
def _input_gradient(job: Backward, task: int, result: Pointer) -> None:
    """dz @ W_ih, for one block of rows."""
    first, depth, panels = task * BLOCK_ROWS, job.directions * 4 * job.padded, panels_for(job.inputs)
    count, stride = min(BLOCK_ROWS, job.row_starts[job.sequences] - first), panels * PANEL + LANES
    if count <= 0:  # the tasks are counted as if no step were padding
        return
    clear(result, count * stride)
    dz = job.dz + first * job.dz_stride
    multiply(result, stride, dz, job.dz_stride, 1, job.packed_input_weights, depth * PANEL, count, panels, depth)
    sequence = 0
    for row in range(first, first + count):
        while job.row_starts[sequence + 1] <= row:
            sequence += 1
        to = job.dx + ((row - job.row_starts[sequence]) * job.sequences + sequence) * job.inputs
        copy(to, result + (row - first) * stride, job.inputs)


@inline
def _vector_gradients(job: Backward, direction: int) -> None:
    """The two biases get a copy each, because a gradient is scaled and clipped in place."""
    size, bias = SUMMED_ROWS * job.units, 4 * job.units
    totals = job.d_vectors + (direction * (bias + size) + bias)
    clear(totals, size)
    for sequence in range(job.sequences):
        for index in range(size):
            totals[index] += job.sums[(sequence * job.directions + direction) * size + index]
    copy(totals + -bias, totals, bias)


@Kernel
def run_products(job: Backward, task: int, worker: int) -> None:
    scratch = job.scratch + worker * job.scratch_stride
    if task < job.weight_tasks:
        _weight_gradients(job, task, scratch)
        if task < job.directions:
            _vector_gradients(job, task)
    else:
        _input_gradient(job, task - job.weight_tasks, scratch)
