"""Launches a layer on a GPU: cuBLAS for the large products, and our kernels for the recurrence."""

import functools

from ctckit.rnn.cuda import costs, wide
from ctckit.rnn.cuda.division import THREADS, THROUGH_L2, WITHIN_CLUSTER, Division
from ctckit.rnn.cuda.tiers import Tier
from ctckit.rnn.cuda.wide import WideDivision
from ctckit.rnn.layer import DIRECTION_PREFIXES, SAVED_GATES, Cell, Layer, Settings, Wanted
from ctckit.runtime.arrays import FLOAT_BYTES, Array, Matrix, real_dtype
from ctckit.runtime.cuda.cublas import Products
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Int, Job, carve, ceil_div, larger, room_for, round_up, smaller, where
from ctckit.runtime.steps import Steps
from ctckit.sequence import cuda as sequence
from ctckit.sequence.modes import MASK

_ALIGNED_HALVES = 8
_STEP_THREADS = 128
_TOTALS_THREADS = 256
_ONE_STEP_SEQUENCES = 8


@functools.cache
def program(name: str, cell: Cell) -> Program:
    return Program(__file__, f"{name}.cu", CELL_FILE=f"rnn/cells/{cell.name}.cuh")


def constants(dtype: str, units: int, directions: int, peepholes: bool, settings: Settings) -> Constants:
    named = {"dtype": dtype, "units": units, "directions": directions, "peepholes": peepholes}
    named["resets"] = settings.has_resets
    named |= settings.activations._asdict() | dict(zip(Cell._fields[1:], settings.cell[1:], strict=True))
    return tuple((name.upper(), value) for name, value in named.items())


def resident_program(layer: Layer, division: Division | WideDivision) -> tuple[Program, Constants]:
    """Returns the program that runs the whole recurrence with that division."""
    of_layer = constants(layer.dtype, layer.units, layer.directions, layer.peepholes, layer.settings)
    name = "wide" if isinstance(division, WideDivision) else "persistent"
    return program(name, layer.cell), of_layer + division.constants


def _saved_parts(job: Job, layer: Layer) -> dict[str, Int]:
    states = job["sequences"] * (layer.directions * layer.units)
    size = FLOAT_BYTES[layer.dtype]
    cells = job["steps"] * states
    parts = {"cells": cells * FLOAT_BYTES[real_dtype(layer.dtype)], "gates": cells * (SAVED_GATES * size)}
    return parts | ({"unprojected": cells * size} if layer.projection else {})


def saved_bytes(job: Job, layer: Layer) -> Int:
    return room_for(_saved_parts(job, layer))


def starting_cells(layer: Layer, saved: Array, steps: int, sequences: int) -> Array:
    """Returns the cell state that each step began with, as (T, B, H). `saved` is of one direction, viewed as reals."""
    return saved[: steps * sequences * layer.units].reshape(steps, sequences, layer.units)


