"""Reads manifests: CSV, TSV and JSON Lines files with a row for each input and its text."""

import csv
import functools
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctckit.recognizer.features import audio, images
from ctckit.text.unicode import text_lines

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".ndjson")
PATH_COLUMNS = (
    *("path", "file", "file_path", "file_name", "audio_filepath", "audio_path", "audio_file", "audio"),
    *("wav", "wav_filename", "image", "image_path", "image_file"),
)
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "ground_truth", "gt", "label")
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 50
_INPUT = re.compile(f'({"|".join(map(re.escape, images.SUFFIXES + audio.SUFFIXES))})[" ]*[\t,;|\r\n]', re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    path: str = ""
    text: str = ""
    split: str | None = None
    offset: float | None = None  # seconds into the recording, as NeMo gives it
    duration: float | None = None
    fault: str | None = None


def rows(path: Path) -> Iterator[Row]:
    lines = enumerate(text_lines(path), 1)
    top = list(itertools.islice(((number, line) for number, line in lines if line.strip()), _MOST_TITLE_ROWS))
    if top and re.match(r"\s*\[\s*([{\]]|$)", top[0][1]):
        raise ValueError(f"{path} is one JSON list; a manifest has one object on each line")
    for number, line in top:
        if line.lstrip().startswith("{"):
            return _objects(path, number)
        for separator in _SEPARATORS:
            names = list(map(_plain, _cells(line, separator)))
            if _among(names, PATH_COLUMNS) and _among(names, TEXT_COLUMNS):
                return _table(path, number, separator, names, line.startswith('"'))
    # With a header that names only the files, the other column is not known to be the text.
    has_header = any(_among(map(_plain, _cells(line, mark)), PATH_COLUMNS) for _, line in top for mark in _SEPARATORS)
    for _, line in [] if has_header else top:
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            if len(cells) == 2 and _INPUT.search(cells[0] + ","):
                first = next(number for number, line in top if _INPUT.search(line))  # a row, if a faulty one
                return _table(path, first - 1, separator, ["path", "text"], line.startswith('"'))
    raise ValueError(
        f"{path} has no header with a column of files ({', '.join(PATH_COLUMNS)}) "
        f"and one of texts ({', '.join(TEXT_COLUMNS)})"
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


@functools.cache  # asked for at every row of JSON Lines
def _plain_columns(columns: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(_plain, columns))


def _among(names: Iterable[str], columns: tuple[str, ...]) -> list[str]:
    wanted = _plain_columns(columns)
    return [name for name in names if name in wanted]


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _columns(path: Path, names: list[str]) -> tuple[str, str]:
    for kind, columns in (("file", PATH_COLUMNS), ("text", TEXT_COLUMNS)):
        if len(found := _among(names, columns)) > 1:
            raise ValueError(f"{path} is ambiguous: both {found[0]!r} and {found[1]!r} could be the {kind}; rename one")
    return _among(names, PATH_COLUMNS)[0], _among(names, TEXT_COLUMNS)[0]


def _objects(path: Path, first: int) -> Iterator[Row]:
    for number, line in itertools.islice(enumerate(text_lines(path), 1), first - 1, None):
        if not line.strip():
            continue
        try:
            fields = {
                _plain(name): value
                for name, value in json.loads(line.rstrip().removesuffix(","), parse_int=str, parse_float=str).items()
            }
        except (ValueError, AttributeError, RecursionError):
            yield Row(number, fault="it is not a JSON object")
            continue
        if _among(fields, PATH_COLUMNS) and _among(fields, TEXT_COLUMNS):
            yield _row(number, fields, _columns(path, list(fields)))
        else:
            yield Row(number, fault="it needs a key for the file, such as audio_filepath or path, and one for the text")


def _table(path: Path, header: int, separator: str, names: list[str], quotes_all: bool) -> Iterator[Row]:
    columns, lines = _columns(path, names), itertools.islice(text_lines(path), header, None)
    if {"start", "end"} <= set(names) and "offset" not in names:
        warnings.warn(
            f"{path}: start and end are not used; for part of a recording, give offset and duration", stacklevel=2
        )
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    # With these separators a quote is usually text, as in Common Voice. Only a cell that a spreadsheet would have
    # quoted loses its quotes.
    needs_quotes = re.compile('""' if "clientid" in names else '""|[,;\r\n]')
    is_bare = separator in "\t|" and not quotes_all

    def unquoted(cell: str) -> str:
        match = _QUOTED.fullmatch(cell)
        return match[1].replace('""', '"') if match and needs_quotes.search(match[1]) else cell

    table = (
        (list(map(unquoted, line.rstrip("\r\n").split(separator))) for line in _joined(lines)) if is_bare else reader
    )
    number = header
    try:
        for cells in table:
            number = number + 1 + "".join(cells).count("\n") if is_bare else header + reader.line_num
            if any(_INPUT.search(cell.partition("\n")[2]) for cell in cells):
                raise ValueError(
                    f"{path}: a quote that closes on line {number} takes in other rows; double it, or remove it"
                )
            if any(cell.strip() for cell in cells[len(names) :]):
                yield Row(
                    number, fault=f"it has more cells than the header; put a text that holds {separator!r} in quotes"
                )
            elif any(cell.strip() for cell in cells):
                yield _row(number, dict(itertools.zip_longest(names, cells, fillvalue="")), columns)
    except csv.Error as error:
        raise ValueError(f"{path}: the quotes of the row after line {number} do not match ({error})") from None


def _joined(lines: Iterable[str]) -> Iterator[str]:
    """Rows, of which one with an open quote goes on over any lines that name no file."""
    held = ""
    for line in lines:
        is_open = held.count('"') % 2 and re.search(r'(^|[\t|])"', held) and len(held) < csv.field_size_limit()
        if held and not (is_open and not _INPUT.search(line)):
            yield held
            held = ""
        held += line
    yield from [held] if held else []


def _row(number: int, fields: dict[str, Any], columns: tuple[str, str]) -> Row:
    file, text, split = fields[columns[0]], fields[columns[1]], fields.get("split")
    if not (isinstance(file, str) and file.strip() and isinstance(text, str)):
        return Row(number, fault="it needs both a file and a text")
    times: list[float | None] = [None, None]
    for index, name in enumerate(("offset", "duration") if "offset" in fields else ()):
        try:
            times[index] = seconds = float(str(fields[name]).replace(",", ".")) if fields.get(name) else None
        except ValueError:
            seconds = math.nan
        if seconds is not None and not 0 <= seconds < 1e9:
            return Row(number, fault=f"its {name} is {fields[name]!r}, not a number of seconds")
    return Row(number, file.strip(), text, split.strip() if isinstance(split, str) else None, times[0], times[1])
