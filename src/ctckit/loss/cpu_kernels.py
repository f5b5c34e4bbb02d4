"""The loss's two CPU kernels. `sweep` takes one sequence a task, `write_gradient` a run of frames.

Each class that a target uses has a column, the blank's being 0. `sweep` leaves each column's occupancy at
each frame; the lattice itself never outlives a task. A long lattice is worked in segments that stay in the
cache: the forward pass keeps a checkpoint at the start of each, and the backward pass recomputes it.
"""

import math
from typing import NamedTuple

from ctckit.loss.cpu_lattice import (
    ZERO,
    Lattice,
    slot_of,
    start_at,
    step_backward,
    step_forward,
    write_emissions,
)
from ctckit.runtime.cpu import Float64s, Int32s, Int64s, Kernel, Reals, Scores, inline, outline
from ctckit.runtime.exponential import exp_negative, row_exp_sum, row_maximum
from ctckit.runtime.memory import (
    Pointer,
    as_integers,
    clear,
    copy,
    is_null,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
)
from ctckit.runtime.simd import sum_of_lanes
from ctckit.runtime.target import LANES

_LN2 = math.log(2)


class Sweep(NamedTuple):
    logits: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    classes: int
    blank: int
    normalize: int
    merge_repeated: int
    input_lengths: Int64s
    target_lengths: Int64s
    labels: Int64s
    label_starts: Int64s
    label_stride: int
    column_stride: int
    pair_stride: int
    segment_frames: int
    losses: Float64s
    column_counts: Int32s  # (B,)
    column_classes: Int32s  # (B, column_stride)
    softmax: Reals  # (B, T, 2): each frame's shift, and the reciprocal of its sum
    occupancy: Reals  # (B, T, column_stride); null for the score alone
    worker_integers: Int32s
    worker_integers_stride: int
    worker_reals: Reals
    worker_reals_stride: int


@inline
def _read_target(job: Sweep, sequence: int, integers: Pointer) -> Lattice:
    """Numbers the target's classes. A length of -1 says that the frames are too few."""
    columns, may_skip = integers, integers + job.pair_stride
    column_of = integers + 2 * job.pair_stride  # by class; all zero between tasks
    classes = job.column_classes + sequence * job.column_stride
    labels = job.labels + (sequence * job.label_stride if is_null(job.label_starts) else job.label_starts[sequence])
    length = job.target_lengths[sequence]
    clear(integers, 2 * job.pair_stride)
    clear(classes, job.column_stride)
    classes[0] = job.blank
    count, needed = 1, length
    for pair in range(length):
        label = labels[pair]
        if column_of[label] == 0:
            column_of[label], classes[count] = count, label
            count += 1
        columns[pair] = column_of[label]
        if job.merge_repeated and pair > 0 and label == labels[pair - 1]:
            needed += 1
        else:
            may_skip[pair] = 1
    for column in range(count):
        column_of[classes[column]] = 0
    job.column_counts[sequence] = count
    frames = job.frames if is_null(job.input_lengths) else job.input_lengths[sequence]
    length = length if needed <= frames else -1
    return Lattice(frames, length, job.merge_repeated != 0, columns, may_skip, job.column_stride)


@outline
def _measure_row(row: Pointer, classes: int, next_row: Pointer, softmax: Pointer) -> float:
    """Records a frame's shift and reciprocal sum. Returns the sum, which is NaN for NaN or +inf scores."""
    shift = row_maximum(row, classes)
    softmax[0] = 0 if shift == -math.inf else shift
    total = row_exp_sum(row, classes, softmax[0], next_row)
    total = 1.0 if total == 0 else total
    softmax[1] = 1 / total
    return total


@outline
def _total(blanks: Pointer, labels: Pointer, length: int) -> tuple[float, int]:
    """The probability of having ended, as a mantissa and an exponent."""
    blank, label = slot_of(length), slot_of(max(length - 1, 0))
    blank_exponent = as_integers(blanks)[blank + LANES] + 0
    label_exponent = as_integers(labels)[label + LANES] if length > 0 else ZERO
    exponent = max(blank_exponent, label_exponent)
    blank_part = blanks[blank] * 0.5 ** min(exponent - blank_exponent, 200)
    return blank_part + labels[label] * 0.5 ** min(exponent - label_exponent, 200), exponent


