"""Reads hypotheses out of what a search leaves behind: each text's final scores, and the history of its best path."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctckit.beam.batches import Found
from ctckit.beam.cpu.history import trace
from ctckit.beam.lexicon import Spelled
from ctckit.beam.records import FORK, LABEL
from ctckit.runtime import threads
from ctckit.text.results import Hypothesis, TimedReading, TokenTimes, Word, timed_words
from ctckit.text.vocabulary import TokenSpelling, Vocabulary

_NANOSECONDS_AN_ENTRY = 10
_PASTS_KEPT = 4  # a stream's best text may change behind the latest
_NO_LABELS = np.zeros(0, LABEL)


class Ends(NamedTuple):
    """Finished searches. Each array has a row for each sequence."""

    finals: np.ndarray  # FINAL records
    counts: np.ndarray  # of those in use
    histories: np.ndarray


def grown(histories: np.ndarray) -> np.ndarray:
    """Returns a copy with twice the room."""
    larger = np.empty((len(histories), 2 * histories.shape[1]), histories.dtype)
    larger.view(np.uint8)[:, : histories[0].nbytes] = histories.view(np.uint8)
    return larger


class _Reading(NamedTuple):
    """A hypothesis that is not yet spelled out: a history, and the labels that follow it."""

    cost: float  # minus its score
    serial: int
    acoustic_score: float
    lm_score: float
    lm_state: int
    choice: int  # of a reading for its last word
    last_entry: int
    ending: np.ndarray

    @property
    def scores(self) -> tuple[float, float, float]:
        return -self.cost, self.acoustic_score, self.lm_score


def _joined_state(low: int, high: int) -> int:
    """Returns a language model's state from its two halves."""
    return high << 64 | low % 2**64


def _reading_of(final: tuple, serial: int) -> _Reading:
    score, acoustic, lm_score, lm_state, lm_high, entry, choice = final
    return _Reading(-score, serial, acoustic, lm_score, _joined_state(lm_state, lm_high), choice, entry, _NO_LABELS)


class Past(NamedTuple):
    """What comes before a settled entry."""

    entry: int = 0
    text: str = ""
    ids: tuple[int, ...] = ()
    words: tuple[Word, ...] = ()

    def followed_by(self, entry: int, ids: list[int], words: list[Word]) -> "Past":
        """Returns the past of a later entry, from what lies between the two."""
        texts = [word.text for word in words]
        text = " ".join([self.text, *texts] if self.words else texts)
        return Past(entry, text, self.ids + tuple(ids), self.words + tuple(words))


class Reader:
    """Spells out hypotheses. With `merges_spellings`, a text is listed once, however the tokens spell it."""

    def __init__(self, vocabulary: Vocabulary, lexicon: Spelled | None, merges_spellings: bool) -> None:
        self._vocabulary = vocabulary
        self._lexicon = lexicon
        self._merges_spellings = merges_spellings

    def hypotheses(self, ends: Ends, count: int) -> list[list[Found]]:
        """Returns the best of each search."""
        if count == 1 and len(ends.counts) > 1 and not self._lexicon:
            return self._best_of_each(ends)
        return [self._ranked(ends, sequence, count) for sequence in range(len(ends.counts))]

    def best_so_far(self, ends: Ends, settled: int, pasts: list[Past]) -> Hypothesis | None:
        """Returns the first sequence's best. Only what follows one of the `pasts` is traced and spelled.

        Each past is a beginning of the next. They are brought up to date for the next call.
        """
        beam = _beam(ends, 0)
        if not beam:
            return None
        while True:
            past = pasts[-1] if pasts else Past()
            labels = _path(ends.histories[0], beam[0].last_entry, past.entry)
            if not pasts or labels["entry"][:1].tolist() == [past.entry]:
                break
            pasts.pop()

        ids, groups = self._grouped(labels, beam[0].choice)
        words = _timed(groups, labels)
        # A word whose first entry can no longer move is a place to start from, unless its token also ends another.
        for cut in range(len(groups) - 1, 0, -1):
            (_, earlier_positions), (_, positions) = groups[cut - 1 : cut + 1]
            entry = int(labels["entry"][positions[0]])
            if entry < settled and earlier_positions[-1] < positions[0]:
                pasts.append(past.followed_by(entry, ids[: positions[0]], words[:cut]))
                del pasts[:-_PASTS_KEPT]
                break
        whole = past.followed_by(0, ids, words)
        return Hypothesis(whole.text, whole.ids, *beam[0].scores, whole.words)

    def _best_of_each(self, ends: Ends) -> list[list[Found]]:
        """Reads all at once, as reading the searches one by one takes longer than their threads took to run them."""
        finals = ends.finals[:, : max(ends.counts.max(), 1)]
        is_used = np.arange(finals.shape[1]) < ends.counts[:, None]
        scores = np.where(is_used, finals["score"], -math.inf)
        best = finals[np.arange(len(finals)), scores.argmax(1)]
        has_path = scores.max(1) > -math.inf
        labels, bounds = _paths(ends.histories, np.where(has_path, best["entry"], -1).tolist())
        texts = self._vocabulary._texts_of_runs(labels["token"], bounds)

        tokens = _token_times(labels)
        results = list[list[Found]]()
        for text, final, first, end in zip(texts, best.tolist(), bounds, bounds[1:], strict=False):
            score, acoustic_score, lm_score, lm_state, lm_high, _, _ = final
            spelling = TokenSpelling(self._vocabulary, tokens, first, end)
            hypothesis = Hypothesis._of_spelling(text, score, acoustic_score, lm_score, spelling)
            results.append([Found(hypothesis, _joined_state(lm_state, lm_high), labels[first:end])])
        for sequence in np.flatnonzero(~has_path):
            results[sequence] = []
        return results

    def _ranked(self, ends: Ends, sequence: int, count: int) -> list[Found]:
        """Returns one sequence's best, which are among its final texts and those that were merged into them."""
        results: dict[object, Found] = {}
        history = ends.histories[sequence]
        waiting = _beam(ends, sequence)
        serials = itertools.count(ends.finals.shape[1])
        while waiting and len(results) < count:
            reading = heapq.heappop(waiting)
            own = _path(history, reading.last_entry, keeps_forks=True)
            path = np.concatenate([own, reading.ending]) if len(reading.ending) else own
            labels = path.compress(path["token"] != FORK)  # an index would copy the records field by field
            found = self._spelled_out(reading, labels)
            key = found.hypothesis.text if self._merges_spellings else (found.hypothesis.ids, found.hypothesis.text)
            if key in results:
                continue
            results[key] = found
            if len(results) < count:
                for other in _alternatives(history, reading, path, len(own), serials):
                    heapq.heappush(waiting, other)
        return list(results.values())

    def _spelled_out(self, reading: _Reading, labels: np.ndarray) -> Found:
        if not self._lexicon:
            hypothesis = self._vocabulary._hypothesis(TimedReading(_token_times(labels), *reading.scores))
            return Found(hypothesis, reading.lm_state, labels)
        ids, groups = self._grouped(labels, reading.choice)
        text = " ".join([word for word, _ in groups])
        hypothesis = Hypothesis(text, tuple(ids), *reading.scores, tuple(_timed(groups, labels)))
        return Found(hypothesis, reading.lm_state, labels)

    def _grouped(self, labels: np.ndarray, last_choice: int) -> tuple[list[int], list[tuple[str, list[int]]]]:
        """Returns the ids, and each word's text with the positions of its tokens."""
        tokens = labels["token"].tolist()
        if self._lexicon:
            return [token % len(self._vocabulary) for token in tokens], self._lexicon.group(tokens, last_choice)
        return tokens, self._vocabulary._group(tokens)


