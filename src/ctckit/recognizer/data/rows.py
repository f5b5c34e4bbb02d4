"""One entry of a data list, from its fields under any of the names that toolkits give them."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ctckit.recognizer.data import times
from ctckit.recognizer.data.times import AmbiguityError
from ctckit.recognizer.features import images

# A name of a later group counts only where there is none of an earlier one.
PATH_COLUMNS = (
    "path file file_path file_name audio_filepath audio_path audio_file audio wav wav_filename "
    "image image_path image_file",
    "wav_path img img_path",
)
TEXT_COLUMNS = (
    "text sentence transcript transcription ground_truth gt label",
    "txt wrd words transcript_path text_path",
)
_NO_TIMES = "id", "split", "audiochannel", "audiotrack"


class Row(NamedTuple):
    """An entry of a data list, from its line `line`. If it has a `fault`, that says why it cannot be used."""

    line: int
    path: str = ""
    text: str = ""
    split: str | None = None
    offset: float | None = None  # seconds into the recording
    duration: float | None = None
    channel: int | None = None
    track: int | None = None
    fault: str | None = None


def plain(name: str) -> str:
    """Returns a column's name in lower case, with no spaces, dashes, underscores or brackets."""
    return re.sub(r"[\s_()\[\]-]", "", name.lower())


@functools.lru_cache(256)  # asked for at every row
def _matching_names(names: tuple[str, ...], groups: tuple[str, ...]) -> list[str]:
    """Returns the names that are in the first group to have any."""
    for group in groups:
        wanted = {plain(name) for name in group.split()}
        matching = [name for name in names if name in wanted]
        if matching:
            return matching
    return []


def has_column(names: Iterable[str], groups: tuple[str, ...]) -> bool:
    return bool(_matching_names(tuple(names), groups))


def column(names: Iterable[str], groups: tuple[str, ...], kind: str) -> str:
    """Returns the one name that is among `groups`, or nothing. `kind` says what it holds, for the error."""
    found = _matching_names(tuple(names), groups)
    if len(found) > 1:
        raise AmbiguityError(f"both {found[0]!r} and {found[1]!r} could be the {kind}; rename one")
    return found[0] if found else ""


def row_of(number: int, fields: dict[str, Any], decimal_marks: times.DecimalMarks = times.POINTS_ONLY) -> Row:
    """Makes a row from an entry's fields, which have `plain` names."""
    file_column = column(fields, PATH_COLUMNS, "file")
    text_column = column(fields, TEXT_COLUMNS, "text")
    file = fields.get(file_column)
    text = fields.get(text_column)
    if isinstance(file, dict):  # SpeechBrain's part of a recording, or a Hugging Face data set's cell
        fields = fields | file
        file = file.get("file", file.get("path"))
    if not (isinstance(file, str) and file.strip() and isinstance(text, str)):
        return Row(number, fault="it needs both a file and a text")
    file = re.sub(r"^(\$data_root|\{data_root\})[/\\]*", "", file.strip())
    split = fields.get("split")
    row = Row(number, file, text, split.strip() if isinstance(split, str) else None)
    if file.lower().endswith(images.SUFFIXES):
        return row
    others = {name: value for name, value in fields.items() if name not in (file_column, text_column, *_NO_TIMES)}
    try:
        offset, duration = times.part_of(others, decimal_marks)
        channel = _audio_number(fields, "channel")
        track = _audio_number(fields, "track")
    except ValueError as error:
        return Row(number, fault=str(error))
    return row._replace(offset=offset, duration=duration, channel=channel, track=track)


def _audio_number(fields: dict[str, Any], name: str) -> int | None:
    """Returns the number in the column `audio_channel` or `audio_track`, if there is one.

    A column named just `channel` is passed over, as toolkits count it from 0 or from 1.
    """
    written = str(fields.get(f"audio{name}") or "").strip()
    if written and not re.fullmatch(r"[1-9]\d{0,3}", written):
        raise ValueError(f"its audio_{name} is {written[:40]!r}, not a number from 1")
    return int(written) if written else None