class _Pass:
    def __init__(self, steps: Steps, gpu: Gpu, job: Job, layer: Layer, tier: Tier) -> None:
        self.steps = steps
        self.gpu = gpu
        self.layer = layer
        self.tier = tier
        self.job = {**job, "reverse": layer.settings.reverse}
        self.products = Products(steps, gpu, job["blas"], layer.dtype, tier.tf32)
        self.multiply = self.products.multiply
        self.multiply_each = functools.partial(self.multiply, batch=layer.directions)
        self.size = FLOAT_BYTES[layer.dtype]
        self.real = FLOAT_BYTES[real_dtype(layer.dtype)]
        self.rows = job["steps"] * job["sequences"]
        self.states = layer.directions * layer.units * job["sequences"]
        self.saved = _saved_parts(job, layer)
        self.constants = constants(layer.dtype, layer.units, layer.directions, layer.peepholes, layer.settings)

    def scratch(self, size: Int) -> Int:
        return self.steps.scratch({"": size})[""]

    def launch(self, name: str, job: Job, launch: Launch) -> None:
        self.gpu.launch(self.steps, program(name, self.layer.cell), self.constants, job, launch)

    def by_step(self, address: Int, width: int, direction: int = 0, first_step: int = 0) -> Matrix:
        """Returns one direction's rows of a (T, B, D, width) buffer; in a batched product, each direction's."""
        offset = (first_step * self.job["sequences"] * self.layer.directions + direction) * width
        return Matrix(address + offset * self.size, self.layer.directions * width, batch_stride=width)

    def by_state(self, address: Int, width: int) -> Matrix:
        """Returns each direction's rows of a (D, B, width) buffer."""
        return Matrix(address, width, batch_stride=self.job["sequences"] * width)

    def weights(self, kind: str) -> Matrix:
        """Returns the weights. Those of two directions are copied end to end, so that one product serves both."""
        rows, columns = self.layer.parameters()[kind]
        address = self.job[kind]
        if self.layer.directions == 2 and rows * columns:
            size = rows * columns * self.size
            apart = self.job[DIRECTION_PREFIXES[1] + kind] - address
            job = {"steps": 2, "sequences": 1, "source": address, "source_step_stride": apart}
            address = self.scratch(2 * size)
            self._copy(job, address, size)
        return Matrix(address, columns, batch_stride=rows * columns)

    def copy_x_masked(self, destination: Int) -> None:
        """Copies x, with zeros for the padding."""
        row = self.layer.width * self.size
        job = self.job
        self._copy(job | {"source": job["x"], "source_step_stride": row * job["sequences"]}, destination, row)

    def _copy(self, source: Job, destination: Int, row: int) -> None:
        job = {**source, "result": destination, "result_steps": source["steps"], "row_size": row}
        job |= {"result_step_stride": row * job["sequences"], "result_sequence_stride": row}
        sequence.move(self.steps, self.gpu, job | {"source_sequence_stride": row, "mode": MASK, "in_place": 0})

    def recur(self) -> None:
        """A few steps do not repay loading the weights onto the chip."""
        division = self.tier.division
        few = self.job["steps"] < self.tier.least_steps
        if division is None or self.tier.least_steps:
            with self.steps.when(1 if division is None else few), self.steps.temporarily():
                # With no steps, a launch still passes the states on.
                self.stepwise(larger(self.job["steps"] + bool(self.layer.projection), 1))
        if division is not None:
            with self.steps.when(1 - few), self.steps.temporarily():
                if isinstance(division, WideDivision):
                    self._by_warpgroups(division)
                else:
                    self._in_one_launch(division)

    def stepwise(self, count: Int) -> None:
        raise NotImplementedError

    def launch_step(self, kernel: str, job: Job) -> None:
        self.launch("stepwise", job, Launch(kernel, ceil_div(self.states, _STEP_THREADS), _STEP_THREADS))

    def _in_one_launch(self, divided: Division) -> None:
        """Runs the recurrence in one launch, or in a few if blocks that poll one another would not all be resident."""
        groups = self.layer.directions * ceil_div(self.job["sequences"], divided.sequences)
        polled = divided.exchange == THROUGH_L2
        cluster = divided.blocks if divided.exchange == WITHIN_CLUSTER else 1
        parts = {"mailboxes": groups * divided.mailbox_bytes, "streams": self.layer.directions * divided.stream_bytes}
        job = self.job | self.steps.scratch(parts)
        self.gpu.clear(self.steps, job["mailboxes"], parts["mailboxes"])
        at_once = divided.resident_groups(self.gpu) if polled else groups
        with self.steps.repeat(ceil_div(groups, at_once)) as wave:
            blocks = smaller(at_once, groups - wave * at_once) * divided.blocks
            launch = Launch("recurrence", blocks, THREADS, divided.shared_bytes, cluster, polled)
            job["first_group"] = wave * at_once
            self.gpu.launch(self.steps, *resident_program(self.layer, divided), job, launch)

    def _by_warpgroups(self, divided: WideDivision) -> None:
        """Launches wide.cu, once for as many groups as are resident together."""
        groups = self.layer.directions * ceil_div(self.job["sequences"], divided.sequences)
        at_once = divided.resident_groups
        tiles = smaller(groups, at_once) * divided.tiles
        parts = {name: tiles * size for name, size in divided.tile_parts.items()}
        job = self.job | self.steps.scratch(parts)
        job |= {f"{prefix}projection_weights": job[f"{prefix}projection"] for prefix in DIRECTION_PREFIXES}
        operands = ("state_operands", divided.state_width), ("wide_operands", divided.wide_width)
        matrices = [(Matrix(job[name], width), 2 * wide.SIDE * tiles, width) for name, width in operands]
        maps = self.gpu.tensor_maps(self.steps, wide.SIDE, *matrices)
        with self.steps.repeat(ceil_div(groups, at_once)) as wave:
            self.gpu.clear(self.steps, job["counters"], parts["counters"])
            blocks = smaller(at_once, groups - wave * at_once) * divided.blocks
            launch = Launch("wide_recurrence", blocks, divided.threads, divided.shared_bytes, cooperative=True)
            job["first_group"] = wave * at_once
            self.gpu.launch(self.steps, *resident_program(self.layer, divided), job, launch, maps=maps)

    def multiply_by_width(
        self, result: Matrix, left: Matrix, right: Matrix, sizes: tuple[Int, Int, Int], add: Int = 0
    ) -> None:
        """Multiplies where the right operand's rows are as long as the layer's input or its h.

        cuBLAS takes four times as long on rows of halves that are no multiple of 16 bytes, so large ones are padded.
        """
        rows, columns, depth = sizes
        height, width = (columns, depth) if right.transposed else (depth, columns)
        assert isinstance(width, int)
        if self.size > 2 or width % _ALIGNED_HALVES == 0 or self.layer.gates % _ALIGNED_HALVES:
            self.multiply(result, left, right, sizes, add=add)
            return
        is_large = rows * columns * depth > costs.LEAST_PADDED_MULTIPLIES
        padded = round_up(width, _ALIGNED_HALVES)
        with self.steps.when(1 - is_large):
            self.multiply(result, left, right, sizes, add=add)
        with self.steps.when(is_large), self.steps.temporarily():
            wider_right, other = (
                Matrix(self.scratch(is_large * count * (2 * padded)), padded) for count in (height, rows)
            )
            self._copy_rows(wider_right, right, height, width, padded)
            if right.transposed:
                self._copy_rows(other, left, rows, width, padded)
                self.multiply(result, other, wider_right.T, (rows, columns, padded), add=add)
            else:
                self._copy_rows(other, result, rows * add, width, padded)
                self.multiply(other, left, wider_right, (rows, padded, depth), add=add)
                self._copy_rows(result, other, rows, width, width)

    def _copy_rows(self, copy: Matrix, source: Matrix, rows: Int, columns: int, copy_columns: int) -> None:
        job = {"source": source.address, "source_stride": source.row_stride, "rows": rows, "columns": columns}
        job |= {"copy": copy.address, "copy_stride": copy.row_stride, "copy_columns": copy_columns}
        self.launch("totals", job, Launch("copy_rows", ceil_div(rows * WARP, _TOTALS_THREADS), _TOTALS_THREADS))


