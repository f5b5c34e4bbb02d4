"""A register-blocked matrix product for CPU kernels.

The right operand is packed in panels of PANEL columns, `[panel][k][column]`, padded with zeros. Each slice of
DEPTH values of k is summed on its own and then added to the result. That keeps the rounding error of a long sum
small, and an element's bits do not depend on how rows are grouped.

Operands of int32 hold two bfloat16 in each word, as pairs.py packs them. Their depth counts words.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctckit.runtime.compiler import (
    I64,
    BaseContext,
    Context,
    Intrinsic,
    Pointer,
    Signature,
    Values,
    counted_loop,
    stack_slot,
)
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import emit_prefetch
from ctckit.runtime.cpu.simd import broadcast, call_llvm, emit_fma
from ctckit.runtime.target import LANES, MULTIPLIES_BFLOAT16, REGISTERS

_VECTORS = REGISTERS // 8  # with six rows, the sums take three quarters of the registers
_ROWS = 6
PANEL = _VECTORS * LANES
DEPTH = 4096 // PANEL  # of a slice of a panel, which stays in the first-level cache
# One or two rows take several panels at once, to have eight sums in flight.
_PANELS_FOR_ONE_ROW = 8 // _VECTORS
_PANELS_FOR_TWO_ROWS = 4 // _VECTORS
_LEFT_ELEMENTS = 1 << 16  # of the left operand, that stay in the second-level cache while the panels go by


class _Tile(NamedTuple):
    """The operands of `c += a @ b` for a few rows and panels. At each k, `ahead + k * pace` is fetched."""

    c: Pointer
    c_stride: int
    a: Pointer
    a_row_stride: int
    a_depth_stride: int
    b: Pointer
    panel_stride: int
    depth: int
    ahead: Pointer
    pace: int


def _add_product(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """Emits `total + left * right`, for vectors of reals or of pairs of bfloat16."""
    if left.type == total.type:
        return emit_fma(builder, left, right, total)
    if MULTIPLIES_BFLOAT16:
        pairs = [builder.bitcast(each, ir.VectorType(_BFloat16(), 2 * LANES)) for each in (left, right)]
        return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)
    uppers = [builder.and_(each, each.type([-(1 << 16)] * LANES)) for each in (left, right)]
    lowers = [builder.shl(each, each.type([16] * LANES)) for each in (left, right)]
    for factors in (uppers, lowers):
        first, second = (builder.bitcast(each, total.type) for each in factors)
        total = emit_fma(builder, first, second, total)
    return total


class _BFloat16(ir.Type):
    """LLVM's type `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash(_BFloat16)


