"""An n-gram model as flat arrays, which are the same in memory and in a saved file.

Every n-gram is a *node*. A unigram's node is its word's id. Each higher order has a hash table, keyed exactly by its
context's node and its last word, and there the slot is the node. So the state of a sentence is one integer, whatever
the order: the node of its longest ending that can be a context, or -1.
"""

from typing import NamedTuple

import numpy as np

from ctckit.runtime.arrays import addresses_of

MOST_NODES = 2**31 - 1
HIGHEST_ORDER = 255
NO_PROBABILITY = -100.0  # log10, of <unk> in a model that lacks it, as in KenLM
# KenLM's tables take 24 bytes for each n-gram and 18 in the highest order. Ours take 20 and 12 over this.
_FULLNESS = 0.88
_GREATEST_FULLNESS = 0.92  # with the contexts that a file left out; past it, searches soon run through a whole table
_SPARE_SLOTS = 64


class Tables(NamedTuple):
    starts: np.ndarray  # int64: each order's first node, then the number of nodes
    keys: np.ndarray  # int64, from the first bigram on: (context + 1) << 32 | word, or 0 for a free slot
    probabilities: np.ndarray  # float32, log10
    backoffs: np.ndarray  # float32, log10; like the next, only below the highest order
    suffixes: np.ndarray  # int32: the longest shorter n-gram with the same ending; -1 for a unigram
    word_slots: np.ndarray  # int32: a hash table of word id + 1
    word_starts: np.ndarray  # int64: where each word begins in `text`, then its end
    text: np.ndarray  # uint8: the words in UTF-8, end to end

    def job(self) -> dict[str, int]:
        """The fields of `query.Model`."""
        sizes = {"order": len(self.starts) - 1, "words": len(self.word_starts) - 1}
        sizes |= {"word_slot_count": len(self.word_slots), "text_size": len(self.text)}
        return sizes | addresses_of(self._asdict())

    def spelled(self, ids: np.ndarray) -> list[str]:
        text = self.text.data
        bounds = zip(self.word_starts[ids].tolist(), self.word_starts[ids + 1].tolist(), strict=True)
        return [str(text[start:end], "utf-8", "surrogateescape") for start, end in bounds]


DTYPES = "<i8", "<i8", "<f4", "<f4", "<i4", "<i4", "<i8", "u1"


class Marks(NamedTuple):
    """The ids of <s>, </s> and <unk>. The first two are -1 in a model that lacks them."""

    begin: int
    end: int
    unknown: int


def allocate(counts: list[int]) -> Tables:
    """Empty tables for that many n-grams of each order, and for an <unk> that may have to be added."""
    slots = [counts[0] + 1, *[int(count / _FULLNESS) + _SPARE_SLOTS for count in counts[1:]]]
    starts = np.cumsum([0, *slots], dtype=np.int64)
    sizes = starts[-1] - starts[1], starts[-1], starts[-2], starts[-2], 3 * slots[0] // 2 + 1, slots[0] + 1, 0
    return Tables(starts, *[np.zeros(size, dtype) for size, dtype in zip(sizes, DTYPES[1:], strict=True)])


def spare_room(model: Tables, counts: list[int]) -> np.ndarray:
    """How many n-grams each order can take beyond those counts."""
    return (_GREATEST_FULLNESS * np.diff(model.starts)).astype(np.int64) - counts


def packed(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Words as `text` and `word_starts` hold them."""
    encoded = [word.encode("utf-8", "surrogateescape") for word in words]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)], dtype=np.int64)


def look_up(model: Tables, words: list[str], state: int, unknown: int) -> tuple[np.ndarray, np.ndarray]:
    """Each word's id, or -1, and its log10 probability after `state` and the words before it."""
    from ctckit.text.ngram.query import score_words

    arrays = dict(zip(("letters", "letter_starts"), packed(words), strict=True))
    arrays |= {"ids": np.empty(len(words), np.int64), "scores": np.empty(len(words))}
    job = model.job() | {"size": len(words), "state": state, "unknown": unknown}
    score_words.run(job | addresses_of(arrays))
    return arrays["ids"], arrays["scores"]
