"""Chooses how words are split into pieces by how well each split fits the sound, when there is no tokeniser to ask.

A model gives its probability to one split of a word, and often not to the one with the longest pieces.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.greedy import greedy_decode
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array
from ctckit.text import pieces
from ctckit.text.results import TokenTimes
from ctckit.text.vocabulary import Vocabulary

_SURE = 0.5  # a word whose every piece is likelier than this keeps its split
_REACH_FRAMES = 10  # on either side of a word, in which its other splits may lie
_MOST_FRAMES = 500


class Spelling(NamedTuple):
    """A text's labels, and which of them are each word's."""

    labels: list[int]
    spans: list[slice]


class _Path(NamedTuple):
    """The best way that is known to some state, and the pieces that it has written."""

    score: float = -math.inf
    labels: tuple[int, ...] = ()


class _Piece(NamedTuple):
    """A token that spells a word's letters from `start` to before `end`."""

    start: int
    end: int
    label: int


class Splitter:
    """Splits words to fit one recording's `(T, C)` scores."""

    def __init__(self, vocabulary: Vocabulary, scores: Array) -> None:
        self._vocabulary = vocabulary
        self._scores = scores
        tokens = greedy_decode(scores, blank=vocabulary.blank)
        self._labels = tokens.tolist()
        self._starts = tokens.unpadded(tokens.starts)
        self._heard = self._splits_of(self._labels)

    def as_heard(self, labels: list[int]) -> list[int]:
        """Returns the split that the model itself wrote most often for this word, if it ever wrote the word."""
        return self._heard.get(self._letters(labels), labels)

    def as_heard_between(self, spelling: Spelling, first: int, end: int) -> Spelling:
        """Splits each word as the model did within those frames, if it wrote the word there."""
        first_token = bisect.bisect_left(self._starts, first)
        end_token = bisect.bisect_right(self._starts, end)
        heard = self._splits_of(self._labels[first_token:end_token])

        def split(span: slice) -> list[int]:
            word = spelling.labels[span]
            return heard.get(self._letters(word), word)

        return self._resplit(spelling, split)

    def refitted(self, spelling: Spelling, times: TokenTimes) -> Spelling:
        """Splits each doubtful word anew, to fit the frames around its place in an alignment."""

        def split(span: slice) -> list[int]:
            word = spelling.labels[span]
            if times.confidences[span].min() > _SURE:
                return word
            earliest = times.ends[span.start - 1] if span.start else 0
            latest = times.starts[span.stop] if span.stop < len(spelling.labels) else len(self._scores)
            first = max(earliest, times.starts[span.start] - _REACH_FRAMES)
            end = min(latest, times.ends[span.stop - 1] + _REACH_FRAMES, first + _MOST_FRAMES)
            scores = checks.on_host("scores", self._scores[int(first) : int(end)])
            return self._best_split(word, scores)

        return self._resplit(spelling, split)

    def _resplit(self, spelling: Spelling, split: Callable[[slice], list[int]]) -> Spelling:
        """Replaces each word's labels by what `split` returns for its span. A word with a wildcard stays as it is."""
        wildcard = len(self._vocabulary)
        labels: list[int] = []
        spans = []
        done = 0
        for span in spelling.spans:
            word = spelling.labels[span]
            if word and wildcard not in word:
                word = split(span)
            labels += spelling.labels[done : span.start]  # the gap before it
            spans.append(slice(len(labels), len(labels) + len(word)))
            labels += word
            done = span.stop
        return Spelling(labels, spans)

    def _splits_of(self, labels: list[int]) -> dict[str, list[int]]:
        """Returns the commonest split of each word among the labels."""
        splits: dict[str, list[int]] = {}
        for word, _ in Counter(self._words(labels)).most_common():
            splits.setdefault(self._letters(word), list(word))
        return splits

    def _pieces_in(self, letters: str) -> list[_Piece]:
        """Returns every token that spells some stretch of the letters."""
        ids = self._vocabulary._ids_by_text
        choices = []
        for start in range(len(letters)):
            last_end = min(start + self._vocabulary._longest, len(letters))
            for end in range(start + 1, last_end + 1):
                if letters[start:end] in ids:
                    choices.append(_Piece(start, end, ids[letters[start:end]]))
        return choices

    def _best_split(self, labels: list[int], scores: np.ndarray) -> list[int]:
        """Returns the split of a word that has the likeliest CTC path; or the one given, if none fits the frames."""
        blank = self._vocabulary.blank
        letters = self._letters(labels)
        choices = self._pieces_in(letters)
        after_blank = defaultdict(_Path, {0: _Path(0)})  # by the number of letters that are spelled
        in_piece = dict.fromkeys(choices, _Path())
        for frame in scores:
            ending = defaultdict(list)
            for piece, path in in_piece.items():
                ending[piece.end].append(path)
            for piece in choices:
                # A piece can follow an equal one only after a blank.
                others = [path for path in ending[piece.start] if path.labels[-1:] != (piece.label,)]
                before = max([after_blank[piece.start], *others])
                best = max(in_piece[piece], _Path(before.score, (*before.labels, piece.label)))
                in_piece[piece] = best._replace(score=best.score + float(frame[piece.label]))
            for place in range(len(letters) + 1):
                best = max([after_blank[place], *ending[place]])
                after_blank[place] = best._replace(score=best.score + float(frame[blank]))
        in_last_piece = [in_piece[piece] for piece in choices if piece.end == len(letters)]
        whole = max([after_blank[len(letters)], *in_last_piece])
        return list(whole.labels) if whole.score > -math.inf else labels

    def _letters(self, labels: Sequence[int]) -> str:
        """Returns what the labels spell, in the form in which the vocabulary looks texts up."""
        return self._vocabulary._key("".join([self._vocabulary._texts[label] for label in labels]))

    def _words(self, labels: list[int]) -> list[tuple[int, ...]]:
        """Divides labels into words, some of which may be empty."""
        vocabulary = self._vocabulary
        words = [list[int]()]
        for label in labels:
            text = vocabulary._texts[label]
            if vocabulary.tokens[label] == vocabulary.separator or not text:
                words.append([])
                continue
            if vocabulary._scheme.before and text.startswith(pieces.GAP):
                words.append([])
            words[-1].append(label)
            if vocabulary._scheme.after and text.endswith(pieces.GAP):
                words.append([])
        return list(map(tuple, words))


def has_choices(vocabulary: Vocabulary) -> bool:
    """Says whether any word can be split in two ways, as it cannot if each token is one letter or one word."""
    if vocabulary._scheme is pieces.EACH_A_WORD:
        return False
    tokens = zip(vocabulary.tokens, vocabulary._texts, strict=True)
    return any(len(text) > 1 and not pieces.is_special(token) for token, text in tokens)
