"""Writes timed words as subtitles, CTM and Praat TextGrids. The words stay text in each."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ctckit.recognizer.output.cues import TimedWord, Transcript, cues

# SubRip has no escapes. An invisible joiner goes into what a player would take for markup or for a time.
_SUBRIP_MARKUP = re.compile(r"<(?=[^<>]*>)|\{(?=\\|\w:)|\\(?=[Nnh])|:\d\d[,.]\d+\s*--(?=>)")
# Where a spreadsheet would begin a formula: at the start of a cell, also if it splits at commas or drops quotes.
_FORMULA = re.compile(r'(?:^|(?<=[,;]))(?=["\s]*(?:[=@＝＠]|[-+－＋].))')


def _clock(seconds: float, point: str) -> str:
    """Writes a time as hours, minutes and seconds, with `point` before the thousandths."""
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _blocks(transcript: Transcript, form: str, point: str, escaped: Callable[[str], str]) -> Iterator[str]:
    """Yields each cue's times and text. A cue that came in this format keeps its markup."""
    for cue in cues(transcript):
        text = escaped("\n".join(cue.lines))
        if cue.given is not None and cue.given.format == form:
            text = cue.given.markup
        yield f"{_clock(cue.start, point)} --> {_clock(cue.end, point)}\n{text}\n\n"


def as_cell(text: str) -> str:
    """Returns the text for a row of cells between tabs. An invisible joiner keeps a spreadsheet from running it."""
    return _FORMULA.sub("\u2060", text)


def labels(words: Sequence[TimedWord]) -> str:
    """Returns a line for each word, as Audacity imports labels."""
    return "".join(f"{round(word.start, 3)}\t{round(word.end, 3)}\t{as_cell(word.text)}\n" for word in words)


def subrip(transcript: Transcript) -> str:
    blocks = _blocks(transcript, "srt", point=",", escaped=lambda text: _SUBRIP_MARKUP.sub("\\g<0>\u2060", text))
    return "".join(f"{number}\n{block}" for number, block in enumerate(blocks, 1))


def webvtt(transcript: Transcript) -> str:
    blocks = _blocks(transcript, "vtt", point=".", escaped=lambda text: html.escape(text, quote=False))
    return "WEBVTT\n\n" + "".join(blocks)


def ctm(transcript: Transcript) -> str:
    """Returns a line for each word: its recording, channel, start, duration, text and confidence."""
    name = re.sub(r"\s|^;", "_", transcript.name)  # fields are parted by spaces, and ;; begins a comment
    source = f"{name} {transcript.channel}"
    return "".join(
        f"{source} {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence or 0:.3f}\n"
        for word in transcript.words
    )


class _Interval(NamedTuple):
    """A word or a pause of a TextGrid, with its times in seconds."""

    start: float
    end: float
    text: str


def _intervals(words: Sequence[TimedWord], seconds: float) -> tuple[list[_Interval], float]:
    """Returns intervals that cover the recording, pauses included, and the time at which they end.

    Praat has no empty intervals, so a word with no frames joins its neighbour.
    """
    intervals: list[_Interval] = []
    reached = 0.0
    waiting = ""  # words with no frames that come before the first that has any
    for word in words:
        if word.end > word.start:
            if word.start > reached:
                intervals.append(_Interval(reached, word.start, ""))
            intervals.append(_Interval(word.start, word.end, waiting + word.text))
            reached = word.end
            waiting = ""
        elif intervals:
            last = intervals[-1]
            intervals[-1] = last._replace(text=f"{last.text} {word.text}")
        else:
            waiting += f"{word.text} "
    end = max(seconds, reached)
    if round(end, 3) > round(reached, 3) or not intervals:
        intervals.append(_Interval(reached, end, waiting.strip()))
    return intervals, end


def textgrid(transcript: Transcript) -> str:
    """Returns a Praat TextGrid with one tier, of words."""
    intervals, end = _intervals(transcript.words, transcript.seconds)
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        "xmin = 0",
        f"xmax = {end:.3f}",
        "tiers? <exists>",
        "size = 1",
        "item []:",
        "    item [1]:",
        '        class = "IntervalTier"',
        '        name = "words"',
        "        xmin = 0",
        f"        xmax = {end:.3f}",
        f"        intervals: size = {len(intervals)}",
    ]
    for number, interval in enumerate(intervals, 1):
        quoted = interval.text.replace('"', '""')
        lines += [
            f"        intervals [{number}]:",
            f"            xmin = {interval.start:.3f}",
            f"            xmax = {interval.end:.3f}",
            f'            text = "{quoted}"',
        ]
    return "\n".join(lines) + "\n"


WRITERS: dict[str, Callable[[Transcript], str]] = {"srt": subrip, "vtt": webvtt, "ctm": ctm, "textgrid": textgrid}
