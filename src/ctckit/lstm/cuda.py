"""Launches the LSTM on a GPU: cuBLAS for the large products, and our kernels for the recurrence."""

import math
from typing import Any

import numpy as np

from ctckit.lstm import cuda_plan
from ctckit.lstm.cuda_plan import THREADS, THROUGH_L2, WITHIN_CLUSTER, Plan
from ctckit.lstm.layer import SUMS, Activations, Layer
from ctckit.runtime.arrays import FLOAT_BYTES, Array, View, carve, ceil_div, real_dtype, workspace_bytes
from ctckit.runtime.cuda import WARP, Constants, Launch, Matrix, Program
from ctckit.sequence import dispatch as sequence

PERSISTENT = Program(__file__, "persistent.cu")
STEPWISE = Program(__file__, "stepwise.cu")
TOTALS = Program(__file__, "totals.cu")
_STEP_THREADS, _TOTALS_THREADS = 128, 256
_MOST_ROWS = 2**30 - 1  # kernels and cuBLAS number the (step, sequence, direction) rows in 32 bits
_DIRECTIONS = "", "second_"


def constants(dtype: str, units: int, directions: int, peepholes: bool, activations: Activations) -> Constants:
    names = "DTYPE", "UNITS", "DIRECTIONS", "PEEPHOLES", "GATE", "CANDIDATE", "STATE", "OUTPUT_GATE"
    return tuple(zip(names, (dtype, units, directions, peepholes, *activations), strict=True))


def _saved_parts(steps: int, sequences: int, units: int, directions: int, dtype: str) -> dict[str, int]:
    cells = steps * sequences * directions * units
    return {"gates": 4 * cells * FLOAT_BYTES[dtype], "cells": cells * FLOAT_BYTES[real_dtype(dtype)]}


def saved_bytes(steps: int, sequences: int, units: int, directions: int, dtype: str) -> int:
    return workspace_bytes(_saved_parts(steps, sequences, units, directions, dtype))


def starting_cells(layer: Layer, saved: Array, steps: np.ndarray, sequences: np.ndarray) -> Array:
    """The cell state that each of those steps began with. `saved` is of one direction, viewed as reals."""
    shape = *layer.sizes[:2], layer.sizes[3]
    first = carve(0, _saved_parts(*shape, 1, layer.dtype))["cells"] // saved.itemsize
    return saved[first : first + math.prod(shape)].reshape(shape)[steps, sequences]


class _Pass:
    """The job of a forward or backward pass, and its recurrence."""

    def __init__(self, layer: Layer, buffers: dict[str, int], backward: bool) -> None:
        steps, sequences, _, units, directions = layer.sizes
        if steps * sequences > _MOST_ROWS:
            raise ValueError(f"a batch may have at most {_MOST_ROWS} steps in all, not {steps * sequences}")
        dtype = layer.dtype
        gpu: Any = layer.device.gpu
        self.layer, self.backward, self.gpu = layer, backward, gpu
        self.steps, self.sequences, self.units, self.directions = steps, sequences, units, directions
        self.multiply = gpu.multiplier(dtype, layer.allow_tf32)
        self.size, self.real = FLOAT_BYTES[dtype], FLOAT_BYTES[real_dtype(dtype)]
        self.states = directions * sequences * units
        self.constants = constants(dtype, units, directions, buffers["peepholes"] != 0, layer.activations)
        self.plan, self.resident_groups = cuda_plan.choose(
            gpu, sequences, units, directions, dtype, layer.allow_tf32, backward
        )
        saved_parts = _saved_parts(steps, sequences, units, directions, dtype)
        self.gate_bytes = saved_parts["gates"]
        self.job = PERSISTENT.blank_job | buffers
        self.job.update(steps=steps, sequences=sequences, reverse=layer.reverse)
        if layer.lengths is not None:
            (self.job["lengths"],), self.owners = layer.device.integers((layer.lengths,))
        if buffers["saved"]:
            self.job.update(carve(buffers["saved"], saved_parts))

    def allocate(self, parts: dict[str, int]) -> None:
        """Those parts, and what the recurrence needs."""
        if self.plan is None:
            parts |= {"product": 4 * self.states * self.real, "carried": self.states * self.real}
        elif self.plan.exchange == THROUGH_L2:
            parts["mailboxes"] = self._groups(self.plan) * self.plan.mailbox_bytes
        if parts:
            addresses, self.memory = self.layer.device.workspace(parts)
            self.job.update(addresses)

    def by_step(self, name: str, direction: int, blocks: int, first_step: int = 0, transposed: bool = False) -> Matrix:
        """One direction's rows of a (T, B, D, blocks * H) buffer."""
        width = blocks * self.units
        offset = (first_step * self.sequences * self.directions + direction) * width
        return self.job[name] + offset * self.size, self.directions * width, transposed

    def by_state(self, name: str, direction: int, blocks: int, size: int, transposed: bool = False) -> Matrix:
        """One direction's rows of a (D, B, blocks * H) buffer whose elements have `size` bytes."""
        width = blocks * self.units
        return self.job[name] + direction * self.sequences * width * size, width, transposed

    def weights(self, name: str, direction: int, columns: int) -> Matrix:
        """As the right operand: transposed for the forward pass, and as they are for the backward pass."""
        return self.job[_DIRECTIONS[direction] + name], columns, not self.backward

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
        at_once = self.resident_groups if polled else groups
        if polled:
            self.gpu.clear(self.job["mailboxes"], groups * plan.mailbox_bytes)
        cluster = plan.blocks if plan.exchange == WITHIN_CLUSTER else 1
        for first in range(0, groups, at_once):
            self.job["first_group"] = first
            blocks = min(at_once, groups - first) * plan.blocks
            launch = Launch("recurrence", blocks, THREADS, plan.shared_bytes, cluster, polled)
            self.gpu.launch(PERSISTENT, self.constants + plan.constants, PERSISTENT.pack(self.job), launch)

    def _launch_step(self, kernel: str, step: int) -> None:
        self.job["step"] = step
        launch = Launch(kernel, ceil_div(self.states, _STEP_THREADS), _STEP_THREADS)
        self.gpu.launch(STEPWISE, self.constants, STEPWISE.pack(self.job), launch)

    def _recurrent_product(self, operand: str, operand_blocks: int, result_blocks: int) -> None:
        sizes = self.sequences, result_blocks * self.units, operand_blocks * self.units
        for direction in range(self.directions):
            result = self.by_state("product", direction, result_blocks, self.real)
            left = self.by_state(operand, direction, operand_blocks, self.size)
            self.multiply(result, left, self.weights("hidden_weights", direction, self.units), sizes, wide=True)


