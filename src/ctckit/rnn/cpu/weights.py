"""Weights as the right operand of a product: packed once ahead, or a panel at a time if they are hardly used.

They are never kept packed between calls, since nothing tells when a parameter has been written to.
"""

from typing import NamedTuple

from ctckit.rnn.cpu import paired
from ctckit.rnn.layer import DIRECTION_PREFIXES, Layer
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu import amx
from ctckit.runtime.cpu.gemm import PANEL, multiply, panels_for
from ctckit.runtime.cpu.kernel import Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import as_bfloat16, is_null, load_first, prefetch, splat, store, transpose
from ctckit.runtime.cpu.simd import is_double
from ctckit.runtime.sizes import Int, Job, ceil_div, round_up, smaller
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

CACHED_BYTES = 1 << 19  # of weights that stay in a core's own cache
_MOST_USES_UNPACKED = 2
_ROWS_AHEAD = 16


class Operand(NamedTuple):
    """Each direction's (blocks * rows, width) matrix, where a block is a gate's, with its rows padded to LANES.

    As it is, k runs over the blocks in turn. Transposed, the blocks take turns in the columns, LANES at a time, so
    that a range of columns is all the gates of a range of units. Columns of padding then repeat the last row.
    """

    source: Reals
    second_source: Reals
    blocks: int
    rows: int
    width: int
    transposed: int
    depth: int
    panels: int
    panel_size: int
    packed: Reals  # (D, panels, panel_size), or null
    is_paired: int  # if so the sources are bfloat16, and a panel holds pairs of them
    uses_amx: int


