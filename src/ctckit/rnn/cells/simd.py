"""Picks a cell's CPU arithmetic by its place in CELLS, so that one compiled recurrence serves them all."""

from ctckit.rnn.cells import gru, lstm
from ctckit.rnn.cells.common import Advance, Cells, Retreat
from ctckit.rnn.layer import CELLS, GRU
from ctckit.runtime.cpu.kernel import inline

_GRU = CELLS.index(GRU)


@inline
def step_forward(cell: int, cells: Cells, first: int, last: int, rows: Advance) -> None:
    """Advances h and c."""
    if cell == _GRU:
        gru.step_forward(cells, first, last, rows)
    else:
        lstm.step_forward(cells, first, last, rows)


@inline
def step_backward(cell: int, cells: Cells, first: int, last: int, rows: Retreat) -> None:
    """Writes dz, takes dc back a step, and adds to the sums."""
    if cell == _GRU:
        gru.step_backward(cells, first, last, rows)
    else:
        lstm.step_backward(cells, first, last, rows)
