"""Reads sound as one channel at a model's rate, a block at a time, and turns it into log-mel columns."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ctckit.recognizer.features import containers
from ctckit.recognizer.features.containers import timeline
from ctckit.recognizer.features.containers.timeline import Block
from ctckit.recognizer.features.images import with_margins
from ctckit.runtime import checks
from ctckit.runtime.arrays import is_tensor
from ctckit.runtime.extras import needs_extra

_SOUND_SUFFIXES = "wav wave bwf rf64 w64 flac ogg oga opus spx mp3 mp2 mpga aif aiff aifc au snd caf sph voc wv ape"
_SOUND_SUFFIXES += " m4a m4b aac ac3 eac3 wma amr awb 3ga mka weba"
_VIDEO_SUFFIXES = "webm mp4 m4v mov 3gp mkv avi ogv flv wmv asf mpg mpeg vob ts mts m2ts"
SUFFIXES = tuple(f".{suffix}" for suffix in f"{_SOUND_SUFFIXES} {_VIDEO_SUFFIXES}".split())
LONGEST_HOURS = 24
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000
MEL_RATE = 16_000
MEL_HOP = 128  # a frame is then 32 ms, which fits fast speech letter by letter
_MEL_WINDOW = 400
_MEL_TRANSFORM = 512
_OPPOSITE_CORRELATION = -0.3
_DECIBELS = 70  # from the loudest level down to what counts as silence


class Clip(NamedTuple):
    """A path, a file's bytes, an open file, or samples `(N,)` or `(N, channels)` at `rate`.

    Times are in seconds. `channel` and `track` count from 1; by default all channels of the main track are mixed.
    """

    source: Any
    rate: int | None = None
    offset: float = 0
    duration: float | None = None
    channel: int | None = None
    track: int | None = None
    gaps: list[tuple[float, float]] | None = None  # is given the start and end of each stretch whose sound is lost


class Window(NamedTuple):
    """A stretch of a recording, which begins at its sample `start`."""

    samples: np.ndarray
    start: int
    is_last: bool
    features: Any = None  # the samples as the model takes them, once they have been worked out


@contextlib.contextmanager
def opened(
    clip: Clip, rate: int, longest_seconds: float = 3600 * LONGEST_HOURS
) -> Iterator[tuple[float, Iterator[np.ndarray]]]:
    """Yields the clip's length in seconds, a guess or 0 in some formats, and its blocks of float32 at `rate`."""
    if clip.channel is not None:
        checks.count("channel", clip.channel)
    if clip.track is not None:
        checks.count("track", clip.track)
    source = clip.source.detach().cpu().float().numpy() if is_tensor(clip.source) else clip.source
    if isinstance(source, np.ndarray):
        if (clip.track or 1) > 1:
            raise ValueError(f"there is no track {clip.track} in an array of samples")
        samples = _from_array(source)
        source_rate = clip.rate or rate
        size = timeline.BLOCK_SAMPLES
        blocks = (Block(samples[start : start + size], source_rate) for start in range(0, len(samples), size))
        seconds = len(samples) / source_rate
        _check_length(seconds, longest_seconds)
        yield seconds, _resampled(blocks, clip.channel, rate, longest_seconds)
        return
    if not (isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read")):
        raise TypeError(f"an input must be a path, an open file or an array of samples, not {type(source).__name__}")
    with containers.opened(source, clip.track) as sound:
        seconds = max(sound.seconds - clip.offset, 0)
        if clip.duration is not None:
            seconds = min(seconds, clip.duration)
        yield seconds, _resampled(sound.blocks(clip.offset, clip.duration), clip.channel, rate, longest_seconds)
        if clip.gaps is not None:
            clip.gaps.extend(sound.gaps)


def read(clip: Clip, rate: int, longest_seconds: float = 3600 * LONGEST_HOURS) -> np.ndarray:
    """Returns the whole clip as one channel of float32 at `rate`."""
    with opened(clip, rate, longest_seconds) as (_, blocks):
        return np.concatenate(list(blocks))


def _from_array(array: np.ndarray) -> np.ndarray:
    """Returns an array of sound as `(samples, channels)`, with integers scaled to the range from -1 to 1."""
    if array.dtype.kind not in "if" or array.ndim not in (1, 2):
        raise ValueError(
            f"sound must be numbers shaped (samples,) or (samples, channels), not {array.dtype} {array.shape}"
        )
    samples = array.reshape(len(array), math.prod(array.shape[1:]))
    if 0 < len(samples) < samples.shape[1]:  # torchaudio puts the channels first
        samples = samples.T
    return samples.astype(np.float32) / np.iinfo(array.dtype).max if array.dtype.kind == "i" else samples


def _resampled(blocks: Iterable[Block], channel: int | None, rate: int, longest_seconds: float) -> Iterator[np.ndarray]:
    """Yields the blocks as one channel at `rate`. Their own rate may change on the way."""
    with needs_extra("speech", "Reading sound"):
        import soxr
    seconds = 0.0
    for source_rate, run in itertools.groupby(blocks, lambda block: block.rate):
        if not LOWEST_RATE <= source_rate <= HIGHEST_RATE:
            raise ValueError(f"the sample rate is {source_rate} Hz, outside {LOWEST_RATE:,} to {HIGHEST_RATE:,}")
        stream = None if source_rate == rate else soxr.ResampleStream(source_rate, rate, num_channels=1)
        for block in run:
            seconds += len(block.samples) / source_rate
            _check_length(seconds, longest_seconds)
            samples = _one_channel(block.samples, channel)
            if not np.isfinite(samples).all():
                raise ValueError("the recording holds NaN or infinite samples")
            yield samples if stream is None else stream.resample_chunk(samples)
        if stream is not None:
            yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
    if not seconds:
        raise ValueError("the recording is empty")


def _one_channel(samples: np.ndarray, channel: int | None) -> np.ndarray:
    """Returns that channel, or else the mean of all. One that is wired the other way round is first turned over."""
    channels = samples.shape[1]
    if channel is not None and channel > channels:
        raise ValueError(f"there is no channel {channel}; the recording has {channels}")
    if channel is not None or channels == 1:
        return np.ascontiguousarray(samples[:, (channel or 1) - 1], np.float32)
    with np.errstate(invalid="ignore", over="ignore"):  # NaN is refused later
        centred = np.ascontiguousarray(samples.T, np.float32)
        centred = centred - centred.mean(1, keepdims=True)
        powers = np.einsum("ct,ct->c", centred, centred)
        leader = int(np.argmax(powers >= powers.max() / 4))  # the first that is loud
        with_leader = np.einsum("ct,t->c", centred, centred[leader])
        is_opposite = with_leader < _OPPOSITE_CORRELATION * np.sqrt(powers) * np.sqrt(powers[leader])
        weights = np.where(is_opposite, -1 / channels, 1 / channels).astype(np.float32)
        return np.einsum("tc,c->t", samples.astype(np.float32, copy=False), weights)


def _check_length(seconds: float, longest: float) -> None:
    if seconds > longest:
        limit = f"{longest // 3600:.0f} hours" if longest > 3600 else f"{longest:,} s"
        raise ValueError(f"the recording is over the limit of {limit}")


def windows(blocks: Iterable[np.ndarray], size: int, step: int) -> Iterator[Window]:
    """Yields overlapping windows of `size` samples, one every `step`. The last may be shorter."""
    held = np.zeros(0, np.float32)
    start = 0
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > size:
            yield Window(held[:size], start, is_last=False)
            held = held[step:]
            start += step
    yield Window(held, start, is_last=True)


def log_mel(samples: np.ndarray, bands: int) -> np.ndarray:
    """Returns columns as `images.line_columns` does, with silence as paper and the loudest level as 255."""
    padded = np.pad(samples, (_MEL_WINDOW // 2, _MEL_WINDOW // 2))
    pieces = np.lib.stride_tricks.sliding_window_view(padded, _MEL_WINDOW)[::MEL_HOP]
    taper = np.hanning(_MEL_WINDOW).astype(np.float32)
    powers = []
    for start in range(0, len(pieces), 4096):
        part = pieces[start : start + 4096]
        centred = part - part.mean(1, keepdims=True)
        spectrum = np.fft.rfft(centred * taper, _MEL_TRANSFORM)
        powers.append((spectrum.real**2 + spectrum.imag**2) @ _mel_filters(bands))
    levels = 10 * np.log10(np.concatenate(powers) + 1e-20)
    loudest = max(levels.max(), -100)
    return with_margins(1 + (levels - loudest) / _DECIBELS)


@functools.cache
def _mel_filters(bands: int) -> np.ndarray:
    """Returns triangles that are evenly spaced in mels, as `(frequencies, bands)`."""
    mels = np.log1p(np.fft.rfftfreq(_MEL_TRANSFORM, 1 / MEL_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], bands + 2, retstep=True)
    distances = np.abs(mels[:, None] - centres[1:-1]) / spacing
    return (1 - distances).clip(min=0).astype(np.float32)
