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
from ctckit.runtime.cpu.memory import as_bfloat16, as_float32, is_null, load_first, prefetch, splat, store, transpose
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
    """Packs the weights named `kind` if they are used often enough, and returns the fields of their `Operand`."""
    height, width = layer.parameters()[kind]
    blocks = 1 if kind == "projection" else layer.cell.gates
    rows = height // blocks
    padded_height = blocks * round_up(rows, LANES)
    depth = width if transposed else padded_height
    columns = padded_height if transposed else width
    panels = ceil_div(columns, PANEL)
    in_pairs = layer.settings.has_half_matrices
    panel_depth = round_up(depth, paired.DEPTH_GRAIN) // 2 if in_pairs else round_up(depth, LANES)
    panel_size = panel_depth * PANEL
    panel_bytes = panel_size * FLOAT_BYTES[layer.dtype]

    tasks = layer.directions * panels * (uses > _MOST_USES_UNPACKED) if depth > 0 else 0
    room = steps.scratch({"packed": tasks * panel_bytes})["packed"]
    operand = Operand(
        source=job[kind],
        second_source=job[DIRECTION_PREFIXES[1] + kind],
        blocks=blocks,
        rows=rows,
        width=width,
        transposed=transposed,
        depth=depth,
        panels=panels,
        panel_size=panel_size,
        packed=room * (tasks > 0),
        is_paired=in_pairs,
        uses_amx=in_pairs and amx.is_usable(),
    )._asdict()
    # Weights that one core's cache holds are best packed by the one thread that will read them.
    is_small = layer.directions * panels * panel_bytes <= CACHED_BYTES
    workers = smaller(job["workers"], job["members"]) if is_small else job["workers"]
    pack_weights.launch(steps, layer.dtype, tasks, workers, operand)

    operand["spare_size"] = panel_size + paired.room_for(depth) if in_pairs else panel_size
    return {f"{kind}.{name}": value for name, value in operand.items()}


@inline
def is_paired(weights: Operand) -> bool:
    """Says whether the weights are bfloat16. That is a constant in float64, whose kernels then lack the code."""
    return not is_double(splat(weights.source, 0)) and weights.is_paired != 0


@noinline
def pack_columns(packed: Pointer, row: Pointer, count: int) -> None:
    """Writes one k of a panel: `count` values at most, and then zeros."""
    for offset in range(0, PANEL, LANES):
        store(packed + offset, load_first(row + offset, count - offset, 0))


class _Band(NamedTuple):
    """The rows of the source that become LANES columns of a transposed panel."""

    start: Pointer
    rows: int  # from `start` to the end of its block
    following: Pointer  # where the next band starts


