"""What each way of running a recurrence takes on a GPU, in nanoseconds. The figures only have to rank the ways.

They are least-squares fits to an H100: 358 launches of persistent.cu, from 48 to 1,500 units, of which nine in ten
are predicted to within 18%, and 216 runs of the stepwise tier. Other cards count by their multiprocessors and L2.
"""

from typing import NamedTuple

from ctckit.rnn.cuda.division import SCALED, SPLIT, THREADS, THROUGH_L2, WITHIN_BLOCK, WITHIN_CLUSTER, Card, Division
from ctckit.rnn.cuda.large import LargeDivision
from ctckit.rnn.cuda.wide import CHUNK_BYTES, WideDivision
from ctckit.rnn.layer import Layer
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.sizes import ceil_div, round_up

# For a round, and for each kilobyte received, by exchange and by whether the pass is the backward one.
_EXCHANGES = {
    (WITHIN_BLOCK, False): (108, 0),
    (WITHIN_BLOCK, True): (100, 0),
    (WITHIN_CLUSTER, False): (160, 58),
    (WITHIN_CLUSTER, True): (240, 33),
    (THROUGH_L2, False): (680, 13),
    (THROUGH_L2, True): (760, 18),
}
# What one multiprocessor does in a nanosecond: multiply-adds in cuBLAS and in one_step.cu, and bytes from memory.
_MULTIPLIES = {"float16": 2600, "bfloat16": 2600, "tf32": 1300, "float32": 165, "float64": 100}
_PLAIN_MULTIPLIES = 80
_MEMORY_BYTES = 12
# The parts of a step of large.cu, from 212 launches on an H100. Nine in ten are predicted to within 9%.
_LARGE_CHUNK = 28
_LARGE_QUAD = 1.4
_THIRD_WARPGROUP = 200
_GATHERING = 940
_GATHERED_KILOBYTE = 21  # that a block receives
_SUMMING = 730
_SUMMED_KILOBYTE = 17  # that a block sends
_SUMMED_BLOCK = 5  # for each block of the group
_MEGABYTE_OF_SHARES = 184  # of all blocks together
# The same for wide.cu, from 80 launches, and as close.
_WHOLE_EXCHANGE, _SPLIT_EXCHANGES = 1820, 3430
_WIDE_CHUNK = 58
_SECOND_TILE = {False: 690, True: 1520}  # by whether the pass is the backward one
_FETCHED_MEGABYTE = 58  # by all blocks
_ROWS_THAT_FILL_CUBLAS = 64  # with fewer it reads the weights more slowly
# Copying the weights takes as long as multiplying 100 rows. It saves a tenth, so 1,000 rows break even.
# Those figures are rough, so we ask for twice as many.
_ROWS_THAT_REPAY_A_COPY = 2048
_LAUNCH, _CUBLAS_CALL = 4000, 12000  # on the host
_TRANSPOSED_GAIN, _TRANSPOSING = 3.5e-6, 4e-3  # for a multiply-add and for an element, on the whole card
ROWS_OF_A_WARP = 8  # in one_step.cu
LEAST_PADDED_MULTIPLIES = 1 << 30  # of a product whose operands are worth copying to aligned rows
FOLDING = 600_000  # torch's operations around a layer whose projection is folded in
# The same, where the other choice is large.cu. There inference gains by folding at far fewer steps than training, but
# both must choose alike to give the same bits. With this figure, their worst losses are about equal.
FOLDING_BESIDE_LARGE = 350_000


class Cost(NamedTuple):
    """The time to start a recurrence, and that of each step."""

    start: float
    step: float

    def of(self, steps: int) -> float:
        return self.start + steps * self.step


class _Waves(NamedTuple):
    """How a recurrence's groups of blocks take turns on the card."""

    turns: int
    groups_at_once: int


def _waves(groups: int, resident_groups: int) -> _Waves:
    return _Waves(turns=max(1, ceil_div(groups, resident_groups)), groups_at_once=min(groups, resident_groups))


def persistent(division: Division, directions: int, sequences: int, resident_groups: int) -> Cost:
    """Returns the cost of persistent.cu, whose step is an exchange, a product and the cells."""
    card = division.card
    fragments = division.fragments
    is_scaled = division.operands in (SCALED, SPLIT)
    waves, at_once = _waves(directions * ceil_div(sequences, division.sequences), resident_groups)
    mailboxes = at_once * division.mailbox_bytes
    latency, per_kilobyte = _EXCHANGES[division.exchange, division.backward]
    exchange = latency + per_kilobyte * division.received_bytes / 1024 + 6.25 * (mailboxes / 2**20) ** 2
    in_l2 = directions * division.stream_bytes + mailboxes < card.l2_bytes
    product = (1.5 if division.operands == SPLIT else 1) * fragments * division.sequences
    product += 9.4 * division.shared_fragments
    product += division.streamed_fragments * (30 if in_l2 else 16 * THREADS / _MEMORY_BYTES)
    cell: float = 222 + 44 * (division.operands == SPLIT) + 118 * (is_scaled and division.backward)
    cell += 51 * at_once * division.blocks / card.multiprocessors
    step = exchange + product + cell * division.block_units * division.sequences / THREADS
    start = 4400 + (430 if is_scaled else 260) * fragments + 360 * division.streamed_fragments
    return Cost(waves * start, waves * step)


