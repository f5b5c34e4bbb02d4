"""Cuts a table's lines into cells. Whether a quote is part of the text is decided once, for the whole file.

With commas or semicolons, quotes enclose cells, as CSV has it. Most programs write other separators with no quoting at
all, so there they enclose cells only if every row is as a spreadsheet would have saved it.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctckit.recognizer.features import audio, images
from ctckit.text.unicode import text_lines

ENDING = f"(?:{'|'.join(map(re.escape, images.SUFFIXES + audio.SUFFIXES))})"
_NAMES_AN_INPUT = re.compile(rf'{ENDING}[" ]*(?:[\t,;|\r\n]|$)|^\S*{ENDING} ', re.IGNORECASE | re.MULTILINE)
NEEDS_QUOTES = '["\t|,;\r\n]'


class Record(NamedTuple):
    """A row of a table, both as cells and as it was written."""

    line: int  # its last
    cells: list[str]
    written: str


class Table(NamedTuple):
    """The rows of a file after its line `after`."""

    path: Path
    after: int
    separator: str

    def records(self, is_quoted: bool) -> Iterator[Record]:
        """Yields the rows that are not empty. With `is_quoted`, quotes enclose cells."""
        written: list[str] = []

        def lines() -> Iterator[str]:
            for line in itertools.islice(text_lines(self.path), self.after, None):
                written.append(line)
                yield line

        quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        reader = csv.reader(lines(), delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=True)
        number = self.after
        try:
            for cells in reader:
                number = self.after + reader.line_num
                if len(written) > 1 and any(_NAMES_AN_INPUT.search(cell.partition("\n")[2]) for cell in cells):
                    advice = "double it, or remove it"
                    raise QuotingError(
                        f"{self.path}: a quote that closes on line {number} takes in other rows; {advice}"
                    )
                if "".join(cells).strip():
                    yield Record(number, cells, "".join(written).rstrip("\r\n"))
                written.clear()
        except csv.Error as error:
            row = f"the row after line {number}"
            cause = f"the quotes of {row} do not match" if is_quoted else f"{row} is too long"
            raise QuotingError(f"{self.path}: {cause} ({error})") from None

    def has_matching_quotes(self) -> bool:
        try:
            for _ in self.records(is_quoted=True):
                pass
        except QuotingError:
            return False
        return True

    def is_quoted_as_needed(self, needs_quotes: str = NEEDS_QUOTES) -> bool:
        """Says whether just those cells are in quotes that have to be, as a spreadsheet saves them."""
        try:
            return all(_is_quoted_as_needed(record, needs_quotes) for record in self.records(is_quoted=True))
        except QuotingError:
            return False


def _is_quoted_as_needed(record: Record, needs_quotes: str) -> bool:
    if '"' not in record.written:
        return True
    rest = record.written
    for cell in record.cells:
        rest = rest.lstrip(" ")
        written_length = len(cell)
        if rest.startswith('"'):
            if not re.search(needs_quotes, cell):
                return False
            written_length += 2 + cell.count('"')  # the quotes around it, and those that are doubled
        elif '"' in cell:
            return False
        rest = rest[written_length + 1 :]
    return True


class QuotingError(ValueError):
    """A table cannot be cut into cells by its quotes."""
