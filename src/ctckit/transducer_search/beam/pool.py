"""Takes hypotheses out of a sequence's pool, frame by frame, and chooses among them."""

from typing import Any

from ctckit.beam.cpu.history import compact, mark, moved, new_fork
from ctckit.beam.cpu.selection import LOWEST, NEVER, least_kept, log_add
from ctckit.beam.cpu.text import finish_text, future_of, is_whole
from ctckit.runtime.cpu.hashing import home_slot, mixed, next_slot
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import clear
from ctckit.runtime.cpu.records import Record
from ctckit.transducer_search.beam.job import Beam, Beams

NO_FRAME = 2**31 - 1


@inline
def earliest_frame(beam: Beam, least: int) -> int:
    """Returns the first frame from `least` on at which a hypothesis waits, or NO_FRAME."""
    earliest = NO_FRAME
    for index in range(beam.search.waiting):
        frame = beam.pool[index].frame
        earliest = min(earliest, frame if frame >= least else NO_FRAME)
    return earliest


@inline
def best_score(hypotheses: Any, count: int) -> float:
    best = LOWEST
    for index in range(count):
        best = max(best, hypotheses[index].score)
    return best


@inline
def _merge(kept: Record, other: Record) -> None:
    """Adds the paths of `other` to `kept`, which has the same text. The likelier best path stays."""
    acoustic = log_add(kept.acoustic, other.acoustic)
    kept.score += acoustic - kept.acoustic
    kept.acoustic = acoustic
    kept.by_blank = log_add(kept.by_blank, other.by_blank)
    if other.best > kept.best:
        kept.best = other.best
        kept.entry = other.entry
        kept.is_unrecorded = other.is_unrecorded
        kept.start = other.start
        kept.end = other.end
        kept.confidence = other.confidence


@noinline
def _gather(beam: Beam, first_frame: int, last_frame: int, taken: Any) -> int:
    """Copies those that wait at these frames to `taken`, with equal texts merged. Returns their number."""
    slots = 2 * beam.search.waiting
    count = 0
    clear(beam.places, slots)
    for index in range(beam.search.waiting):
        hypothesis = beam.pool[index]
        if not first_frame <= hypothesis.frame <= last_frame:
            continue
        slot = home_slot(hypothesis.digest, slots)
        while beam.places[slot] and taken[beam.places[slot] - 1].digest != hypothesis.digest:
            slot = next_slot(slot, slots)
        if beam.places[slot]:
            _merge(taken[beam.places[slot] - 1], hypothesis)
        else:
            taken[count] = hypothesis
            count += 1
            beam.places[slot] = count
    return count


@inline
def _remove(beam: Beam, frame: int) -> None:
    """Takes those that wait at that frame out of the pool."""
    kept = 0
    for index in range(beam.search.waiting):
        if beam.pool[index].frame != frame:
            beam.pool[kept] = beam.pool[index]
            kept += 1
    beam.search.waiting = kept


@inline
def _rank(hypothesis: Record, for_hotwords: bool) -> float:
    """Returns what a hypothesis competes with for a place, or -inf if it has one already or may not compete."""
    if hypothesis.is_kept or (for_hotwords and not hypothesis.text.credit > 0):
        return NEVER
    return hypothesis.score + hypothesis.text.credit if for_hotwords else hypothesis.score


@inline
def _keep_more(beam: Beam, taken: Any, count: int, keep: int, floor: float, for_hotwords: bool) -> None:
    """Marks the best that reach the floor and are not marked yet, the earlier of equals first."""
    passing = 0
    ties = count
    for index in range(count):
        beam.numbers[passing] = _rank(taken[index], for_hotwords)
        passing += beam.numbers[passing] >= floor
    if passing > keep:
        floor, ties = least_kept(beam.numbers, passing, keep)
    for index in range(count):
        rank = _rank(taken[index], for_hotwords)
        if rank > floor or (rank == floor and ties > 0):
            taken[index].is_kept = True
            ties -= rank == floor


@inline
def _best_whole(settings: Record, hypotheses: Any, count: int) -> int:
    """Returns the place of the best that would satisfy the lexicon, or -1."""
    best = -1
    score = NEVER
    for index in range(count):
        if hypotheses[index].score > score and is_whole(settings, hypotheses[index].text):
            best = index
            score = hypotheses[index].score
    return best


@noinline
def _choose(job: Beams, beam: Beam, taken: Any, count: int, floor: float, keeps_a_whole: bool) -> int:
    """Packs the best of one frame's hypotheses, and returns their number."""
    settings = job.language.settings[0]
    for index in range(count):
        taken[index].is_kept = False
    _keep_more(beam, taken, count, settings.beam_size, floor, False)
    if job.hopes:
        _keep_more(beam, taken, count, job.hopes, floor, True)
    reserve = _best_whole(settings, taken, count) if keeps_a_whole else -1
    kept = 0
    for index in range(count):
        if taken[index].is_kept or index == reserve:
            taken[kept] = taken[index]
            kept += 1
    return kept


