"""A layer's products in bfloat16, on a processor that multiplies it. runtime/cpu/pairs.py describes the layouts.

The matrices are read as the caller has them. The other operand is rounded to bfloat16, as on a GPU.
"""

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu import amx
from ctckit.runtime.cpu.gemm import PANEL, multiply
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import (
    as_bfloat16,
    as_float32,
    as_integers,
    clear,
    copy,
    load,
    load_first,
    store,
    transpose,
)
from ctckit.runtime.cpu.pairs import rounded_bits
from ctckit.runtime.cpu.simd import bits_of
from ctckit.runtime.sizes import Int, round_up
from ctckit.runtime.target import LANES

MOST_ROWS = 3 * amx.BLOCK  # of the left operand at once
DEPTH_GRAIN = 2 * amx.SIDE
_BLOCK_WORDS = amx.BLOCK * amx.BLOCK


def room_for(depth: Int) -> Int:
    """Returns the words of scratch memory that `add_product` needs."""
    return _BLOCK_WORDS + MOST_ROWS * (round_up(depth, DEPTH_GRAIN) // 2 + LANES)


@inline
def words_of(pointer: Pointer) -> Pointer:
    """Returns the same memory as int32, each of which holds a pair."""
    return as_integers(as_float32(pointer))


@inline
def pairs_in(depth: int) -> int:
    """Returns the words that `depth` values take, with their padding."""
    return (depth + DEPTH_GRAIN - 1) // DEPTH_GRAIN * amx.SIDE


@inline
def pack_square(packed: Pointer, halves: Pointer, stride: int, rows: int, depth: int) -> None:
    """Makes LANES columns of a panel, for 2 LANES values of k, from as many rows. The last row is repeated."""
    if depth >= 2 * LANES and stride % 2 == 0:
        transpose(packed, PANEL, words_of(halves), stride // 2, rows, LANES)
        return
    for row in range(LANES):
        line = as_bfloat16(packed + row * PANEL)
        clear(line, 2 * LANES)
        copy(line, halves + min(row, rows - 1) * stride, max(min(depth, 2 * LANES), 0))
    transpose(packed, PANEL, packed, PANEL, LANES, LANES)


@inline
def pack_two_rows(packed: Pointer, even: Pointer, even_count: int, odd: Pointer, odd_count: int) -> None:
    """Makes one pair of a panel from two rows of bfloat16, of which so many values exist."""
    for first in range(0, PANEL, LANES):
        lower = bits_of(load_first(even + first, even_count - first, 0))
        store(packed + first, bits_of(load_first(odd + first, odd_count - first, 0)) + (lower >> 16))


@noinline
def pack_row(packed: Pointer, is_odd: bool, row: Pointer, count: int, spare: Pointer) -> None:
    """Puts a row of floats into its half of a panel's pair. The even row must come first."""
    words = words_of(packed)
    floats = as_float32(row)
    for first in range(0, PANEL, LANES):
        bits = rounded_bits(load_first(floats + first, count - first, 0), words_of(spare))
        store(words + first, load(words + first) + bits if is_odd else bits >> 16)


@inline
def round_into(halves: Pointer, values: Pointer, count: int) -> None:
    """Copies whole vectors of floats to bfloat16."""
    for first in range(0, count, LANES):
        store(halves + first, load(as_float32(values) + first))


@noinline
def round_rows(spare: Pointer, left: Pointer, stride: int, rows: int, depth: int) -> None:
    """Writes the left operand of `add_product`, from rows of float32 or bfloat16."""
    pairs = pairs_in(depth)
    for row in range(rows):
        line = as_bfloat16(words_of(spare) + (_BLOCK_WORDS + row * (pairs + LANES)))
        for k in range(0, 2 * pairs, LANES):
            store(line + k, load_first(left + (row * stride + k), depth - k, 0))


@noinline
def pair_columns(spare: Pointer, left: Pointer, stride: int, columns: int, depth: int) -> None:
    """Writes the left operand of `add_product`, from columns of bfloat16."""
    pairs = pairs_in(depth)
    square = words_of(spare)
    for first_pair in range(0, pairs, LANES):
        for column in range(0, columns, LANES):
            for pair in range(LANES):
                k = 2 * (first_pair + pair)
                count = columns - column
                row = left + (k * stride + column)
                even = bits_of(load_first(row, count if k < depth else 0, 0))
                odd = bits_of(load_first(row + stride, count if k + 1 < depth else 0, 0))
                store(square + pair * LANES, odd + (even >> 16))
            lines = square + (_BLOCK_WORDS + column * (pairs + LANES) + first_pair)
            transpose(lines, pairs + LANES, square, LANES, LANES, LANES)


@noinline
def add_product(
    result: Pointer,
    stride: int,
    spare: Pointer,
    rows: int,
    depth: int,
    packed: Pointer,
    panel_size: int,
    panels: int,
    uses_amx: int,
) -> None:
    """Adds the product of the left operand in `spare` and those panels to the result."""
    pairs = pairs_in(depth)
    sums = as_float32(result)
    block = as_float32(spare)
    left = words_of(spare) + _BLOCK_WORDS
    right = words_of(packed)
    if not uses_amx:
        multiply(sums, stride, left, pairs + LANES, 1, right, panel_size, rows, panels, pairs)
        return
    amx.configure()
    steps = pairs // amx.SIDE
    for column in range(0, panels * PANEL, amx.BLOCK):
        of_columns = right + (column // PANEL * panel_size + column % PANEL)
        for row in range(0, rows, amx.BLOCK):
            is_short = rows - row <= amx.SIDE
            height = amx.SIDE if is_short else amx.BLOCK
            # The rows after the last may be another thread's, so a block that is not full is worked on in a copy.
            corner = sums + (row * stride + column)
            copied = rows - row if rows - row < height else 0
            for line in range(copied):
                copy(block + line * amx.BLOCK, corner + line * stride, amx.BLOCK)
            target = block if copied else corner
            target_stride = amx.BLOCK if copied else stride
            of_rows = left + row * (pairs + LANES)
            amx.add_block(target, target_stride, of_rows, pairs + LANES, of_columns, PANEL, steps, is_short)
            for line in range(copied):
                copy(corner + line * stride, block + line * amx.BLOCK, amx.BLOCK)
    amx.release()
