"""Writes timed words as subtitles, CTM and Praat TextGrids. The words stay text in each."""

import html
import re
from collections.abc import Callable, Iterator, Sequence

from ctckit.recognizer.output.cues import TimedWord, Transcript, cues

# SubRip has no escapes. An invisible joiner goes into what a player would take for markup or for a time.
_SUBRIP_MARKUP = re.compile(r"<(?=[^<>]*>)|\{(?=\\|\w:)|\\(?=[Nnh])|:\d\d[,.]\d+\s*--(?=>)")
# Where a spreadsheet would begin a formula: at the start of a cell, also if it splits at commas or drops quotes.
_FORMULA = re.compile(r'(?:^|(?<=[,;]))(?=["\s]*(?:[=@＝＠]|[-+－＋].))')


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _blocks(transcript: Transcript, form: str, point: str, escaped: Callable[[str], str]) -> Iterator[str]:
    """A cue that came in this format keeps its markup."""
    for start, end, lines, given in cues(transcript):
        text = given.markup if given is not None and given.format == form else escaped("\n".join(lines))
        yield f"{_clock(start, point)} --> {_clock(end, point)}\n{text}\n\n"


def as_cell(text: str) -> str:
    """Returns the text for a row of cells between tabs. An invisible joiner keeps a spreadsheet from running it."""
    return _FORMULA.sub("\u2060", text)


def labels(words: Sequence[TimedWord]) -> str:
    """Returns a line for each word, as Audacity imports labels."""
    return "".join(f"{round(word.start, 3)}\t{round(word.end, 3)}\t{as_cell(word.text)}\n" for word in words)


def subrip(transcript: Transcript) -> str:
    blocks = _blocks(transcript, "srt", ",", lambda text: _SUBRIP_MARKUP.sub("\\g<0>\u2060", text))
    return "".join(f"{number}\n{block}" for number, block in enumerate(blocks, 1))


def webvtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(_blocks(transcript, "vtt", ".", lambda text: html.escape(text, quote=False)))


def ctm(transcript: Transcript) -> str:
    name = re.sub(r"\s|^;", "_", transcript.name)  # fields are parted by spaces, and ;; begins a comment
    source = f"{name} {transcript.channel}"
    return "".join(
        f"{source} {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence or 0:.3f}\n"
        for word in transcript.words
    )


def textgrid(transcript: Transcript) -> str:
    """Writes one tier of words. Praat has no empty intervals, so a word with no frames joins its neighbour."""
    intervals: list[tuple[float, float, str]] = []
    reached, waiting = 0.0, ""
    for word in transcript.words:
        if word.end > word.start:
            intervals += [(reached, word.start, "")] * (word.start > reached) + [
                (word.start, word.end, waiting + word.text)
            ]
            reached, waiting = word.end, ""
        elif intervals:
            intervals[-1] = *intervals[-1][:2], f"{intervals[-1][2]} {word.text}"
        else:
            waiting += f"{word.text} "
    end = max(transcript.seconds, reached)
    intervals += [(reached, end, waiting.strip())] * (round(end, 3) > round(reached, 3) or not intervals)
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {end:.3f}"]
    lines += ["tiers? <exists>", "size = 1", "item []:", "    item [1]:"]
    tier = [
        'class = "IntervalTier"',
        'name = "words"',
        "xmin = 0",
        f"xmax = {end:.3f}",
        f"intervals: size = {len(intervals)}",
    ]
    for number, (start, stop, text) in enumerate(intervals, 1):
        quoted = text.replace('"', '""')
        tier += [
            f"intervals [{number}]:",
            f"    xmin = {start:.3f}",
            f"    xmax = {stop:.3f}",
            f'    text = "{quoted}"',
        ]
    return "\n".join([*lines, *(f"        {line}" for line in tier), ""])


WRITERS: dict[str, Callable[[Transcript], str]] = {"srt": subrip, "vtt": webvtt, "ctm": ctm, "textgrid": textgrid}
