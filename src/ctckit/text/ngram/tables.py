"""An n-gram model as flat arrays, which are the same in memory and in a saved file.

Every n-gram is a *node*. A unigram's node is its word's id. Each higher order has a hash table, keyed exactly by its
context's node and its last word, and there the slot is the node. So the state of a sentence is one integer, whatever
the order: the node of its longest ending that can be a context, or -1.

A KenLM binary is not converted, but `Mapped`. Its state is the ids of the last words, side by side in one integer.
"""

from typing import NamedTuple

import numpy as np

from ctckit.runtime.arrays import addresses_of

MOST_NODES = 2**31 - 1
HIGHEST_ORDER = 255
STATE_BITS = 127  # a kernel holds a state in two words
# KenLM's tables take 24 bytes for each n-gram and 18 in the highest order. Ours take 20 and 12 over this.
_FULLNESS = 0.88
_GREATEST_FULLNESS = 0.92  # with the contexts that a file left out; past it, searches soon run through a whole table
_SPARE_SLOTS = 64


class Tables(NamedTuple):
    """The arrays of a model that was read from ARPA text, or from a file that ctckit saved."""

    starts: np.ndarray  # int64: each order's first node, then the number of nodes
    keys: np.ndarray  # int64, from the first bigram on: (context + 1) << 32 | word, or 0 for a free slot
    probabilities: np.ndarray  # float32, log10
    backoffs: np.ndarray  # float32, log10; like the next, only below the highest order
    suffixes: np.ndarray  # int32: the longest shorter n-gram with the same ending; -1 for a unigram
    word_slots: np.ndarray  # int32: a hash table of word id + 1
    word_starts: np.ndarray  # int64: where each word begins in `text`, then its end
    text: np.ndarray  # uint8: the words in UTF-8, end to end

    @property
    def order(self) -> int:
        return len(self.starts) - 1

    def arrays(self) -> dict[str, np.ndarray]:
        return self._asdict()

    def state_after(self, word: int) -> int:
        """Returns the state of a sentence that consists of that word."""
        return word


class Mapped:
    """A KenLM binary, with its words and unigram probabilities as `Tables` has them."""

    def __init__(self, content: np.ndarray, levels: np.ndarray, unigrams: np.ndarray, spelled: np.ndarray) -> None:
        """Indexes the words. `spelled` has a word for each unigram, and a zero after each word."""
        from ctckit.text.ngram.query import index_words

        self.content = content
        self.levels = levels
        self.probabilities = unigrams
        words = len(unigrams)
        self.word_slots = np.zeros(2 * words + 2, np.int32)
        self.word_starts = np.zeros(words + 1, np.int64)
        self.text = np.empty(len(spelled) - words, np.uint8)
        index_words.run(job_of(self) | {"spelled": spelled.ctypes.data})

    @property
    def order(self) -> int:
        return len(self.levels)

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self)

    def state_after(self, word: int) -> int:
        """Returns the state of a sentence that consists of that word: its id, with ones above it."""
        id_bits = len(self.probabilities).bit_length()
        return (-1 << id_bits) | word


def job_of(model: Tables | Mapped) -> dict[str, int]:
    """Returns the fields of `query.Model`."""
    words = len(model.word_starts) - 1
    job = dict.fromkeys([*Tables._fields, "content", "levels"], 0) | addresses_of(model.arrays())
    job |= {"order": model.order, "words": words, "id_bits": words.bit_length()}
    return job | {"word_slot_count": len(model.word_slots), "text_size": len(model.text)}


def halves(state: int) -> tuple[int, int]:
    """Returns a state as a kernel holds it: the low word and the high one, both signed."""
    return (state + 2**63) % 2**64 - 2**63, state >> 64


def spelled(model: Tables | Mapped, ids: np.ndarray) -> list[str]:
    """Returns the words with those ids."""
    text = model.text.data
    bounds = zip(model.word_starts[ids].tolist(), model.word_starts[ids + 1].tolist(), strict=True)
    return [str(text[start:end], "utf-8", "surrogateescape") for start, end in bounds]


DTYPES = "<i8", "<i8", "<f4", "<f4", "<i4", "<i4", "<i8", "u1"  # of the fields of `Tables`


class Marks(NamedTuple):
    """The ids of <s>, </s> and <unk>. The first two are -1 in a model that lacks them."""

    begin: int
    end: int
    unknown: int


class Loaded(NamedTuple):
    """What a binary file holds, with a checksum by which it is known again."""

    model: Tables | Mapped
    marks: Marks
    checksum: int


def allocate(counts: list[int]) -> Tables:
    """Returns empty tables for that many n-grams of each order, and for an <unk> that may have to be added."""
    words = counts[0] + 1
    ngram_slots = [int(count / _FULLNESS) + _SPARE_SLOTS for count in counts[1:]]
    starts = np.cumsum([0, words, *ngram_slots], dtype=np.int64)
    nodes = starts[-1]
    contexts = starts[-2]  # the nodes below the highest order
    return Tables(
        starts=starts,
        keys=np.zeros(nodes - words, "<i8"),
        probabilities=np.zeros(nodes, "<f4"),
        backoffs=np.zeros(contexts, "<f4"),
        suffixes=np.zeros(contexts, "<i4"),
        word_slots=np.zeros(3 * words // 2 + 1, "<i4"),
        word_starts=np.zeros(words + 1, "<i8"),
        text=np.zeros(0, "u1"),
    )


def spare_room(model: Tables, counts: list[int]) -> np.ndarray:
    """Returns how many n-grams each order can take beyond those counts."""
    return (_GREATEST_FULLNESS * np.diff(model.starts)).astype(np.int64) - counts


def packed(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the words as `text` and `word_starts` hold them."""
    encoded = [word.encode("utf-8", "surrogateescape") for word in words]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)], dtype=np.int64)


def look_up(model: Tables | Mapped, words: list[str], state: int, unknown: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each word's id, or -1, and its log10 probability after `state` and the words before it."""
    from ctckit.text.ngram.query import score_words

    letters, letter_starts = packed(words)
    ids = np.empty(len(words), np.int64)
    scores = np.empty(len(words))
    low, high = halves(state)
    arrays = {"letters": letters, "letter_starts": letter_starts, "ids": ids, "scores": scores}
    job = job_of(model) | {"size": len(words), "unknown": unknown, "low": low, "high": high}
    score_words.run(job | addresses_of(arrays))
    return ids, scores


def marks_of(model: Tables | Mapped) -> Marks:
    """Finds the marks in lower case or, as CMU's toolkit writes them, in upper."""
    ids, _ = look_up(model, ["<s>", "</s>", "<unk>", "<S>", "</S>", "<UNK>"], state=-1, unknown=0)
    lower = ids[:3]
    upper = ids[3:]
    return Marks(*np.where(lower >= 0, lower, upper).tolist())
