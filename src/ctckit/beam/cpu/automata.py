"""Builds and follows the hotwords' automata."""

from typing import Annotated, Any, NamedTuple

from ctckit.beam.records import GAP, HOT_EDGE, HOT_STATE, PUNCTUATION
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Kernel, inline


@inline
def following(states: Any, edges: Any, state: int, symbol: int) -> int:
    """Returns the longest match that goes on with the symbol. Punctuation that none goes on with changes nothing."""
    shorter = state
    while not (symbol == GAP and states[state].at_gap):
        low = states[shorter].first_edge
        end = low + states[shorter].edges
        high = end
        while low < high:
            middle = (low + high) >> 1
            if edges[middle].symbol < symbol:
                low = middle + 1
            else:
                high = middle
        if low < end and edges[low].symbol == symbol:
            return edges[low].target
        if states[shorter].fallback == shorter:
            return state if symbol >= PUNCTUATION else shorter
        shorter = states[shorter].fallback
    return state


class Building(NamedTuple):
    """The hotwords of all lists, and room for their automata."""

    lists: int
    phrases: int  # sorted within each list; each ends in a gap
    symbols: Int32s
    starts: Int64s
    weights: Float64s
    reached: Int32s  # each phrase's state so far
    waiting: Int32s  # the phrases that have more symbols
    states: Annotated[Pointer, HOT_STATE]
    edges: Annotated[Pointer, HOT_EDGE]  # the one that leads to a state has that state's number


@inline
def _add_state(job: Building, state: int, parent: int, symbol: int, fallback: int) -> None:
    """Sets up a new state, and the edge that leads to it from `parent`."""
    if job.states[parent].edges == 0:
        job.states[parent].first_edge = state
    job.states[parent].edges += 1
    job.edges[state].symbol = symbol
    job.edges[state].target = state
    added = job.states[state]
    shorter = job.states[fallback]
    added.fallback = fallback
    added.at_gap = symbol == GAP
    added.credit = shorter.credit
    added.words = 0 if fallback == parent else job.states[parent].words + (symbol == GAP)
    if fallback != job.states[parent].fallback:  # not again after punctuation
        added.earned = shorter.earned
        added.matched_words = shorter.matched_words


@Kernel
def build_automata(job: Building, task: int, worker: int) -> None:
    """Builds an automaton for each list, as Aho and Corasick do.

    All phrases advance by a symbol at a time, so a state's edges are in order and its fallback is already whole. A
    state's `credit` is an advance on its likeliest bonus.
    """
    for root in range(0, 2 * job.lists, 2):
        job.states[root].fallback = root
        _add_state(job, root + 1, root, GAP, root)
    last = 2 * job.lists - 1
    waiting = job.phrases
    depth = 0
    while waiting:
        count = waiting
        waiting = 0
        latest = -1
        for index in range(count):
            phrase = job.waiting[index]
            size = job.starts[phrase + 1] - job.starts[phrase]
            parent = job.reached[phrase]
            symbol = job.symbols[job.starts[phrase] + depth]
            if parent != latest or job.edges[last].symbol != symbol:
                last = last + 1
                latest = parent
                fallback = following(job.states, job.edges, job.states[parent].fallback, symbol)
                _add_state(job, last, parent, symbol, fallback)
            job.reached[phrase] = last
            state = job.states[last]
            if depth + 1 == size:
                state.earned += job.weights[phrase]
                if job.weights[phrase] > 0:
                    state.matched_words = state.words
            else:
                state.credit = max(state.credit, job.weights[phrase] * (depth + 1) / (size - 1))
                job.waiting[waiting] = phrase
                waiting = waiting + 1
        depth += 1
