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
    if extra == 0 and score > LOWEST_SCORE:  # the sweep's exponential takes any such score
        plane[0] = score
        as_integers(plane)[LANES] = 0
    else:
        plane[0], as_integers(plane)[LANES] = split_log(score - extra if score > LOWEST_SCORE else -math.inf)


@Kernel
def read_nodes(job: Rows, task: int, worker: int) -> None:
    lattice, logits = job.lattice, job.logits
    ahead = (4 if lattice.classes < 256 else 1) * logits.column_stride
    first = task * logits.task_frames
    for index in range(first, min(first + logits.task_frames, lattice.sequences * lattice.frames)):
        sequence = index // lattice.frames
        frame = index % lattice.frames
        frames, length, labels = extent_of(job.given, sequence, lattice.frames)
        delay = job.delay_penalty * (frame if job.delay_penalty > 0 else frame - (frames - 1))
        row = logits.scores + (sequence * logits.sequence_stride + frame * logits.frame_stride)
        durations = job.duration_scores + (sequence * job.duration_sequence_stride + frame * job.duration_frame_stride)
        for column in range(length + 1 if frame < frames else 0):
            own = node(lattice, sequence, frame, column)
            top = row_maximum(row, lattice.classes)
            own[SOFTMAX] = 0 if top == -math.inf else top
            total = row_exp_sum(row, lattice.classes, own[SOFTMAX], row + ahead)
            if not lattice.normalize:
                own[SOFTMAX], total = 0, math.nan if top > HIGHEST_LOG_PROBABILITY else total * 0
            shift = own[SOFTMAX]
            own[SOFTMAX + LANES] = 1 if total == 0 else 1 / total
            _write_arc(own + BLANK, row[lattice.blank] - shift, job.sigma)
            _write_arc(own + LABEL, row[labels[column]] - shift if column < length else -math.inf, job.sigma + delay)
            for move in range(lattice.duration_count):
                own[DURATIONS + move * PLANE] = durations[move]
            row = row + logits.column_stride
            durations = durations + job.duration_column_stride
