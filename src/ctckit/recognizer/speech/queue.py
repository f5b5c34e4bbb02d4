"""Reads recordings on threads while the model works, and gives the model windows of many recordings at a time."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from ctckit.recognizer.features import audio
from ctckit.recognizer.features.audio import Window

Part = TypeVar("Part")  # what the model makes of one window
Listener = Callable[[float], object]  # is told what share of a recording has been read
Cutter = Callable[[Iterator[np.ndarray]], Iterator[Window]]

_READERS = 3  # more would only wait for the interpreter's lock
_USUAL_SECONDS = 10  # of a file, which sets how many are opened ahead
# So much sound, a round, is sorted into batches together.
_CPU_ROUND_SECONDS = 60
_GPU_ROUND_SECONDS = 1280
_FAILURES = ValueError, TypeError, OSError


class _Entry(NamedTuple):
    """A window and what became of it, or else the error at which its recording stops."""

    window: Window | None
    share: float = 1  # of its recording, up to its end
    part: Any = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.window is None or self.window.is_last


class _Reading(NamedTuple):
    """A recording whose next entries are on their way."""

    entries: Generator[_Entry, None, None]
    coming: Future[list[_Entry]]


class Queue(Generic[Part]):
    """Hands out the recordings' parts in order. It holds two rounds of sound at most, however long they are.

    On the threads, `cut` turns a recording's samples into windows with their features. Then `work` returns a part for
    each of several windows.
    """

    def __init__(
        self,
        clips: Iterable[audio.Clip],
        rate: int,
        device: torch.device,
        cut: Cutter,
        work: Callable[[list[Window]], list[Part]],
    ) -> None:
        self._clips = iter(clips)
        self._rate = rate
        self._cut = cut
        self._work = work
        round_seconds = _GPU_ROUND_SECONDS if device.type == "cuda" else _CPU_ROUND_SECONDS
        self._round_samples = round_seconds * rate
        self._most_open = round_seconds // _USUAL_SECONDS
        self._readers = ThreadPoolExecutor(_READERS, "ctckit-reader")
        self._reading: deque[_Reading] = deque()
        self._done: deque[_Entry] = deque()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        for reading in self._reading:
            reading.entries.close()

    def has_more(self) -> bool:
        self._open_more()
        return bool(self._done or self._reading)

    def next_recording(self, listener: Listener | None = None) -> list[Part]:
        """Returns a part for each window of the next recording. If it raises that one's error, the queue can go on."""
        parts = []
        errors = []
        while True:
            if not self._done:
                self._done.extend(self._worked(self._next_round()))
            entry = self._done.popleft()
            parts.append(entry.part)
            if entry.error is not None:
                errors.append(entry.error)
            if listener is not None:
                listener(entry.share)
            if entry.is_last:
                break
        if errors:
            raise errors[0]
        return parts

    def _next_round(self) -> list[_Entry]:
        """Waits for the next round of windows, and keeps the threads reading ahead."""
        entries: list[_Entry] = []
        samples = 0
        self._open_more()
        while self._reading and samples < self._round_samples:
            arrived = self._reading[0].coming.result()
            reading = self._reading.popleft()
            if not arrived[-1].is_last:
                coming = self._readers.submit(_take, reading.entries, self._round_samples)
                self._reading.appendleft(reading._replace(coming=coming))
            self._open_more()
            entries += arrived
            samples += sum(len(entry.window.samples) for entry in arrived if entry.window is not None)
        return entries

    def _open_more(self) -> None:
        """Has the threads start on more recordings, up to the first window of each."""
        while len(self._reading) < self._most_open:
            clip = next(self._clips, None)
            if clip is None:
                return
            entries = self._entries_of(clip)
            coming = self._readers.submit(_take, entries, samples=0)
            self._reading.append(_Reading(entries, coming))

    def _entries_of(self, clip: audio.Clip) -> Generator[_Entry, None, None]:
        """Yields an entry for each window of a recording. If it cannot be read, the last has the error."""
        try:
            with audio.opened(clip, self._rate) as (seconds, blocks):
                for window in self._cut(blocks):
                    if window.is_last:
                        break
                    end = (window.start + len(window.samples)) / self._rate
                    share = min(end / seconds, 1) if seconds else 0.0
                    yield _Entry(window, share)
            yield _Entry(window)  # once its file is closed
        except _FAILURES as error:
            yield _Entry(None, error=error)

    def _worked(self, entries: list[_Entry]) -> list[_Entry]:
        """Returns the entries with the model's part for each.

        If they fail together they are tried one at a time, so that an error goes to the recording that caused it.
        """
        windows = [entry.window for entry in entries if entry.window is not None]
        if len(windows) > 1:
            with contextlib.suppress(ValueError, torch.OutOfMemoryError):
                parts = iter(self._work(windows))
                return [entry if entry.window is None else entry._replace(part=next(parts)) for entry in entries]
        return [self._worked_alone(entry) for entry in entries]

    def _worked_alone(self, entry: _Entry) -> _Entry:
        if entry.window is None:
            return entry
        try:
            (part,) = self._work([entry.window])
            return entry._replace(part=part)
        except ValueError as error:
            return entry._replace(error=error)


def _take(entries: Iterator[_Entry], samples: int) -> list[_Entry]:
    """Returns the next entries, until they hold more than so many samples."""
    taken = []
    for entry in entries:
        taken.append(entry)
        if entry.window is None or entry.window.is_last:
            break
        samples -= len(entry.window.samples)
        if samples < 0:
            break
    return taken
