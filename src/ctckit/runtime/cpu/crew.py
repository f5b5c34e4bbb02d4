"""Tasks that go through rounds of work together, for steps too short to be worth a launch each.

A round has one part for each member of the crew, and ends when all its parts are done. A member takes its own part
first, so its data stays in its cache from round to round, and then any that nobody has claimed. It only ever waits for
parts that a running thread has in hand. So any number of threads finishes the job, even one.

    while takes_part(crew):  # one round
        for index in share(crew, count):
            ...

Every member must go through the same rounds, and touch what they share only while it has a part.
"""

import sys
from typing import NamedTuple

from numba import types

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import count_up, pause, raise_to, read_count

# A member's counts each have a cache line. Only the first member's _DONE is used.
_CLAIMED, _PLACE, _DONE, BOARD_WORDS = range(0, 32, 8)
_PART = _PLACE + 1
_SPINS_BETWEEN_SEARCHES = 16
_SPINS_BEFORE_YIELDING = 1024
_yield = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())


class Crew(NamedTuple):
    """One member's view of its crew."""

    board: Pointer  # BOARD_WORDS for each member, all zero at first
    size: int
    member: int


@inline
def _count(crew: Crew, member: int, which: int) -> Pointer:
    """Returns the address of one of a member's counts on the board."""
    return crew.board + (member * BOARD_WORDS + which)


@inline
def _claim(crew: Crew, part: int, turn: int) -> bool:
    """Tries to take a part of that round. Returns False if another member has taken it."""
    _count(crew, crew.member, _PART)[0] = part
    claimed_rounds = _count(crew, part, _CLAIMED)
    return read_count(claimed_rounds) <= turn and raise_to(claimed_rounds, turn + 1) <= turn


@noinline
def takes_part(crew: Crew) -> bool:
    """Hands in the member's last part and takes another.

    Returns False once the round is over and its writes can be seen.
    """
    place = _count(crew, crew.member, _PLACE)  # twice the round, plus 1 while the member has a part
    turn, had_part = divmod(place[0], 2)
    if crew.size == 1:
        place[0] += 1
        return not had_part
    place[0] |= 1
    if had_part:
        count_up(_count(crew, 0, _DONE))
    elif _claim(crew, crew.member, turn):
        return True
    spins = 0
    while read_count(_count(crew, 0, _DONE)) < (turn + 1) * crew.size:
        spins += 1
        if spins % _SPINS_BETWEEN_SEARCHES == 0:
            for part in range(crew.size):
                if _claim(crew, part, turn):
                    return True
        if spins > _SPINS_BEFORE_YIELDING:  # the thread that has a part may be waiting for this core
            _yield()
        pause()
    place[0] += 1
    return False


@inline
def share(crew: Crew, count: int) -> range:
    """Returns those of `count` things that belong to the part in hand."""
    part = _count(crew, crew.member, _PART)[0]
    return range(count * part // crew.size, count * (part + 1) // crew.size)
