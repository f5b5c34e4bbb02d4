"""CTC prefix beam search. A task owns one sequence, and can stop after any frame and go on later.

For a prefix y whose last label is c, and the frame's probabilities p:

    after_blank'(y) = p[blank] * (after_blank(y) + in_label(y))
    in_label'(y)    = p[c] * (in_label(y) + after_blank(x) + in_label(x))      where x is y without c

The last term is left out if x also ends in c. The same recurrence with max for sum gives each prefix's best path.
A frame first extends the beam while its values are still the old ones, then updates it in place, then prunes.
Prefixes are told apart by a 64-bit digest of their labels.

Two prefixes that agree in their last four labels and in all that the language can still see have the same future. With
pruning, or once the beam overflows, only the better stays, and the other is kept in its history as a fork. Otherwise
the beam of a long input fills up with variants of its distant past.

The main beam counts a hotword's bonus only once it is whole, so one that never matches changes nothing there. A side
beam holds prefixes that end in a part of a hotword, ranked with an advance on its bonus. It takes its parents from both
beams, and gives the main one only those that match.
"""

import math
from typing import Annotated, Any, NamedTuple

from ctckit.beam.cpu.frames import Frames, close_frame, open_frame
from ctckit.beam.cpu.history import add_fork, collect, entry_for, likelier_track, place_of
from ctckit.beam.cpu.selection import LOWEST, NEVER, keep_best, least_kept, log_add
from ctckit.beam.cpu.text import (
    Language,
    add_token,
    finish_text,
    future_of,
    is_whole,
    may_choose,
    readings_of,
    worth_of,
)
from ctckit.beam.records import ENTRY, FINAL, PREFIX, SEARCH
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import home_slot, mixed, next_slot
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, inline
from ctckit.runtime.cpu.memory import clear, is_null, load_first
from ctckit.runtime.cpu.records import Record
from ctckit.runtime.cpu.simd import any_lane
from ctckit.runtime.target import LANES


class Advance(NamedTuple):
    """The frames to search, each sequence's beam and history, and the workers' scratch memory."""

    language: Language
    frames: Frames
    greatest_hot_gain: float
    lengths: Int64s
    finals: Annotated[Pointer, FINAL]  # for each sequence a pool's worth; null unless the input is to end here
    searches: Annotated[Pointer, SEARCH]
    beams: Annotated[Pointer, PREFIX]  # for each sequence a pool, or two with hotwords
    beam_stride: int
    pool_size: int  # a beam, room for its extensions, and one spare
    histories: Annotated[Pointer, ENTRY]
    history_size: int
    entries_a_frame: int  # at most
    unsettled_limit: int
    numbers: Float64s  # each worker's scratch, as are the next two
    candidates: Int32s
    places: Int32s
    scratch_stride: int


class Frame(NamedTuple):
    """The frame that the beam is being taken through."""

    row: Pointer
    floor: float  # scores below it are pruned
    normalizer: float
    number: int
    blank: float  # its log probability, which a lexicon cannot do without
    first: int  # the range of classes to look for labels in
    end: int


@inline
def _log_probability(frame: Frame, token: int) -> float:
    """Returns a token's log probability in this frame, or -inf if it is pruned or there is no token."""
    return frame.row[token] - frame.normalizer if token >= 0 and frame.row[token] >= frame.floor else NEVER


@inline
def _candidates(job: Advance, frame: Frame, tokens: Pointer, numbers: Pointer) -> int:
    """Lists the labels that may extend a prefix, in order."""
    settings = job.language.settings[0]
    count = 0
    for start in range(frame.first, frame.end, LANES):
        scores = load_first(frame.row + start, frame.end - start, NEVER)
        if any_lane(scores > frame.floor - 1 - 1e-6 * abs(frame.floor)):  # with a margin, as the lanes round the floor
            for token in range(start, min(start + LANES, frame.end)):
                is_allowed = is_null(job.frames.allowed) or job.frames.allowed[token] != 0
                # Every token is written, and only those that pass are counted, which saves a branch.
                tokens[count] = token
                numbers[count] = frame.row[token]
                count += (frame.row[token] >= frame.floor) & (token != settings.blank) & is_allowed
    if count <= settings.most_tokens:
        return count
    least, ties = least_kept(numbers, count, settings.most_tokens)
    kept = 0
    for index in range(count):
        score = frame.row[tokens[index]]
        tokens[kept] = tokens[index]
        kept = kept + (score > least or (score == least and ties > 0))
        ties = ties - (score == least)
    return kept


