"""Opens KenLM's binary files, of format version 5. They are searched as they are, with no conversion.

After the header come the vocabulary's hashes, the n-grams, and the words. This module works out where each order lies,
and `kenlm_query.py` searches them.
"""

import struct
import zlib
from collections.abc import Sequence

import numpy as np

from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.text.ngram import tables
from ctckit.text.ngram.layout import LEVEL, NO_PROBABILITY
from ctckit.text.ngram.tables import MOST_NODES, STATE_BITS, Mapped, Marks

MAGIC = b"mmap lm http://k"
_TITLE = b"mmap lm http://kheafield.com/code format version 5\n"
# After the title come constants, which show the writer's byte order and sizes.
_CONSTANTS = struct.pack("<56s3f3IQ", _TITLE, 0, 1, -0.5, 1, 2**32 - 1, 0, 1)
_PARAMETERS = struct.Struct("<B3xfI?3xI")  # order, slots for each entry, structure, whether words follow, version
_PROBING, _WITH_REST_COSTS, _TRIE, _QUANTISED, _CHOPPED, _BOTH = range(6)
_SPARE_BYTES = 8  # after a trie's records, so that any field can be read as a whole word
_REBUILD = "rebuild it from its ARPA file with KenLM's build_binary, or give that file"


class _Cursor:
    def __init__(self, content: np.ndarray, offset: int) -> None:
        self.content = content
        self.offset = offset

    def take(self, size: int) -> int:
        """Passes over that many bytes, and returns where they begin."""
        if self.offset + size > len(self.content):
            raise ValueError(f"it ends at byte {len(self.content):,}, inside its tables; it is cut short or damaged")
        self.offset += size
        return self.offset - size


def read(content: np.ndarray) -> tuple[Mapped, Marks, int]:
    """Returns the model, its marks, and a checksum of its header and words."""
    cursor = _Cursor(content, 0)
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
    levels = np.zeros(order, LEVEL)
    if structure < _TRIE:
        _find_hash_tables(levels, cursor, counts, multiplier, 4 * (structure == _WITH_REST_COSTS))
    else:
        _find_trie(levels, cursor, counts, structure in (_QUANTISED, _BOTH), structure in (_CHOPPED, _BOTH))
    spelled = content[cursor.offset :]
    words = len(spelled) - int(np.count_nonzero(spelled))
    # The header's count leaves out an <unk> that KenLM added to hash tables.
    is_whole = words == counts[0] or (words == counts[0] + 1 and structure < _TRIE)
    if not is_whole or spelled[-1] or bytes(spelled[:6]) != b"<unk>\0":
        raise ValueError("its words are not where its header says; it is cut short or damaged")
    highest = STATE_BITS // words.bit_length() + 1
    if order > highest:
        raise ValueError(f"with so many words, a KenLM binary's order may be at most {highest}; give the ARPA file")
    first = int(levels[0]["start"])
    size = int(levels[0]["size"])
    unigrams = np.copysign(np.ndarray(words, "<f4", content.data, first, (size,)), -1)
    if np.isnan(unigrams).any():
        raise ValueError("its unigrams are damaged")
    model = Mapped(content, levels, np.maximum(unigrams, NO_PROBABILITY, out=unigrams), spelled)
    return model, tables.marks_of(model)._replace(unknown=0), zlib.crc32(spelled.data, zlib.crc32(levels.tobytes()))


def _find_hash_tables(levels: np.ndarray, cursor: _Cursor, counts: Sequence[int], multiplier: float, rest: int) -> None:
    """An entry is a key, a probability, and below the highest order a back-off and `rest` bytes that we do not use."""
    slots = [max(count + 1, int(np.float32(multiplier) * np.float32(count))) for count in counts]
    cursor.take(8 + 12 * slots[0])
    slots[0], sizes = counts[0] + 1, [8 + rest, *[16 + rest] * (len(counts) - 2), 12]
    for level, count, size in zip(levels, slots, sizes, strict=True):
        level["start"] = cursor.take(count * size)
        level["count"] = count
        level["size"] = size


def _find_trie(
    levels: np.ndarray, cursor: _Cursor, counts: Sequence[int], is_quantised: bool, is_chopped: bool
) -> None:
    cursor.take(8 + 8 * counts[0])
    levels["word_bits"] = counts[0].bit_length()
    levels["probability_bits"] = 31
    levels["backoff_bits"][:-1] = 32
    if is_quantised:
        at = cursor.take(8)
        levels["probability_bits"], levels["backoff_bits"][:-1] = cursor.content[at + 1], cursor.content[at + 2]
        for level in levels[1:]:
            level["probability_centres"] = cursor.take(4 << int(level["probability_bits"]))
            level["backoff_centres"] = cursor.take(4 << int(level["backoff_bits"]) if level["backoff_bits"] else 0)
    levels[0]["start"] = cursor.take(16 * (counts[0] + 2))
    levels[0]["size"] = 16
    for level, count, children in zip(levels[1:], counts[1:], [*counts[2:], 0], strict=True):
        bits = children.bit_length()
        if is_chopped and children:
            limit = int(cursor.content[cursor.take(2) + 1])
            bits -= min(
                range(min(limit, bits) + 1), key=lambda chop: 64 * (children >> bits - chop) - (count + 1) * chop
            )
            start = cursor.offset - 2
            highs = (children >> bits) + 1
            cursor.take(13 + 8 * highs)
            level["highs"] = round_up(start, 8) + 8
            level["high_count"] = highs
        size = int(level["word_bits"] + level["probability_bits"] + level["backoff_bits"]) + bits
        level["start"] = cursor.take(ceil_div((count + 1) * size, 8) + _SPARE_BYTES)
        level["count"] = count
        level["size"] = size
        level["pointer_bits"] = bits
