"""Products of bfloat16 on Intel's matrix unit, for operands that are packed as in pairs.py."""

import ctypes
import functools
import struct
import sys

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctckit.runtime import target
from ctckit.runtime.compiler import I64, BaseContext, Context, Intrinsic, Signature, Values, counted_loop, stack_slot
from ctckit.runtime.cpu.simd import call_llvm

SIDE = 16  # of a tile, in words
BLOCK = 2 * SIDE  # of the result: four tiles of sums, which leaves two for each operand
_SUMS = (0, 1, 2, 3)
_LEFT = (4, 5)
_RIGHT = (6, 7)
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * 8, *[SIDE] * 8)  # palette, row bytes, rows
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18
_TILE = ir.IntType(8)


@functools.cache
def is_usable() -> bool:
    """Says whether this process may use the matrix unit. Linux allows that only once it has been asked."""
    if not target.HAS_AMX:
        return False
    if sys.platform == "linux":
        return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
    return sys.platform == "win32"


def _call(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> None:
    """Emits one of the unit's instructions, or nothing for a processor that lacks the unit."""
    if target.HAS_AMX:
        call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


@intrinsic
def configure(_: Context) -> Intrinsic:
    """Sets this thread's tiles up. Another library may have left them in any shape."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        content = ir.Constant(ir.ArrayType(_TILE, len(_CONFIGURATION)), bytearray(_CONFIGURATION))
        slot = stack_slot(builder, content.type)
        builder.store(content, slot)
        _call(builder, "ldtilecfg", builder.bitcast(slot, _TILE.as_pointer()))

    return types.none(), lower


@intrinsic
def release(_: Context) -> Intrinsic:
    """Gives the tiles up, which spares the system from saving them whenever it switches threads."""
    return types.none(), lambda context, builder, signature, values: _call(builder, "tilerelease")


@intrinsic
def add_block(
    _: Context,
    c: types.Type,
    c_stride: types.Type,
    a: types.Type,
    a_stride: types.Type,
    b: types.Type,
    b_stride: types.Type,
    steps: types.Type,
    is_short: types.Type,
) -> Intrinsic:
    """Adds `a @ b` to a BLOCK square of `c`, or with `is_short` only to its first SIDE rows.

    Strides count words, and each step has SIDE words of depth.
    """

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        c, c_stride, a, a_stride, b, b_stride, steps, is_short = values

        def move(
            instruction: str, tile: int, start: ir.Value, stride: ir.Value, row: ir.Value, column: ir.Value
        ) -> None:
            """Loads or stores a tile. `row` and `column` count whole tiles from `start`."""
            tiles = builder.add(builder.mul(row, stride), column)
            corner = builder.gep(start, [builder.mul(tiles, I64(SIDE))])
            address = builder.bitcast(corner, _TILE.as_pointer())
            stride_bytes = builder.mul(stride, I64(4))
            _call(builder, instruction, _TILE(tile), address, stride_bytes)

        def add(row_tiles: int) -> None:
            sums = _SUMS[: 2 * row_tiles]
            for tile in sums:
                move("tileloadd64", tile, c, c_stride, I64(tile // 2), I64(tile % 2))
            with counted_loop(builder, steps) as step:
                for half in (0, 1):
                    if half < row_tiles:
                        move("tileloadd64", _LEFT[half], a, a_stride, I64(half), step)
                    move("tileloadd64", _RIGHT[half], b, b_stride, step, I64(half))
                for tile in sums:
                    _call(builder, "tdpbf16ps", _TILE(tile), _TILE(_LEFT[tile // 2]), _TILE(_RIGHT[tile % 2]))
            for tile in sums:
                move("tilestored64", tile, c, c_stride, I64(tile // 2), I64(tile % 2))

        with builder.if_else(is_short) as (if_short, if_whole):
            with if_short:
                add(row_tiles=1)
            with if_whole:
                add(row_tiles=2)

    return types.none(c, types.int64, a, types.int64, b, types.int64, types.int64, types.boolean), lower
