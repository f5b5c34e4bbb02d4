"""Opens KenLM's binary files, of format version 5. They are searched as they are, with no conversion.

After the header come the vocabulary's hashes, the n-grams, and the words. This module works out where each order lies,
and `kenlm_query.py` searches them.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.text.ngram import tables
from ctckit.text.ngram.layout import LEVEL, NO_PROBABILITY
from ctckit.text.ngram.tables import MOST_NODES, STATE_BITS, Loaded, Mapped

MAGIC = b"mmap lm http://k"
_TITLE = b"mmap lm http://kheafield.com/code format version 5\n"
# After the title come constants, which show the writer's byte order and sizes.
_CONSTANTS = struct.pack("<56s3f3IQ", _TITLE, 0, 1, -0.5, 1, 2**32 - 1, 0, 1)
_PARAMETERS = struct.Struct("<B3xfI?3xI")  # order, slots for each entry, structure, whether words follow, version
_PROBING, _WITH_REST_COSTS, _TRIE, _QUANTISED, _CHOPPED, _BOTH = range(6)
_SPARE_BYTES = 8  # after a trie's records, so that any field can be read as a whole word
_REBUILD = "rebuild it from its ARPA file with KenLM's build_binary, or give that file"


class _Header(NamedTuple):
    """What the start of a KenLM binary says of its tables."""

    counts: Sequence[int]  # of each order's n-grams
    multiplier: float  # a hash table's slots for each entry
    structure: int


class _Cursor:
    """A place in the file, which refuses to move past its end."""

    def __init__(self, content: np.ndarray, offset: int) -> None:
        self.content = content
        self.offset = offset

    def take(self, size: int) -> int:
        """Passes over that many bytes, and returns where they begin."""
        if self.offset + size > len(self.content):
            raise ValueError(f"it ends at byte {len(self.content):,}, inside its tables; it is cut short or damaged")
        self.offset += size
        return self.offset - size


def read(content: np.ndarray) -> Loaded:
    """Opens a KenLM binary in place. Its checksum covers its header and its words."""
    cursor = _Cursor(content, offset=0)
    header = _read_header(cursor)
    levels = np.zeros(len(header.counts), LEVEL)
    if header.structure < _TRIE:
        _find_hash_tables(levels, cursor, header)
    else:
        _find_trie(levels, cursor, header)
    spelled = content[cursor.offset :]
    words = _count_words(spelled, header)
    highest = STATE_BITS // words.bit_length() + 1
    if len(levels) > highest:
        raise ValueError(f"with so many words, a KenLM binary's order may be at most {highest}; give the ARPA file")
    model = Mapped(content, levels, _unigram_probabilities(content, levels[0], words), spelled)
    marks = tables.marks_of(model)._replace(unknown=0)
    checksum = zlib.crc32(spelled.data, zlib.crc32(levels.tobytes()))
    return Loaded(model, marks, checksum)


def _read_header(cursor: _Cursor) -> _Header:
    content = cursor.content
    title = bytes(content[: len(_TITLE)])
    if title != _TITLE and len(title) == len(_TITLE):
        raise ValueError(f"it is a KenLM binary that is unfinished, or not of format version 5; {_REBUILD}")
    cursor.take(len(_CONSTANTS))
    order, multiplier, structure, has_words, _ = _PARAMETERS.unpack_from(content.data, cursor.take(_PARAMETERS.size))
    if bytes(content[: len(_CONSTANTS)]) != _CONSTANTS:
        raise ValueError(f"it is a KenLM binary that is damaged, or from another kind of machine; {_REBUILD}")
    counts = struct.unpack_from(f"<{order}Q", content.data, cursor.take(8 * order))
    cursor.take(-cursor.offset % 8)
    if order < 2 or structure > _BOTH or not 0 < counts[0] < MOST_NODES or not 1 <= multiplier < 1e6:
        raise ValueError("its header is damaged")
    if not has_words:
        raise ValueError(f"it is a KenLM binary that was built without its words; {_REBUILD}")
    return _Header(counts, multiplier, structure)


def _count_words(spelled: np.ndarray, header: _Header) -> int:
    """Counts the words at the file's end, each of which ends with a zero, and checks them against the header."""
    words = len(spelled) - int(np.count_nonzero(spelled))
    stated = header.counts[0]
    # The header's count leaves out an <unk> that KenLM added to hash tables.
    is_whole = words == stated or (words == stated + 1 and header.structure < _TRIE)
    if not is_whole or spelled[-1] or bytes(spelled[:6]) != b"<unk>\0":
        raise ValueError("its words are not where its header says; it is cut short or damaged")
    return words


