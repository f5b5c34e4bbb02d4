"""Holds the searches of a batch or a stream, launches their kernel, and reads hypotheses out of them."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctckit.beam.cpu.advance import advance_search
from ctckit.beam.cpu.history import trace
from ctckit.beam.language import Language
from ctckit.beam.records import BETWEEN_WORDS, ENTRY, FORK, PREFIX, SEARCH, SETTINGS
from ctckit.runtime import threads
from ctckit.runtime.arrays import View
from ctckit.runtime.cpu.hashing import SEED
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary

_UNSETTLED = 4096  # history entries between two collections; they fit the second-level cache
_NANOSECONDS_A_FRAME = 300
_NO_ENTRIES = np.zeros(0, np.int64)


class Setup:
    """What all of one decoder's searches share. It is never changed, so threads may share it."""

    def __init__(self, vocabulary: Vocabulary, language: Language, settings: dict[str, float], lm_state: int) -> None:
        self.vocabulary, self.language, self.settings = vocabulary, language, np.zeros((), SETTINGS)
        for name, value in settings.items():
            self.settings[name] = value
        self._recipe = vocabulary, language, settings, lm_state
        self.prunes = bool(settings["prune"])
        self.empty_prefix = prefix = np.zeros((), PREFIX)
        prefix["token"], prefix["digest"] = -1, SEED
        for name in ("after_blank", "in_label", "entering"):
            prefix[name]["previous"] = prefix[name]["entry"] = -1
            prefix[name]["total"] = prefix[name]["best"] = 0 if name == "after_blank" else -math.inf
        text = prefix["text"]
        text["spelling"], text["word"] = SEED, BETWEEN_WORDS
        text["lm_state"], text["hot_state"] = lm_state, settings["first_hot_state"]
        self.pool_size = 3 * int(settings["beam_size"]) + 8
        self.entries_a_frame = 4 * self.pool_size  # two labels and two forks a prefix, which leaves room to finish
        self.scratch_stride = max(len(vocabulary) + 1, _UNSETTLED + 2 * self.entries_a_frame)
        self.job = language.job() | {
            "settings": self.settings.ctypes.data,
            "classes": len(vocabulary),
            "pool_size": self.pool_size,
            "entries_a_frame": self.entries_a_frame,
            "unsettled_limit": _UNSETTLED,
            "scratch_stride": self.scratch_stride,
        }

    def __reduce__(self) -> tuple[type, tuple]:
        return Setup, self._recipe  # the job holds addresses, so a copy makes its own


Plan = Setup  # its name in released pickles, as `plan` is that of the attributes that hold it


class _Reading(NamedTuple):
    """A hypothesis that is not yet spelled out: a history, and the entries that follow it."""

    cost: float  # minus its score
    serial: int
    acoustic_score: float
    lm_score: float
    lm_state: int
    last_entry: int
    ending: np.ndarray


