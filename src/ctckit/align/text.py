"""Aligns text as people write it, by spelling what it can and leaving the rest to wildcards."""

import contextlib
import functools
import itertools
import re
import unicodedata
from statistics import fmean

from ctckit.align import forced_align
from ctckit.lattice.targets import frames_needed
from ctckit.loss import explain
from ctckit.runtime.arrays import Array
from ctckit.runtime.frontends import as_array
from ctckit.text.results import Word
from ctckit.text.vocabulary import Vocabulary

# Any of a group stands in for another, and the first is preferred.
_ALIKE = {letter: group for group in ("'’‘ʼʻ`´", '"“”„«»', "-‐‑") for letter in group}
_UNDECOMPOSED = {"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "ı": "i"}
_SILENT_SIGNS = "™®©⁰¹²³⁴⁵⁶⁷⁸⁹ʼʻ\u0640"  # marks, footnotes, and the Arabic line that only stretches a word
_NUMBER = re.compile(r"[A-Za-z']*\d+(?:[.,:]\d+)*[A-Za-z']*")  # with its letters: 3rd and 5kg are not read as spelled
_SPOKEN_PUNCTUATION = "%‰&@#§"
_UNKNOWN, _GAP = "\0", " "


def align_text(
    scores: Array, text: str, vocabulary: Vocabulary, *, skip_ends: bool = False, wildcard_penalty: float = 1.0
) -> list[Word]:
    """Each word of `text`, as it is written there, with its frames and confidence in one recording's `(T, C)` scores.

    Case, accents and punctuation that the vocabulary lacks are adapted or passed over. Digits and other unknown
    characters match any sound, and mark their word as a `wildcard`. A word that is only such punctuation takes no
    frames and has no confidence. `skip_ends` passes over untranscribed speech before and after the text.

    Raises:
        ValueError: If the text cannot be aligned, such as when there are too few frames for it.

    Example:
        >>> import numpy as np
        >>> words = align_text(9 * np.eye(4)[[2, 1, 3, 2, 0, 1, 3]], "A 42, b!", Vocabulary("_|ab"))
        >>> [(word.text, word.start, word.end, word.wildcard) for word in words]
        [('A', 0, 1, False), ('42,', 2, 4, True), ('b!', 6, 7, False)]
    """
    if not isinstance(text, str) or not isinstance(vocabulary, Vocabulary):
        raise TypeError("text must be a string, and vocabulary a Vocabulary")
    scores = as_array("scores", scores)
    if scores.ndim != 2:
        raise ValueError(f"scores must be one recording's, shaped (T, C), not {tuple(scores.shape)}")
    vocabulary._check_classes("scores", scores.shape[1])
    speller, written = _Speller(vocabulary), text.lstrip("\ufeff").split()
    target: list[int] = []
    spans = []
    for labels in map(speller.labels, written):
        target += speller.gap if target and labels else []
        spans.append(slice(len(target), len(target) + len(labels)))
        target += labels
    if (needed := frames_needed(target)) > len(scores):
        raise ValueError(f"the text needs {needed} frames, but the recording has {len(scores)}")
    options = {"skip_ends": skip_ends, "wildcard": True}
    tokens = forced_align(scores, target, blank=vocabulary.blank, wildcard_penalty=wildcard_penalty, **options).tokens
    if tokens.lengths < 0:
        problems = explain(scores, [label for label in target if label != speller.wildcard], blank=vocabulary.blank)
        raise ValueError(
            f"the text cannot be aligned: {problems[0].message if problems else 'no path fits its wildcards'}"
        )
    starts, ends, confidences = map(tokens.unpadded, (tokens.starts, tokens.ends, tokens.confidences))
    words, end = [], starts[0] if starts else 0
    for word, span in zip(written, spans, strict=True):
        if target[span]:
            end = ends[span.stop - 1]
            words.append(
                Word(word, starts[span.start], end, fmean(confidences[span]), speller.wildcard in target[span])
            )
        else:
            words.append(Word(word, end, end))
    return words


class _Speller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.wildcard = vocabulary, len(vocabulary)
        self.gap = [] if vocabulary.separator is None else [vocabulary._ids[vocabulary.separator]]
        self.labels = functools.cache(self._labels)
        self._adapt = functools.cache(self._adapted)

    def _labels(self, word: str) -> list[int]:
        letters = self.vocabulary._letters
        if not letters.issuperset(letter for letter in word if unicodedata.category(letter)[0] in "LM"):
            word = unicodedata.normalize("NFC", word)
        word = _NUMBER.sub(
            lambda match: match[0] if letters.issuperset(re.findall(r"\d", match[0])) else _UNKNOWN, word
        )
        if "." not in letters:
            word = word.replace("..", _GAP)
        adapted = "".join(letter if letter in (_UNKNOWN, _GAP) else self._adapt(letter) for letter in word)
        parts = [self._part(part) for part in map(self._unquoted, adapted.split(_GAP)) if part]
        return [label for index, part in enumerate(parts) for label in self.gap * (index > 0) + part]

    def _unquoted(self, part: str) -> str:
        """A model that writes no punctuation has an apostrophe only for inside words."""
        return part if "," in self.vocabulary._letters else part.strip(_ALIKE["'"])

    def _part(self, part: str) -> list[int]:
        runs = itertools.groupby(part, _UNKNOWN.__eq__)
        labels = [
            label for is_unknown, run in runs for label in ([self.wildcard] if is_unknown else self._run("".join(run)))
        ]
        return [label for at, label in enumerate(labels) if label != self.wildcard or labels[at - 1 : at] != [label]]

    def _run(self, run: str) -> list[int]:
        for cased in (run, run.lower(), run.upper()):
            with contextlib.suppress(ValueError):
                return self.vocabulary._spell(cased)
        return [self.vocabulary._ids.get(letter, self.wildcard) for letter in run]  # as for Chinese among pieces

    def _adapted(self, letter: str) -> str:
        """The nearest spelling that the vocabulary has; or else nothing, a gap or the mark of the unknown."""
        decomposed = unicodedata.normalize("NFKD", "" if letter in _SILENT_SIGNS else letter)
        bare = "".join(_UNDECOMPOSED.get(part.lower(), part) for part in decomposed if not unicodedata.combining(part))
        for form in (letter, *_ALIKE.get(letter, ""), decomposed, bare):
            for cased in (form, form.lower(), form.upper(), form.casefold()):
                if self.vocabulary._letters.issuperset(cased):
                    return cased
        category = unicodedata.category(letter)
        if category == "Pd" or letter in "/_…,;":
            return _GAP
        is_silent = (category[0] in "PC" and letter not in _SPOKEN_PUNCTUATION) or category == "Sk"
        return "" if is_silent else _UNKNOWN
