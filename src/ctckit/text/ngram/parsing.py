"""Kernels that turn the lines of an ARPA file into `tables.Tables`. `arpa.py` drives them."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from ctckit.runtime.cpu import Bytes, Kernel, inline, outline
from ctckit.runtime.memory import Pointer, copy
from ctckit.text.ngram.query import Model, advance, key_of, locate, word_id, word_slot

FINE, MALFORMED, NO_UNIGRAM, TOO_MANY, FULL = range(5)
PROGRESS = np.dtype([(name, "i8") for name in ("position", "line", "read", "words", "fault", "positive", "repeated")])
_NEWLINE, _SPACE, _TAB, _RETURN, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO = b"\n \t\r\\-+.0"
_NEVER = -99.0  # what ARPA files write for the logarithm of 0


class Section(NamedTuple):
    model: Model
    lines: Bytes  # ends with a newline
    size: int
    length: int  # of this section's n-grams
    expected: int
    progress: Annotated[Any, PROGRESS]


@inline
def _is_gap(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)


@outline
def _field(lines: Pointer, position: int) -> tuple[int, int]:
    """The bounds of the line's next field, which are equal at its end."""
    while _is_gap(lines[position]):
        position += 1
    end = position
    while lines[end] > _SPACE or not (_is_gap(lines[end]) or lines[end] == _NEWLINE):
        end += 1
    return position, end


@outline
def _number(lines: Pointer, position: int, end: int) -> float:
    """NaN for what is not a number."""
    sign = -1.0 if lines[position] == _MINUS else 1.0
    position += (lines[position] == _MINUS) | (lines[position] == _PLUS)
    if (
        sign < 0
        and end - position in (3, 8)
        and lines[position] | 32 == ord("i")
        and lines[position + 2] | 32 == ord("f")
    ):
        return _NEVER
    value, scale, digits, past_point = 0.0, 1.0, 0, False
    while 0 <= lines[position] - _ZERO <= 9 or (lines[position] == _POINT and not past_point):
        if lines[position] == _POINT:
            past_point = True
        else:
            value, scale, digits = (
                10 * value + (lines[position] - _ZERO),
                10 * scale if past_point else scale,
                digits + 1,
            )
        position += 1
    if digits and lines[position] | 32 == ord("e"):
        factor, power, digits = 10.0 if lines[position + 1] == _MINUS else 0.1, 0, 0
        position += 1 + ((lines[position + 1] == _MINUS) | (lines[position + 1] == _PLUS))
        while 0 <= lines[position] - _ZERO <= 9:
            power, digits, position = min(10 * power + (lines[position] - _ZERO), 300), digits + 1, position + 1
        for _ in range(power):
            scale *= factor
    return sign * min(value / scale, 1e30) if digits and position == end else math.nan


@inline
def _claim(model: Model, length: int, context: int, word: int) -> tuple[int, bool]:
    """An n-gram's node, or -1 if its table is full, and whether it is new. A new one has probability NaN."""
    node = locate(model, length, key_of(context, word))
    if node >= -1:
        return node, False
    model.keys[-2 - node - model.starts[1]], model.probabilities[-2 - node] = key_of(context, word), math.nan
    return -2 - node, True


@inline
def _claim_word(job: Section, start: int, end: int) -> tuple[int, bool]:
    model, progress = job.model, job.progress[0]
    slot = word_slot(model, job.lines + start, end - start)
    if model.word_slots[slot]:
        return model.word_slots[slot] - 1, False
    used = model.word_starts[progress.words]
    copy(model.text + used, job.lines + start, end - start)
    progress.words += 1
    model.word_slots[slot], model.word_starts[progress.words] = progress.words, used + end - start
    return progress.words - 1, True


@inline
def _read_line(job: Section, start: int, end: int) -> tuple[int, int]:
    """From the bounds of its first field: a fault or FINE, and where the line's newline is."""
    model, progress = job.model, job.progress[0]
    probability, node, is_new = _number(job.lines, start, end), -1, False
    for length in range(1, job.length + 1):
        start, end = _field(job.lines, end)
        if start == end or math.isnan(probability):
            return MALFORMED, end
        if job.length == 1:
            node, is_new = _claim_word(job, start, end)
            break
        word = word_id(model, job.lines + start, end - start)
        if word < 0:
            return NO_UNIGRAM, end
        node, is_new = (word, False) if length == 1 else _claim(model, length, node, word)
        if node < 0:
            return FULL, end
    start, end = _field(job.lines, end)
    backoff = 0.0 if start == end else _number(job.lines, start, end)
    start, end = _field(job.lines, end)
    if start != end or math.isnan(backoff):
        return MALFORMED, end
    progress.positive += probability > 0
    progress.repeated += not is_new
    if is_new:
        model.probabilities[node] = min(probability, 0.0)
        if job.length < model.order:
            model.backoffs[node] = backoff
    return FINE, end


@Kernel
def read_section(job: Section, task: int, worker: int) -> None:
    """Reads until the text ends, a line starts with a backslash, or there is a fault. `position` is at that line."""
    progress = job.progress[0]
    while progress.position < job.size:
        start, end = _field(job.lines, progress.position)
        if job.lines[start] == _BACKSLASH:
            return
        if start < end:
            progress.fault, end = (TOO_MANY, end) if progress.read == job.expected else _read_line(job, start, end)
            if progress.fault != FINE:
                return
            progress.read += 1
        progress.position, progress.line = end + 1, progress.line + 1


class Linking(NamedTuple):
    model: Model


@Kernel
def link(job: Linking, task: int, worker: int) -> None:
    """Finds each context's suffix, and the probability of one that the file left out. Shorter n-grams come first."""
    model = job.model
    for node in range(model.starts[model.order - 1]):
        key = 0 if node < model.starts[1] else model.keys[node - model.starts[1]]
        model.suffixes[node] = -1
        if key:
            context = (key >> 32) - 1
            shorter, model.suffixes[node] = advance(model, model.suffixes[context], key & 0xFFFFFFFF)
            if math.isnan(model.probabilities[node]):
                model.probabilities[node] = model.backoffs[context] + shorter
