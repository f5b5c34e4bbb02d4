"""Works out what a language model's symbols stand for, and warns where they hardly fit the vocabulary."""

import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ctckit.beam.hotwords import is_unspaced
from ctckit.text.ngram import NgramLM, tables
from ctckit.text.ngram.estimation import SPACE
from ctckit.text.vocabulary import Vocabulary

UNITS = "word", "token", "id"
SPACES = [SPACE, "<sp>", "▁", "|"]  # what models of characters call the gap between words
FIRST_ID = 100  # NeMo writes class n as the character of this code plus n
_SAMPLE = 2000


def ordinary_ids(lm: NgramLM) -> np.ndarray:
    """Returns the ids of all the model's symbols but the sentence marks and `<unk>`."""
    return np.setdiff1d(np.arange(len(lm._tables.word_starts) - 1), lm._marks, assume_unique=True)


def sample_of(lm: NgramLM) -> list[str]:
    """Returns at most some thousands of the model's symbols, evenly spread."""
    ids = ordinary_ids(lm)
    words = tables.spelled(lm._tables, ids[:: len(ids) // _SAMPLE + 1])
    return [word for word in words if word not in (SPACE, "<sp>")]


def unit_of(vocabulary: Vocabulary, lm: NgramLM, sample: list[str], has_gaps: bool) -> str:
    """Tells from a sample of its symbols which of the UNITS a model has."""
    if sample and all(len(word) == 1 and 0 <= ord(word) - FIRST_ID < len(vocabulary) for word in sample):
        unspelled = [word for word in sample if not any(map(vocabulary._can_spell, (word.lower(), word.upper())))]
        is_dense = len(sample) > (max(map(ord, sample)) - FIRST_ID) / 2
        has_control_codes = any(unicodedata.category(word) == "Cc" for word in unspelled)
        if has_control_codes or (is_dense and len(unspelled) > len(sample) / 8):
            return "id"
    if sum(len(word) == 1 or word in vocabulary._ids for word in sample) < 0.9 * len(sample):
        return "word"
    # The few words of a toy model may all be single letters. One of tokens also has a way to part words.
    marks_gaps = (lm._ids(SPACES) >= 0).any() or any(word.startswith(("▁", "##")) for word in sample)
    needs_none = not has_gaps or any(is_unspaced(word[:1] or " ") for word in sample)
    return "token" if marks_gaps or needs_none or len(sample) > 20 else "word"


def warn_if_unspelled(what: str, words: Sequence[str], can_spell: Callable[[str], bool], least_share: float) -> None:
    """Warns if the tokens spell less than that share of the words, or need them in another normal form."""
    if can_spell("".join(words)):
        return
    missed = [word for word in words if not can_spell(word)]
    other_form = [
        word for word in missed if any(can_spell(unicodedata.normalize(form, word)) for form in ("NFC", "NFD"))
    ]
    if len(words) - len(missed) >= least_share * len(words) and len(other_form) <= 0.01 * len(words):
        return
    example = (other_form or missed)[0]
    share = 1 - len(missed) / len(words)
    message = f"{share:.0%} of {what} can be spelled from the tokens; {example!r} cannot"
    if other_form:
        message += ", though it could in another Unicode normal form"
    elif can_spell(example.upper()) or can_spell(example.lower()):
        message += ", though it could in the other letter case"
    warn(message)


def warn_if_unused(lm: NgramLM, sample: list[str], symbols: Collection[int]) -> None:
    """Warns if a model of tokens hardly fits the symbols that the tokens are scored as.

    Either may have many more than the other.
    """
    used = np.isin(lm._ids(sample), list(symbols))
    known = np.mean([symbol != lm._marks.unknown for symbol in symbols] or [True])
    if sample and used.mean() < 0.5 and known < 0.7:
        example = sample[int(used.argmin())]
        warn(f"{used.mean():.0%} of the language model's symbols can be spelled from the tokens; {example!r} cannot")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=7)
