"""Reads and writes ARPA files, a block at a time."""

import gzip
import itertools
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
    counts = "".join(f"ngram {length}={len(order.words)}\n" for length, order in enumerate(orders, 1))
    file.write(f"\\data\\\n{counts}".encode())
    spellings = np.array(words, object)
    for length, order in enumerate(orders, 1):
        file.write(f"\n\\{length}-grams:\n".encode())
        for start in range(0, len(order.words), _LINES_A_WRITE):
            part = slice(start, start + _LINES_A_WRITE)
            rows = np.arange(start, start + len(order.words[part]))
            columns = []
            for below in reversed(orders[:length]):
                columns.append(spellings[below.words[rows]].tolist())
                rows = below.contexts[rows]
            # Nine digits bring a float32 back exactly.
            fields = [order.probabilities[part].tolist(), map(" ".join, zip(*reversed(columns), strict=True))]
            fields += [] if order.backoffs is None else [order.backoffs[part].tolist()]
            form = "%.9g\t%s\n" if order.backoffs is None else "%.9g\t%s\t%.9g\n"
            file.write("".join([form % row for row in zip(*fields, strict=True)]).encode("utf-8", "surrogateescape"))
    file.write(b"\n\\end\\\n")


def save(path: Path, words: Sequence[str], orders: Sequence[Order]) -> None:
    """Writes the file, gzipped if its name ends in `.gz`."""
    with replacing(path) as file:
        if path.suffix.lower() != ".gz":
            return write(file, words, orders)
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
            write(compressed, words, orders)  # type: ignore[arg-type]


def orders_of(model: Tables) -> list[Order]:
    """Returns what `write` takes, from the tables."""
    starts = model.starts.tolist()
    orders = []
    nodes = words = contexts = np.arange(len(model.word_starts) - 1)
    for length in range(1, len(starts)):
        if length > 1:
            keys = model.keys[starts[length - 1] - starts[1] : starts[length] - starts[1]]
            slots = np.flatnonzero(keys)
            places = np.zeros(starts[length - 1], np.int64)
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
        for block in itertools.chain([first], blocks):
            block = rest + (block if b"\n" in first else block.replace(b"\r", b"\n"))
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
    def __init__(self, file: IO[bytes]) -> None:
        from ctckit.text.ngram import filling, parsing

        self.filling = filling
        self.parsing = parsing
        self.blocks = _blocks(file)
        self.block = b""
        self.progress = np.zeros((), parsing.PROGRESS)
        kinds = {"group_lines": parsing.LINE, "group_words": parsing.WORD}
        self.scratch = {name: np.empty(parsing.GROUP_WORDS, kind) for name, kind in kinds.items()}

    def fail(self, message: str, ahead: int = 0) -> NoReturn:
        raise ValueError(f"line {max(int(self.progress['line']) + ahead, 1)}: {message}")

    def has_text(self) -> bool:
        if self.progress["position"] == len(self.block):
            self.block = next(self.blocks, b"")
            self.progress["position"] = 0
        return bool(self.block)

    def peek(self) -> bytes:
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

    def header(self) -> list[int]:
        """Reads the counts. A preamble may quote the marks, so the header is the `\\data\\` that real counts follow."""
        counts: list[int] | None = None
        while (line := self.line()) is not None and self.progress["line"] <= MOST_PREAMBLE_LINES:
            if re.fullmatch(r"(iarpa|qarpa|q?blmti?)(\s+\d+)*", line):
                self.fail(
                    f"it is IRSTLM's {line.split()[0]} format, whose numbers are not ARPA's; "
                    "convert it with IRSTLM's `compile-lm --text=yes IN OUT`"
                )
            if line == "\\data\\":
                counts = []
            elif counts is not None and (match := re.fullmatch(r"ngram\s*(\d{1,9})\s*=\s*(\d{1,40})", line)):
                if int(match[1]) != len(counts) + 1 or len(counts) == HIGHEST_ORDER:
                    self.fail(f"the orders must run from 1 to at most {HIGHEST_ORDER}, but here is {match[1]}")
                counts.append(int(match[2]))
            elif counts and line == "\\1-grams:":
                return counts
            elif counts and line:
                self.fail(f"expected a count or \\1-grams:, not {line[:80]!r}")
            elif line:
                counts = None
        self.fail("there is no \\data\\ header with counts and then \\1-grams: up to here, so it is not an ARPA file")

    def section(self, model: Tables, length: int, expected: int) -> Tables:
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
            model = model._replace(text=np.concatenate([model.text[:used], np.empty(used + len(self.block), np.uint8)]))
        job = tables.job_of(model) | {"block": np.frombuffer(self.block, np.uint8).ctypes.data, "size": len(self.block)}
        job |= {"length": length, "expected": expected, "progress": self.progress.ctypes.data}
        job |= addresses_of(self.scratch)
        self.filling.read_section.run(job)
        if self.progress["fault"] == parsing.FULL:
            raise _TablesFullError
        fault = int(self.progress["fault"])
        if fault:
            message = {
                parsing.MALFORMED: f"expected a probability, {length} word{'s' * (length > 1)} and perhaps a back-off",
                parsing.NO_UNIGRAM: "a word here has no unigram",
                parsing.TOO_MANY: f"there are more {length}-grams than the header's {expected}",
            }[fault]
            self.fail(f"{message}: {self.peek().decode(errors='replace').strip()[:200]!r}", ahead=1)
        return model

    def add_unknown_word(self, model: Tables) -> Tables:
        block = self.block
        position = int(self.progress["position"])
        self.block = f"{NO_PROBABILITY} <unk>\n".encode()
        self.progress["position"] = 0
        model = self.parse(model, 1, -1)
        self.block = block
        self.progress["position"] = position
        self.progress["line"] -= 1
        return model


