"""Makes a tile's hidden values, and hands their slopes back to the inputs."""

from typing import NamedTuple

from ctckit.output_layer.cpu.activation import activate_joint, joint_slope
from ctckit.output_layer.cpu.job import TASK_ROWS, Nodes, node_at, place_of
from ctckit.output_layer.options import NO_JOINT
from ctckit.output_layer.reference import FIRST_MIXER, GOLDEN, SECOND_MIXER
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int32s, Kernel, Reals, Scores, inline
from ctckit.runtime.cpu.memory import clear, is_null, load, load_first, splat, store, store_first
from ctckit.runtime.cpu.simd import Vector, lane_numbers, where
from ctckit.runtime.target import LANES


class Hidden(NamedTuple):
    """The inputs that hidden values are made from, and the tile that they go to."""

    listed: Nodes
    units: int
    activation: int
    encoder: Scores
    encoder_sequence_stride: int
    encoder_step_stride: int
    predictor: Scores
    predictor_sequence_stride: int
    predictor_step_stride: int
    seed: Int32s  # null without dropout
    dropped_below: int
    kept_scale: float
    first_row: int
    tile_rows: int
    hidden: Reals
    hidden_stride: int


class Slopes(NamedTuple):
    """The slopes of a tile's hidden values, and the sums that they are added to."""

    inputs: Hidden
    hidden_slopes: Reals
    encoder_sums: Reals  # in the order of the gradient's rows
    predictor_sums: Reals
    sums_sequence_step: int
    sums_frame_step: int


@inline
def _mixed(first_key: Vector, second_key: Vector, counter: Vector) -> Vector:
    bits = first_key + counter * GOLDEN
    bits = (bits ^ (bits >> 16)) * FIRST_MIXER + second_key
    return (bits ^ (bits >> 15)) * SECOND_MIXER


@inline
def _dropped(job: Hidden, node: int, first_unit: int, values: Vector) -> Vector:
    """Applies dropout to a vector of a node's units. reference.py defines the mask."""
    if is_null(job.seed):
        return values
    first = splat(job.seed, job.seed[0])
    second = splat(job.seed, job.seed[1])
    number = splat(job.seed, node)
    units = lane_numbers(number) + first_unit
    bits = _mixed(_mixed(first, second, number), _mixed(second, first, number), units)
    is_dropped = bits - 2**31 < job.dropped_below - 2**31  # as the lanes are signed
    return where(is_dropped, values * 0, values * job.kept_scale)


@inline
def _rows_of(job: Hidden, node: int) -> tuple[Pointer, Pointer]:
    """Returns a node's row of the encoder's frames, and its row of the predictor's."""
    sequence, frame, column = place_of(job.listed, node)
    of_frame = job.encoder + (sequence * job.encoder_sequence_stride + frame * job.encoder_step_stride)
    of_column = job.predictor + (sequence * job.predictor_sequence_stride + column * job.predictor_step_stride)
    return of_frame, of_column


@inline
def _read(row: Pointer, first: int, count: int) -> Vector:
    return load(row + first) if first + LANES <= count else load_first(row + first, count - first, 0)


@Kernel
def make_hidden(job: Hidden, task: int, worker: int) -> None:
    """Writes TASK_ROWS rows of the tile's hidden values. Rows past the list's end get zeros."""
    for row in range(task * TASK_ROWS, (task + 1) * TASK_ROWS):
        hidden = job.hidden + row * job.hidden_stride
        node = node_at(job.listed, job.first_row + row)
        if node < 0:
            clear(hidden, job.hidden_stride)
            continue
        of_frame, of_column = _rows_of(job, node)
        for first in range(0, job.units, LANES):
            values = _read(of_frame, first, job.units)
            if job.activation != NO_JOINT:
                values = activate_joint(job.activation, values + _read(of_column, first, job.units))
            store(hidden + first, _dropped(job, node, first, values))


@Kernel
def sum_hidden_slopes(job: Slopes, task: int, worker: int) -> None:
    """Takes the slopes back through dropout and the activation, and adds them to the inputs' sums.

    A task has two vectors of units in every row, so that each sum is added to in the rows' order.
    """
    inputs = job.inputs
    listed = inputs.listed
    for row in range(min(inputs.tile_rows, listed.count[0] - inputs.first_row)):
        node = node_at(listed, inputs.first_row + row)
        sequence, frame, column = place_of(listed, node)
        of_frame, of_column = _rows_of(inputs, node)
        frame_row = sequence * job.sums_sequence_step + frame * job.sums_frame_step
        frame_sums = job.encoder_sums + frame_row * inputs.hidden_stride
        column_sums = job.predictor_sums + (sequence * listed.columns + column) * inputs.hidden_stride
        for first in range(2 * LANES * task, min(2 * LANES * (task + 1), inputs.units), LANES):
            slopes = load(job.hidden_slopes + (row * inputs.hidden_stride + first))
            if inputs.activation != NO_JOINT:
                before = _read(of_frame, first, inputs.units) + _read(of_column, first, inputs.units)
                slopes = _dropped(inputs, node, first, slopes) * joint_slope(inputs.activation, before)
                store(column_sums + first, load(column_sums + first) + slopes)
            store(frame_sums + first, load(frame_sums + first) + slopes)


class Copy(NamedTuple):
    """The job of `narrow_rows`."""

    source: Reals
    source_stride: int
    target: Scores
    rows: int
    columns: int


@Kernel
def narrow_rows(job: Copy, task: int, worker: int) -> None:
    """Rounds sums, whose rows are padded to whole vectors, into a dense gradient."""
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, job.rows)):
        for first in range(0, job.columns, LANES):
            sums = load(job.source + (row * job.source_stride + first))
            store_first(job.target + (row * job.columns + first), job.columns - first, sums)
