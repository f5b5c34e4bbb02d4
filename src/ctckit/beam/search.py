"""Holds the CTC searches of a batch or a stream, and launches their kernel."""

import math
from typing import Any

import numpy as np

from ctckit.beam import released
from ctckit.beam.batches import Batch, Found
from ctckit.beam.cpu.advance import advance_search
from ctckit.beam.language import Favoured, Language
from ctckit.beam.readings import Ends, Past, Reader, grown
from ctckit.beam.records import ENTRY, FINAL, PREFIX, SEARCH
from ctckit.beam.scoring import begin_texts, settings_record
from ctckit.runtime import threads
from ctckit.runtime.cpu.hashing import SEED
from ctckit.runtime.spares import Spares
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary

_UNSETTLED = 4096  # history entries between two collections; they fit the second-level cache
_NANOSECONDS_A_FRAME = 300
_WORK_ARRAYS = "beams", "histories", "finals"


class Setup:
    """What all of one decoder's searches share. It is never changed, so threads may share it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        language: Language,
        settings: dict[str, float],
        lm_state: int,
        allowed: np.ndarray | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.language = language
        self.lm_state = lm_state
        self.settings = settings_record(settings)
        self.reader = Reader(vocabulary, language.spelled, merges_spellings=bool(settings["prune"]))
        self._recipe = vocabulary, language, settings, lm_state, allowed
        self.empty_prefix = np.zeros(PREFIX.itemsize, np.uint8)
        prefix = self.empty_prefix.view(PREFIX)
        prefix["token"] = -1
        prefix["label"] = -1
        prefix["digest"] = SEED
        for name in ("after_blank", "in_label", "entering"):
            prefix[name]["previous"] = prefix[name]["entry"] = -1
            prefix[name]["total"] = prefix[name]["best"] = 0 if name == "after_blank" else -math.inf
        self.pool_size = 3 * int(settings["beam_size"]) + 8
        self.entries_a_frame = 5 * self.pool_size  # two labels a prefix of either beam, forks, and room to finish
        self.scratch_stride = max(len(vocabulary) + 1, _UNSETTLED + 2 * self.entries_a_frame)
        self.job = language.job() | {
            "settings": self.settings.ctypes.data,
            "classes": len(vocabulary),
            "allowed": 0 if allowed is None else allowed.ctypes.data,
            "pool_size": self.pool_size,
            "entries_a_frame": self.entries_a_frame,
            "unsettled_limit": _UNSETTLED,
            "scratch_stride": self.scratch_stride,
        }

    def __reduce__(self) -> tuple[type, tuple]:
        return Setup, self._recipe  # the job holds addresses, so a copy makes its own


# The names in released pickles, as `plan` is that of the attribute that holds a Setup.
Plan = Setup
_Past = Past


class Searches:
    """`first` is the number of the first sequence in its call."""

    def __init__(
        self, plan: Setup, sequences: int, frames: int, favoured: Favoured, first: int, spares: Spares
    ) -> None:
        self.plan = plan
        self.favoured = favoured
        self._first = first
        self.searches = np.zeros(sequences, SEARCH)
        self.searches["prefixes"] = 1
        self.searches["bad_frame"] = -1
        self.beams = spares.empty("beams", (sequences, plan.pool_size * (2 if favoured.lists else 1)), PREFIX)
        self.beams.view(np.uint8)[:, : PREFIX.itemsize] = plan.empty_prefix  # NumPy copies records field by field
        begin_texts(self.beams[:, 0]["text"], plan.lm_state, favoured, first)
        entries = min(8 * frames, _UNSETTLED + 2 * frames) + 2 * plan.entries_a_frame
        self.histories = spares.empty("histories", (sequences, entries), ENTRY)
        self.finals = spares.empty("finals", (sequences, plan.pool_size), FINAL)
        self._pasts: list[Past] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(released.searches_state(state))

    def give_back(self, spares: Spares) -> None:
        """Hands the work arrays in, once the hypotheses have been read."""
        for name in _WORK_ARRAYS:
            spares.keep(name, vars(self).pop(name))

    def advance(self, scores: Batch, finish: bool) -> None:
        sequences = len(scores.lengths)
        searches = self.searches
        lengths = scores.lengths
        nanoseconds = sum(lengths.tolist()) * (_NANOSECONDS_A_FRAME + len(self.plan.vocabulary))
        workers = min(threads.available(), sequences) if sequences > 1 else 1
        size = workers * self.plan.scratch_stride
        scratch = np.empty(2 * size)
        address, layout = scratch.ctypes.data, scores.layout.ctypes.data
        lists, rows = scores.shortlists, None
        if lists is not None:
            rows = np.full((workers, len(self.plan.vocabulary)), -np.inf, scores.dtype)
        job = self.plan.job | self.favoured.job()
        job |= {
            "scores": scores.address if rows is None else rows.ctypes.data,
            "summaries": lists.summaries.ctypes.data if lists else 0,
            "listed": lists.candidates.ctypes.data if lists else 0,
            "offsets": layout,
            "frame_strides": layout + scores.layout.strides[0],
            "lengths": layout + 2 * scores.layout.strides[0],
            "finals": self.finals.ctypes.data if finish else 0,
            "searches": searches.ctypes.data,
            "beams": self.beams.ctypes.data,
            "beam_stride": self.beams.shape[1],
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
                frame = searches["bad_frame"][sequence]
                searches["bad_frame"] = -1
                raise ValueError(
                    f"scores of sequence {self._first + sequence}: frame {frame} holds NaN or +inf, or only -inf"
                )
            self.histories = grown(self.histories)

    def hypotheses(self, count: int) -> list[list[Found]]:
        """Returns the best of each finished search."""
        return self.plan.reader.hypotheses(self._ends(), count)

    def best_so_far(self) -> Hypothesis | None:
        return self.plan.reader.best_so_far(self._ends(), self.searches["settled"][0], self._pasts)

    def _ends(self) -> Ends:
        return Ends(self.finals, self.searches["prefixes"] + self.searches["hopes"], self.histories)
