"""Hotwords as Aho-Corasick automata over characters, so that their number hardly affects the search."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ctckit.beam.matching import is_mark
from ctckit.beam.records import HOT_EDGE, HOT_STATE, PUNCTUATION
from ctckit.runtime.arrays import addresses_of
from ctckit.text import pieces

Hotwords: TypeAlias = Iterable[str] | Mapping[str, float] | None
HOTWORD_WEIGHT = 10.0  # more helps a short list a little, and makes a long one write words that were not said
_SHORT_LIST, _SHORT_LIST_WEIGHT, _LEAST_WEIGHT = 100, 8.0, 1.0  # docs/decoding.md says how they were chosen
_FULL_LETTERS = 4
_UNSPACED_SCRIPTS = "CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"
_CJK_LEADS = "\udce3\udce4\udce5\udce6\udce7\udce8\udce9"  # the first bytes of kana and of the common ideographs
END = "\n"  # of a phrase


class Automata(NamedTuple):
    """An automaton for each list of phrases. List `i` has its root at state `2 * i`, and starts at the next one."""

    states: np.ndarray
    edges: np.ndarray


class Symbols(dict[int, str]):
    """A table for `str.translate` that gives each character's symbols, with a gap wherever a word may end."""

    def __init__(self, has_gaps: bool, has_bytes: bool) -> None:
        super().__init__({ord(END): END})
        self._has_gaps = has_gaps
        self._has_bytes = has_bytes

    def __missing__(self, code: int) -> str:
        letter = chr(code)
        if letter not in "'’" and is_mark(letter):
            symbols = f" {chr(PUNCTUATION + code % 0x10000)} "
        elif self._has_bytes:
            symbols = pieces.as_bytes(letter)
            if letter in _CJK_LEADS or is_unspaced(letter):
                symbols = f" {symbols}"
        else:
            symbols = letter if self._has_gaps and not is_unspaced(letter) else f" {letter} "
        return self.setdefault(code, symbols)


def is_unspaced(letter: str) -> bool:
    """Says whether the letter's script puts no spaces between words."""
    return unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS)


def _usual_weights(phrases: list[str]) -> list[float]:
    """Returns a transducer's bonuses. The longer the list, the less likely is each, and a short word fits anywhere."""
    weight = max(_SHORT_LIST_WEIGHT - math.log(max(len(phrases) / _SHORT_LIST, 1)), _LEAST_WEIGHT)
    weights = [weight] * len(phrases)
    for index, phrase in enumerate(phrases):
        if len(phrase) < _FULL_LETTERS:
            letters = sum(2 if is_unspaced(letter) else 1 for letter in phrase)
            weights[index] *= min(letters / _FULL_LETTERS, 1)
    return weights


def weighted(hotwords: Hotwords, default: float | None) -> dict[str, float]:
    """Returns each phrase, with single spaces, and its bonus. With no default, that follows from their number."""
    if hotwords is None:
        return {}
    phrases = [hotwords] if isinstance(hotwords, str) else list(hotwords)
    for phrase in phrases:
        if not isinstance(phrase, str):
            raise TypeError(f"a hotword must be text, not {phrase!r}")
    spaced = map(" ".join, map(str.split, phrases))
    if isinstance(hotwords, Mapping):
        for phrase, weight in hotwords.items():
            if not (isinstance(weight, int | float | np.number) and math.isfinite(weight)):
                raise ValueError(f"the weight of the hotword {phrase!r} must be a finite number, not {weight!r}")
        found = dict(zip(spaced, map(float, hotwords.values()), strict=True))
    elif default is None:
        distinct = list(dict.fromkeys(spaced))
        found = dict(zip(distinct, _usual_weights(distinct), strict=True))
    else:
        found = dict.fromkeys(spaced, default)
    found.pop("", None)
    return found


def copied(hotwords: Any) -> Any:
    """Returns a call's hotwords as lists and dicts that the caller cannot change."""
    if isinstance(hotwords, Mapping):
        return dict(hotwords)
    if isinstance(hotwords, str) or not isinstance(hotwords, Iterable):
        return hotwords
    items = list(hotwords)
    is_one_list = not items or isinstance(items[0], str)
    return items if is_one_list else [copied(each) for each in items]


def for_each(hotwords: Any, sequences: int, default: float | None) -> list[dict[str, float]]:
    """Returns the only entry of one list or mapping, or each sequence's entry if each has its own."""
    if not isinstance(hotwords, str | Mapping):
        hotwords = list(hotwords)
        if hotwords and not any(isinstance(each, str) for each in hotwords):
            if len(hotwords) != sequences:
                raise ValueError(f"hotwords has {len(hotwords)} lists, but there are {sequences} sequences")
            return [weighted(each, default) for each in hotwords]
    return [weighted(hotwords, default)]


def build(lists: Sequence[str], weights: np.ndarray) -> Automata:
    """Builds the automata of some lists of hotwords.

    Each list is its phrases' symbols, with END after each phrase. `weights` has one for each phrase, list after list.
    """
    from ctckit.beam.cpu.automata import build_automata

    phrases = list[str]()
    order = list[int]()
    owners = list[int]()
    for number, text in enumerate(lists):
        # Each phrase gets one gap at its end, none at its start, and no two in a row.
        text = re.sub("  +", " ", text.replace(END, f" {END}"))
        text = text.replace(f"{END} ", END).lstrip(" ")
        own = text.split(END)[:-1]
        places = sorted(range(len(own)), key=own.__getitem__)
        order += map(len(phrases).__add__, places)
        phrases += map(own.__getitem__, places)
        owners += [2 * number + 1] * len(own)
    symbols = np.frombuffer("".join(phrases).encode("utf-32-le", "surrogatepass"), "<i4")
    arrays = {
        "symbols": symbols,
        "starts": np.cumsum([0, *map(len, phrases)], dtype=np.int64),
        "weights": weights[order],
        "reached": np.array(owners, np.int32),
        "waiting": np.arange(len(phrases), dtype=np.int32),
        "states": np.zeros(2 * len(lists) + len(symbols), HOT_STATE),
        "edges": np.empty(2 * len(lists) + len(symbols), HOT_EDGE),
    }
    build_automata.run(addresses_of(arrays) | {"lists": len(lists), "phrases": len(phrases)})
    return Automata(arrays["states"], arrays["edges"])
