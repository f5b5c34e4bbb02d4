"""Reads the cues of SubRip and WebVTT, and finds what in them is spoken."""

import html
import re
from collections import Counter
from typing import NamedTuple

import regex

from ctckit.recognizer.data.times import clock_seconds
from ctckit.runtime.extras import needs_extra

TIMES = re.compile(r"^[ \t]*[\d:]+:\d+(?:[.,]\d+)?[ \t]*-->", re.MULTILINE)
_TAGS = {
    "srt": re.compile(r"(?i)</?(?:[bius]|font|ruby)\b[^<>]*>|\{\\[^{}]*\}|\u2060"),
    "vtt": re.compile(r"<[^<>]*>"),
}
_RUBY_READING = re.compile(r"(?i)<rt\b[^<>]*>([^<>]*)(?:</rt>)?")
_RUBY_BRACKET = re.compile(r"(?i)<rp\b[^<>]*>[^<>]*(?:</rp>)?")
_SOUNDS = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|［[^［］]*］|【[^【】]*】|[♩-♬🎵🎶]|>>+")
# Up to four words before a colon, at the start of a line or after a dash.
_LABEL = regex.compile(r"(?m)(?<=(?:^|\s[-–—])[-–—\s]{0,4})(\pL[\w'’.#-]*(?: [\w'’.#-]+){0,3}) *(?::(?!\S)|：)")
_ROLLING_SHARE = 1 / 3  # of the cues, which begin by repeating the one before


class Cue(NamedTuple):
    """A subtitle, with its times in seconds."""

    start: float
    end: float
    lines: list[str]  # as plain text
    spoken: str
    markup: str  # as it was written
    format: str


class _Written(NamedTuple):
    """A cue as its parser gives it."""

    start: float
    end: float
    markup: str


def cues(content: str, name: str) -> list[Cue]:
    """Returns the cues of SubRip or WebVTT that hold any text. `name` is for errors."""
    form = "vtt" if content.startswith("WEBVTT") else "srt"
    written = [cue for cue in _parsed(content, form, name) if _plain_lines(cue.markup, form)]
    texts = ["\n".join(_plain_lines(cue.markup, form, ruby_reading="")) for cue in written]
    without_sounds = [_SOUNDS.sub(" ", text) for text in texts]
    spoken_words = _without_repeats(_without_names(without_sounds))
    found = []
    for (start, end, markup), words in zip(written, spoken_words, strict=True):
        untimed = re.sub(r"<[\d:.]+>", "", markup) if form == "vtt" else markup
        found.append(Cue(start, end, _plain_lines(markup, form), " ".join(words), untimed, form))
    return found


def _parsed(content: str, form: str, name: str) -> list[_Written]:
    with needs_extra("speech", "Reading subtitles"):
        import srt
        import webvtt
    not_whole = f"{name[:200]} has the times of subtitles, but is not whole SubRip or WebVTT"
    found = []
    try:
        if form == "vtt":
            for cue in webvtt.from_string(_closed_up(content)):
                found.append(_Written(clock_seconds(cue.start), clock_seconds(cue.end), cue.raw_text))
        else:
            for cue in srt.parse(content):
                found.append(_Written(cue.start.total_seconds(), cue.end.total_seconds(), cue.content))
    except (srt.SRTParseError, srt.TimestampParseError, webvtt.errors.MalformedCaptionError):
        raise ValueError(not_whole) from None
    # The parsers pass over a cue that they cannot read, or take it into the one before.
    times_with_text = re.findall(TIMES.pattern + r".*\n(?:[ \t]+\n)*[ \t]*\S", content, re.MULTILINE)
    if len(found) < len(times_with_text):
        raise ValueError(not_whole)
    return [cue._replace(markup=_without_empty_lines(cue.markup)) for cue in found]


def _without_empty_lines(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if line.strip())


def _closed_up(content: str) -> str:
    """Removes the line of one space with which YouTube begins a cue, at which the parser would end it."""
    return re.sub(r"(-->.*\n)(?:[ \t]+\n)+(?!.*-->)", r"\1", content)


def _plain_lines(markup: str, form: str, ruby_reading: str = r"(\1)") -> list[str]:
    """Returns a cue's lines without their tags. The reading of a ruby is replaced by the pattern `ruby_reading`."""
    text = _RUBY_BRACKET.sub("", markup)
    text = _RUBY_READING.sub(ruby_reading, text)
    text = _TAGS[form].sub("", text)
    if form == "vtt":
        text = html.unescape(text)
    return [line.strip() for line in text.split("\n") if line.strip()]


def _without_names(texts: list[str]) -> list[str]:
    """Returns the texts without their speakers' names.

    A label is a name if it stands out in capitals, or if it is written as a name and recurs.
    """
    counts = Counter(label for text in texts for label in _LABEL.findall(text))
    is_all_capitals = _LABEL.sub("", "\n".join(texts)).isupper()

    def unless_a_name(match: regex.Match) -> str:
        label = match[1]
        stands_out = label.isupper() and not is_all_capitals
        recurs = counts[label] > 1 and not any(word[0].islower() for word in label.split())
        return "" if stands_out or recurs else match[0]

    return [_LABEL.sub(unless_a_name, text) for text in texts]


def _without_repeats(texts: list[str]) -> list[list[str]]:
    """Returns each cue's words. In rolling captions, a cue shows the last lines of the one before, and new ones."""
    all_words = [text.split() for text in texts]
    new_words = all_words[:1]
    repeating_cues = 0
    some_cue_goes_on = False
    for before, words in zip(texts, all_words[1:], strict=False):
        count = _count_repeated_words(before, words)
        new_words.append(words[count:])
        if count > 0:
            repeating_cues += 1
        if 0 < count < len(words):
            some_cue_goes_on = True
    is_rolling = some_cue_goes_on and repeating_cues >= max(_ROLLING_SHARE * len(texts), 2)
    return new_words if is_rolling else all_words


def _count_repeated_words(before: str, words: list[str]) -> int:
    """Returns how many of a cue's first words are the last lines of the cue before it."""
    lines = before.split("\n")
    for first in range(len(lines)):
        tail = " ".join(lines[first:]).split()
        if words[: len(tail)] == tail:
            return len(tail)
    return 0
