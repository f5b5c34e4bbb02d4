"""Transcribes with a transducer, in pieces that are cut at pauses and decoded each on its own.

Windows that overlap, as for CTC, do not suit it: with their frames joined, Parakeet TDT loses a third of the words of
a recording with many speakers, as its predictor takes a new speaker for the end. Its encoder can also fall silent
for a whole piece, above all one that begins within a word. So a piece in which much sound got no text is cut in two,
and read again.
"""

import dataclasses
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.nn.transducer_decoder import TransducerDecoder
from ctckit.recognizer.features.audio import Window
from ctckit.recognizer.models.pretrained import Pretrained
from ctckit.runtime.sizes import ceil_div
from ctckit.text.results import TimedReading, TokenTimes, Word

LONGEST_SECONDS = 30
_PAUSE_SECONDS = 0.4  # over which the level is averaged, so that a pause wins over a stop within a word
_SHORTEST_SPLIT_SECONDS = 4
_REACH_SECONDS = 0.5  # from a token, within which sound counts as read
_MOST_UNREAD_SECONDS = 0.8
_SPEECH_DECIBELS = 20  # speech is at most so far below the peaks
_NOISE_DECIBELS = 6  # and at least so far above the hum
_LEAST_GAIN = 5  # tokens that the halves must add; a model makes up a word or two for a short noise


class Piece(NamedTuple):
    """The best readings of a stretch of sound, with frames that count from the recording's start."""

    readings: list[TimedReading]
    end: int