@inline
def _slot_of(places: Pointer, slots: int, beam: Any, digest: int) -> int:
    """Finds where the prefix with that digest is, or belongs, in a table of index + 1."""
    slot = home_slot(digest, slots)
    while places[slot] and beam[places[slot] - 1].digest != digest:
        slot = next_slot(slot, slots)
    return slot


@inline
def _total_before(parent: Record, token: int) -> float:
    """Returns the log probability of the parent's paths that may go on with that token as a new label."""
    return parent.after_blank.total if token == parent.token else parent.acoustic


@inline
def _enter(track: Record, parent: Record, token: int, frame: Frame, history: Any, search: Record) -> None:
    """Makes `track` the paths that go from `parent` into a new label in this frame."""
    source = parent.after_blank if token == parent.token else likelier_track(parent)
    emitted = _log_probability(frame, token)
    track.total = _total_before(parent, token) + emitted
    track.best = source.best + emitted
    track.previous = entry_for(history, search, parent.label, source)
    track.entry = -1
    track.start = frame.number
    track.end = frame.number + 1
    track.mass = math.exp(emitted)


@inline
def _copy_path(track: Record, source: Record) -> None:
    """Gives `track` the best path of `source`."""
    track.best = source.best
    track.mass = source.mass
    track.previous = source.previous
    track.start = source.start
    track.end = source.end


@inline
def _rescore(settings: Record, prefix: Record) -> float:
    """Works out what a prefix is ranked by, and stores and returns it."""
    prefix.score = prefix.acoustic + worth_of(settings, prefix.text) + prefix.text.credit
    return prefix.score


@inline
def _stay(settings: Record, prefix: Record, frame: Frame) -> None:
    """Takes a prefix through the frame unchanged, and adds the paths that are entering it."""
    after_blank = prefix.after_blank
    in_label = prefix.in_label
    entering = prefix.entering
    blank = frame.blank
    repeat = _log_probability(frame, prefix.token)
    if in_label.best > after_blank.best:
        _copy_path(after_blank, in_label)
    after_blank.total = prefix.acoustic + blank
    after_blank.best += blank
    in_label.total = log_add(in_label.total + repeat, entering.total)
    in_label.best += repeat
    if entering.best > in_label.best:
        _copy_path(in_label, entering)
    elif in_label.best > NEVER:
        in_label.end = frame.number + 1
        in_label.mass += math.exp(repeat)
    entering.total = entering.best = NEVER
    after_blank.entry = in_label.entry = -1
    prefix.acoustic = log_add(after_blank.total, in_label.total)
    _rescore(settings, prefix)


@inline
def _name_child(child: Record, parent: Record, token: int, label: int, digest: int) -> None:
    """Writes the fields that say which labels a new prefix has."""
    child.token = token
    child.label = label
    child.digest = digest
    child.parent = parent.digest
    child.recent = (parent.recent << 16) ^ (label + 1)


