"""A frame of scores as the search reads it: the caller's own row, or one rebuilt from the list that a GPU made."""

import math
from typing import Annotated, NamedTuple

from ctckit.beam.records import CANDIDATE, SUMMARY
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Int64s, Scores, inline
from ctckit.runtime.cpu.memory import is_null


class Frames(NamedTuple):
    """Where a batch's scores are: whole rows, or a GPU's summaries and lists."""

    scores: Scores  # with summaries, a row of -inf for each worker
    offsets: Int64s  # of each sequence's first frame
    frame_strides: Int64s
    classes: int
    allowed: Int64s  # for each class; or null
    summaries: Annotated[Pointer, SUMMARY]  # or null
    listed: Annotated[Pointer, CANDIDATE]


class Opened(NamedTuple):
    """A frame that is ready to be searched."""

    row: Pointer
    best: float  # of the scores that are allowed
    normalizer: float
    first: int  # no label outside first..end is possible
    end: int


@inline
def _rebuild(frames: Frames, place: int, blank: int, row: Pointer) -> Opened:
    """Writes the scores that a GPU has listed into a row of -inf."""
    summary = frames.summaries[place]
    row[blank] = summary.blank
    best = summary.blank
    first = frames.classes
    end = 0
    for index in range(summary.first, summary.first + summary.count):
        token = frames.listed[index].token
        score = frames.listed[index].score
        row[token] = score
        best = max(best, score)
        first = min(first, token)
        end = max(end, token + 1)
    return Opened(row, best, summary.normalizer, first, end)


@inline
def open_frame(frames: Frames, sequence: int, position: int, blank: int, worker: int) -> Opened:
    """Returns a frame's row of scores and its statistics. `close_frame` must follow."""
    place = frames.offsets[sequence] + position * frames.frame_strides[sequence]
    if not is_null(frames.summaries):
        return _rebuild(frames, place, blank, frames.scores + worker * frames.classes)
    row = frames.scores + place
    top = row_maximum(row, frames.classes)
    total = row_exp_sum(row, frames.classes, top, row + frames.frame_strides[sequence])
    best = 1.0 * top  # as a float64
    if not is_null(frames.allowed):
        best = -math.inf
        for token in range(frames.classes):
            best = max(best, row[token] if frames.allowed[token] else -math.inf)
    return Opened(row, best, top + math.log(1.0 * total), 0, frames.classes)


@inline
def close_frame(frames: Frames, sequence: int, position: int, row: Pointer) -> None:
    """Puts -inf back into a row that was rebuilt from a list."""
    if not is_null(frames.summaries):
        summary = frames.summaries[frames.offsets[sequence] + position * frames.frame_strides[sequence]]
        for index in range(summary.first, summary.first + summary.count):
            row[frames.listed[index].token] = -math.inf
