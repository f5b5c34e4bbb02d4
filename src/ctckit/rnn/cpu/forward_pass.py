"""The LSTM's forward pass on the CPU.

A task takes one direction of a tile of sequences through every step. Sequences are sorted longest first and
dealt out to the tiles, so those still running are always the first of a tile and padding costs nothing. The
input is projected a few steps ahead of the recurrence, while it is still in the cache.
"""

from typing import NamedTuple

from ctckit.rnn.cells.lstm import Cells, step_forward
from ctckit.rnn.cpu.gemm import PANEL, multiply
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int64s, Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import clear, copy, is_null, load, load_first, store
from ctckit.runtime.target import LANES

SAVED_BLOCKS = 5  # for each step in use: the four gates and the old cell state


class Forward(NamedTuple):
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
    order: Int64s  # sequences, longest first
    row_starts: Int64s  # (B + 1,): where each sequence's steps begin, when all lie end to end
    tiles: int
    tile_size: int
    chunk_rows: int
    x: Reals
    projected: Reals
    input_weights: Reals
    hidden_weights: Reals
    input_bias: Reals
    hidden_bias: Reals
    peepholes: Reals
    second_input_weights: Reals
    second_hidden_weights: Reals
    second_input_bias: Reals
    second_hidden_bias: Reals
    second_peepholes: Reals
    packed: Reals  # for each direction and panel of gates: W_ih^T, W_hh^T and then the bias
    initial_hidden: Reals
    initial_cell: Reals
    output: Reals
    final_hidden: Reals
    final_cell: Reals
    saved: Reals  # (D, rows, SAVED_BLOCKS * padded); null for inference
    scratch: Reals
    scratch_stride: int


@noinline
def load_state(state: Pointer, padded: int, source: Pointer, offset: int, units: int) -> None:
    """Copies a row of `source`, which is all zeros if null, and pads it with zeros."""
    for unit in range(0, padded, LANES):
        store(state + unit, load_first(source + (offset + unit), 0 if is_null(source) else units - unit, 0))


@inline
def running(order: Pointer, stride: int, lengths: Pointer, count: int, step: int) -> int:
    """How many of a tile's first `count` sequences have that step."""
    while count > 0 and lengths[order[(count - 1) * stride]] <= step:
        count -= 1
    return count


@inline
def _add_gates(job: Forward, z: Pointer, row: Pointer) -> None:
    for gate in range(4):
        for unit in range(0, job.units, LANES):
            to = z + (gate * job.padded + unit)
            store(to, load(to) + load_first(row + (gate * job.units + unit), job.units - unit, 0))


class Ordering(NamedTuple):
    steps: int
    sequences: int
    given_lengths: Int64s  # null for all steps
    lengths: Int64s
    order: Int64s
    row_starts: Int64s
    places: Int64s  # (T + 1,): for each length, where its next sequence goes


@Kernel
def order_sequences(job: Ordering, task: int, worker: int) -> None:
    """One task, which sorts by counting."""
    clear(job.places, job.steps + 1)
    job.row_starts[0] = 0
    for sequence in range(job.sequences):
        job.lengths[sequence] = job.steps if is_null(job.given_lengths) else job.given_lengths[sequence]
        job.row_starts[sequence + 1] = job.row_starts[sequence] + job.lengths[sequence]
        job.places[job.lengths[sequence]] += 1
    longer = 0
    for length in range(job.steps, -1, -1):
        job.places[length], longer = longer, longer + job.places[length]
    for sequence in range(job.sequences):
        job.order[job.places[job.lengths[sequence]]] = sequence
        job.places[job.lengths[sequence]] += 1


@Kernel
def pack_transposed(job: Forward, task: int, worker: int) -> None:
    """Packs one panel of gates."""
    panels, depth = 4 * job.padded // PANEL, job.inputs + job.units
    second = task >= panels
    input_weights = job.second_input_weights if second else job.input_weights
    hidden_weights = job.second_hidden_weights if second else job.hidden_weights
    input_bias = job.second_input_bias if second else job.input_bias
    hidden_bias = job.second_hidden_bias if second else job.hidden_bias
    panel = job.packed + task * (depth + 1) * PANEL
    clear(panel, (depth + 1) * PANEL)
    for column in range(PANEL):
        gate, unit = divmod(task % panels * PANEL + column, job.padded)
        if unit < job.units:
            row = gate * job.units + unit
            for k in range(job.inputs):
                panel[k * PANEL + column] = input_weights[row * job.inputs + k]
            for k in range(job.units):
                panel[(job.inputs + k) * PANEL + column] = hidden_weights[row * job.units + k]
            if not is_null(input_bias):
                panel[depth * PANEL + column] = input_bias[row] + hidden_bias[row]


