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
from ctckit.recognizer.recognizer import Decoder, Recognizer
from ctckit.recognizer.training.cluster import Cluster
from ctckit.text.error_rates import ErrorRates, error_rates, rates_of
from ctckit.text.unicode import normalize_text

_BYTES_AT_ONCE = 2 << 20
_SOUND_BYTES_AT_ONCE = 128 << 20
MOST_SCORE_BYTES = 4 << 30


class Misreading(NamedTuple):
    errors: int
    name: str
    reference: str
    hypothesis: str


@dataclass
class Tally:
    """`counts` are those of `ErrorRates`. A confusion is what was written and what was read; either may be nothing."""

    listed: int
    lines: int = 0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(4, np.int64))
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    worst: list[Misreading] = field(default_factory=list)

    @property
    def rates(self) -> ErrorRates:
        return rates_of(*self.counts.tolist())

    def commonest(self) -> list[tuple[str, str, int]]:
        ranked = sorted(self.confusions.items(), key=lambda item: (-item[1], item[0]))
        return [(*pair, count) for pair, count in ranked[: self.listed]]

    def add(self, name: str, reference: str, hypothesis: str) -> None:
        own = error_rates(reference, hypothesis)
        self.lines += 1
        self.counts += [own.character_errors, own.characters, own.word_errors, own.words]
        for edit in Levenshtein.editops(reference, hypothesis):
            written = "" if edit.tag == "insert" else reference[edit.src_pos]
            self.confusions[written, "" if edit.tag == "delete" else hypothesis[edit.dest_pos]] += 1
        if own.character_errors:
            self.worst = heapq.nlargest(
                self.listed, [*self.worst, Misreading(own.character_errors, name, reference, hypothesis)]
            )

    def __add__(self, other: "Tally") -> "Tally":
        worst = heapq.nlargest(self.listed, self.worst + other.worst)
        return Tally(
            self.listed, self.lines + other.lines, self.counts + other.counts, self.confusions + other.confusions, worst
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
        for line, found in zip(batch, readings, strict=True):
            text = compared(line.text)
            texts = [compared(each.text) for each in found]
            tally.add(line.name, text, min(texts, key=lambda each: Levenshtein.distance(text.split(), each.split())))
        listener(tally.lines / len(lines))
    return functools.reduce(Tally.__add__, cluster.gather(tally))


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
            lengths = [None] if frames is None else frames.tolist()
            scores += [values[:length, column] for column, length in enumerate(lengths)]
            texts += [batch[index].text for index in indices]
            size = size + values.nbytes
            if size > MOST_SCORE_BYTES:
                raise ValueError(f"the scores are over the limit of {MOST_SCORE_BYTES >> 30} GB; tune on fewer lines")
        listener(len(texts) / len(lines))
    return scores, texts


def _loose(text: str) -> str:
    letters = (
        " " if unicodedata.category(letter)[0] == "P" and letter != "'" else letter for letter in text.replace("’", "'")
    )
    return normalize_text(" ".join(word.strip("'") for word in "".join(letters).casefold().split()))
