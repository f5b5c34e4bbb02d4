"""Launches the LSTM on a GPU: cuBLAS for the large products, and our kernels for the recurrence."""

from collections.abc import Callable
from typing import Any

from ctckit.lstm import cuda_plan
from ctckit.lstm.cuda_plan import THREADS, THROUGH_L2, WITHIN_CLUSTER, Plan
from ctckit.lstm.layer import Activations, Gradients, Layer, Outputs
from ctckit.runtime.arrays import FLOAT_BYTES, View, carve, ceil_div, real_dtype, workspace_bytes
from ctckit.runtime.cuda import Constants, Launch, Matrix, Program

PERSISTENT = Program(__file__, "persistent.cu")
STEPWISE = Program(__file__, "stepwise.cu")
_STEP_THREADS = 128
_MOST_ROWS = 2**30 - 1  # kernels and cuBLAS number the (step, sequence) rows in 32 bits

_UNSET = dict.fromkeys(
    """cells output final_hidden final_cell d_output d_final_hidden d_final_cell dz step_dz sums d_initial_hidden
    d_initial_cell first_group mailboxes step product carried_dc""".split(),
    0,
)


def constants(
    dtype: str, units: int, directions: int, peepholes: bool, activations: Activations
) -> Constants:
    names = "DTYPE", "UNITS", "DIRECTIONS", "PEEPHOLES", "GATE", "CANDIDATE", "STATE", "OUTPUT_GATE"
    return tuple(zip(names, (dtype, units, directions, peepholes, *activations), strict=True))


def _saved_parts(steps: int, sequences: int, units: int, directions: int, dtype: str) -> dict[str, int]:
    cells = steps * sequences * directions * units
    return {"gates": 4 * cells * FLOAT_BYTES[dtype], "cells": cells * FLOAT_BYTES[real_dtype(dtype)]}


def saved_bytes(steps: int, sequences: int, units: int, directions: int, dtype: str) -> int:
    return workspace_bytes(_saved_parts(steps, sequences, units, directions, dtype))


class _Pass:
    """The job of a forward or backward pass, and its recurrence."""

    def __init__(self, layer: Layer, backward: bool) -> None:
        self.layer, self.backward = layer, backward
        self.steps, self.sequences, _, self.units, self.directions = layer.sizes
        if self.steps * self.sequences > _MOST_ROWS:
            raise ValueError(
                f"a batch may have at most {_MOST_ROWS} steps in all, not {self.steps * self.sequences}"
            )
        dtype = layer.x.dtype
        self.gpu: Any = layer.device.gpu
        self.multiply: Callable[..., None] = self.gpu.multiplier(dtype, layer.allow_tf32)
        self.size, self.real = FLOAT_BYTES[dtype], FLOAT_BYTES[real_dtype(dtype)]
        self.states = self.directions * self.sequences * self.units
        peepholes = layer.weights[0].peepholes is not None
        self.constants = constants(dtype, self.units, self.directions, peepholes, layer.activations)
        self.plan = cuda_plan.choose(
            self.gpu, self.sequences, self.units, self.directions, dtype, layer.allow_tf32, backward
        )
        self.saved_parts = _saved_parts(self.steps, self.sequences, self.units, self.directions, dtype)
        addresses, self.owners = layer.device.integers((layer.lengths,))
        self.job = {**_UNSET, **layer.job(), "lengths": addresses[0]}

    def allocate(self, parts: dict[str, int]) -> None:
        """Those parts, and what the recurrence needs."""
        if self.plan is None:
            parts |= {"product": 4 * self.states * self.real, "carried_dc": self.states * self.real}
        elif self.plan.mailbox_bytes:
            parts["mailboxes"] = self._groups(self.plan) * self.plan.mailbox_bytes
        if parts:
            addresses, self.memory = self.layer.device.workspace(parts)
            self.job.update(addresses)

    def by_step(
        self, name: str, direction: int, blocks: int, first_step: int = 0, transposed: bool = False
    ) -> Matrix:
        """One direction's rows of a (T, B, D, blocks * H) buffer."""
        width = blocks * self.units
        offset = (first_step * self.sequences * self.directions + direction) * width
        return Matrix(self.job[name] + offset * self.size, self.directions * width, transposed)

    def by_state(self, name: str, direction: int, blocks: int, size: int, transposed: bool = False) -> Matrix:
        """One direction's rows of a (D, B, blocks * H) buffer whose elements have `size` bytes."""
        width = blocks * self.units
        return Matrix(self.job[name] + direction * self.sequences * width * size, width, transposed)

    def recur(self) -> None:
        if self.plan is not None:
            self._in_one_launch(self.plan)
        elif self.backward:
            for step in reversed(range(self.steps)):
                self._launch_step("step_backward", step)
                self._recurrent_product("step_dz", 4, 1)
            self._launch_step("step_backward", -1)
        else:
            self._launch_step("step_forward", -1)
            for step in range(self.steps):
                self._recurrent_product("final_hidden", 1, 4)
                self._launch_step("step_forward", step)

    def _groups(self, plan: Plan) -> int:
        return self.directions * ceil_div(self.sequences, plan.sequences)

    def _in_one_launch(self, plan: Plan) -> None:
        """Or in a few, when blocks that poll one another would not all be resident."""
        groups, polled = self._groups(plan), plan.exchange == THROUGH_L2
        at_once = plan.resident_groups(self.gpu) if polled else groups
        if polled:
            self.gpu.clear(self.job["mailboxes"], groups * plan.mailbox_bytes)
        variant, shared_bytes = self.constants + plan.constants, plan.shared_bytes
        cluster = plan.blocks if plan.exchange == WITHIN_CLUSTER else 1
        for first in range(0, groups, at_once):
            self.job["first_group"] = first
            shape = Launch(min(at_once, groups - first) * plan.blocks, THREADS, shared_bytes, cluster, polled)
            self.gpu.launch(PERSISTENT, variant, "recurrence", shape, PERSISTENT.pack(self.job))

    def _launch_step(self, kernel: str, step: int) -> None:
        self.job["step"] = step
        shape = Launch(ceil_div(self.states, _STEP_THREADS), _STEP_THREADS)
        self.gpu.launch(STEPWISE, self.constants, kernel, shape, STEPWISE.pack(self.job))

    def _recurrent_product(self, operand: str, operand_blocks: int, result_blocks: int) -> None:
        sizes = self.sequences, result_blocks * self.units, operand_blocks * self.units
        for direction, weights in enumerate(self.layer.weights):
            result = self.by_state("product", direction, result_blocks, self.real)
            left = self.by_state(operand, direction, operand_blocks, self.size)
            self.multiply(
                result, left, Matrix(weights.hidden.address, self.units, not self.backward), sizes, wide=True
            )


