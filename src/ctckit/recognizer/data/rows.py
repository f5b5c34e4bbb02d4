"""One entry of a data list, from its fields under any of the names that toolkits give them."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple


def _with_units(names: str) -> str:
    return " ".join(name + unit for name in names.split() for unit in ("_s", "_sec", "_seconds", "_ms"))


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
_START_COLUMNS = "offset", "start start_time begin start_ms", _with_units("offset start start_time begin")
_END_COLUMNS = "end end_time stop end_ms", _with_units("end end_time stop")
_DURATION_COLUMNS = "duration", "length duration_ms", _with_units("duration")
_FEWEST_SAMPLES_A_SECOND = 100
_RATES = 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000


class Row(NamedTuple):
    line: int
    path: str = ""
    text: str = ""
    split: str | None = None
    offset: float | None = None  # seconds into the recording
    duration: float | None = None
    fault: str | None = None


def plain(name: str) -> str:
    return re.sub(r"[\s_()\[\]-]", "", name.lower())


@functools.lru_cache(256)  # asked for at every row
def _found(names: tuple[str, ...], groups: tuple[str, ...]) -> list[str]:
    return next(filter(None, ([name for name in names if name in map(plain, each.split())] for each in groups)), [])


def has_column(names: Iterable[str], groups: tuple[str, ...]) -> bool:
    return bool(_found(tuple(names), groups))


def column(names: Iterable[str], groups: tuple[str, ...], kind: str) -> str:
    if len(found := _found(tuple(names), groups)) > 1:
        raise AmbiguityError(f"both {found[0]!r} and {found[1]!r} could be the {kind}; rename one")
    return found[0] if found else ""


class AmbiguityError(Exception):
    pass


def row_of(number: int, fields: dict[str, Any]) -> Row:
    """`fields` have `plain` names."""
    file, text = (fields.get(column(fields, *each)) for each in ((PATH_COLUMNS, "file"), (TEXT_COLUMNS, "text")))
    if isinstance(file, dict):  # SpeechBrain's part of a recording, or a Hugging Face data set's cell
        fields, file = fields | file, file.get("file", file.get("path"))
    if not (isinstance(file, str) and file.strip() and isinstance(text, str)):
        return Row(number, fault="it needs both a file and a text")
    file, split = re.sub(r"^(\$data_root|\{data_root\})[/\\]*", "", file.strip()), fields.get("split")
    row = Row(number, file, text, split.strip() if isinstance(split, str) else None)
    try:
        start, end = _seconds(fields, _START_COLUMNS, "start"), _seconds(fields, _END_COLUMNS, "end")
        if start is None and end is None:  # then a duration only describes the whole file
            return row
        start, duration = start or 0, _seconds(fields, _DURATION_COLUMNS, "duration")
    except ValueError as error:
        return Row(number, fault=str(error))
    if end is None or (duration is not None and "offset" in fields):
        return row._replace(offset=start, duration=duration)
    if end <= start:
        return Row(number, fault=f"it ends at {end:g}, which is not after its start at {start:g}")
    if duration and end - start > _FEWEST_SAMPLES_A_SECOND * duration:  # SpeechBrain counts samples
        ratio = (end - start) / duration
        rate = min(_RATES, key=lambda rate: abs(math.log(rate / ratio)))
        start, end = start / rate, end / rate
    if duration and abs(end - start - duration) > 0.1 + 0.02 * duration:
        return Row(number, fault=f"its duration is {duration:g} s, but it ends {end - start:g} s after its start")
    return row._replace(offset=start, duration=end - start)


def _seconds(fields: dict[str, Any], groups: tuple[str, ...], kind: str) -> float | None:
    """Also with a decimal comma, or as a clock shows them."""
    if not (written := str(fields.get(name := column(fields, groups, kind)) or "").strip()):
        return None
    try:
        parts = map(float, written.replace(",", ".").split(":", 2))
        seconds = functools.reduce(lambda sixties, part: 60 * sixties + part, parts)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e10:
        raise ValueError(f"its {kind} is {written[:40]!r}, not a number of seconds")
    return seconds / 1000 if name.endswith("ms") else seconds
