"""One fused step of Paddle's cell on the CPU. `paddle_step.cu` has the equations.

A task owns a few rows. For the peepholes' gradients it owns a strip of units and adds up its rows in order.

It shares only the activations with cells/lstm.py. Paddle's buffers have no padding, hold the state's activation, and
take the gates in another order, and its c is rounded as `a * i + (old * f)`, where ours is `f * old + (i * a)`.
"""

from typing import NamedTuple

from ctckit.rnn.cells.common import activate, slope
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Kernel, Scores, inline, workers_for
from ctckit.runtime.cpu.memory import is_null, load_first, splat, store_first
from ctckit.runtime.cpu.simd import Vector, fma
from ctckit.runtime.sizes import Job, ceil_div
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_ROWS_A_TASK = 8
_STRIP = 4 * LANES
_NANOSECONDS_A_CELL = 3
_INPUT_GATE, _FORGET_GATE, _OUTPUT_GATE = range(3)  # those that have peepholes


class Step(NamedTuple):
    """The caller's buffers under Paddle's names, and the numbers of the activations."""

    rows: int
    units: int
    gate: int
    candidate: int
    state: int
    gate_value: Scores
    gate_value_stride: int
    state_value: Scores
    state_value_stride: int
    state_active_value: Scores
    state_active_value_stride: int
    output_value: Scores
    output_value_stride: int
    prev_state_value: Scores
    prev_state_value_stride: int
    check_ig: Scores
    check_fg: Scores
    check_og: Scores
    gate_grad: Scores
    gate_grad_stride: int
    state_grad: Scores
    state_grad_stride: int
    output_grad: Scores
    output_grad_stride: int
    prev_state_grad: Scores
    prev_state_grad_stride: int
    check_ig_grad: Scores
    check_fg_grad: Scores
    check_og_grad: Scores


@inline
def _read(buffer: Pointer, offset: int, count: int) -> Vector:
    """Reads `count` lanes at most. A buffer that is absent gives zeros."""
    return load_first(buffer + offset, 0 if is_null(buffer) else count, 0)


@inline
def _read_gates(job: Step, row: int, unit: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Reads a vector of each of the row's blocks: the candidate, and the input, forget and output gates."""
    gates = job.gate_value + (row * job.gate_value_stride + unit)
    block = job.units
    count = job.units - unit
    return (
        _read(gates, 0, count),
        _read(gates, block, count),
        _read(gates, 2 * block, count),
        _read(gates, 3 * block, count),
    )


@Kernel
def single_step_forward(job: Step, task: int, worker: int) -> None:
    """Activates the gates of a few rows in place, and writes their new states and outputs."""
    for row in range(task * _ROWS_A_TASK, min((task + 1) * _ROWS_A_TASK, job.rows)):
        for unit in range(0, job.units, LANES):
            count = job.units - unit
            za, zi, zf, zo = _read_gates(job, row, unit)
            old = _read(job.prev_state_value, row * job.prev_state_value_stride + unit, count)
            a = activate(job.candidate, za)
            i = activate(job.gate, fma(old, _read(job.check_ig, unit, count), zi))
            f = activate(job.gate, fma(old, _read(job.check_fg, unit, count), zf))
            c = fma(a, i, old * f)
            o = activate(job.gate, fma(c, _read(job.check_og, unit, count), zo))
            s = activate(job.state, c)
            for block, value in enumerate((a, i, f, o)):
                store_first(job.gate_value + (row * job.gate_value_stride + block * job.units + unit), count, value)
            store_first(job.state_value + (row * job.state_value_stride + unit), count, c)
            store_first(job.state_active_value + (row * job.state_active_value_stride + unit), count, s)
            store_first(job.output_value + (row * job.output_value_stride + unit), count, o * s)


@Kernel
def single_step_backward(job: Step, task: int, worker: int) -> None:
    """Writes the gradients of a few rows' gates and old states."""
    for row in range(task * _ROWS_A_TASK, min((task + 1) * _ROWS_A_TASK, job.rows)):
        for unit in range(0, job.units, LANES):
            count = job.units - unit
            a, i, f, o = _read_gates(job, row, unit)
            old = _read(job.prev_state_value, row * job.prev_state_value_stride + unit, count)
            s = _read(job.state_active_value, row * job.state_active_value_stride + unit, count)
            dh = _read(job.output_grad, row * job.output_grad_stride + unit, count)
            dc = _read(job.state_grad, row * job.state_grad_stride + unit, count)
            dzo = dh * s * slope(job.gate, o)
            dc = fma(dzo, _read(job.check_og, unit, count), fma(dh * o, slope(job.state, s), dc))
            dza = dc * i * slope(job.candidate, a)
            dzi = dc * a * slope(job.gate, i)
            dzf = dc * old * slope(job.gate, f)
            for block, value in enumerate((dza, dzi, dzf, dzo)):
                store_first(job.gate_grad + (row * job.gate_grad_stride + block * job.units + unit), count, value)
            store_first(job.state_grad + (row * job.state_grad_stride + unit), count, dc)
            if not is_null(job.prev_state_grad):
                d_old = fma(dzi, _read(job.check_ig, unit, count), fma(dzf, _read(job.check_fg, unit, count), dc * f))
                store_first(job.prev_state_grad + (row * job.prev_state_grad_stride + unit), count, d_old)


@Kernel
def single_step_peepholes(job: Step, task: int, worker: int) -> None:
    """Adds to the gradient of one gate's peepholes, in a strip of units."""
    strip, gate = divmod(task, 3)
    if gate == _OUTPUT_GATE:  # which alone looks at the new state
        total = job.check_og_grad
        states = job.state_value
        stride = job.state_value_stride
    else:
        total = job.check_ig_grad if gate == _INPUT_GATE else job.check_fg_grad
        states = job.prev_state_value
        stride = job.prev_state_value_stride
    if is_null(total) or is_null(states):
        return
    for unit in range(strip * _STRIP, min((strip + 1) * _STRIP, job.units), LANES):
        count = job.units - unit
        added = splat(total, 0)
        for row in range(job.rows):
            dz = _read(job.gate_grad, row * job.gate_grad_stride + (gate + 1) * job.units + unit, count)
            added = fma(dz, _read(states, row * stride + unit, count), added)
        store_first(total + unit, count, _read(total, unit, count) + added)


def step(steps: Steps, job: Job, dtype: str, backward: bool) -> None:
    """Writes one step, forwards or backwards, into a plan."""
    workers = workers_for(steps, steps.threads, job["rows"] * job["units"] * _NANOSECONDS_A_CELL)
    cells = single_step_backward if backward else single_step_forward
    cells.launch(steps, dtype, ceil_div(job["rows"], _ROWS_A_TASK), workers, job)
    if backward:
        tasks = job["sums"] * 3 * ceil_div(job["units"], _STRIP)
        single_step_peepholes.launch(steps, dtype, tasks, workers, job)
