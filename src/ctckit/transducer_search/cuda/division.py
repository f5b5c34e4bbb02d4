"""Divides a GPU's multiprocessors among the stages of pipeline.cu. The sizes mirror that file's, which checks them.

The costs are in nanoseconds, and only have to rank the ways. Those of a product are from rnn/cuda/costs.py.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ctckit.rnn.cuda import tiers
from ctckit.rnn.cuda.division import HALVES, SCALED, SPLIT, THREADS, Card, card_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.transducer_search.network import Network

_WARPS = 8
_MESSAGE_BYTES = 16
_FRAGMENT_BYTES = 16 * THREADS
_CACHE_LINE = 128
_STREAMING_REGISTERS = 10  # in fragments, which a product needs for those on their way from the L2
_MOST_FRAGMENTS = 192  # of a thread in one pass; the product is unrolled, so more take long to compile
_MOST_CELLS, _MOST_PROJECTED_VALUES = 4, 16  # of a thread; more would crowd the weights out of its registers
_MOST_JOINT_TILES = 48
_RECEIVING_A_KILOBYTE = 13
_A_BLOCK = 3


class Tiling(NamedTuple):
    """How a batch goes round the pipeline."""

    sequences: int  # of a tile
    window: int  # frames that the joint scores at once for each
    usual_tiles: int  # that are on their way at one time

    @property
    def joint_columns(self) -> int:
        return self.sequences * self.window


@dataclass(frozen=True)
class Product:
    """A block's part of one matrix product: `passes` times `tiles` tiles of 16 rows."""

    operands: int
    depth: int
    columns: int
    tiles: int
    passes: int
    row_warps: int
    in_registers: int = 0  # of each thread's fragments
    in_shared_memory: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.passes

    @property
    def _depth_warps(self) -> int:
        return _WARPS // self.row_warps

    @property
    def _own_chunks(self) -> int:
        return ceil_div(self.depth * _element_bytes(self.operands), 64 * self._depth_warps)

    @property
    def fragments(self) -> int:
        """Counts a thread's weights in one pass, in fragments of four registers."""
        return 2 * ceil_div(self.tiles, self.row_warps) * self._own_chunks

    @property
    def streamed(self) -> int:
        return self.fragments - self.in_registers - self.in_shared_memory

    @property
    def _sums_bytes(self) -> int:
        return 4 * self._depth_warps * self.columns * (16 * self.tiles + 4)

    @property
    def shared_bytes(self) -> int:
        operand = self.columns * 64 * (self._own_chunks * self._depth_warps | 1)
        return operand + self._sums_bytes + _FRAGMENT_BYTES * self.in_shared_memory

    @property
    def nanoseconds(self) -> float:
        receiving = _RECEIVING_A_KILOBYTE * self.columns * self.depth * _element_bytes(self.operands) / 1024
        multiplying = (1.5 if self.operands == SPLIT else 1) * self.fragments * max(self.columns, 8)
        operand_reads = self._own_chunks * ceil_div(self.columns, 8)
        shared_reads = self.in_shared_memory + operand_reads + 3 * self._sums_bytes / _FRAGMENT_BYTES
        return receiving + self.passes * (60 + multiplying + 9.4 * shared_reads + 30 * self.streamed)

    def constants(self, name: str) -> Constants:
        fields = "tiles", "row_warps", "in_registers", "streamed", "passes"
        return tuple((f"{name}_{field.upper()}", getattr(self, field)) for field in fields)


class Stage(NamedTuple):
    """The blocks of one stage. The first of its products is the one that the next stage waits for."""

    blocks: int
    products: tuple[Product, ...]
    other_shared_bytes: int
    other_nanoseconds: float

    @property
    def shared_bytes(self) -> int:
        return self.other_shared_bytes + sum(product.shared_bytes for product in self.products)

    @property
    def latency(self) -> float:
        """Returns the time from its input to its output.

        A second product is done in advance, unless it takes passes.
        """
        unhidden = sum(each.nanoseconds for each in self.products[1:] if each.passes > 1)
        return self.products[0].nanoseconds + unhidden + self.other_nanoseconds + _A_BLOCK * self.blocks

    @property
    def busy(self) -> float:
        """Returns how long a visit keeps it from the next."""
        return sum(product.nanoseconds for product in self.products) + self.other_nanoseconds


