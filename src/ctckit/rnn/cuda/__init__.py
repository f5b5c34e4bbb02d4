"""Launches a layer on a GPU: cuBLAS for the large products, and our kernels for the recurrence."""

from ctckit.rnn.cuda import division
from ctckit.rnn.cuda.division import THREADS, THROUGH_L2, WITHIN_CLUSTER, Division
from ctckit.rnn.layer import DIRECTION_PREFIXES, SUMMED_ROWS, Activations, Layer, Wanted
from ctckit.runtime.arrays import FLOAT_BYTES, Array, real_dtype
from ctckit.runtime.cuda.cublas import Matrix, Products
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Int, Job, carve, ceil_div, room_for, smaller, where
from ctckit.runtime.steps import Steps
from ctckit.sequence import cuda as sequence
from ctckit.sequence.modes import MASK

PERSISTENT = Program(__file__, "persistent.cu")
STEPWISE = Program(__file__, "stepwise.cu")
TOTALS = Program(__file__, "totals.cu")
_STEP_THREADS, _TOTALS_THREADS = 128, 256
Tier = tuple[Division | None, int]  # how the layer is divided, and how many of its groups fit at once
STEPWISE_TIER: Tier = None, 0


def constants(dtype: str, units: int, directions: int, peepholes: bool, activations: Activations) -> Constants:
    names = "DTYPE", "UNITS", "DIRECTIONS", "PEEPHOLES", "GATE", "CANDIDATE", "STATE", "OUTPUT_GATE"
    return tuple(zip(names, (dtype, units, directions, peepholes, *activations), strict=True))


def choose_tier(gpu: Gpu, layer: Layer, sequences: int, backward: bool) -> Tier:
    tf32 = layer.dtype == "float32" and bool(layer.settings.allow_tf32)
    return division.choose(gpu, sequences, layer.units, layer.directions, layer.dtype, tf32, backward)


def _saved_parts(job: Job, layer: Layer) -> dict[str, Int]:
    cells = job["steps"] * job["sequences"] * (layer.directions * layer.units)
    return {"cells": cells * FLOAT_BYTES[real_dtype(layer.dtype)], "gates": cells * (4 * FLOAT_BYTES[layer.dtype])}


def saved_bytes(job: Job, layer: Layer) -> Int:
    return room_for(_saved_parts(job, layer))


def starting_cells(layer: Layer, saved: Array, steps: int, sequences: int) -> Array:
    """(T, B, H). `saved` is of one direction, viewed as reals."""
    return saved[: steps * sequences * layer.units].reshape(steps, sequences, layer.units)


class _Pass:
    def __init__(self, steps: Steps, gpu: Gpu, job: Job, layer: Layer, tier: Tier) -> None:
        self.steps, self.gpu, self.layer, (self.division, self.resident_groups) = steps, gpu, layer, tier
        self.job = {**job, "reverse": layer.settings.reverse}
        self.multiply = Products(steps, gpu, job["blas"], layer.dtype, bool(layer.settings.allow_tf32)).multiply
        self.size, self.real = FLOAT_BYTES[layer.dtype], FLOAT_BYTES[real_dtype(layer.dtype)]
        self.rows, self.states = job["steps"] * job["sequences"], layer.directions * layer.units * job["sequences"]
        self.saved = _saved_parts(job, layer)
        self.constants = constants(
            layer.dtype, layer.units, layer.directions, layer.peepholes, layer.settings.activations
        )
        if self.division is None:
            self.job |= steps.scratch({"product": 4 * self.states * self.real, "carried": self.states * self.real})

    def by_step(self, name: str, direction: int, blocks: int, first_step: int = 0, transposed: bool = False) -> Matrix:
        """One direction's rows of a (T, B, D, blocks * H) buffer."""
        width, directions = blocks * self.layer.units, self.layer.directions
        offset = (first_step * self.job["sequences"] * directions + direction) * width
        return Matrix(self.job[name] + offset * self.size, directions * width, transposed)

    def by_state(self, name: str, direction: int, blocks: int, size: int, transposed: bool = False) -> Matrix:
        """One direction's rows of a (D, B, blocks * H) buffer whose elements have `size` bytes."""
        width = blocks * self.layer.units
        return Matrix(self.job[name] + direction * self.job["sequences"] * width * size, width, transposed)

    def weights(self, name: str, direction: int, columns: int, transposed: bool) -> Matrix:
        return Matrix(self.job[DIRECTION_PREFIXES[direction] + name], columns, transposed)

    def in_one_launch(self, divided: Division) -> None:
        """Or in a few, when blocks that poll one another would not all be resident."""
        groups = self.layer.directions * ceil_div(self.job["sequences"], divided.sequences)
        polled, cluster = divided.exchange == THROUGH_L2, divided.blocks if divided.exchange == WITHIN_CLUSTER else 1
        if polled:
            self.job |= self.steps.scratch({"mailboxes": groups * divided.mailbox_bytes})
            self.gpu.clear(self.steps, self.job["mailboxes"], groups * divided.mailbox_bytes)
        at_once = self.resident_groups if polled else groups
        with self.steps.repeat(ceil_div(groups, at_once)) as wave:
            blocks = smaller(at_once, groups - wave * at_once) * divided.blocks
            launch = Launch("recurrence", blocks, THREADS, divided.shared_bytes, cluster, polled)
            job = self.job | {"first_group": wave * at_once}
            self.gpu.launch(self.steps, PERSISTENT, self.constants + divided.constants, job, launch)

    def launch_step(self, kernel: str, step: Int) -> None:
        launch = Launch(kernel, ceil_div(self.states, _STEP_THREADS), _STEP_THREADS)
        self.gpu.launch(self.steps, STEPWISE, self.constants, self.job | {"step": step}, launch)

    def recurrent_product(self, operand: str, operand_blocks: int, result_blocks: int) -> None:
        units = self.layer.units
        for direction in range(self.layer.directions):
            result = self.by_state("product", direction, result_blocks, self.real)
            left = self.by_state(operand, direction, operand_blocks, self.size)
            right = self.weights("hidden_weights", direction, units, transposed=result_blocks > operand_blocks)
            sizes = self.job["sequences"], result_blocks * units, operand_blocks * units
            self.multiply(result, left, right, sizes, wide=True)

    def copy_x_masked(self, destination: Int) -> None:
        """With zeros for the padding."""
        row = self.layer.width * self.size
        job = self.job | {"source": self.job["x"], "result": destination, "result_steps": self.job["steps"]}
        for side in ("source", "result"):
            job |= {f"{side}_step_stride": row * job["sequences"], f"{side}_sequence_stride": row}
        sequence.move(self.steps, self.gpu, job | {"row_size": row, "mode": MASK, "in_place": 0})


