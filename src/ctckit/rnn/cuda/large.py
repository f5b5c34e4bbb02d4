"""The ways in which large.cu can divide a layer over a Hopper card. The sizes mirror that file's, which checks them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ctckit.rnn.cuda.division import Card
from ctckit.rnn.layer import Layer
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.sizes import ceil_div, round_up

_GROUP_THREADS = 128
_MOST_UNITS_OF_A_SMALL_LAYER = 256  # persistent.cu is mostly quicker there, but it has no projection
_PIECE_COLUMNS = 16
_BAND_ROWS = 64
_CHUNK_DEPTH = 64
_CHUNK_ROW_BYTES = 128
_LOADED_AT_ONCE = 2
_SUMS_PADDING = 4
_ALIGNMENT = 1024
_UNIT_BYTES = 32  # for its biases and peepholes
# The chunks that a warpgroup's registers have room for, by the block's warpgroups and by whether the pass is the
# backward one. A spilled register is slow here, since it comes back through the L2 cache, behind the messages.
_HELD_CHUNKS = {(2, False): 9, (2, True): 8, (3, False): 4, (3, True): 2}


class GroupProduct(NamedTuple):
    """The sizes of a block's product, as large_product.cuh has them. With no rows, the block lacks that product."""

    rows: int = 0
    depth: int = 0
    row_groups: int = 1
    depth_groups: int = 1
    in_registers: int = 0

    @property
    def band_chunks(self) -> int:
        return ceil_div(self.depth, _CHUNK_DEPTH * self.depth_groups)

    @property
    def own_chunks(self) -> int:
        """Counts each warpgroup's chunks of the weights. A chunk is 16 registers of each thread."""
        return ceil_div(self.rows, _BAND_ROWS * self.row_groups) * self.band_chunks

    def shared_bytes(self, sequences: int) -> int:
        """Counts the bytes of the operand, and of the weights that are not in registers."""
        if not self.rows:
            return 0
        operand_rows = self.depth_groups * self.band_chunks * sequences
        own_shared = max(self.own_chunks - self.in_registers, _LOADED_AT_ONCE)
        weight_rows = self.row_groups * self.depth_groups * own_shared * _BAND_ROWS
        return _CHUNK_ROW_BYTES * (operand_rows + weight_rows)


