"""Chooses how persistent.cu divides a layer over the GPU. The sizes here mirror that file's, which checks them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ctckit.runtime.arrays import FLOAT_BYTES, ceil_div
from ctckit.runtime.cuda import Constants, Gpu

WITHIN_BLOCK, WITHIN_CLUSTER, THROUGH_L2 = range(3)
THREADS, _WARPS = 256, 8
_LARGEST_CLUSTER = 16
_MOST_CELLS = 4  # of a thread; more would crowd the weights out of its registers
# Nanoseconds for a round, and for each kilobyte received, by exchange and by whether the pass is the backward one.
_EXCHANGE_COSTS = {
    (WITHIN_BLOCK, False): (200, 0),
    (WITHIN_BLOCK, True): (250, 0),
    (WITHIN_CLUSTER, False): (166, 75),
    (WITHIN_CLUSTER, True): (420, 36),
    (THROUGH_L2, False): (770, 12),
    (THROUGH_L2, True): (620, 37),
}


@dataclass(frozen=True)
class Plan:
    """One pass's division. A group of `blocks` blocks takes one direction of `sequences` sequences."""

    backward: bool
    element_bytes: int
    exchange: int
    blocks: int
    block_units: int
    sequences: int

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
        return min(self.fragments, {1: 36, 2: 32, 4: 24}[self.cells] - 4 * (self.exchange == THROUGH_L2))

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
            ("SHARED_BYTES", self.shared_bytes),
        )

    def resident_groups(self, gpu: Gpu) -> int:
        if self.exchange == WITHIN_CLUSTER:
            return gpu.resident_clusters(self.blocks) if self.blocks <= _LARGEST_CLUSTER else 0
        return gpu.multiprocessors // self.blocks

    def step_nanoseconds(self) -> float:
        """A least-squares fit to 168 plans timed on an H200, from 128 to 1,024 units. It only has to rank them."""
        latency, per_kilobyte = _EXCHANGE_COSTS[self.exchange, self.backward]
        spilled = self.fragments - self.register_fragments
        work = 1.0 * self.fragments * self.sequences + 10 * spilled + 220 * self.block_units * self.sequences / THREADS
        return latency + per_kilobyte * self.received_bytes / 1024 + work


def candidates(gpu: Gpu, units: int, dtype: str, backward: bool) -> Iterator[Plan]:
    """Every plan that fits the GPU."""
    for block_units, sequences in itertools.product((16, 32, 64, 128), (8, 16, 32)):
        blocks = ceil_div(units, block_units)
        if block_units * sequences > _MOST_CELLS * THREADS or block_units >= max(2 * units, 32):
            continue
        for exchange in [WITHIN_BLOCK] if blocks == 1 else [WITHIN_CLUSTER, THROUGH_L2]:
            plan = Plan(backward, FLOAT_BYTES[dtype], exchange, blocks, block_units, sequences)
            if plan.shared_bytes <= gpu.shared_bytes and plan.resident_groups(gpu):
                yield plan


@functools.lru_cache(maxsize=1024)
def choose(
    gpu: Gpu, sequences: int, units: int, directions: int, dtype: str, tf32: bool, backward: bool
) -> Plan | None:
    """The quickest plan; None if the weights do not fit, or tensor cores cannot give the precision."""
    if not (dtype == "float16" or (gpu.capability >= 80 and (dtype == "bfloat16" or tf32))):
        return None

    def nanoseconds(plan: Plan) -> float:
        waves = ceil_div(directions * ceil_div(sequences, plan.sequences), plan.resident_groups(gpu))
        return waves * plan.step_nanoseconds()

    return min(candidates(gpu, units, dtype, backward), key=nanoseconds, default=None)