@Kernel
def run_forward(job: Forward, task: int, worker: int) -> None:
    direction, tile = task % job.directions, task // job.directions
    backwards = direction == 1 or job.reverse != 0
    order, count = job.order + tile, (job.sequences - tile + job.tiles - 1) // job.tiles
    peepholes = job.second_peepholes if direction else job.peepholes
    cells = Cells(job.units, job.padded, peepholes, job.gate, job.candidate, job.state, job.output_gate)
    panels, panel_stride = 4 * job.padded // PANEL, (job.inputs + job.units + 1) * PANEL
    input_weights = job.packed + direction * panels * panel_stride
    hidden_weights = input_weights + job.inputs * PANEL
    bias = hidden_weights + job.units * PANEL
    # Strides that are no power of two keep the rows of a tile in different cache sets.
    state_stride, z_stride, x_stride = job.padded + LANES, 4 * job.padded + LANES, job.inputs + LANES
    h = job.scratch + worker * job.scratch_stride
    c = h + job.tile_size * state_stride
    z = c + job.tile_size * state_stride
    x = z + job.chunk_rows * z_stride
    output, width = job.output + direction * job.units, job.directions * job.units
    saved_size = 0 if is_null(job.saved) else SAVED_BLOCKS * job.padded
    saved = job.saved + direction * job.row_starts[job.sequences] * saved_size

    for slot in range(count):
        offset = (direction * job.sequences + order[slot * job.tiles]) * job.units
        load_state(h + slot * state_stride, job.padded, job.initial_hidden, offset, job.units)
        load_state(c + slot * state_stride, job.padded, job.initial_cell, offset, job.units)

    step, active = 0, running(order, job.tiles, job.lengths, count, 0)
    while active > 0:
        rows, end, gathered = 0, step, active
        while gathered > 0 and rows + gathered <= job.chunk_rows:
            for slot in range(gathered):
                sequence = order[slot * job.tiles]
                time = job.lengths[sequence] - 1 - end if backwards else end
                copy(x + rows * x_stride, job.x + (time * job.sequences + sequence) * job.inputs, job.inputs)
                for panel in range(panels):
                    copy(z + (rows * z_stride + panel * PANEL), bias + panel * panel_stride, PANEL)
                if not is_null(job.projected):
                    _add_gates(
                        job, z + rows * z_stride, job.projected + (time * job.sequences + sequence) * 4 * job.units
                    )
                rows += 1
            end += 1
            gathered = running(order, job.tiles, job.lengths, gathered, end)
        multiply(z, z_stride, x, x_stride, 1, input_weights, panel_stride, rows, panels, job.inputs)

        gates = z
        while step < end:
            multiply(gates, z_stride, h, state_stride, 1, hidden_weights, panel_stride, active, panels, job.units)
            for slot in range(active):
                sequence = order[slot * job.tiles]
                time = job.lengths[sequence] - 1 - step if backwards else step
                step_forward(
                    cells,
                    gates + slot * z_stride,
                    h + slot * state_stride,
                    c + slot * state_stride,
                    output + (time * job.sequences + sequence) * width,
                    saved + (job.row_starts[sequence] + time) * saved_size,
                )
            gates = gates + active * z_stride
            step += 1
            active = running(order, job.tiles, job.lengths, active, step)

    for slot in range(count):
        sequence = order[slot * job.tiles]
        offset = (direction * job.sequences + sequence) * job.units
        copy(job.final_hidden + offset, h + slot * state_stride, job.units)
        copy(job.final_cell + offset, c + slot * state_stride, job.units)
        for time in range(job.lengths[sequence], job.steps):
            clear(output + (time * job.sequences + sequence) * width, job.units)
