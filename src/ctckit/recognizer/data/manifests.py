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
from typing import Any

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
_FIRST_CELL = re.compile(rf'[^\t|]*?{ENDING}(?:[" ]*([\t,;|])|"?( ))', re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# The commands that Kaldi's recipes use only to decode a file.
_DECODING = re.compile(r"(?:\S*/)?(?:flac(?: -[cds]+)+|sph2pipe -f wav(?: -p)?) +(\S+) *\|")
Numbered = Iterable[tuple[int, str]]


def rows(path: Path) -> Iterator[Row]:
    last = Row(0)
    has_warned = False
    try:
        for row in _kaldi(path) if path.name.lower().endswith(".scp") else _rows(path):
            if row.path == last.path and row.text != last.text and row.offset is None and not has_warned:
                advice = "for parts of a recording, name the columns start and end"
                warnings.warn(f"{path}, line {row.line}: all of {row.path} gets a second text; {advice}", stacklevel=1)
                has_warned = True
            last = row
            yield last
    except AmbiguityError as error:
        raise ValueError(f"{path} is ambiguous: {error}") from None


def _filled(path: Path, after: int = 0) -> Numbered:
    return (pair for pair in itertools.islice(enumerate(text_lines(path), 1), after, None) if pair[1].strip())


def _rows(path: Path) -> Iterator[Row]:
    top = list(itertools.islice(_filled(path), _MOST_TITLE_ROWS))
    for at, (number, line) in enumerate(top):
        if re.match(r'\s*(\{\s*("|$)|\[\s*([{\]]|$))', line):
            return _objects(path, number - 1)
        first = _FIRST_CELL.match(line)
        for separator in "" if first else _SEPARATORS:
            names = list(map(plain, _cells(line, separator)))
            if has_column(names, PATH_COLUMNS) and has_column(names, TEXT_COLUMNS):
                return _table(Table(path, number, separator), names, line.startswith('"'))
        if first:
            # With a header that names only the files, the other column is not known to be the text.
            above = [plain(name) for _, row in top[:at] for name in _cells(row, first[1] or "\t")[:-1]]
            if not has_column(above, PATH_COLUMNS):
                separator = first[1] or " "
                other_files = (
                    index for index in range(at) if re.match(rf'"?[^\s,;|]+\.\w+"?[{separator}]', top[index][1])
                )
                return _headerless(path, top[next(other_files, at) :], separator)
            break
    if top and all("|" in line for _, line in top) and (path.parent / "wavs").is_dir():  # LJSpeech
        cells = ((number, line.rstrip("\r\n").split("|")) for number, line in _filled(path))
        return (Row(number, f"wavs/{own[0]}.wav", own[:3][-1] if own[1:] else "") for number, own in cells)
    raise ValueError(
        f"{path} has no header with a column of files ({PATH_COLUMNS[0].replace(' ', ', ')}) "
        f"and one of texts ({TEXT_COLUMNS[0].replace(' ', ', ')})"
    )


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _headerless(path: Path, top: list[tuple[int, str]], separator: str) -> Iterator[Row]:
    lines = [line for _, line in top if _FIRST_CELL.match(line)]
    table = [_cells(line, separator) for line in lines]
    is_prose = separator == " " or (
        separator in ",;" and any(f"{separator} " in _QUOTED.sub("", line) for line in lines)
    )
    width = len(table[0]) if len(table) > 1 and len(set(map(len, table))) == 1 else 2
    if width > 2 and not any("".join(cells[2:]).strip() for cells in table):  # a spreadsheet's empty columns
        return _table(Table(path, top[0][0] - 1, separator), ["path", "text"], lines[0].startswith('"'))
    if width > 2 and not is_prose:
        raise AmbiguityError(f"its rows have {width} columns; add a header that names the file's and the text's")
    if not is_prose and 2 * sum(len(cells) > 2 for cells in table) > len(table):
        advice = "if that begins another column, add a header that names the file's and the text's"
        warnings.warn(f"{path}: most texts hold {separator!r}; {advice}", stacklevel=1)
    return _pairs(Table(path, top[0][0] - 1, separator), lines[0].startswith('"'))


def _pairs(table: Table, quotes_all: bool) -> Iterator[Row]:
    """All that follows the file is its text."""
    separator = table.separator
    is_quoted = table.has_matching_quotes() if quotes_all or separator in ",;" else table.is_a_spreadsheets()
    for number, cells, line in table.records(is_quoted):
        if is_quoted and len(cells) == 2:
            file, text = cells
        else:
            first = _FIRST_CELL.match(line)
            is_cut_there = first is not None and line[first.end() - 1] == separator
            cut = first.end() - 1 if first and is_cut_there else (line + separator).find(separator)
            file = line[:cut].strip(' "')
            text = line[cut + 1 :]
        yield row_of(number, {"path": file, "text": text.strip()})


def _table(table: Table, names: list[str], quotes_all: bool) -> Iterator[Row]:
    if names == ["filename", "words"]:  # EasyOCR's, in which a comma is not quoted
        yield from _pairs(table, quotes_all)
        return
    for name in names:
        if names.count(name) > 1 and (has_column([name], PATH_COLUMNS + TEXT_COLUMNS) or is_time_column(name)):
            raise AmbiguityError(f"two columns are named {name!r}; rename one")
    needs_quotes = '"' if "clientid" in names else NEEDS_QUOTES  # Common Voice's sentences often have their own
    is_quoted = quotes_all or table.separator in ",;" or table.is_a_spreadsheets(needs_quotes)
    sample = itertools.islice(table.records(is_quoted), _SAMPLED_ROWS)
    marks = decimal_marks((dict(zip(names, record.cells, strict=False)) for record in sample), table.separator)
    for number, cells, _ in table.records(is_quoted):
        if "".join(cells[len(names) :]).strip():
            advice = f"put a text that holds {table.separator!r} in quotes"
            yield Row(number, fault=f"it has more cells than the header; {advice}")
        else:
            yield row_of(number, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")), marks)


def _parsed(text: str) -> Any:
    """Numbers stay as they are written. None if it is not JSON."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_with_distinct_keys)
    except (ValueError, RecursionError):
        return None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    for name, value in pairs if len(entries) < len(pairs) else ():
        if entries[name] != value:
            raise AmbiguityError(f"{name!r} stands twice in one object")
    return entries


def _objects(path: Path, after: int) -> Iterator[Row]:
    """Reads an object on each line; or one document that lists them, or maps an id to each, as SpeechBrain's does."""
    entries: Iterable[tuple[int, Any]] = ((at, _parsed(line.strip(" ,\r\n"))) for at, line in _filled(path, after))
    top = [entry for _, entry in itertools.islice(_filled(path, after), 2)]
    first = _parsed(top[0].strip(" ,\r\n"))
    if not (isinstance(first, dict) and (top[1:] or has_column(map(plain, first), PATH_COLUMNS))):
        text = bytearray()
        for _, line in _filled(path, after):
            text += line.encode()
            if len(text) > LARGEST_JSON_BYTES:
                raise ValueError(
                    f"{path} is over the limit of {LARGEST_JSON_BYTES >> 30} GB; put an object on each line"
                )
        whole = _parsed(text.decode())
        if whole is not None:
            entries = enumerate(whole.values() if isinstance(whole, dict) else whole, 1)
        elif top[0].strip() in ("{", "["):
            raise ValueError(f"{path} is not whole JSON")
    for number, entry in entries:
        if isinstance(entry, dict):
            yield row_of(number, {plain(name): value for name, value in entry.items()})
        else:
            yield Row(number, fault="it is not a JSON object")


def _kaldi(path: Path) -> Iterator[Row]:
    """Yields a row for each line of `text`.

    `segments`, if it is there, gives each utterance's recording, start and end.
    """

    def pairs(file: Path) -> Iterator[tuple[int, str, str]]:
        return ((number, (own := line.split(None, 1))[0], "".join(own[1:]).strip()) for number, line in _filled(file))

    files = {name: file for _, name, file in pairs(path)}
    listed = path.with_name("segments")
    parts = {name: rest.split() for _, name, rest in pairs(listed)} if listed.exists() else None
    untranscribed = dict.fromkeys(files if parts is None else parts)
    for number, name, text in pairs(path.with_name("text")):
        untranscribed.pop(name, None)
        recording, *times = [name] if parts is None else parts.get(name) or [""]
        decoded = _DECODING.fullmatch(files.get(recording, ""))
        file = decoded[1] if decoded else files.get(recording)
        if not file or (parts is not None and len(times) < 2):
            yield Row(number, fault=f"{name} has no whole entry in {'wav.scp' if recording else 'segments'}")
        elif file.endswith("|"):
            yield Row(number, fault=f"wav.scp gives a command for {recording}, and none is run; name a file")
        else:
            bounds = {"start": times[0], "end": "" if times[1] == "-1" else times[1]} if times else {}
            yield row_of(number, {"path": file, "text": text} | bounds)
    for name in untranscribed:
        yield Row(0, fault=f"it has no line for {name}")
