"""One step of one sequence's GRU cells on SIMD vectors. gru.cuh has the equations, and common.py the layout."""

from ctckit.rnn.cells.common import Advance, Cells, Retreat, accumulate, activate, fetch_next_saved, slope
from ctckit.rnn.layer import SIGMOID, TANH
from ctckit.runtime.cpu.kernel import noinline
from ctckit.runtime.cpu.memory import is_null, load, store, store_first
from ctckit.runtime.cpu.simd import fma, lane_numbers, where
from ctckit.runtime.target import LANES


@noinline
def step_forward(cells: Cells, first: int, last: int, rows: Advance) -> None:
    """Advances h, of which c is a copy, and saves what the backward pass needs if there is a row for it."""
    z, hidden_z, h, c, output, saved = rows
    # Two short loops overlap better than one whose iterations are longer than the reorder buffer.
    for unit in range(first, last, LANES):
        for at in (3 * unit, 3 * unit + LANES):
            store(z + at, activate(SIGMOID, load(z + at) + load(hidden_z + at)))
    for unit in range(first, last, LANES):
        reset = load(z + 3 * unit)
        update = load(z + (3 * unit + LANES))
        old = load(c + unit)
        recurrent = load(hidden_z + (3 * unit + 2 * LANES))
        candidate = activate(TANH, fma(reset, recurrent, load(z + (3 * unit + 2 * LANES))))
        is_unit = lane_numbers(old) < cells.units - unit
        new = where(is_unit, fma(update, old - candidate, candidate), 0)
        store(c + unit, new)
        store(h + unit, new)
        store_first(output + unit, cells.units - unit, new)
        if not is_null(saved):
            fetch_next_saved(cells, saved + unit)
            for block, value in enumerate((reset, update, candidate, recurrent, old)):
                store(saved + (block * cells.padded + unit), value)


@noinline
def step_backward(cells: Cells, first: int, last: int, rows: Retreat) -> None:
    """Writes both dz, leaves in dc what reaches the old h directly, and adds to the sums."""
    saved, dh, dc, dz, sums = rows
    block = cells.padded
    for unit in range(first, last, LANES):
        reset = load(saved + unit)
        update = load(saved + (block + unit))
        candidate = load(saved + (2 * block + unit))
        recurrent = load(saved + (3 * block + unit))
        old = load(saved + (4 * block + unit))
        d_new = load(dh + unit) + load(dc + unit)
        fetch_next_saved(cells, saved + unit)
        dz_candidate = d_new * (1 - update) * slope(TANH, candidate)
        dz_reset = dz_candidate * recurrent * slope(SIGMOID, reset)
        dz_update = d_new * (old - candidate) * slope(SIGMOID, update)
        store(dc + unit, d_new * update)
        for gate, value in enumerate((dz_reset, dz_update, dz_candidate * reset)):
            store(dz + (gate * block + unit), value)
            accumulate(sums + ((3 + gate) * block + unit), value)
        for gate, value in enumerate((dz_reset, dz_update, dz_candidate)):
            store(dz + ((3 + gate) * block + unit), value)
            accumulate(sums + (gate * block + unit), value)
