"""Looks words and n-grams up in `tables.Tables`, and hands a KenLM binary's n-grams to `kenlm_query.py`.

A large saved model is not read through when it is opened, so nothing here trusts the arrays' contents: every index is
checked, and every loop ends.
"""

from typing import Annotated, NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import SEED, home_slot, mixed, next_slot
from ctckit.runtime.cpu.kernel import Bytes, Float32s, Float64s, Int32s, Int64s, Kernel, inline, noinline
from ctckit.runtime.cpu.memory import is_null
from ctckit.text.ngram import kenlm_query
from ctckit.text.ngram.layout import LEVEL


class Model(NamedTuple):
    """A model as kernels see it: the fields of `tables.Tables`, or of a `tables.Mapped`."""

    order: int
    words: int
    starts: Int64s
    keys: Int64s
    probabilities: Float32s
    backoffs: Float32s
    suffixes: Int32s
    word_slots: Int32s
    word_slot_count: int
    word_starts: Int64s
    text: Bytes
    text_size: int
    content: Bytes  # a KenLM binary, or null
    levels: Annotated[Pointer, LEVEL]
    id_bits: int


@inline
def word_digest(letters: Pointer, size: int) -> int:
    digest = SEED
    for index in range(size):
        digest = mixed(digest, letters[index])
    return digest


@inline
def word_slot(model: Model, letters: Pointer, size: int, slot: int) -> int:
    """Returns the slot that holds a word, searching from `slot` on.

    For a word that is absent it returns the free slot where it belongs, or -1 if there is none.
    """
    for _ in range(model.word_slot_count):
        word = model.word_slots[slot] - 1
        if not 0 <= word < model.words:
            return slot if word == -1 else -1
        start = model.word_starts[word]
        if 0 <= start <= model.text_size - size and model.word_starts[word + 1] == start + size:
            same = 0
            while same < size and model.text[start + same] == letters[same]:
                same += 1
            if same == size:
                return slot
        slot = next_slot(slot, model.word_slot_count)
    return -1


@inline
def word_id(model: Model, letters: Pointer, size: int) -> int:
    """Returns a word's id, or -1."""
    slot = word_slot(model, letters, size, home_slot(word_digest(letters, size), model.word_slot_count))
    return -1 if slot < 0 else model.word_slots[slot] - 1


@inline
def key_of(context: int, word: int) -> int:
    return ((context + 1) << 32) | word


@inline
def home_node(model: Model, length: int, key: int) -> int:
    """Returns where the search for an n-gram of that length starts."""
    return model.starts[length - 1] + home_slot(mixed(SEED, key), model.starts[length] - model.starts[length - 1])


@inline
def locate(model: Model, length: int, key: int) -> int:
    """Returns the node of an n-gram of that length. If it is absent, -2 minus the free node where it belongs, or -1."""
    first = model.starts[length - 1]
    slots = model.starts[length] - model.starts[length - 1]
    keys = model.keys + (first - model.starts[1])
    slot = home_node(model, length, key) - first
    for _ in range(slots):
        if keys[slot] == key:
            return first + slot
        if keys[slot] == 0:
            return -2 - (first + slot)
        slot = next_slot(slot, slots)
    return -1


@noinline
def advance(model: Model, state: int, word: int) -> tuple[float, int]:
    """Returns log10 P(word | state), and the state after it."""
    total = 0.0
    found = False
    length = model.order - 1
    while length > 0 and 0 <= state < model.starts[length]:
        while state < model.starts[length - 1]:
            length -= 1
        node = locate(model, length + 1, key_of(state, word))
        if not found:
            total += model.backoffs[state] if node < 0 else model.probabilities[node]
            found = node >= 0
        if node >= 0 and length + 1 < model.order:
            return total, node
        state = model.suffixes[state]
        length -= 1
    if not found:
        total += model.probabilities[word]
    return total, word if model.order > 1 else -1


@inline
def follow(model: Model, low: int, high: int, word: int) -> tuple[float, int, int]:
    """Does `advance` for either kind of model, with the state in two halves."""
    if is_null(model.content):
        score, node = advance(model, low, word)
        return score, node, node >> 63
    binary = kenlm_query.Binary(model.content, model.levels, model.order, model.words, model.id_bits)
    return kenlm_query.advance(binary, low, high, word)


class Indexing(NamedTuple):
    """The job of `index_words`."""

    model: Model
    spelled: Bytes  # the words, each ended by a zero


@Kernel
def index_words(job: Indexing, task: int, worker: int) -> None:
    """Fills `text`, `word_starts` and `word_slots`, which must have more slots than there are words."""
    model = job.model
    end = 0
    for word in range(model.words):
        start = end
        while end < model.text_size and job.spelled[end + word] != 0:
            model.text[end] = job.spelled[end + word]
            end += 1
        slot = home_slot(word_digest(model.text + start, end - start), model.word_slot_count)
        while model.word_slots[slot]:
            slot = next_slot(slot, model.word_slot_count)
        model.word_slots[slot] = word + 1
        model.word_starts[word + 1] = end


class Sentence(NamedTuple):
    """The job of `score_words`."""

    model: Model
    letters: Bytes
    letter_starts: Int64s
    size: int
    low: int
    high: int
    unknown: int
    ids: Int64s  # -1 for a word that the model lacks
    scores: Float64s


@Kernel
def score_words(job: Sentence, task: int, worker: int) -> None:
    """Fills `ids` and `scores` for a sentence's words, starting from the state `low` and `high`."""
    low = job.low
    high = job.high
    for index in range(job.size):
        start = job.letter_starts[index]
        word = word_id(job.model, job.letters + start, job.letter_starts[index + 1] - start)
        job.ids[index] = word
        job.scores[index], low, high = follow(job.model, low, high, job.unknown if word < 0 else word)
