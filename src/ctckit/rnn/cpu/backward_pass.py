"""The backward recurrence on the CPU: dh = d_output + dz W_hh from the step after, and then the cells' dz.

A crew walks its tile in reverse, in two rounds a step. The first reads all of dz and writes a slice of dh, and the
second the other way round. Each step in use leaves a row of `dz`, with the sequences end to end in the caller's
order, so the sums over those rows come out the same however the batch was tiled.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import Retreat
from ctckit.rnn.cells.simd import step_backward
from ctckit.rnn.cpu import paired
from ctckit.rnn.cpu.tiles import (
    Batch,
    Tile,
    Tiling,
    add,
    fetch_ahead,
    frames_onward,
    is_fresh_step,
    load_state,
    locate,
    running,
    sequence_in,
    tile_of,
)
from ctckit.rnn.cpu.weights import Operand, Rows, add_product, is_paired, row
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.crew import share, takes_part
from ctckit.runtime.cpu.gemm import PANEL
from ctckit.runtime.cpu.kernel import Kernel, Reals, inline
from ctckit.runtime.cpu.memory import as_bfloat16, clear, copy, is_null


class Deltas(NamedTuple):
    """What the recurrence leaves for the gradients of x and of the parameters."""

    # If the weights are bfloat16, so is dz, since every product would round it anyway. Read it with `as_bfloat16` then.
    dz: Reals  # a row has `dz_width` values for each direction: the cell's dz, and then any projected dh
    dz_width: int
    dz_stride: int
    sums: Reals  # (B, D, summed_rows, padded)


class Backward(NamedTuple):
    """The job of the backward recurrence."""

    batch: Batch
    tiling: Tiling
    deltas: Deltas
    hidden_weights: Operand
    projection: Operand
    d_output: Reals
    d_final_hidden: Reals
    d_final_cell: Reals
    dx: Reals
    takes_gates: int
    d_initial_hidden: Reals
    d_initial_cell: Reals


@inline
def _sums(job: Backward, tile: Tile, slot: int) -> Pointer:
    """Returns a sequence's sums over its steps, which become the gradients of the biases and peepholes."""
    index = sequence_in(tile, slot) * job.batch.directions + tile.direction
    return job.deltas.sums + index * job.batch.summed_rows * job.batch.padded


@inline
def _dz_index(job: Backward, tile: Tile, used: int) -> int:
    """Returns where the tile's direction's part of a row starts in `Deltas.dz`."""
    return used * job.deltas.dz_stride + tile.direction * job.deltas.dz_width


@inline
def _store_dz(job: Backward, index: int, values: Pointer, count: int) -> None:
    """Copies whole vectors to `Deltas.dz`, from that index on, and rounds them if it holds bfloat16."""
    if is_paired(job.hidden_weights):
        paired.round_into(as_bfloat16(job.deltas.dz) + index, values, count)
    else:
        copy(job.deltas.dz + index, values, count)