def read(file: IO[bytes], name: str) -> tuple[Tables, Marks]:
    """`name` is for warnings. Errors leave it to the caller."""
    try:
        try:
            return _read(file, name, roomy=False)
        except _TablesFullError:
            return _read(file, name, roomy=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None


def _read(file: IO[bytes], name: str, roomy: bool) -> tuple[Tables, Marks]:
    counts = _Reader(file).header()
    # Tables are sized by the counts. No real file has a byte for each n-gram, so such a claim must be borne out first.
    if sum(counts) > file.seek(0, 2) and sum(counts) > (lines := sum(block.count(b"\n") for block in _blocks(file))):
        raise ValueError(f"line {lines}: the file ends here, but its header claims {sum(counts):,} n-grams")
    room = [counts[0], *[sum(counts[index:]) for index in range(1, len(counts))]] if roomy else counts
    if sum(room) > 0.8 * MOST_NODES:
        raise ValueError(f"it has {sum(room):,} n-grams, over the limit of {int(0.8 * MOST_NODES):,}")
    reader = _Reader(file)
    reader.header()
    model = tables.allocate(room)
    reader.scratch |= {"tags": np.zeros(len(model.word_slots), np.uint8), "spare": tables.spare_room(model, counts)}
    model = reader.section(model, 1, counts[0])
    marks = tables.marks_of(model)
    oddities = [
        f"it has no {mark}, so none is scored" for mark, id in zip(("<s>", "</s>"), marks[:2], strict=True) if id < 0
    ]
    if marks.unknown < 0:
        oddities.append(f"it has no <unk>, so `score` gives an unknown word {NO_PROBABILITY:g}")
        marks = marks._replace(unknown=int(reader.progress["words"]))
        model = reader.add_unknown_word(model)
    word_starts = model.word_starts[: reader.progress["words"] + 1]
    model = model._replace(word_starts=word_starts, text=model.text[: word_starts[-1]].copy())
    for length in range(2, len(counts) + 2):
        expected = f"\\{length}-grams:" if length <= len(counts) else "\\end\\"
        while (line := reader.line()) not in (expected, None):
            if line:
                reader.fail(f"expected {expected}, not {line[:80]!r}")
        if line is None:
            reader.fail(f"the file ends before {expected}")
        if length <= len(counts):
            reader.section(model, length, counts[length - 1])
    for _ in reader.blocks:  # gzip's checksum is at the very end
        pass
    reader.scratch.clear()  # linking is when the most memory is in use
    reader.filling.link.run(tables.job_of(model))
    count = int(reader.progress["positive"])
    if count:
        oddities.append(f"{count} of its log probabilities are above 0, and count as 0")
    count = int(reader.progress["repeated"])
    if count:
        oddities.append(f"{count} of its n-grams are listed again, and the first entry counts")
    count = str(model.text.data, "utf-8", "replace").count("\ufffd")
    if count:
        oddities.append(f"{count} bytes of its words are not UTF-8, and those words can never be spelled")
    if oddities:
        warnings.warn(f"{name}: {'; '.join(oddities)}", stacklevel=4)
    return model, marks