@inline
def _extend(
    job: Advance, frame: Frame, beam: Any, history: Any, search: Record, side: int, candidates: int, worker: int
) -> int:
    """Writes the promising new prefixes after the main beam, or after the side beam, and returns their number."""
    language = job.language
    settings = job.language.settings[0]
    offset = worker * job.scratch_stride
    tokens = job.candidates + offset
    numbers = job.numbers + offset
    places = job.places + offset
    first = job.pool_size if side else 0
    count = search.hopes if side else search.prefixes
    parents = search.prefixes + search.hopes if side else search.prefixes
    cutoff = LOWEST
    slots = 4 * parents
    gain = settings.greatest_gain + job.greatest_hot_gain

    clear(places, slots)
    for number in range(parents):  # a prefix that is in both beams counts as the side beam's
        index = place_of(search, number, job.pool_size)
        places[_slot_of(places, slots, beam, beam[index].digest)] = index + 1
    for index in range(search.prefixes):
        cutoff = max(cutoff, beam[index].score + frame.blank - settings.beam_threshold)

    # An extension that is in this beam already only adds its paths there.
    for index in range(first, first + count):
        if _log_probability(frame, beam[index].token) > NEVER:
            parent_place = places[_slot_of(places, slots, beam, beam[index].parent)] - 1
            if parent_place >= 0:
                _enter(beam[index].entering, beam[parent_place], beam[index].token, frame, history, search)

    new = beam + first + count
    made = 0
    for number in range(parents):
        index = place_of(search, number, job.pool_size)
        parent = beam[index]
        if side and places[_slot_of(places, slots, beam, parent.digest)] != index + 1:
            continue
        ceiling = parent.score - parent.acoustic - min(parent.text.outlook, 0.0) + gain
        choices = 1 + readings_of(language, parent.text)
        for option in range(candidates * choices):
            choice, candidate = divmod(option, candidates) if choices > 1 else (0, option)
            token = tokens[candidate]
            acoustic = _total_before(parent, token) + _log_probability(frame, token)
            label = token + choice * job.frames.classes
            if acoustic + ceiling < cutoff or (choices > 1 and not may_choose(language, token, choice)):
                continue
            digest = mixed(parent.digest, label)
            if places[_slot_of(places, slots, beam, digest)] > first:
                continue
            new[made] = parent
            child = new[made]
            child.acoustic = acoustic
            if not add_token(language, child.text, token, choice):
                continue
            if side:
                has_matched = child.text.matches > parent.text.matches
                child.text.credit = 0.0 if has_matched else language.hot_states[child.text.hot_state].credit
                if not (has_matched or child.text.credit > 0):
                    continue
            if not _rescore(settings, child) >= cutoff:
                continue
            _name_child(child, parent, token, label, digest)
            _enter(child.in_label, parent, token, frame, history, search)
            child.after_blank.total = child.after_blank.best = NEVER
            child.entering.total = child.entering.best = NEVER
            child.after_blank.previous = child.after_blank.entry = -1
            if not side:
                cutoff = max(cutoff, child.score - settings.beam_threshold)
            made = made + 1
            if count + made == job.pool_size - 1:
                made, cutoff = keep_best(new, made, settings.beam_size, cutoff, numbers)
    return made


@inline
def _recombine(beam: Any, count: int, cutoff: float, history: Any, search: Record, side: int, places: Pointer) -> None:
    """Gives each prefix that has a better one's future the score -inf."""
    slots = 2 * count
    clear(places, slots)
    for index in range(count):
        if beam[index].score < cutoff:
            continue
        hot_state = beam[index].text.hot_state if side else 0
        future = mixed(future_of(beam[index].text) + hot_state, beam[index].recent)
        beam[index].future = future
        slot = home_slot(future, slots)
        while places[slot] and beam[places[slot] - 1].future != future:
            slot = next_slot(slot, slots)
        other = places[slot] - 1
        if other < 0:
            places[slot] = index + 1
            continue
        winner = beam[other]
        loser = beam[index]
        if loser.score > winner.score:
            winner, loser = loser, winner
            places[slot] = index + 1
        for track in (winner.after_blank, winner.in_label):
            if track.total > NEVER and not side:
                add_fork(history, search, track, winner, loser)
        loser.score = NEVER


@inline
def _promote(beam: Any, hopes: Any, search: Record, most: int) -> None:
    """Moves each prefix of the side beam that has matched a hotword to the main one, unless that has it already."""
    kept = 0
    for index in range(search.hopes):
        if hopes[index].text.credit > 0:
            hopes[kept] = hopes[index]
            kept = kept + 1
            continue
        is_new = search.prefixes < most
        for other in range(search.prefixes):
            is_new &= beam[other].digest != hopes[index].digest
        if is_new:
            beam[search.prefixes] = hopes[index]
            search.prefixes += 1
    search.hopes = kept


