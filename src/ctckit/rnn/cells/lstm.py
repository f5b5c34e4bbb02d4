"""One step of one sequence's LSTM cells on SIMD vectors, forwards and backwards.

The gates are input, forget, candidate and output. A saved row, or one of dz, has a block of `padded` units for each, a
multiple of LANES. In z they take turns, LANES units at a time. A call works on the units from `first` to `last`.
"""

from typing import NamedTuple

from ctckit.rnn.layer import CLAMPED_SIGMOID, HARD_SIGMOID, RELU, SIGMOID, TANH
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import clamped_expm1
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import is_null, load, load_first, prefetch_for_later, store, store_first
from ctckit.runtime.cpu.simd import Vector, fma, full_like, lane_numbers, maximum, minimum, where
from ctckit.runtime.target import LANES

SAVED_BLOCKS = 5  # the four activated gates, and then the old c


class Cells(NamedTuple):
    units: int
    padded: int
    onward: int  # from a saved row to the one that this sequence needs next
    peepholes: Pointer  # (3, units), or null
    gate: int
    candidate: int
    state: int
    output_gate: int


@inline
def activate(kind: int, x: Vector) -> Vector:
    if kind == CLAMPED_SIGMOID:
        x, kind = minimum(13, maximum(-40, x)), SIGMOID
    if kind == SIGMOID:
        return 1 / (clamped_expm1(0 - x) + 2)
    if kind == TANH:
        growth = clamped_expm1(x + x)
        return growth / (growth + 2)
    if kind == RELU:
        return maximum(0, x)
    if kind == HARD_SIGMOID:
        return minimum(1, maximum(0, fma(x, 0.2, 0.5)))
    return x


@inline
def slope(kind: int, y: Vector) -> Vector:
    """The derivative, from the activation's output."""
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
def _peephole(cells: Cells, gate: int, unit: int) -> Vector:
    return load_first(cells.peepholes + (gate * cells.units + unit), cells.units - unit, 0)


@inline
def _accumulate(total: Pointer, value: Vector) -> None:
    store(total, load(total) + value)


@inline
def _step_forward(
    cells: Cells, first: int, last: int, z: Pointer, h: Pointer, c: Pointer, output: Pointer, saved: Pointer
) -> None:
    """Advances `h` and `c`. `saved` may be null."""
    block, peeping = cells.padded, not is_null(cells.peepholes)
    # Two short loops overlap better than one whose iterations are longer than the reorder buffer.
    for unit in range(first, last, LANES):
        old, z_input, z_forget = load(c + unit), load(z + 4 * unit), load(z + (4 * unit + LANES))
        if peeping:
            z_input = fma(_peephole(cells, 0, unit), old, z_input)
            z_forget = fma(_peephole(cells, 1, unit), old, z_forget)
        input_gate, forget_gate = activate(cells.gate, z_input), activate(cells.gate, z_forget)
        candidate = activate(cells.candidate, load(z + (4 * unit + 2 * LANES)))
        real = lane_numbers(old) < cells.units - unit  # padding must not grow under any activation
        store(c + unit, where(real, fma(forget_gate, old, input_gate * candidate), 0))
        if not is_null(saved):
            for each in range(SAVED_BLOCKS):
                prefetch_for_later(saved + (cells.onward + each * block + unit))
            store(saved + unit, input_gate)
            store(saved + (block + unit), forget_gate)
            store(saved + (2 * block + unit), candidate)
            store(saved + (4 * block + unit), old)
    for unit in range(first, last, LANES):
        new, z_output = load(c + unit), load(z + (4 * unit + 3 * LANES))
        if peeping:
            z_output = fma(_peephole(cells, 2, unit), new, z_output)
        output_gate = activate(cells.output_gate, z_output)
        hidden = output_gate * activate(cells.state, new)
        store(h + unit, hidden)
        store_first(output + unit, cells.units - unit, hidden)
        if not is_null(saved):
            store(saved + (3 * block + unit), output_gate)


@noinline
def step_forward(
    cells: Cells, first: int, last: int, z: Pointer, h: Pointer, c: Pointer, output: Pointer, saved: Pointer
) -> None:
    if (cells.gate, cells.candidate, cells.state, cells.output_gate) == (
        SIGMOID,
        TANH,
        TANH,
        SIGMOID,
    ):  # with no branches between them, the activations overlap
        usual = Cells(cells.units, cells.padded, cells.onward, cells.peepholes, SIGMOID, TANH, TANH, SIGMOID)
        _step_forward(usual, first, last, z, h, c, output, saved)
    else:
        _step_forward(cells, first, last, z, h, c, output, saved)


@noinline
def step_backward(
    cells: Cells, first: int, last: int, saved: Pointer, dh: Pointer, dc: Pointer, dz: Pointer, sums: Pointer
) -> None:
    """Writes `dz`, takes `dc` back a step, and adds to the sums for the biases and the peepholes."""
    block, peeping = cells.padded, not is_null(cells.peepholes)
    for unit in range(first, last, LANES):
        input_gate, forget_gate = load(saved + unit), load(saved + (block + unit))
        candidate, output_gate = load(saved + (2 * block + unit)), load(saved + (3 * block + unit))
        old = load(saved + (4 * block + unit))
        for each in range(SAVED_BLOCKS):
            prefetch_for_later(saved + (cells.onward + each * block + unit))
        new = fma(forget_gate, old, input_gate * candidate)
        state = activate(cells.state, new)
        d_hidden = load(dh + unit)
        dz_output = d_hidden * state * slope(cells.output_gate, output_gate)
        d_new = fma(d_hidden * output_gate, slope(cells.state, state), load(dc + unit))
        if peeping:
            d_new = fma(dz_output, _peephole(cells, 2, unit), d_new)
        dz_input = d_new * candidate * slope(cells.gate, input_gate)
        dz_forget = d_new * old * slope(cells.gate, forget_gate)
        dz_candidate = d_new * input_gate * slope(cells.candidate, candidate)
        d_old = d_new * forget_gate
        if peeping:
            d_old = fma(dz_input, _peephole(cells, 0, unit), fma(dz_forget, _peephole(cells, 1, unit), d_old))
            _accumulate(sums + (4 * block + unit), dz_input * old)
            _accumulate(sums + (5 * block + unit), dz_forget * old)
            _accumulate(sums + (6 * block + unit), dz_output * new)
        store(dc + unit, d_old)
        for gate, value in enumerate((dz_input, dz_forget, dz_candidate, dz_output)):
            store(dz + (gate * block + unit), value)
            _accumulate(sums + (gate * block + unit), value)
