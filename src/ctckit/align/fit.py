"""Says where an aligned text and its recording do not agree. An alignment is found even for the wrong text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctckit.align.spelling import Speller
from ctckit.greedy import greedy_decode
from ctckit.runtime.arrays import Array
from ctckit.text import pieces
from ctckit.text.results import Word

_DOUBTFUL = 0.3  # a word's confidence
_STRETCH_WORDS = 12  # of which more than half must be doubtful
_FEWEST_LETTERS = 15  # of speech that the text lacks, before that is worth telling
_LARGEST_SURPLUS = 0.15  # of letters that are heard over those that are written


class Misfit(NamedTuple):
    """The ways in which a text does not fit its recording."""

    doubtful_from: Word | None  # the first word of a stretch that the model does not hear
    has_speech_at_ends: bool
    has_speech_between: bool


def misfit(scores: Array, words: Sequence[Word], speller: Speller) -> Misfit:
    """Compares the aligned words with what a greedy decoding hears."""
    placed = [word for word in words if word.end > word.start]
    if not placed:
        return Misfit(doubtful_from=None, has_speech_at_ends=False, has_speech_between=False)
    vocabulary = speller.vocabulary
    letter_counts = np.array([_count_letters(text) for text in vocabulary._texts])
    tokens = greedy_decode(scores, blank=vocabulary.blank)
    heard = np.zeros(len(scores), int)  # the letters that begin in each frame
    heard[tokens.unpadded(tokens.starts)] = letter_counts[tokens.tolist()]

    written = 0
    for word in placed:
        if word.wildcard:
            written += heard[word.start : word.end].sum()
        else:
            written += letter_counts[speller.labels(word.text)].sum()
    inside = heard[placed[0].start : placed[-1].end].sum()
    return Misfit(
        doubtful_from=_first_doubtful([word for word in placed if not word.wildcard]),
        has_speech_at_ends=bool(heard.sum() - inside >= _FEWEST_LETTERS),
        has_speech_between=bool(inside - written >= max(_FEWEST_LETTERS, _LARGEST_SURPLUS * written)),
    )


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text.replace(pieces.GAP, "")))


def _first_doubtful(words: list[Word]) -> Word | None:
    """Returns the first doubtful word of the first stretch in which most are doubtful."""
    is_doubtful = [(word.confidence or 0) < _DOUBTFUL for word in words]
    size = min(_STRETCH_WORDS, len(words))
    for first in range(len(words) - size + 1):
        if 2 * sum(is_doubtful[first : first + size]) > size:
            return words[is_doubtful.index(True, first)]
    return None
