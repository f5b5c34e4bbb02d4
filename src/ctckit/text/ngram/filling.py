"""Kernels that enter the lines of an ARPA file into `tables.Tables`. `arpa.py` drives them.

One line is a chain of lookups, each of which misses the cache in a large model: a word's slot, its bounds, its letters,
and then each longer context. So a group of lines takes each step together, and fetches what the next step will read.
Each table receives its entries in the file's order, so the first of two equal ones counts.
"""

import math
from typing import NamedTuple

from ctckit.runtime.cpu.hashing import home_slot, next_slot
from ctckit.runtime.cpu.kernel import Bytes, Int64s, Kernel, inline
from ctckit.runtime.cpu.memory import copy, prefetch
from ctckit.text.ngram.parsing import FINE, FULL, NO_UNIGRAM, Section, split_group
from ctckit.text.ngram.query import Model, advance, home_node, key_of, locate, word_digest, word_slot

_KEYS_A_CACHE_LINE = 8
_AHEAD = 16  # in a loop that both fetches and reads, how many turns lie between the two


class Filling(NamedTuple):
    """The job of `read_section`."""

    model: Model
    section: Section
    # For each word slot, 0 if it is free or else a byte of its word's digest. A search passes over other words unread.
    tags: Bytes
    spare: Int64s  # for each order, how many more contexts that the file left out it has room for


@inline
def _find_words(job: Filling, count: int) -> None:
    """Sets each word's `tag`, its `slot`, and its `id` or -1."""
    model = job.model
    block = job.section.block
    words = job.section.group_words
    for index in range(count):
        word = words[index]
        digest = word_digest(block + word.start, word.size)
        word.slot = home_slot(digest, model.word_slot_count)
        word.tag = max(digest & 0xFF, 1)
        prefetch(job.tags + word.slot)
        prefetch(model.word_slots + word.slot)
    for index in range(count):
        word = words[index]
        while job.tags[word.slot] not in (word.tag, 0):
            word.slot = next_slot(word.slot, model.word_slot_count)
        word.id = model.word_slots[word.slot] - 1
        prefetch(model.word_starts + word.id)
    for index in range(-_AHEAD, count):
        if index + _AHEAD < count:
            prefetch(model.text + model.word_starts[max(words[index + _AHEAD].id, 0)])
        if index >= 0:
            word = words[index]
            word.slot = word_slot(model, block + word.start, word.size, word.slot)
            word.id = model.word_slots[word.slot] - 1


@inline
def _add_words(job: Filling, count: int) -> None:
    """Enters the words of a group of unigrams, and sets each line's `node` and `is_new`."""
    model = job.model
    section = job.section
    progress = job.section.progress[0]
    for index in range(count):
        line = section.group_lines[index]
        word = section.group_words[index]
        letters = section.block + word.start
        slot = word_slot(model, letters, word.size, word.slot)  # an earlier line of the group may have taken it
        line.is_new = model.word_slots[slot] == 0
        if line.is_new:
            used = model.word_starts[progress.words]
            copy(model.text + used, letters, word.size)
            progress.words += 1
            model.word_slots[slot] = progress.words
            model.word_starts[progress.words] = used + word.size
            job.tags[slot] = word.tag
        line.node = model.word_slots[slot] - 1


@inline
def _prefetch_ngram(model: Model, length: int, context: int, word: int) -> int:
    """Fetches the keys where the search for an n-gram will start, and returns that node."""
    node = home_node(model, length, key_of(context, word))
    keys = model.keys + (node - model.starts[1])
    prefetch(keys)
    prefetch(keys + _KEYS_A_CACHE_LINE)  # the tables are nearly full, so many searches run on
    return node


