"""The best paths behind the beam: entries that each point to an older one, and that never change once written."""

from typing import Annotated, Any, NamedTuple

from ctckit.beam.records import ENTRY, FORK
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int64s, Kernel, inline, noinline
from ctckit.runtime.cpu.memory import clear
from ctckit.runtime.cpu.records import Record


@inline
def entry_for(history: Any, search: Record, token: int, track: Record) -> int:
    """The entry of a track's last label, which is made once a frame at most. -1 for the empty prefix."""
    if track.entry < 0 and token >= 0:
        entry = history[search.entries]
        entry.token, entry.start, entry.end, entry.previous = token, track.start, track.end, track.previous
        entry.confidence = track.mass / (track.end - track.start)
        track.entry, search.entries = search.entries, search.entries + 1
    return track.entry


@inline
def likelier_track(prefix: Record) -> Record:
    return prefix.in_label if prefix.in_label.best > prefix.after_blank.best else prefix.after_blank


@inline
def add_fork(history: Any, search: Record, track: Record, winner: Record, loser: Record) -> None:
    """Notes that the loser's labels could stand before the track's last, so that n-best lists can have them."""
    before = latest = likelier_track(loser).previous
    while latest >= 0 and history[latest].token == FORK:
        latest = history[latest].previous
    if latest >= 0 and history[latest].end + (history[latest].token == winner.label) > track.start:
        return  # the two would overlap in time
    entry = history[search.entries]
    entry.token, entry.start, entry.previous = FORK, before, track.previous
    entry.score, entry.acoustic = loser.score - winner.score, loser.acoustic - winner.acoustic
    entry.lm_score = loser.text.lm_score - winner.text.lm_score
    track.previous, search.entries = search.entries, search.entries + 1


@inline
def place_of(search: Record, number: int, pool_size: int) -> int:
    """Of a prefix, counting those of the main beam and then those of the side beam."""
    return number if number < search.prefixes else number - search.prefixes + pool_size


@inline
def _mark(places: Pointer, first: int, entry: int) -> None:
    if entry >= first:
        places[entry - first] = 1


@inline
def _moved(places: Pointer, first: int, entry: int) -> int:
    return places[entry - first] if entry >= first else entry


@noinline
def collect(history: Any, search: Record, beam: Any, pool_size: int, places: Pointer) -> None:
    """Drops the unsettled entries that no prefix leads to. Its cost does not depend on how long the input has been."""
    first = search.settled
    clear(places, search.entries - first)
    for number in range(search.prefixes + search.hopes):
        index = place_of(search, number, pool_size)
        _mark(places, first, beam[index].after_blank.previous)
        _mark(places, first, beam[index].in_label.previous)
    for index in range(search.entries - 1, first - 1, -1):
        if places[index - first]:
            _mark(places, first, history[index].previous)
            _mark(places, first, history[index].start if history[index].token == FORK else -1)
    kept = first
    for index in range(first, search.entries):
        if places[index - first]:
            entry = history[index]
            entry.previous = _moved(places, first, entry.previous)
            if entry.token == FORK:
                entry.start = _moved(places, first, entry.start)
            history[kept], places[index - first] = entry, kept
            kept += 1
    for number in range(search.prefixes + search.hopes):
        index = place_of(search, number, pool_size)
        after_blank, in_label = beam[index].after_blank, beam[index].in_label
        after_blank.previous = _moved(places, first, after_blank.previous)
        in_label.previous = _moved(places, first, in_label.previous)
    search.entries = search.settled = kept


class Trace(NamedTuple):
    histories: Annotated[Pointer, ENTRY]
    history_size: int
    sequences: int
    lasts: Int64s  # where each sequence's path ends. It is replaced by the number of entries on that path.
    first: int  # a path stops at this entry, or before any older one
    paths: Int64s  # end to end and all reversed, as places among the entries of all the histories


@Kernel
def trace(job: Trace, task: int, worker: int) -> None:
    count = 0
    for sequence in range(job.sequences - 1, -1, -1):
        entry, start, before = job.lasts[sequence], sequence * job.history_size, count
        while entry >= job.first:
            job.paths[count], entry = start + entry, job.histories[start + entry].previous
            count += 1
        job.lasts[sequence] = count - before
