"""Answers a round of the beam search on the CPU, with the greedy search's layers.

A crew of threads shares out the rows of each matrix, so the weights are read once for many requests.
"""

import math
from typing import NamedTuple

import numpy as np

from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.crew import BOARD_WORDS, Crew, share, takes_part
from ctckit.runtime.cpu.exponential import row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import clear, copy, is_null, load_first
from ctckit.runtime.cpu.simd import any_lane
from ctckit.runtime.sizes import Int, Job, smaller
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES
from ctckit.transducer_search.beam.job import Rows, step_size
from ctckit.transducer_search.beam.records import BLANK, FIRST_DURATION, FIRST_LABEL, LISTED, SOURCE, TARGET
from ctckit.transducer_search.cpu import network as layers
from ctckit.transducer_search.cpu.network import MOST_SLOTS, Layers, Places, slot_at
from ctckit.transducer_search.network import Network


class Round(NamedTuple):
    """What one round asks of the network, and where its answers go. records.py has their layouts."""

    network: Layers
    blank: int
    allowed: Int64s  # for each class; or null
    most_tokens: int
    token_threshold: float

    all_steps: Int32s
    step_count: int
    all_rows: Rows
    row_count: int
    answers: Float64s
    answer_stride: int
    states: Reals  # for each slot of each sequence: h and c of each layer, and then the projected output
    state_stride: int
    slot_count: int

    members: int  # of the crew
    board: Int64s
    numbers: Int64s  # 0, 1, 2, ...


@inline
def _predicted(job: Round, slot: int) -> Pointer:
    """Returns the projected output that a slot keeps, at the end of its state."""
    return job.states + ((slot + 1) * job.state_stride - job.network.joint_size)


@inline
def _step_at(job: Round, number: int) -> Pointer:
    return job.all_steps + number * step_size(job.network.context)


@inline
def _take_steps(job: Round, first: int, count: int, crew: Crew) -> None:
    """Takes `count` of the round's steps of the predictor together, and keeps their new states."""
    network = job.network
    places = Places(job.numbers, count)
    while takes_part(crew):
        for index in share(crew, count):
            step = _step_at(job, first + index)
            slot = slot_at(network, index)
            clear(slot.h, network.slot_stride)
            if step[SOURCE] >= 0:
                layers.load_cells(network, slot, job.states + step[SOURCE] * job.state_stride)
            layers.embed(network, slot, step + FIRST_LABEL)
    layers.advance_predictor(network, places, crew)
    while takes_part(crew):
        layers.project(network, places, crew)
    while takes_part(crew):
        for index in share(crew, count):
            target = _step_at(job, first + index)[TARGET]
            slot = slot_at(network, index)
            layers.save_cells(network, slot.new_h, slot.c, job.states + target * job.state_stride)
            copy(_predicted(job, target), slot.predicted, network.joint_size)


@inline
def _normalizer(logits: Pointer, count: int) -> float:
    """Returns the logarithm of the sum of the logits' exponentials."""
    top = row_maximum(logits, count)
    return top + math.log(np.float64(row_exp_sum(logits, count, top, logits)))


@inline
def _insert(labels: Pointer, listed: int, token: int, score: float) -> None:
    """Puts a label into a sorted list, after its equals. What stood at `listed` is lost."""
    place = listed
    while place > 0 and labels[2 * place - 1] < score:
        labels[2 * place] = labels[2 * place - 2]
        labels[2 * place + 1] = labels[2 * place - 1]
        place -= 1
    labels[2 * place] = token
    labels[2 * place + 1] = score


