"""The loss's first CPU kernel: a task takes one sequence through its lattice, and leaves its loss and occupancies.

Each class that a target uses has a column, the blank's being 0. The lattice itself never outlives a task. A long one
is worked in segments that stay in the cache: the forward pass keeps a checkpoint at the start of each, and the
backward pass recomputes it.
"""

import math
from typing import NamedTuple

from ctckit.lattice.extent import Labels, extent_of
from ctckit.lattice.reduction import report
from ctckit.lattice.value import LN_2, ZERO, slot_of
from ctckit.loss.cpu.lattice import (
    Lattice,
    start_at,
    step_backward,
    step_forward,
    write_delays,
    write_emissions,
)
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, Reals, Scores, inline, noinline
from ctckit.runtime.cpu.memory import (
    as_integers,
    clear,
    copy,
    is_null,
    load,
    prefetch,
    splat,
    store,
)
from ctckit.runtime.cpu.simd import sum_of_lanes
from ctckit.runtime.target import LANES


class Sweep(NamedTuple):
    """The scores, the targets and the options, and where the sweep leaves its results."""

    scores: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    sequences: int
    classes: int
    blank: int
    normalize: int
    is_probability: int
    merge_repeated: int
    zero_infinity: int
    reduction: int
    delay_penalty: float
    given: Labels
    column_stride: int
    pair_stride: int
    segment_frames: int
    losses: Float64s  # (B,), to be reduced
    finished: Int64s  # a count of sequences, from 0
    result: Reals  # null if only the gradient is wanted
    weights: Float64s  # (B,): each loss's part in the result; 0 for an impossible target
    column_counts: Int32s  # (B,)
    column_classes: Int32s  # (B, column_stride)
    softmax: Reals  # (B, T, 2): each frame's shift, and the reciprocal of its sum
    occupancy: Reals  # (B, T, column_stride); null for the score alone
    worker_integers: Int32s
    worker_integers_stride: int
    worker_reals: Reals
    worker_reals_stride: int


@inline
def _read_target(job: Sweep, sequence: int, integers: Pointer, delays: Pointer) -> Lattice:
    """Gives each of the target's classes a column, and returns its lattice.

    A length of -1 says that the frames are too few.
    """
    columns = integers
    may_skip = integers + job.pair_stride
    column_of = integers + 2 * job.pair_stride  # by class
    classes = job.column_classes + sequence * job.column_stride
    frames, length, labels = extent_of(job.given, sequence, job.frames)
    clear(integers, 2 * job.pair_stride)
    clear(classes, job.column_stride)
    classes[0] = job.blank
    count = 1
    needed = length  # frames: one for each label, and one for each blank that must part two equal ones
    for pair in range(length):
        column_of[labels[pair]] = 0
    for pair in range(length):
        label = labels[pair]
        if column_of[label] == 0:
            column_of[label] = count
            classes[count] = label
            count += 1
        columns[pair] = column_of[label]
        if job.merge_repeated and pair > 0 and label == labels[pair - 1]:
            needed += 1
        else:
            may_skip[pair] = 1
    job.column_counts[sequence] = count
    length = length if needed <= frames else -1
    merge_repeated = job.merge_repeated != 0
    is_delayed = job.delay_penalty != 0
    row_size = 2 * job.pair_stride
    return Lattice(frames, length, merge_repeated, columns, may_skip, job.column_stride, is_delayed, delays, row_size)


@noinline
def _measure_row(row: Pointer, classes: int, next_row: Pointer, softmax: Pointer) -> float:
    """Records a frame's shift and reciprocal sum. Returns the sum, which is NaN for NaN or +inf scores."""
    shift = row_maximum(row, classes)
    softmax[0] = 0 if shift == -math.inf else shift
    total = row_exp_sum(row, classes, softmax[0], next_row)
    total = 1.0 if total == 0 else total
    softmax[1] = 1 / total
    return total


@noinline
def _total(blanks: Pointer, labels: Pointer, length: int) -> tuple[float, int]:
    """Returns the probability of having ended, as a mantissa and an exponent."""
    blank = slot_of(length)
    label = slot_of(max(length - 1, 0))
    blank_exponent = as_integers(blanks)[blank + LANES] + 0
    label_exponent = as_integers(labels)[label + LANES] if length > 0 else ZERO
    exponent = max(blank_exponent, label_exponent)
    blank_part = blanks[blank] * 0.5 ** min(exponent - blank_exponent, 200)
    label_part = labels[label] * 0.5 ** min(exponent - label_exponent, 200)
    return blank_part + label_part, exponent


class _Rows(NamedTuple):
    """Where a worker keeps the rows of a lattice. A *slot* is a frame's place in the segment in hand."""

    blanks: Pointer  # the forward values at the present frame; `labels` follows it
    labels: Pointer
    back_blanks: Pointer
    back_labels: Pointer
    kept: Pointer  # for each slot, the labels' forward values
    emissions: Pointer  # for each slot
    checkpoints: Pointer  # for each segment but the last, `blanks` and `labels` at its start


@inline
def _rows_from(job: Sweep, start: Pointer, row_size: int) -> _Rows:
    """Lays the rows out in the memory from `start` on."""
    kept = start + 4 * row_size
    emissions = kept + job.segment_frames * row_size
    checkpoints = emissions + job.segment_frames * 2 * job.column_stride
    return _Rows(start, start + row_size, start + 2 * row_size, start + 3 * row_size, kept, emissions, checkpoints)


