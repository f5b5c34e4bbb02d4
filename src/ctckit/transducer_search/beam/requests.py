"""What a sequence asks of the network in a round.

The network's answer depends only on the text and the frame. So a round also asks for answers that will probably be
wanted soon, and the search can then take several steps without waiting. What is asked never changes its result.
"""

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import mixed
from ctckit.runtime.cpu.kernel import Kernel, inline, noinline
from ctckit.runtime.cpu.memory import clear, copy
from ctckit.runtime.cpu.records import Record
from ctckit.transducer_search.beam.job import Beam, Beams, step_size
from ctckit.transducer_search.beam.pool import best_score
from ctckit.transducer_search.beam.records import FIRST_LABEL, SOURCE, TARGET

_FREE, _IN_USE, _FIRST_STEP = range(3)  # a slot's mark; from the last on it says which step writes the slot


@inline
def _place_of(keys: Pointer, count: int, key: int) -> int:
    """Returns where the key is among the first `count`, or -1."""
    for index in range(count):
        if keys[index] == key:
            return index
    return -1


@inline
def answer_for(job: Beams, beam: Beam, hypothesis: Record, frame: int) -> int:
    """Returns the number of the answer for that text and frame, or -1 if it has not been asked for."""
    first = beam.sequence * job.answer_count
    place = _place_of(job.answer_keys + first, beam.search.answers, mixed(hypothesis.digest, frame))
    return place if place < 0 else first + place


@inline
def take_own_slot(job: Beams, beam: Beam, hypothesis: Record) -> bool:
    """Points a hypothesis at its own text's state. Returns False if the predictor has yet to make that."""
    slot = _place_of(job.slot_digests + beam.sequence * job.slot_count, beam.search.slots, hypothesis.digest)
    if slot >= 0:
        hypothesis.slot = slot
    return slot >= 0


@inline
def _ask_for_step(job: Beams, beam: Beam, hypothesis: Record) -> None:
    """Gives a hypothesis a slot of its own, and asks for the predictor's step that fills it."""
    search = beam.search
    marks = beam.places
    first = beam.sequence * job.slot_count
    slot = _place_of(marks, search.slots, _FREE)
    if slot < 0:
        slot = search.slots
        search.slots += 1
    marks[slot] = _FIRST_STEP + search.steps
    job.slot_digests[first + slot] = hypothesis.digest

    labels = job.slot_labels + (first + slot) * job.context
    for tap in range(job.context - 1):
        labels[tap] = -1 if hypothesis.slot < 0 else job.slot_labels[(first + hypothesis.slot) * job.context + tap + 1]
    labels[job.context - 1] = job.start if hypothesis.label < 0 else hypothesis.label % job.classes

    step = job.own_steps + (beam.sequence * job.most_rows + search.steps) * step_size(job.context)
    step[TARGET] = first + slot
    step[SOURCE] = -1 if hypothesis.slot < 0 else first + hypothesis.slot
    copy(step + FIRST_LABEL, labels, job.context)
    hypothesis.slot = slot
    search.steps += 1


@inline
def _free_answer(job: Beams, beam: Beam) -> int:
    """Returns the place of an answer for a frame that is over, or of one never used; -1 if there is neither."""
    search = beam.search
    frames = job.answer_frames + beam.sequence * job.answer_count
    for place in range(search.answers):
        if frames[place] < search.frame:
            return place
    return search.answers if search.answers < job.answer_count else -1


@noinline
def _ask(job: Beams, beam: Beam, hypothesis: Record, frame: int, is_needed: bool) -> None:
    """Asks for one answer, and for the predictor's step if that has not been taken."""
    search = beam.search
    marks = beam.places
    if frame >= search.end or search.rows == job.most_rows:
        return
    has_slot = take_own_slot(job, beam, hypothesis)
    if has_slot:
        marks[hypothesis.slot] = max(marks[hypothesis.slot], _IN_USE)
        if answer_for(job, beam, hypothesis, frame) >= 0:
            return
    place = _free_answer(job, beam)
    has_room = search.slots < job.slot_count or _place_of(marks, search.slots, _FREE) >= 0
    if not is_needed and (place < 0 or not (has_slot or has_room)):
        return
    if not has_slot:
        _ask_for_step(job, beam, hypothesis)

    answer = beam.sequence * job.answer_count + place
    job.answer_keys[answer] = mixed(hypothesis.digest, frame)
    job.answer_frames[answer] = frame
    search.answers = max(search.answers, place + 1)
    row = job.own_rows[beam.sequence * job.most_rows + search.rows]
    row.frame = frame - search.first
    row.slot = beam.sequence * job.slot_count + hypothesis.slot
    row.answer = answer
    row.step = max(marks[hypothesis.slot] - _FIRST_STEP, -1)
    search.rows += 1


@inline
def _mark_slots(beam: Beam, hypotheses: Pointer, count: int) -> None:
    """Marks the slots of these hypotheses as in use."""
    for index in range(count):
        if hypotheses[index].slot >= 0:
            beam.places[hypotheses[index].slot] = _IN_USE


@inline
def ask(job: Beams, beam: Beam) -> None:
    """Asks for what the hypotheses in hand lack, and then for likely answers while there is room."""
    search = beam.search
    clear(beam.places, search.slots)
    _mark_slots(beam, beam.pool, search.waiting)
    _mark_slots(beam, beam.hand, search.opened)
    unspent = 0
    for place in range(search.answers):
        unspent += job.answer_frames[beam.sequence * job.answer_count + place] >= search.frame
    if unspent + search.opened > job.answer_count:
        search.answers = 0

    for index in range(search.opened):
        _ask(job, beam, beam.hand[index], search.frame, True)

    best = max(best_score(beam.hand, search.opened), best_score(beam.pool, search.waiting))
    floor = best - job.guess_margin
    for index in range(search.waiting):
        hypothesis = beam.pool[index]
        if hypothesis.score + hypothesis.text.credit >= floor:
            _ask(job, beam, hypothesis, hypothesis.frame, False)
    for ahead in range(1, job.frames_ahead + 1):
        for index in range(search.opened):
            hypothesis = beam.hand[index]
            if hypothesis.score + hypothesis.text.credit >= floor:
                _ask(job, beam, hypothesis, search.frame + ahead, False)


@Kernel
def join_requests(job: Beams, task: int, worker: int) -> None:
    """Lists all sequences' requests in their order, so that the network's products are the same on every run."""
    steps = 0
    rows = 0
    size = step_size(job.context)
    for sequence in range(job.sequences):
        search = job.searches[sequence]
        copy(job.all_steps + steps * size, job.own_steps + sequence * job.most_rows * size, search.steps * size)
        for index in range(search.rows):
            job.all_rows[rows] = job.own_rows[sequence * job.most_rows + index]
            if job.all_rows[rows].step >= 0:
                job.all_rows[rows].step += steps
            rows += 1
        steps += search.steps
    job.totals[0] = steps
    job.totals[1] = rows
