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

Spelling = tuple[list[int], list[slice]]  # a text's labels, and those of each word
_SURE = 0.5  # a word whose every piece is likelier than this keeps its split
_REACH_FRAMES = 10  # on either side of a word, in which its other splits may lie
_MOST_FRAMES = 500


class _Path(NamedTuple):
    score: float = -math.inf
    labels: tuple[int, ...] = ()


class _Piece(NamedTuple):
    """A token that spells a word's letters from `start` to before `end`."""

    start: int
    end: int
    label: int


class Splitter:
    """Knows one recording's `(T, C)` scores."""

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

    def as_heard_between(self, target: list[int], spans: Sequence[slice], first: int, end: int) -> Spelling:
        """Splits each word as the model did within those frames, if it wrote the word there."""
        heard = self._splits_of(
            self._labels[bisect.bisect_left(self._starts, first) : bisect.bisect(self._starts, end)]
        )
        return self._resplit(target, spans, lambda span: heard.get(self._letters(target[span]), target[span]))

    def refitted(self, target: list[int], spans: Sequence[slice], times: TokenTimes) -> Spelling:
        """Splits each doubtful word anew, to fit the frames around its place in an alignment."""

        def split(span: slice) -> list[int]:
            if times.confidences[span].min() > _SURE:
                return target[span]
            earliest = times.ends[span.start - 1] if span.start else 0
            latest = times.starts[span.stop] if span.stop < len(target) else len(self._scores)
            first = max(earliest, times.starts[span.start] - _REACH_FRAMES)
            end = min(latest, times.ends[span.stop - 1] + _REACH_FRAMES, first + _MOST_FRAMES)
            return self._best_split(target[span], checks.on_host("scores", self._scores[int(first) : int(end)]))

        return self._resplit(target, spans, split)

    def _resplit(self, target: list[int], spans: Sequence[slice], split: Callable[[slice], list[int]]) -> Spelling:
        """A word with a wildcard stays as it is."""
        labels: list[int] = []
        new_spans = []
        done = 0
        for span in spans:
            own = target[span]
            own = split(span) if own and max(own) < len(self._vocabulary) else own
            labels += target[done : span.start]
            new_spans.append(slice(len(labels), len(labels) + len(own)))
            labels += own
            done = span.stop
        return labels, new_spans

    def _splits_of(self, labels: list[int]) -> dict[str, list[int]]:
        """Returns the commonest split of each word among the labels."""
        return {self._letters(word): list(word) for word, _ in reversed(Counter(self._words(labels)).most_common())}

    def _best_split(self, labels: list[int], scores: np.ndarray) -> list[int]:
        """Finds the likeliest CTC path among those of every split."""
        vocabulary = self._vocabulary
        letters = self._letters(labels)
        choices = [
            _Piece(start, end, vocabulary._ids_by_text[letters[start:end]])
            for start in range(len(letters))
            for end in range(start + 1, min(start + vocabulary._longest, len(letters)) + 1)
            if letters[start:end] in vocabulary._ids_by_text
        ]
        after_blank = defaultdict(_Path, {0: _Path(0)})  # by the number of letters that are spelled
        in_piece = dict.fromkeys(choices, _Path())
        for frame in scores:
            ending = defaultdict(list)
            for piece, path in in_piece.items():
                ending[piece.end].append(path)
            for piece in choices:
                others = [path for path in ending[piece.start] if path.labels[-1:] != (piece.label,)]
                before = max([after_blank[piece.start], *others])
                best = max(in_piece[piece], _Path(before.score, (*before.labels, piece.label)))
                in_piece[piece] = best._replace(score=best.score + float(frame[piece.label]))
            for place in range(len(letters) + 1):
                best = max([after_blank[place], *ending[place]])
                after_blank[place] = best._replace(score=best.score + float(frame[vocabulary.blank]))
        whole = max([after_blank[len(letters)], *[in_piece[each] for each in choices if each.end == len(letters)]])
        return list(whole.labels) if whole.score > -math.inf else labels

    def _letters(self, labels: Sequence[int]) -> str:
        return self._vocabulary._key("".join([self._vocabulary._texts[label] for label in labels]))

    def _words(self, labels: list[int]) -> list[tuple[int, ...]]:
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