def prepare(steps: Steps, job: Job, layer: Layer, kind: str, transposed: bool, uses: Int) -> dict[str, Int]:
    """Returns the fields of the job's `Operand` named `kind`."""
    height, width = layer.parameters()[kind]
    blocks = 1 if kind == "projection" else layer.cell.gates
    padded = blocks * round_up(height // blocks, LANES)
    depth, columns = (width, padded) if transposed else (padded, width)
    panels = ceil_div(columns, PANEL)
    panel_size = round_up(depth, LANES) * PANEL
    in_pairs = layer.settings.has_half_matrices
    if in_pairs:
        panel_size = round_up(depth, paired.DEPTH_GRAIN) // 2 * PANEL
    tasks = layer.directions * panels * (uses > _MOST_USES_UNPACKED) * (depth > 0)
    packed = steps.scratch({"": tasks * panel_size * FLOAT_BYTES[layer.dtype]})[""] * (tasks > 0)
    fields = job[kind], job[DIRECTION_PREFIXES[1] + kind], blocks, height // blocks, width, transposed
    operand = Operand(*fields, depth, panels, panel_size, packed, in_pairs, in_pairs and amx.is_usable())._asdict()
    # Weights that one core's cache holds are best packed by the one thread that will read them.
    is_small = layer.directions * panels * panel_size * FLOAT_BYTES[layer.dtype] <= CACHED_BYTES
    workers = smaller(job["workers"], job["members"]) if is_small else job["workers"]
    pack_weights.launch(steps, layer.dtype, tasks, workers, operand)
    operand["spare_size"] = panel_size + in_pairs * paired.room_for(depth)
    return {f"{kind}.{name}": value for name, value in operand.items()}


@inline
def is_paired(weights: Operand) -> bool:
    """It is a constant in float64, whose kernels then lack the code."""
    return not is_double(splat(weights.source, 0)) and weights.is_paired != 0


@noinline
def pack_columns(packed: Pointer, row: Pointer, count: int) -> None:
    """Writes one k of a panel: `count` values at most, and then zeros."""
    for offset in range(0, PANEL, LANES):
        store(packed + offset, load_first(row + offset, count - offset, 0))


@noinline
def _pack_pairs(weights: Operand, source: Pointer, panel: int, packed: Pointer) -> None:
    rows, width = weights.rows, weights.width
    if weights.transposed:
        for column in range(0, PANEL, LANES):
            vector, block = divmod((panel * PANEL + column) // LANES, weights.blocks)
            first = min(vector * LANES, rows - 1)
            start = source + (block * rows + first) * width
            following = start + (rows if block + 1 < weights.blocks else LANES - block * rows) * width
            for pair in range(0, paired.pairs_in(width), LANES):
                for line in range(0, 2 * LANES * LANES, 32):
                    prefetch(following + (2 * pair * LANES + line))
                square = packed + (pair * PANEL + column)
                paired.pack_square(square, start + 2 * pair, width, rows - first, width - 2 * pair)
        return
    padded = weights.depth // weights.blocks
    count = width - panel * PANEL
    for pair in range(paired.pairs_in(weights.depth)):
        block, row = divmod(2 * pair, padded)
        start = source + ((block * rows + row) * width + panel * PANEL)
        for line in range(0, PANEL, 32):
            prefetch(start + (_ROWS_AHEAD * width + line))
            prefetch(start + ((_ROWS_AHEAD + 1) * width + line))
        left = rows - row if block < weights.blocks else 0
        paired.pack_two_rows(packed + pair * PANEL, start, count * (left > 0), start + width, count * (left > 1))


@noinline
def _pack(weights: Operand, direction: int, panel: int, packed: Pointer) -> None:
    source = weights.second_source if direction else weights.source
    rows = weights.rows
    width = weights.width
    if is_paired(weights):
        _pack_pairs(weights, as_bfloat16(source), panel, paired.words_of(packed))
        return
    if weights.transposed:
        for column in range(0, PANEL, LANES):
            vector, block = divmod((panel * PANEL + column) // LANES, weights.blocks)
            first = min(vector * LANES, rows - 1)
            start = source + (block * rows + first) * width
            following = start + (rows if block + 1 < weights.blocks else LANES - block * rows) * width
            for k in range(0, width, LANES):
                for line in range(0, LANES * LANES, 16):
                    prefetch(following + (k * LANES + line))
                transpose(packed + (k * PANEL + column), PANEL, start + k, width, rows - first, width - k)
        return
    padded = weights.depth // weights.blocks
    for block in range(weights.blocks):
        for row in range(padded):
            start = source + ((block * rows + row) * width + panel * PANEL)
            for line in range(0, PANEL, 16):
                prefetch(start + (_ROWS_AHEAD * width + line))
            pack_columns(packed + (block * padded + row) * PANEL, start, (row < rows) * (width - panel * PANEL))


@Kernel
def pack_weights(job: Operand, task: int, worker: int) -> None:
    _pack(job, task // job.panels, task % job.panels, job.packed + task * job.panel_size)


class Rows(NamedTuple):
    start: Pointer
    stride: int


@inline
def row(rows: Rows, index: int) -> Pointer:
    return rows.start + index * rows.stride


@noinline
def _add_paired_product(
    result: Rows, left: Rows, count: int, weights: Operand, direction: int, panels: range, spare: Pointer
) -> None:
    size = weights.panel_size
    depth = weights.depth
    is_packed = not is_null(weights.packed)
    at_once = max(len(panels), 1) if is_packed else 1
    rounded = spare + size
    for top in range(0, count, paired.MOST_ROWS):
        rows = min(count - top, paired.MOST_ROWS)
        paired.round_rows(rounded, row(left, top), left.stride, rows, depth)
        for panel in range(panels.start, panels.stop, at_once):
            right = weights.packed + (direction * weights.panels + panel) * size if is_packed else spare
            if not is_packed:
                _pack(weights, direction, panel, spare)
            to = row(result, top) + panel * PANEL
            paired.add_product(to, result.stride, rounded, rows, depth, right, size, at_once, weights.uses_amx)


@noinline
def add_product(
    result: Rows, left: Rows, count: int, weights: Operand, direction: int, first: int, last: int, spare: Pointer
) -> None:
    """Computes result += left @ weights, in `count` rows and whole panels of columns.

    `spare` has `spare_size` reals.
    """
    first = first // PANEL
    last = panels_for(last)
    size = weights.panel_size
    is_packed = not is_null(weights.packed)
    at_once = max(last - first, 1) if is_packed else 1
    if is_paired(weights):
        _add_paired_product(result, left, count * (first < last), weights, direction, range(first, last), spare)
        return
    for panel in range(first, last if count else first, at_once):
        right = weights.packed + (direction * weights.panels + panel) * size if is_packed else spare
        if not is_packed:
            _pack(weights, direction, panel, spare)
        to = result.start + panel * PANEL
        multiply(to, result.stride, left.start, left.stride, 1, right, size, count, at_once, weights.depth)
