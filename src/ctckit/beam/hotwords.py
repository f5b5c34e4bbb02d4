"""Hotwords as an Aho-Corasick automaton over characters, so that their number hardly affects the search."""

import math
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ctckit.beam.records import HOT_EDGE, HOT_STATE

_UNSPACED_SCRIPTS = "CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"
AFTER_GAP = 1  # the state between words, and at the start


class Automaton(NamedTuple):
    states: np.ndarray
    edges: np.ndarray
    letters: frozenset[str]
    has_gaps: bool

    def symbols(self, text: str) -> list[int]:
        return list(map(ord, _parted(text, self.letters, self.has_gaps))) if self.letters else []


def _parted(text: str, letters: frozenset[str], has_gaps: bool) -> str:
    """With a gap wherever a word may end. Punctuation that no hotword holds is only a gap."""

    def parted(letter: str) -> str:
        if letter not in "'’" and unicodedata.category(letter).startswith("P"):
            return f" {letter} " if letter in letters else " "
        return letter if has_gaps and not is_unspaced(letter) else f" {letter} "

    return "".join(map(parted, text))


def weighted(hotwords: Iterable[str] | Mapping[str, float] | None, default: float) -> dict[str, float]:
    """Each phrase, with single spaces, and its bonus."""
    if isinstance(hotwords, str):
        hotwords = [hotwords]
    pairs = (
        hotwords.items()
        if isinstance(hotwords, Mapping)
        else [(phrase, default) for phrase in ([] if hotwords is None else hotwords)]
    )
    for phrase, weight in pairs:
        if not isinstance(phrase, str):
            raise TypeError(f"a hotword must be text, not {phrase!r}")
        if not (isinstance(weight, int | float | np.number) and math.isfinite(weight)):
            raise ValueError(f"the weight of the hotword {phrase!r} must be a finite number, not {weight!r}")
    return {" ".join(phrase.split()): float(weight) for phrase, weight in pairs if phrase.strip()}


def build(phrases: Mapping[str, float], has_gaps: bool) -> Automaton:
    """A state's `credit` is an advance on its likeliest bonus, and is gone again if the match breaks off."""
    children: list[dict[str, int]] = [{" ": AFTER_GAP}, {}]
    earned: dict[int, float] = defaultdict(float)
    credit: dict[int, float] = defaultdict(float)
    at_gap, letters = [False, True], frozenset("".join(phrases))
    for phrase, weight in phrases.items():
        state, rest = AFTER_GAP, " ".join([*_parted(phrase, letters, has_gaps).split(), ""])
        for matched, letter in enumerate(rest, 1):
            state = children[state].setdefault(letter, len(children))
            if state == len(children):
                children.append({})
                at_gap.append(letter == " ")
            if matched < len(rest):
                credit[state] = max(credit[state], weight * matched / (len(rest) - 1))
        earned[state] += weight
    fallback, waiting = [0] * len(children), deque(children[0].values())
    while waiting:
        state = waiting.popleft()
        earned[state] += earned[fallback[state]]
        credit[state] = max(credit[state], credit[fallback[state]])
        for letter, child in children[state].items():
            shorter = fallback[state]
            while shorter and letter not in children[shorter]:
                shorter = fallback[shorter]
            fallback[child] = children[shorter].get(letter, 0)
            waiting.append(child)
    counts = np.array(list(map(len, children)))
    states = range(len(children))
    columns = (
        [earned[state] for state in states],
        [credit[state] for state in states],
        fallback,
        counts.cumsum() - counts,
        counts,
        at_gap,
    )
    edges = np.array([(ord(letter), child) for own in children for letter, child in sorted(own.items())], HOT_EDGE)
    return Automaton(np.array(list(zip(*columns, strict=True)), HOT_STATE), edges, letters, has_gaps)


def is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS)