@inline
def _forward(job: Sweep, sequence: int, lattice: Lattice, rows: _Rows, last_start: int) -> tuple[float, float]:
    """Runs the forward recurrence on shifted scores, and keeps the segment from `last_start` on in the slots.

    Returns (offset, product). The loss of the shifted scores falls short by offset + log(product).
    """
    logits = job.scores + sequence * job.sequence_stride
    classes = job.column_classes + sequence * job.column_stride
    count = job.column_counts[sequence] + 0
    softmax = job.softmax + 2 * sequence * job.frames
    row_size = lattice.row_size
    segment = job.segment_frames
    wants_gradient = not is_null(job.occupancy)
    frames_ahead = 4 if job.classes < 256 else 1

    start_at(rows.blanks, rows.labels, lattice.length, 0)
    offset = 0.0
    product = 1.0
    if lattice.is_delayed:
        offset -= write_delays(lattice, job.delay_penalty)
    for frame in range(lattice.frames):
        if wants_gradient and frame < last_start and frame % segment == 0:
            copy(rows.checkpoints + frame // segment * 2 * row_size, rows.blanks, 2 * row_size)
        row = logits + frame * job.frame_stride
        product *= _measure_row(row, job.classes, row + frames_ahead * job.frame_stride, softmax + 2 * frame)
        if not job.normalize:
            offset = offset - softmax[2 * frame]
            product = product / product  # 1, unless a score was NaN or +inf
        elif product > 1e280:
            offset = offset + math.log(product)
            product = 1.0
        slot = max(frame - last_start, 0)
        emitted = rows.emissions + slot * 2 * job.column_stride
        write_emissions(emitted, job.column_stride, row, softmax[2 * frame], classes, count)
        step_forward(lattice, frame, emitted, rows.blanks, rows.labels, rows.kept + slot * row_size)
    return offset, product


@inline
def _recompute(job: Sweep, sequence: int, lattice: Lattice, rows: _Rows, start: int, size: int) -> None:
    """Fills the slots with the segment of `size` frames from `start`, going on from its checkpoint."""
    logits = job.scores + sequence * job.sequence_stride
    classes = job.column_classes + sequence * job.column_stride
    count = job.column_counts[sequence] + 0
    softmax = job.softmax + 2 * sequence * job.frames
    row_size = lattice.row_size
    copy(rows.blanks, rows.checkpoints + start // job.segment_frames * 2 * row_size, 2 * row_size)
    for slot in range(size):
        frame = start + slot
        emitted = rows.emissions + slot * 2 * job.column_stride
        row = logits + frame * job.frame_stride
        prefetch(row + 4 * job.frame_stride)
        write_emissions(emitted, job.column_stride, row, softmax[2 * frame], classes, count)
        step_forward(lattice, frame, emitted, rows.blanks, rows.labels, rows.kept + slot * row_size)


@inline
def _backward(
    job: Sweep, sequence: int, lattice: Lattice, rows: _Rows, last_start: int, total: tuple[float, int]
) -> None:
    """Runs the backward recurrence segment by segment, and writes each frame's occupancies."""
    count = job.column_counts[sequence] + 0
    start_at(rows.back_blanks, rows.back_labels, lattice.length, lattice.length)
    for start in range(last_start, -1, -job.segment_frames):
        size = min(job.segment_frames, lattice.frames - start)
        if start < last_start:
            _recompute(job, sequence, lattice, rows, start, size)
        for slot in range(size - 1, -1, -1):
            frame = start + slot
            emitted = rows.emissions + slot * 2 * job.column_stride
            kept = rows.kept + slot * lattice.row_size
            occupancy = job.occupancy + (sequence * job.frames + frame) * job.column_stride
            for column in range(0, count, LANES):
                store(occupancy + column, splat(occupancy, 0))
            step_backward(lattice, frame, emitted, rows.back_blanks, rows.back_labels, kept, total, occupancy)

            # The blank has what the labels leave, unless it is impossible here.
            taken = splat(occupancy, 0)
            for column in range(0, count, LANES):
                taken += load(occupancy + column)
            if as_integers(emitted)[job.column_stride] != ZERO:
                occupancy[0] = max(1 - sum_of_lanes(taken), 0)


@Kernel
def sweep(job: Sweep, sequence: int, worker: int) -> None:
    """Reports one sequence's loss, and writes its occupancies if the gradient is wanted."""
    delays = job.worker_reals + worker * job.worker_reals_stride
    lattice = _read_target(job, sequence, job.worker_integers + worker * job.worker_integers_stride, delays)
    if lattice.length < 0:
        report(job, job.sequences, sequence, 0, math.inf)
        return
    rows = _rows_from(job, delays + 2 * lattice.row_size, lattice.row_size)
    wants_gradient = not is_null(job.occupancy)
    segment = job.segment_frames
    last_start = (lattice.frames - 1) // segment * segment if wants_gradient else lattice.frames
    offset, product = _forward(job, sequence, lattice, rows, last_start)

    total = _total(rows.blanks, rows.labels, lattice.length)
    mantissa, exponent = total
    loss = offset + math.log(product / mantissa) - exponent * LN_2
    if exponent < ZERO // 2 and not math.isnan(loss):
        loss = math.inf
    report(job, job.sequences, sequence, lattice.length, loss)
    if wants_gradient and math.isfinite(loss):
        _backward(job, sequence, lattice, rows, last_start, total)