class Forward(_Pass):
    def write(self, saves: bool) -> None:
        job, inputs = self.job, self.layer.inputs
        job |= carve(job["saved"], self.saved) if saves else self.steps.scratch({"gates": self.saved["gates"]})
        if self.layer.is_projected:
            self.copy_x_masked(job["gates"])
        for direction in range(self.layer.directions):
            gates, weights = self.by_step("gates", direction, 4), self.weights("input_weights", direction, inputs, True)
            self.multiply(gates, Matrix(job["x"], inputs), weights, (self.rows, 4 * self.layer.units, inputs))
        if self.division is not None:
            return self.in_one_launch(self.division)
        self.launch_step("step_forward", -1)
        with self.steps.repeat(job["steps"]) as step:
            self.recurrent_product("final_hidden", 1, 4)
            self.launch_step("step_forward", step)


class Backward(_Pass):
    def write(self, wanted: Wanted) -> None:
        job, layer, dz_is_dx = self.job, self.layer, wanted.x and self.layer.is_projected
        job |= carve(job["saved"], self.saved) | self.steps.scratch({"sums": SUMMED_ROWS * self.states * self.real})
        job |= {"dz": job["dx"]} if dz_is_dx else self.steps.scratch({"dz": self.saved["gates"]})
        job |= self.steps.scratch({"step_dz": 4 * self.states * self.size})
        if self.division is not None:
            job["step_dz"] *= job["initial_hidden"] > 0
            self.in_one_launch(self.division)
        else:
            with self.steps.repeat(job["steps"]) as turn:
                self.launch_step("step_backward", job["steps"] - 1 - turn)
                self.recurrent_product("step_dz", 4, 1)
            self.launch_step("step_backward", -1)
        if wanted.parameters:
            self._weight_gradients(wanted.x)
        for direction in range(layer.directions if wanted.x else 0):
            dz, weights = (
                self.by_step("dz", direction, 4),
                self.weights("input_weights", direction, layer.inputs, False),
            )
            sizes = self.rows, layer.inputs, 4 * layer.units
            self.multiply(Matrix(job["dx"], layer.inputs), dz, weights, sizes, add=direction > 0)

    def _weight_gradients(self, has_dx: bool) -> None:
        job, inputs, units, directions = self.job, self.layer.inputs, self.layer.units, self.layer.directions
        gates, is_ragged = 4 * units, job["ragged"]
        with self.steps.when(job["steps"] < 2):  # some of the sums below then have no terms
            self.gpu.clear(self.steps, job["d_parameters"], job["d_vectors"] - job["d_parameters"])
        if inputs:
            # cuBLAS reads the padding, where 0 times NaN would spoil the sum. dx is not written yet, so it has room.
            masked = job["dx"] if has_dx else self.steps.scratch({"x": is_ragged * self.rows * inputs * self.size})["x"]
            with self.steps.when(is_ragged):
                self.copy_x_masked(masked)
            dz, x = self.by_step("dz", 0, 4, transposed=True), Matrix(where(is_ragged, masked, job["x"]), inputs)
            self.multiply(Matrix(job["d_input_weights"], inputs), dz, x, (directions * gates, inputs, self.rows))
        for direction in range(directions):
            result = Matrix(job[f"d_{DIRECTION_PREFIXES[direction]}hidden_weights"], units)
            # A step starts from its neighbour's output. At the edge of the padding one of the two factors is 0.
            backwards = int(direction == 1 or self.layer.settings.reverse)
            dz = self.by_step("dz", direction, 4, 1 - backwards, True)
            previous = self.by_step("output", direction, 1, backwards)
            self.multiply(result, dz, previous, (gates, units, self.rows - job["sequences"]))
            with self.steps.when((job["steps"] > 0) * (job["initial_hidden"] > 0)):
                dz = self.by_state("step_dz", direction, 4, self.size, True)
                initial = self.by_state("initial_hidden", direction, 1, self.size)
                self.multiply(result, dz, initial, (gates, units, job["sequences"]), add=True)
        blocks = ceil_div(directions * SUMMED_ROWS * units, WARP)
        self.gpu.launch(
            self.steps, TOTALS, self.constants, job, Launch("add_up", blocks, _TOTALS_THREADS, 8 * _TOTALS_THREADS)
        )
