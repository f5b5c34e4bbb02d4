"""Splits the lines of an ARPA file into numbers and words, a group of lines at a time, for `filling.py`."""

import math
from typing import Annotated, NamedTuple

from ctckit.runtime.arrays import record
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Bytes, inline, noinline
from ctckit.runtime.cpu.records import Record

FINE, MALFORMED, NO_UNIGRAM, TOO_MANY, FULL = range(5)
PROGRESS = record(longs="position line read words fault positive repeated")
# `position` is in the block, and `number` counts from 0. `node` stands for as many words as have been entered.
LINE = record("probability backoff", "position number node is_new")
WORD = record(longs="start size tag slot id")
GROUP_WORDS = 512  # no fewer than the highest order, and few enough for what they fetch to stay in the cache
_NEWLINE, _SPACE, _TAB, _RETURN, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO = b"\n \t\r\\-+.0"
_LOWER_CASE = 32  # the bit that makes an ASCII letter small
_INFINITY = int.from_bytes(b"infinity", "little")
_NEVER = -99.0  # what ARPA files write for the logarithm of 0


class Section(NamedTuple):
    """A block of an ARPA file's section, with the reader's progress and room for one group of its lines."""

    block: Bytes  # ends with a newline
    size: int
    length: int  # of this section's n-grams
    expected: int  # lines in all, or -1 for any number
    progress: Annotated[Pointer, PROGRESS]
    group_lines: Annotated[Pointer, LINE]
    group_words: Annotated[Pointer, WORD]  # `length` for each line


@inline
def _is_gap(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)


@noinline
def _field(block: Pointer, position: int) -> tuple[int, int]:
    """Returns the bounds of the line's next field, which are equal at its end."""
    while _is_gap(block[position]):
        position += 1
    end = position
    while block[end] > _SPACE or not (_is_gap(block[end]) or block[end] == _NEWLINE):
        end += 1
    return position, end


@inline
def _is_infinity(letters: Pointer, size: int) -> bool:
    """Says whether it is `inf` or `infinity`, in any case."""
    same = 0
    while same < min(size, 8) and (letters[same] | _LOWER_CASE) == (_INFINITY >> (8 * same)) & 0xFF:
        same += 1
    return same == size and size in (3, 8)


@noinline
def _number(block: Pointer, position: int, end: int) -> float:
    """Reads a number, and returns NaN for what is none."""
    sign = -1.0 if block[position] == _MINUS else 1.0
    position += (block[position] == _MINUS) | (block[position] == _PLUS)
    if sign < 0 and _is_infinity(block + position, end - position):
        return _NEVER
    value = 0.0
    scale = 1.0
    digits = 0
    past_point = False
    while 0 <= block[position] - _ZERO <= 9 or (block[position] == _POINT and not past_point):
        if block[position] == _POINT:
            past_point = True
        else:
            value = 10 * value + (block[position] - _ZERO)
            scale = 10 * scale if past_point else scale
            digits += 1
        position += 1
    if digits and (block[position] | _LOWER_CASE) == ord("e"):
        factor = 10.0 if block[position + 1] == _MINUS else 0.1
        power = 0
        digits = 0
        position += 1 + ((block[position + 1] == _MINUS) | (block[position + 1] == _PLUS))
        while 0 <= block[position] - _ZERO <= 9:
            power = min(10 * power + (block[position] - _ZERO), 300)
            digits += 1
            position += 1
        for _ in range(power):
            scale *= factor
    return sign * min(value / scale, 1e30) if digits and position == end else math.nan


@inline
def _split_line(section: Section, start: int, end: int, line: Record, words: Pointer) -> int:
    """Reads a line into `line` and `words`, given the bounds of its first field.

    It returns where the line's newline is, or -1 if it is malformed.
    """
    line.probability = _number(section.block, start, end)
    for index in range(section.length):
        start, end = _field(section.block, end)
        if start == end:
            return -1
        words[index].start = start
        words[index].size = end - start
    start, end = _field(section.block, end)
    line.backoff = 0.0 if start == end else _number(section.block, start, end)
    start, end = _field(section.block, end)
    return -1 if start != end or math.isnan(line.probability + line.backoff) else end


@inline
def split_group(section: Section) -> int:
    """Splits the next lines into `group_lines` and `group_words`, and returns how many it took.

    It stops early at the block's end, a backslash or a fault, and `position` is there.
    """
    progress = section.progress[0]
    count = 0
    most = GROUP_WORDS // section.length
    while count < most and progress.position < section.size:
        start, end = _field(section.block, progress.position)
        if section.block[start] == _BACKSLASH:
            break
        if start < end:
            line = section.group_lines[count]
            end = _split_line(section, start, end, line, section.group_words + count * section.length)
            if progress.read == section.expected or end < 0:
                progress.fault = TOO_MANY if progress.read == section.expected else MALFORMED
                break
            line.position = progress.position
            line.number = progress.line
            count += 1
            progress.read += 1
        progress.position = end + 1
        progress.line += 1
    return count