class Forward(_Pass):
    def write(self, saves: bool) -> None:
        job, layer = self.job, self.layer
        if saves:
            job |= carve(job["saved"], self.saved)
        if self.tier.one_step:
            warps = layer.directions * layer.units * ceil_div(job["sequences"], _ONE_STEP_SEQUENCES)
            launch = Launch("one_step", ceil_div(warps * WARP, _STEP_THREADS), _STEP_THREADS)
            return self.launch("one_step", job | {"inputs": layer.inputs}, launch)
        if not saves:
            job |= self.steps.scratch({name: size for name, size in self.saved.items() if name != "cells"})
        if layer.takes_gates:
            self.copy_x_masked(job["gates"])
        with self.steps.temporarily():
            x = Matrix(job["x"], layer.inputs)
            weights = self.weights("input_weights")
            # One product serves both directions, unless their rows have room to spare between them.
            batch = 1 if layer.cell.gates == SAVED_GATES else layer.directions
            sizes = self.rows, layer.directions * layer.gates // batch, layer.inputs
            gates = self.by_step(job["gates"], SAVED_GATES * layer.units)
            if batch == 1:
                self.multiply_by_width(gates, x, weights.T, sizes)
            else:
                self.multiply(gates, x, weights.T, sizes, batch=batch)
        self.recur()

    def stepwise(self, count: Int) -> None:
        job = self.job
        units = self.layer.units
        hidden = self.layer.hidden
        sequences = self.job["sequences"]
        weights = self.weights("hidden_weights")
        projection = self.weights("projection")
        product = self.by_state(self.scratch(self.layer.cell.gates * self.states * self.real), self.layer.gates)
        cells = job | {"carried": self.scratch(self.states * self.real), "projection": self.layer.projection}
        if self.layer.projection:
            cells |= {"given_projected": job["initial_hidden"], "initial_hidden": 0}
            cells |= {"projected": job["final_hidden"], "final_hidden": self.scratch(self.states * self.size)}
            cells |= {"projected_steps": job["output"], "output": job["unprojected"]}
        with self.steps.repeat(count) as step:
            h = self.by_state(where(step > 0, job["final_hidden"], job["initial_hidden"]), hidden)
            multiplies = (h.address > 0) * (step < job["steps"])
            with self.steps.when(multiplies):
                self.multiply_each(product, h, weights.T, (sequences, self.layer.gates, hidden), wide=True)
            self.launch_step("step_forward", cells | {"step": step, "product": product.address * multiplies})
            if self.layer.projection:
                result = self.by_state(job["final_hidden"], hidden)
                left = self.by_state(cells["final_hidden"], units)
                self.multiply_each(result, left, projection.T, (sequences * (step < job["steps"]), hidden, units))


