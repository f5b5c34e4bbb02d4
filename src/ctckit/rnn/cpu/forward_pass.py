"""The forward recurrence on the CPU: W_ih x, W_hh h, the cells, and h = W_hr m if there is a projection.

A crew takes one direction of a tile through every step, and a part is a slice of the units. The input's product is
made a chunk of steps ahead, and is still in the cache when it is needed. A round reads all of h and writes a slice of
m; with no projection, the two buffers then change places. A projection has a round of its own, for the way back.
Where the next step starts afresh, whoever writes a slice of the state clears it once it has gone to the output.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import SAVED_BLOCKS, Advance
from ctckit.rnn.cells.simd import step_forward
from ctckit.rnn.cpu.tiles import (
    Batch,
    Tile,
    Tiling,
    fetch_ahead,
    frames_onward,
    is_fresh_step,
    load_state,
    locate,
    running,
    sequence_in,
    tile_of,
)
from ctckit.rnn.cpu.weights import Operand, Rows, add_product, row
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.crew import share, takes_part
from ctckit.runtime.cpu.gemm import PANEL, panels_for
from ctckit.runtime.cpu.kernel import Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import clear, copy, is_null, load, load_first, store
from ctckit.runtime.target import LANES


class Forward(NamedTuple):
    """The job of the forward recurrence."""

    batch: Batch
    tiling: Tiling
    chunk_rows: int
    grain: int  # the fewest units whose gates fill whole panels
    x: Reals
    takes_gates: int
    input_weights: Operand
    hidden_weights: Operand
    projection: Operand
    input_bias: Reals
    hidden_bias: Reals
    second_input_bias: Reals
    second_hidden_bias: Reals
    initial_hidden: Reals
    initial_cell: Reals
    output: Reals
    final_hidden: Reals
    final_cell: Reals


@noinline
def _add_gates(batch: Batch, z: Pointer, gates: Pointer, first: int, last: int) -> None:
    """Adds those units of `gates`, which has a block for each gate, to `z`, in which the gates take turns."""
    for unit in range(first, last, LANES):
        for gate in range(batch.gates):
            to = z + (batch.gates * unit + gate * LANES)
            store(to, load(to) + load_first(gates + (gate * batch.units + unit), batch.units - unit, 0))


@noinline
def _fill(batch: Batch, z: Rows, rows: int, biases: tuple[Pointer, ...], count: int, first: int, last: int) -> None:
    """Sets those units of each row to the sum of the first `count` biases."""
    left = batch.gates * first
    size = panels_for(batch.gates * last) * PANEL - left
    clear(z.start + left, size)
    if not is_null(biases[0]):
        for index in range(count):
            _add_gates(batch, z.start, biases[index], first, last)
    for index in range(1, rows):
        copy(row(z, index) + left, z.start + left, size)


@inline
def _gather(job: Forward, tile: Tile, x: Rows, start: int, end: int) -> int:
    """Copies the inputs of those steps, and returns how many there are."""
    batch = job.batch
    rows = 0
    active = tile.size
    for step in range(start, end):
        active = running(batch, tile, active, step)
        for slot in range(active):
            frame = locate(batch, tile, slot, step).frame
            copy(row(x, rows), job.x + frame * batch.inputs, batch.inputs)
            rows += 1
    return rows


@inline
def _end_of_chunk(job: Forward, tile: Tile, step: int, active: int) -> int:
    """Returns the first step after `step` whose rows no longer fit into the same chunk."""
    rows = 0
    while active > 0 and rows + active <= job.chunk_rows:
        rows = rows + active
        step = step + 1
        active = running(job.batch, tile, active, step)
    return step


@inline
def _output(job: Forward, tile: Tile, frame: int) -> Pointer:
    """Returns the tile's direction's part of a frame of the output."""
    return job.output + (frame * job.batch.directions + tile.direction) * job.batch.hidden


@inline
def _begin_sequence(job: Forward, tile: Tile, slot: int, h: Pointer, c: Pointer) -> None:
    """Loads a sequence's initial state. Its h is also the final one, until the sequence turns out to have steps."""
    batch = job.batch
    state = tile.direction * batch.sequences + sequence_in(tile, slot)
    initial_c = job.initial_cell if batch.two_states else job.initial_hidden
    is_fresh = is_fresh_step(batch, tile, slot, 0)
    load_state(h, batch.hidden, job.initial_hidden, state * batch.hidden, 0 if is_fresh else batch.hidden)
    load_state(c, batch.padded, initial_c, state * batch.units, 0 if is_fresh else batch.units)
    copy(job.final_hidden + state * batch.hidden, h, batch.hidden)