@Kernel
def sweep(job: Sweep, sequence: int, worker: int) -> None:
    lattice = _read_target(job, sequence, job.worker_integers + worker * job.worker_integers_stride)
    frames, length = lattice.frames, lattice.length
    if length < 0:
        job.losses[sequence] = math.inf
        return
    logits = job.logits + sequence * job.sequence_stride
    classes, count = job.column_classes + sequence * job.column_stride, job.column_counts[sequence] + 0
    softmax = job.softmax + 2 * sequence * job.frames
    row_size, emissions_size, segment = 2 * job.pair_stride, 2 * job.column_stride, job.segment_frames
    blanks = job.worker_reals + worker * job.worker_reals_stride
    labels, back_blanks, back_labels = blanks + row_size, blanks + 2 * row_size, blanks + 3 * row_size
    kept = blanks + 4 * row_size
    emissions = kept + segment * row_size
    checkpoints = emissions + segment * emissions_size
    wants_gradient = not is_null(job.occupancy)

    start_at(blanks, labels, length, 0)
    last_start = (frames - 1) // segment * segment if wants_gradient else frames
    offset, product = 0.0, 1.0  # the loss of the shifted scores falls short by offset + log(product)
    for frame in range(frames):
        if wants_gradient and frame < last_start and frame % segment == 0:
            copy(checkpoints + frame // segment * 2 * row_size, blanks, 2 * row_size)
        row = logits + frame * job.frame_stride
        ahead = row + (4 if job.classes < 256 else 1) * job.frame_stride
        product *= _measure_row(row, job.classes, ahead, softmax + 2 * frame)
        if not job.normalize:
            offset, product = offset - softmax[2 * frame], product / product
        elif product > 1e280:
            offset, product = offset + math.log(product), 1.0
        slot = max(frame - last_start, 0)
        write_emissions(emissions + slot * emissions_size, job.column_stride, row, softmax[2 * frame], classes, count)
        step_forward(lattice, frame, emissions + slot * emissions_size, blanks, labels, kept + slot * row_size)

    total = _total(blanks, labels, length)
    loss = offset + math.log(product / total[0]) - total[1] * _LN2
    if total[1] < ZERO // 2 and not math.isnan(loss):
        loss = math.inf
    job.losses[sequence] = 0 if job.normalize and loss < 0 else loss
    if not (wants_gradient and math.isfinite(loss)):
        return

    start_at(back_blanks, back_labels, length, length)
    for start in range(last_start, -1, -segment):
        size = min(segment, frames - start)
        if start < last_start:
            copy(blanks, checkpoints + start // segment * 2 * row_size, 2 * row_size)
            for slot in range(size):
                frame, emitted = start + slot, emissions + slot * emissions_size
                row = logits + frame * job.frame_stride
                prefetch(row + 4 * job.frame_stride)
                write_emissions(emitted, job.column_stride, row, softmax[2 * frame], classes, count)
                step_forward(lattice, frame, emitted, blanks, labels, kept + slot * row_size)
        for slot in range(size - 1, -1, -1):
            frame, emitted = start + slot, emissions + slot * emissions_size
            occupancy = job.occupancy + (sequence * job.frames + frame) * job.column_stride
            for column in range(0, count, LANES):
                store(occupancy + column, splat(occupancy, 0))
            step_backward(lattice, frame, emitted, back_blanks, back_labels, kept + slot * row_size, total, occupancy)
            taken = splat(occupancy, 0)
            for column in range(0, count, LANES):
                taken += load(occupancy + column)
            if as_integers(emitted)[job.column_stride] != ZERO:
                occupancy[0] = max(1 - sum_of_lanes(taken), 0)


class Gradient(NamedTuple):
    logits: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    sequences: int
    classes: int
    normalize: int
    posteriors: int
    input_lengths: Int64s
    column_stride: int
    column_counts: Int32s
    column_classes: Int32s
    softmax: Reals
    occupancy: Reals
    weights: Float64s  # (B,): each loss's part in the result; 0 for an impossible target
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
    row = job.logits + (frame * job.frame_stride + sequence * job.sequence_stride)
    result = job.gradient + (frame * job.gradient_frame_stride + sequence * job.gradient_sequence_stride)
    index = sequence * job.frames + frame
    classes, occupancy = (
        job.column_classes + sequence * job.column_stride,
        job.occupancy + index * job.column_stride,
    )
    for column in range(job.column_counts[sequence]):
        by_class[classes[column]] = occupancy[column]
    weights, nothing = splat(by_class, weight), splat(by_class, 0)
    shift = splat(by_class, job.softmax[2 * index])
    scale = splat(by_class, job.softmax[2 * index + 1] if job.normalize and not job.posteriors else 0)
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
    """gradient = weight * (softmax - occupancy), in the order of its own memory."""
    by_class = job.worker_reals + worker * job.worker_reals_stride
    batch_major = job.gradient_frame_stride < job.gradient_sequence_stride
    inner_count = job.frames if batch_major else job.sequences
    first = task * job.task_frames
    outer, inner = first // inner_count, first % inner_count
    for index in range(first, min(first + job.task_frames, job.frames * job.sequences)):
        sequence, frame = (outer, inner) if batch_major else (inner, outer)
        weight = job.weights[sequence]
        if weight == 0 or not (is_null(job.input_lengths) or frame < job.input_lengths[sequence]):
            clear(job.gradient + index * job.classes, job.classes)
        else:
            if not is_null(job.upstream):
                weight *= job.upstream[sequence * job.upstream_stride]
            _write_row(job, sequence, frame, -weight if job.posteriors else weight, by_class)
        outer, inner = (outer, inner + 1) if inner + 1 < inner_count else (outer + 1, 0)
