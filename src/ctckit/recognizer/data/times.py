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
_COLUMNS = {
    stem + unit: (role, scale) for role in _STEMS for stem in _STEMS[role].split() for unit, scale in _UNITS.items()
}
_COLUMNS["length"] = "duration", 1
_LOOKS_LIKE_A_TIME = re.compile(
    r"^(?:from|to|until|t[012]|[tx]m(?:in|ax))(?:time|ms|s|sec)?$|(?:start|begin|onset|offset|finish)"
    r"|^(?:seg|segment|utt|clip|time|audio|t)?(?:end|stop)"
)
_NUMBER = re.compile(r"\d[\d.,:]*")
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_FEWEST_SAMPLES_A_SECOND = 100
_RATES = 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000


class AmbiguityError(Exception):
    pass


class Part(NamedTuple):
    """In seconds. With no offset it is the whole recording, and with no duration all the rest."""

    offset: float | None = None
    duration: float | None = None


def is_time_column(name: str) -> bool:
    return name in _COLUMNS


def decimal_marks(entries: Iterable[dict[str, Any]], separator: str) -> tuple[str, str]:
    """Returns the marks that can be taken for decimal ones before three digits: in seconds, and in milliseconds."""
    values = [str(value).strip() for entry in entries for name, value in entry.items() if name in _COLUMNS]
    plain = "".join(
        value for value in values if not _LIKE_THOUSANDS.fullmatch(value) and len(re.findall("[.,]", value)) == 1
    )
    shown = "".join(mark for mark in ".," if mark in plain)
    return shown + "." + "," * (separator == ";"), shown


def part_of(fields: dict[str, Any], marks: tuple[str, str]) -> Part:
    """Raises ValueError if this entry's times are wrong, and AmbiguityError if the list's are unclear."""
    columns, unknown = _columns(tuple(fields))
    unknown = [name for name in unknown if _NUMBER.fullmatch(str(fields[name]).strip())]
    is_closed = "start" in columns and len(columns) > 1
    for name in unknown:
        if name == "onset" and "offset" in fields:
            raise AmbiguityError("beside 'onset', 'offset' could be the end; name them start and end")
        if not is_closed and (_LOOKS_LIKE_A_TIME.search(name) or columns.keys() == {"end"}):
            raise AmbiguityError(
                f"{name!r} may be a time; name a part's columns start and end, in seconds, or remove it"
            )
    if unknown and columns.keys() == {"start"} and "offset" not in fields:
        raise AmbiguityError(f"it has a start but no end, unless that is {unknown[0]!r}; add a column named end")

    start, end = (_agreed(fields, columns.get(role, []), role, marks) for role in ("start", "end"))
    if start is None and end is None:  # then a duration only describes the whole file
        return Part()
    if start is None and "start" in columns:
        raise ValueError("it has an end, but its start is empty")
    durations = [name for name in columns.get("duration", []) if name != "length"] or columns.get("duration", [])
    start = start or 0
    duration = _agreed(fields, durations, "duration", marks)
    if end is None:
        return Part(start, duration)
    if end <= start:
        raise ValueError(f"it ends at {end:g}, which is not after its start at {start:g}")
    if duration and end - start > _FEWEST_SAMPLES_A_SECOND * duration:  # SpeechBrain counts samples
        ratio = (end - start) / duration
        rate = min(_RATES, key=lambda rate: abs(math.log(rate / ratio)))
        start = start / rate
        end = end / rate
    if duration and abs(end - start - duration) > 0.1 + 0.02 * duration:
        raise ValueError(f"its duration is {duration:g} s, but it ends {end - start:g} s after its start")
    return Part(start, end - start)


@functools.lru_cache(256)  # asked for at every row
def _columns(names: tuple[str, ...]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the names that have each role, and the others."""
    columns: dict[str, list[str]] = {}
    for name in filter(_COLUMNS.__contains__, names):
        columns.setdefault(_COLUMNS[name][0], []).append(name)
    return columns, [name for name in names if name not in _COLUMNS]


def _agreed(fields: dict[str, Any], names: list[str], role: str, marks: tuple[str, str]) -> float | None:
    written = {name: "" if fields[name] is None else str(fields[name]).strip() for name in names}
    times = {name: _seconds(name, text, role, marks) for name, text in written.items() if text}
    if times and max(times.values()) - min(times.values()) > 0.01:
        first, second = sorted(times, key=times.__getitem__)[:: len(times) - 1]
        raise AmbiguityError(f"both {first!r} and {second!r} could be the {role}; rename one")
    return next(iter(times.values()), None)


def _seconds(name: str, written: str, role: str, marks: tuple[str, str]) -> float:
    """Reads seconds, also with a decimal comma or as a clock shows them."""
    scale = _COLUMNS[name][1]
    match = _LIKE_THOUSANDS.fullmatch(written)
    if match and match[1] not in marks[scale != 1]:
        readings = f"{written.replace(match[1], '')} or {float(written.replace(',', '.')):g}"
        raise AmbiguityError(f"{written!r} in the column {name!r} could be {readings}; write it so")
    try:
        parts = map(float, written.replace(",", ".").split(":", 2))
        seconds = functools.reduce(lambda sixties, part: 60 * sixties + part, parts)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e10:
        raise ValueError(f"its {role} is {written[:40]!r}, not a number of seconds")
    return seconds if ":" in written else seconds * scale
