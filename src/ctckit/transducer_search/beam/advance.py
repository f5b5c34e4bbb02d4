"""A transducer's beam search. A task owns one sequence, and runs until it needs an answer from the network.

With p and d the probabilities of the classes and of the durations for text y at frame t, each duration n gives

    paths(y, t + n)     += paths(y, t) * p[blank] * d[n]        if n > 0
    paths(y + c, t + n) += paths(y, t) * p[c] * d[n]

RNN-T has one duration, which is 1 for the blank and 0 for a label. Hypotheses wait in a pool, each at its frame. A step
takes those of the earliest frame in hand, sums equal texts, keeps the best, and puts their successors into the pool. So
a text is ranked only against others that have heard the same sound. After `max_symbols` steps on one frame, only the
blank may follow.

A path ends as in `transducer_loss`, with a blank that lands just past the last frame. If pruning has left no such path
within the beam's threshold, any step that gets there or further will do.

Texts with the same future share a place, as in the CTC search. A hotword's bonus counts once it is whole, and a few
more places go to texts that have begun one, ranked with an advance on its bonus.
"""

import math
from typing import NamedTuple

from ctckit.beam.cpu.selection import LOWEST, NEVER
from ctckit.beam.cpu.text import add_token, is_whole, may_choose, readings_of, worth_of
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import mixed
from ctckit.runtime.cpu.kernel import Kernel, inline, noinline
from ctckit.runtime.cpu.records import Record
from ctckit.transducer_search.beam import pool, requests
from ctckit.transducer_search.beam.job import Beam, Beams
from ctckit.transducer_search.beam.records import BLANK, DONE, FAILED, FIRST_DURATION, LISTED, NEEDS_HISTORY, SEARCHING


class _Arc(NamedTuple):
    """A choice of the class, which each duration then takes to another frame."""

    log_probability: float
    is_blank: bool
    is_sure: bool  # whether it escapes the cutoff


@inline
def _move_of(job: Beams, duration: int, arc: _Arc) -> int:
    """Returns how many frames an arc moves on, with the duration of that number."""
    return job.moves[2 * duration + (1 if arc.is_blank else 0)]


@noinline
def _follow(job: Beams, beam: Beam, child: Record, arc: _Arc, answer: Pointer, cutoff: float) -> float:
    """Puts a copy of `child`, which has its parent's scores, into the pool for each duration. Returns the cutoff."""
    settings = job.language.settings[0]
    search = beam.search
    worth = worth_of(settings, child.text)
    durations = answer + FIRST_DURATION
    likeliest = NEVER
    for index in range(job.move_count):
        if not arc.is_blank or _move_of(job, index, arc) > 0:
            likeliest = max(likeliest, durations[index])
    for index in range(job.move_count):
        move = _move_of(job, index, arc)
        gain = arc.log_probability + durations[index]
        if durations[index] < likeliest - job.duration_threshold:
            continue
        score = child.acoustic + gain + worth
        if arc.is_blank and move == 0:
            continue
        least = LOWEST if arc.is_sure else cutoff
        if not score + child.text.credit >= least:  # NaN is turned away too
            continue
        if search.waiting + search.opened == job.pool_size:
            pool.trim(job, beam)
        beam.pool[search.waiting] = child
        added = beam.pool[search.waiting]
        search.waiting += 1
        added.frame = search.frame + move
        added.score = score
        added.acoustic += gain
        added.best += gain
        added.by_blank = added.acoustic if arc.is_blank else NEVER
        if not arc.is_blank:
            added.start = search.frame
            added.end = search.frame + max(move, 1)
        cutoff = max(cutoff, score - settings.beam_threshold)
    return cutoff


@inline
def _extend(job: Beams, beam: Beam, index: int, answer: Pointer, cutoff: float) -> float:
    """Puts the successors of one hypothesis in hand into the pool. Returns the cutoff."""
    language = job.language
    settings = job.language.settings[0]
    parent = beam.hand[index]
    labels = answer + (FIRST_DURATION + job.move_count)
    listed = int(answer[LISTED]) if beam.search.depth < job.max_symbols else 0
    is_sure = settings.closed != 0 and is_whole(settings, parent.text)  # so that a lexicon always leaves an answer
    if is_sure or not listed or answer[BLANK] >= labels[1] - job.blank_threshold:  # against the best label's score
        cutoff = _follow(job, beam, parent, _Arc(answer[BLANK], True, is_sure), answer, cutoff)

    choices = 1 + readings_of(language, parent.text)
    for option in range(listed * choices):
        place, choice = divmod(option, choices)
        token = int(labels[2 * place])
        log_probability = labels[2 * place + 1]
        if choices > 1 and not may_choose(language, token, choice):
            continue
        beam.hand[job.pool_size] = parent
        child = beam.hand[job.pool_size]
        if not add_token(language, child.text, token, choice):
            continue
        child.text.credit = language.hot_states[child.text.hot_state].credit
        child.label = token + choice * job.classes
        child.confidence = math.exp(log_probability)
        child.digest = mixed(parent.digest, child.label)
        child.recent = (parent.recent << 16) ^ (child.label + 1)
        child.is_unrecorded = True
        cutoff = _follow(job, beam, child, _Arc(log_probability, False, False), answer, cutoff)
    return cutoff


@inline
def _has_answers(job: Beams, beam: Beam) -> bool:
    """Says whether the network has answered for every hypothesis in hand."""
    for index in range(beam.search.opened):
        hypothesis = beam.hand[index]
        if not requests.take_own_slot(job, beam, hypothesis):
            return False
        if requests.answer_for(job, beam, hypothesis, hypothesis.frame) < 0:
            return False
    return True


@inline
def _step(job: Beams, beam: Beam) -> None:
    """Replaces the hypotheses in hand with their successors in the pool."""
    search = beam.search
    cutoff = LOWEST
    for index in range(search.opened):
        number = requests.answer_for(job, beam, beam.hand[index], search.frame)
        answer = job.answers + number * job.answer_stride
        if answer[LISTED] < 0:
            search.status = FAILED
            return
        cutoff = _extend(job, beam, index, answer, cutoff)
    search.opened = 0
    if search.waiting > job.pool_limit:
        pool.trim(job, beam)


@inline
def _begin_step(job: Beams, beam: Beam) -> None:
    """Takes the next hypotheses in hand, or else says why the search stops."""
    search = beam.search
    if search.entries - search.settled > job.unsettled_limit:
        pool.collect(beam)
    frame = pool.earliest_frame(beam, 0)
    if search.entries + 2 * job.pool_size > job.history_size:  # a label and a fork for each
        search.status = NEEDS_HISTORY
    elif frame >= search.end:
        pool.finish(job, beam)
        search.status = DONE
    else:
        search.depth = search.depth + 1 if frame == search.frame else 0
        search.frame = frame
        pool.open_frame(job, beam, frame)


@Kernel
def advance_beams(job: Beams, sequence: int, worker: int) -> None:
    """Searches one sequence until it needs the network, needs more room, fails or ends."""
    search = job.searches[sequence]
    scratch = worker * job.scratch_stride
    waiting = job.pools + sequence * job.pool_size
    hand = job.in_hand + sequence * (job.pool_size + 1)
    history = job.histories + sequence * job.history_size
    beam = Beam(sequence, search, waiting, hand, history, job.numbers + scratch, job.places + scratch)
    search.steps = search.rows = 0
    while search.status == SEARCHING:
        if not search.opened:
            _begin_step(job, beam)
        elif _has_answers(job, beam):
            _step(job, beam)
        else:
            requests.ask(job, beam)
            return
