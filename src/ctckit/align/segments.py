"""Finds each line of a rough transcript in a long recording."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ctckit.align.spelling import Speller, Tokenizer
from ctckit.align.splitting import Spelling, Splitter
from ctckit.align.text import one_recording, timed
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array
from ctckit.runtime.untraced import untraced
from ctckit.text.results import Segment, TokenTimes
from ctckit.text.vocabulary import Vocabulary

STRETCH_FRAMES = 50
# Passing over a frame of speech costs this share of what a wrong label would, whether the model is sure or hesitant.
# So a line counts as spoken when most of it fits.
_PENALTY_SHARE = 0.15
_WRONGEST = 40.0
_PAUSE_FRAMES = 15
_MOST_GAP_FRAMES = 2000  # in which the model's own splits are looked up for a line that was not found
_VALUES_AT_ONCE = 1 << 22


class _Heard(NamedTuple):
    """A recording's scores, and what the search needs to know of them."""

    values: np.ndarray
    tops: np.ndarray  # each frame's best score
    best: np.ndarray  # that class's log-probability
    penalty: float  # the price of passing over a frame of speech


@untraced
def align_segments(
    scores: Array,
    lines: Iterable[str],
    vocabulary: Vocabulary,
    *,
    romanize: bool = False,
    tokenizer: Tokenizer | None = None,
    progress: Callable[[float], None] | None = None,
    stretch_frames: int = STRETCH_FRAMES,
) -> list[Segment]:
    """Returns one `Segment` for each of `lines`, in one recording's `(T, C)` scores. It runs on the CPU.

    The lines must be in the order in which they are spoken. Speech that no line covers may lie between them, and a line
    that is never spoken takes no frames. Their text is adapted as for `align_text`, which also explains `romanize` and
    `tokenizer`. A line with more wildcards than tokens would fit any speech, so it is never found. `progress` is called
    now and then with the share of the work that is done. A line's score is that of its worst `stretch_frames`, which
    should last one or two seconds.

    Example:
        >>> vocabulary = Vocabulary("_abcd")
        >>> found = align_segments(9 * np.eye(5)[[1, 2, 0, 4, 4, 0, 2, 1, 0]], ["ab", "cac", "ba"], vocabulary)
        >>> [(each.text, each.start, each.end, each.spoken) for each in found]
        [('ab', 0, 2, True), ('cac', 2, 2, False), ('ba', 6, 8, True)]
    """
    texts = [lines] if isinstance(lines, str) else list(lines)
    if isinstance(lines, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError("lines must be a list of strings; for one text with line breaks, pass text.splitlines()")
    stretch_frames = checks.count("stretch_frames", stretch_frames)
    values = np.ascontiguousarray(checks.on_host("scores", one_recording(scores, vocabulary)), np.float32)
    heard = _statistics(values, vocabulary.blank)
    speller = Speller(vocabulary, " ".join(texts), romanize, tokenizer, values)
    units = [text.split() for text in texts]
    spellings = [each if speller.is_checkable(each[0]) else ([], []) for each in map(speller.target, units)]
    tell = progress or (lambda share: None)
    passes = 1 if speller.splitter is None else 2
    found, logs = _best_path(heard, spellings, speller, lambda share: tell(share / passes))
    if speller.splitter is not None:
        spellings = list(_split_anew(speller.splitter, spellings, found, len(values)))
        found, logs = _best_path(heard, spellings, speller, lambda share: tell((1 + share) / 2))

    is_speech = values[:, vocabulary.blank] < heard.tops
    following = np.array([times.starts[0] for times in found if times is not None] + [len(values)])
    segments = []
    reached = 0
    for text, words, (target, spans), times in zip(texts, units, spellings, found, strict=True):
        if times is None:
            segments.append(Segment(text, reached, reached, -np.inf, False, ()))
            continue
        firsts = times.starts.tolist()
        lasts = times.ends.tolist()
        score = _worst_stretch(logs[firsts[0] : lasts[-1]], stretch_frames)
        # The search gives a wildcard at a line's end one frame. It stands for the speech up to the nearest pause.
        if target[0] == speller.wildcard:
            firsts[0] -= _speech_before_pause(is_speech[reached : firsts[0]][::-1])
        if target[-1] == speller.wildcard:
            lasts[-1] += _speech_before_pause(is_speech[lasts[-1] : following[following.searchsorted(lasts[-1])]])
        own = timed(words, target, spans, speller.wildcard, firsts, lasts, times.confidences.tolist())
        reached = lasts[-1]
        segments.append(Segment(text, firsts[0], reached, score, True, tuple(own)))
    return segments


def _split_anew(
    splitter: Splitter, spellings: list[Spelling], found: list[TokenTimes | None], frames: int
) -> Iterator[Spelling]:
    """A line that was not found may lie anywhere between its neighbours that were."""
    following = iter([int(times.starts[0]) for times in found if times is not None] + [frames])
    first = 0
    end = next(following)
    for spelling, times in zip(spellings, found, strict=True):
        if times is None:
            yield splitter.as_heard_between(*spelling, first, min(end, first + _MOST_GAP_FRAMES))
        else:
            yield splitter.refitted(*spelling, times)
            first = int(times.ends[-1])
            end = next(following)


def _best_path(
    heard: _Heard, spellings: list[Spelling], speller: Speller, listener: Callable[[float], None]
) -> tuple[list[TokenTimes | None], np.ndarray]:
    """Returns the frames of each line's labels, or None if it is not spoken; and each frame's log-probability."""
    from ctckit.align.lines import Search

    values, blank = heard.values, speller.vocabulary.blank
    targets = [target for target, _ in spellings if target]
    states = np.zeros(len(values), np.int64)
    labels = np.zeros(1, np.int32)
    if targets and len(values):
        search = Search(values, heard.tops, targets, blank, heard.penalty)
        states = search.best_path(listener)
        labels = search.target
    path = np.where(states & 1, labels[states >> 1], blank)
    is_wild = path == speller.wildcard
    frames = np.arange(len(path))
    logs = heard.best + np.where(is_wild, -1, values[frames, np.where(is_wild, 0, path)] - heard.tops)
    masses = np.append(0, np.exp(logs).cumsum())
    starts, ends = (states.searchsorted(2 * np.arange(len(labels)) + 1, side) for side in ("left", "right"))
    confidences = (masses[ends] - masses[starts]) / np.maximum(ends - starts, 1)

    found = []
    offset = 0
    for target, _ in spellings:
        own = slice(offset, offset + len(target))
        is_spoken = bool(target) and len(values) > 0 and ends[offset] > starts[offset]
        found.append(TokenTimes(labels[own], starts[own], ends[own], confidences[own]) if is_spoken else None)
        offset = own.stop
    return found, logs


def _statistics(scores: np.ndarray, blank: int) -> _Heard:
    tops = np.empty(len(scores))
    best = np.empty(len(scores))
    distances = list[float]()
    size = max(_VALUES_AT_ONCE // scores.shape[1], 1)
    for first in range(0, len(scores), size):
        rows = scores[first : first + size]
        own = slice(first, first + size)
        tops[own] = top = rows.max(1)
        for frame in np.flatnonzero(~np.isfinite(top))[:1]:
            raise ValueError(f"scores: frame {first + frame} holds NaN or +inf, or only -inf")
        below = top[:, None] - rows
        best[own] = -np.log(np.exp(-below).sum(1, np.float64))
        speech = below[below[:, blank] > 0][::4]
        distances += np.quantile(speech.clip(max=_WRONGEST), 0.5, 1, method="higher").tolist()
    return _Heard(scores, tops, best, _PENALTY_SHARE * max(fmean(distances or [0]), 1))


def _worst_stretch(logs: np.ndarray, frames: int) -> float:
    return float(np.lib.stride_tricks.sliding_window_view(logs, min(frames, len(logs))).mean(1).min())


def _speech_before_pause(is_speech: np.ndarray) -> int:
    """Returns how many frames there are up to the last one of speech before the first pause."""
    ends = np.append(0, np.flatnonzero(is_speech) + 1)
    return int(ends[(np.diff(ends, append=np.inf) > _PAUSE_FRAMES).argmax()])