@inline
def _prefetch_dz(job: Backward, index: int, count: int) -> None:
    """Asks for a stretch of `Deltas.dz` that is written soon. Stores to rows so far apart would wait for memory."""
    if is_paired(job.hidden_weights):
        fetch_ahead(job.deltas.dz + index // 2, count // 2)  # a real has room for two bfloat16
    else:
        fetch_ahead(job.deltas.dz + index, count)


@inline
def _begin_sequence(job: Backward, tile: Tile, slot: int, dc: Pointer) -> None:
    """Loads the gradient of a sequence's final c, and clears its sums and the padding of its dx."""
    batch = job.batch
    sequence = sequence_in(tile, slot)
    state = tile.direction * batch.sequences + sequence
    width = batch.gates * batch.units if job.takes_gates else batch.inputs
    load_state(dc, batch.padded, job.d_final_cell, state * batch.units, batch.units)
    clear(_sums(job, tile, slot), batch.summed_rows * batch.padded)
    if tile.direction == 0 and not is_null(job.dx):
        for time in range(batch.lengths[sequence], batch.steps):
            clear(job.dx + (time * batch.sequences + sequence) * width, width)


@inline
def _begin_dh(job: Backward, tile: Tile, slot: int, step: int, is_last: bool, dh: Pointer, span: range) -> None:
    """Begins dh with what comes from outside. Step -1 stands for the initial state."""
    batch = job.batch
    hidden = batch.hidden
    frame = locate(batch, tile, slot, step).frame
    offset = (frame * batch.directions + tile.direction) * hidden
    count = hidden - span.start if step >= 0 else 0
    load_state(dh + span.start, len(span), job.d_output, offset + span.start, count)
    if is_last and not is_null(job.d_final_hidden):
        final = job.d_final_hidden + (tile.direction * batch.sequences + sequence_in(tile, slot)) * hidden
        add(dh + span.start, final + span.start, min(span.stop, hidden) - span.start)


@inline
def _keep_dz(job: Backward, tile: Tile, dz: Pointer, used: int, frame: int, first: int, last: int) -> None:
    """Copies those units of a step's dz to `Deltas.dz`, and to dx if the layer takes its gates as x."""
    padded = job.batch.padded
    units = job.batch.units
    gates = job.batch.gates
    if first >= last:
        return
    next_used = used + 1 if tile.backwards else used - 1  # may lie outside, which a prefetch allows
    for gate in range(2 * gates if job.batch.two_dz else gates):
        start = gate * padded + first
        _store_dz(job, _dz_index(job, tile, used) + start, dz + start, last - first)
        _prefetch_dz(job, _dz_index(job, tile, next_used) + start, last - first)
        if job.takes_gates and not is_null(job.dx):
            copy(job.dx + ((frame * gates + gate) * units + first), dz + start, min(last, units) - first)


@Kernel
def run_backward(job: Backward, task: int, worker: int) -> None:
    """Takes one member of a crew back through all the steps of its tile."""
    batch = job.batch
    tile = tile_of(job.batch, job.tiling, task, worker, True)
    crew = tile.crew
    direction = tile.direction
    hidden = batch.hidden
    stride = job.tiling.state_stride
    states = job.tiling.tile_size * stride
    wants_state = not is_null(job.d_initial_hidden)
    dh = Rows(tile.home, stride)
    dc = Rows(tile.home + states, stride)
    dm = Rows(tile.home + 2 * states, stride) if batch.projects else dh
    dz = Rows(tile.home + 3 * states, job.tiling.gates_stride)

    while takes_part(crew):
        for slot in share(crew, tile.size):
            _begin_sequence(job, tile, slot, row(dc, slot))

    active = 0
    longest = batch.lengths[sequence_in(tile, 0)]
    earliest = -1 if wants_state else 0  # step -1 only works out the initial state's dh
    for step in range(longest - 1, earliest - 1, -1):
        continuing = active
        active = running(batch, tile, tile.size, step)
        while takes_part(crew):
            panels = share(crew, job.hidden_weights.panels)
            first = panels.start * PANEL
            last = panels.stop * PANEL
            for slot in range(active):
                is_last_step = slot >= continuing
                _begin_dh(job, tile, slot, step, is_last_step, row(dh, slot), range(first, last))
            add_product(dh, dz, continuing, job.hidden_weights, direction, first, last, tile.scratch)
        while step >= 0 and takes_part(crew):
            panels = share(crew, (batch.units + PANEL - 1) // PANEL)
            first = panels.start * PANEL
            last = panels.stop * PANEL
            if batch.projects:
                for slot in range(active):
                    clear(row(dm, slot) + first, last - first)
                for slot in share(crew, active):
                    kept = _dz_index(job, tile, locate(batch, tile, slot, step).used)
                    _store_dz(job, kept + batch.gates * batch.padded, row(dh, slot), job.projection.depth)
                add_product(dm, dh, active, job.projection, direction, first, last, tile.scratch)
            last = min(last, batch.padded)
            for slot in range(active):
                used, frame = locate(batch, tile, slot, step)
                saved = tile.saved + used * batch.saved_size
                sums = _sums(job, tile, slot)
                retreat = Retreat(saved, row(dm, slot), row(dc, slot), row(dz, slot), sums)
                step_backward(batch.cell, tile.cells, first, last, retreat)
                _keep_dz(job, tile, row(dz, slot), used, frame, first, last)
                if first < last and is_fresh_step(batch, tile, slot, step):  # so nothing goes to the step before
                    clear(row(dc, slot) + first, last - first)
                    for gate in range(batch.gates):
                        clear(row(dz, slot) + (gate * batch.padded + first), last - first)
                following = (frame - frames_onward(batch, tile)) * batch.directions + direction
                fetch_ahead(job.d_output + (following * hidden + first), last - first)

    while wants_state and takes_part(crew):
        for slot in share(crew, tile.size):
            state = direction * batch.sequences + sequence_in(tile, slot)
            if batch.two_states:
                copy(job.d_initial_cell + state * batch.units, row(dc, slot), batch.units)
            else:
                add(row(dh, slot), row(dc, slot), hidden)
            copy(job.d_initial_hidden + state * hidden, row(dh, slot), hidden)
