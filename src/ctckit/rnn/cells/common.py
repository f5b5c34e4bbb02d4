"""What the cells' CPU arithmetic shares: activation functions on SIMD vectors, and what a step is told.

A cell's file has `step_forward` and `step_backward`, which work on one sequence's units from `first` to `last`. In
`z`, which is W_ih x + b_ih, and `hidden_z`, which is W_hh h + b_hh, the gates take turns, LANES units at a time.
Unless the cell has two dz, they are one row that holds the sum. Any other row has a block of `padded` units for each of
its values. A row of dz has the gradient of `hidden_z`, and then that of `z` if it differs.
"""

from typing import NamedTuple

from ctckit.rnn.layer import CLAMPED_SIGMOID, HARD_SIGMOID, RELU, SAVED_GATES, SIGMOID, TANH
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import clamped_expm1, tanh
from ctckit.runtime.cpu.kernel import inline
from ctckit.runtime.cpu.memory import load, prefetch_for_later, store
from ctckit.runtime.cpu.simd import Vector, fma, full_like, maximum, minimum, where

SAVED_BLOCKS = SAVED_GATES + 1  # the last is the old c


class Cells(NamedTuple):
    """What all the cells of one direction share: their sizes, peepholes and activations' numbers."""

    units: int
    padded: int  # a multiple of LANES
    onward: int  # from a saved row to the one that this sequence needs next
    peepholes: Pointer  # (3, units), or null
    gate: int
    candidate: int
    state: int
    output_gate: int


class Advance(NamedTuple):
    """One sequence's rows in a step forwards."""

    z: Pointer
    hidden_z: Pointer
    h: Pointer
    c: Pointer
    output: Pointer  # has no padding
    saved: Pointer  # or null


class Retreat(NamedTuple):
    """One sequence's rows in a step backwards."""

    saved: Pointer
    dh: Pointer
    dc: Pointer
    dz: Pointer
    sums: Pointer  # for b_ih, for b_hh if that differs, and for the peepholes


@inline
def activate(kind: int, x: Vector) -> Vector:
    """Applies the activation of that number."""
    if kind == CLAMPED_SIGMOID:
        x = minimum(13, maximum(-40, x))
        kind = SIGMOID
    if kind == SIGMOID:
        return 1 / (clamped_expm1(0 - x) + 2)
    if kind == TANH:
        return tanh(x)
    if kind == RELU:
        return maximum(0, x)
    if kind == HARD_SIGMOID:
        return minimum(1, maximum(0, fma(x, 0.2, 0.5)))
    return x


@inline
def slope(kind: int, y: Vector) -> Vector:
    """Returns the derivative, from the activation's output."""
    if kind == SIGMOID or kind == CLAMPED_SIGMOID:  # noqa: SIM109 (Numba would build the tuple)
        return y * (1 - y)
    if kind == TANH:
        return (1 - y) * (1 + y)
    if kind == RELU:
        return where(y > 0, full_like(y, 1), 0)
    if kind == HARD_SIGMOID:
        return where((y > 0) & (y < 1), full_like(y, 0.2), 0)
    return full_like(y, 1)


@inline
def accumulate(total: Pointer, value: Vector) -> None:
    store(total, load(total) + value)


@inline
def fetch_next_saved(cells: Cells, saved: Pointer) -> None:
    """Asks for the same units of the saved row that this sequence needs next."""
    for block in range(SAVED_BLOCKS):
        prefetch_for_later(saved + (cells.onward + block * cells.padded))