@inline
def _step(job: Advance, frame: Frame, beam: Any, history: Any, search: Record, worker: int) -> None:
    """Takes a sequence's main beam, which is side 0, and any side beam through one frame."""
    settings = job.language.settings[0]
    offset = worker * job.scratch_stride
    spare = job.pool_size - 1
    candidates = _candidates(job, frame, job.candidates + offset, job.numbers + offset)
    sides = 2 if job.language.hot_lists > 0 else 1

    new_prefixes = 0
    new_hopes = 0
    if candidates:
        for side in range(sides):  # a loop, so that the machine code has `_extend` only once
            made = _extend(job, frame, beam, history, search, side, candidates, worker)
            if side:
                new_hopes = made
            else:
                new_prefixes = made

    cutoff = LOWEST  # the main beam sets it for both
    for side in range(sides):
        pool = beam + job.pool_size if side else beam
        old = search.hopes if side else search.prefixes
        new = new_hopes if side else new_prefixes
        best = LOWEST
        reserve = -1  # the best prefix that is whole words is never pruned, so a lexicon always leaves an answer
        for index in range(old + new):
            if index < old:
                _stay(settings, pool[index], frame)
            best = max(best, pool[index].score)
            if settings.closed and not side and is_whole(settings, pool[index].text):
                score_to_beat = NEVER if reserve < 0 else pool[reserve].score
                if pool[index].score > score_to_beat:
                    reserve = index
        if not side:
            cutoff = max(best - settings.beam_threshold, LOWEST)
        if new and old + new > (1 if settings.prune else settings.beam_size):
            _recombine(pool, old + new, cutoff, history, search, side, job.places + offset)

        if reserve >= 0:
            pool[spare] = pool[reserve]
            pool[reserve].score = NEVER
        kept, _ = keep_best(pool, old + new, settings.beam_size, cutoff, job.numbers + offset)
        if reserve >= 0:
            pool[kept] = pool[spare]
            kept = kept + 1
        if side:
            search.hopes = kept
        else:
            search.prefixes = kept
    _promote(beam, beam + job.pool_size, search, 2 * settings.beam_size + 1)


@inline
def _finish(job: Advance, beam: Any, history: Any, search: Record, finals: Any) -> None:
    """Writes how each prefix would end now, and leaves the search able to go on."""
    entries = search.entries
    spare = job.pool_size - 1
    for number in range(search.prefixes + search.hopes):
        place = place_of(search, number, job.pool_size)
        must_match = number >= search.prefixes  # the main beam has the side beam's other texts, or has dropped them
        finish_text(job.language, beam + place, beam + spare, must_match, finals[number])
        beam[spare] = beam[place]
        finals[number].entry = entry_for(history, search, beam[place].label, likelier_track(beam[spare]))
    search.entries = entries


@Kernel
def advance_search(job: Advance, sequence: int, worker: int) -> None:
    """Takes one sequence through its frames.

    It stops early at a frame that is no distribution, or when the history needs more room.
    """
    settings = job.language.settings[0]
    search = job.searches[sequence]
    beam = job.beams + sequence * job.beam_stride
    history = job.histories + sequence * job.history_size
    while search.position < job.lengths[sequence]:
        if search.entries - search.settled > job.unsettled_limit:
            collect(history, search, beam, job.pool_size, job.places + worker * job.scratch_stride)
        if search.entries + job.entries_a_frame > job.history_size:
            return
        row, best, normalizer, first, end = open_frame(job.frames, sequence, search.position, settings.blank, worker)
        if not NEVER < normalizer < math.inf:
            close_frame(job.frames, sequence, search.position, row)
            search.bad_frame = search.frame
            return
        floor = max(best - settings.token_threshold, LOWEST)
        keeps_blank = settings.closed != 0 or row[settings.blank] >= floor
        blank = row[settings.blank] - normalizer if keeps_blank else NEVER
        frame = Frame(row, floor, normalizer, search.frame, blank, first, end)
        _step(job, frame, beam, history, search, worker)
        close_frame(job.frames, sequence, search.position, row)
        search.frame += 1
        search.position += 1
    if not is_null(job.finals):
        _finish(job, beam, history, search, job.finals + sequence * job.pool_size)