@inline
def _band_for(weights: Operand, source: Pointer, column: int) -> _Band:
    """Finds the rows for the LANES columns from `column` on, where the blocks take turns."""
    rows = weights.rows
    vector, block = divmod(column // LANES, weights.blocks)
    first = min(vector * LANES, rows - 1)
    start = source + (block * rows + first) * weights.width
    rows_onward = rows if block + 1 < weights.blocks else LANES - block * rows
    return _Band(start, rows - first, start + rows_onward * weights.width)


@inline
def _row_in_panel(weights: Operand, source: Pointer, block: int, row: int, panel: int) -> Pointer:
    """Returns where a row's part of a panel starts in the source, for weights that are not transposed."""
    return source + ((block * weights.rows + row) * weights.width + panel * PANEL)


@noinline
def _pack_pairs(weights: Operand, source: Pointer, panel: int, packed: Pointer) -> None:
    """Writes one panel from bfloat16, two values of k to a word."""
    width = weights.width
    if weights.transposed:
        for column in range(0, PANEL, LANES):
            band = _band_for(weights, source, panel * PANEL + column)
            for pair in range(0, paired.pairs_in(width), LANES):
                for line in range(0, 2 * LANES * LANES, 32):
                    prefetch(band.following + (2 * pair * LANES + line))
                square = packed + (pair * PANEL + column)
                paired.pack_square(square, band.start + 2 * pair, width, band.rows, width - 2 * pair)
        return
    padded = weights.depth // weights.blocks
    count = width - panel * PANEL
    for pair in range(paired.pairs_in(weights.depth)):
        block, row = divmod(2 * pair, padded)
        start = _row_in_panel(weights, source, block, row, panel)
        for line in range(0, PANEL, 32):
            prefetch(start + (_ROWS_AHEAD * width + line))
            prefetch(start + ((_ROWS_AHEAD + 1) * width + line))
        rows_left = weights.rows - row if block < weights.blocks else 0
        even_count = count if rows_left > 0 else 0
        odd_count = count if rows_left > 1 else 0
        paired.pack_two_rows(packed + pair * PANEL, start, even_count, start + width, odd_count)


@noinline
def _pack(weights: Operand, direction: int, panel: int, packed: Pointer) -> None:
    """Writes one panel of one direction's weights."""
    source = weights.second_source if direction else weights.source
    width = weights.width
    if is_paired(weights):
        _pack_pairs(weights, as_bfloat16(source), panel, paired.words_of(packed))
        return
    if weights.transposed:
        for column in range(0, PANEL, LANES):
            band = _band_for(weights, source, panel * PANEL + column)
            for k in range(0, width, LANES):
                for line in range(0, LANES * LANES, 16):
                    prefetch(band.following + (k * LANES + line))
                transpose(packed + (k * PANEL + column), PANEL, band.start + k, width, band.rows, width - k)
        return
    padded = weights.depth // weights.blocks
    for block in range(weights.blocks):
        for row in range(padded):
            start = _row_in_panel(weights, source, block, row, panel)
            for line in range(0, PANEL, 16):
                prefetch(start + (_ROWS_AHEAD * width + line))
            count = width - panel * PANEL if row < weights.rows else 0
            pack_columns(packed + (block * padded + row) * PANEL, start, count)


@Kernel
def pack_weights(job: Operand, task: int, worker: int) -> None:
    _pack(job, task // job.panels, task % job.panels, job.packed + task * job.panel_size)


class Rows(NamedTuple):
    """Rows that lie `stride` elements apart."""

    start: Pointer
    stride: int


@inline
def row(rows: Rows, index: int) -> Pointer:
    return rows.start + index * rows.stride


@inline
def _packed_panel(weights: Operand, direction: int, panel: int, spare: Pointer) -> Pointer:
    """Returns a packed panel. If the weights were not packed ahead, it is packed into `spare` now."""
    if is_null(weights.packed):
        _pack(weights, direction, panel, spare)
        return spare
    return weights.packed + (direction * weights.panels + panel) * weights.panel_size


@noinline
def add_paired_product(
    result: Rows, left: Rows, count: int, weights: Operand, direction: int, panels: range, spare: Pointer
) -> None:
    """Does the work of `add_product` for weights of bfloat16. `left` may be float32 or bfloat16."""
    size = weights.panel_size
    depth = weights.depth
    at_once = 1 if is_null(weights.packed) else max(len(panels), 1)
    rounded = spare + size
    for top in range(0, count, paired.MOST_ROWS):
        rows = min(count - top, paired.MOST_ROWS)
        paired.round_rows(rounded, row(left, top), left.stride, rows, depth)
        for panel in range(panels.start, panels.stop, at_once):
            right = _packed_panel(weights, direction, panel, spare)
            to = row(result, top) + panel * PANEL
            paired.add_product(to, result.stride, rounded, rows, depth, right, size, at_once, weights.uses_amx)


@noinline
def add_product(
    result: Rows, left: Rows, count: int, weights: Operand, direction: int, first: int, last: int, spare: Pointer
) -> None:
    """Computes result += left @ weights, in `count` rows and the whole panels of the columns from `first` to `last`.

    `spare` has `spare_size` reals.
    """
    first_panel = first // PANEL
    last_panel = panels_for(last)
    if count == 0 or first_panel >= last_panel:
        return
    if is_paired(weights):
        floats = Rows(as_float32(left.start), left.stride)
        add_paired_product(result, floats, count, weights, direction, range(first_panel, last_panel), spare)
        return
    at_once = 1 if is_null(weights.packed) else last_panel - first_panel
    for panel in range(first_panel, last_panel, at_once):
        right = _packed_panel(weights, direction, panel, spare)
        to = result.start + panel * PANEL
        multiply(
            to, result.stride, left.start, left.stride, 1, right, weights.panel_size, count, at_once, weights.depth
        )