class Searches:
    def __init__(self, plan: Setup, sequences: int, frames: int) -> None:
        self.plan, self.searches = plan, np.zeros(sequences, SEARCH)
        self.searches["prefixes"], self.searches["bad_frame"] = 1, -1
        self.beams = np.empty((sequences, plan.pool_size), PREFIX)
        self.beams[:, 0] = plan.empty_prefix
        self.histories = np.empty(
            (sequences, min(8 * frames, _UNSETTLED + 2 * frames) + 2 * plan.entries_a_frame), ENTRY
        )

    def advance(self, scores: View, lengths: np.ndarray, finish: bool, first: int = 0) -> None:
        """`first` is the number of the first sequence, for errors."""
        sequences, searches = len(lengths), self.searches
        nanoseconds = scores.shape[0] * sequences * (_NANOSECONDS_A_FRAME + scores.shape[2])
        workers = min(threads.available(), sequences) if sequences > 1 else 1
        size = workers * self.plan.scratch_stride
        scratch = np.empty(2 * size)
        address = scratch.ctypes.data
        job = self.plan.job | {
            "scores": scores.address,
            "frame_stride": scores.strides[0],
            "sequence_stride": scores.strides[1],
            "lengths": lengths.ctypes.data,
            "finish": finish,
            "searches": searches.ctypes.data,
            "beams": self.beams.ctypes.data,
            "numbers": address,
            "candidates": address + 8 * size,
            "places": address + 12 * size,
        }
        searches["position"] = 0
        while True:
            job["histories"], job["history_size"] = self.histories.ctypes.data, self.histories.shape[1]
            advance_search.run(job, scores.dtype, sequences, workers, nanoseconds)
            if searches["position"].tolist() == lengths.tolist():
                return
            for sequence in np.flatnonzero(searches["bad_frame"] >= 0)[:1]:
                frame, searches["bad_frame"] = searches["bad_frame"][sequence], -1
                raise ValueError(
                    f"scores of sequence {first + sequence}: frame {frame} holds NaN or +inf, or only -inf"
                )
            grown = np.empty((sequences, 2 * self.histories.shape[1]), ENTRY)
            grown.view(np.uint8)[:, : self.histories[0].nbytes] = self.histories.view(np.uint8)
            self.histories = grown

    def hypotheses(self, sequence: int, count: int) -> list[tuple[Hypothesis, int]]:
        """The best of a finished search, each with the language model's last state."""
        found: dict[object, tuple[Hypothesis, int]] = {}
        history = self.histories[sequence]
        waiting, serials = self._beam(sequence), itertools.count(self.plan.pool_size)
        while waiting and len(found) < count:
            reading = heapq.heappop(waiting)
            own = self._trace(sequence, reading.last_entry)
            entries = whole = np.concatenate([own, reading.ending])
            tokens = history["token"][entries]
            entries = entries[tokens != FORK]
            ids = tokens[tokens != FORK].tolist()
            fields = [history[name][entries].tolist() for name in ("start", "end", "confidence")]
            words = self.plan.vocabulary._words(ids, *fields)
            text = " ".join([word.text for word in words])
            hypothesis = Hypothesis(
                text, tuple(ids), -reading.cost, reading.acoustic_score, reading.lm_score, tuple(words)
            )
            if (key := text if self.plan.prunes else hypothesis.ids) not in found:
                found[key] = hypothesis, reading.lm_state
                for other in _alternatives(history, reading, whole, len(own), serials) if len(found) < count else ():
                    heapq.heappush(waiting, other)
        return list(found.values())

    def _beam(self, sequence: int) -> list[_Reading]:
        """Best first, and so a heap."""
        beam = self.beams[sequence, : self.searches["prefixes"][sequence]]
        names = "final_score", "acoustic", "final_lm_score", "final_lm_state", "final_entry"
        rows = enumerate(zip(*[beam[name].tolist() for name in names], strict=True))
        return sorted(
            [_Reading._make([-row[0], serial, *row[1:], _NO_ENTRIES]) for serial, row in rows if row[0] > -math.inf]
        )

    def _trace(self, sequence: int, last: int) -> np.ndarray:
        path = np.empty(last + 2, np.int64)
        trace.run({"history": self.histories[sequence].ctypes.data, "last": last, "path": path.ctypes.data})
        return path[path[0] : 0 : -1]


def _alternatives(
    history: np.ndarray, reading: _Reading, entries: np.ndarray, own: int, serials: Iterator[int]
) -> Iterator[_Reading]:
    """What each fork among a reading's `own` first entries leads to. The later forks were its parent's to follow."""
    places = np.flatnonzero(history["token"][entries[:own]] == FORK)
    forks = history[["score", "acoustic", "lm_score", "start"]][entries[places]].tolist()
    for place, (score, acoustic, lm_score, last) in zip(places.tolist(), forks, strict=True):
        scores = reading.acoustic_score + acoustic, reading.lm_score + lm_score
        yield _Reading(reading.cost - score, next(serials), *scores, reading.lm_state, last, entries[place + 1 :])
