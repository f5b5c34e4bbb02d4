"""Reads data lists: tables, JSON and Kaldi's folders, with a row for each input and its text.

A table's header is a row that has a column name for the file and one for the text, above the first row that names a
file. With no header, each row is a file, the separator that follows it in that first row, and then its text.
"""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctckit.recognizer.data.rows import PATH_COLUMNS, TEXT_COLUMNS, Row, has_column, plain, row_of
from ctckit.recognizer.data.tables import ENDING, NEEDS_QUOTES, Table
from ctckit.recognizer.data.times import AmbiguityError, decimal_marks, is_time_column
from ctckit.text.unicode import text_lines

SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst", ".jsonl", ".json", ".ndjson", "wav.scp")
USUAL_NAMES = "wav.scp", "metadata.csv", "metadata.jsonl", "labels.csv", "data.list"  # in a data set's folder
LARGEST_JSON_BYTES = 1 << 30  # of one document, which is read whole
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 50
_SAMPLED_ROWS = 1000  # which show how the list writes its numbers
# A line's first cell, if it names an input, and the separator after it.
_FIRST_CELL = re.compile(rf'[^\t|]*?{ENDING}(?:[" ]*(?P<separator>[\t,;|])|"?( ))', re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# The commands that Kaldi's recipes use only to decode a file.
_DECODING = re.compile(r"(?:\S*/)?(?:flac(?: -[cds]+)+|sph2pipe -f wav(?: -p)?) +(\S+) *\|")
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{\]]|$))')
NumberedLine = tuple[int, str]


def rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a data list of any form. It warns once if two in a row give the same whole file two texts."""
    previous = Row(0)
    has_warned = False
    try:
        for row in _kaldi_rows(path) if path.name.lower().endswith(".scp") else _rows_by_content(path):
            if row.path == previous.path and row.text != previous.text and row.offset is None and not has_warned:
                advice = "for parts of a recording, name the columns start and end"
                warnings.warn(f"{path}, line {row.line}: all of {row.path} gets a second text; {advice}", stacklevel=1)
                has_warned = True
            previous = row
            yield row
    except AmbiguityError as error:
        raise ValueError(f"{path} is ambiguous: {error}") from None


def _filled_lines(path: Path, after: int = 0) -> Iterator[NumberedLine]:
    """Yields the lines after line `after` that are not empty, with their numbers."""
    for number, line in enumerate(text_lines(path), 1):
        if number > after and line.strip():
            yield number, line


def _rows_by_content(path: Path) -> Iterator[Row]:
    """Returns the rows of JSON, of a table with or without a header, or of LJSpeech's list, as its first lines show."""
    top = list(itertools.islice(_filled_lines(path), _MOST_TITLE_ROWS))
    for index, (number, line) in enumerate(top):
        if _JSON_START.match(line):
            return _json_rows(path, after=number - 1)
        first_cell = _FIRST_CELL.match(line)
        if first_cell:
            above = top[:index]
            # With a header that names only the files, the other column is not known to be the text.
            if _names_file_column(above, first_cell["separator"] or "\t"):
                break
            separator = first_cell["separator"] or " "
            return _headerless_rows(path, top[_first_entry(above, separator) :], separator)
        for separator in _SEPARATORS:
            names = [plain(cell) for cell in _cells(line, separator)]
            if has_column(names, PATH_COLUMNS) and has_column(names, TEXT_COLUMNS):
                return _table_rows(Table(path, number, separator), names, quotes_all=line.startswith('"'))
    if top and all("|" in line for _, line in top) and (path.parent / "wavs").is_dir():
        return _ljspeech_rows(path)
    raise ValueError(
        f"{path} has no header with a column of files ({PATH_COLUMNS[0].replace(' ', ', ')}) "
        f"and one of texts ({TEXT_COLUMNS[0].replace(' ', ', ')})"
    )


def _names_file_column(lines: list[NumberedLine], separator: str) -> bool:
    """Says whether one of the lines has the name of a column of files, with another column after it."""
    names = [plain(cell) for _, line in lines for cell in _cells(line, separator)[:-1]]
    return has_column(names, PATH_COLUMNS)


