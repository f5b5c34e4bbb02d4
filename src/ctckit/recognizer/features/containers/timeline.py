"""Lays decoded frames out by their timestamps, as blocks of samples that follow one another.

FFmpeg's aresample filter could place them, but it does not say where it added silence.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

BLOCK_SAMPLES = 1 << 18
_JITTER_SECONDS = 0.05  # by which timestamps may stray from the count of samples, unless a frame is longer
_ROUNDING_SECONDS = 0.002
# A larger jump is a clock that was set anew.
_LONGEST_OVERLAP_SECONDS = 1
_LONGEST_GAP_SECONDS = 3600
_SMALLEST_TOLD_SECONDS = 0.1  # of a gap with no sign of damage; less is a clock's drift

# A frame's time if it has one, the frame, and whether something before it could not be decoded.
# It is a plain tuple, since a recording has up to a hundred a second.
TimedFrame = tuple[float | None, Any, bool]
_NO_FRAME: TimedFrame = None, None, False  # stands after the last


class Block(NamedTuple):
    """A stretch of decoded sound."""

    samples: np.ndarray  # float32, (samples, channels)
    rate: int


class Timeline:
    """Gives out the sound between `start` and `end`, in seconds."""

    def __init__(self, start: float, end: float) -> None:
        self._start = start
        self._end = end
        self.seconds = 0.0  # up to which frames have been placed
        self.gaps: list[tuple[float, float]] = []  # the start and end of each
        self._given = start  # up to which sound has been given out
        self._run: Any = None  # a queue of like frames with no break between them, which ends at `seconds`
        self._form: tuple[int, int, str] | None = None  # their rate, channels and type

    @property
    def is_full(self) -> bool:
        return self.seconds >= self._end

    def place(self, frames: Iterable[TimedFrame], origin: float) -> Iterator[Block]:
        """Places one file's frames, whose times count from `origin`. The first may lie anywhere, as after a seek."""
        import av

        is_first = True
        for current, following in itertools.pairwise(itertools.chain(frames, [_NO_FRAME])):
            time, frame, follows_damage = current
            rate = frame.sample_rate
            seconds = frame.samples / rate
            jump = 0 if time is None else origin + time - self.seconds
            tolerance = _ROUNDING_SECONDS if is_first or follows_damage else max(_JITTER_SECONDS, 0.75 * seconds)
            if abs(jump) > tolerance:
                next_time, _, _ = following
                if next_time is not None:
                    jump = _agreed(jump, origin + next_time - seconds - self.seconds)
                if is_first or -_LONGEST_OVERLAP_SECONDS < jump < _LONGEST_GAP_SECONDS:
                    is_told = follows_damage or (not is_first and jump >= _SMALLEST_TOLD_SECONDS)
                    yield from self._move(jump, is_told)
                else:
                    origin -= jump

            channels = frame.layout.nb_channels
            form = rate, channels, frame.format.name
            if form != self._form:
                yield from self._flushed()
                self._run = av.AudioFifo()
                self._form = form
            frame.pts = None  # or the queue would check it
            self._run.write(frame)
            self.seconds += seconds
            is_first = False
            if self.is_full:
                break
            if self._run.samples * channels >= BLOCK_SAMPLES:
                yield from self._flushed()
        yield from self._flushed()

    def _move(self, jump: float, is_told: bool) -> Iterator[Block]:
        """Moves on by `jump` seconds. With `is_told`, what is passed over is noted as a gap."""
        yield from self._flushed()
        start = max(self.seconds, self._start)
        end = min(self.seconds + jump, self._end)
        if is_told and start < end:
            if self.gaps:
                last_start, last_end = self.gaps[-1]
                if start - last_end < _SMALLEST_TOLD_SECONDS:  # then they are told as one
                    self.gaps.pop()
                    start = last_start
            self.gaps.append((start, end))
        self.seconds += jump

    def _flushed(self) -> Iterator[Block]:
        """Yields silence up to the run's start, and then what of the run has not been given out yet."""
        if self._form is None or not self._run.samples:
            return
        rate, _, _ = self._form
        samples = _samples(self._run.read())
        # `first` and `wanted` count samples from the last that was given out.
        first = round((self.seconds - self._given) * rate) - len(samples)
        wanted = first + len(samples) if self.seconds <= self._end else round((self._end - self._given) * rate)
        silent = min(first, wanted)
        for done in range(0, silent, BLOCK_SAMPLES):
            count = min(silent - done, BLOCK_SAMPLES)
            yield Block(np.zeros((count, samples.shape[1]), np.float32), rate)
        if wanted > max(first, 0):
            yield Block(samples[max(-first, 0) : wanted - first], rate)
        self._given += max(wanted, 0) / rate


def _agreed(jump: float, next_jump: float) -> float:
    """Returns as much of a jump as the next frame bears out. One wrong timestamp then moves nothing."""
    return min(jump, next_jump, key=abs) if jump * next_jump > 0 else 0


def _samples(frame: Any) -> np.ndarray:
    """Returns a frame as `(samples, channels)` float32, from -1 to 1."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    scaled = values * np.float32(2.0 ** (1 - 8 * values.itemsize))
    if values.dtype.kind == "u":
        scaled = scaled - 1
    return scaled.astype(np.float32, copy=False)