def forward(layer: Layer, outputs: Outputs, saved: View | None) -> None:
    run = _Pass(layer, backward=False)
    steps, sequences, inputs, units, _ = layer.sizes
    run.allocate({"gates": run.saved_parts["gates"]} if saved is None else {})
    run.job |= outputs.job() | ({} if saved is None else carve(saved.address, run.saved_parts))
    for direction, weights in enumerate(layer.weights if steps else []):
        x, transposed = Matrix(layer.x.address, inputs), Matrix(weights.input.address, inputs, True)
        run.multiply(
            run.by_step("gates", direction, 4), x, transposed, (steps * sequences, 4 * units, inputs)
        )
    run.recur()


def backward(layer: Layer, output: View, saved: View, upstream: Outputs, gradients: Gradients) -> None:
    run = _Pass(layer, backward=True)
    steps, sequences, inputs, units, _ = layer.sizes
    wants_step_dz = run.plan is None or layer.initial_hidden is not None
    run.allocate(
        {"dz": run.saved_parts["gates"]} | ({"step_dz": 4 * run.states * run.size} if wants_step_dz else {})
    )
    run.job |= (
        upstream.job("d_")
        | gradients.job()
        | carve(saved.address, run.saved_parts)
        | {"output": output.address}
    )
    run.recur()
    for direction, weights in enumerate(layer.weights if gradients.x is not None else []):
        dx, dz = Matrix(run.job["dx"], inputs), run.by_step("dz", direction, 4)
        sizes = steps * sequences, inputs, 4 * units
        run.multiply(dx, dz, Matrix(weights.input.address, inputs), sizes, add=direction > 0)
    if gradients.input_weights is not None:
        _weight_gradients(run)


def _weight_gradients(run: _Pass) -> None:
    layer, job = run.layer, run.job
    steps, sequences, inputs, units, directions = layer.sizes
    gates = 4 * units
    if steps > 0:
        dz, x = run.by_step("dz", 0, 4, transposed=True), Matrix(layer.x.address, inputs)
        run.multiply(
            Matrix(job["d_input_weights"], inputs), dz, x, (directions * gates, inputs, steps * sequences)
        )
    else:
        run.gpu.clear(job["d_input_weights"], directions * gates * inputs * run.size)
    if steps <= 1:
        run.gpu.clear(job["d_hidden_weights"], directions * gates * units * run.size)
    for direction in range(directions):
        result = Matrix(job["d_hidden_weights"] + direction * gates * units * run.size, units)
        # A step starts from its neighbour's output. At the edge of the padding one of the two factors is 0.
        backwards = int(direction == 1 or layer.reverse)
        if steps > 1:
            dz, previous = (
                run.by_step("dz", direction, 4, 1 - backwards, True),
                run.by_step("output", direction, 1, backwards),
            )
            run.multiply(result, dz, previous, (gates, units, (steps - 1) * sequences))
        if steps > 0 and layer.initial_hidden is not None:
            dz = run.by_state("step_dz", direction, 4, run.size, True)
            initial = run.by_state("initial_hidden", direction, 1, run.size)
            run.multiply(result, dz, initial, (gates, units, sequences), add=True)
