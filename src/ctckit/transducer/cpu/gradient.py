"""Third pass: a task writes the gradient of a run of frames, weight * (softmax * visits - shares)."""

import math
from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import exp_negative
from ctckit.runtime.cpu.kernel import Float64s, Kernel, Reals, Scores, inline
from ctckit.runtime.cpu.memory import clear, is_null, load, load_first, prefetch, splat, store, store_first
from ctckit.runtime.cpu.simd import Vector, lane_numbers, maximum, minimum, where
from ctckit.runtime.target import LANES
from ctckit.transducer.cpu.job import BLANK, DURATIONS, LABEL, PLANE, SOFTMAX, Lattice, Logits, node


class Gradient(NamedTuple):
    """The job of the third pass."""

    lattice: Lattice
    logits: Logits
    clamp: float
    weights: Float64s
    upstream: Reals
    upstream_stride: int
    gradient: Scores
    gradient_stride: int
    duration_gradient: Scores
    duration_gradient_stride: int


class Node(NamedTuple):
    """What a row's gradient depends on, besides its scores."""

    shift: Vector
    scale: Vector
    highest: Vector
    blank_share: Vector
    label_share: Vector
    label: int
    weight: float


@inline
def _gradient(job: Gradient, at: Node, scores: Vector, start: int) -> Vector:
    """Returns the gradient of a vector of a node's scores, from class `start` on."""
    numbers = lane_numbers(scores) + start
    by_label = where(numbers == at.label, at.label_share, 0)
    taken = where(numbers == job.lattice.blank, at.blank_share, by_label)
    value = exp_negative(minimum(scores - at.shift, at.highest)) * at.scale - taken
    return minimum(maximum(value, -job.clamp), job.clamp) * at.weight


@inline
def _write_row(job: Gradient, planes: Pointer, label: int, weight: float, row: Pointer, result: Pointer) -> None:
    """Writes the gradient of one node's scores."""
    shift = splat(planes, planes[SOFTMAX])
    scale = splat(planes, planes[SOFTMAX + LANES])
    classes = job.lattice.classes
    # With no scale the scores do not matter, and may be above the shift.
    highest = splat(planes, 0 if planes[SOFTMAX + LANES] > 0 else -math.inf)
    at = Node(shift, scale, highest, splat(planes, planes[BLANK]), splat(planes, planes[LABEL]), label, weight)
    if classes < LANES:
        store_first(result, classes, _gradient(job, at, load_first(row, classes, -math.inf), 0))
        return
    # The last vector overlaps its neighbour, as a masked store is slow.
    last = _gradient(job, at, load(row + (classes - LANES)), classes - LANES)
    for start in range(0, classes - LANES, LANES):
        prefetch(row + (job.logits.column_stride + start))
        store(result + start, _gradient(job, at, load(row + start), start))
    store(result + (classes - LANES), last)


@Kernel
def write_nodes(job: Gradient, task: int, worker: int) -> None:
    """Writes the gradients of the nodes of `task_frames` frames, with zeros for those that no path visits."""
    lattice = job.lattice
    logits = job.logits
    first = task * logits.task_frames
    for index in range(first, min(first + logits.task_frames, lattice.sequences * lattice.frames)):
        sequence = index // lattice.frames
        frame = index % lattice.frames
        weight = job.weights[sequence]
        extent = lattice.extents + 2 * sequence
        has_gradient = weight != 0 and frame < extent[0]
        used = extent[1] + 1 if has_gradient else 0  # columns
        if not is_null(job.upstream):
            weight *= job.upstream[sequence * job.upstream_stride]
        for column in range(lattice.columns):
            number = index * lattice.columns + column
            planes = node(lattice, sequence, frame, column)
            result = job.gradient + number * job.gradient_stride
            if column < used and (planes[BLANK] + planes[LABEL] > 0 or not math.isfinite(weight)):
                row = logits.scores + (sequence * logits.sequence_stride + frame * logits.frame_stride)
                label = lattice.column_labels[sequence * lattice.columns + column]
                _write_row(job, planes, label, weight, row + column * logits.column_stride, result)
            else:
                clear(result, lattice.classes)
            for move in range(lattice.duration_count):
                value = planes[DURATIONS + move * PLANE] * weight if column < used else 0.0
                job.duration_gradient[number * job.duration_gradient_stride + move] = value