def _first_entry(lines: list[NumberedLine], separator: str) -> int:
    """Returns the index of the first line that begins with a file of any kind, or else the number of lines."""
    for index, (_, line) in enumerate(lines):
        if re.match(rf'"?[^\s,;|]+\.\w+"?[{separator}]', line):
            return index
    return len(lines)


def _ljspeech_rows(path: Path) -> Iterator[Row]:
    """Reads lines of a recording's name, its text, and perhaps its normalised text, which is then preferred."""
    for number, line in _filled_lines(path):
        name, *texts = line.rstrip("\r\n").split("|")[:3]
        yield Row(number, f"wavs/{name}.wav", texts[-1] if texts else "")


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _headerless_rows(path: Path, top: list[NumberedLine], separator: str) -> Iterator[Row]:
    """Returns the rows of a list with no header, whose first entries are `top`."""
    first_number, _ = top[0]
    table = Table(path, first_number - 1, separator)
    lines = [line for _, line in top if _FIRST_CELL.match(line)]
    quotes_all = lines[0].startswith('"')
    sample = [_cells(line, separator) for line in lines]
    widths = [len(cells) for cells in sample]
    has_more_columns = len(sample) > 1 and len(set(widths)) == 1 and widths[0] > 2
    if has_more_columns and not any("".join(cells[2:]).strip() for cells in sample):  # a spreadsheet's empty columns
        return _table_rows(table, ["path", "text"], quotes_all)
    if not _is_punctuation(separator, lines):
        advice = "add a header that names the file's and the text's"
        if has_more_columns:
            raise AmbiguityError(f"its rows have {widths[0]} columns; {advice}")
        wide_rows = sum(width > 2 for width in widths)
        if 2 * wide_rows > len(sample):
            warnings.warn(
                f"{path}: most texts hold {separator!r}; if that begins another column, {advice}", stacklevel=1
            )
    return _file_and_text_rows(table, quotes_all)


def _is_punctuation(separator: str, lines: list[str]) -> bool:
    """Says whether the separator also stands in the texts, as a space does, or a comma with a space after it."""
    if separator == " ":
        return True
    return separator in ",;" and any(f"{separator} " in _QUOTED.sub("", line) for line in lines)


def _file_and_text_rows(table: Table, quotes_all: bool) -> Iterator[Row]:
    """Yields the rows of a list in which all that follows the file is its text."""
    separator = table.separator
    is_quoted = table.has_matching_quotes() if quotes_all or separator in ",;" else table.is_quoted_as_needed()
    for number, cells, line in table.records(is_quoted):
        if is_quoted and len(cells) == 2:
            file, text = cells
        else:
            file, text = _file_and_text(line, separator)
        yield row_of(number, {"path": file, "text": text.strip()})


def _file_and_text(line: str, separator: str) -> tuple[str, str]:
    """Cuts a line after its file's suffix, since a name may hold the separator, or else at the first separator."""
    first_cell = _FIRST_CELL.match(line)
    if first_cell and first_cell[0].endswith(separator):
        file = first_cell[0].removesuffix(separator)
        text = line[first_cell.end() :]
    else:
        file, _, text = line.partition(separator)
    return file.strip(' "'), text


def _table_rows(table: Table, names: list[str], quotes_all: bool) -> Iterator[Row]:
    """Yields the rows of a table whose columns have those names."""
    if names == ["filename", "words"]:  # EasyOCR's, in which a comma is not quoted
        yield from _file_and_text_rows(table, quotes_all)
        return
    for name in names:
        if names.count(name) > 1 and (has_column([name], PATH_COLUMNS + TEXT_COLUMNS) or is_time_column(name)):
            raise AmbiguityError(f"two columns are named {name!r}; rename one")
    needs_quotes = '"' if "clientid" in names else NEEDS_QUOTES  # Common Voice's sentences often have their own
    is_quoted = quotes_all or table.separator in ",;" or table.is_quoted_as_needed(needs_quotes)
    sample = itertools.islice(table.records(is_quoted), _SAMPLED_ROWS)
    marks = decimal_marks((dict(zip(names, record.cells, strict=False)) for record in sample), table.separator)
    for number, cells, _ in table.records(is_quoted):
        if "".join(cells[len(names) :]).strip():
            advice = f"put a text that holds {table.separator!r} in quotes"
            yield Row(number, fault=f"it has more cells than the header; {advice}")
        else:
            fields = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            yield row_of(number, fields, marks)


