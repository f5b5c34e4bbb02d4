"""The ways in which persistent.cu can divide a layer over a GPU. The sizes mirror that file's, which checks them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.sizes import ceil_div, round_up

WITHIN_BLOCK, WITHIN_CLUSTER, THROUGH_L2 = range(3)
HALVES, TF32, SCALED, SPLIT = range(4)  # see operands.cuh
THREADS = 256
_WARPS = 8
_FRAGMENT_BYTES = 16 * THREADS
_AHEAD = 8
_MOST_CELLS = 4  # of a thread; more would crowd the weights out of its registers
_MOST_FRAGMENTS = 256  # of a thread; the product is unrolled, so more take long to compile


class Card(NamedTuple):
    """What a division may count on."""

    capability: int
    multiprocessors: int
    shared_bytes: int
    largest_cluster: int
    l2_bytes: int


# CTCKIT_PLAN_FOR names one of these, to try its divisions on a larger card. The first five are a T4, an A100, and the
# RTX 3090, 4090 and 5090.
CARDS = {
    "sm_75": Card(75, 40, 64 << 10, 0, 4 << 20),
    "sm_80": Card(80, 108, 163 << 10, 0, 40 << 20),
    "sm_86": Card(86, 82, 99 << 10, 0, 6 << 20),
    "sm_89": Card(89, 128, 99 << 10, 0, 72 << 20),
    "sm_120": Card(120, 170, 99 << 10, 8, 96 << 20),
    "rtx3060": Card(86, 28, 99 << 10, 0, 3 << 20),
    "rtx4060": Card(89, 24, 99 << 10, 0, 24 << 20),
}


def card_of(gpu: Gpu, name: str | None = None) -> Card:
    """Returns the GPU's own limits, or the lesser of those and the named card's."""
    own = Card(gpu.capability, gpu.multiprocessors, gpu.shared_bytes, largest_cluster=16, l2_bytes=gpu.l2_bytes)
    if name and name not in CARDS:
        raise ValueError(f"CTCKIT_PLAN_FOR must be one of {', '.join(CARDS)}, not {name!r}")
    return Card(*map(min, own, CARDS[name])) if name else own


@dataclass(frozen=True)
class Division:
    """One pass's division. A group of `blocks` blocks takes one direction of `sequences` sequences."""

    backward: bool
    operands: int
    exchange: int
    blocks: int
    block_units: int
    sequences: int
    card: Card
    gates: int

    @property
    def element_bytes(self) -> int:
        return 2 if self.operands in (HALVES, SCALED) else 4

    @property
    def cells(self) -> int:
        """Counts the cells that each thread computes."""
        return ceil_div(self.block_units * self.sequences, THREADS)

    @property
    def _depth_chunks(self) -> int:
        """Counts the pieces of 64 bytes in a row of the product's operand."""
        return ceil_div((self.gates if self.backward else self.blocks) * self.block_units * self.element_bytes, 64)

    @property
    def _row_warps(self) -> int:
        """Counts the warps that share the rows of the weights. The others share their depth."""
        if self.backward:
            return _WARPS
        # Each row of warps reads all of h from shared memory, so a long h calls for fewer of them.
        fewer = self.block_units // 16
        more = min(_WARPS, self.block_units // 8)
        is_long = self._depth_chunks >= 16 and self.sequences <= 16 and self.block_units > 16
        return fewer if is_long or self._fragments(fewer) < self._fragments(more) else more

    def _fragments(self, row_warps: int) -> int:
        tiles = (self.blocks if self.backward else self.gates) * self.block_units // 16
        return 2 * ceil_div(tiles, row_warps) * ceil_div(self._depth_chunks, _WARPS // row_warps)

    @property
    def _own_chunks(self) -> int:
        return ceil_div(self._depth_chunks, _WARPS // self._row_warps)

    @functools.cached_property
    def fragments(self) -> int:
        """Counts the fragments of the weights for each thread. A fragment is four registers."""
        return self._fragments(self._row_warps)

    @property
    def register_fragments(self) -> int:
        """Counts the fragments that stay in a thread's registers."""
        room = {1: 36, 2: 32, 4: 24}[self.cells]
        if self.exchange == THROUGH_L2:
            room -= 4
        if self._crowded:
            room -= 8
        if self.operands == SPLIT and self.sequences > 16:
            room -= 4
        fits = self._working_bytes + _FRAGMENT_BYTES * (self.fragments - room) <= self.card.shared_bytes
        return min(self.fragments, room) if fits else room - _AHEAD

    @property
    def streamed_fragments(self) -> int:
        """Counts those that fit neither there nor in shared memory, and are read again at each step."""
        shared = (self.card.shared_bytes - self._working_bytes) // _FRAGMENT_BYTES
        return round_up(max(0, self.fragments - self.register_fragments - shared), _AHEAD)

    @property
    def shared_fragments(self) -> int:
        return max(0, self.fragments - self.register_fragments - self.streamed_fragments)

    @property
    def stream_bytes(self) -> int:
        """Counts the bytes that are streamed for each direction."""
        return self.blocks * self.streamed_fragments * _FRAGMENT_BYTES

    @property
    def _crowded(self) -> bool:
        """Says whether the weights leave too few registers for the shares in flight.

        Fewer weights in registers then do better (4.0 µs a step for 4.8, at 1,024 units of float16 on an H200).
        """
        return self.backward and self.exchange == THROUGH_L2 and self.cells == 2 and self.fragments >= 64

    @property
    def received_bytes(self) -> int:
        """Counts the bytes that each block receives at each step."""
        return self.blocks * self.block_units * self.sequences * self._sent_bytes

    @property
    def _sent_bytes(self) -> int:
        if not self.backward:
            return self.element_bytes
        return 2 if self.exchange == THROUGH_L2 and self.operands == HALVES else 4

    @property
    def mailbox_bytes(self) -> int:
        """Counts the bytes of each group's mailbox."""
        if self.exchange != THROUGH_L2:
            return 0
        return 2 * self.received_bytes * (self.blocks if self.backward else 1)

    @functools.cached_property
    def _working_bytes(self) -> int:
        """Counts the bytes of shared memory, besides weights."""
        depth_warps = _WARPS // self._row_warps
        copies = 1 if self.exchange == THROUGH_L2 else 2
        operand = self.sequences * 64 * (self._own_chunks * depth_warps | 1)
        share = 4 * self.block_units * self.sequences
        if not self.backward:
            return 16 + copies * operand + depth_warps * self.gates * share + THREADS * self.cells * self.element_bytes
        inbox = max(share, 64 * THREADS // self._sent_bytes) if self.exchange == THROUGH_L2 else self.received_bytes
        scales = 4 * self.sequences * (2 + self.block_units // 16) if self.operands in (SCALED, SPLIT) else 0
        return 16 + copies * inbox + 2 * operand + scales

    @property
    def shared_bytes(self) -> int:
        return self._working_bytes + _FRAGMENT_BYTES * self.shared_fragments

    @functools.cached_property
    def constants(self) -> Constants:
        return (
            ("BACKWARD", self.backward),
            ("OPERANDS", self.operands),
            ("EXCHANGE", self.exchange),
            ("BLOCKS", self.blocks),
            ("BLOCK_UNITS", self.block_units),
            ("SEQUENCES", self.sequences),
            ("FORWARD_ROW_WARPS", self._row_warps),
            ("REGISTER_FRAGMENTS", self.register_fragments),
            ("STREAMED_FRAGMENTS", self.streamed_fragments),
            ("SHORT_MMA", self.card.capability < 80),  # sm_75's tensor cores take half the depth at a time
            ("SHARED_BYTES", self.shared_bytes),
        )

    def resident_groups(self, gpu: Gpu) -> int:
        """Counts the groups that run at once, which is 0 if the division does not fit the card."""
        if self._working_bytes > self.card.shared_bytes or self.fragments > _MOST_FRAGMENTS:
            return 0
        groups = self.card.multiprocessors // self.blocks
        if self.exchange != WITHIN_CLUSTER:
            return groups
        return min(groups, gpu.resident_clusters(self.blocks)) if self.blocks <= self.card.largest_cluster else 0


def candidates(gpu: Gpu, card: Card, units: int, gates: int, operands: int, backward: bool) -> Iterator[Division]:
    """Yields every division that fits the card."""
    for block_units, sequences in itertools.product((16, 32, 64, 128), (8, 16, 32)):
        blocks = ceil_div(units, block_units)
        if block_units * sequences > _MOST_CELLS * THREADS or block_units >= max(2 * units, 32):
            continue
        for exchange in [WITHIN_BLOCK] if blocks == 1 else [WITHIN_CLUSTER, THROUGH_L2]:
            division = Division(backward, operands, exchange, blocks, block_units, sequences, card, gates)
            if division.resident_groups(gpu):
                yield division