@inline
def _extend_nodes(job: Filling, length: int, count: int) -> bool:
    """Moves each line's node on to its first `length` words, and adds what is new. False if there is no room."""
    model = job.model
    section = job.section
    lines = section.group_lines
    words = section.group_words + (length - 1)
    for index in range(-_AHEAD, count):
        if index + _AHEAD < count:
            _prefetch_ngram(model, length, lines[index + _AHEAD].node, words[(index + _AHEAD) * section.length].id)
        if index >= 0:
            line = lines[index]
            key = key_of(line.node, words[index * section.length].id)
            node = locate(model, length, key)
            line.is_new = node < 0
            line.node = node if node >= 0 else -2 - node  # no table is ever full
            if line.is_new:
                model.keys[line.node - model.starts[1]] = key
                if length < section.length:
                    model.probabilities[line.node] = math.nan  # the file left this context out; `link` scores it
                    job.spare[length - 1] -= 1
                    if job.spare[length - 1] < 0:
                        return False
                else:
                    prefetch(model.probabilities + line.node)
                    prefetch(model.backoffs + (line.node if length < model.order else 0))
    return True


@inline
def _add_ngrams(job: Filling, count: int) -> int:
    """Enters the keys of a group of n-grams, and returns a fault or FINE.

    For an unknown word, `position` goes back to its line.
    """
    section = job.section
    lines = section.group_lines
    words = section.group_words
    progress = section.progress[0]
    for index in range(count * section.length):
        if words[index].id < 0:
            line = lines[index // section.length]
            progress.position = line.position
            progress.line = line.number
            return NO_UNIGRAM
    for index in range(count):
        lines[index].node = words[index * section.length].id
    for length in range(2, section.length + 1):
        if not _extend_nodes(job, length, count):
            return FULL
    return FINE


@inline
def _enter_group(job: Filling, count: int) -> None:
    """Enters the lines that `split_group` took. A fault here replaces one of that, whose line comes later."""
    model = job.model
    section = job.section
    progress = job.section.progress[0]
    _find_words(job, count * section.length)
    if section.length == 1:
        _add_words(job, count)
    else:
        fault = _add_ngrams(job, count)
        if fault != FINE:
            progress.fault = fault
            return
    for index in range(count):
        line = section.group_lines[index]
        progress.positive += line.probability > 0
        progress.repeated += not line.is_new
        if line.is_new:
            model.probabilities[line.node] = min(line.probability, 0.0)
            if section.length < model.order:
                model.backoffs[line.node] = line.backoff


@Kernel
def read_section(job: Filling, task: int, worker: int) -> None:
    """Reads until the block ends, a line starts with a backslash, or there is a fault.

    `position` is then at that line, but for FULL, after which the caller starts again with larger tables.
    """
    count = 1
    while count and job.section.progress[0].fault == FINE:
        count = split_group(job.section)
        _enter_group(job, count)


class Linking(NamedTuple):
    """The job of `link`."""

    model: Model


@inline
def _prefetch_links(model: Model, length: int, node: int) -> None:
    """Fetches the context's suffix for a node far ahead, and for a nearer one the n-gram that this suffix leads to.

    It reads those nodes' keys, so `2 * _AHEAD` more must follow.
    """
    keys = model.keys + (node - model.starts[1])
    near = keys[_AHEAD]
    far = keys[2 * _AHEAD]
    prefetch(model.suffixes + ((far >> 32) - 1))
    if length > 2 and near:
        home = _prefetch_ngram(model, length - 1, model.suffixes[(near >> 32) - 1], near & 0xFFFFFFFF)
        prefetch(model.probabilities + home)


@Kernel
def link(job: Linking, task: int, worker: int) -> None:
    """Finds each context's suffix, and the probability of one that the file left out. Shorter n-grams come first."""
    model = job.model
    for node in range(model.starts[min(model.order - 1, 1)]):
        model.suffixes[node] = -1
    for length in range(2, model.order):
        for node in range(model.starts[length - 1], model.starts[length]):
            key = model.keys[node - model.starts[1]]
            if node + 2 * _AHEAD < model.starts[length]:
                _prefetch_links(model, length, node)
            model.suffixes[node] = -1
            if key:
                context = (key >> 32) - 1
                shorter, model.suffixes[node] = advance(model, model.suffixes[context], key & 0xFFFFFFFF)
                if math.isnan(model.probabilities[node]):
                    model.probabilities[node] = model.backoffs[context] + shorter
