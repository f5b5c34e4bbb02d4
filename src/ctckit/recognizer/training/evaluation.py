"""Scores a recogniser on a data set, a batch at a time."""

import functools
import heapq
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from ctckit.recognizer.data.lines import Lines
from ctckit.recognizer.data.preparing import batches_by_size
from ctckit.recognizer.features.inputs import Waveform
from ctckit.recognizer.readings import Decoder
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.training.cluster import Cluster
from ctckit.text.error_rates import ErrorRates, error_rates, rates_of
from ctckit.text.unicode import normalize_text

_BYTES_AT_ONCE = 2 << 20
_SOUND_BYTES_AT_ONCE = 128 << 20
MOST_SCORE_BYTES = 4 << 30


class Misreading(NamedTuple):
    """A line that was read wrongly, with its number of character errors."""

    errors: int
    name: str
    reference: str
    hypothesis: str


class Confusion(NamedTuple):
    """A character that was written, what it was read as, and how often. Either may be nothing."""

    reference: str
    hypothesis: str
    times: int


@dataclass
class Tally:
    """The errors in the lines that have been read so far."""

    listed: int  # how many confusions and worst lines to report
    lines: int = 0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(4, np.int64))  # the arguments of `rates_of`
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # by what was written and what was read
    worst: list[Misreading] = field(default_factory=list)

    @property
    def rates(self) -> ErrorRates:
        return rates_of(*self.counts.tolist())

    def commonest(self) -> list[Confusion]:
        ranked = [Confusion(written, read, times) for (written, read), times in self.confusions.items()]
        ranked.sort(key=lambda confusion: (-confusion.times, confusion.reference, confusion.hypothesis))
        return ranked[: self.listed]

    def add(self, name: str, reference: str, hypothesis: str) -> None:
        """Counts one line."""
        rates = error_rates(reference, hypothesis)
        self.lines += 1
        self.counts += [rates.character_errors, rates.characters, rates.word_errors, rates.words]
        for edit in Levenshtein.editops(reference, hypothesis):
            written = "" if edit.tag == "insert" else reference[edit.src_pos]
            read = "" if edit.tag == "delete" else hypothesis[edit.dest_pos]
            self.confusions[written, read] += 1
        if rates.character_errors:
            misreading = Misreading(rates.character_errors, name, reference, hypothesis)
            self.worst = heapq.nlargest(self.listed, [*self.worst, misreading])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            listed=self.listed,
            lines=self.lines + other.lines,
            counts=self.counts + other.counts,
            confusions=self.confusions + other.confusions,
            worst=heapq.nlargest(self.listed, self.worst + other.worst),
        )


def evaluate(
    recognizer: Recognizer,
    lines: Lines,
    cluster: Cluster,
    decoder: Decoder | None = None,
    listed: int = 0,
    loosely: bool = False,
    listener: Callable[[float], None] = lambda fraction: None,
    nbest: int = 1,
) -> Tally:
    """Returns the tally of every process's `lines`. `loosely` passes over letter case and punctuation.

    Of `nbest` readings, the one with the fewest word errors counts.
    """
    tally = Tally(listed)
    compared = _loose if loosely else normalize_text
    by_width = lines.only(np.argsort(lines.index["width"], kind="stable"))
    fills_a_gpu = isinstance(lines.kind, Waveform) and recognizer.device.type != "cpu"
    at_once = _SOUND_BYTES_AT_ONCE if fills_a_gpu else _BYTES_AT_ONCE
    for batch in batches_by_size(by_width, lambda line: line.columns.nbytes, at_once):
        readings = recognizer._read_several([line.columns for line in batch], decoder, nbest)
        for line, hypotheses in zip(batch, readings, strict=True):
            reference = compared(line.text)
            texts = [compared(hypothesis.text) for hypothesis in hypotheses]
            tally.add(line.name, reference, _nearest_in_words(reference, texts))
        listener(tally.lines / len(lines))
    return functools.reduce(Tally.__add__, cluster.gather(tally))


def _nearest_in_words(reference: str, texts: list[str]) -> str:
    words = reference.split()
    return min(texts, key=lambda text: Levenshtein.distance(words, text.split()))


def scores_and_texts(
    recognizer: Recognizer, lines: Lines, listener: Callable[[float], None]
) -> tuple[list[np.ndarray], list[str]]:
    """Returns all lines' logits, on the host, and their transcripts."""
    scores = list[np.ndarray]()
    texts = list[str]()
    size = 0
    for batch in batches_by_size(lines, lambda line: line.columns.nbytes, _BYTES_AT_ONCE):
        for indices, logits, frames in recognizer._batches([line.columns for line in batch]):
            values = logits.float().cpu().numpy()
            scores += [values[:length, column] for column, length in enumerate(frames.tolist())]
            texts += [batch[index].text for index in indices]
            size += values.nbytes
            if size > MOST_SCORE_BYTES:
                raise ValueError(f"the scores are over the limit of {MOST_SCORE_BYTES >> 30} GB; tune on fewer lines")
        listener(len(texts) / len(lines))
    return scores, texts


def _loose(text: str) -> str:
    """Returns the text in small letters and without punctuation, but for apostrophes inside words."""
    letters = []
    for letter in text.replace("’", "'"):
        is_punctuation = unicodedata.category(letter).startswith("P") and letter != "'"
        letters.append(" " if is_punctuation else letter)
    words = "".join(letters).casefold().split()
    return normalize_text(" ".join(word.strip("'") for word in words))
