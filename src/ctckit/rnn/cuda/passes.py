"""What a layer's two passes share on a GPU: its buffers, its products, and the choice of a tier at run time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ctckit.rnn.cuda import costs, wide
from ctckit.rnn.cuda.division import THREADS, THROUGH_L2, WITHIN_CLUSTER, Division
from ctckit.rnn.cuda.large import LargeDivision
from ctckit.rnn.cuda.programs import AnyDivision, constants, program, resident_program
from ctckit.rnn.cuda.tiers import Tier
from ctckit.rnn.cuda.wide import WideDivision
from ctckit.rnn.layer import DIRECTION_PREFIXES, SAVED_GATES, Layer
from ctckit.runtime.arrays import FLOAT_BYTES, Array, Matrix, real_dtype
from ctckit.runtime.cuda.cublas import Products
from ctckit.runtime.cuda.gpu import Gpu, MappedMatrix
from ctckit.runtime.cuda.program import Launch
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, room_for, round_up, smaller
from ctckit.runtime.steps import Steps
from ctckit.sequence import cuda as sequence
from ctckit.sequence.modes import MASK

STEP_THREADS = 128
TOTALS_THREADS = 256
_ALIGNED_HALVES = 8
_LONG_ROW_THREADS = 64  # as in totals.cu


def _saved_parts(job: Job, layer: Layer) -> dict[str, Int]:
    states = job["sequences"] * (layer.directions * layer.units)
    size = FLOAT_BYTES[layer.dtype]
    cells = job["steps"] * states
    parts = {"cells": cells * FLOAT_BYTES[real_dtype(layer.dtype)], "gates": cells * (SAVED_GATES * size)}
    if layer.projection:
        parts["unprojected"] = cells * size
    return parts


def saved_bytes(job: Job, layer: Layer) -> Int:
    """Counts the bytes that the forward pass keeps for the backward pass."""
    return room_for(_saved_parts(job, layer))


def starting_cells(layer: Layer, saved: Array, steps: int, sequences: int) -> Array:
    """Returns the cell state that each step began with, as (T, B, H). `saved` is of one direction, viewed as reals."""
    return saved[: steps * sequences * layer.units].reshape(steps, sequences, layer.units)


class Wave(NamedTuple):
    """The groups of blocks that one launch of a recurrence has."""

    first_group: Int
    groups: Int


class Pass:
    """One pass of one layer, while it is being written into a plan."""

    def __init__(self, steps: Steps, gpu: Gpu, job: Job, layer: Layer, tier: Tier) -> None:
        self.steps = steps
        self.gpu = gpu
        self.layer = layer
        self.tier = tier
        self.job = {**job, "reverse": layer.settings.reverse}
        self.job |= {f"{prefix}projection_weights": job[f"{prefix}projection"] for prefix in DIRECTION_PREFIXES}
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

    def launch(self, name: str, launch: Launch, **fields: Int) -> None:
        """Launches a kernel of `NAME.cu` on the pass's job, with those fields changed."""
        self.gpu.launch(self.steps, program(name, self.layer.cell), self.constants, self.job, launch, **fields)

    def launch_totals(self, kernel: str, threads: Int, **fields: Int) -> None:
        """Launches a kernel of totals.cu with at least that many threads."""
        self.launch("totals", Launch(kernel, ceil_div(threads, TOTALS_THREADS), TOTALS_THREADS), **fields)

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
        """Copies rows of that many bytes with the sequence functions' kernel, which zeroes those past the lengths."""
        job = {**source, "result": destination, "result_steps": source["steps"], "row_size": row}
        job |= {"result_step_stride": row * job["sequences"], "result_sequence_stride": row}
        sequence.move(self.steps, self.gpu, job | {"source_sequence_stride": row, "mode": MASK, "in_place": 0})

    def recur(self) -> None:
        """Runs the recurrence on the tier's kernel, or stepwise if too few steps would repay loading the weights."""
        division = self.tier.division
        few = self.job["steps"] < self.tier.least_steps
        if division is None or self.tier.least_steps:
            with self.steps.when(1 if division is None else few), self.steps.temporarily():
                # With no steps, a launch still passes the states on.
                self.stepwise(larger(self.job["steps"] + bool(self.layer.projection), 1))
        if division is not None:
            with self.steps.when(1 - few), self.steps.temporarily():
                if isinstance(division, WideDivision):
                    self._launch_wide(division)
                elif isinstance(division, LargeDivision):
                    self._launch_large(division)
                else:
                    self._launch_persistent(division)

    def stepwise(self, count: Int) -> None:
        """Runs the recurrence with products by cuBLAS and `count` launches of stepwise.cu."""
        raise NotImplementedError

    def launch_step(self, kernel: str, **fields: Int) -> None:
        self.launch("stepwise", Launch(kernel, ceil_div(self.states, STEP_THREADS), STEP_THREADS), **fields)

    def _launch_persistent(self, divided: Division) -> None:
        groups = self._groups(divided)
        polled = divided.exchange == THROUGH_L2
        cluster = divided.blocks if divided.exchange == WITHIN_CLUSTER else 1
        parts = {"mailboxes": groups * divided.mailbox_bytes, "streams": self.layer.directions * divided.stream_bytes}
        job = self.job | self.steps.scratch(parts)
        self.gpu.clear(self.steps, job["mailboxes"], parts["mailboxes"])
        launch = Launch("recurrence", divided.blocks, THREADS, divided.shared_bytes, cluster, cooperative=polled)
        with self._waves(divided, divided.resident_groups(self.gpu) if polled else groups) as wave:
            self._launch_wave(divided, wave, job, launch)

    def _launch_large(self, divided: LargeDivision) -> None:
        mailbox_bytes = smaller(self._groups(divided), divided.resident_groups) * divided.mailbox_bytes
        job = self.job | self.steps.scratch({"mailboxes": mailbox_bytes})
        launch = Launch("large_recurrence", divided.blocks, divided.threads, divided.shared_bytes, cooperative=True)
        with self._waves(divided, divided.resident_groups) as wave:
            self.gpu.clear(self.steps, job["mailboxes"], mailbox_bytes)
            self._launch_wave(divided, wave, job, launch)

    def _launch_wide(self, divided: WideDivision) -> None:
        tiles = smaller(self._groups(divided), divided.resident_groups) * divided.tiles
        parts = {name: tiles * size for name, size in divided.tile_parts.items()}
        job = self.job | self.steps.scratch(parts)
        operands = []
        for name, width in (("state_operands", divided.state_width), ("wide_operands", divided.wide_width)):
            words = width * self.size // 2
            operands.append(MappedMatrix(Matrix(job[name], words), rows=2 * wide.SIDE * tiles, columns=words))
        maps = self.gpu.tensor_maps(self.steps, wide.SIDE, *operands)
        launch = Launch("wide_recurrence", divided.blocks, divided.threads, divided.shared_bytes, cooperative=True)
        with self._waves(divided, divided.resident_groups) as wave:
            self.gpu.clear(self.steps, job["counters"], parts["counters"])
            self._launch_wave(divided, wave, job, launch, maps)

    def _groups(self, divided: AnyDivision) -> Int:
        return self.layer.directions * ceil_div(self.job["sequences"], divided.sequences)

    @contextlib.contextmanager
    def _waves(self, divided: AnyDivision, at_once: Int) -> Iterator[Wave]:
        """Repeats for each `at_once` groups, since blocks that wait for one another must be resident together."""
        groups = self._groups(divided)
        with self.steps.repeat(ceil_div(groups, at_once)) as index:
            yield Wave(first_group=index * at_once, groups=smaller(at_once, groups - index * at_once))

    def _launch_wave(self, divided: AnyDivision, wave: Wave, job: Job, of_a_group: Launch, maps: Int = 0) -> None:
        launch = of_a_group._replace(blocks=wave.groups * of_a_group.blocks)
        resident = resident_program(self.layer, divided)
        self.gpu.launch(self.steps, *resident, job, launch, maps=maps, first_group=wave.first_group)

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
            row_bytes = is_large * (2 * padded)
            wider_right = Matrix(self.scratch(height * row_bytes), padded)
            other = Matrix(self.scratch(rows * row_bytes), padded)  # the wider left operand, or the wider result
            self._copy_rows(wider_right, right, height, width, padded)
            if right.transposed:
                self._copy_rows(other, left, rows, width, padded)
                self.multiply(result, other, wider_right.T, (rows, columns, padded), add=add)
            else:
                self._copy_rows(other, result, rows * add, width, padded)
                self.multiply(other, left, wider_right, (rows, padded, depth), add=add)
                self._copy_rows(result, other, rows, width, width)

    def _copy_rows(self, copy: Matrix, source: Matrix, rows: Int, columns: int, copy_columns: int) -> None:
        """Copies a matrix to rows of another length, with zeros past its columns."""
        self.launch_totals(
            "copy_rows",
            threads=rows * _LONG_ROW_THREADS,
            source=source.address,
            source_stride=source.row_stride,
            rows=rows,
            columns=columns,
            copy=copy.address,
            copy_stride=copy.row_stride,
            copy_columns=copy_columns,
        )
