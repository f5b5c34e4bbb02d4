"""Lets a model's texts meet a language model, a lexicon or hotwords that differ in letter case or punctuation.

Only what is looked up changes. The text that is written keeps its capitals and its commas.
"""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ctckit.text.vocabulary import Vocabulary

Part = tuple[bool, str]  # of a token's text, as `pieces.parts_of` gives them
LOWER = "lower"
UPPER = "upper"
_LEAST_SHARE = 0.02  # of a side's words or letters, for it to count as having a case or a mark
_WITHIN_WORDS = "'’-‐"


def cases_of(words: Iterable[str]) -> frozenset[str]:
    """Returns the cases that the words have, leaving out one that hardly any has."""
    words = list(words)
    whole = "".join(words)
    if whole.islower() or whole.isupper():
        return frozenset([LOWER if whole.islower() else UPPER])
    cased = [word for word in words if word.lower() != word.upper()]
    counts = {LOWER: sum(word != word.upper() for word in cased), UPPER: sum(word != word.lower() for word in cased)}
    return frozenset(case for case, count in counts.items() if count > _LEAST_SHARE * len(cased))


_cases_of_letters = functools.lru_cache(16)(cases_of)  # asked for each list of hotwords


def common_case(written: frozenset[str], listed: frozenset[str]) -> str | None:
    """Returns the case to which both sides are brought, or None if they have the same cases."""
    if written == listed or not (written and listed):
        return None
    return UPPER if listed == {UPPER} else LOWER


def common_case_of(written: Iterable[str], listed: Iterable[str]) -> str | None:
    """Returns the `common_case` of two collections of words or letters."""
    return common_case(cases_of(written), cases_of(listed))


def in_case(text: str, case: str | None) -> str:
    """Returns the text in that case. In lower case each letter stays one letter, whatever its neighbours are."""
    if case == LOWER:
        return text.replace("İ", "i").lower().replace("ς", "σ")
    return text.upper() if case == UPPER else text


@functools.cache
def is_mark(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P")


def marks_outside(words: Sequence[str], letters: Iterable[str], is_sample: bool) -> frozenset[str]:
    """Returns the punctuation among `letters` that is no part of the words. A sample's few "mr." do not count."""

    def is_inside(mark: str) -> bool:
        count = sum(mark in word and mark != word for word in words)
        return count > (_LEAST_SHARE * len(words) if is_sample and mark not in _WITHIN_WORDS else 0)

    return frozenset(mark for mark in filter(is_mark, letters) if mark not in "'’" and not is_inside(mark))


def parted(parts: list[Part], marks: frozenset[str], listed: frozenset[str]) -> list[Part]:
    """Makes each of the marks end a word. One that is `listed` is a word of its own, and the others vanish."""
    found: list[Part] = []
    for ends_word, text in parts:
        found.append((ends_word, ""))
        for letter in text:
            if letter in marks:
                if letter in listed:
                    found.append((True, letter))
                found.append((True, ""))
            else:
                is_after_word, beginning = found[-1]
                found[-1] = is_after_word, beginning + letter
    return found


class Spellable(NamedTuple):
    """A list of hotwords as the model's texts are to meet them."""

    phrases: Mapping[str, float]
    folds_case: bool  # if so they are in lower case, and match a text in any


def spellable(phrases: Mapping[str, float], vocabulary: Vocabulary, unseen: frozenset[str]) -> Spellable:
    """Brings hotwords to the model's case, and drops the marks that it cannot write or that are `unseen`."""
    # The list is worked on as one text, since a call may bring thousands of phrases.
    given = text = "\n".join(phrases)
    written = _cases_of_letters(vocabulary._letters)
    differs = common_case(written, cases_of(phrases)) is not None
    folds_case = differs and written == {LOWER, UPPER}
    if folds_case:
        text = in_case(text, LOWER)
    elif differs:
        text = text.upper() if written == {UPPER} else text.lower()
    marks = [] if text.replace("\n", "").isalnum() else list(filter(is_mark, set(text)))
    gaps = {ord(mark): " " for mark in marks if mark in unseen or not (mark in "'’" or vocabulary._can_spell(mark))}
    if text == given and not gaps:
        found = phrases
    else:
        changed = text.split("\n")
        if gaps:
            changed = [" ".join(phrase.translate(gaps).split()) or phrase for phrase in changed]
        found = dict(zip(changed, phrases.values(), strict=True))
    if folds_case and vocabulary._has_bytes and not text.isascii():  # a letter's bytes cannot be folded one by one
        found = {_ascii_lower(form): weight for phrase, weight in found.items() for form in forms_of(phrase)}
    return Spellable(found, folds_case)


def forms_of(phrase: str) -> list[str]:
    """Returns the ways in which a model with both cases may write a phrase that was folded."""
    lower = phrase.upper().lower() if "σ" in phrase else phrase
    return [lower, lower.capitalize(), lower.title(), lower.upper()]


def _ascii_lower(text: str) -> str:
    return "".join(letter.lower() if letter.isascii() else letter for letter in text)


def comparable(references: Sequence[str], letters: frozenset[str]) -> Callable[[str], str]:
    """Returns a function that takes from a text the case and the punctuation that only one side can have."""
    case = common_case_of(letters, " ".join(references).split())
    unshared = set("".join(references)) ^ letters
    gaps = {ord(mark): " " for mark in unshared if is_mark(mark) and mark not in "'’"}
    return lambda text: " ".join(in_case(text, case).translate(gaps).split())
