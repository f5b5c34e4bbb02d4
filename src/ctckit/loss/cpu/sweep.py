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
    """Numbers the target's classes. A length of -1 says that the frames are too few."""
    columns = integers
    may_skip = integers + job.pair_stride
    column_of = integers + 2 * job.pair_stride  # by class
    classes = job.column_classes + sequence * job.column_stride
    frames, length, labels = extent_of(job.given, sequence, job.frames)
    clear(integers, 2 * job.pair_stride)
    clear(classes, job.column_stride)
    classes[0] = job.blank
    count, needed = 1, length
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
    delay = job.delay_penalty != 0, delays, 2 * job.pair_stride
    return Lattice(frames, length, job.merge_repeated != 0, columns, may_skip, job.column_stride, *delay)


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
    return blank_part + labels[label] * 0.5 ** min(exponent - label_exponent, 200), exponent


@Kernel
def sweep(job: Sweep, sequence: int, worker: int) -> None:
    delays = job.worker_reals + worker * job.worker_reals_stride
    lattice = _read_target(job, sequence, job.worker_integers + worker * job.worker_integers_stride, delays)
    frames, length = lattice.frames, lattice.length
    if length < 0:
        report(job, job.sequences, sequence, 0, math.inf)
        return
    logits = job.scores + sequence * job.sequence_stride
    classes = job.column_classes + sequence * job.column_stride
    count = job.column_counts[sequence] + 0
    softmax = job.softmax + 2 * sequence * job.frames
    row_size = 2 * job.pair_stride
    emissions_size = 2 * job.column_stride
    segment = job.segment_frames
    blanks = delays + 2 * row_size
    labels = blanks + row_size
    back_blanks = blanks + 2 * row_size
    back_labels = blanks + 3 * row_size
    kept = blanks + 4 * row_size
    emissions = kept + segment * row_size
    checkpoints = emissions + segment * emissions_size
    wants_gradient = not is_null(job.occupancy)

    start_at(blanks, labels, length, 0)
    last_start = (frames - 1) // segment * segment if wants_gradient else frames
    offset, product = 0.0, 1.0  # the loss of the shifted scores falls short by offset + log(product)
    if lattice.is_delayed:
        offset -= write_delays(lattice, job.delay_penalty)
    for frame in range(frames):
        if wants_gradient and frame < last_start and frame % segment == 0:
            copy(checkpoints + frame // segment * 2 * row_size, blanks, 2 * row_size)
        row = logits + frame * job.frame_stride
        ahead = row + (4 if job.classes < 256 else 1) * job.frame_stride
        product *= _measure_row(row, job.classes, ahead, softmax + 2 * frame)
        if not job.normalize:
            offset = offset - softmax[2 * frame]
            product = product / product
        elif product > 1e280:
            offset = offset + math.log(product)
            product = 1.0
        slot = max(frame - last_start, 0)
        write_emissions(emissions + slot * emissions_size, job.column_stride, row, softmax[2 * frame], classes, count)
        step_forward(lattice, frame, emissions + slot * emissions_size, blanks, labels, kept + slot * row_size)

    total = _total(blanks, labels, length)
    loss = offset + math.log(product / total[0]) - total[1] * LN_2
    if total[1] < ZERO // 2 and not math.isnan(loss):
        loss = math.inf
    report(job, job.sequences, sequence, length, loss)
    if not (wants_gradient and math.isfinite(loss)):
        return

    start_at(back_blanks, back_labels, length, length)
    for start in range(last_start, -1, -segment):
        size = min(segment, frames - start)
        if start < last_start:
            copy(blanks, checkpoints + start // segment * 2 * row_size, 2 * row_size)
            for slot in range(size):
                frame = start + slot
                emitted = emissions + slot * emissions_size
                row = logits + frame * job.frame_stride
                prefetch(row + 4 * job.frame_stride)
                write_emissions(emitted, job.column_stride, row, softmax[2 * frame], classes, count)
                step_forward(lattice, frame, emitted, blanks, labels, kept + slot * row_size)
        for slot in range(size - 1, -1, -1):
            frame = start + slot
            emitted = emissions + slot * emissions_size
            occupancy = job.occupancy + (sequence * job.frames + frame) * job.column_stride
            for column in range(0, count, LANES):
                store(occupancy + column, splat(occupancy, 0))
            step_backward(lattice, frame, emitted, back_blanks, back_labels, kept + slot * row_size, total, occupancy)
            taken = splat(occupancy, 0)
            for column in range(0, count, LANES):
                taken += load(occupancy + column)
            if as_integers(emitted)[job.column_stride] != ZERO:
                occupancy[0] = max(1 - sum_of_lanes(taken), 0)
