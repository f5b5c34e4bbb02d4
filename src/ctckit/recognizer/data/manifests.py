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

from ctckit.recognizer.data.rows import PATH_COLUMNS, TEXT_COLUMNS, AmbiguityError, Row, has_column, plain, row_of
from ctckit.recognizer.features import audio, images
from ctckit.text.unicode import text_lines

SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst", ".jsonl", ".json", ".ndjson", "wav.scp")
USUAL_NAMES = "wav.scp", "metadata.csv", "metadata.jsonl", "labels.csv", "data.list"  # in a data set's folder
LARGEST_JSON_BYTES = 1 << 30  # of one document, which is read whole
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 50
_ENDING = f"(?:{'|'.join(map(re.escape, images.SUFFIXES + audio.SUFFIXES))})"
_INPUT = re.compile(_ENDING + r'(?:[" ]*([\t,;|\r\n]|$))', re.IGNORECASE)
_FIRST_CELL = re.compile(rf'[^\t|]*?{_ENDING}(?:[" ]*([\t,;|])|"?( ))', re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# The commands that Kaldi's recipes use only to decode a file.
_DECODING = re.compile(r"(?:\S*/)?(?:flac(?: -[cds]+)+|sph2pipe -f wav(?: -p)?) +(\S+) *\|")
Numbered = Iterable[tuple[int, str]]


def rows(path: Path) -> Iterator[Row]:
    last, has_warned = Row(0), False
    try:
        for row in _kaldi(path) if path.name.lower().endswith(".scp") else _rows(path):
            if row.path == last.path and row.text != last.text and row.offset is None and not has_warned:
                advice = "for parts of a recording, name the columns start and end"
                warnings.warn(f"{path}, line {row.line}: all of {row.path} gets a second text; {advice}", stacklevel=1)
                has_warned = True
            yield (last := row)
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
                return _table(path, number, separator, names, line.startswith('"'))
        if first:
            # With a header that names only the files, the other column is not known to be the text.
            above = [plain(name) for _, row in top[:at] for name in _cells(row, first[1] or "\t")[:-1]]
            if not has_column(above, PATH_COLUMNS):
                return _headerless(path, top[at:], first[1] or " ")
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
        return _table(path, top[0][0] - 1, separator, ["path", "text"], lines[0].startswith('"'))
    if width > 2 and not is_prose:
        raise AmbiguityError(f"its rows have {width} columns; add a header that names the file's and the text's")
    if not is_prose and 2 * sum(len(cells) > 2 for cells in table) > len(table):
        advice = "if that begins another column, add a header that names the file's and the text's"
        warnings.warn(f"{path}: most texts hold {separator!r}; {advice}", stacklevel=1)
    return _pairs(_filled(path, top[0][0] - 1), separator, lines[0].startswith('"'))


def _pairs(lines: Numbered, separator: str, quotes_all: bool) -> Iterator[Row]:
    """All that follows the file is its text."""
    for number, line in _joined(lines, separator):
        if line.strip(f" {separator}"):
            first = _FIRST_CELL.match(line)
            cut = (
                first.end() - 1 if first and line[first.end() - 1] == separator else (line + separator).find(separator)
            )
            file, text = line[:cut].strip(' "'), line[cut + 1 :].strip()
            yield row_of(number, {"path": file, "text": _unquoted(text, quotes_all or separator in ",;")})


def _unquoted(cell: str, always: bool, needs_quotes: str = '""|[,;\t\r\n]') -> str:
    """Between tabs or bars a quote is usually text. There, only a cell that had to be quoted loses its quotes."""
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match and (always or re.search(needs_quotes, match[1])) else cell


def _joined(lines: Numbered, separator: str) -> Iterator[tuple[int, str]]:
    """Rows, of which one with an open quote goes on over any lines that name no file."""
    held, first = "", 0
    for number, line in lines:
        is_open = held.count('"') % 2 and f'{separator}"' in separator + held and len(held) < csv.field_size_limit()
        if held and not (is_open and not (_INPUT.search(line) or _FIRST_CELL.match(line))):
            yield first, held.rstrip("\r\n")
            held = ""
        held, first = held + line, first if held else number
    yield from [(first, held.rstrip("\r\n"))] if held else []


def _table(path: Path, header: int, separator: str, names: list[str], quotes_all: bool) -> Iterator[Row]:
    if names == ["filename", "words"]:  # EasyOCR's, in which a comma is not quoted
        yield from _pairs(_filled(path, header), separator, quotes_all)
        return
    lines = itertools.islice(text_lines(path), header, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    table: Iterable[tuple[int, list[str]]] = ((header + reader.line_num, cells) for cells in reader)
    if separator in "\t|" and not quotes_all:
        rule = ['""'] if "clientid" in names else []  # Common Voice's sentences are often in quotes of their own
        table = (
            (number, [_unquoted(cell, False, *rule) for cell in line.split(separator)])
            for number, line in _joined(_filled(path, header), separator)
        )
    number = header
    try:
        for number, cells in table:
            if any(_INPUT.search(cell.partition("\n")[2]) for cell in cells):
                raise ValueError(
                    f"{path}: a quote that closes on line {number} takes in other rows; double it, or remove it"
                )
            if "".join(cells[len(names) :]).strip():
                fault = f"it has more cells than the header; put a text that holds {separator!r} in quotes"
                yield Row(number, fault=fault)
            elif "".join(cells).strip():
                yield row_of(number, dict(itertools.zip_longest(names, cells, fillvalue="")))
    except csv.Error as error:
        raise ValueError(f"{path}: the quotes of the row after line {number} do not match ({error})") from None


def _parsed(text: str) -> Any:
    """Numbers stay as they are written. None if it is not JSON."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None


def _objects(path: Path, after: int) -> Iterator[Row]:
    """An object on each line; or one document that lists them, or maps an id to each, as SpeechBrain's does."""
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
        if (whole := _parsed(text.decode())) is not None:
            entries = enumerate(whole.values() if isinstance(whole, dict) else whole, 1)
        elif top[0].strip() in ("{", "["):
            raise ValueError(f"{path} is not whole JSON")
    for number, entry in entries:
        if isinstance(entry, dict):
            yield row_of(number, {plain(name): value for name, value in entry.items()})
        else:
            yield Row(number, fault="it is not a JSON object")


def _kaldi(path: Path) -> Iterator[Row]:
    """A row for each line of `text`. `segments`, if it is there, gives each utterance's recording, start and end."""

    def pairs(file: Path) -> Iterator[tuple[int, str, str]]:
        return ((number, (own := line.split(None, 1))[0], "".join(own[1:]).strip()) for number, line in _filled(file))

    files, listed = {name: file for _, name, file in pairs(path)}, path.with_name("segments")
    parts = {name: rest.split() for _, name, rest in pairs(listed)} if listed.exists() else None
    for number, name, text in pairs(path.with_name("text")):
        recording, *times = [name] if parts is None else parts.get(name) or [""]
        file = decoded[1] if (decoded := _DECODING.fullmatch(files.get(recording, ""))) else files.get(recording)
        if not file or (parts is not None and len(times) < 2):
            yield Row(number, fault=f"{name} has no whole entry in {'wav.scp' if recording else 'segments'}")
        elif file.endswith("|"):
            yield Row(number, fault=f"wav.scp gives a command for {recording}, and none is run; name a file")
        else:
            bounds = {"start": times[0], "end": "" if times[1] == "-1" else times[1]} if times else {}
            yield row_of(number, {"path": file, "text": text} | bounds)