def _token_times(labels: np.ndarray) -> TokenTimes:
    return TokenTimes(labels["token"], labels["start"], labels["end"], labels["confidence"])


def _timed(groups: list[tuple[str, list[int]]], labels: np.ndarray) -> list[Word]:
    return timed_words(groups, labels["start"].tolist(), labels["end"].tolist(), labels["confidence"].tolist())


def _beam(ends: Ends, sequence: int) -> list[_Reading]:
    """Returns a sequence's readings, best first, and so as a heap."""
    finals = ends.finals[sequence, : ends.counts[sequence]].tolist()
    readings = [_reading_of(final, serial) for serial, final in enumerate(finals)]
    return sorted([reading for reading in readings if reading.cost < math.inf])


def _path(history: np.ndarray, last: int, first: int = 0, keeps_forks: bool = False) -> np.ndarray:
    """Returns one history's path up to its entry `last`. It is a view of a larger array, so copy what you keep."""
    room = max(last + 1 - first, 0)  # every step goes to an older entry
    labels = np.empty(room, LABEL)
    sizes = np.array([room], np.int64)
    _trace(history, [last], sizes, labels, first, keeps_forks)
    return labels[room - sizes[0] :]


def _paths(histories: np.ndarray, lasts: list[int]) -> tuple[np.ndarray, list[int]]:
    """Returns each history's labels up to its last entry, end to end, and the bounds between them."""
    sizes = np.empty(len(lasts), np.int64)
    _trace(histories, lasts, sizes, labels=None)
    bounds = [0, *sizes.cumsum(out=sizes).tolist()]
    labels = np.empty(bounds[-1], LABEL)
    _trace(histories, lasts, sizes, labels)
    return labels, bounds


def _trace(
    histories: np.ndarray,
    lasts: list[int],
    sizes: np.ndarray,
    labels: np.ndarray | None,
    first: int = 0,
    keeps_forks: bool = False,
) -> None:
    """Launches `trace`, whose job says what the arguments mean."""
    last_entries = np.array(lasts, np.int64)
    job = {
        "histories": histories.ctypes.data,
        "history_size": histories.shape[-1],
        "lasts": last_entries.ctypes.data,
        "first": first,
        "keeps_forks": keeps_forks,
        "labels": 0 if labels is None else labels.ctypes.data,
        "sizes": sizes.ctypes.data,
    }
    workers = min(threads.available(), len(lasts)) if len(lasts) > 1 else 1
    trace.run(job, tasks=len(lasts), workers=workers, nanoseconds=_NANOSECONDS_AN_ENTRY * sum(lasts))


def _alternatives(
    history: np.ndarray, reading: _Reading, path: np.ndarray, own: int, serials: Iterator[int]
) -> Iterator[_Reading]:
    """Yields what each fork among a reading's `own` first entries leads to. Its parent followed the later forks."""
    places = np.flatnonzero(path["token"][:own] == FORK)
    forks = history[["score", "acoustic", "lm_score", "start"]][path["entry"][places]].tolist()
    for place, (score, acoustic, lm_score, last_entry) in zip(places.tolist(), forks, strict=True):
        yield reading._replace(
            cost=reading.cost - score,
            serial=next(serials),
            acoustic_score=reading.acoustic_score + acoustic,
            lm_score=reading.lm_score + lm_score,
            last_entry=last_entry,
            ending=path[place + 1 :],
        )
