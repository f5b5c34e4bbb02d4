"""The loss's second CPU kernel: a task writes the gradient of a run of frames, from what `sweep.py` left."""

import math
from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import exp_negative
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, Reals, Scores, inline
from ctckit.runtime.cpu.memory import clear, is_null, load, load_first, splat, store, store_first
from ctckit.runtime.target import LANES


class Gradient(NamedTuple):
    """The scores, what the sweep has left, and where the gradient goes."""

    scores: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    sequences: int
    classes: int
    normalize: int
    posteriors: int
    as_torch: int
    input_lengths: Int64s
    column_stride: int
    column_counts: Int32s
    column_classes: Int32s
    softmax: Reals
    occupancy: Reals
    weights: Float64s
    upstream: Reals
    upstream_stride: int
    gradient: Scores
    gradient_frame_stride: int
    gradient_sequence_stride: int
    task_frames: int
    worker_reals: Reals  # a row of classes for each worker, all zero between frames
    worker_reals_stride: int


@inline
def _write_row(job: Gradient, sequence: int, frame: int, weight: float, by_class: Pointer) -> None:
    """Writes one frame's gradient. `by_class` takes its occupancies meanwhile, and is left all zero again."""
    row = job.scores + (frame * job.frame_stride + sequence * job.sequence_stride)
    result = job.gradient + (frame * job.gradient_frame_stride + sequence * job.gradient_sequence_stride)
    index = sequence * job.frames + frame
    classes = job.column_classes + sequence * job.column_stride
    occupancy = job.occupancy + index * job.column_stride
    for column in range(job.column_counts[sequence]):
        by_class[classes[column]] = occupancy[column]
    weights = splat(by_class, weight)
    nothing = splat(by_class, 0)
    shift = splat(by_class, job.softmax[2 * index])
    factor = job.softmax[2 * index + 1] if job.normalize and not job.posteriors else 0
    scale = splat(by_class, math.exp(job.softmax[2 * index]) if job.as_torch else factor)
    start = 0
    while start + LANES <= job.classes:
        softmax = exp_negative(load(row + start) - shift) * scale
        store(result + start, softmax * weights - load(by_class + start) * weights)
        store(by_class + start, nothing)
        start += LANES
    if start < job.classes:
        softmax = exp_negative(load_first(row + start, job.classes - start, -math.inf) - shift) * scale
        store_first(result + start, job.classes - start, softmax * weights - load(by_class + start) * weights)
        store(by_class + start, nothing)


@Kernel
def write_gradient(job: Gradient, task: int, worker: int) -> None:
    """Writes gradient = weight * (softmax - occupancy), in the order of its own memory."""
    by_class = job.worker_reals + worker * job.worker_reals_stride
    clear(by_class, job.worker_reals_stride)
    batch_major = job.gradient_frame_stride < job.gradient_sequence_stride
    inner_count = job.frames if batch_major else job.sequences
    first = task * job.task_frames
    outer = first // inner_count
    inner = first % inner_count
    for index in range(first, min(first + job.task_frames, job.frames * job.sequences)):
        sequence, frame = (outer, inner) if batch_major else (inner, outer)
        weight = job.weights[sequence]
        if weight == 0 or not (is_null(job.input_lengths) or frame < job.input_lengths[sequence]):
            clear(job.gradient + index * job.classes, job.classes)
        else:
            if not is_null(job.upstream):
                weight *= job.upstream[sequence * job.upstream_stride]
            _write_row(job, sequence, frame, -weight if job.posteriors else weight, by_class)
        inner += 1
        if inner >= inner_count:
            outer += 1
            inner = 0
