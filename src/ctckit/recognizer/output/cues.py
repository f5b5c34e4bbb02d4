"""Divides timed words into the cues of subtitles, or gives new times to cues that the user has."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from ctckit.recognizer.data.subtitles import Cue
from ctckit.recognizer.data.transcripts import units

LINE_CHARACTERS, CUE_LINES, CUE_SECONDS = 42, 2, 7.0  # at most: the usual rules for subtitles
_PAUSE_SECONDS = 0.8
_SHORTEST_CUE_SECONDS = 1.0
_SENTENCE_END = regex.compile(r"""[\p{Sentence_Terminal}།][\p{Pe}\p{Quotation_Mark}]*$""")
# Titles and the like, initials, and letters with stops between them.
_SHORTENED = regex.compile(
    r"^\W*(?:(?i:drs?|dra|mrs?|ms|messrs|prof|st|sra?|srta|jr|mme|mlle|hr|fr|sig|dott|rev|gen|col|capt|lt|sgt|mt|vs|cf|nr)"
    r"|[\p{Lu}--I]|(?:\pL{1,2}\.)+\pL)\.$",
    regex.V1,
)


class TimedWord(NamedTuple):
    text: str
    start: float
    end: float
    confidence: float | None
    wildcard: bool
    joined: bool = False  # to the word before, with no space


class Limits(NamedTuple):
    """The most that a cue may hold."""

    line_width: int = LINE_CHARACTERS
    lines: int = CUE_LINES
    words: int | None = None

    @classmethod
    def chosen(cls, line_width: int | None, lines: int | None, words: int | None) -> "Limits | None":
        """Returns None if the user has chosen none."""
        return cls(line_width or LINE_CHARACTERS, lines or CUE_LINES, words) if line_width or lines or words else None


class Transcript(NamedTuple):
    name: str
    seconds: float
    words: Sequence[TimedWord]
    cues: Sequence[Cue] = ()  # if it was read from subtitles, which then keep them
    limits: Limits | None = None  # if the user has chosen any; then given cues keep to them too
    channel: int = 1


class TimedCue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    given: Cue | None = None  # if it is one of the user's, whole


def cues(transcript: Transcript) -> Iterator[TimedCue]:
    """Yields them in order. A short one stays on show for as long as the next allows."""
    limits = transcript.limits or Limits()
    found = _given_cues(transcript) if transcript.cues else _new_cues(transcript.words, limits)
    for cue, limit in zip(found, [*(each.start for each in found[1:]), transcript.seconds], strict=False):
        yield cue._replace(end=max(cue.end, min(cue.start + _SHORTEST_CUE_SECONDS, limit), cue.start + 0.001))


def _new_cues(words: Sequence[TimedWord], limits: Limits) -> list[TimedCue]:
    """A cue ends with a sentence, at a pause, or when it is full."""
    groups: list[list[TimedWord]] = []
    for word in (part for each in words for part in _parts(each, limits)):
        if groups and _has_room(groups[-1], word, limits) and not _is_break(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [TimedCue(own[0].start, min(own[-1].end, own[0].start + CUE_SECONDS), _lines(own, limits)) for own in groups]


def _has_room(group: list[TimedWord], word: TimedWord, limits: Limits) -> bool:
    words = sum(any(map(str.isalnum, each.text)) for each in (*group, word))
    return words <= (limits.words or words) and len(_wrapped([*group, word], limits.line_width)) <= limits.lines


def _is_break(group: list[TimedWord], word: TimedWord) -> bool:
    last = group[-1]
    start = group[0].start
    has_ended = _SENTENCE_END.search(last.text) and not _SHORTENED.search(last.text) and last.end - start > 1
    is_late = word.start - last.end >= _PAUSE_SECONDS or word.end - start > CUE_SECONDS
    return word.end > word.start and bool(has_ended or is_late)


def _wrapped(words: Sequence[TimedWord], width: int) -> list[str]:
    """Fills the lines from the last, so that the first is the short one. A word that is too long has its own."""
    lines: list[str] = []
    gap = ""
    for word in reversed(words):
        if lines and len(word.text + gap + lines[0]) <= width:
            lines[0] = word.text + gap + lines[0]
        else:
            lines.insert(0, word.text)
        gap = "" if word.joined else " "
    return lines


def _lines(words: Sequence[TimedWord], limits: Limits) -> list[str]:
    """Returns the fewest lines, as even as they can be."""
    lines = _wrapped(words, limits.line_width)
    while len(lines) > 1:
        longest = min(max(map(len, lines)), limits.line_width)
        narrower = _wrapped(words, longest - 1)
        if len(narrower) > len(lines) or narrower == lines:
            break
        lines = narrower
    return lines


def _parts(word: TimedWord, limits: Limits) -> list[TimedWord]:
    """Cuts it where a line may break inside it. The parts share its time evenly."""
    longest = max(limits.line_width, LINE_CHARACTERS)
    texts = [part for unit in units(word.text)[0] for part in re.findall(f".{{1,{longest}}}", unit)]
    if len(texts) < 2:
        return [word]
    times = [word.start + (word.end - word.start) * at / len(texts) for at in range(len(texts) + 1)]
    return [
        word._replace(text=text, start=times[at], end=times[at + 1], joined=word.joined or at > 0)
        for at, text in enumerate(texts)
    ]


def _given_cues(transcript: Transcript) -> list[TimedCue]:
    words = iter(transcript.words)
    given = transcript.cues
    spoken = [[next(words) for _ in units(cue.spoken)[0]] for cue in given]
    heard = [[word for word in own if word.end > word.start] for own in spoken]
    latest = [transcript.seconds]  # for each cue, when the next speech begins
    for own in reversed(heard[1:]):
        latest.append(own[0].start if own else latest[-1])

    # A cue with no speech moves as far as the one before it did, or at the start as far as the first with speech.
    shift = next((own[0].start - cue.start for cue, own in zip(given, heard, strict=True) if own), 0)
    found = []
    reached = 0.0
    for cue, own, sounding, limit in zip(given, spoken, heard, reversed(latest), strict=True):
        if sounding:
            start = sounding[0].start
            reached = sounding[-1].end
            shift = reached - cue.end
        else:
            start, reached = [max(min(time + shift, limit), reached) for time in (cue.start, cue.end)]
        whole = TimedCue(start, reached, cue.lines, cue)
        found += [whole] if transcript.limits is None else _within_limits(whole, own, transcript.limits)
    return found


def _within_limits(cue: TimedCue, spoken: list[TimedWord], limits: Limits) -> list[TimedCue]:
    """Divides a cue that holds too much. What nobody says goes with the next word."""
    texts, joined = units(" ".join(cue.lines))
    is_small = len(cue.lines) <= limits.lines and len(texts) <= (limits.words or len(texts))
    if is_small and max(map(len, cue.lines)) <= limits.line_width:
        return [cue]
    matcher = difflib.SequenceMatcher(None, texts, [word.text for word in spoken], autojunk=False)
    timed = {
        own + step: spoken[other + step] for own, other, size in matcher.get_matching_blocks() for step in range(size)
    }
    words = []
    time = cue.end
    for at in reversed(range(len(texts))):
        if timed:
            start, end = (timed[at].start, timed[at].end) if at in timed else (time, time)
        else:
            start = cue.start + (cue.end - cue.start) * at / len(texts)
            end = time
        words.append(TimedWord(texts[at], start, end, None, False, joined[at]))
        time = start
    return _new_cues(words[::-1], limits)
