"""One sequence's way through the CPU's search: its start, its choices and its end. reference.py defines the rules."""

import math
from typing import NamedTuple

import numpy as np

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import clear, copy, is_null, load_first
from ctckit.runtime.cpu.simd import any_lane
from ctckit.runtime.target import LANES
from ctckit.transducer_search.cpu.job import Search
from ctckit.transducer_search.cpu.network import Slot, embed, load_cells, logits_at, save_cells

_FAILED = -1


class _Best(NamedTuple):
    """The likeliest of some logits."""

    place: int
    total: float  # of the softmax, in which the best counts 1; NaN if the logits are not sound


@inline
def goes_on(job: Search, sequence: int) -> bool:
    """Says whether a sequence has frames left and room for more labels, and has not failed."""
    progress = job.progress[sequence]
    return progress.count != _FAILED and progress.count < job.capacity and progress.frame < progress.length


@inline
def _cells_offset(job: Search, sequence: int) -> int:
    return sequence * job.network.layer_count * 2 * job.network.units


@noinline
def begin(job: Search, sequence: int, slot: Slot) -> None:
    """Puts a sequence into a slot, from its start or from the state that was given."""
    recent = job.recent + sequence * job.network.context
    clear(slot.h, job.network.slot_stride)
    if is_null(job.given_progress):
        progress = job.progress[sequence]
        progress.score = progress.length = progress.frame = progress.on_frame = progress.padding = 0
        progress.has_new_label = 1
        for tap in range(job.network.context):
            recent[tap] = job.start if tap == job.network.context - 1 else -1
    else:
        job.progress[sequence] = job.given_progress[sequence]
        copy(recent, job.given_recent + sequence * job.network.context, job.network.context)
        load_cells(job.network, slot, job.given_cells + _cells_offset(job, sequence))

    progress = job.progress[sequence]
    progress.frame -= progress.length  # an earlier search may have moved past its own last frame
    progress.length = job.frames if is_null(job.lengths) else job.lengths[sequence]
    progress.count = 0
    embed(job.network, slot, job.recent + sequence * job.network.context)


@noinline
def finish(job: Search, sequence: int, slot: Slot) -> None:
    """Reports a sequence that has ended, pads its results, and keeps its state."""
    progress = job.progress[sequence]
    job.counts[sequence] = progress.count
    job.scores[sequence] = math.nan if progress.count == _FAILED else progress.score
    first_unused = sequence * job.capacity + max(progress.count, 0)
    for place in range(first_unused, (sequence + 1) * job.capacity):
        job.ids[place] = job.starts[place] = job.ends[place] = -1
        job.confidences[place] = 0
    save_cells(job.network, slot.h, slot.c, job.cells + _cells_offset(job, sequence))


@noinline
def _best_of(logits: Pointer, count: int) -> _Best:
    """Finds the greatest logit, and the sum of the softmax. Ties go to the lowest place."""
    top = row_maximum(logits, count)
    place = 0
    while place + LANES < count and not any_lane(load_first(logits + place, LANES, 0) == top):
        place += LANES
    while place + 1 < count and logits[place] != top:
        place += 1
    return _Best(place, np.float64(row_exp_sum(logits, count, top, logits)))


@inline
def _take(job: Search, sequence: int, logits: Pointer) -> None:
    """Takes one step, by the logits of the sequence's frame."""
    progress = job.progress[sequence]
    classes = job.network.classes
    durations = job.network.duration_count
    label = _best_of(logits, classes)
    timing = _best_of(logits + classes, durations) if durations else _Best(0, 1.0)
    if not label.total * timing.total > 0:
        progress.count = _FAILED
        return

    duration = job.durations[timing.place]
    is_blank = label.place == job.blank
    if not is_blank:
        recent = job.recent + sequence * job.network.context
        for tap in range(job.network.context - 1):
            recent[tap] = recent[tap + 1]
        recent[job.network.context - 1] = label.place
        progress.has_new_label = 1
        progress.on_frame += 1
    must_move = is_blank or progress.on_frame == job.max_symbols
    move = max(duration, 1) if must_move else duration
    if not is_blank or job.keeps_blanks:
        place = sequence * job.capacity + progress.count
        job.ids[place] = label.place
        job.starts[place] = progress.frame
        job.ends[place] = progress.frame + (move if job.keeps_blanks else max(duration, 1))
        job.confidences[place] = 1 / label.total
        progress.count += 1
    progress.score -= math.log(label.total * timing.total)
    progress.frame += move
    if move > 0:
        progress.on_frame = 0


@noinline
def choose(job: Search, sequence: int, slot: Slot, first_column: int) -> None:
    """Steps through the sequence's window as far as its next label, and makes that the predictor's next input."""
    progress = job.progress[sequence]
    if progress.has_new_label:  # which the predictor has just read
        copy(slot.h, slot.new_h, job.network.layer_count * job.network.padded_units)
        progress.has_new_label = 0
    first_frame = progress.frame
    while goes_on(job, sequence) and not progress.has_new_label and progress.frame - first_frame < job.tally[0].window:
        column = first_column + progress.frame - first_frame
        _take(job, sequence, logits_at(job.network, column))
    if progress.has_new_label:
        embed(job.network, slot, job.recent + sequence * job.network.context)