@inline
def _list_labels(job: Round, logits: Pointer, labels: Pointer) -> int:
    """Writes the likeliest labels with their logits, and returns their number."""
    classes = job.network.classes
    listed = 0
    best = row_maximum(logits, classes) if is_null(job.allowed) else logits[job.blank]
    floor = max(best - job.token_threshold, -1e300)
    for start in range(0, classes, LANES):
        scores = load_first(logits + start, classes - start, -math.inf)
        if not any_lane(scores > floor - 1 - 1e-6 * abs(floor)):  # with a margin, as the lanes round the floor
            continue
        for token in range(start, min(start + LANES, classes)):
            is_allowed = token != job.blank and (is_null(job.allowed) or job.allowed[token] != 0)
            is_better = listed < job.most_tokens or logits[token] > labels[2 * listed - 1]
            if is_allowed and logits[token] >= floor and is_better:
                _insert(labels, min(listed, job.most_tokens - 1), token, logits[token])
                listed = min(listed + 1, job.most_tokens)
                floor = max(floor, labels[1] - job.token_threshold)
    while listed and labels[2 * listed - 1] < floor:
        listed -= 1
    return listed


@noinline
def _answer(job: Round, logits: Pointer, answer: Pointer) -> None:
    """Writes the answer for one row of the joint's logits."""
    classes = job.network.classes
    durations = job.network.duration_count
    normalizer = _normalizer(logits, classes)
    timing = _normalizer(logits + classes, durations) if durations else 0.0
    if not math.isfinite(normalizer + timing):
        answer[LISTED] = -1
        return
    answer[BLANK] = logits[job.blank] - normalizer
    answer[FIRST_DURATION] = 0
    for index in range(durations):
        answer[FIRST_DURATION + index] = logits[classes + index] - timing
    labels = answer + (FIRST_DURATION + max(durations, 1))
    listed = _list_labels(job, logits, labels)
    for index in range(listed):
        labels[2 * index + 1] -= normalizer
    answer[LISTED] = listed


@inline
def _answer_rows(job: Round, first: int, count: int, crew: Crew) -> None:
    """Takes `count` of the round's rows through the joint together, and answers them."""
    network = job.network
    while takes_part(crew):
        for index in range(count):
            row = job.all_rows[first + index]
            layers.activate(network, index, _predicted(job, row.slot), row.slot // job.slot_count, row.frame, crew)
    while takes_part(crew):
        layers.score(network, Places(job.numbers, count), crew)
    while takes_part(crew):
        for index in share(crew, count):
            answer = job.answers + job.all_rows[first + index].answer * job.answer_stride
            _answer(job, layers.logits_at(network, index), answer)


@Kernel
def prepare_round(job: Round, task: int, worker: int) -> None:
    """Clears the crew's board, and fills in `numbers`."""
    clear(job.board, job.members * BOARD_WORDS)
    for number in range(MOST_SLOTS):
        job.numbers[number] = number


@Kernel
def answer_round(job: Round, member: int, worker: int) -> None:
    """Does one member's share of all the round's steps, and then of its rows."""
    crew = Crew(job.board, job.members, member)
    for first in range(0, job.step_count, MOST_SLOTS):
        _take_steps(job, first, min(job.step_count - first, MOST_SLOTS), crew)
    for first in range(0, job.row_count, MOST_SLOTS):
        _answer_rows(job, first, min(job.row_count - first, MOST_SLOTS), crew)


class Answering:
    """Writes the network's part of the rounds into a plan."""

    def __init__(self, steps: Steps, job: Job, network: Network) -> None:
        self._steps = steps
        self._dtype = network.dtype
        sizes = layers.sizes_of(network)
        real_bytes = FLOAT_BYTES[real_dtype(network.dtype)]
        slots = smaller(job["sequences"] * job["most_rows"], MOST_SLOTS)
        members = layers.crew_size(steps, network, job["sequences"], turns=1)
        parts = {"board": 8 * BOARD_WORDS * members, "numbers": 8 * MOST_SLOTS}
        parts["slot_memory"] = slots * (sizes["slot_stride"] * real_bytes)
        parts["column_memory"] = slots * (sizes["column_stride"] * real_bytes)
        self._job = {**job, **sizes, **steps.scratch(parts), "members": members}

    def answer(self, step_count: Int, row_count: Int) -> None:
        job = {**self._job, "step_count": step_count, "row_count": row_count}
        prepare_round.launch(self._steps, self._dtype, tasks=1, workers=1, job=job)
        answer_round.launch(self._steps, self._dtype, job["members"], job["members"], job)
