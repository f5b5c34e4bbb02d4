"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998).

    P(w | h) = (count(hw) - discount(count(hw))) / count(h.) + backoff(h) * P(w | h without its first word)

`backoff(h)` is what the discounts took from h, so each context sums to 1, and the recursion ends in the uniform
distribution. Below the highest order, an n-gram's count is the number of different words seen before it. A pruned
n-gram gives all of its count to `backoff(h)`.
"""

import array
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.text.ngram.arpa import Order
from ctckit.text.ngram.tables import HIGHEST_ORDER
from ctckit.text.unicode import normalize_text

SPACE = "<space>"  # how a model of characters writes the gap between words
MOST_SYMBOLS = 1_000_000_000
_UNKNOWN, _BEGIN, _END = range(3)
_FALLBACK_DISCOUNTS = 0.5, 1.0, 1.5  # for counts of 1, 2 and more, when the text is too small to give its own
_NEVER = 1e-99


class _Seen(NamedTuple):
    """The distinct n-grams of one length in the text, with how often each was seen."""

    contexts: np.ndarray
    words: np.ndarray
    suffixes: np.ndarray  # in the order below, as contexts are
    counts: np.ndarray
    at_start: np.ndarray  # nothing can come before it, so it keeps its own count


def characters(text: str) -> list[str]:
    """Returns a text's characters, with `<space>` between its words."""
    return [SPACE if character == " " else character for character in " ".join(text.split())]


def words_of(text: str) -> list[str]:
    """Returns a text's words. Only ASCII's white space parts them, as for KenLM."""
    return re.findall(r"\S+", text, re.ASCII)


def estimate(
    lines: Iterable[str], order: int, chars: bool, normalize: bool, prune: Sequence[int] | None = None
) -> tuple[list[str], list[Order]]:
    """Returns what `arpa.write` takes. `NgramLM.estimate` describes the arguments."""
    if isinstance(lines, str | bytes | os.PathLike):
        raise TypeError("lines must be a list or a file of sentences, not one string or a path")
    if not isinstance(order, int | np.integer) or not 1 <= order <= HIGHEST_ORDER:
        raise ValueError(f"order must be a whole number from 1 to {HIGHEST_ORDER}, not {order!r}")
    limits = _pruning_limits(prune, order)

    def symbols(line: str) -> list[str]:
        if not isinstance(line, str):
            raise TypeError(f"each line must be text, not {type(line).__name__}")
        if normalize:
            line = normalize_text(line)
        line = line.lstrip("\ufeff")
        return characters(line) if chars else words_of(line)

    return _smoothed(map(symbols, lines), limits)


def _pruning_limits(prune: Sequence[int] | None, order: int) -> list[int]:
    """Returns for each length the count up to which its n-grams are dropped."""
    if prune is None:
        return [0] * order
    limits = list(prune) if isinstance(prune, Iterable) else []
    are_counts = all(isinstance(limit, int | np.integer) and limit >= 0 for limit in limits)
    if not (are_counts and 1 <= len(limits) <= order and limits == sorted(limits)):
        raise ValueError(f"prune must be from 1 to {order} counts that never fall, such as (0, 0, 1), not {prune!r}")
    return limits + [limits[-1]] * (order - len(limits))


def _smoothed(sentences: Iterable[list[str]], limits: list[int]) -> tuple[list[str], list[Order]]:
    """Returns the words and the n-grams that are seen more often than `limits`, with their log10 weights."""
    words, text = _numbered(sentences)
    seen = _count(text, len(words), len(limits))
    kept = [grams.counts > limit for grams, limit in zip(seen, limits, strict=False)]
    kept[0][[_UNKNOWN, _BEGIN, _END]] = True
    probabilities, backoffs = _interpolated(seen, kept)
    word_places = np.cumsum(kept[0]) - 1  # each word's index among those that are kept
    context_places = np.zeros(1, np.int64)
    orders = []
    for index, (grams, is_kept) in enumerate(zip(seen, kept, strict=True)):
        order = Order(
            contexts=context_places[grams.contexts[is_kept]],
            words=word_places[grams.words[is_kept]],
            probabilities=np.log10(probabilities[index][is_kept].clip(max=1)),
            backoffs=np.log10(backoffs[index])[is_kept] if index < len(backoffs) else None,
        )
        orders.append(order)
        context_places = np.cumsum(is_kept) - 1
    return [word for word, is_kept in zip(words, kept[0].tolist(), strict=True) if is_kept], orders


