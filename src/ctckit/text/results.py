"""What decoders and recognisers return."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Protocol

import numpy as np

from ctckit.runtime.arrays import Array, is_opencl
from ctckit.runtime.checks import on_host


@dataclass(frozen=True, eq=False)
class Tokens:
    """Decoded labels with their frames, on the device of the scores. For one sequence the B axis is dropped.

    Attributes:
        ids: `(B, T)` int64 classes, left-aligned and padded with -1.
        lengths: `(B,)` int64 counts; -1 for a sequence whose length, on the GPU, was out of range.
        starts: `(B, T)` int64 first frames, padded with -1.
        ends: `(B, T)` int64 frames just past each token, padded with -1.
        confidences: `(B, T)` mean probabilities over each token's frames, padded with 0; None unless asked for.
    """

    ids: Array
    lengths: Array
    starts: Array
    ends: Array
    confidences: Array | None = None

    def tolist(self) -> list:
        """Returns each sequence's ids without the padding; for one sequence, its ids."""
        return self.unpadded(self.ids)

    def unpadded(self, field: Array) -> list:
        """Returns any of the `(B, T)` fields as lists, without the padding."""
        lengths = on_host("lengths", self.lengths).tolist()
        field = on_host("field", field) if is_opencl(field) else field
        if isinstance(lengths, int):
            return field[: max(lengths, 0)].tolist()
        rows = field[:, : max([0, *lengths])].tolist()
        return [row[: max(length, 0)] for row, length in zip(rows, lengths, strict=True)]


class TokenTimes(NamedTuple):
    """One sequence's labels with their frames and confidences, on the host and without padding."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    confidences: np.ndarray

    @classmethod
    def of_rows(
        cls, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, confidences: np.ndarray, counts: Sequence[int]
    ) -> "list[TokenTimes]":
        """Cuts the padding off each row of a batch."""
        return [
            cls(ids[row, :count], starts[row, :count], ends[row, :count], confidences[row, :count])
            for row, count in enumerate(counts)
        ]

    @classmethod
    def joined(cls, parts: "Sequence[TokenTimes]") -> "TokenTimes":
        """Returns the parts end to end. There may be none."""
        no_integers = np.zeros(0, np.int64)
        nothing = cls(no_integers, no_integers, no_integers, np.zeros(0, np.float32))
        return cls(*[np.concatenate(field) for field in zip(nothing, *parts, strict=True)])

    def later_by(self, frames: int) -> "TokenTimes":
        return self._replace(starts=self.starts + frames, ends=self.ends + frames)


class TimedReading(NamedTuple):
    """A `Hypothesis` that is not yet spelled out."""

    tokens: TokenTimes
    score: float
    acoustic_score: float
    lm_score: float = 0.0
    words: "tuple[Word, ...] | None" = None  # if they are a lexicon's, and not what the tokens write


@dataclass(frozen=True, eq=False)
class Alignment:
    """Best paths, on the device of the scores. For one sequence the B axis is dropped.

    Attributes:
        path: `(B, T)` int64, each frame's class, padded with -1.
        scores: `(B,)` log probabilities of those paths; `-inf` for a sequence that cannot be aligned.
        tokens: Each label with its frames and confidence; length -1 for such a sequence.
    """

    path: Array
    scores: Array
    tokens: Tokens


@dataclass(frozen=True)
class Word:
    """A word and its frames, the end exclusive. `confidence` is the mean of its tokens', if they have any."""

    text: str
    start: int
    end: int
    confidence: float | None = None
    wildcard: bool = False


@dataclass(frozen=True)
class Segment:
    """Where a line of a transcript is spoken, in frames, the end exclusive.

    Attributes:
        score: The mean log-probability of a frame over the line's worst stretch, so 0 is best.
        spoken: If false, the line was not found. It then has no frames and no words, and its score is `-inf`.
    """

    text: str
    start: int
    end: int
    score: float
    spoken: bool
    words: tuple[Word, ...]


def timed_words(
    groups: list[tuple[str, list[int]]], starts: list[int], ends: list[int], confidences: list[float] | None = None
) -> list[Word]:
    """Makes words from each one's text, the positions of its tokens, and those tokens' frames."""
    words = []
    for text, positions in groups:
        confidence = sum([confidences[position] for position in positions]) / len(positions) if confidences else None
        words.append(Word(text, starts[positions[0]], ends[positions[-1]], confidence))
    return words


class Spelling(Protocol):
    """Works out the fields of a `Hypothesis` that most callers never read."""

    def ids(self) -> tuple[int, ...]: ...

    def words(self) -> tuple[Word, ...]: ...


class _OnDemand:
    """A field that a hypothesis's spelling gives when it is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, _class: type) -> object:
        if owner is None:
            return self
        known = vars(owner)
        if self._name not in known:
            known[self._name] = getattr(known["_spelling"], self._name)()
        return known[self._name]

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._name] = value


@dataclass(frozen=True)
class Hypothesis:
    """One reading of an input. Scores are natural logarithms; `acoustic_score` sums over all alignments."""

    text: str
    ids: tuple[int, ...]
    score: float
    acoustic_score: float
    lm_score: float
    words: tuple[Word, ...]

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def _of_spelling(
        cls, text: str, score: float, acoustic_score: float, lm_score: float, spelling: Spelling
    ) -> "Hypothesis":
        self = object.__new__(cls)
        vars(self).update(text=text, score=score, acoustic_score=acoustic_score, lm_score=lm_score, _spelling=spelling)
        return self


# Listing the ids and timing the words take longer than a search on many threads, and most callers want only the text.
Hypothesis.ids = _OnDemand("ids")  # type: ignore[assignment]
Hypothesis.words = _OnDemand("words")  # type: ignore[assignment]