def _unigram_probabilities(content: np.ndarray, level: np.void, words: int) -> np.ndarray:
    stored = np.ndarray(words, "<f4", content.data, offset=int(level["start"]), strides=(int(level["size"]),))
    probabilities = np.copysign(stored, -1)  # the sign bit is a flag
    if np.isnan(probabilities).any():
        raise ValueError("its unigrams are damaged")
    return np.maximum(probabilities, NO_PROBABILITY, out=probabilities)


def _find_hash_tables(levels: np.ndarray, cursor: _Cursor, header: _Header) -> None:
    """Fills in where each order's hash table lies.

    An entry is a key, a probability, and below the highest order a back-off and perhaps a rest cost, which we do not
    use. The unigrams are a plain array, with no keys.
    """
    counts = header.counts
    rest_bytes = 4 if header.structure == _WITH_REST_COSTS else 0
    slots = [max(count + 1, int(np.float32(header.multiplier) * np.float32(count))) for count in counts]
    cursor.take(8 + 12 * slots[0])  # the vocabulary's hashes
    slots[0] = counts[0] + 1
    middle_sizes = [16 + rest_bytes] * (len(counts) - 2)
    sizes = [8 + rest_bytes, *middle_sizes, 12]
    for level, count, size in zip(levels, slots, sizes, strict=True):
        level["start"] = cursor.take(count * size)
        level["count"] = count
        level["size"] = size


def _find_trie(levels: np.ndarray, cursor: _Cursor, header: _Header) -> None:
    """Fills in where each order of a trie lies, and how many bits the fields of its records have."""
    counts = header.counts
    cursor.take(8 + 8 * counts[0])  # the vocabulary's hashes
    levels["word_bits"] = counts[0].bit_length()
    levels["probability_bits"] = 31
    levels["backoff_bits"][:-1] = 32
    if header.structure in (_QUANTISED, _BOTH):
        _find_centres(levels, cursor)
    levels[0]["start"] = cursor.take(16 * (counts[0] + 2))
    levels[0]["size"] = 16
    for level, count, children in zip(levels[1:], counts[1:], [*counts[2:], 0], strict=True):
        pointer_bits = children.bit_length()
        if header.structure in (_CHOPPED, _BOTH) and children:
            pointer_bits -= _find_highs(level, cursor, count, children)
        size = int(level["word_bits"] + level["probability_bits"] + level["backoff_bits"]) + pointer_bits
        level["start"] = cursor.take(ceil_div((count + 1) * size, 8) + _SPARE_BYTES)
        level["count"] = count
        level["size"] = size
        level["pointer_bits"] = pointer_bits


def _find_centres(levels: np.ndarray, cursor: _Cursor) -> None:
    """Fills in where a quantised trie lists the values that its records' probabilities and back-offs stand for."""
    start = cursor.take(8)
    levels["probability_bits"] = cursor.content[start + 1]
    levels["backoff_bits"][:-1] = cursor.content[start + 2]
    for level in levels[1:]:
        backoff_bits = int(level["backoff_bits"])
        level["probability_centres"] = cursor.take(4 << int(level["probability_bits"]))
        level["backoff_centres"] = cursor.take(4 << backoff_bits if backoff_bits else 0)


def _find_highs(level: np.void, cursor: _Cursor, count: int, children: int) -> int:
    """Fills in the table of the high bits that were chopped off an order's pointers. Returns how many bits those are.

    The file gives only a limit. KenLM chops off as many as make the file smallest.
    """
    bits = children.bit_length()

    def bits_added(chopped: int) -> int:
        return 64 * (children >> (bits - chopped)) - (count + 1) * chopped

    start = cursor.take(2)
    limit = int(cursor.content[start + 1])
    chopped = min(range(min(limit, bits) + 1), key=bits_added)
    high_count = (children >> (bits - chopped)) + 1
    cursor.take(13 + 8 * high_count)
    level["highs"] = round_up(start, 8) + 8
    level["high_count"] = high_count
    return chopped
