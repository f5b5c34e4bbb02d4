"""Reads sound as one channel at a model's rate, a block at a time, and turns it into log-mel columns."""

import contextlib
import functools
import io
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ctckit.recognizer.features.images import with_margins
from ctckit.runtime.arrays import is_tensor
from ctckit.runtime.extras import needs_extra

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au")
LONGEST_HOURS = 24
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
MEL_RATE, MEL_HOP = 16_000, 128  # a frame is then 32 ms, which fits fast speech letter by letter
_MEL_WINDOW, _MEL_TRANSFORM = 400, 512
_DECIBELS = 70  # from the loudest level down to what counts as silence
_BLOCK_SAMPLES = 1 << 18
_TAG_BYTES = 4096  # that may follow the sound
_UNKNOWN_SIZE = 0x7FFF0000  # from here on, what a WAV that was written to a pipe gives as its size


class Clip(NamedTuple):
    """A path, a file's bytes, or samples `(N,)` or `(N, channels)` at `rate`. Times are in seconds."""

    source: Any
    rate: int | None = None
    offset: float = 0
    duration: float | None = None


@contextlib.contextmanager
def opened(clip: Clip, rate: int) -> Iterator[tuple[float, Iterator[np.ndarray]]]:
    """The clip's length in seconds, and its blocks of float32 samples at `rate`."""
    source = clip.source.detach().cpu().float().numpy() if is_tensor(clip.source) else clip.source
    if isinstance(source, np.ndarray):
        samples, own_rate = _from_array(source), clip.rate or rate
        blocks = (samples[start : start + _BLOCK_SAMPLES] for start in range(0, len(samples), _BLOCK_SAMPLES))
        yield _checked_seconds(len(samples), own_rate), _resampled(blocks, own_rate, rate)
        return
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"an input must be a path or an array of samples, not {type(source).__name__}")
    with needs_extra("speech", "Reading sound"):
        import soundfile
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            sound = soundfile.SoundFile(file, closefd=False)
        except (soundfile.SoundFileError, TypeError):
            raise ValueError("not a WAV, FLAC, OGG or MP3 recording") from None
        with sound:
            try:
                start = min(round(clip.offset * sound.samplerate), sound.frames)
                wanted = sound.frames if clip.duration is None else round(clip.duration * sound.samplerate)
                seconds = _checked_seconds(count := min(wanted, sound.frames - start), sound.samplerate)
                if start:
                    sound.seek(start)
                sound.seekable = lambda: False  # or soundfile seeks after every read, which garbles an MP3 there
                yield (
                    seconds,
                    _resampled(_blocks(sound, count, file, start + count == sound.frames), sound.samplerate, rate),
                )
            except soundfile.SoundFileError as error:
                raise ValueError(f"the recording is damaged ({error})") from None


def read(clip: Clip, rate: int, longest_seconds: float = math.inf) -> np.ndarray:
    with opened(clip, rate) as (seconds, blocks):
        if seconds > longest_seconds:
            raise ValueError(f"the recording lasts {seconds:,.0f} s, over the limit of {longest_seconds:,} s")
        return np.concatenate(list(blocks))


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "if" or array.ndim not in (1, 2):
        raise ValueError(
            f"sound must be numbers shaped (samples,) or (samples, channels), not {array.dtype} {array.shape}"
        )
    samples = array.reshape(len(array), math.prod(array.shape[1:]))
    samples = samples.T if len(samples) < samples.shape[1] else samples  # torchaudio puts the channels first
    return samples.astype(np.float32) / np.iinfo(array.dtype).max if array.dtype.kind == "i" else samples


def _checked_seconds(samples: int, rate: int) -> float:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise ValueError(f"the sample rate is {rate} Hz, outside {LOWEST_RATE:,} to {HIGHEST_RATE:,}")
    if samples <= 0:
        raise ValueError("the recording is empty")
    if samples > LONGEST_HOURS * 3600 * rate:
        raise ValueError(
            f"the recording is over the limit of {LONGEST_HOURS} hours, or its header does not give its length"
        )
    return samples / rate


