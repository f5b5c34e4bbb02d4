"""Which part of a recording a list's entry names. What could mean two things is refused."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_UNITS = {"": 1, "s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "msec": 1e-3, "milliseconds": 1e-3}
_STEMS = {
    "start": "offset start starttime begin begintime",
    "end": "end endtime stop stoptime",
    "duration": "duration",
}
_LOOKS_LIKE_A_TIME = re.compile(
    r"^(?:from|to|until|t[012]|[tx]m(?:in|ax))(?:time|ms|s|sec)?$|(?:start|begin|onset|offset|finish)"
    r"|^(?:seg|segment|utt|clip|time|audio|t)?(?:end|stop)"
)
_NUMBER = re.compile(r"\d[\d.,:]*")
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_FEWEST_SAMPLES_A_SECOND = 100
_RATES = 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000


class AmbiguityError(Exception):
    """A whole list can be read in two ways. A ValueError would only skip one row."""


class DecimalMarks(NamedTuple):
    """The marks that a list's times may have as decimal ones before three digits, where they could mark thousands."""

    in_seconds: str
    in_milliseconds: str


POINTS_ONLY = DecimalMarks(".", ".")


class _Column(NamedTuple):
    """What a list's column of times means."""

    role: str  # start, end or duration
    unit_seconds: float


def _known_columns() -> dict[str, _Column]:
    columns = {"length": _Column("duration", 1)}
    for role, stems in _STEMS.items():
        for stem in stems.split():
            for unit, seconds in _UNITS.items():
                columns[stem + unit] = _Column(role, seconds)
    return columns


_COLUMNS = _known_columns()


class Part(NamedTuple):
    """A part of a recording, in seconds. With no offset it is the whole, and with no duration all the rest."""

    offset: float | None = None
    duration: float | None = None


def is_time_column(name: str) -> bool:
    return name in _COLUMNS


def decimal_marks(entries: Iterable[dict[str, Any]], separator: str) -> DecimalMarks:
    """Returns the decimal marks of a table, as those of its times show them that can be read in only one way."""
    shown = ""
    for entry in entries:
        for name, value in entry.items():
            if name not in _COLUMNS:
                continue
            written = str(value).strip()
            marks = re.findall("[.,]", written)
            if len(marks) == 1 and marks[0] not in shown and not _LIKE_THOUSANDS.fullmatch(written):
                shown += marks[0]
    usual = ".," if separator == ";" else "."
    return DecimalMarks(in_seconds=shown + usual, in_milliseconds=shown)


def part_of(fields: dict[str, Any], marks: DecimalMarks) -> Part:
    """Returns the part of its recording that an entry names.

    Raises ValueError if this entry's times are wrong, and AmbiguityError if the list's are unclear.
    """
    columns, other_names = _columns_by_role(tuple(fields))
    _refuse_unknown_times(fields, columns, other_names)
    start = _agreed_time(fields, columns.get("start", []), "start", marks)
    end = _agreed_time(fields, columns.get("end", []), "end", marks)
    if start is None and end is None:  # then a duration only describes the whole file
        return Part()
    if start is None and "start" in columns:
        raise ValueError("it has an end, but its start is empty")
    start = start or 0
    duration_names = columns.get("duration", [])
    if len(duration_names) > 1:
        duration_names = [name for name in duration_names if name != "length"]
    duration = _agreed_time(fields, duration_names, "duration", marks)
    if end is None:
        return Part(start, duration)
    if end <= start:
        raise ValueError(f"it ends at {end:g}, which is not after its start at {start:g}")
    if duration and end - start > _FEWEST_SAMPLES_A_SECOND * duration:  # SpeechBrain counts samples
        ratio = (end - start) / duration
        rate = min(_RATES, key=lambda rate: abs(math.log(rate / ratio)))
        start /= rate
        end /= rate
    if duration and abs(end - start - duration) > 0.1 + 0.02 * duration:
        raise ValueError(f"its duration is {duration:g} s, but it ends {end - start:g} s after its start")
    return Part(start, end - start)


def _refuse_unknown_times(fields: dict[str, Any], columns: dict[str, list[str]], other_names: list[str]) -> None:
    """Raises if a number in a column that we do not know may be where the part starts or ends."""
    numeric_names = [name for name in other_names if _NUMBER.fullmatch(str(fields[name]).strip())]
    has_both_ends = "start" in columns and len(columns) > 1
    for name in numeric_names:
        if name == "onset" and "offset" in fields:
            raise AmbiguityError("beside 'onset', 'offset' could be the end; name them start and end")
        if not has_both_ends and (_LOOKS_LIKE_A_TIME.search(name) or columns.keys() == {"end"}):
            raise AmbiguityError(
                f"{name!r} may be a time; name a part's columns start and end, in seconds, or remove it"
            )
    if numeric_names and columns.keys() == {"start"} and "offset" not in fields:
        raise AmbiguityError(f"it has a start but no end, unless that is {numeric_names[0]!r}; add a column named end")


@functools.lru_cache(256)  # asked for at every row
def _columns_by_role(names: tuple[str, ...]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the names that have each role, and the others."""
    columns: dict[str, list[str]] = {}
    other_names = []
    for name in names:
        if name in _COLUMNS:
            columns.setdefault(_COLUMNS[name].role, []).append(name)
        else:
            other_names.append(name)
    return columns, other_names


def _agreed_time(fields: dict[str, Any], names: list[str], role: str, marks: DecimalMarks) -> float | None:
    """Returns the time on which the columns of one role agree, or None if all are empty."""
    times = {}
    for name in names:
        written = "" if fields[name] is None else str(fields[name]).strip()
        if written:
            times[name] = _seconds(name, written, role, marks)
    if not times:
        return None
    if max(times.values()) - min(times.values()) > 0.01:
        earliest, *_, latest = sorted(times, key=lambda name: times[name])
        raise AmbiguityError(f"both {earliest!r} and {latest!r} could be the {role}; rename one")
    return next(iter(times.values()))


def _seconds(name: str, written: str, role: str, marks: DecimalMarks) -> float:
    """Reads a time in the column `name` as seconds. It may have a decimal comma, or be as a clock shows it."""
    unit_seconds = _COLUMNS[name].unit_seconds
    decimal = marks.in_seconds if unit_seconds == 1 else marks.in_milliseconds
    match = _LIKE_THOUSANDS.fullmatch(written)
    if match and match[1] not in decimal:
        as_thousands = written.replace(match[1], "")
        as_fraction = float(written.replace(",", "."))
        raise AmbiguityError(
            f"{written!r} in the column {name!r} could be {as_thousands} or {as_fraction:g}; write it so"
        )
    try:
        seconds = clock_seconds(written.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e10:
        raise ValueError(f"its {role} is {written[:40]!r}, not a number of seconds")
    return seconds if ":" in written else seconds * unit_seconds


def clock_seconds(clock: str) -> float:
    """Reads `1:02:03.5`, `2:03.5` or `3.5` as seconds."""
    first, *rest = clock.split(":", 2)
    seconds = float(first)
    for part in rest:
        seconds = 60 * seconds + float(part)
    return seconds