@inline
def _record_label(beam: Beam, hypothesis: Record) -> None:
    """Enters a hypothesis's last label in the history, unless it is there already."""
    if hypothesis.is_unrecorded:
        entry = beam.history[beam.search.entries]
        entry.token = hypothesis.label
        entry.start = hypothesis.start
        entry.end = hypothesis.end
        entry.confidence = hypothesis.confidence
        entry.previous = hypothesis.entry
        hypothesis.entry = beam.search.entries
        hypothesis.is_unrecorded = False
        beam.search.entries += 1


@inline
def _recombine(beam: Beam, count: int, floor: float) -> None:
    """Gives each hypothesis in hand that has a better one's future the score -inf, and makes it a fork of that one."""
    hand = beam.hand
    places = beam.places
    slots = 2 * count
    clear(places, slots)
    for index in range(count):
        hypothesis = hand[index]
        if hypothesis.score + hypothesis.text.credit < floor:
            continue
        hypothesis.future = mixed(future_of(hypothesis.text) + hypothesis.text.hot_state, hypothesis.recent)
        slot = home_slot(hypothesis.future, slots)
        while places[slot] and hand[places[slot] - 1].future != hypothesis.future:
            slot = next_slot(slot, slots)
        if not places[slot]:
            places[slot] = index + 1
            continue
        winner = hand[places[slot] - 1]
        loser = hypothesis
        if hypothesis.score > winner.score:
            loser = winner
            winner = hypothesis
            places[slot] = index + 1
        _record_label(beam, winner)
        _record_label(beam, loser)
        winner.entry = new_fork(beam.history, beam.search, winner.entry, loser.entry, winner, loser)
        loser.score = NEVER


@inline
def open_frame(job: Beams, beam: Beam, frame: int) -> None:
    """Takes the best of those that wait at the earliest frame in hand, and drops the others there."""
    settings = job.language.settings[0]
    search = beam.search
    count = _gather(beam, frame, frame, beam.hand)
    _remove(beam, frame)
    # One that waits at a later frame has already paid for more sound, so it may set the floor.
    best = max(best_score(beam.hand, count), best_score(beam.pool, search.waiting))
    floor = max(best - settings.beam_threshold, LOWEST)
    if count > (1 if settings.prune else settings.beam_size):
        _recombine(beam, count, floor)
    is_last_chance = settings.closed and _best_whole(settings, beam.pool, search.waiting) < 0
    search.opened = _choose(job, beam, beam.hand, count, floor, is_last_chance)
    for index in range(search.opened):
        _record_label(beam, beam.hand[index])


@noinline
def trim(job: Beams, beam: Beam) -> None:
    """Leaves in the pool only what could be taken in hand at each frame. It works behind those that are in hand."""
    search = beam.search
    taken = beam.hand + beam.search.opened
    frame = earliest_frame(beam, 0)
    while frame != NO_FRAME:
        count = _gather(beam, frame, frame, taken)
        _remove(beam, frame)
        has_lexicon = job.language.settings[0].closed != 0
        kept = _choose(job, beam, taken, count, LOWEST, has_lexicon)
        for index in range(kept):
            beam.pool[search.waiting] = taken[index]
            search.waiting += 1
        frame = earliest_frame(beam, frame + 1)


@noinline
def collect(beam: Beam) -> None:
    """Drops the unsettled history that no hypothesis leads to."""
    search = beam.search
    clear(beam.places, search.entries - search.settled)
    for index in range(search.waiting):
        mark(beam.places, search, beam.pool[index].entry)
    compact(beam.history, search, beam.places)
    for index in range(search.waiting):
        beam.pool[index].entry = moved(beam.places, search, beam.pool[index].entry)
    search.settled = search.entries


@noinline
def finish(job: Beams, beam: Beam) -> None:
    """Writes how each text would end now, and leaves the search able to go on."""
    search = beam.search
    finals = job.finals + beam.sequence * job.pool_size
    entries = search.entries
    spare = beam.hand + job.pool_size
    floor = max(best_score(beam.pool, search.waiting) - job.language.settings[0].beam_threshold, LOWEST)
    # Paths that end in a blank just past the last frame come first. Others count only if none of those is good enough.
    for may_overshoot in (False, True):
        search.entries = entries
        last_frame = NO_FRAME if may_overshoot else search.end
        search.finals = _gather(beam, search.end, last_frame, beam.hand)
        is_enough = may_overshoot
        for index in range(search.finals):
            hypothesis = beam.hand[index]
            if not may_overshoot:
                hypothesis.score += hypothesis.by_blank - hypothesis.acoustic
                hypothesis.acoustic = hypothesis.by_blank
            finish_text(job.language, beam.hand + index, spare, False, finals[index])
            _record_label(beam, hypothesis)
            finals[index].entry = hypothesis.entry
            is_enough |= hypothesis.score >= floor and finals[index].score > NEVER
        if is_enough:
            break
    search.entries = entries