def _blocks(sound: Any, count: int, file: IO[bytes], is_to_the_end: bool) -> Iterator[np.ndarray]:
    """libsndfile reads what it can of a broken file without a word, so that is looked for here."""
    size, missing = max(_BLOCK_SAMPLES // sound.channels, 1), count
    while missing > 0 and len(block := sound.read(min(missing, size), "float32", always_2d=True)):
        missing -= len(block)
        yield block
    reached, length = file.tell(), file.seek(0, os.SEEK_END)
    if is_to_the_end and sound.format in ("MP3", "OGG") and length - reached > max(_TAG_BYTES, length // 50):
        raise ValueError(
            f"only its first {(count - missing) / sound.samplerate:.1f} s can be read, as with files that were joined, "
            "or an MP3 of varying bit rate with no header; convert it to FLAC or WAV"
        )
    claims = re.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)
    is_cut = (
        bool(claims and 1.01 * int(claims[2]) < int(claims[1]) < _UNKNOWN_SIZE) or "end-of-stream" in sound.extra_info
    )
    if (is_cut and is_to_the_end) or (
        missing > sound.samplerate // 10 and (sound.format != "MP3" or _states_length(file))
    ):
        raise ValueError("the recording is damaged: it stops before its end")


def _states_length(mp3: IO[bytes]) -> bool:
    """Without such a header, its length was only guessed from its size."""
    mp3.seek(0)
    if (start := mp3.read(10)).startswith(b"ID3"):
        mp3.seek(sum(byte << 7 * place for place, byte in enumerate(start[:5:-1])), os.SEEK_CUR)
    return bool(re.search(b"Xing|Info", mp3.read(64)))


def _resampled(blocks: Iterable[np.ndarray], own_rate: int, rate: int) -> Iterator[np.ndarray]:
    with needs_extra("speech", "Reading sound"):
        import soxr
    stream = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, 1)
    for block in blocks:
        samples = block.mean(1, np.float32)
        if not np.isfinite(samples).all():
            raise ValueError("the recording holds NaN or infinite samples")
        yield samples if stream is None else stream.resample_chunk(samples)
    nothing = np.zeros(0, np.float32)
    yield nothing if stream is None else stream.resample_chunk(nothing, last=True)


def windows(blocks: Iterable[np.ndarray], size: int, step: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Overlapping windows of `size` samples every `step`, and whether each is the last, which may be shorter."""
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > size:
            yield held[:size], False
            held = held[step:]
    yield held, True


def log_mel(samples: np.ndarray, bands: int) -> np.ndarray:
    """Columns as `images.line_columns` gives them, with silence as paper and the loudest level as 255."""
    padded = np.pad(samples, (_MEL_WINDOW // 2, _MEL_WINDOW // 2))
    pieces = np.lib.stride_tricks.sliding_window_view(padded, _MEL_WINDOW)[::MEL_HOP]
    taper, powers = np.hanning(_MEL_WINDOW).astype(np.float32), []
    for start in range(0, len(pieces), 4096):
        part = pieces[start : start + 4096]
        spectrum = np.fft.rfft((part - part.mean(1, keepdims=True)) * taper, _MEL_TRANSFORM)
        powers.append((spectrum.real**2 + spectrum.imag**2) @ _mel_filters(bands))
    levels = 10 * np.log10(np.concatenate(powers) + 1e-20)
    return with_margins(1 + (levels - max(levels.max(), -100)) / _DECIBELS)


@functools.cache
def _mel_filters(bands: int) -> np.ndarray:
    """Triangles that are evenly spaced in mels, as (frequencies, bands)."""
    mels = np.log1p(np.fft.rfftfreq(_MEL_TRANSFORM, 1 / MEL_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], bands + 2, retstep=True)
    return (1 - np.abs(mels[:, None] - centres[1:-1]) / spacing).clip(min=0).astype(np.float32)