@dataclass(frozen=True, eq=False)
class Division:
    """All of a launch. It is known by its identity, which keeps finding its plan quick."""

    network: Network
    card: Card
    tiling: Tiling
    layer: Stage
    projection: Stage
    joint: Stage

    @property
    def sequences(self) -> int:
        return self.tiling.sequences

    @property
    def blocks(self) -> int:
        return self.network.layers * self.layer.blocks + self.projection.blocks + self.joint.blocks + 1

    @property
    def _stages(self) -> tuple[Stage, Stage, Stage]:
        return self.layer, self.projection, self.joint

    @property
    def _operands(self) -> int:
        return self.joint.products[0].operands

    @property
    def shared_bytes(self) -> int:
        return max(stage.shared_bytes for stage in self._stages)

    @property
    def block_stream_bytes(self) -> int:
        fragments = [sum(each.passes * each.streamed for each in stage.products) for stage in self._stages]
        return _FRAGMENT_BYTES * max(fragments)

    @property
    def tile_mailbox_bytes(self) -> int:
        network = self.network
        columns = self.tiling.joint_columns
        element = _element_bytes(self._operands)
        orders = _MESSAGE_BYTES * self.sequences * network.context
        hidden = element * round_up(network.units, 16) * self.sequences
        activated = element * round_up(network.joint_size, 16) * columns
        reports = _MESSAGE_BYTES * (self.joint.blocks + bool(network.durations))
        mailboxes = [orders, *[hidden] * network.layers, activated, *[reports] * columns]
        return 2 * sum(round_up(size, _CACHE_LINE) for size in mailboxes)

    @property
    def constants(self) -> Constants:
        named = {
            "OPERANDS": self._operands,
            "SHORT_MMA": self.card.capability < 80,
            "SEQUENCES": self.sequences,
            "WINDOW": self.tiling.window,
            "LAYER_BLOCKS": self.layer.blocks,
            "PROJECTION_BLOCKS": self.projection.blocks,
            "JOINT_BLOCKS": self.joint.blocks,
            "SHARED_BYTES": self.shared_bytes,
            "BLOCK_STREAM_BYTES": self.block_stream_bytes,
            "TILE_MAILBOX_BYTES": self.tile_mailbox_bytes,
        }
        shapes = self.layer.products[0].constants("INPUT") + self.layer.products[-1].constants("HIDDEN")
        shapes += self.projection.products[0].constants("PROJECTION") + self.joint.products[0].constants("JOINT")
        return tuple(named.items()) + shapes


def choose(gpu: Gpu, network: Network, sequences: int) -> Division | None:
    """Returns None where the pipeline cannot run. Batches of any size share three divisions, so few are compiled."""
    return _choose(gpu, tiers.overrides().card, network, tilings(sequences, bool(network.durations)))


def tilings(sequences: int, has_durations: bool) -> tuple[Tiling, ...]:
    """Returns the best for such a batch, and then those that need less shared memory.

    The joint has at least the eight columns of a tensor core's tile. RNN-T meets a blank on every frame, so more pay:
    on an H200, 256 sequences take 3.7 ms in tiles of 8 with a window of 4, and 5.2 in tiles of 16 with one of 2.
    """
    if sequences == 1:
        return (Tiling(1, 8, 1),)
    narrow_joints = Tiling(8, 1, 4), Tiling(4, 2, 8), Tiling(2, 4, 16)
    if not has_durations:
        return Tiling(8, 4, 4), Tiling(4, 4, 8), *narrow_joints[1:]
    return narrow_joints if sequences <= 64 else (Tiling(16, 1, 8), *narrow_joints)


@functools.lru_cache(maxsize=1024)
def _choose(gpu: Gpu, card_name: str | None, network: Network, wanted: tuple[Tiling, ...]) -> Division | None:
    if network.dtype == "float64":
        return None
    card = card_of(gpu, card_name)
    return next(filter(None, (quickest(network, card, tiling) for tiling in wanted)), None)


def quickest(network: Network, card: Card, tiling: Tiling) -> Division | None:
    """Returns the quickest division that fits the card, if any does."""
    stages = _Stages(network, card, tiling)
    fitting = [
        (layer, projection, joint)
        for layer, projection, joint in itertools.product(stages.layers(), stages.projections(), stages.joints())
        if network.layers * layer.blocks + projection.blocks + joint.blocks < card.multiprocessors
    ]

    def cost(stages: tuple[Stage, Stage, Stage]) -> float:
        layer, projection, joint = stages
        latency = network.layers * layer.latency + projection.latency + joint.latency
        return latency + (tiling.usual_tiles - 0.5) * max(stage.busy for stage in stages)

    return Division(network, card, tiling, *min(fitting, key=cost)) if fitting else None


def _element_bytes(operands: int) -> int:
    return 4 if operands == SPLIT else 2


def _operands_for(dtype: str, card: Card) -> int:
    """Chooses the form in which the tensor cores get the weights."""
    # float32 is never cut to TF32's 11 bits, since one changed label changes the rest of the text.
    if dtype == "float32":
        return SPLIT
    return SCALED if dtype == "bfloat16" and card.capability < 80 else HALVES


