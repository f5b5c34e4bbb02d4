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
    numbers = lane_numbers(scores) + start
    taken = where(numbers == job.lattice.blank, at.blank_share, where(numbers == at.label, at.label_share, 0))
    value = exp_negative(minimum(scores - at.shift, at.highest)) * at.scale - taken
    return minimum(maximum(value, -job.clamp), job.clamp) * at.weight


@inline
def _write_row(job: Gradient, own: Pointer, label: int, weight: float, row: Pointer, result: Pointer) -> None:
    shift = splat(own, own[SOFTMAX])
    scale = splat(own, own[SOFTMAX + LANES])
    classes = job.lattice.classes
    # With no scale the scores do not matter, and may be above the shift.
    highest = splat(own, 0 if own[SOFTMAX + LANES] > 0 else -math.inf)
    at = Node(shift, scale, highest, splat(own, own[BLANK]), splat(own, own[LABEL]), label, weight)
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
    lattice, logits = job.lattice, job.logits
    first = task * logits.task_frames
    for index in range(first, min(first + logits.task_frames, lattice.sequences * lattice.frames)):
        sequence = index // lattice.frames
        frame = index % lattice.frames
        weight = job.weights[sequence]
        used = lattice.extents[2 * sequence + 1] + 1 if weight != 0 and frame < lattice.extents[2 * sequence] else 0
        if not is_null(job.upstream):
            weight *= job.upstream[sequence * job.upstream_stride]
        for column in range(lattice.columns):
            number = index * lattice.columns + column
            own = node(lattice, sequence, frame, column)
            result = job.gradient + number * job.gradient_stride
            if column < used and (own[BLANK] + own[LABEL] > 0 or not math.isfinite(weight)):
                row = logits.scores + (sequence * logits.sequence_stride + frame * logits.frame_stride)
                label = lattice.column_labels[sequence * lattice.columns + column]
                _write_row(job, own, label, weight, row + column * logits.column_stride, result)
            else:
                clear(result, lattice.classes)
            for move in range(lattice.duration_count):
                value = own[DURATIONS + move * PLANE] * weight if column < used else 0.0
                job.duration_gradient[number * job.duration_gradient_stride + move] = value
