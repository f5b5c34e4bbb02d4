"""Holds the CTC searches of a batch or a stream, and launches their kernel."""

import math

import numpy as np

from ctckit.beam.batches import Batch, Found
from ctckit.beam.cpu.advance import advance_search
from ctckit.beam.language import Favoured
from ctckit.beam.readings import Ends, Past, Reader, grown
from ctckit.beam.records import ENTRY, FINAL, PREFIX, SEARCH
from ctckit.beam.scoring import Scoring, assign_hotwords, begin_texts, settings_record
from ctckit.runtime import threads
from ctckit.runtime.arrays import addresses_of
from ctckit.runtime.cpu.hashing import SEED
from ctckit.runtime.spares import Spares
from ctckit.text.results import Hypothesis

_UNSETTLED = 4096  # history entries between two collections; they fit the second-level cache
_NANOSECONDS_A_FRAME = 300
_WORK_ARRAYS = "beams", "histories", "finals"


class Setup:
    """What all of one decoder's searches share. It is never changed, so threads may share it."""

    def __init__(self, scoring: Scoring) -> None:
        vocabulary = scoring.vocabulary
        language = scoring.language
        settings = scoring.settings
        self.scoring = scoring  # which keeps alive the tables whose addresses are in the job
        self.classes = len(vocabulary)
        self.settings = settings_record(settings)
        self.reader = Reader(vocabulary, language.spelled, merges_spellings=bool(settings["prune"]))
        self.empty_prefix = np.zeros(PREFIX.itemsize, np.uint8)
        prefix = self.empty_prefix.view(PREFIX)
        prefix["token"] = -1
        prefix["label"] = -1
        prefix["digest"] = SEED
        begin_texts(prefix["text"], scoring.first_lm_state)
        for name in ("after_blank", "in_label", "entering"):
            prefix[name]["previous"] = prefix[name]["entry"] = -1
            prefix[name]["total"] = prefix[name]["best"] = 0 if name == "after_blank" else -math.inf
        self.pool_size = 3 * int(settings["beam_size"]) + 8
        self.entries_a_frame = 5 * self.pool_size  # two labels a prefix of either beam, forks, and room to finish
        self.scratch_stride = max(len(vocabulary) + 1, _UNSETTLED + 2 * self.entries_a_frame)
        self.job = language.job() | {
            "settings": self.settings.ctypes.data,
            "classes": len(vocabulary),
            "allowed": 0 if scoring.allowed is None else scoring.allowed.ctypes.data,
            "pool_size": self.pool_size,
            "entries_a_frame": self.entries_a_frame,
            "unsettled_limit": _UNSETTLED,
            "scratch_stride": self.scratch_stride,
        }


class Searches:
    """The searches of some sequences. `first` is the number of the first of them in its call."""

    def __init__(
        self, setup: Setup, sequences: int, frames: int, favoured: Favoured, first: int, spares: Spares
    ) -> None:
        self._setup = setup
        self.favoured = favoured
        self._first = first
        self.searches = np.zeros(sequences, SEARCH)
        self.searches["prefixes"] = 1
        self.searches["bad_frame"] = -1
        self.beams = spares.empty("beams", (sequences, setup.pool_size * (2 if favoured.lists else 1)), PREFIX)
        beam_bytes = self.beams.view(np.uint8)  # NumPy copies records field by field
        if sequences == 1:  # a stream's unused prefixes get pickled too, and must not hold old memory
            beam_bytes.fill(0)
        beam_bytes[:, : PREFIX.itemsize] = setup.empty_prefix
        if favoured.lists:
            assign_hotwords(self.beams[:, 0]["text"], favoured, first)
        entries = min(8 * frames, _UNSETTLED + 2 * frames) + 2 * setup.entries_a_frame
        self.histories = spares.empty("histories", (sequences, entries), ENTRY)
        self.finals = spares.empty("finals", (sequences, setup.pool_size), FINAL)
        self._pasts: list[Past] = []

    def saved(self) -> dict[str, np.ndarray]:
        """Returns copies of the arrays that hold a stream's search."""
        history = self.histories[0, : self.searches["entries"][0]]
        return {"searches": self.searches.copy(), "beams": self.beams.copy(), "history": history.copy()}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """Goes on from what `saved` returned."""
        self.searches = saved["searches"].copy()
        self.beams = saved["beams"].copy()
        history = saved["history"]
        while self.histories.shape[1] < len(history):
            self.histories = grown(self.histories)
        self.histories[0, : len(history)] = history

    def give_back(self, spares: Spares) -> None:
        """Hands the work arrays in, once the hypotheses have been read."""
        for name in _WORK_ARRAYS:
            spares.keep(name, vars(self).pop(name))

    def advance(self, scores: Batch, finish: bool) -> None:
        """Searches through the frames. With `finish` it also works out how each text would end."""
        setup = self._setup
        searches = self.searches
        lengths = scores.lengths.tolist()
        sequences = len(lengths)
        nanoseconds = sum(lengths) * (_NANOSECONDS_A_FRAME + setup.classes)
        workers = min(threads.available(), sequences) if sequences > 1 else 1
        scratch_size = workers * setup.scratch_stride
        scratch = np.empty(2 * scratch_size)
        scratch_address = scratch.ctypes.data
        layout_address = scores.layout.ctypes.data
        job = setup.job | self.favoured.job()
        job |= {
            "scores": scores.address,
            "summaries": 0,
            "listed": 0,
            "offsets": layout_address,
            "frame_strides": layout_address + scores.layout.strides[0],
            "lengths": layout_address + 2 * scores.layout.strides[0],
            "finals": self.finals.ctypes.data if finish else 0,
            "searches": searches.ctypes.data,
            "beams": self.beams.ctypes.data,
            "beam_stride": self.beams.shape[1],
            "numbers": scratch_address,
            "candidates": scratch_address + 8 * scratch_size,
            "places": scratch_address + 12 * scratch_size,
        }
        if scores.shortlists is not None:
            rows = np.full((workers, setup.classes), -np.inf, scores.dtype)  # each worker spreads a shortlist over one
            summaries, candidates = scores.shortlists
            job |= addresses_of({"scores": rows, "summaries": summaries, "listed": candidates})
        searches["position"] = 0
        while True:  # the kernel stops early when a history is full, or at a bad frame
            job["histories"] = self.histories.ctypes.data
            job["history_size"] = self.histories.shape[1]
            advance_search.run(job, scores.dtype, sequences, workers, nanoseconds)
            if searches["position"].tolist() == lengths:
                return
            self._refuse_bad_frames()
            self.histories = grown(self.histories)

    def _refuse_bad_frames(self) -> None:
        """Raises if the kernel has met a frame that gives no probabilities."""
        failed = np.flatnonzero(self.searches["bad_frame"] >= 0)
        if len(failed):
            frame = self.searches["bad_frame"][failed[0]]
            self.searches["bad_frame"] = -1
            sequence = self._first + failed[0]
            raise ValueError(f"scores of sequence {sequence}: frame {frame} holds NaN or +inf, or only -inf")

    def hypotheses(self, count: int) -> list[list[Found]]:
        """Returns the best of each finished search."""
        return self._setup.reader.hypotheses(self._ends(), count)

    def best_so_far(self) -> Hypothesis | None:
        """Returns the best of a stream's search, which has been advanced with `finish`."""
        return self._setup.reader.best_so_far(self._ends(), self.searches["settled"][0], self._pasts)

    def _ends(self) -> Ends:
        return Ends(self.finals, self.searches["prefixes"] + self.searches["hopes"], self.histories)