class _Stages:
    """Lists, for each kind of stage, the quickest way to run it on each number of blocks."""

    def __init__(self, network: Network, card: Card, tiling: Tiling) -> None:
        self.network = network
        self.card = card
        self.tiling = tiling
        self.operands = _operands_for(network.dtype, card)
        self.order_bytes = _MESSAGE_BYTES * tiling.sequences * network.context

    def layers(self) -> list[Stage]:
        network = self.network
        sequences = self.tiling.sequences
        ways = []
        depths = [max(network.context * network.embedding_size, network.units if network.layers > 1 else 0)]
        if network.is_recurrent:
            depths.append(network.units)
        for unit_tiles in (1, 2, 4, 8):
            cells = ceil_div(16 * unit_tiles * sequences, THREADS)
            if cells > _MOST_CELLS:
                break
            for blocks, passes in self._splits(network.units, unit_tiles):
                for products in self._products(depths, sequences, network.cell.gates * unit_tiles, passes):
                    stage = Stage(blocks, products, self.order_bytes, 222 * cells * passes)
                    ways.append(self._with_weights_placed(stage, registers=30 - 2 * cells))
        return _quickest_of_each_size(ways)

    def projections(self) -> list[Stage]:
        network = self.network
        ways = []
        for tiles in range(1, _MOST_PROJECTED_VALUES * THREADS // (16 * self.tiling.joint_columns) + 1):
            values = ceil_div(16 * tiles * self.tiling.joint_columns, THREADS)
            for blocks, passes in self._splits(network.joint_size, tiles):
                for products in self._products([network.units], self.tiling.sequences, tiles, passes):
                    stage = Stage(blocks, products, self.order_bytes + 4 * products[0].rows, 50 * values * passes)
                    ways.append(self._with_weights_placed(stage, registers=28))
        return _quickest_of_each_size(ways)

    def joints(self) -> list[Stage]:
        network = self.network
        columns = self.tiling.joint_columns
        ways = []
        for tiles in range(ceil_div(max(len(network.durations), 1), 16), _MOST_JOINT_TILES + 1):
            logits = ceil_div(16 * tiles * columns, THREADS)
            for blocks, passes in self._splits(network.outputs, tiles):
                for products in self._products([network.joint_size], columns, tiles, passes):
                    stage = Stage(blocks, products, self.order_bytes + 4 * products[0].rows, 15 * logits * passes)
                    ways.append(self._with_weights_placed(stage, registers=28 if columns <= 16 else 22))
        return _quickest_of_each_size(ways)

    def _splits(self, rows: int, tiles: int) -> Iterator[tuple[int, int]]:
        """Yields the blocks and passes that cover so many rows, with no block left idle."""
        parts = ceil_div(rows, 16 * tiles)
        most_blocks = min(parts, self.card.multiprocessors)
        for passes in sorted({ceil_div(parts, blocks) for blocks in range(1, most_blocks + 1)}):
            yield ceil_div(parts, passes), passes

    def _products(self, depths: list[int], columns: int, tiles: int, passes: int) -> Iterator[tuple[Product, ...]]:
        for row_warps in (1, 2, 4, 8):
            yield tuple(Product(self.operands, depth, columns, tiles, passes, row_warps) for depth in depths)

    def _with_weights_placed(self, stage: Stage, registers: int) -> Stage | None:
        """Fills the registers and then shared memory, the first product first. Returns None if it cannot run."""
        shared = (self.card.shared_bytes - stage.shared_bytes) // _FRAGMENT_BYTES
        fragments = [product.fragments for product in stage.products]
        if shared < 0 or max(fragments) > _MOST_FRAGMENTS:
            return None
        if stage.products[0].passes > 1:
            return stage
        while fragments and sum(fragments) > registers + shared:
            fragments.pop()
            registers -= _STREAMING_REGISTERS
        placed = []
        for product in stage.products:
            in_registers = min(product.fragments, registers)
            in_shared_memory = min(product.fragments - in_registers, shared)
            placed.append(replace(product, in_registers=in_registers, in_shared_memory=in_shared_memory))
            registers = registers - in_registers
            shared = shared - in_shared_memory
        return stage._replace(products=tuple(placed))


def _quickest_of_each_size(ways: Iterable[Stage | None]) -> list[Stage]:
    """Keeps those that are quicker than every way with as many blocks or fewer."""
    timed = [(stage.blocks, stage.latency + stage.busy, stage) for stage in ways if stage is not None]
    kept = []
    to_beat = float("inf")
    for _, nanoseconds, stage in sorted(timed, key=lambda way: way[:2]):
        if nanoseconds < to_beat:
            kept.append(stage)
            to_beat = nanoseconds
    return kept
