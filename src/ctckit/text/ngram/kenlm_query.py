"""Scores a word in a KenLM binary that `kenlm.py` has opened.

Both of KenLM's structures find an n-gram from its newest word backwards. So a state is the newest words' ids, the
newest lowest and ones above the oldest. It keeps only the words that were matched, as no longer context exists.

The file has no checksum, so nothing here trusts it: every index is checked, and every loop ends.
"""

from typing import NamedTuple

import numpy as np

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import next_slot
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.records import Record
from ctckit.text.ngram.layout import NO_PROBABILITY

_KEY_FACTOR = 8978948897894561157
_WORD_FACTOR = 17894857484156487943 - 2**64
_LARGEST_SCORE = 1e6


class Binary(NamedTuple):
    """A KenLM binary in memory, as kernels read it."""

    content: Pointer
    levels: Pointer
    order: int
    words: int
    id_bits: int


@inline
def _integer(content: Pointer, offset: int, size: int) -> int:
    """Reads an integer from bytes with any alignment. LLVM makes it one load."""
    value = 0
    for index in range(size):
        value |= int(content[offset + index]) << (8 * index)
    return value


@inline
def _float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


@inline
def _float_at(content: Pointer, offset: int) -> float:
    return _float(_integer(content, offset, 4))


@inline
def _field(content: Pointer, level: Record, index: int, first_bit: int, bits: int) -> int:
    """Reads so many bits of a trie's record."""
    bit = index * level.size + first_bit
    shifted = _integer(content, level.start + (bit >> 3), 8) >> (bit & 7)
    return shifted & ((1 << bits) - 1)


@inline
def _in_hash_table(content: Pointer, level: Record, key: int) -> int:
    """Returns the offset of the entry's probability, or -1."""
    slot = np.int64(np.uint64(key) % np.uint64(level.count))
    for _ in range(level.count):
        found = _integer(content, level.start + slot * level.size, 8)
        if found in (key, 0):
            return level.start + slot * level.size + 8 if found else -1
        slot = next_slot(slot, level.count)
    return -1


@inline
def _in_trie(content: Pointer, level: Record, first: int, end: int, word: int) -> int:
    """Returns the record with that word, or -1."""
    first = min(max(first, 0), level.count)
    end = min(end, level.count)
    while first < end:
        middle = (first + end) >> 1
        found = _field(content, level, middle, 0, level.word_bits)
        if found == word:
            return middle
        first, end = (middle + 1, end) if found < word else (first, middle)
    return -1


@inline
def _weights(content: Pointer, level: Record, index: int) -> tuple[float, float]:
    """Returns a trie record's probability and back-off."""
    if not level.probability_centres:
        probability = _field(content, level, index, level.word_bits, 31)
        return _float(probability), _float(_field(content, level, index, level.word_bits + 31, level.backoff_bits))
    backoff = _field(content, level, index, level.word_bits, level.backoff_bits)
    probability = _field(content, level, index, level.word_bits + level.backoff_bits, level.probability_bits)
    return (
        _float_at(content, level.probability_centres + 4 * probability),
        _float_at(content, level.backoff_centres + 4 * backoff),
    )


@inline
def _first_child(content: Pointer, level: Record, index: int) -> int:
    """Returns where a record's children begin in the next order.

    High bits that were chopped off are the place of the last entry of `highs` that is not past the record.
    """
    high = 0
    end = level.high_count
    while high + 1 < end:
        middle = (high + end) >> 1
        high, end = (middle, end) if _integer(content, level.highs + 8 * middle, 8) <= index else (high, middle)
    low = _field(content, level, index, level.size - level.pointer_bits, level.pointer_bits)
    return (high << level.pointer_bits) | low


@inline
def _pop(low: int, high: int, bits: int) -> tuple[int, int, int]:
    """Returns a state's newest word, and the halves of the rest."""
    newest = low & ((1 << bits) - 1)
    rest_of_low = (low >> bits) & ((1 << (64 - bits)) - 1)
    return newest, rest_of_low | (high << (64 - bits)), high >> bits


@noinline
def _match(model: Binary, word: int, low: int, high: int, shortest: int) -> tuple[int, float, float]:
    """Finds the longest n-gram that ends in `word` after that state.

    It returns its length, its probability, and the sum of the back-offs of its endings of `shortest` words or more.
    """
    content = model.content
    is_trie = model.levels[0].word_bits > 0
    at = model.levels[0].start + word * model.levels[0].size
    key = word
    length = 1
    probability = _float_at(content, at)
    backoffs = _float_at(content, at + 4) if shortest <= 1 else 0.0
    first, end = (_integer(content, at + 8, 8), _integer(content, at + 24, 8)) if is_trie else (0, 0)
    while length < model.order:
        older, low, high = _pop(low, high, model.id_bits)
        level = model.levels[length]
        if older >= model.words:
            break
        key = (key * _KEY_FACTOR) ^ ((older + 1) * _WORD_FACTOR)
        at = _in_trie(content, level, first, end, older) if is_trie else _in_hash_table(content, level, key)
        if at < 0:
            break
        if is_trie:
            probability, backoff = _weights(content, level, at)
            first = _first_child(content, level, at)
            end = _first_child(content, level, at + 1)
        else:
            probability = _float_at(content, at)
            backoff = _float_at(content, at + 4)
        length += 1
        backoffs += backoff if shortest <= length < model.order else 0.0
    return length, -abs(probability), backoffs  # the sign bit is a flag, or is not stored


@inline
def advance(model: Binary, low: int, high: int, word: int) -> tuple[float, int, int]:
    """Returns log10 P(word | state), and the state after it."""
    bits = model.id_bits
    length, score, _ = _match(model, np.int64(word), low, high, model.order)  # one type, so it compiles once
    newest, older_low, older_high = _pop(low, high, bits)
    if newest < model.words and length < model.order:
        _, _, backoffs = _match(model, newest, older_low, older_high, length)
        score += backoffs
    carried = (low >> (64 - bits)) & ((1 << bits) - 1)
    high = (high << bits) | carried
    low = (low << bits) | word
    kept = bits * min(length, model.order - 1)  # all bits above the matched words become ones
    if kept < 64:
        low |= -1 << kept
        high = -1
    else:
        high |= -1 << (kept - 64)
    return score if abs(score) < _LARGEST_SCORE else NO_PROBABILITY, low, high
