"""Reads and writes ARPA files, a block at a time."""

import gzip
import itertools
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import numpy as np

from ctckit.runtime.arrays import addresses_of
from ctckit.runtime.files import replacing
from ctckit.text.ngram import tables
from ctckit.text.ngram.layout import NO_PROBABILITY
from ctckit.text.ngram.tables import HIGHEST_ORDER, MOST_NODES, Marks, Tables
from ctckit.text.unicode import as_text

LONGEST_LINE_BYTES = 1 << 20
MOST_PREAMBLE_LINES = 10_000
_BLOCK_BYTES = 1 << 16
_LINES_A_WRITE = 1 << 14
_FOREIGN = {
    b"mmap lm http": "a KenLM binary that was then gzipped",
    b"Trie Language Model": "a CMU Sphinx binary",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"PK\x03\x04": "a zip archive",
}


class Order(NamedTuple):
    """The n-grams of one length. `contexts` index those of the order below; the unigrams have none."""

    contexts: np.ndarray
    words: np.ndarray
    probabilities: np.ndarray
    backoffs: np.ndarray | None


def write(file: IO[bytes], words: Sequence[str], orders: Sequence[Order]) -> None:
    """Writes a model as ARPA text."""
    counts = "".join(f"ngram {length}={len(order.words)}\n" for length, order in enumerate(orders, 1))
    file.write(f"\\data\\\n{counts}".encode())
    spellings = np.array(words, object)
    for length, order in enumerate(orders, 1):
        file.write(f"\n\\{length}-grams:\n".encode())
        for start in range(0, len(order.words), _LINES_A_WRITE):
            rows = np.arange(start, min(start + _LINES_A_WRITE, len(order.words)))
            fields = [order.probabilities[rows].tolist(), _ngram_texts(spellings, orders[:length], rows)]
            form = "%.9g\t%s\n"  # nine digits bring a float32 back exactly
            if order.backoffs is not None:
                fields.append(order.backoffs[rows].tolist())
                form = "%.9g\t%s\t%.9g\n"
            lines = [form % row for row in zip(*fields, strict=True)]
            file.write("".join(lines).encode("utf-8", "surrogateescape"))
    file.write(b"\n\\end\\\n")


def _ngram_texts(spellings: np.ndarray, orders: Sequence[Order], rows: np.ndarray) -> Iterator[str]:
    """Spells those rows of the last of `orders`, by following their contexts down to the unigrams."""
    columns = []
    for order in reversed(orders):
        columns.append(spellings[order.words[rows]].tolist())
        rows = order.contexts[rows]
    return map(" ".join, zip(*reversed(columns), strict=True))


def save(path: Path, words: Sequence[str], orders: Sequence[Order]) -> None:
    """Writes the file, gzipped if its name ends in `.gz`."""
    with replacing(path) as file:
        if path.suffix.lower() != ".gz":
            return write(file, words, orders)
        with gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0) as compressed:
            write(compressed, words, orders)  # type: ignore[arg-type]