def _interpolated(seen: list[_Seen], kept: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the probabilities of each length's n-grams, and their back-offs for all lengths but the greatest."""
    probabilities = []
    backoffs = []
    shorter = np.full(1, 1 / (kept[0].sum() - 1))  # below the unigrams, all words but <s> are equally likely
    for length, (grams, is_kept) in enumerate(zip(seen, kept, strict=True), 1):
        counts = grams.counts
        if length < len(seen):
            words_before = np.bincount(seen[length].suffixes, minlength=len(counts))
            counts = np.where(grams.at_start, counts, words_before)
        taken = np.where(is_kept, _discounts(counts)[np.minimum(counts, 3)], counts)
        totals = np.bincount(grams.contexts, weights=counts, minlength=len(shorter))
        freed = np.bincount(grams.contexts, weights=taken, minlength=len(shorter))
        context_backoffs = np.divide(freed, totals, out=np.ones(len(shorter)), where=totals > 0)
        if length > 1:
            backoffs.append(context_backoffs)
        discounted = (counts - taken) / totals[grams.contexts]
        probabilities.append(discounted + context_backoffs[grams.contexts] * shorter[grams.suffixes])
        shorter = probabilities[-1]
    probabilities[0][_BEGIN] = _NEVER
    return probabilities, backoffs


def _numbered(sentences: Iterable[list[str]]) -> tuple[list[str], np.ndarray]:
    """Returns the words, and all sentences end to end as ids, each between its marks."""
    ids = {"<unk>": _UNKNOWN, "<s>": _BEGIN, "</s>": _END}
    text = array.array("i")
    for number, sentence in enumerate(sentences, 1):
        if sentence and sentence[0] == "<s>":
            sentence = sentence[1:]
        if sentence and sentence[-1] == "</s>":
            sentence = sentence[:-1]
        numbers = [ids.setdefault(word, len(ids)) for word in sentence]
        if _BEGIN in numbers or _END in numbers:
            raise ValueError(f"line {number} has <s> or </s> inside it; give one sentence a line")
        if numbers:
            text.extend([_BEGIN, *numbers, _END])
        if len(text) > MOST_SYMBOLS:
            raise ValueError(f"the text is over the limit of {MOST_SYMBOLS:,} symbols")
    if not text:
        raise ValueError("there is no text to estimate a model from")
    return list(ids), np.frombuffer(text, np.intc)


def _count(text: np.ndarray, words: int, order: int) -> list[_Seen]:
    """Returns the distinct n-grams of each length, as far as the longest sentence allows."""
    counts = np.bincount(text, minlength=words)
    counts[_BEGIN] = 0  # it is never predicted
    ids = np.arange(words)
    empty = np.zeros(words, np.int64)  # a unigram's context and its suffix are the one n-gram of no words
    seen = [_Seen(contexts=empty, words=ids, suffixes=empty, counts=counts, at_start=ids == _BEGIN)]
    positions = np.arange(len(text))  # where n-grams of the present length end
    ending_at = text.astype(np.int64)  # the n-gram that ends at each position
    for _ in range(1, order):
        positions = positions[text[positions] != _END] + 1
        if len(positions) == 0:
            break
        keys = ending_at[positions - 1] * words + text[positions]
        keys, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        contexts, last_words = np.divmod(keys, words)
        suffixes = ending_at[positions[first]]
        seen.append(_Seen(contexts, last_words, suffixes, counts, at_start=seen[-1].at_start[contexts]))
        ending_at[positions] = inverse
    return seen


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Returns the discounts for counts of 0, 1, 2 and more."""
    seen = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]  # how many n-grams have a count of 1, 2, 3 and 4
    if seen.all():
        times = np.arange(1, 4)
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        if (discounts > 0).all():
            return np.r_[0, discounts]
    return np.r_[0, _FALLBACK_DISCOUNTS]
