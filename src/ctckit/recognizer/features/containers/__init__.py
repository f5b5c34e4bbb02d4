"""Decodes the sound of a file with FFmpeg, through PyAV.

There is one rule: samples lie where their timestamps put them. What is missing or cannot be decoded is silence, and a
warning says where. A file is refused only if it cannot be opened, or ends before the length that it states exactly.
"""

import contextlib
import io
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, Any

from ctckit.recognizer.features.containers.part import UNKNOWN, Part
from ctckit.recognizer.features.containers.timeline import Block, Timeline
from ctckit.recognizer.features.containers.view import FileView
from ctckit.runtime.files import require_binary

Source = str | os.PathLike[str] | bytes | IO[bytes]
_OVERSHOOT_SECONDS = 1  # by which a clip's end may lie past the recording's
_MOST_GAPS_LISTED = 5


@contextlib.contextmanager
def opened(source: Source, track: int | None = None) -> Iterator["Sound"]:
    """Opens the sound of a path, a file's bytes or an open file. `-` is standard input.

    A pipe is first copied to a temporary file, since some formats are read from their end.
    """
    with contextlib.ExitStack() as stack:
        file: Any = source
        if isinstance(source, bytes):
            file = io.BytesIO(source)
        elif isinstance(source, str | os.PathLike):
            is_stdin = os.fspath(source) == "-"
            file = stack.enter_context(open(0 if is_stdin else source, "rb", closefd=not is_stdin))
        else:
            require_binary(file)
        if not (hasattr(file, "seekable") and file.seekable()):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        path = os.fspath(source) if isinstance(source, str | os.PathLike) and os.path.isfile(source) else None
        sound = Sound(FileView(file, path), track)
        stack.callback(sound.close)
        yield sound


def holds_sound(path: os.PathLike[str]) -> bool:
    """Says whether a file would be read as a recording, whatever its name."""
    try:
        with open(path, "rb") as file, contextlib.closing(Part(FileView(file, os.fspath(path)), track=None)) as part:
            return next(part.frames(offset=0), None) is not None
    except (ValueError, OSError):
        return False


class Sound:
    """One track of a file, or of several files that were joined end to end."""

    def __init__(self, view: FileView, track: int | None) -> None:
        self._name = view.name or "a recording"
        self._track = track
        self._part = Part(view, track)
        self.gaps: list[tuple[float, float]] = []  # the start and end of what was read as silence
        self.seconds = self._part.seconds  # a guess in some formats, and 0 if unknown
        if track is None and len(self._part.tracks) > 1:
            listed = ", ".join(self._part.tracks)
            read = self._part.track
            self._warn(f"it has the sound tracks {listed}; track {read} is read, unless you choose another")

    def close(self) -> None:
        self._part.close()

    def blocks(self, offset: float, duration: float | None) -> Iterator[Block]:
        """Yields the sound without a break. Times count from the first sound, or from a video's first picture."""
        timeline = Timeline(offset, math.inf if duration is None else offset + duration)
        while True:
            part_start = timeline.seconds
            frames = self._part.frames(offset - part_start)
            yield from timeline.place(frames, part_start)
            if timeline.is_full:
                break
            for doubt in self._part.check_end(timeline.seconds - part_start):
                self._warn(doubt)
            if not self._open_next_part():
                _check_reached(timeline.seconds, offset, duration)
                break
        self.gaps = timeline.gaps
        if timeline.gaps:
            self._warn(_gap_warning(timeline.gaps))

    def _open_next_part(self) -> bool:
        """Goes on to the file that is joined to this one's end. Says whether there is one that can be read."""
        rest = self._part.joined_file()
        if rest is None:
            return False
        try:
            following = Part(rest, self._track)
        except ValueError:
            self._warn(f"another file seems to be joined to it at byte {rest.start:,}, but that is {UNKNOWN}")
            return False
        self._part.close()
        self._part = following
        return True

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._name}: {message}", stacklevel=1)


def _check_reached(seconds: float, offset: float, duration: float | None) -> None:
    """Raises if a recording of that many seconds ends before the clip that was asked for."""
    if offset > 0 and offset >= seconds:
        raise ValueError(f"the recording ends at {seconds:.1f} s, before the start at {offset:g} s")
    if duration is not None and offset + duration > seconds + _OVERSHOOT_SECONDS:
        raise ValueError(f"the recording ends at {seconds:.1f} s, before the end at {offset + duration:g} s")


def _gap_warning(gaps: list[tuple[float, float]]) -> str:
    places = [f"{end - start:.2f} s at {start // 60:.0f}:{start % 60:04.1f}" for start, end in gaps[:_MOST_GAPS_LISTED]]
    if len(gaps) > _MOST_GAPS_LISTED:
        total = sum(end - start for start, end in gaps)
        places.append(f"and more, {total:.1f} s in {len(gaps)} places in all")
    return f"sound that is missing or damaged is read as silence: {', '.join(places)}"
