"""Finds each line of a rough transcript in a long recording."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ctckit.align.spelling import Speller, Tokenizer
from ctckit.align.splitting import Spelling, Splitter
from ctckit.align.text import one_recording, words_with_times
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
    best_logs: np.ndarray  # that class's log-probability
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
    spellings = []
    for text in texts:
        spelling = speller.target(text.split())
        spellings.append(spelling if speller.is_checkable(spelling.labels) else Spelling([], []))

    tell = progress or (lambda share: None)
    passes = 1 if speller.splitter is None else 2
    line_times, logs = _best_path(heard, spellings, speller, lambda share: tell(share / passes))
    if speller.splitter is not None:
        spellings = list(_split_anew(speller.splitter, spellings, line_times, len(values)))
        line_times, logs = _best_path(heard, spellings, speller, lambda share: tell((1 + share) / 2))

    is_speech = values[:, vocabulary.blank] < heard.tops
    line_starts = np.array(_starts_and_end(line_times, len(values)))
    segments = []
    reached = 0
    for text, spelling, times in zip(texts, spellings, line_times, strict=True):
        if times is None:
            segments.append(Segment(text, reached, reached, score=-np.inf, spoken=False, words=()))
            continue
        starts = times.starts.tolist()
        ends = times.ends.tolist()
        score = _worst_stretch(logs[starts[0] : ends[-1]], stretch_frames)
        # The search gives a wildcard at a line's end one frame. It stands for the speech up to the nearest pause.
        if spelling.labels[0] == speller.wildcard:
            before_line = is_speech[reached : starts[0]]
            starts[0] -= _speech_before_pause(before_line[::-1])
        if spelling.labels[-1] == speller.wildcard:
            next_start = line_starts[line_starts.searchsorted(ends[-1])]
            ends[-1] += _speech_before_pause(is_speech[ends[-1] : next_start])
        words = words_with_times(text.split(), spelling, speller.wildcard, starts, ends, times.confidences.tolist())
        reached = ends[-1]
        segments.append(Segment(text, starts[0], reached, score, spoken=True, words=tuple(words)))
    return segments


def _starts_and_end(line_times: list[TokenTimes | None], frames: int) -> list[int]:
    """Returns the first frame of each line that was found, and then the recording's end."""
    return [int(times.starts[0]) for times in line_times if times is not None] + [frames]


def _split_anew(
    splitter: Splitter, spellings: list[Spelling], line_times: list[TokenTimes | None], frames: int
) -> Iterator[Spelling]:
    """Yields each line with its words split to fit the sound where a first search has put it.

    A line that was not found may lie anywhere between its neighbours that were.
    """
    line_starts = iter(_starts_and_end(line_times, frames))
    first = 0
    end = next(line_starts)
    for spelling, times in zip(spellings, line_times, strict=True):
        if times is None:
            yield splitter.as_heard_between(spelling, first, min(end, first + _MOST_GAP_FRAMES))
        else:
            yield splitter.refitted(spelling, times)
            first = int(times.ends[-1])
            end = next(line_starts)


def _best_path(
    heard: _Heard, spellings: list[Spelling], speller: Speller, listener: Callable[[float], None]
) -> tuple[list[TokenTimes | None], np.ndarray]:
    """Returns the frames of each line's labels, or None if it is not spoken; and each frame's log-probability."""
    from ctckit.align.lines import Search

    blank = speller.vocabulary.blank
    frames = len(heard.values)
    targets = [spelling.labels for spelling in spellings if spelling.labels]
    states = np.zeros(frames, np.int64)
    labels = np.zeros(1, np.int32)
    if targets and frames:
        search = Search(heard.values, heard.tops, targets, blank, heard.penalty)
        states = search.best_path(listener)
        labels = search.target

    path = np.where(states & 1, labels[states >> 1], blank)
    is_wildcard = path == speller.wildcard
    classes = np.where(is_wildcard, 0, path)  # any class will do for a wildcard, whose score is not used
    below_best = heard.values[np.arange(frames), classes] - heard.tops
    logs = heard.best_logs + np.where(is_wildcard, -1, below_best)

    label_states = 2 * np.arange(len(labels)) + 1
    starts = states.searchsorted(label_states, "left")
    ends = states.searchsorted(label_states, "right")
    masses = np.append(0, np.exp(logs).cumsum())
    confidences = (masses[ends] - masses[starts]) / np.maximum(ends - starts, 1)

    line_times: list[TokenTimes | None] = []
    offset = 0
    for spelling in spellings:
        line = slice(offset, offset + len(spelling.labels))
        if spelling.labels and frames and ends[offset] > starts[offset]:
            line_times.append(TokenTimes(labels[line], starts[line], ends[line], confidences[line]))
        else:
            line_times.append(None)
        offset = line.stop
    return line_times, logs


def _statistics(scores: np.ndarray, blank: int) -> _Heard:
    """Checks the scores, and finds each frame's best and what a wrong label usually costs."""
    tops = np.empty(len(scores))
    best_logs = np.empty(len(scores))
    wrong_costs: list[float] = []  # the median class's distance from the best, in every fourth frame of speech
    size = max(_VALUES_AT_ONCE // scores.shape[1], 1)
    for first in range(0, len(scores), size):
        block = slice(first, first + size)
        top = scores[block].max(1)
        bad_frames = np.flatnonzero(~np.isfinite(top))
        if len(bad_frames):
            raise ValueError(f"scores: frame {first + bad_frames[0]} holds NaN or +inf, or only -inf")
        tops[block] = top
        below = top[:, None] - scores[block]
        best_logs[block] = -np.log(np.exp(-below).sum(1, np.float64))
        is_speech = below[:, blank] > 0
        sample = below[is_speech][::4].clip(max=_WRONGEST)
        wrong_costs += np.quantile(sample, 0.5, axis=1, method="higher").tolist()
    wrong_cost = max(fmean(wrong_costs or [0]), 1)
    return _Heard(scores, tops, best_logs, penalty=_PENALTY_SHARE * wrong_cost)


def _worst_stretch(logs: np.ndarray, frames: int) -> float:
    """Returns the lowest mean over so many frames in a row."""
    stretches = np.lib.stride_tricks.sliding_window_view(logs, min(frames, len(logs)))
    return float(stretches.mean(1).min())


def _speech_before_pause(is_speech: np.ndarray) -> int:
    """Returns how many frames there are up to the last one of speech before the first pause."""
    ends = np.append(0, np.flatnonzero(is_speech) + 1)
    is_before_pause = np.diff(ends, append=np.inf) > _PAUSE_FRAMES
    return int(ends[is_before_pause.argmax()])
