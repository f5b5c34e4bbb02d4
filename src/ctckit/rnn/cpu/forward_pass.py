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
    for index in range(0 if is_null(biases[0]) else count):
        _add_gates(batch, z.start, biases[index], first, last)
    for index in range(1, rows):
        copy(row(z, index) + left, z.start + left, size)


@inline
def _gather(job: Forward, tile: Tile, x: Rows, step: int, end: int) -> int:
    """Copies the inputs of those steps, and returns how many there are."""
    batch = job.batch
    rows = 0
    active = tile.size
    for each in range(step, end):
        active = running(batch, tile, active, each)
        for slot in range(active):
            copy(row(x, rows), job.x + locate(batch, tile, slot, each)[1] * batch.inputs, batch.inputs)
            rows += 1
    return rows


@inline
def _end_of_chunk(job: Forward, tile: Tile, step: int, active: int) -> int:
    rows = 0
    while active > 0 and rows + active <= job.chunk_rows:
        rows = rows + active
        step = step + 1
        active = running(job.batch, tile, active, step)
    return step


@inline
def _output(job: Forward, tile: Tile, frame: int) -> Pointer:
    return job.output + (frame * job.batch.directions + tile.direction) * job.batch.hidden


@Kernel
def run_forward(job: Forward, task: int, worker: int) -> None:
    batch = job.batch
    tile = tile_of(job.batch, job.tiling, task, worker, False)
    crew = tile.crew
    direction = tile.direction
    hidden = batch.hidden
    stride = job.tiling.state_stride
    states = job.tiling.tile_size * stride
    spare = tile.scratch + job.chunk_rows * (batch.inputs + LANES)
    h = Rows(tile.home, stride)
    m = Rows(tile.home + states, stride)
    c = Rows(tile.home + 2 * states, stride)
    z = chunk = Rows(tile.home + 3 * states, job.tiling.gates_stride)
    initial_c = job.initial_cell if batch.two_states else job.initial_hidden
    biases = job.input_bias, job.hidden_bias, job.second_input_bias, job.second_hidden_bias
    input_bias = biases[2 * direction]
    hidden_bias = biases[2 * direction + 1]

    while takes_part(crew):
        for slot in share(crew, tile.size):
            state = direction * batch.sequences + sequence_in(tile, slot)
            is_kept = not is_fresh_step(batch, tile, slot, 0)
            load_state(row(h, slot), hidden, job.initial_hidden, state * hidden, hidden * is_kept)
            load_state(row(c, slot), batch.padded, initial_c, state * batch.units, batch.units * is_kept)
            copy(job.final_hidden + state * hidden, row(h, slot), hidden)

    step = start = end = 0
    active = running(batch, tile, tile.size, step)
    while active > 0:
        begins_chunk = step == end
        if begins_chunk:
            z = chunk
            start = step
            end = _end_of_chunk(job, tile, step, active)
        hidden_z = Rows(row(chunk, job.chunk_rows), z.stride) if batch.two_dz else z
        while takes_part(crew):
            grains = share(crew, (batch.padded + job.grain - 1) // job.grain)
            first = grains.start * job.grain
            last = min(grains.stop * job.grain, batch.padded)
            left = batch.gates * first
            right = batch.gates * last
            if begins_chunk:
                x = Rows(tile.scratch, batch.inputs + LANES)
                rows = _gather(job, tile, x, step, end)
                _fill(batch, z, rows, (input_bias, hidden_bias), 2 - batch.two_dz, first, last)
                add_product(z, x, rows, job.input_weights, direction, left, right, spare)
            if batch.two_dz:
                _fill(batch, hidden_z, active, (hidden_bias, hidden_bias), 1, first, last)
            count = active * (step > 0 or not is_null(job.initial_hidden))
            add_product(hidden_z, h, count, job.hidden_weights, direction, left, right, spare)
            for slot in range(active):
                used, frame = locate(batch, tile, slot, step)
                saved = tile.saved + used * batch.saved_size
                output = _output(job, tile, frame)
                following = frame + frames_onward(batch, tile)
                fetch_ahead(_output(job, tile, following) + first, last - first)
                fetch_ahead(job.x + (frame + (end - start) * frames_onward(batch, tile)) * batch.inputs, batch.inputs)
                if batch.projects:
                    output = row(m, slot) if is_null(saved) else saved + SAVED_BLOCKS * batch.padded
                if job.takes_gates:
                    _add_gates(batch, row(z, slot), job.x + frame * batch.gates * batch.units, first, last)
                own = Advance(row(z, slot), row(hidden_z, slot), row(m, slot), row(c, slot), output, saved)
                step_forward(batch.cell, tile.cells, first, last, own)
                if is_fresh_step(batch, tile, slot, step + 1):
                    clear(row(c, slot) + first, max(last - first, 0))
                    clear(row(m, slot) + first, 0 if batch.projects else max(last - first, 0))
        while batch.projects and takes_part(crew):
            panels = share(crew, job.projection.panels)
            first = panels.start * PANEL
            last = panels.stop * PANEL
            for slot in range(active):
                clear(row(h, slot) + first, last - first)
            add_product(h, m, active, job.projection, direction, first, last, spare)
            for slot in range(active if first < last else 0):
                to = _output(job, tile, locate(batch, tile, slot, step)[1]) + first
                copy(to, row(h, slot) + first, min(last, hidden) - first)
                if is_fresh_step(batch, tile, slot, step + 1):
                    clear(row(h, slot) + first, last - first)
        if not batch.projects:
            h, m = m, h
        z = Rows(row(z, active), z.stride)
        step = step + 1
        active = running(batch, tile, active, step)

    while takes_part(crew):
        for slot in share(crew, tile.size):
            sequence = sequence_in(tile, slot)
            state = direction * batch.sequences + sequence
            length = batch.lengths[sequence]
            copy(job.final_cell + state * batch.units, row(c, slot), batch.units * batch.two_states)
            if length > 0:
                last_output = _output(job, tile, locate(batch, tile, slot, length - 1)[1])
                copy(job.final_hidden + state * hidden, last_output, hidden)
            for time in range(length, batch.steps):
                clear(_output(job, tile, time * batch.sequences + sequence), hidden)
