"""Kernels that enter the lines of an ARPA file into `tables.Tables`. `arpa.py` drives them.

One line is a chain of lookups, each of which misses the cache in a large model: a word's slot, its bounds, its letters,
and then each longer context. So a group of lines takes each step together, and fetches what the next step will read.
Every table still receives its entries in the file's order.
"""

import math
from typing import NamedTuple

from ctckit.runtime.cpu import Int64s, Kernel, inline
from ctckit.runtime.hashing import next_slot
from ctckit.runtime.memory import copy, prefetch
from ctckit.text.ngram.parsing import FINE, FULL, NO_UNIGRAM, Section, split_group
from ctckit.text.ngram.query import Model, advance, home_node, is_word, key_of, locate, word_home, word_slot

_KEYS_A_CACHE_LINE = 8
_NODES_AHEAD = 16


class Filling(NamedTuple):
    model: Model
    section: Section
    waiting: Int64s  # room for an index of each word in a group


@inline
def _find_words(job: Filling, count: int) -> None:
    """Sets each word's `slot` and its `id`, or -1. A round tries one more slot for every word that is still waiting."""
    model, block, words, waiting = job.model, job.section.block, job.section.group_words, job.waiting
    for index in range(count):
        word, waiting[index] = words[index], index
        word.slot = word_home(model, block + word.start, word.size)
        prefetch(model.word_slots + word.slot)
    while count:
        for index in range(count):
            word = words[waiting[index]]
            word.id = model.word_slots[word.slot] - 1
            prefetch(model.word_starts + word.id)
        for index in range(count):
            prefetch(model.text + model.word_starts[max(words[waiting[index]].id, 0)])
        left = 0
        for index in range(count):
            word = words[waiting[index]]
            if word.id >= 0 and not is_word(model, word.id, block + word.start, word.size):
                word.slot, waiting[left], left = next_slot(word.slot, model.word_slot_count), waiting[index], left + 1
        count = left


@inline
def _add_words(job: Filling, count: int) -> None:
    model, section, progress = job.model, job.section, job.section.progress[0]
    for index in range(count):
        word = section.group_words[index]
        letters = section.block + word.start
        slot = word_slot(model, letters, word.size, word.slot)  # an earlier line of the group may have taken it
        if model.word_slots[slot] == 0:
            used = model.word_starts[progress.words]
            copy(model.text + used, letters, word.size)
            model.probabilities[progress.words] = math.nan
            progress.words += 1
            model.word_slots[slot], model.word_starts[progress.words] = progress.words, used + word.size
        word.id = model.word_slots[slot] - 1


@inline
def _prefetch_ngram(model: Model, length: int, context: int, word: int) -> int:
    """Returns the node where its search will start."""
    node = home_node(model, length, key_of(context, word))
    keys = model.keys + (node - model.starts[1])
    prefetch(keys)
    prefetch(keys + _KEYS_A_CACHE_LINE)  # the tables are nearly full, so many searches run on
    return node


@inline
def _claim(model: Model, length: int, context: int, word: int) -> int:
    """An n-gram's node, or -1 if its table is full. A new one has probability NaN."""
    node = locate(model, length, key_of(context, word))
    if node >= -1:
        return node
    model.keys[-2 - node - model.starts[1]], model.probabilities[-2 - node] = key_of(context, word), math.nan
    return -2 - node


@inline
def _enter_group(job: Filling, count: int) -> None:
    """A fault moves `position` back to its line, which comes before any that `split_group` refused."""
    model, section, progress = job.model, job.section, job.section.progress[0]
    lines, words = section.group_lines, section.group_words
    _find_words(job, count * section.length)
    if section.length == 1:
        _add_words(job, count)
    for index in range(count * section.length):
        if words[index].id < 0:
            line = lines[index // section.length]
            progress.fault, progress.position, progress.line = NO_UNIGRAM, line.position, line.number
            return
    for index in range(count):
        lines[index].node = words[index * section.length].id
    for length in range(2, section.length + 1):
        last_words = words + (length - 1)
        for index in range(count):
            node = _prefetch_ngram(model, length, lines[index].node, last_words[index * section.length].id)
            if length == section.length:
                prefetch(model.probabilities + node)
                if length < model.order:
                    prefetch(model.backoffs + node)
        for index in range(count):
            lines[index].node = _claim(model, length, lines[index].node, last_words[index * section.length].id)
            if lines[index].node < 0:
                progress.fault = FULL
                return
    for index in range(count):
        line = lines[index]
        is_new = math.isnan(model.probabilities[line.node])
        progress.positive += line.probability > 0
        progress.repeated += not is_new
        if is_new:
            model.probabilities[line.node] = min(line.probability, 0.0)
            if section.length < model.order:
                model.backoffs[line.node] = line.backoff


@Kernel
def read_section(job: Filling, task: int, worker: int) -> None:
    """Reads until the block ends, a line starts with a backslash, or there is a fault. `position` is at that line."""
    count = 1
    while count and job.section.progress[0].fault == FINE:
        count = split_group(job.section)
        _enter_group(job, count)


class Linking(NamedTuple):
    model: Model


@inline
def _prefetch_links(model: Model, length: int, node: int) -> None:
    """For a node far ahead, its context's suffix. For a nearer one, the n-gram that this suffix leads to."""
    keys = model.keys + (node - model.starts[1])
    near, far = keys[_NODES_AHEAD], keys[2 * _NODES_AHEAD]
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
            if node + 2 * _NODES_AHEAD < model.starts[length]:
                _prefetch_links(model, length, node)
            model.suffixes[node] = -1
            if key:
                context = (key >> 32) - 1
                shorter, model.suffixes[node] = advance(model, model.suffixes[context], key & 0xFFFFFFFF)
                if math.isnan(model.probabilities[node]):
                    model.probabilities[node] = model.backoffs[context] + shorter
