"""The ways in which wide.cu can divide a layer over a Hopper card. The sizes mirror that file's, which checks them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ctckit.rnn.cuda.division import Card
from ctckit.rnn.layer import Layer
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.sizes import ceil_div, round_up

SIDE = 64  # sequences of a tile, and rows of weights
_MOST_UNITS_OF_ONE_BLOCK = 128  # in persistent.cu, which then has no exchange and is quicker
_ROW_BYTES = 128  # of a chunk
CHUNK_BYTES = SIDE * _ROW_BYTES
_BLOCK_UNITS = 16
_ADDERS = 4
_GROUP_THREADS = 128
_FEWEST_STAGES = 3
_MOST_STAGES = 16
_ALIGNMENT = 1024
_COUNTER_BYTES = 128
_BARRIER_BYTES = 8
_OTHER_TILE_BARRIERS = 4  # besides one for each stage


@dataclass(frozen=True)
class WideDivision:
    """One pass's division. A group of `blocks` blocks takes one direction of `tiles` tiles of sequences."""

    backward: bool
    tiles: int
    units: int
    projection: int
    gates: int
    value_bytes: int
    card: Card

    @property
    def sequences(self) -> int:
        return SIDE * self.tiles

    @property
    def threads(self) -> int:
        return _GROUP_THREADS * (self.tiles + 1)

    @property
    def blocks(self) -> int:
        return round_up(ceil_div(self.units, _BLOCK_UNITS), _ADDERS)

    @property
    def split_groups(self) -> int:
        """Counts the sets of 64 columns in h."""
        return ceil_div(self.projection or self.units, SIDE)

    @property
    def splits(self) -> int:
        return self.blocks // self.split_groups if self.projection else _ADDERS

    @property
    def state_width(self) -> int:
        return SIDE * self.split_groups

    @property
    def wide_width(self) -> int:
        return (self.gates if self.backward else 1) * _BLOCK_UNITS * self.blocks

    @property
    def whole_rows(self) -> int:
        """Counts the whole product's rows of weights: four for each of a block's units, or backwards one."""
        return _BLOCK_UNITS if self.backward else SIDE

    @property
    def whole_chunks(self) -> int:
        return self._chunks_in(self.state_width) if self.projection or not self.backward else 0

    @property
    def split_chunks(self) -> int:
        return ceil_div(self._chunks_in(self.wide_width), self.splits) if self.projection or self.backward else 0

    def _chunks_in(self, width: int) -> int:
        return width * self.value_bytes // _ROW_BYTES

    @functools.cached_property
    def stages(self) -> int:
        """Counts the stages, which the tiles share. They take the room that the weights leave."""
        useful = min(self.tiles * max(self.whole_chunks, self.split_chunks, _FEWEST_STAGES), _MOST_STAGES)
        fitting = [count for count in range(useful + 1) if self._bytes_with(count) <= self.card.shared_bytes]
        return max(fitting, default=0)

    @property
    def shared_bytes(self) -> int:
        return self._bytes_with(self.stages)

    def _bytes_with(self, stages: int) -> int:
        weights = _ROW_BYTES * self.whole_rows * self.whole_chunks + CHUNK_BYTES * self.split_chunks
        barriers = stages + self.tiles * (stages + _OTHER_TILE_BARRIERS)
        return _ALIGNMENT + weights + CHUNK_BYTES * stages + _BARRIER_BYTES * barriers

    @property
    def tile_parts(self) -> dict[str, int]:
        """Returns the bytes of scratch memory that each tile of a launch needs."""
        return {
            "counters": _COUNTER_BYTES * (2 + self.split_groups),
            "state_operands": 2 * SIDE * self.value_bytes * self.state_width,
            "wide_operands": 2 * SIDE * self.value_bytes * self.wide_width,
            "mailboxes": 4 * SIDE * SIDE * self.split_groups * self.splits if self.split_chunks else 0,
        }

    @functools.cached_property
    def constants(self) -> Constants:
        names = "backward tiles blocks projection stages shared_bytes"
        names += " whole_rows whole_chunks splits split_chunks split_groups"
        return tuple((name.upper(), getattr(self, name)) for name in names.split())

    @property
    def resident_groups(self) -> int:
        """Counts the groups that run at once, which is 0 if the division does not fit the card."""
        return self.card.multiprocessors // self.blocks if self.stages >= _FEWEST_STAGES else 0


def candidates(card: Card, layer: Layer, backward: bool) -> Iterator[WideDivision]:
    """Yields every division that fits the card, which must be a Hopper. The layer must be of halves or TF32."""
    if layer.units <= _MOST_UNITS_OF_ONE_BLOCK and not layer.projection:
        return
    value_bytes = FLOAT_BYTES[layer.dtype]
    for tiles in (1, 2):
        division = WideDivision(backward, tiles, layer.units, layer.projection, layer.cell.gates, value_bytes, card)
        if division.resident_groups:
            yield division