def large(division: LargeDivision, directions: int, sequences: int) -> Cost:
    """Returns the cost of large.cu, whose exchanges, products and cells follow one another."""
    waves, at_once = _waves(directions * ceil_div(sequences, division.sequences), division.resident_groups)
    blocks = at_once * division.blocks
    chunks = division.warpgroups * (division.whole.own_chunks + division.split.own_chunks)
    step = _LARGE_CHUNK * chunks + _LARGE_QUAD * division.quads + _THIRD_WARPGROUP * (division.warpgroups - 2)
    if division.gathered_bytes:
        step += _GATHERING + _GATHERED_KILOBYTE * division.gathered_bytes / 2**10
    if division.summed_bytes:
        step += _SUMMING + _SUMMED_KILOBYTE * division.summed_bytes / 2**10 + _SUMMED_BLOCK * division.blocks
        step += _MEGABYTE_OF_SHARES * blocks * division.summed_bytes / 2**20
    start = 2500 + (650 if division.backward else 520) * chunks
    return Cost(waves * start, waves * step)


def wide(division: WideDivision, directions: int, sequences: int) -> Cost:
    """Returns the cost of wide.cu. A step is one tile's chain of waits, which other tiles make longer."""
    waves, at_once = _waves(directions * ceil_div(sequences, division.sequences), division.resident_groups)
    tiles = at_once * division.blocks * division.tiles
    chunks = division.whole_chunks + division.split_chunks
    step: float = _WHOLE_EXCHANGE * (division.whole_chunks > 0) + _SPLIT_EXCHANGES * (division.split_chunks > 0)
    step += _WIDE_CHUNK * chunks + _SECOND_TILE[division.backward] * (division.tiles - 1)
    step += _FETCHED_MEGABYTE * tiles * chunks * CHUNK_BYTES / 2**20
    return Cost(waves * (5000 + 650 * chunks), waves * step)


def stepwise(card: Card, layer: Layer, sequences: int, backward: bool, tf32: bool) -> Cost:
    """Returns the cost of the stepwise tier. The host and the GPU work side by side, and the slower sets the pace."""
    weights = layer.directions * (layer.gates * layer.hidden + layer.units * layer.projection)
    size = weights * FLOAT_BYTES[layer.dtype]
    calls = 2 if layer.projection else 1
    multiplying = weights * sequences / _MULTIPLIES["tf32" if tf32 else layer.dtype]
    reading = size / (_MEMORY_BYTES * (3 if size < card.l2_bytes else 1))
    if sequences < _ROWS_THAT_FILL_CUBLAS:
        reading *= 1.5
    cells = (4.4 if backward else 2.9) * layer.directions * layer.units * sequences
    on_device = _LAUNCH * (1 + calls) + (max(multiplying, reading) + cells) / card.multiprocessors
    return Cost(0, max(on_device, _LAUNCH * (1 + backward) + calls * _CUBLAS_CALL))


def transposing_weights_pays(steps: int, sequences: int) -> bool:
    """Says whether a stepwise forward pass in true float32 should first transpose its weights.

    Without tensor cores, cuBLAS then multiplies about a tenth faster, unless the sequences are few.
    """
    rows = (steps - 1) * sequences  # the first step has no product, unless a state is given
    return sequences >= _ROWS_THAT_FILL_CUBLAS and rows >= _ROWS_THAT_REPAY_A_COPY


def rows_worth_transposing(gates: int, width: int) -> int:
    """Returns from how many rows a weight's gradient gains by transposing them first; 0 if it never does."""
    gain = width * (gates * _TRANSPOSED_GAIN - _TRANSPOSING)
    return int(_LAUNCH / gain) + 1 if gain > 0 else 0


def least_cublas_rows(card: Card, layer: Layer) -> int:
    """Returns from how many rows cuBLAS multiplies the input in true float32. With fewer, one_step.cu is quicker."""
    weights = layer.directions * layer.gates * layer.inputs
    multiplies = _LAUNCH * _PLAIN_MULTIPLIES * card.multiprocessors  # in the time that the host takes for a launch
    warps = multiplies // max(weights, 1) // ROWS_OF_A_WARP
    return min(warps * ROWS_OF_A_WARP, _ROWS_THAT_FILL_CUBLAS)


def one_step_pays(card: Card, layer: Layer, sequences: int) -> bool:
    """Says whether one_step.cu is done before the host could have called cuBLAS twice."""
    weights = layer.directions * layer.gates * (layer.inputs + layer.units)
    rows = round_up(sequences, ROWS_OF_A_WARP)
    return weights * rows / (_PLAIN_MULTIPLIES * card.multiprocessors) < 2 * _CUBLAS_CALL
