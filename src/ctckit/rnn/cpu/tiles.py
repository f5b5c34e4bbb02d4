"""How both passes divide a batch among the CPU's threads.

Sequences are sorted longest first and dealt out to tiles, so those still running are always the first of a tile and
padding costs nothing. One direction of a tile is the work of a crew, whose members each have a slice of the units. It
has one member, unless there are too few sequences to keep every thread busy with its own.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import Cells
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.crew import BOARD_WORDS, Crew
from ctckit.runtime.cpu.kernel import Bytes, Int64s, Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import clear, is_null, load_first, prefetch_for_later, store, store_first
from ctckit.runtime.target import LANES

_FETCHED_AHEAD = 128


class Batch(NamedTuple):
    """A layer's sizes and its sorted sequences, as all of its kernels see them."""

    steps: int
    sequences: int
    inputs: int
    units: int
    padded: int  # the units, rounded up to LANES
    hidden: int  # the size of h
    projects: int
    cell: int  # its place in CELLS, and then its fields
    gates: int
    two_states: int
    two_dz: int
    summed_rows: int
    directions: int
    reverse: int
    lengths: Int64s
    resets: Bytes  # (T, B), or null
    order: Int64s  # sequences, longest first
    row_starts: Int64s  # (B + 1,): where each sequence's steps begin, when all lie end to end
    saved: Reals  # (D, rows, saved_size): the cell's values, the old c, and h before any projection; null for inference
    saved_size: int
    scratch: Reals  # for each worker
    scratch_stride: int


class Tiling(NamedTuple):
    """How the sequences are divided among crews, and what the recurrence needs besides the batch."""

    tiles: int
    tile_size: int
    slices: int
    boards: Int64s
    homes: Reals  # what a crew shares; for each worker, if crews have one member
    home_stride: int
    state_stride: int
    gates_stride: int
    peepholes: Reals
    second_peepholes: Reals
    gate: int
    candidate: int
    state: int
    output_gate: int


class Tile(NamedTuple):
    """One direction of some sequences, as one member of its crew sees it. A *slot* numbers a sequence in it."""

    direction: int
    backwards: bool
    order: Pointer
    order_stride: int
    size: int
    crew: Crew
    home: Pointer
    scratch: Pointer
    saved: Pointer
    cells: Cells


@inline
def tile_of(batch: Batch, tiling: Tiling, task: int, worker: int, in_reverse: bool) -> Tile:
    """Returns the tile that a task works on. `in_reverse` is for the backward pass."""
    crew_number, member = divmod(task, tiling.slices)
    tile, direction = divmod(crew_number, batch.directions)
    peepholes = tiling.second_peepholes if direction else tiling.peepholes
    backwards = direction == 1 or batch.reverse != 0
    onward = batch.saved_size if backwards == in_reverse else -batch.saved_size
    size = (batch.sequences - tile + tiling.tiles - 1) // tiling.tiles
    crew = Crew(tiling.boards + crew_number * tiling.slices * BOARD_WORDS, tiling.slices, member)
    home_number = crew_number if tiling.slices > 1 else worker
    home = tiling.homes + home_number * tiling.home_stride
    scratch = batch.scratch + worker * batch.scratch_stride
    saved = batch.saved + direction * batch.row_starts[batch.sequences] * batch.saved_size
    cells = Cells(
        batch.units, batch.padded, onward, peepholes, tiling.gate, tiling.candidate, tiling.state, tiling.output_gate
    )
    return Tile(direction, backwards, batch.order + tile, tiling.tiles, size, crew, home, scratch, saved, cells)


@inline
def sequence_in(tile: Tile, slot: int) -> int:
    return tile.order[slot * tile.order_stride]


class Place(NamedTuple):
    """Where one step of one sequence lies."""

    used: int  # its row among those in use
    frame: int  # its row among all T * B


@inline
def _time_of(batch: Batch, tile: Tile, sequence: int, step: int) -> int:
    return batch.lengths[sequence] - 1 - step if tile.backwards else step


@inline
def locate(batch: Batch, tile: Tile, slot: int, step: int) -> Place:
    sequence = sequence_in(tile, slot)
    time = _time_of(batch, tile, sequence, step)
    return Place(batch.row_starts[sequence] + time, time * batch.sequences + sequence)


@inline
def starts_afresh(batch: Batch, sequence: int, time: int, backwards: bool) -> bool:
    """Says whether that direction reads a frame in use from a zero state."""
    begun = time + backwards  # running backwards, a sequence is entered from the one that begins after it
    if is_null(batch.resets) or not 0 <= time <= begun < batch.lengths[sequence]:
        return False
    return batch.resets[begun * batch.sequences + sequence] != 0


@inline
def is_fresh_step(batch: Batch, tile: Tile, slot: int, step: int) -> bool:
    """Says whether a reset makes that step start from a zero state."""
    if is_null(batch.resets):
        return False
    sequence = sequence_in(tile, slot)
    return starts_afresh(batch, sequence, _time_of(batch, tile, sequence, step), tile.backwards)


@inline
def frames_onward(batch: Batch, tile: Tile) -> int:
    """Returns the distance from a step's frame to the next step's."""
    return -batch.sequences if tile.backwards else batch.sequences


@inline
def running(batch: Batch, tile: Tile, count: int, step: int) -> int:
    """Returns how many of a tile's first `count` sequences have that step."""
    while count > 0 and batch.lengths[sequence_in(tile, count - 1)] <= step:
        count -= 1
    return count


@inline
def fetch_ahead(row: Pointer, count: int) -> None:
    """Asks for the start of a row that will be needed soon.

    A tile's rows lie too far apart for the processor to guess the next. Of a long one, it guesses the rest.
    """
    for offset in range(0, min(count, _FETCHED_AHEAD), 16):
        prefetch_for_later(row + offset)


@noinline
def load_state(state: Pointer, room: int, source: Pointer, offset: int, count: int) -> None:
    """Copies a row of `source`, which is all zeros if null, and fills the rest of the room with zeros."""
    for unit in range(0, room, LANES):
        store(state + unit, load_first(source + (offset + unit), 0 if is_null(source) else count - unit, 0))


@noinline
def add(totals: Pointer, part: Pointer, count: int) -> None:
    """Adds `count` values of `part` to `totals`."""
    for start in range(0, count, LANES):
        left = count - start
        store_first(totals + start, left, load_first(totals + start, left, 0) + load_first(part + start, left, 0))


class Ordering(NamedTuple):
    """The job of sorting the sequences, which also clears the crews' boards."""

    steps: int
    sequences: int
    given_lengths: Int64s  # null for all steps
    lengths: Int64s
    order: Int64s
    row_starts: Int64s
    places: Int64s  # (T + 1,): for each length, where its next sequence goes
    boards: Int64s
    members: int  # of all crews


@Kernel
def order_sequences(job: Ordering, task: int, worker: int) -> None:
    """Sorts the sequences by counting, in one task."""
    clear(job.boards, job.members * BOARD_WORDS)
    clear(job.places, job.steps + 1)
    job.row_starts[0] = 0
    for sequence in range(job.sequences):
        job.lengths[sequence] = job.steps if is_null(job.given_lengths) else job.given_lengths[sequence]
        job.row_starts[sequence + 1] = job.row_starts[sequence] + job.lengths[sequence]
        job.places[job.lengths[sequence]] += 1
    longer = 0
    for length in range(job.steps, -1, -1):
        count = job.places[length]
        job.places[length] = longer
        longer += count
    for sequence in range(job.sequences):
        job.order[job.places[job.lengths[sequence]]] = sequence
        job.places[job.lengths[sequence]] += 1