@dataclass(frozen=True)
class LargeDivision:
    """One pass's division. A group of `blocks` blocks takes one direction of `sequences` sequences."""

    backward: bool
    warpgroups: int
    block_units: int
    sequences: int
    units: int
    projection: int
    gates: int
    card: Card

    @property
    def threads(self) -> int:
        return _GROUP_THREADS * self.warpgroups

    @property
    def blocks(self) -> int:
        return ceil_div(self.units, self.block_units)

    @property
    def block_columns(self) -> int:
        """Counts the columns of h that a block owns, unless the blocks before it own them all."""
        if not self.projection:
            return self.block_units
        return round_up(ceil_div(self.projection, self.blocks), _PIECE_COLUMNS)

    @property
    def _padded_hidden(self) -> int:
        return round_up(self.projection or self.units, self.block_columns)

    @property
    def quads(self) -> int:
        """Counts a block's quads of cells or of h, whichever are more. Each needs a thread."""
        return self.sequences * max(self.block_units, self.block_columns) // 4

    @functools.cached_property
    def whole(self) -> GroupProduct:
        """Returns the product of the block's own rows with all of h, or backwards with all of its gradient."""
        if self.backward and not self.projection:
            return GroupProduct()
        rows = (1 if self.backward else self.gates) * self.block_units
        held = 0 if self.backward else self._held_chunks
        by_rows = GroupProduct(rows, self._padded_hidden, row_groups=self.warpgroups, in_registers=held)
        by_depth = GroupProduct(rows, self._padded_hidden, depth_groups=self.warpgroups, in_registers=held)
        return by_rows if by_rows.own_chunks <= by_depth.own_chunks else by_depth

    @functools.cached_property
    def split(self) -> GroupProduct:
        """Returns the product that gives the block's share of all of h, or backwards of its gradient."""
        if not self.backward and not self.projection:
            return GroupProduct()
        depth = (self.gates if self.backward else 1) * self.block_units
        held = self._held_chunks if self.backward else 0
        return GroupProduct(self._padded_hidden, depth, row_groups=self.warpgroups, in_registers=held)

    @property
    def _held_chunks(self) -> int:
        """Counts the chunks of W_hh that a warpgroup may hold. W_hr is smaller, and stays in shared memory."""
        # Without one more chunk in registers, 2,048 units projected to 512 would not fit in shared memory.
        # The price is that a layer with both peepholes and resets spills some registers.
        holds_one_more = self.backward and self.warpgroups == 2 and self.projection > 0
        return _HELD_CHUNKS[self.warpgroups, self.backward] + holds_one_more

    @property
    def _share_bytes(self) -> int:
        return 2 if self.backward else 4

    @property
    def gathered_bytes(self) -> int:
        """Counts the bytes that each block gathers at each step."""
        return 2 * self.sequences * self.whole.depth

    @property
    def summed_bytes(self) -> int:
        """Counts the bytes of the shares that each block sends at each step."""
        return self._share_bytes * self.sequences * self.split.rows

    @property
    def mailbox_bytes(self) -> int:
        """Counts the bytes of each group's mailboxes."""
        return 2 * (self.gathered_bytes + self.blocks * self.summed_bytes)

    @property
    def _sums_bytes(self) -> int:
        """Counts the bytes of the partial sums. The two products use the same room."""
        columns = 0
        if self.whole.rows:
            columns = self.whole.depth_groups * (self.whole.rows + _SUMS_PADDING)
        if self.split.rows:
            part_threads = self.block_columns * self.sequences * self._share_bytes // 16
            parts = min(self.threads // part_threads, self.blocks)
            columns = max(columns, parts * (self.block_columns + _SUMS_PADDING))
        return 4 * self.sequences * columns

    @functools.cached_property
    def shared_bytes(self) -> int:
        products = self.whole.shared_bytes(self.sequences) + self.split.shared_bytes(self.sequences)
        return _ALIGNMENT + products + self._sums_bytes + _UNIT_BYTES * self.block_units

    @functools.cached_property
    def constants(self) -> Constants:
        return (
            ("BACKWARD", self.backward),
            ("PROJECTION", self.projection),
            ("WARPGROUPS", self.warpgroups),
            ("BLOCKS", self.blocks),
            ("BLOCK_UNITS", self.block_units),
            ("BLOCK_COLUMNS", self.block_columns),
            ("SEQUENCES", self.sequences),
            ("WHOLE_ROW_GROUPS", self.whole.row_groups),
            ("WHOLE_IN_REGISTERS", self.whole.in_registers),
            ("SPLIT_IN_REGISTERS", self.split.in_registers),
            ("SHARED_BYTES", self.shared_bytes),
        )

    @property
    def resident_groups(self) -> int:
        """Counts the groups that run at once, which is 0 if the division does not fit the card."""
        fits = self.quads <= self.threads and self.shared_bytes <= self.card.shared_bytes
        return self.card.multiprocessors // self.blocks if fits else 0


def candidates(card: Card, layer: Layer, backward: bool) -> Iterator[LargeDivision]:
    """Yields every division that fits the card, which must be a Hopper. The layer must be of halves."""
    if layer.units <= _MOST_UNITS_OF_A_SMALL_LAYER and not layer.projection:
        return
    sizes = layer.units, layer.projection, layer.cell.gates
    for warpgroups, block_units, sequences in itertools.product((2, 3), (16, 32, 48, 64), (16, 24, 32)):
        division = LargeDivision(backward, warpgroups, block_units, sequences, *sizes, card)
        # Two warpgroups hold so many weights that they have no registers for the shares of more sequences.
        would_spill = warpgroups == 2 and sequences > 16 and division.split.rows > 0
        if block_units < layer.units and not would_spill and division.resident_groups:
            yield division