def _tile_adder(rows: int, panels: int) -> Callable[..., None]:
    """Returns an intrinsic that computes a `_Tile` of so many rows and panels, with the sums in registers."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        tile = _Tile._make(builder.extract_value(values[0], index) for index in range(len(_Tile._fields)))
        vector = ir.VectorType(tile.c.type.pointee, LANES)

        def advance(pointer: ir.Value, count: ir.Value, stride: ir.Value) -> ir.Value:
            return builder.gep(pointer, [builder.mul(count, stride)])

        def vector_at(pointer: ir.Value, index: int) -> ir.Value:
            start = builder.gep(pointer, [I64(index * LANES)])
            return builder.bitcast(start, ir.VectorType(pointer.type.pointee, LANES).as_pointer())

        places = []  # for each row, the addresses of its vectors in c
        sums = []
        for row in range(rows):
            start = advance(tile.c, I64(row), tile.c_stride)
            places.append([vector_at(start, index) for index in range(panels * _VECTORS)])
            sums.append([stack_slot(builder, vector) for _ in range(panels * _VECTORS)])
        for total in itertools.chain(*sums):
            builder.store(vector(None), total)
        for place in itertools.chain(*places):
            emit_prefetch(builder, place)

        with counted_loop(builder, tile.depth) as k:
            right = []
            for panel in range(panels):
                start = advance(tile.b, I64(panel), tile.panel_stride)
                line = advance(start, k, I64(PANEL))
                right += [builder.load(vector_at(line, index), align=1) for index in range(_VECTORS)]
            if rows > 2:
                ahead = advance(tile.ahead, k, tile.pace)
                for offset in range(0, PANEL // 2, 16):
                    emit_prefetch(builder, builder.gep(ahead, [I64(offset)]), level=2)
            column = advance(tile.a, k, tile.a_depth_stride)
            for row in range(rows):
                element = builder.load(advance(column, I64(row), tile.a_row_stride))
                left = broadcast(builder, element)
                for total, factor in zip(sums[row], right, strict=True):
                    builder.store(_add_product(builder, left, factor, builder.load(total)), total)

        for row in range(rows):
            for total, place in zip(sums[row], places[row], strict=True):
                result = builder.fadd(builder.load(place, align=1), builder.load(total))
                builder.store(result, place, align=1)

    def typer(_: Context, tile: types.BaseTuple) -> Intrinsic:
        return types.none(tile), lower

    return intrinsic(typer)


_one, _two, _three, _four, _five, _six = (_tile_adder(rows, panels=1) for rows in range(1, _ROWS + 1))
_one_wide = _tile_adder(rows=1, panels=_PANELS_FOR_ONE_ROW)
_two_wide = _tile_adder(rows=2, panels=_PANELS_FOR_TWO_ROWS)


@inline
def panels_for(columns: int) -> int:
    return (columns + PANEL - 1) // PANEL


@inline
def _add_rows(count: int, tile: _Tile) -> None:
    """Computes a tile of one panel and `count` rows."""
    if count == 6:
        _six(tile)
    elif count == 5:
        _five(tile)
    elif count == 4:
        _four(tile)
    elif count == 3:
        _three(tile)
    elif count == 2:
        _two(tile)
    else:
        _one(tile)


@noinline
def multiply(
    c: Pointer,
    c_stride: int,
    a: Pointer,
    a_row_stride: int,
    a_depth_stride: int,
    b: Pointer,
    panel_stride: int,
    rows: int,
    panels: int,
    depth: int,
) -> None:
    """Computes c[rows, panels * PANEL] += a[rows, depth] @ b."""
    wide = _PANELS_FOR_ONE_ROW if rows == 1 else _PANELS_FOR_TWO_ROWS
    first = 0
    while 0 < rows <= 2 and first + wide <= panels:
        for start in range(0, depth, DEPTH):
            to = c + first * PANEL
            left = a + start * a_depth_stride
            right = b + (first * panel_stride + start * PANEL)
            size = min(DEPTH, depth - start)
            tile = _Tile(to, c_stride, left, a_row_stride, a_depth_stride, right, panel_stride, size, b, 0)
            if rows == 1:
                _one_wide(tile)
            else:
                _two_wide(tile)
        first += wide

    # While the rows go over one slice of b, the next is fetched at an even pace. One pass leaves no time for that.
    passes = (rows + _ROWS - 1) // _ROWS
    stretch = max(_LEFT_ELEMENTS // (max(rows, 1) * DEPTH), 1) * DEPTH
    pace = (PANEL + passes - 1) // passes if passes > 1 else 0
    for low in range(0, depth, stretch):
        high = min(low + stretch, depth)
        for panel in range(first, panels):
            for start in range(low, high, DEPTH):
                row = 0
                size = min(DEPTH, depth - start)
                right = b + (panel * panel_stride + start * PANEL)
                is_last_slice = start + size >= high
                ahead = b + ((panel + 1) * panel_stride + low * PANEL) if is_last_slice else right + size * PANEL
                while row < rows:
                    count = 4 if rows - row in (7, 8) else min(rows - row, _ROWS)  # never end on one or two rows
                    to = c + (row * c_stride + panel * PANEL)
                    left = a + (row * a_row_stride + start * a_depth_stride)
                    tile = _Tile(to, c_stride, left, a_row_stride, a_depth_stride, right, 0, size, ahead, pace)
                    _add_rows(count, tile)
                    row = row + count
                    ahead = ahead + size * pace