class Backward(_Pass):
    def write(self, wanted: Wanted) -> None:
        job = self.job
        layer = self.layer
        gates = self.layer.directions * self.layer.gates
        job |= carve(job["saved"], self.saved)
        job["sums"] = self.scratch(layer.cell.summed_rows * self.states * self.real)
        job["dz"] = job["dx"] if wanted.x and layer.takes_gates else self.scratch(self.rows * (gates * self.size))
        job["hidden_dz"] = self.scratch(self.rows * (gates * self.size)) if layer.cell.two_dz else job["dz"]
        job["step_dz"] = self.scratch(job["sequences"] * (gates * self.size))
        if layer.projection and wanted.parameters:
            job["projected_steps"] = self.scratch(self.rows * (layer.directions * layer.projection * self.size))
        self.recur()
        if wanted.parameters:
            with self.steps.temporarily():
                self._weight_gradients(wanted.x)
        if wanted.x:
            dx = Matrix(job["dx"], layer.inputs)
            dz = Matrix(job["dz"], gates)
            self.multiply_by_width(dx, dz, self.weights("input_weights"), (self.rows, layer.inputs, gates))

    def stepwise(self, count: Int) -> None:
        job = self.job
        units = self.layer.units
        hidden = self.layer.hidden
        sequences = self.job["sequences"]
        weights = self.weights("hidden_weights")
        projection = self.weights("projection")
        cells = job | self.steps.scratch(dict.fromkeys(("product", "carried"), self.states * self.real))
        dz = self.by_state(job["step_dz"], self.layer.gates)
        dh = self.by_state(cells["product"], units)
        d_initial = self.by_state(job["d_initial_hidden"], hidden)
        sizes = (sequences, hidden, self.layer.gates)
        if self.layer.projection:
            spare = self.scratch(sequences * (self.layer.directions * hidden * self.size))
            d_projected = self.by_state(where(d_initial.address > 0, d_initial.address, spare), hidden)
            cells |= {"projection": hidden, "projected": d_projected.address, "d_initial_hidden": 0}
            cells |= {"given_projected": job["d_final_hidden"], "d_final_hidden": 0}
            cells |= {"d_projected_output": job["d_output"], "d_output": 0}
        with self.steps.repeat(count) as turn:
            self.launch_step("step_backward", cells | {"turn": turn, "step": count - 1 - turn})
            with self.steps.when(count - 1 - turn):
                if self.layer.projection:
                    self.multiply_each(d_projected, dz, weights, sizes, add=1)
                    self.multiply_each(dh, d_projected, projection, (sequences, units, hidden), wide=True)
                else:
                    self.multiply_each(dh, dz, weights, sizes, add=1, wide=True)
        with self.steps.when(d_initial.address):
            self.multiply_each(d_initial, dz, weights, sizes, add=1)

    def _sum_over_rows(
        self, address: Int, dz: Matrix, x: Matrix, gates: int, width: int, rows: Int, add: Int = 0
    ) -> None:
        """Computes a weight's gradient, `dz.T @ x`."""
        result = Matrix(address, width)
        least = self.tier.transposes and costs.rows_worth_transposing(gates, width)
        if least:
            many = rows > least - 1
            stride = round_up(rows, WARP)
            with self.steps.when(many), self.steps.temporarily():
                copy = Matrix(self.scratch(many * stride * (width * self.size)), stride)
                self.products.transpose(copy, x, rows, width)
                self.multiply(result, dz.T, copy.T, (gates, width, rows), add=add)
            rows = where(many, 0, rows)
        self.multiply_by_width(result, dz.T, x, (gates, width, rows), add=add)

    def _carried_states(self) -> Job:
        """Returns copies of the output and the initial h, with zeros where a reset keeps them from the next step."""
        job = self.job
        row_bytes = self.layer.directions * self.layer.hidden * self.size
        copies = self.steps.scratch({"output": self.rows * row_bytes, "initial_hidden": job["sequences"] * row_bytes})
        job = job | {"carried_output": copies["output"], "carried_initial": copies["initial_hidden"]}
        rows = (self.rows + job["sequences"]) * self.layer.directions
        launch = Launch("carry_states", ceil_div(rows * WARP, _TOTALS_THREADS), _TOTALS_THREADS)
        self.launch("totals", job | {"projection": self.layer.projection}, launch)
        return copies

    def _weight_gradients(self, has_dx: bool) -> None:
        job = self.job
        layer = self.layer
        is_ragged = self.job["ragged"]
        inputs = layer.inputs
        hidden = layer.hidden
        gates = layer.gates
        from_state = job["initial_hidden"] > 0
        with self.steps.when(job["steps"] + from_state < 2):  # some of the sums below then have no terms
            self.gpu.clear(self.steps, job["d_input_weights"], job["d_vectors"] - job["d_input_weights"])
        if inputs:
            # cuBLAS reads the padding, where 0 times NaN would spoil the sum. dx is not written yet, so it has room.
            masked = job["dx"] if has_dx else self.scratch(is_ragged * self.rows * inputs * self.size)
            with self.steps.when(is_ragged):
                self.copy_x_masked(masked)
            dz = self.by_step(job["dz"], gates)
            x = Matrix(where(is_ragged, masked, job["x"]), inputs)
            self._sum_over_rows(job["d_input_weights"], dz, x, layer.directions * gates, inputs, self.rows)
        carried = self._carried_states() if layer.settings.has_resets else job
        with self.steps.when(job["steps"] * from_state):
            dz = self.by_state(job["step_dz"], gates).T
            initial = self.by_state(carried["initial_hidden"], hidden)
            result = Matrix(job["d_hidden_weights"], hidden, batch_stride=gates * hidden)
            self.multiply_each(result, dz, initial, (gates, hidden, job["sequences"]))
        for direction, prefix in enumerate(DIRECTION_PREFIXES[: layer.directions]):
            # A step starts from its neighbour's output. At the edge of the padding one of the two factors is 0.
            backwards = int(direction == 1 or layer.settings.reverse)
            dz = self.by_step(job["hidden_dz"], gates, direction, 1 - backwards)
            previous = self.by_step(carried["output"], hidden, direction, backwards)
            address = job[f"d_{prefix}hidden_weights"]
            rows = self.rows - job["sequences"]
            self._sum_over_rows(address, dz, previous, gates, hidden, rows, add=from_state)
        if layer.projection:
            result = Matrix(job["d_projection"], layer.units, batch_stride=hidden * layer.units)
            dh = self.by_step(job["projected_steps"], hidden)
            unprojected = self.by_step(job["unprojected"], layer.units)
            self.multiply_each(result, dh.T, unprojected, (hidden, layer.units, self.rows))
        blocks = ceil_div(layer.directions * layer.cell.summed_rows * layer.units, WARP)
        self.launch("totals", job, Launch("add_up", blocks, _TOTALS_THREADS, 8 * _TOTALS_THREADS))
