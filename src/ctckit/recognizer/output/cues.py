"""Divides timed words into the cues of subtitles, or gives new times to cues that the user has."""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from ctckit.recognizer.data.subtitles import Cue
from ctckit.recognizer.data.transcripts import units

# The most that a cue holds, by the usual rules for subtitles.
LINE_CHARACTERS = 42
CUE_LINES = 2
CUE_SECONDS = 7.0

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
    """A word that is timed in seconds, or in frames if it comes from an image."""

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
        """Returns the user's limits, with defaults for the rest; or None if the user has chosen none."""
        if not (line_width or lines or words):
            return None
        return cls(line_width or LINE_CHARACTERS, lines or CUE_LINES, words)


class Transcript(NamedTuple):
    """A recording's timed words, and what else the formats need to write them."""

    name: str
    seconds: float
    words: Sequence[TimedWord]
    cues: Sequence[Cue] = ()  # if it was read from subtitles, which then keep them
    limits: Limits | None = None  # if the user has chosen any; then given cues keep to them too
    channel: int = 1


class TimedCue(NamedTuple):
    """A cue as it will be written, timed in seconds."""

    start: float
    end: float
    lines: list[str]
    given: Cue | None = None  # if it is one of the user's, whole


def cues(transcript: Transcript) -> Iterator[TimedCue]:
    """Yields the transcript's cues in order. A short one stays on show for as long as the next allows."""
    limits = transcript.limits or Limits()
    timed = _given_cues(transcript) if transcript.cues else _new_cues(transcript.words, limits)
    next_starts = [cue.start for cue in timed[1:]] + [transcript.seconds]
    for cue, next_start in zip(timed, next_starts, strict=False):
        readable_end = min(cue.start + _SHORTEST_CUE_SECONDS, next_start)
        yield cue._replace(end=max(cue.end, readable_end, cue.start + 0.001))


def _new_cues(words: Sequence[TimedWord], limits: Limits) -> list[TimedCue]:
    """Divides words into cues. A cue ends with a sentence, at a pause, or when it is full."""
    groups: list[list[TimedWord]] = []
    for word in words:
        for part in _parts(word, limits):
            if groups and _has_room(groups[-1], part, limits) and not _is_break(groups[-1], part):
                groups[-1].append(part)
            else:
                groups.append([part])
    timed = []
    for group in groups:
        start = group[0].start
        end = min(group[-1].end, start + CUE_SECONDS)
        timed.append(TimedCue(start, end, _lines(group, limits)))
    return timed


def _has_room(group: list[TimedWord], word: TimedWord, limits: Limits) -> bool:
    """Says whether a cue keeps within the limits with one more word. Bare punctuation counts as no word."""
    longer = [*group, word]
    if limits.words:
        count = sum(any(map(str.isalnum, each.text)) for each in longer)
        if count > limits.words:
            return False
    return len(_wrapped(longer, limits.line_width)) <= limits.lines


def _is_break(group: list[TimedWord], word: TimedWord) -> bool:
    """Says whether the word should begin a new cue. One that takes no time never does."""
    last = group[-1]
    start = group[0].start
    ends_sentence = bool(_SENTENCE_END.search(last.text)) and not _SHORTENED.search(last.text)
    has_ended = ends_sentence and last.end - start > _SHORTEST_CUE_SECONDS
    is_late = word.start - last.end >= _PAUSE_SECONDS or word.end - start > CUE_SECONDS
    return word.end > word.start and (has_ended or is_late)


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
    """Cuts a word where a line may break inside it. The parts share its time evenly."""
    longest = max(limits.line_width, LINE_CHARACTERS)
    word_units, _ = units(word.text)
    texts = []
    for unit in word_units:
        texts += [unit[first : first + longest] for first in range(0, len(unit), longest)]
    if len(texts) < 2:
        return [word]
    times = [word.start + (word.end - word.start) * at / len(texts) for at in range(len(texts) + 1)]
    return [
        word._replace(text=text, start=times[at], end=times[at + 1], joined=word.joined or at > 0)
        for at, text in enumerate(texts)
    ]


def _given_cues(transcript: Transcript) -> list[TimedCue]:
    """Gives each of the user's cues the times of its words, and divides those that are over the user's limits."""
    words_by_cue = _words_by_cue(transcript)
    heard_by_cue = []
    for words in words_by_cue:
        heard_by_cue.append([word for word in words if word.end > word.start])
    next_speech = _next_speech(heard_by_cue, transcript.seconds)

    # A cue with no speech moves as far as the one before it did, or at the start as far as the first with speech.
    shift = 0.0
    for cue, heard in zip(transcript.cues, heard_by_cue, strict=True):
        if heard:
            shift = heard[0].start - cue.start
            break

    timed = []
    reached = 0.0
    for cue, words, heard, latest in zip(transcript.cues, words_by_cue, heard_by_cue, next_speech, strict=True):
        if heard:
            start = heard[0].start
            end = heard[-1].end
            shift = end - cue.end
        else:
            start = max(min(cue.start + shift, latest), reached)
            end = max(min(cue.end + shift, latest), reached)
        reached = end
        whole = TimedCue(start, end, cue.lines, given=cue)
        if transcript.limits is None:
            timed.append(whole)
        else:
            timed += _within_limits(whole, words, transcript.limits)
    return timed


def _words_by_cue(transcript: Transcript) -> list[list[TimedWord]]:
    """Hands the transcript's words back to the cues that they came from."""
    words = iter(transcript.words)
    by_cue = []
    for cue in transcript.cues:
        texts, _ = units(cue.spoken)
        by_cue.append([next(words) for _ in texts])
    return by_cue


def _next_speech(heard_by_cue: list[list[TimedWord]], seconds: float) -> list[float]:
    """Returns, for each cue, when the next speech after it begins, or else the recording's end."""
    starts = [seconds]
    for heard in reversed(heard_by_cue[1:]):
        starts.append(heard[0].start if heard else starts[-1])
    return starts[::-1]


def _within_limits(cue: TimedCue, spoken: list[TimedWord], limits: Limits) -> list[TimedCue]:
    """Divides a cue that holds too much. What nobody says goes with the next word."""
    texts, joined = units(" ".join(cue.lines))
    has_few_words = not limits.words or len(texts) <= limits.words
    if has_few_words and len(cue.lines) <= limits.lines and max(map(len, cue.lines)) <= limits.line_width:
        return [cue]
    matches = _matching_words(texts, spoken)
    words = []
    next_start = cue.end
    for at in reversed(range(len(texts))):
        if at in matches:
            start = matches[at].start
            end = matches[at].end
        elif matches:
            start = end = next_start
        else:  # nothing in the cue is timed, so its words share its time evenly
            start = cue.start + (cue.end - cue.start) * at / len(texts)
            end = next_start
        words.append(TimedWord(texts[at], start, end, confidence=None, wildcard=False, joined=joined[at]))
        next_start = start
    return _new_cues(words[::-1], limits)


def _matching_words(texts: list[str], spoken: list[TimedWord]) -> dict[int, TimedWord]:
    """Returns the spoken word for each place in `texts` that has one."""
    matcher = difflib.SequenceMatcher(None, texts, [word.text for word in spoken], autojunk=False)
    matches = {}
    for text_start, spoken_start, size in matcher.get_matching_blocks():
        for step in range(size):
            matches[text_start + step] = spoken[spoken_start + step]
    return matches