def orders_of(model: Tables) -> list[Order]:
    """Returns what `write` takes, from the tables."""
    starts = model.starts.tolist()
    orders = []
    nodes = np.arange(len(model.word_starts) - 1)
    words = nodes
    contexts = nodes  # the unigrams' are never used
    for length in range(1, len(starts)):
        if length > 1:
            keys = model.keys[starts[length - 1] - starts[1] : starts[length] - starts[1]]
            slots = np.flatnonzero(keys)
            places = np.zeros(starts[length - 1], np.int64)  # of each node of the order below, as it is written
            places[nodes] = np.arange(len(nodes))
            contexts = places[(keys[slots] >> 32) - 1]
            words = keys[slots] & 0xFFFFFFFF
            by_context = np.lexsort((words, contexts))  # some toolkits need that order
            nodes = starts[length - 1] + slots[by_context]
            contexts = contexts[by_context]
            words = words[by_context]
        backoffs = model.backoffs[nodes] if length < len(starts) - 1 else None
        orders.append(Order(contexts, words, model.probabilities[nodes], backoffs))
    return orders


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the file from its start as UTF-8, in blocks that each end with a newline."""
    file.seek(0)
    with as_text(file) as text:
        blocks = iter(lambda: text.read(_BLOCK_BYTES).encode("utf-8", "surrogateescape"), b"")
        first = next(blocks, b"")
        rest = b""
        for start, kind in _FOREIGN.items():
            if first.startswith(start):
                raise ValueError(f"it is {kind}; give ARPA text, plain or gzipped, or a KenLM binary as it was built")
        ends_lines_with_returns = b"\n" not in first
        for block in itertools.chain([first], blocks):
            if ends_lines_with_returns:
                block = block.replace(b"\r", b"\n")
            block = rest + block
            end = block.rfind(b"\n") + 1
            rest = block[end:]
            if len(rest) > LONGEST_LINE_BYTES:
                raise ValueError(f"it has a line of over {LONGEST_LINE_BYTES >> 20} MB, so it is not ARPA text")
            if end:
                yield block[:end]
    if rest:
        yield rest + b"\n"


class _TablesFullError(Exception):
    """More contexts are missing from the file than the tables have spare room for."""


class _Reader:
    """Goes through an ARPA file. It reads the lines between sections itself, and hands the n-grams to a kernel."""

    def __init__(self, file: IO[bytes]) -> None:
        from ctckit.text.ngram import filling, parsing

        self.filling = filling
        self.parsing = parsing
        self.blocks = _blocks(file)
        self.block = b""
        self.progress = np.zeros((), parsing.PROGRESS)
        self.scratch = {
            "group_lines": np.empty(parsing.GROUP_WORDS, parsing.LINE),
            "group_words": np.empty(parsing.GROUP_WORDS, parsing.WORD),
        }

    def fail(self, message: str, ahead: int = 0) -> NoReturn:
        """Raises for the line that was last read, or for the one so many `ahead` of it."""
        raise ValueError(f"line {max(int(self.progress['line']) + ahead, 1)}: {message}")

    def has_text(self) -> bool:
        """Says whether anything is left to read. It takes the next block if this one is used up."""
        if self.progress["position"] == len(self.block):
            self.block = next(self.blocks, b"")
            self.progress["position"] = 0
        return bool(self.block)

    def peek(self) -> bytes:
        """Returns the next line, without moving past it."""
        start = int(self.progress["position"])
        return self.block[start : self.block.index(b"\n", start) + 1]

    def line(self) -> str | None:
        """Returns the next line, trimmed and in lower case; None at the end."""
        if not self.has_text():
            return None
        line = self.peek()
        self.progress["position"] += len(line)
        self.progress["line"] += 1
        return line.decode(errors="replace").strip().lower()

    def lines(self) -> Iterator[str]:
        return iter(self.line, None)

    def header(self) -> list[int]:
        """Reads the counts. A preamble may quote the marks, so the header is the `\\data\\` that real counts follow."""
        counts: list[int] | None = None
        for line in self.lines():
            if self.progress["line"] > MOST_PREAMBLE_LINES:
                break
            if re.fullmatch(r"(iarpa|qarpa|q?blmti?)(\s+\d+)*", line):
                self.fail(
                    f"it is IRSTLM's {line.split()[0]} format, whose numbers are not ARPA's; "
                    "convert it with IRSTLM's `compile-lm --text=yes IN OUT`"
                )
            match = re.fullmatch(r"ngram\s*(\d{1,9})\s*=\s*(\d{1,40})", line)
            if line == "\\data\\":
                counts = []
            elif counts is not None and match:
                length, count = match.groups()
                if int(length) != len(counts) + 1 or len(counts) == HIGHEST_ORDER:
                    self.fail(f"the orders must run from 1 to at most {HIGHEST_ORDER}, but here is {length}")
                counts.append(int(count))
            elif counts and line == "\\1-grams:":
                return counts
            elif counts and line:
                self.fail(f"expected a count or \\1-grams:, not {line[:80]!r}")
            elif line:
                counts = None
        self.fail("there is no \\data\\ header with counts and then \\1-grams: up to here, so it is not an ARPA file")

    def expect(self, mark: str) -> None:
        """Reads up to the line that begins a section or ends the file. Only empty lines may come first."""
        for line in self.lines():
            if line == mark:
                return
            if line:
                self.fail(f"expected {mark}, not {line[:80]!r}")
        self.fail(f"the file ends before {mark}")

    def section(self, model: Tables, length: int, expected: int) -> Tables:
        """Enters the `expected` n-grams of one length into the tables, and returns those."""
        self.progress["read"] = 0
        while self.has_text():
            model = self.parse(model, length, expected)
            if self.progress["position"] < len(self.block):
                break
        if self.progress["read"] < expected:
            ending = "the section" if self.block else "the file"
            self.fail(f"{ending} ends after {self.progress['read']} of the header's {expected} {length}-grams")
        return model

    def parse(self, model: Tables, length: int, expected: int) -> Tables:
        """Reads on in this block. The tables are new ones if the words' text needed more room."""
        parsing = self.parsing
        used = int(model.word_starts[self.progress["words"]])
        if length == 1 and used + len(self.block) > len(model.text):
            room = np.empty(used + len(self.block), np.uint8)
            model = model._replace(text=np.concatenate([model.text[:used], room]))
        job = tables.job_of(model) | {"block": np.frombuffer(self.block, np.uint8).ctypes.data, "size": len(self.block)}
        job |= {"length": length, "expected": expected, "progress": self.progress.ctypes.data}
        job |= addresses_of(self.scratch)
        self.filling.read_section.run(job)
        fault = int(self.progress["fault"])
        if fault == parsing.FULL:
            raise _TablesFullError
        if fault != parsing.FINE:
            words = "1 word" if length == 1 else f"{length} words"
            messages = {
                parsing.MALFORMED: f"expected a probability, {words} and perhaps a back-off",
                parsing.NO_UNIGRAM: "a word here has no unigram",
                parsing.TOO_MANY: f"there are more {length}-grams than the header's {expected}",
            }
            line = self.peek().decode(errors="replace").strip()
            self.fail(f"{messages[fault]}: {line[:200]!r}", ahead=1)
        return model

    def add_unknown_word(self, model: Tables) -> Tables:
        """Enters <unk>, by reading a made-up line as if it stood here in the file."""
        block = self.block
        position = int(self.progress["position"])
        self.block = f"{NO_PROBABILITY} <unk>\n".encode()
        self.progress["position"] = 0
        model = self.parse(model, length=1, expected=-1)
        self.block = block
        self.progress["position"] = position
        self.progress["line"] -= 1
        return model


