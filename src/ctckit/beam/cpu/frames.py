"""A frame of scores as the search reads it: the caller's own row, or one rebuilt from the list that a GPU made."""

import math
from typing import Annotated, NamedTuple

from ctckit.beam.records import CANDIDATE, SUMMARY
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Int64s, Scores, inline
from ctckit.runtime.cpu.memory import is_null


class Frames(NamedTuple):
    scores: Scores  # with summaries, a row of -inf for each worker
    offsets: Int64s  # of each sequence's first frame
    frame_strides: Int64s
    classes: int
    allowed: Int64s  # for each class; or null
    summaries: Annotated[Pointer, SUMMARY]  # or null
    listed: Annotated[Pointer, CANDIDATE]


class Opened(NamedTuple):
    row: Pointer
    best: float  # of the scores that are allowed
    normalizer: float
    first: int  # no label outside first..end is possible
    end: int


@inline
def open_frame(frames: Frames, sequence: int, position: int, blank: int, worker: int) -> Opened:
    place = frames.offsets[sequence] + position * frames.frame_strides[sequence]
    if not is_null(frames.summaries):
        row = frames.scores + worker * frames.classes
        summary = frames.summaries[place]
        row[blank], best, first, end = summary.blank, summary.blank, frames.classes, 0
        for index in range(summary.first, summary.first + summary.count):
            token = frames.listed[index].token
            score = frames.listed[index].score
            row[token], best, first, end = score, max(best, score), min(first, token), max(end, token + 1)
        return Opened(row, best, summary.normalizer, first, end)
    row = frames.scores + place
    top = row_maximum(row, frames.classes)
    total = row_exp_sum(row, frames.classes, top, row + frames.frame_strides[sequence])
    best = top if is_null(frames.allowed) else -math.inf
    for token in range(0 if is_null(frames.allowed) else frames.classes):
        best = max(best, row[token] if frames.allowed[token] else -math.inf)
    return Opened(row, 1.0 * best, top + math.log(1.0 * total), 0, frames.classes)


@inline
def close_frame(frames: Frames, sequence: int, position: int, row: Pointer) -> None:
    if not is_null(frames.summaries):
        summary = frames.summaries[frames.offsets[sequence] + position * frames.frame_strides[sequence]]
        for index in range(summary.first, summary.first + summary.count):
            row[frames.listed[index].token] = -math.inf
