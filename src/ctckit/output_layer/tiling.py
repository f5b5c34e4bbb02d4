"""Cuts the logits into tiles: by rows, which are nodes, or by classes.

Each way must add up one gradient over all tiles in float32: the weight's, or the hidden values'. The way whose sum is
smaller is taken. A joint's hidden values are many, so it is always cut by rows.
"""

from typing import NamedTuple

from ctckit.output_layer.options import Layer
from ctckit.runtime.sizes import Int, ceil_div, larger, round_up, smaller, where

# A tile takes this part of the whole, within these bounds in bytes. On a GPU smaller products are slow, and on a CPU
# larger tiles only miss the cache.
PARTS = 8
TILE_BYTES = {"gpu": (40 << 20, 512 << 20), "cpu": (16 << 20, 16 << 20)}
ROWS_ALIGNED = 128
CLASSES_ALIGNED = 64  # on an H100, 1,032 classes take 1.7 products' time for the weight's gradient, and 1,088 take 1.2


class Tiling(NamedTuple):
    """The size of a tile. Either its rows or its classes are all that there are."""

    rows: Int
    classes: Int  # counting the extras, and padded
    is_by_classes: Int


def tiling(layer: Layer, rows: Int, element_bytes: int, on_gpu: bool, is_backward: bool) -> Tiling:
    """Chooses the tiles for so many nodes at most.

    Each row of a tile has its logits, its hidden values, and their slopes.
    """
    all_rows = round_up(larger(rows, 1), ROWS_ALIGNED)
    all_classes = round_up(layer.outputs, CLASSES_ALIGNED)
    least, most = TILE_BYTES["gpu" if on_gpu else "cpu"]
    row_values = all_classes + 2 * layer.units
    whole_bytes = all_rows * (all_classes + layer.units) * element_bytes
    tile_bytes = smaller(larger(whole_bytes // PARTS, least), most)
    room = tile_bytes // element_bytes

    if layer.is_fused and not is_backward:  # which stores no logits, but only 8 bytes for every 256
        fused_row_values = layer.units + all_classes // 64
        return Tiling(_equal_parts(all_rows, room // fused_row_values, ROWS_ALIGNED), all_classes, is_by_classes=0)
    tile_rows = _equal_parts(all_rows, room // row_values, ROWS_ALIGNED)
    if layer.is_joint:
        return Tiling(tile_rows, all_classes, is_by_classes=0)
    tile_classes = _equal_parts(all_classes, room // all_rows, CLASSES_ALIGNED)
    is_by_classes = all_rows < all_classes
    return Tiling(
        rows=where(is_by_classes, all_rows, tile_rows),
        classes=where(is_by_classes, tile_classes, all_classes),
        is_by_classes=is_by_classes,
    )


def _equal_parts(total: Int, most: Int, alignment: int) -> Int:
    """Returns the size of the fewest equal parts of about `most` or less."""
    parts = ceil_div(total, larger(most, alignment))
    return round_up(ceil_div(total, parts), alignment)
