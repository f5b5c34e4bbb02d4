"""Forced alignment on the CPU. A task owns a sequence, and a lane owns a pair: label i and the blank before it.

    blank'[i] = max(blank[i], label[i-1]) + the blank's score
    label'[i] = max(label[i], blank[i], label[i-1] unless the two labels are equal) + its score

Scores count from their frame's best, and are summed in float64 with no normalising, so that every device has the same
ties. Two bits a pair record the choices.
A long sequence is swept once without them, keeping a checkpoint for each segment. Then each segment is swept again,
from the last to the first, but only over the pairs that can reach the state at which the path is known to leave it.
"""

import math
from typing import NamedTuple

from ctckit.align.reference import SILENCE_SHARE
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, Reals, Scores, inline, noinline, workers_for
from ctckit.runtime.cpu.memory import copy, gather, is_null, load, read_count, store
from ctckit.runtime.cpu.simd import lane_bits, maximum, shift_up
from ctckit.runtime.sizes import Job, ceil_div, larger, root, round_up, smaller, where
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

CHOICE_BYTES = 1 << 20  # a sequence whose choices take more is swept in segments
CHECKPOINT_BYTES = 64 << 20
SHORTEST_SEGMENT = 512
_ALL_WORKERS_BYTES = 768 << 20
_PAIRS_A_NANOSECOND = 2
_NEVER = -math.inf


class Aligning(NamedTuple):
    """The job of `align_sequence`."""

    scores: Scores
    frame_stride: int
    sequence_stride: int
    frames: int
    classes: int
    blank: int
    input_lengths: Int64s
    target_lengths: Int64s
    labels: Int64s
    label_starts: Int64s
    label_stride: int
    skip_ends: int
    penalty: float
    segment: int  # frames
    padded: int  # room for the pairs, with one vector before them
    choice_stride: int  # vectors a frame
    reals: Float64s  # each worker's scratch, as is the next
    integers: Int32s
    real_stride: int
    integer_stride: int
    path: Int64s
    totals: Reals
    ids: Int64s
    counts: Int64s
    starts: Int64s
    ends: Int64s
    confidences: Reals
    stop: Int64s  # null, or a word that is set when the results are no longer wanted


class Lattice(NamedTuple):
    """One sequence's scores and target, and its place in a worker's scratch memory."""

    rows: Pointer
    frames: int
    size: int  # of the target
    blanks: Pointer
    labels: Pointer  # `padded` after the blanks
    barriers: Pointer  # -inf where a label equals the one before, else 0
    tops: Pointer  # each frame's greatest score
    emissions: Pointer  # this frame's, for each class in `used` and then the wildcard
    target: Pointer
    used: Pointer
    used_count: int
    choices: Pointer


@inline
def _is_stopped(job: Aligning) -> bool:
    return not is_null(job.stop) and read_count(job.stop) != 0


@inline
def _wildcard_score(job: Aligning, blank: float) -> float:
    return max(blank - job.penalty * SILENCE_SHARE, -job.penalty)


