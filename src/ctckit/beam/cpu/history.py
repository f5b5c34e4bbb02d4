"""The best paths behind the beam: entries that each point to an older one, and that never change once written."""

from typing import Annotated, Any, NamedTuple

from ctckit.beam.records import ENTRY, FORK, LABEL
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int64s, Kernel, inline, noinline
from ctckit.runtime.cpu.memory import clear, is_null
from ctckit.runtime.cpu.records import Record


@inline
def entry_for(history: Any, search: Record, token: int, track: Record) -> int:
    """Returns the entry of a track's last label, which is made once a frame at most. -1 for the empty prefix."""
    if track.entry < 0 and token >= 0:
        entry = history[search.entries]
        entry.token = token
        entry.start = track.start
        entry.end = track.end
        entry.previous = track.previous
        entry.confidence = track.mass / (track.end - track.start)
        track.entry = search.entries
        search.entries = search.entries + 1
    return track.entry


@inline
def likelier_track(prefix: Record) -> Record:
    """Returns whichever of a prefix's two tracks has its best path."""
    return prefix.in_label if prefix.in_label.best > prefix.after_blank.best else prefix.after_blank


@inline
def new_fork(history: Any, search: Record, previous: int, other: int, winner: Record, loser: Record) -> int:
    """Returns an entry that follows the winner's `previous`, and offers the loser's `other` in its place."""
    entry = history[search.entries]
    entry.token = FORK
    entry.start = other
    entry.previous = previous
    entry.score = loser.score - winner.score
    entry.acoustic = loser.acoustic - winner.acoustic
    entry.lm_score = loser.text.lm_score - winner.text.lm_score
    search.entries += 1
    return search.entries - 1


@inline
def add_fork(history: Any, search: Record, track: Record, winner: Record, loser: Record) -> None:
    """Notes that the loser's labels could stand before the track's last, so that n-best lists can have them."""
    before = latest = likelier_track(loser).previous
    while latest >= 0 and history[latest].token == FORK:
        latest = history[latest].previous
    if latest >= 0:
        gap = 1 if history[latest].token == winner.label else 0  # equal labels need a blank between them
        if history[latest].end + gap > track.start:
            return  # the two would overlap in time
    track.previous = new_fork(history, search, track.previous, before, winner, loser)


@inline
def place_of(search: Record, number: int, pool_size: int) -> int:
    """Returns a prefix's place, counting those of the main beam and then those of the side beam."""
    return number if number < search.prefixes else number - search.prefixes + pool_size


@inline
def mark(places: Pointer, search: Record, entry: int) -> None:
    """Notes that a hypothesis leads to an entry. `places` has one for each unsettled entry, cleared at first."""
    if entry >= search.settled:
        places[entry - search.settled] = 1


@inline
def moved(places: Pointer, search: Record, entry: int) -> int:
    """Returns where `compact` has put an entry."""
    return places[entry - search.settled] if entry >= search.settled else entry


@noinline
def compact(history: Any, search: Record, places: Pointer) -> None:
    """Drops the unsettled entries that no marked one leads to. The caller settles the rest once it has looked."""
    first = search.settled
    for index in range(search.entries - 1, first - 1, -1):
        if places[index - first]:
            mark(places, search, history[index].previous)
            if history[index].token == FORK:
                mark(places, search, history[index].start)
    kept = first
    for index in range(first, search.entries):
        if places[index - first]:
            entry = history[index]
            entry.previous = moved(places, search, entry.previous)
            if entry.token == FORK:
                entry.start = moved(places, search, entry.start)
            history[kept] = entry
            places[index - first] = kept
            kept += 1
    search.entries = kept


@noinline
def collect(history: Any, search: Record, beam: Any, pool_size: int, places: Pointer) -> None:
    """Drops the unsettled entries that no prefix leads to. Its cost does not depend on how long the input has been."""
    clear(places, search.entries - search.settled)
    for number in range(search.prefixes + search.hopes):
        prefix = beam[place_of(search, number, pool_size)]
        mark(places, search, prefix.after_blank.previous)
        mark(places, search, prefix.in_label.previous)
    compact(history, search, places)
    for number in range(search.prefixes + search.hopes):
        prefix = beam[place_of(search, number, pool_size)]
        prefix.after_blank.previous = moved(places, search, prefix.after_blank.previous)
        prefix.in_label.previous = moved(places, search, prefix.in_label.previous)
    search.settled = search.entries


class Trace(NamedTuple):
    """Histories, and the paths that are to be read out of them."""

    histories: Annotated[Pointer, ENTRY]
    history_size: int
    lasts: Int64s  # where each sequence's path ends
    first: int  # a path stops at this entry, or before any older one
    keeps_forks: int
    labels: Annotated[Pointer, LABEL]  # the paths, end to end; or null, only to count their steps
    sizes: Int64s  # takes those counts. With `labels`, it first says where each path is to end there.


@Kernel
def trace(job: Trace, sequence: int, worker: int) -> None:
    """Follows one sequence's path back from its end, counts its steps, and copies them to any `labels`."""
    history = job.histories + sequence * job.history_size
    index = job.lasts[sequence]
    count = 0
    while index >= job.first:
        entry = history[index]
        if entry.token != FORK or job.keeps_forks:
            count += 1
            if not is_null(job.labels):
                label = job.labels[job.sizes[sequence] - count]
                label.token = entry.token
                label.start = entry.start
                label.end = entry.end
                label.confidence = entry.confidence
                label.entry = index
        index = entry.previous
    job.sizes[sequence] = count