class PieceReader:
    """Cuts recordings into pieces, and transcribes those. Its two methods are what a `Queue` takes."""

    def __init__(self, model: Pretrained, decoder: TransducerDecoder, nbest: int) -> None:
        self._model = model
        self._decoder = decoder
        self._nbest = nbest
        self._hop = model.input.frame_samples

    def cut(self, blocks: Iterable[np.ndarray]) -> Iterator[Window]:
        """Yields pieces that each end at the quietest place in the second half of `LONGEST_SECONDS`."""
        longest = self._frames(LONGEST_SECONDS)
        held = np.zeros(0, np.float32)
        start = 0
        for block in blocks:
            held = np.concatenate([held, block])
            while len(held) > (longest + self._frames(1)) * self._hop:
                size = self._quietest(held, longest // 2, longest)
                yield self._window(held[:size], start, is_last=False)
                held = held[size:]
                start += size
        yield self._window(held, start, is_last=True)

    def read(self, windows: list[Window]) -> list[Piece]:
        """Transcribes each window. One that leaves speech unread is read again in halves, which may take its place."""
        pieces = self._decoded(windows)
        doubtful = [index for index, window in enumerate(windows) if self._leaves_speech_unread(window, pieces[index])]
        if not doubtful:
            return pieces
        halves: list[Window] = []
        for index in doubtful:
            halves += self._halves(windows[index])
        read_halves = self.read(halves)
        for index, first, second in zip(doubtful, read_halves[::2], read_halves[1::2], strict=True):
            again = joined([first, second], self._nbest)
            if _token_count(again) >= _token_count(pieces[index]) + _LEAST_GAIN:
                pieces[index] = again
        return pieces

    def _window(self, samples: np.ndarray, start: int, is_last: bool) -> Window:
        return Window(samples, start, is_last, self._model.features(samples))

    def _decoded(self, windows: list[Window]) -> list[Piece]:
        """Transcribes each window once."""
        pieces = {}
        # All are encoded first, so that the host prepares each batch while a GPU works on the last.
        encoded = list(self._model.batches([window.features for window in windows]))
        for indices, frames, lengths in encoded:
            decoded = self._decoder._readings(frames.transpose(0, 1), lengths, self._nbest)
            for index, readings in zip(indices, decoded, strict=True):
                start = windows[index].start // self._hop
                end = start + ceil_div(len(windows[index].samples), self._hop)
                pieces[index] = Piece([_placed(reading, start, end) for reading in readings], end)
        return [pieces[index] for index in range(len(windows))]

    def _leaves_speech_unread(self, window: Window, piece: Piece) -> bool:
        """Says whether much sound that is as loud as speech lies far from every token."""
        if len(window.samples) < self._frames(_SHORTEST_SPLIT_SECONDS) * self._hop:
            return False
        is_written = np.zeros(len(window.samples) // self._hop + 1)
        token_frames = piece.readings[0].tokens.starts - window.start // self._hop
        is_written[token_frames] = 1
        reach = np.ones(2 * self._frames(_REACH_SECONDS) + 1)
        tokens_nearby = np.convolve(is_written, reach, "same")[:-1]
        is_unread = tokens_nearby == 0
        most_unread = self._frames(_MOST_UNREAD_SECONDS)
        if is_unread.sum() <= most_unread:
            return False
        levels = self._levels(window.samples)
        hum, peaks = np.percentile(levels, [5, 95])
        is_loud = levels > max(peaks - _SPEECH_DECIBELS, hum + _NOISE_DECIBELS)
        return bool((is_loud & is_unread).sum() > most_unread)

    def _halves(self, window: Window) -> tuple[Window, Window]:
        """Cuts a window in two, at the quietest place in its middle half."""
        frames = len(window.samples) // self._hop
        size = self._quietest(window.samples, frames // 4, frames - frames // 4)
        first = self._window(window.samples[:size], window.start, is_last=False)
        second = self._window(window.samples[size:], window.start + size, window.is_last)
        return first, second

    def _quietest(self, samples: np.ndarray, first_frame: int, end_frame: int) -> int:
        """Returns the sample at which the quietest of those frames begins."""
        span = self._frames(_PAUSE_SECONDS)
        levels = self._levels(samples[: (end_frame + span) * self._hop])
        smoothed = np.convolve(levels, np.ones(span), "same")
        quietest_frame = first_frame + int(smoothed[first_frame:end_frame].argmin())
        return quietest_frame * self._hop

    def _levels(self, samples: np.ndarray) -> np.ndarray:
        """Returns each whole frame's level, in decibels."""
        frames = samples[: len(samples) - len(samples) % self._hop].reshape(-1, self._hop)
        return 10 * np.log10(frames.var(1) + 1e-10)

    def _frames(self, seconds: float) -> int:
        return max(round(seconds * self._model.input.rate / self._hop), 1)


def _token_count(piece: Piece) -> int:
    return len(piece.readings[0].tokens.ids)


def _placed(reading: TimedReading, start: int, end: int) -> TimedReading:
    """Moves the tokens to a piece's place. A duration may reach past its end, and so may the padding of a short one."""
    tokens = reading.tokens.later_by(start)
    tokens = tokens._replace(starts=tokens.starts.clip(max=end - 1), ends=tokens.ends.clip(max=end))
    words = reading.words
    if words:
        words = tuple(
            dataclasses.replace(word, start=min(word.start + start, end - 1), end=min(word.end + start, end))
            for word in words
        )
    return reading._replace(tokens=tokens, words=words)


class _Choice(NamedTuple):
    """One reading of each piece so far, as a chain from the last piece to the first."""

    score: float
    last: TimedReading | None = None
    earlier: "_Choice | None" = None


def joined(pieces: Sequence[Piece], nbest: int) -> Piece:
    """Returns the best readings of pieces that follow one another."""
    if len(pieces) == 1:
        return pieces[0]
    best = [_Choice(0)]
    for piece in pieces:
        longer = []
        for so_far in best:
            longer += [_Choice(so_far.score + reading.score, reading, so_far) for reading in piece.readings]
        best = heapq.nlargest(nbest, longer, key=lambda choice: choice.score)
    return Piece([_whole(choice) for choice in best], pieces[-1].end)


def _whole(choice: _Choice) -> TimedReading:
    """Joins the readings along a chain into one."""
    readings = []
    score = choice.score
    while choice.last is not None and choice.earlier is not None:
        readings.append(choice.last)
        choice = choice.earlier
    tokens = TokenTimes.joined([reading.tokens for reading in reversed(readings)])
    acoustic_score = sum(reading.acoustic_score for reading in readings)
    lm_score = sum(reading.lm_score for reading in readings)
    words: list[Word] = []
    for reading in reversed(readings):
        words += reading.words or ()
    return TimedReading(tokens, score, acoustic_score, lm_score, tuple(words) or None)
