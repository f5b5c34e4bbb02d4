"""First pass: a task reads the nodes of a run of frames, for their softmax statistics and their arcs' logarithms."""

import math
from typing import NamedTuple

from ctckit.lattice.extent import Labels, extent_of
from ctckit.lattice.value import LOWEST_SCORE, split_log
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Kernel, Scores, inline
from ctckit.runtime.cpu.memory import as_integers
from ctckit.runtime.target import LANES
from ctckit.transducer.cpu.job import BLANK, DURATIONS, LABEL, PLANE, SOFTMAX, Lattice, Logits, node
from ctckit.transducer.options import HIGHEST_LOG_PROBABILITY


class Rows(NamedTuple):
    """The job of the first pass."""

    lattice: Lattice
    logits: Logits
    given: Labels
    sigma: float
    delay_penalty: float
    duration_scores: Scores
    duration_sequence_stride: int
    duration_frame_stride: int
    duration_column_stride: int


@inline
def _write_arc(plane: Pointer, score: float, extra: float) -> None:
    """Writes a node's logarithm of an arc, `score - extra`, as a rest and a power of two."""
    if extra == 0 and score > LOWEST_SCORE:  # the sweep's exponential takes any such score
        plane[0] = score
        as_integers(plane)[LANES] = 0
    else:
        rest, power = split_log(score - extra if score > LOWEST_SCORE else -math.inf)
        plane[0] = rest
        as_integers(plane)[LANES] = power


@Kernel
def read_nodes(job: Rows, task: int, worker: int) -> None:
    """Fills in the records of the nodes of `task_frames` frames."""
    lattice = job.lattice
    logits = job.logits
    ahead = (4 if lattice.classes < 256 else 1) * logits.column_stride
    first = task * logits.task_frames
    for index in range(first, min(first + logits.task_frames, lattice.sequences * lattice.frames)):
        sequence = index // lattice.frames
        frame = index % lattice.frames
        frames, length, labels = extent_of(job.given, sequence, lattice.frames)
        if frame >= frames:
            continue
        delay = job.delay_penalty * (frame if job.delay_penalty > 0 else frame - (frames - 1))
        row = logits.scores + (sequence * logits.sequence_stride + frame * logits.frame_stride)
        durations = job.duration_scores + (sequence * job.duration_sequence_stride + frame * job.duration_frame_stride)
        for column in range(length + 1):
            planes = node(lattice, sequence, frame, column)
            top = row_maximum(row, lattice.classes)
            planes[SOFTMAX] = 0 if top == -math.inf else top
            total = row_exp_sum(row, lattice.classes, planes[SOFTMAX], row + ahead)
            if not lattice.normalize:
                planes[SOFTMAX] = 0
                total = math.nan if top > HIGHEST_LOG_PROBABILITY else total * 0  # which keeps a NaN
            shift = planes[SOFTMAX]
            planes[SOFTMAX + LANES] = 1 if total == 0 else 1 / total
            _write_arc(planes + BLANK, row[lattice.blank] - shift, job.sigma)
            label_score = row[labels[column]] - shift if column < length else -math.inf
            _write_arc(planes + LABEL, label_score, job.sigma + delay)
            for move in range(lattice.duration_count):
                planes[DURATIONS + move * PLANE] = durations[move]
            row = row + logits.column_stride
            durations = durations + job.duration_column_stride