def forward(layer: Layer, buffers: dict[str, int]) -> None:
    run = _Pass(layer, buffers, backward=False)
    steps, sequences, inputs, units, directions = layer.sizes
    run.allocate({} if buffers["saved"] else {"gates": run.gate_bytes})
    if buffers["projected"]:
        _copy_masked(run, buffers["projected"], run.job["gates"], 4 * units)
    for direction in range(directions if steps and inputs else 0):
        gates, weights = run.by_step("gates", direction, 4), run.weights("input_weights", direction, inputs)
        run.multiply(gates, (buffers["x"], inputs, False), weights, (steps * sequences, 4 * units, inputs))
    run.recur()


def backward(layer: Layer, buffers: dict[str, int]) -> None:
    run = _Pass(layer, buffers, backward=True)
    steps, sequences, inputs, units, directions = layer.sizes
    parts = {"sums": SUMS * run.states * run.real}
    if buffers["d_projected"]:
        run.job["dz"] = buffers["d_projected"]
    else:
        parts["dz"] = run.gate_bytes
    if run.plan is None or buffers["initial_hidden"]:
        parts["step_dz"] = 4 * run.states * run.size
    if layer.lengths is not None and buffers["d_vectors"] and not buffers["dx"]:
        parts["masked_x"] = steps * sequences * inputs * run.size
    run.allocate(parts)
    run.recur()
    if buffers["d_vectors"]:
        if inputs:
            _input_weight_gradients(run)
        _hidden_weight_gradients(run)
        launch = Launch("add_up", ceil_div(directions * SUMS * units, WARP), _TOTALS_THREADS, 8 * _TOTALS_THREADS)
        run.gpu.launch(TOTALS, run.constants, TOTALS.pack(run.job), launch)
    for direction in range(directions if buffers["dx"] else 0):
        dz, weights = run.by_step("dz", direction, 4), run.weights("input_weights", direction, inputs)
        run.multiply((buffers["dx"], inputs, False), dz, weights, (steps * sequences, inputs, 4 * units), direction > 0)


def _copy_masked(run: _Pass, source: int, destination: int, width: int) -> None:
    """Between dense (T, B, width) buffers, with zeros for the padding."""
    layout = (run.steps, run.sequences, width), (run.sequences * width, width, 1), run.layer.dtype, None
    views = View(source, *layout), View(destination, *layout)
    sequence.launch(run.layer.device, *views, run.layer.lengths, sequence.MASK, (run.size, 0), run.steps)


def _input_weight_gradients(run: _Pass) -> None:
    layer, job = run.layer, run.job
    steps, sequences, inputs, units, directions = layer.sizes
    if steps == 0:
        run.gpu.clear(job["d_input_weights"], directions * 4 * units * inputs * run.size)
        return
    x = job["x"]
    if layer.lengths is not None:
        # cuBLAS reads the padding, where 0 times NaN would spoil the sum. dx is not written yet, so it has room.
        x = job["dx"] or job["masked_x"]
        _copy_masked(run, job["x"], x, inputs)
    dz, sizes = run.by_step("dz", 0, 4, transposed=True), (directions * 4 * units, inputs, steps * sequences)
    run.multiply((job["d_input_weights"], inputs, False), dz, (x, inputs, False), sizes)


def _hidden_weight_gradients(run: _Pass) -> None:
    steps, sequences, _, units, directions = run.layer.sizes
    gates = 4 * units
    if steps <= 1:
        run.gpu.clear(run.job["d_hidden_weights"], directions * gates * units * run.size)
    for direction in range(directions):
        result = run.job["d_hidden_weights"] + direction * gates * units * run.size, units, False
        # A step starts from its neighbour's output. At the edge of the padding one of the two factors is 0.
        backwards = int(direction == 1 or run.layer.reverse)
        if steps > 1:
            dz = run.by_step("dz", direction, 4, 1 - backwards, True)
            previous = run.by_step("output", direction, 1, backwards)
            run.multiply(result, dz, previous, (gates, units, (steps - 1) * sequences))
        if steps > 0 and run.job["initial_hidden"]:
            dz = run.by_state("step_dz", direction, 4, run.size, True)
            initial = run.by_state("initial_hidden", direction, 1, run.size)
            run.multiply(result, dz, initial, (gates, units, sequences), add=True)
