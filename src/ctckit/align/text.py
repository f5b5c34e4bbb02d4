"""Aligns text as people write it."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ctckit.align import forced_align
from ctckit.align.spelling import Speller, Tokenizer
from ctckit.align.splitting import Spelling
from ctckit.lattice.targets import frames_needed
from ctckit.loss import explain
from ctckit.runtime.arrays import Array
from ctckit.runtime.frontends import as_array
from ctckit.runtime.untraced import untraced
from ctckit.text.results import TokenTimes, Word
from ctckit.text.vocabulary import Vocabulary


@untraced
def align_text(
    scores: Array,
    text: str,
    vocabulary: Vocabulary,
    *,
    skip_ends: bool = False,
    wildcard_penalty: float = 1.0,
    romanize: bool = False,
    tokenizer: Tokenizer | None = None,
) -> list[Word]:
    """Returns each word of `text`, as it is written there, with its frames and confidence in one recording's `(T, C)`
    scores.

    Case, accents and punctuation that the vocabulary lacks are adapted or passed over. Digits and other unknown
    characters match any sound, and mark their word as a `wildcard`. A word that is only such punctuation takes no
    frames and has no confidence. `skip_ends` passes over untranscribed speech before and after the text.

    Args:
        romanize: Spell other scripts in Latin letters, for a multilingual model such as MMS's aligner. It needs uroman.
        tokenizer: A function from a text to its ids, to split words into pieces as the model's own tokeniser does.
            A `Recognizer`'s vocabulary brings its own. With none, each word gets the split that fits its sound best.

    Raises:
        ValueError: If the text cannot be aligned, such as when there are too few frames for it.

    Example:
        >>> import numpy as np
        >>> words = align_text(9 * np.eye(4)[[2, 1, 3, 2, 0, 1, 3]], "A 42, b!", Vocabulary("_|ab"))
        >>> [(word.text, word.start, word.end, word.wildcard) for word in words]
        [('A', 0, 1, False), ('42,', 2, 4, True), ('b!', 6, 7, False)]
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    scores = one_recording(scores, vocabulary)
    words = text.lstrip("\ufeff").split()
    speller = Speller(vocabulary, text, romanize, tokenizer, scores)
    return align_words(scores, words, speller, skip_ends=skip_ends, wildcard_penalty=wildcard_penalty)


def one_recording(scores: Array, vocabulary: Vocabulary) -> Array:
    """Returns the scores as an array, once they are known to be `(T, C)` for this vocabulary."""
    if not isinstance(vocabulary, Vocabulary):
        raise TypeError(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}")
    scores = as_array("scores", scores)
    if scores.ndim != 2:
        raise ValueError(f"scores must be one recording's, shaped (T, C), not {tuple(scores.shape)}")
    vocabulary._check_classes("scores", scores.shape[1])
    return scores


def align_words(
    scores: Array,
    words: Sequence[str],
    speller: Speller,
    joined: Sequence[bool] = (),
    skip_ends: bool = False,
    wildcard_penalty: float = 1.0,
) -> list[Word]:
    """Does `align_text` for a text that is already divided. A word that is `joined` has no space before it."""
    spelling = speller.target(words, joined)
    times = _token_times(scores, spelling.labels, speller, skip_ends, wildcard_penalty)
    if speller.splitter is not None:
        refitted = speller.splitter.refitted(spelling, times)
        if refitted.labels != spelling.labels and frames_needed(refitted.labels) <= len(scores):
            spelling = refitted
            times = _token_times(scores, spelling.labels, speller, skip_ends, wildcard_penalty)
    return words_with_times(
        words, spelling, speller.wildcard, times.starts.tolist(), times.ends.tolist(), times.confidences.tolist()
    )


def _token_times(scores: Array, target: list[int], speller: Speller, skip_ends: bool, penalty: float) -> TokenTimes:
    """Aligns the labels, or raises a ValueError that says why they cannot be aligned."""
    blank = speller.vocabulary.blank
    needed = frames_needed(target)
    if needed > len(scores):
        raise ValueError(f"the text needs {needed} frames, but the recording has {len(scores)}")
    alignment = forced_align(scores, target, blank=blank, skip_ends=skip_ends, wildcard=True, wildcard_penalty=penalty)
    tokens = alignment.tokens
    if tokens.lengths < 0:
        problems = explain(scores, [label for label in target if label != speller.wildcard], blank=blank)
        cause = problems[0].message if problems else "no path fits its wildcards"
        raise ValueError(f"the text cannot be aligned: {cause}")
    return TokenTimes(
        ids=np.array(tokens.unpadded(tokens.ids)),
        starts=np.array(tokens.unpadded(tokens.starts)),
        ends=np.array(tokens.unpadded(tokens.ends)),
        confidences=np.array(tokens.unpadded(tokens.confidences)),
    )


def words_with_times(
    written: Sequence[str],
    spelling: Spelling,
    wildcard: int,
    starts: list[int],
    ends: list[int],
    confidences: list[float],
) -> list[Word]:
    """Times the words, from the frames of each label of their spelling. A word with no labels takes no frames."""
    words = []
    end = starts[0] if starts else 0
    for word, span in zip(written, spelling.spans, strict=True):
        labels = spelling.labels[span]
        if labels:
            end = ends[span.stop - 1]
            words.append(Word(word, starts[span.start], end, fmean(confidences[span]), wildcard=wildcard in labels))
        else:
            words.append(Word(word, end, end))
    return words