@inline
def _project(job: Forward, tile: Tile, step: int, active: int, h: Rows, m: Rows, spare: Pointer) -> None:
    """Computes this member's slice of h = W_hr m, and copies it to the output."""
    batch = job.batch
    panels = share(tile.crew, job.projection.panels)
    first = panels.start * PANEL
    last = panels.stop * PANEL
    if first >= last:
        return
    for slot in range(active):
        clear(row(h, slot) + first, last - first)
    add_product(h, m, active, job.projection, tile.direction, first, last, spare)
    for slot in range(active):
        output = _output(job, tile, locate(batch, tile, slot, step).frame)
        copy(output + first, row(h, slot) + first, min(last, batch.hidden) - first)
        if is_fresh_step(batch, tile, slot, step + 1):
            clear(row(h, slot) + first, last - first)


@inline
def _end_sequence(job: Forward, tile: Tile, slot: int, c: Pointer) -> None:
    """Writes a sequence's final state, and clears the padding of its output."""
    batch = job.batch
    sequence = sequence_in(tile, slot)
    state = tile.direction * batch.sequences + sequence
    length = batch.lengths[sequence]
    if batch.two_states:
        copy(job.final_cell + state * batch.units, c, batch.units)
    if length > 0:
        last_output = _output(job, tile, locate(batch, tile, slot, length - 1).frame)
        copy(job.final_hidden + state * batch.hidden, last_output, batch.hidden)
    for time in range(length, batch.steps):
        clear(_output(job, tile, time * batch.sequences + sequence), batch.hidden)


@Kernel
def run_forward(job: Forward, task: int, worker: int) -> None:
    """Takes one member of a crew through all the steps of its tile."""
    batch = job.batch
    tile = tile_of(job.batch, job.tiling, task, worker, False)
    crew = tile.crew
    direction = tile.direction
    stride = job.tiling.state_stride
    states = job.tiling.tile_size * stride
    spare = tile.scratch + job.chunk_rows * (batch.inputs + LANES)
    h = Rows(tile.home, stride)
    m = Rows(tile.home + states, stride)
    c = Rows(tile.home + 2 * states, stride)
    chunk = Rows(tile.home + 3 * states, job.tiling.gates_stride)
    input_bias = job.second_input_bias if direction else job.input_bias
    hidden_bias = job.second_hidden_bias if direction else job.hidden_bias

    while takes_part(crew):
        for slot in share(crew, tile.size):
            _begin_sequence(job, tile, slot, row(h, slot), row(c, slot))

    step = chunk_start = chunk_end = 0
    z = chunk
    active = running(batch, tile, tile.size, step)
    while active > 0:
        begins_chunk = step == chunk_end
        if begins_chunk:
            z = chunk
            chunk_start = step
            chunk_end = _end_of_chunk(job, tile, step, active)
        hidden_z = Rows(row(chunk, job.chunk_rows), z.stride) if batch.two_dz else z
        while takes_part(crew):
            grains = share(crew, (batch.padded + job.grain - 1) // job.grain)
            first = grains.start * job.grain
            last = min(grains.stop * job.grain, batch.padded)
            first_column = batch.gates * first
            last_column = batch.gates * last

            if begins_chunk:
                x = Rows(tile.scratch, batch.inputs + LANES)
                rows = _gather(job, tile, x, step, chunk_end)
                bias_count = 1 if batch.two_dz else 2
                _fill(batch, z, rows, (input_bias, hidden_bias), bias_count, first, last)
                add_product(z, x, rows, job.input_weights, direction, first_column, last_column, spare)
            if batch.two_dz:
                _fill(batch, hidden_z, active, (hidden_bias, hidden_bias), 1, first, last)
            if step > 0 or not is_null(job.initial_hidden):
                add_product(hidden_z, h, active, job.hidden_weights, direction, first_column, last_column, spare)

            for slot in range(active):
                used, frame = locate(batch, tile, slot, step)
                saved = tile.saved + used * batch.saved_size
                output = _output(job, tile, frame)
                next_frame = frame + frames_onward(batch, tile)
                next_chunks_frame = frame + (chunk_end - chunk_start) * frames_onward(batch, tile)
                fetch_ahead(_output(job, tile, next_frame) + first, last - first)
                fetch_ahead(job.x + next_chunks_frame * batch.inputs, batch.inputs)
                if batch.projects:
                    output = row(m, slot) if is_null(saved) else saved + SAVED_BLOCKS * batch.padded
                if job.takes_gates:
                    _add_gates(batch, row(z, slot), job.x + frame * batch.gates * batch.units, first, last)
                advance = Advance(row(z, slot), row(hidden_z, slot), row(m, slot), row(c, slot), output, saved)
                step_forward(batch.cell, tile.cells, first, last, advance)
                if is_fresh_step(batch, tile, slot, step + 1) and first < last:
                    clear(row(c, slot) + first, last - first)
                    if not batch.projects:
                        clear(row(m, slot) + first, last - first)

        if batch.projects:
            while takes_part(crew):
                _project(job, tile, step, active, h, m, spare)
        else:
            h, m = m, h
        z = Rows(row(z, active), z.stride)
        step = step + 1
        active = running(batch, tile, active, step)

    while takes_part(crew):
        for slot in share(crew, tile.size):
            _end_sequence(job, tile, slot, row(c, slot))
