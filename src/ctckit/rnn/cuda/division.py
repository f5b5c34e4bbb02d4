"""Chooses how persistent.cu divides a layer over the GPU. The sizes here mirror that file's, which checks them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.environment import setting
from ctckit.runtime.sizes import ceil_div

WITHIN_BLOCK, WITHIN_CLUSTER, THROUGH_L2 = range(3)
THREADS, _WARPS = 256, 8
_MOST_CELLS = 4  # of a thread; more would crowd the weights out of its registers
# Nanoseconds for a round, and for each kilobyte received, by exchange and by whether the pass is the backward one.
_EXCHANGE_COSTS = {
    (WITHIN_BLOCK, False): (200, 0),
    (WITHIN_BLOCK, True): (250, 0),
    (WITHIN_CLUSTER, False): (160, 76),
    (WITHIN_CLUSTER, True): (320, 37),
    (THROUGH_L2, False): (790, 12),
    (THROUGH_L2, True): (690, 37),
}


class Card(NamedTuple):
    """What a division may count on."""

    capability: int
    multiprocessors: int
    shared_bytes: int
    largest_cluster: int


# CTCKIT_PLAN_FOR names one of these, to try its divisions on a larger card: a T4, an A100, an RTX 3090, 4090 or 5090.
CARDS = {
    "sm_75": Card(75, 40, 64 << 10, 0),
    "sm_80": Card(80, 108, 163 << 10, 0),
    "sm_86": Card(86, 82, 99 << 10, 0),
    "sm_89": Card(89, 128, 99 << 10, 0),
    "sm_120": Card(120, 170, 99 << 10, 8),
}


def card_of(gpu: Gpu, name: str | None = None) -> Card:
    own = Card(gpu.capability, gpu.multiprocessors, gpu.shared_bytes, 16)
    if name and name not in CARDS:
        raise ValueError(f"CTCKIT_PLAN_FOR must be one of {', '.join(CARDS)}, not {name!r}")
    return Card(*map(min, own, CARDS[name])) if name else own


@dataclass(frozen=True)
class Division:
    """One pass's division. A group of `blocks` blocks takes one direction of `sequences` sequences."""

    backward: bool
    element_bytes: int
    exchange: int
    blocks: int
    block_units: int
    sequences: int
    short_mma: bool = False  # sm_75's tensor cores take half the depth at a time

    @property
    def cells(self) -> int:
        return ceil_div(self.block_units * self.sequences, THREADS)

    @property
    def _depth_chunks(self) -> int:
        return ceil_div((4 if self.backward else self.blocks) * self.block_units * self.element_bytes, 64)

    @property
    def _row_warps(self) -> int:
        if self.backward:
            return _WARPS
        # Each row of warps reads all of h from shared memory, so a long h calls for fewer of them.
        tiles_a_warp = 4 if self._depth_chunks >= 16 and self.sequences <= 16 and self.block_units > 16 else 2
        return min(_WARPS, self.block_units // 4 // tiles_a_warp)

    @property
    def _own_chunks(self) -> int:
        return ceil_div(self._depth_chunks, _WARPS // self._row_warps)

    @property
    def fragments(self) -> int:
        """Of the weights, for each thread; a fragment is four registers."""
        tiles = (self.blocks if self.backward else 4) * self.block_units // 16
        return 2 * ceil_div(tiles, self._row_warps) * self._own_chunks

    @property
    def register_fragments(self) -> int:
        room = {1: 36, 2: 32, 4: 24}[self.cells] - 4 * (self.exchange == THROUGH_L2)
        return min(self.fragments, room - 8 * (self._crowded and self.element_bytes == 2))

    @property
    def _crowded(self) -> bool:
        """Whether the weights leave too few registers for the shares in flight.

        Halves do better with fewer weights in registers (4.0 µs a step for 4.8, at 1,024 units on an H200).
        float32 has no shared memory to move them to, and takes 40% longer than the fit below says.
        """
        return self.backward and self.exchange == THROUGH_L2 and self.cells == 2 and self.fragments >= 64

    @property
    def received_bytes(self) -> int:
        """By each block, at each step."""
        size = 4 if self.backward and self.exchange != THROUGH_L2 else self.element_bytes
        return self.blocks * self.block_units * self.sequences * size

    @property
    def mailbox_bytes(self) -> int:
        """For each group."""
        if self.exchange != THROUGH_L2:
            return 0
        return 2 * self.received_bytes * (self.blocks if self.backward else 1)

    @functools.cached_property
    def shared_bytes(self) -> int:
        depth_warps, copies = _WARPS // self._row_warps, 1 if self.exchange == THROUGH_L2 else 2
        operand = self.sequences * 64 * (self._own_chunks * depth_warps | 1)
        share = 4 * self.block_units * self.sequences
        spilled = 16 * THREADS * (self.fragments - self.register_fragments)
        if self.backward:
            inbox = (
                max(share, 64 * THREADS // self.element_bytes) if self.exchange == THROUGH_L2 else self.received_bytes
            )
            return 16 + copies * inbox + 2 * operand + spilled
        staging = THREADS * self.cells * self.element_bytes
        return 16 + copies * operand + depth_warps * 4 * share + staging + spilled

    @functools.cached_property
    def constants(self) -> Constants:
        return (
            ("BACKWARD", self.backward),
            ("EXCHANGE", self.exchange),
            ("BLOCKS", self.blocks),
            ("BLOCK_UNITS", self.block_units),
            ("SEQUENCES", self.sequences),
            ("FORWARD_ROW_WARPS", self._row_warps),
            ("REGISTER_FRAGMENTS", self.register_fragments),
            ("SHORT_MMA", self.short_mma),
            ("SHARED_BYTES", self.shared_bytes),
        )

    def resident_groups(self, gpu: Gpu, card: Card) -> int:
        groups = card.multiprocessors // self.blocks
        if self.exchange != WITHIN_CLUSTER:
            return groups
        return min(groups, gpu.resident_clusters(self.blocks)) if self.blocks <= card.largest_cluster else 0

    def step_nanoseconds(self) -> float:
        """A least-squares fit to 168 divisions timed on an H200, from 128 to 1,024 units. It only has to rank them."""
        latency, per_kilobyte = _EXCHANGE_COSTS[self.exchange, self.backward]
        spilled = self.fragments - self.register_fragments
        work = 1.0 * self.fragments * self.sequences + 10 * spilled + 220 * self.block_units * self.sequences / THREADS
        slowdown = 1.4 if self._crowded and self.element_bytes == 4 else 1
        return slowdown * (latency + per_kilobyte * self.received_bytes / 1024 + work)


def candidates(gpu: Gpu, card: Card, units: int, dtype: str, backward: bool) -> Iterator[Division]:
    """Every division that fits the GPU."""
    for block_units, sequences in itertools.product((16, 32, 64, 128), (8, 16, 32)):
        blocks = ceil_div(units, block_units)
        if block_units * sequences > _MOST_CELLS * THREADS or block_units >= max(2 * units, 32):
            continue
        for exchange in [WITHIN_BLOCK] if blocks == 1 else [WITHIN_CLUSTER, THROUGH_L2]:
            division = Division(
                backward, FLOAT_BYTES[dtype], exchange, blocks, block_units, sequences, card.capability < 80
            )
            if division.shared_bytes <= card.shared_bytes and division.resident_groups(gpu, card):
                yield division


def choose(gpu: Gpu, *layer: int | str) -> tuple[Division | None, int]:
    """The quickest for `(sequences, units, directions, dtype, tf32, backward)`, and its groups that fit at once.

    There is none if the weights do not fit on the chip, or if tensor cores cannot give the precision.
    """
    return _choose(gpu, setting("CTCKIT_PLAN_FOR"), *layer)


@functools.lru_cache(maxsize=1024)
def _choose(
    gpu: Gpu, name: str | None, sequences: int, units: int, directions: int, dtype: str, tf32: bool, backward: bool
) -> tuple[Division | None, int]:
    card = card_of(gpu, name)
    if not (dtype == "float16" or (card.capability >= 80 and (dtype == "bfloat16" or tf32))):
        return None, 0

    def nanoseconds(option: tuple[Division, int]) -> float:
        division, at_once = option
        return ceil_div(directions * ceil_div(sequences, division.sequences), at_once) * division.step_nanoseconds()

    options = [
        (division, division.resident_groups(gpu, card)) for division in candidates(gpu, card, units, dtype, backward)
    ]
    return min(options, key=nanoseconds) if options else (None, 0)
