"""Multiplies rows of weights with a few vectors, reading the weights once and where they are.

Packing them first would take as long as several labels do. Each result is summed in the same order whatever its
neighbours are, so a sequence's bits do not depend on its batch or on the number of threads.
"""

from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import is_null, load, load_first, prefetch, splat
from ctckit.runtime.cpu.simd import Vector, fma, sum_of_lanes
from ctckit.runtime.target import LANES, REGISTERS

_ROWS = 4  # at once
_HAS_ROOM_FOR_FOUR_COLUMNS = REGISTERS >= 32
Four = tuple[Vector, Vector, Vector, Vector]  # one for each of the rows


class Rows(NamedTuple):
    """Some neighbouring rows of a matrix, with their biases."""

    weights: Pointer
    biases: Pointer  # or null
    height: int
    depth: int


class Columns(NamedTuple):
    """The vectors, and where their results go. Each lies `stride` times its slot on from the pointer."""

    vectors: Pointer
    results: Pointer
    stride: int
    slots: Pointer
    width: int


@inline
def rows_of(weights: Pointer, biases: Pointer, first: int, count: int, depth: int) -> Rows:
    """Returns `count` rows of a dense matrix, from `first` on."""
    return Rows(weights + first * depth, biases if is_null(biases) else biases + first, count, depth)


@inline
def _read(start: Pointer, count: int) -> Vector:
    return load(start) if count == LANES else load_first(start, count, 0)


@inline
def _add_products(sums: Four, weights: Four, vector: Pointer, count: int) -> Four:
    """Adds the products of four rows' weights with one vector's values."""
    values = _read(vector, count)
    return (
        fma(weights[0], values, sums[0]),
        fma(weights[1], values, sums[1]),
        fma(weights[2], values, sums[2]),
        fma(weights[3], values, sums[3]),
    )


@inline
def _advance(sums: tuple[Four, ...], rows: Four, vectors: Four, width: int, at: int, count: int) -> tuple[Four, ...]:
    """Adds `count` terms from `at` on, for the first `width` vectors."""
    weights = (
        _read(rows[0] + at, count),
        _read(rows[1] + at, count),
        _read(rows[2] + at, count),
        _read(rows[3] + at, count),
    )
    return (
        _add_products(sums[0], weights, vectors[0] + at, count),
        _add_products(sums[1], weights, vectors[1] + at, count) if width > 1 else sums[1],
        _add_products(sums[2], weights, vectors[2] + at, count) if width > 2 else sums[2],
        _add_products(sums[3], weights, vectors[3] + at, count) if width > 2 else sums[3],
    )


@inline
def _write(sums: Four, rows: Rows, first_row: int, results: Pointer) -> None:
    """Adds up the lanes of four rows' sums, and writes them with their biases."""
    totals = sum_of_lanes(sums[0]), sum_of_lanes(sums[1]), sum_of_lanes(sums[2]), sum_of_lanes(sums[3])
    for offset in range(_ROWS):
        row = first_row + offset
        if row < rows.height:
            results[row] = totals[offset] if is_null(rows.biases) else totals[offset] + rows.biases[row]


@inline
def _row(rows: Rows, index: int) -> Pointer:
    """Returns a row's weights, or the last row's if there are too few."""
    return rows.weights + min(index, rows.height - 1) * rows.depth


@inline
def _offset(columns: Columns, index: int) -> int:
    """Returns where a vector and its result lie, or the last one's if there are too few."""
    return columns.slots[min(index, columns.width - 1)] * columns.stride


@inline
def _tile(rows: Rows, row: int, columns: Columns, column: int, width: int) -> None:
    """Multiplies four rows with `width` vectors. Past the end of either, the last is done again."""
    weights = _row(rows, row), _row(rows, row + 1), _row(rows, row + 2), _row(rows, row + 3)
    offsets = (
        _offset(columns, column),
        _offset(columns, column + 1),
        _offset(columns, column + 2),
        _offset(columns, column + 3),
    )
    start = columns.vectors
    vectors = start + offsets[0], start + offsets[1], start + offsets[2], start + offsets[3]
    zero = splat(start, 0)
    zeros = zero, zero, zero, zero
    sums = zeros, zeros, zeros, zeros

    next_rows = weights[0] + _ROWS * rows.depth
    whole = rows.depth - rows.depth % LANES
    for at in range(0, whole, LANES):
        for part in range(_ROWS):
            prefetch(next_rows + (_ROWS * at + part * LANES))
        sums = _advance(sums, weights, vectors, width, at, LANES)
    if whole < rows.depth:
        sums = _advance(sums, weights, vectors, width, whole, rows.depth - whole)
    for index in range(width):
        _write(sums[index], rows, row, columns.results + offsets[index])


@noinline
def multiply(rows: Rows, columns: Columns) -> None:
    """Writes each row's product with each vector, plus its bias."""
    for row in range(0, rows.height, _ROWS):
        column = 0
        while _HAS_ROOM_FOR_FOUR_COLUMNS and column + 2 < columns.width:
            _tile(rows, row, columns, column, 4)
            column += 4
        while column + 1 < columns.width:
            _tile(rows, row, columns, column, 2)
            column += 2
        if column < columns.width:
            _tile(rows, row, columns, column, 1)
