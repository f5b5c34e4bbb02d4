"""One step of one sequence's LSTM cells on SIMD vectors. lstm.cuh has the equations, and common.py the layout."""

from ctckit.rnn.cells.common import Advance, Cells, Retreat, accumulate, activate, fetch_next_saved, slope
from ctckit.rnn.layer import SIGMOID, TANH
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import is_null, load, load_first, store, store_first
from ctckit.runtime.cpu.simd import Vector, fma, lane_numbers, where
from ctckit.runtime.target import LANES


@inline
def _peephole(cells: Cells, gate: int, unit: int) -> Vector:
    """Reads a vector of the peepholes of the input (0), forget (1) or output gate (2)."""
    return load_first(cells.peepholes + (gate * cells.units + unit), cells.units - unit, 0)


@inline
def _step_forward(cells: Cells, first: int, last: int, rows: Advance) -> None:
    z, _, h, c, output, saved = rows
    block = cells.padded
    peeping = not is_null(cells.peepholes)
    # Two short loops overlap better than one whose iterations are longer than the reorder buffer.
    for unit in range(first, last, LANES):
        old = load(c + unit)
        z_input = load(z + 4 * unit)
        z_forget = load(z + (4 * unit + LANES))
        if peeping:
            z_input = fma(_peephole(cells, 0, unit), old, z_input)
            z_forget = fma(_peephole(cells, 1, unit), old, z_forget)
        input_gate = activate(cells.gate, z_input)
        forget_gate = activate(cells.gate, z_forget)
        candidate = activate(cells.candidate, load(z + (4 * unit + 2 * LANES)))
        is_unit = lane_numbers(old) < cells.units - unit  # padding must not grow under any activation
        store(c + unit, where(is_unit, fma(forget_gate, old, input_gate * candidate), 0))
        if not is_null(saved):
            fetch_next_saved(cells, saved + unit)
            store(saved + unit, input_gate)
            store(saved + (block + unit), forget_gate)
            store(saved + (2 * block + unit), candidate)
            store(saved + (4 * block + unit), old)
    for unit in range(first, last, LANES):
        new = load(c + unit)
        z_output = load(z + (4 * unit + 3 * LANES))
        if peeping:
            z_output = fma(_peephole(cells, 2, unit), new, z_output)
        output_gate = activate(cells.output_gate, z_output)
        hidden = output_gate * activate(cells.state, new)
        store(h + unit, hidden)
        store_first(output + unit, cells.units - unit, hidden)
        if not is_null(saved):
            store(saved + (3 * block + unit), output_gate)


@noinline
def step_forward(cells: Cells, first: int, last: int, rows: Advance) -> None:
    """Advances c and h, and saves the gates and the old c if there is a row for them."""
    if (cells.gate, cells.candidate, cells.state, cells.output_gate) == (SIGMOID, TANH, TANH, SIGMOID):
        # With no branches between them, the activations overlap.
        usual = Cells(cells.units, cells.padded, cells.onward, cells.peepholes, SIGMOID, TANH, TANH, SIGMOID)
        _step_forward(usual, first, last, rows)
    else:
        _step_forward(cells, first, last, rows)


@noinline
def step_backward(cells: Cells, first: int, last: int, rows: Retreat) -> None:
    """Writes dz, takes dc back a step, and adds to the sums."""
    saved, dh, dc, dz, sums = rows
    block = cells.padded
    peeping = not is_null(cells.peepholes)
    for unit in range(first, last, LANES):
        input_gate = load(saved + unit)
        forget_gate = load(saved + (block + unit))
        candidate = load(saved + (2 * block + unit))
        output_gate = load(saved + (3 * block + unit))
        old = load(saved + (4 * block + unit))
        fetch_next_saved(cells, saved + unit)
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
            accumulate(sums + (4 * block + unit), dz_input * old)
            accumulate(sums + (5 * block + unit), dz_forget * old)
            accumulate(sums + (6 * block + unit), dz_output * new)
        store(dc + unit, d_old)
        for gate, value in enumerate((dz_input, dz_forget, dz_candidate, dz_output)):
            store(dz + (gate * block + unit), value)
            accumulate(sums + (gate * block + unit), value)