@inline
def step(job: Aligning, lattice: Lattice, frame: int, start: int, last: int, choices: Pointer, base: int) -> float:
    """Advances pairs `start` to `last` by one frame. It records choices from pair `base` on, unless that is negative.

    A vector's choices are one word. A bit of its low half says that the label before beat the pair's blank, and a bit
    of its high half that the pair's label was entered in this frame.

    Returns the score for passing over the frame, whatever is said in it.
    """
    row = lattice.rows + frame * job.frame_stride
    top = lattice.tops[frame]
    blank = row[job.blank] - top
    for index in range(lattice.used_count):
        lattice.emissions[lattice.used[index]] = row[lattice.used[index]] - top
    lattice.emissions[job.classes] = _wildcard_score(job, blank)
    below = load(lattice.labels + (start - LANES))
    for pair in range(start, last + 1, LANES):
        blanks = load(lattice.blanks + pair)
        labels = load(lattice.labels + pair)
        previous = shift_up(below, labels)
        below = labels
        entering = maximum(previous + load(lattice.barriers + pair), blanks)
        if base >= 0:
            choices[(pair - base) // LANES] = lane_bits(previous > blanks) | lane_bits(entering > labels) << 16
        store(lattice.blanks + pair, maximum(previous, blanks) + blank)
        store(lattice.labels + pair, maximum(entering, labels) + gather(lattice.emissions, lattice.target + pair))
    return max(blank, -job.penalty)


@inline
def step_back(lattice: Lattice, choices: Pointer, base: int, state: int) -> int:
    """Returns the state a frame earlier. Label i is state 2i + 1."""
    pair = state >> 1
    choice = choices[(pair - base) // LANES] >> (pair & (LANES - 1))
    label_before_won = choice & 1
    if state & 1 == 0:
        return state - label_before_won
    was_entered = choice >> 16 & 1
    skipped_blank = label_before_won if lattice.barriers[pair] == 0 else 0
    return state - was_entered * (1 + skipped_blank)


@noinline
def _sweep(
    job: Aligning, lattice: Lattice, first: int, end: int, lowest: int, highest: int, horizon: int, base: int
) -> None:
    """Advances through frames `first` to `end`, for paths that are in pairs `lowest` to `highest` at frame `horizon`.

    Pairs that those paths cannot pass go stale.
    """
    for frame in range(first, end):
        if _is_stopped(job):  # one segment of a day's recording takes seconds
            return
        before_first = lattice.blanks[0]
        before_last = max(lattice.blanks[lattice.size], lattice.labels[lattice.size - 1])
        start = max(lowest - (horizon - frame), 0) & -LANES
        choices = lattice.choices + (frame - first) * job.choice_stride
        passed = step(job, lattice, frame, start, min(highest, frame), choices, base)
        if job.skip_ends:
            lattice.blanks[0] = before_first + passed
            lattice.blanks[lattice.size] = before_last + passed


@inline
def _trace(job: Aligning, lattice: Lattice, first: int, end: int, base: int, state: int, states: Pointer) -> int:
    """Follows the path back from the state at the segment's last frame to the one before its first."""
    for frame in range(end - 1, first - 1, -1):
        states[frame] = state
        state = step_back(lattice, lattice.choices + (frame - first) * job.choice_stride, base, state)
    return state


@inline
def _best_path(job: Aligning, lattice: Lattice, checkpoints: Pointer, states: Pointer) -> float:
    """Writes each frame's state, and returns the path's score before normalising."""
    frames = lattice.frames
    size = lattice.size
    in_segments = lattice.frames > job.segment
    for index in range(2 * job.padded):
        lattice.blanks[index - LANES] = _NEVER
    lattice.blanks[0] = 0
    checkpoint_size = 2 * job.padded
    first_base = -1 if in_segments else 0  # in segments, the first sweep records no choices
    for first in range(0, frames, job.segment):
        if in_segments:
            copy(checkpoints + first // job.segment * checkpoint_size, lattice.blanks, checkpoint_size - LANES)
        end = min(first + job.segment, frames)
        _sweep(job, lattice, first, end, size - 1, size, frames - 1, first_base)

    ends_in_label = lattice.labels[size - 1] > lattice.blanks[size]
    state = 2 * size - 1 if ends_in_label else 2 * size
    total = max(lattice.blanks[size], lattice.labels[size - 1])
    if not _NEVER < total < math.inf:
        return _NEVER

    last_segment_start = (frames - 1) // job.segment * job.segment
    for first in range(last_segment_start, -1, -job.segment):
        end = min(first + job.segment, frames)
        pair = state >> 1
        base = 0
        if in_segments:
            base = max(pair - job.segment, 0) & -LANES
            checkpoint = checkpoints + first // job.segment * checkpoint_size
            for side in (base, job.padded + base):  # the blanks, and then the labels
                copy(lattice.blanks + side, checkpoint + side, pair - base + 1)
            _sweep(job, lattice, first, end, pair, pair, end - 1, base)
        if _is_stopped(job):  # the choices may be unwritten
            return _NEVER
        state = _trace(job, lattice, first, end, base, state, states)
    return total


@inline
def _read_rows(job: Aligning, rows: Pointer, frames: int, tops: Pointer, sums: Pointer) -> float:
    """Writes each frame's softmax statistics, and returns the sum of their normalisers."""
    total = 0.0
    product = 1.0
    for frame in range(frames):
        row = rows + frame * job.frame_stride
        top = row_maximum(row, job.classes)
        tops[frame] = top
        sums[frame] = row_exp_sum(row, job.classes, top, row + job.frame_stride)
        product *= sums[frame]
        if product > 1e200:  # one logarithm serves many frames
            total = total + math.log(product)
            product = 1.0
    return total + math.log(product)


@inline
def _write_tokens(job: Aligning, lattice: Lattice, sums: Pointer, offset: int) -> None:
    """Turns the states in `path` into classes, and writes each label's frames and confidence."""
    previous = -1
    mass = 0.0
    for frame in range(lattice.frames):
        state = job.path[offset + frame]
        row = lattice.rows + frame * job.frame_stride
        label = lattice.target[state >> 1] if state & 1 else job.blank
        slot = offset + (state >> 1)
        job.path[offset + frame] = label
        if state & 1:
            if state != previous:
                job.ids[slot] = label
                job.starts[slot] = frame
                mass = 0.0
            if label == job.classes:
                score = _wildcard_score(job, row[job.blank] - lattice.tops[frame])
            else:
                score = row[label] - lattice.tops[frame]
            mass += math.exp(score) / sums[frame]
            job.ends[slot] = frame + 1
            job.confidences[slot] = mass / (frame + 1 - job.starts[slot])
        previous = state


@Kernel
def align_sequence(job: Aligning, sequence: int, worker: int) -> None:
    """Aligns one sequence, and pads its results."""
    frames = job.frames if is_null(job.input_lengths) else job.input_lengths[sequence]
    size = job.target_lengths[sequence]
    label_start = sequence * job.label_stride if is_null(job.label_starts) else job.label_starts[sequence]
    given_labels = job.labels + label_start
    rows = job.scores + sequence * job.sequence_stride
    offset = sequence * job.frames

    # The worker's scratch memory, in the order in which it lies.
    blanks = job.reals + (worker * job.real_stride + LANES)
    labels = blanks + job.padded
    barriers = labels + job.padded
    tops = barriers + job.padded
    sums = tops + job.frames
    emissions = sums + job.frames
    checkpoints = emissions + (job.classes + 1)
    target = job.integers + worker * job.integer_stride
    used = target + job.padded
    choices = used + job.padded

    total = _NEVER
    if size <= frames and not _is_stopped(job):
        for index in range(job.classes + 1):
            emissions[index] = index == job.classes  # for now, whether the class is in `used` or needs no place there
        used_count = 0
        for index in range(job.padded):
            label = given_labels[index] if index < size else job.classes
            barriers[index] = _NEVER if index and label == target[index - 1] else 0.0
            target[index] = label
            if not emissions[label]:
                used[used_count] = label
                emissions[label] = 1
                used_count = used_count + 1
        lattice = Lattice(
            rows, frames, size, blanks, labels, barriers, tops, emissions, target, used, used_count, choices
        )
        normalizer = _read_rows(job, rows, frames, tops, sums)
        if _NEVER < normalizer < math.inf:
            total = _best_path(job, lattice, checkpoints, job.path + offset) - normalizer
        if total > _NEVER:
            _write_tokens(job, lattice, sums, offset)

    is_aligned = total > _NEVER
    job.totals[sequence] = total
    job.counts[sequence] = size if is_aligned else -1
    written_frames = frames if is_aligned else 0
    written_tokens = size if is_aligned else 0
    for slot in range(offset + written_frames, offset + job.frames):
        job.path[slot] = -1
    for slot in range(offset + written_tokens, offset + job.frames):
        job.ids[slot] = job.starts[slot] = job.ends[slot] = -1
        job.confidences[slot] = 0


def align(steps: Steps, job: Job, dtype: str) -> None:
    """Plans the launch: how long the segments are, how much scratch memory a worker needs, and how many work."""
    frames = job["frames"]
    sequences = job["sequences"]
    padded = round_up(job["width"] + 1, LANES) + LANES
    in_segments = 4 * frames * padded // LANES > CHOICE_BYTES
    # Past the budget for checkpoints, they and one segment's choices take equal room.
    spacing = smaller(16 * frames * padded // CHECKPOINT_BYTES, root(4 * LANES * frames * padded, 3))
    segment = where(in_segments, larger(SHORTEST_SEGMENT, spacing), larger(frames, 1))
    recorded_pairs = where(in_segments, smaller(padded, segment + 2 * LANES), padded)
    choice_stride = ceil_div(recorded_pairs, LANES)
    checkpoints = in_segments * ceil_div(frames, segment)

    reals = round_up(LANES + (3 + 2 * checkpoints) * padded + 2 * frames + job["classes"] + 1, 16)
    integers = round_up(2 * padded + segment * choice_stride, 32)
    most_workers = smaller(sequences, _ALL_WORKERS_BYTES // (8 * reals + 4 * integers))
    nanoseconds = sequences * frames * (padded // _PAIRS_A_NANOSECOND + job["classes"])
    workers = workers_for(steps, most_workers, nanoseconds)
    scratch = steps.scratch({"reals": 8 * workers * reals, "integers": 4 * workers * integers})
    job = {
        **job,
        **scratch,
        "segment": segment,
        "padded": padded,
        "choice_stride": choice_stride,
        "real_stride": reals,
        "integer_stride": integers,
    }
    align_sequence.launch(steps, dtype, sequences, workers, job)
