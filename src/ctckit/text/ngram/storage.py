"""The file that `NgramLM.save` writes, whose arrays are used as they lie in it. See docs/language-models.md."""

import json
import struct
import zlib
from typing import IO, Any

import numpy as np

from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.text.ngram.tables import DTYPES, HIGHEST_ORDER, MOST_NODES, Loaded, Marks, Tables

MAGIC = b"ctckit n-gram LM"
VERSION = 1
_PREFIX = struct.Struct("<16sIII")  # the magic, the version, and the header's size and CRC-32
_LARGEST_HEADER_BYTES = 16 << 20
_ALIGNMENT = 64
_BLOCK_BYTES = 1 << 20  # each has a CRC-32


def write(file: IO[bytes], model: Tables, marks: Marks) -> None:
    arrays = [array.view(np.uint8).data for array in model]
    checksums = []
    for array in arrays:
        for start in range(0, len(array), _BLOCK_BYTES):
            checksums.append(zlib.crc32(array[start : start + _BLOCK_BYTES]))
    header = json.dumps({"sizes": list(map(len, model)), "marks": marks, "checksums": checksums}).encode()
    header = header.ljust(round_up(_PREFIX.size + len(header), _ALIGNMENT) - _PREFIX.size)
    file.write(_PREFIX.pack(MAGIC, VERSION, len(header), zlib.crc32(header)) + header)
    for array in arrays:
        file.write(array)
        file.write(bytes(-len(array) % _ALIGNMENT))


def read(content: memoryview, verify: bool) -> Loaded:
    """Opens a saved model in place. Its checksum is the header's, which covers those of all the blocks."""
    if len(content) < _PREFIX.size:
        raise ValueError("it is cut short")
    _, version, size, checksum = _PREFIX.unpack_from(content)
    if version != VERSION:
        raise ValueError(f"its format version is {version}, and this ctckit reads {VERSION}; upgrade ctckit")
    offset = _PREFIX.size + size
    if size > _LARGEST_HEADER_BYTES or zlib.crc32(content[_PREFIX.size : offset]) != checksum:
        raise ValueError("its header is damaged or cut short")
    try:
        header = json.loads(bytes(content[_PREFIX.size : offset]))
        sizes = _integers(header["sizes"], len(DTYPES))
        marks = Marks(*_integers(header["marks"], len(Marks._fields)))
        lengths = [count * np.dtype(dtype).itemsize for count, dtype in zip(sizes, DTYPES, strict=True)]
        checksums = _integers(header["checksums"], sum(ceil_div(length, _BLOCK_BYTES) for length in lengths))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError("its header is damaged") from None
    expected = offset + sum(round_up(length, _ALIGNMENT) for length in lengths)
    if expected != len(content) or min(sizes) < 0 or offset % _ALIGNMENT:
        raise ValueError(
            f"it has {len(content):,} bytes, but its header claims {expected:,}; it is cut short or damaged"
        )
    arrays = []
    blocks = []
    for length, dtype in zip(lengths, DTYPES, strict=True):
        array_end = offset + length
        arrays.append(np.frombuffer(content[offset:array_end], dtype))
        for start in range(offset, array_end, _BLOCK_BYTES):
            blocks.append((start, min(start + _BLOCK_BYTES, array_end)))
        offset += round_up(length, _ALIGNMENT)
    for (start, end), wanted in zip(blocks, checksums, strict=True):
        if verify and zlib.crc32(content[start:end]) != wanted:
            raise ValueError(f"it is damaged between bytes {start:,} and {end:,}")
    model = Tables(*arrays)
    model = model._replace(starts=model.starts.copy())  # the kernels trust it, so a mapped file must not change it
    if not _fits(model, marks):
        raise ValueError("its tables do not fit together")
    return Loaded(model, marks, checksum)


def _integers(values: Any, count: int) -> list[int]:
    """Returns a list from the header, after checking that it holds so many integers."""
    if len(values) != count or not all(type(value) is int for value in values):
        raise ValueError
    return values


def _fits(model: Tables, marks: Marks) -> bool:
    """Checks all that the kernels take on trust."""
    starts = model.starts.tolist()
    words = len(model.word_starts) - 1
    return (
        2 <= len(starts) <= HIGHEST_ORDER + 1
        and starts[0] == 0
        and starts == sorted(set(starts))
        and starts[-1] == len(model.probabilities) == starts[1] + len(model.keys) <= MOST_NODES
        and starts[-2] == len(model.backoffs) == len(model.suffixes)
        and words <= starts[1]
        and 0 < len(model.word_slots) <= MOST_NODES
        and marks.unknown >= 0
        and all(-1 <= mark < words for mark in marks)
    )