def _parsed(text: str) -> Any:
    """Returns the value of a JSON text, or None if it is not JSON. Numbers stay as they are written."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_with_distinct_keys)
    except (ValueError, RecursionError):
        return None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) == len(pairs):
        return entries
    for name, value in pairs:
        if entries[name] != value:
            raise AmbiguityError(f"{name!r} stands twice in one object")
    return entries


def _json_rows(path: Path, after: int) -> Iterator[Row]:
    for number, entry in _json_entries(path, after):
        if isinstance(entry, dict):
            yield row_of(number, {plain(name): value for name, value in entry.items()})
        else:
            yield Row(number, fault="it is not a JSON object")


def _json_entries(path: Path, after: int) -> Iterable[tuple[int, Any]]:
    """Reads an object on each line; or one document that lists them, or maps an id to each, as SpeechBrain's does."""
    top = [line for _, line in itertools.islice(_filled_lines(path, after), 2)]
    first = _parsed_line(top[0])
    is_line_by_line = isinstance(first, dict) and (len(top) > 1 or has_column(map(plain, first), PATH_COLUMNS))
    if not is_line_by_line:
        document = _parsed(_whole_text(path, after))
        if document is not None:
            return enumerate(document.values() if isinstance(document, dict) else document, 1)
        if top[0].strip() in ("{", "["):
            raise ValueError(f"{path} is not whole JSON")
    return ((number, _parsed_line(line)) for number, line in _filled_lines(path, after))


def _parsed_line(line: str) -> Any:
    return _parsed(line.strip(" ,\r\n"))


def _whole_text(path: Path, after: int) -> str:
    content = bytearray()
    for _, line in _filled_lines(path, after):
        content += line.encode()
        if len(content) > LARGEST_JSON_BYTES:
            raise ValueError(f"{path} is over the limit of {LARGEST_JSON_BYTES >> 30} GB; put an object on each line")
    return content.decode()


class _KaldiLine(NamedTuple):
    """A line of one of Kaldi's files, split after its first word."""

    number: int
    key: str
    value: str


def _kaldi_lines(path: Path) -> Iterator[_KaldiLine]:
    for number, line in _filled_lines(path):
        key, *rest = line.split(maxsplit=1)
        yield _KaldiLine(number, key, rest[0].strip() if rest else "")


def _kaldi_rows(path: Path) -> Iterator[Row]:
    """Yields a row for each line of the file `text`, beside the wav.scp at `path`.

    `segments`, if it is there, gives each utterance's recording, start and end.
    """
    files = {line.key: line.value for line in _kaldi_lines(path)}
    segments = None
    if path.with_name("segments").exists():
        segments = {line.key: line.value.split() for line in _kaldi_lines(path.with_name("segments"))}
    untranscribed = dict.fromkeys(files if segments is None else segments)
    for line in _kaldi_lines(path.with_name("text")):
        untranscribed.pop(line.key, None)
        yield _kaldi_row(line, files, segments)
    for name in untranscribed:
        yield Row(0, fault=f"it has no line for {name}")


def _kaldi_row(line: _KaldiLine, files: dict[str, str], segments: dict[str, list[str]] | None) -> Row:
    number, utterance, text = line
    recording = utterance
    fields = {"text": text}
    if segments is not None:
        if not segments.get(utterance):
            return Row(number, fault=f"{utterance} has no whole entry in segments")
        recording, *times = segments[utterance]
        if len(times) < 2:
            return Row(number, fault=f"{utterance} has no whole entry in wav.scp")
        start, end = times[:2]
        fields |= {"start": start, "end": "" if end == "-1" else end}
    file = files.get(recording, "")
    decoding = _DECODING.fullmatch(file)
    if decoding:
        file = decoding[1]
    if not file:
        return Row(number, fault=f"{utterance} has no whole entry in wav.scp")
    if file.endswith("|"):
        return Row(number, fault=f"wav.scp gives a command for {recording}, and none is run; name a file")
    return row_of(number, {"path": file} | fields)