def read(file: IO[bytes], name: str) -> tuple[Tables, Marks]:
    """Reads an ARPA file, plain or gzipped. `name` is for warnings; errors leave it to the caller."""
    try:
        try:
            return _read(file, name, roomy=False)
        except _TablesFullError:
            return _read(file, name, roomy=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None


def _read(file: IO[bytes], name: str, roomy: bool) -> tuple[Tables, Marks]:
    """Reads the file once. With `roomy`, the tables have room for every context that it could have left out."""
    counts = _Reader(file).header()
    model = _empty_tables(file, counts, roomy)
    reader = _Reader(file)
    reader.header()
    reader.scratch |= {"tags": np.zeros(len(model.word_slots), np.uint8), "spare": tables.spare_room(model, counts)}

    model = reader.section(model, length=1, expected=counts[0])
    marks = tables.marks_of(model)
    oddities = _missing_marks(marks)
    if marks.unknown < 0:
        marks = marks._replace(unknown=int(reader.progress["words"]))
        model = reader.add_unknown_word(model)
    word_starts = model.word_starts[: reader.progress["words"] + 1]
    model = model._replace(word_starts=word_starts, text=model.text[: word_starts[-1]].copy())

    for length, count in enumerate(counts[1:], 2):
        reader.expect(f"\\{length}-grams:")
        reader.section(model, length, count)
    reader.expect("\\end\\")
    for _ in reader.blocks:  # gzip's checksum is at the very end
        pass
    reader.scratch.clear()  # linking is when the most memory is in use
    reader.filling.link.run(tables.job_of(model))

    oddities += _odd_entries(model, reader.progress)
    if oddities:
        warnings.warn(f"{name}: {'; '.join(oddities)}", stacklevel=4)
    return model, marks


def _empty_tables(file: IO[bytes], counts: list[int], roomy: bool) -> Tables:
    """Returns tables for the header's counts, once it is clear that the file can hold that many n-grams."""
    total = sum(counts)
    file_bytes = file.seek(0, os.SEEK_END)
    if total > file_bytes:  # no real file has less than a byte for each n-gram, so such a claim must be borne out
        lines = sum(block.count(b"\n") for block in _blocks(file))
        if total > lines:
            raise ValueError(f"line {lines}: the file ends here, but its header claims {total:,} n-grams")
    room = list(counts)
    if roomy:
        for index in range(1, len(counts)):
            room[index] = sum(counts[index:])
    if sum(room) > 0.8 * MOST_NODES:
        raise ValueError(f"it has {sum(room):,} n-grams, over the limit of {int(0.8 * MOST_NODES):,}")
    return tables.allocate(room)


def _missing_marks(marks: Marks) -> list[str]:
    """Returns a remark for each of <s>, </s> and <unk> that the file lacks."""
    remarks = []
    if marks.begin < 0:
        remarks.append("it has no <s>, so none is scored")
    if marks.end < 0:
        remarks.append("it has no </s>, so none is scored")
    if marks.unknown < 0:
        remarks.append(f"it has no <unk>, so `score` gives an unknown word {NO_PROBABILITY:g}")
    return remarks


def _odd_entries(model: Tables, progress: np.ndarray) -> list[str]:
    """Returns a remark for each kind of entry that was not taken as it was written."""
    positive = int(progress["positive"])
    repeated = int(progress["repeated"])
    undecoded = str(model.text.data, "utf-8", "replace").count("\ufffd")
    remarks = []
    if positive:
        remarks.append(f"{positive} of its log probabilities are above 0, and count as 0")
    if repeated:
        remarks.append(f"{repeated} of its n-grams are listed again, and the first entry counts")
    if undecoded:
        remarks.append(f"{undecoded} bytes of its words are not UTF-8, and those words can never be spelled")
    return remarks
