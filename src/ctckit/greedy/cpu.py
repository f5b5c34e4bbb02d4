"""Greedy decoding on the CPU: one sequence a task, and one read of each frame in use."""

import math
from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Int64s, Kernel, Reals, Scores, inline, workers_for
from ctckit.runtime.cpu.memory import is_null, load, load_first, prefetch, splat
from ctckit.runtime.cpu.simd import Vector, lane_numbers, max_of_lanes, maximum, min_of_lanes, where
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_STRETCH = 16 * LANES  # classes between two looks at whether the maximum has moved
_NO_CLASS = 2**31 - 1


class Decoding(NamedTuple):
    """The scores, the options, and the fields of `Tokens`."""

    scores: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    classes: int
    blank: int
    merge_repeated: int
    lengths: Int64s
    allowed: Int64s
    ids: Int64s
    counts: Int64s
    starts: Int64s
    ends: Int64s
    confidences: Reals


@inline
def _candidates(job: Decoding, row: Pointer, start: int) -> Vector:
    """Reads a vector of a frame's scores, with -inf for classes that are not allowed or do not exist."""
    count = job.classes - start
    scores = load(row + start) if count >= LANES else load_first(row + start, count, -math.inf)
    if is_null(job.allowed):
        return scores
    return where(load_first(job.allowed + start, count, 0) != 0, scores, -math.inf)


@inline
def _best_stretch(job: Decoding, row: Pointer, next_row: Pointer) -> int:
    """Returns where the first stretch that holds the maximum starts. Tracking no indices keeps up with memory."""
    best = -math.inf
    best_start = 0
    for stretch in range(0, job.classes, _STRETCH):
        even = odd = splat(row, -math.inf)
        if is_null(job.allowed) and stretch + _STRETCH <= job.classes:
            ahead = row + (stretch + 4 * _STRETCH)
            if stretch + 4 * _STRETCH >= job.classes:
                ahead = next_row + (stretch + 4 * _STRETCH) % (job.classes & -_STRETCH)
            for start in range(0, _STRETCH, 2 * LANES):
                prefetch(ahead + start)
                even = maximum(load(row + (stretch + start)), even)
                odd = maximum(load(row + (stretch + start + LANES)), odd)
        else:
            for start in range(stretch, min(stretch + _STRETCH, job.classes), LANES):
                even = maximum(_candidates(job, row, start), even)
        top = max_of_lanes(maximum(even, odd))
        if top > best:
            best = top
            best_start = stretch
    return best_start


@inline
def _arg_max(job: Decoding, row: Pointer, first_allowed: int) -> int:
    """Returns a frame's best class. Ties go to the lowest, and NaN wins only in the first allowed class."""
    stretch = _best_stretch(job, row, row + job.frame_stride) if job.classes > _STRETCH else 0
    best = splat(row, -math.inf)
    lanes = lane_numbers(best)
    indices = lanes * 0 + first_allowed
    for start in range(stretch, min(stretch + _STRETCH, job.classes), LANES):
        prefetch(row + (8 * job.frame_stride + start))
        scores = _candidates(job, row, start)
        indices = where(scores > best, lanes + start, indices)
        best = maximum(scores, best)
    winner = min_of_lanes(where(best == max_of_lanes(best), indices, _NO_CLASS))
    return first_allowed if math.isnan(row[first_allowed]) else winner


@Kernel
def collapse(job: Decoding, sequence: int, worker: int) -> None:
    """Decodes one sequence, and pads its results."""
    offset = sequence * job.frames
    ids = job.ids + offset
    starts = job.starts + offset
    ends = job.ends + offset
    confidences = job.confidences + offset
    wants_confidence = not is_null(job.confidences)
    first_allowed = 0
    while not is_null(job.allowed) and job.allowed[first_allowed] == 0:
        first_allowed += 1
    count = 0
    previous = -1
    total = 0.0
    length = job.frames if is_null(job.lengths) else job.lengths[sequence]
    for frame in range(length):
        row = job.scores + (frame * job.frame_stride + sequence * job.sequence_stride)
        winner = _arg_max(job, row, first_allowed)
        if winner != job.blank:
            if winner != previous or not job.merge_repeated:
                ids[count] = winner
                starts[count] = frame
                count = count + 1
                total = 0.0
            ends[count - 1] = frame + 1
            if wants_confidence:
                shift = row_maximum(row, job.classes)
                total += math.exp(row[winner] - shift) / row_exp_sum(row, job.classes, shift, row)
                confidences[count - 1] = total / (frame + 1 - starts[count - 1])
        previous = winner
    job.counts[sequence] = count
    for slot in range(count, job.frames):
        ids[slot] = starts[slot] = ends[slot] = -1
        if wants_confidence:
            confidences[slot] = 0


def decode(steps: Steps, job: Job, dtype: str) -> None:
    """Writes the decoding into a plan."""
    nanoseconds = job["frames"] * job["sequences"] * (job["classes"] // 4 + 10)
    workers = workers_for(steps, job["sequences"], nanoseconds)
    collapse.launch(steps, dtype, job["sequences"], workers, job)
