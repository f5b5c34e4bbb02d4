"""Packs a product's operands as bfloat16, two neighbours in depth to a word, as AVX-512 and AMX multiply them.

The left operand is `[row][pair]`, and the right one `[panel][pair][column]`, as in gemm.py. Both are padded with zeros.
"""

from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.gemm import PANEL
from ctckit.runtime.cpu.kernel import Int32s, Kernel, Scores, inline
from ctckit.runtime.cpu.memory import as_bfloat16, load, load_first, store, transpose
from ctckit.runtime.cpu.simd import Vector, bits_of
from ctckit.runtime.target import LANES

SCRATCH_WORDS = LANES * (LANES + 1)  # of a worker


class Packing(NamedTuple):
    """An operand, and where it is packed. A *line* is a row of the left operand, or a column of the right one."""

    source: Scores
    line_stride: int
    depth_stride: int
    lines: int
    depth: int
    is_left: int
    pairs: int  # of a line, padded
    packed: Int32s
    scratch: Int32s


@inline
def _read(start: Pointer, count: int) -> Vector:
    """Reads `count` lanes at most, and zeros for the rest. A whole vector needs no mask."""
    return load(start) if count >= LANES else load_first(start, count, 0)


@inline
def _by_line(job: Packing, first_line: int, first_pair: int, square: Pointer, stride: int) -> None:
    """Writes a square of words with a line in each row, from a source whose depth is dense."""
    for line in range(LANES):
        row = job.source + ((first_line + line) * job.line_stride + 2 * first_pair)
        count = job.depth - 2 * first_pair if first_line + line < job.lines else 0
        halves = as_bfloat16(square + line * stride)
        store(halves, _read(row, count))
        store(halves + LANES, _read(row + LANES, count - LANES))


@inline
def rounded_bits(values: Vector, spare: Pointer) -> Vector:
    """Returns bfloat16's bits in the upper half of each word."""
    store(as_bfloat16(spare), values)
    return bits_of(load(as_bfloat16(spare)))


@inline
def _by_pair(job: Packing, first_line: int, first_pair: int, square: Pointer, stride: int, spare: Pointer) -> None:
    """Writes a square of words with a pair in each row, from a source whose lines are side by side."""
    for pair in range(LANES):
        k = 2 * (first_pair + pair)
        count = job.lines - first_line
        row = job.source + (k * job.depth_stride + first_line)
        even = rounded_bits(_read(row, count if k < job.depth else 0), spare)
        odd = rounded_bits(_read(row + job.depth_stride, count if k + 1 < job.depth else 0), spare)
        store(square + pair * stride, odd + (even >> 16))


@Kernel
def pack_pairs(job: Packing, task: int, worker: int) -> None:
    """Packs LANES lines, a square of words at a time."""
    square = job.scratch + worker * SCRATCH_WORDS
    first_line = task * LANES
    has_dense_depth = job.depth_stride == 1
    for first_pair in range(0, job.pairs, LANES):
        if job.is_left:
            target = job.packed + (first_line * job.pairs + first_pair)
            stride = job.pairs
        else:
            target = job.packed + ((first_line // PANEL * job.pairs + first_pair) * PANEL + first_line % PANEL)
            stride = PANEL
        needs_turning = has_dense_depth != (job.is_left != 0)
        written = square if needs_turning else target
        written_stride = LANES if needs_turning else stride
        if has_dense_depth:
            _by_line(job, first_line, first_pair, written, written_stride)
        else:
            _by_pair(job, first_line, first_pair, written, written_stride, square + LANES * LANES)
        if needs_turning:
            transpose(target, stride, square, LANES, LANES, LANES)
