"""Writes timed words as subtitles, CTM and Praat TextGrids. The words stay text in each."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

LINE_CHARACTERS, CUE_SECONDS = 42, 7.0  # at most, with two lines a cue: the usual rules for subtitles
_PAUSE_SECONDS, _SHORTEST_CUE_SECONDS = 0.8, 1.0
# SubRip has no escapes. An invisible joiner goes into what a player would take for markup or for a time.
_SUBRIP_MARKUP = re.compile(r"(<)(?=/?(?:[bius]|font|br)\b[^<>]*>)|(\{)(?=\\)|(:\d\d[,.]\d+\s*--)(?=>)", re.IGNORECASE)


class TimedWord(NamedTuple):
    text: str
    start: float
    end: float
    confidence: float | None
    wildcard: bool


class Transcript(NamedTuple):
    name: str
    seconds: float
    words: Sequence[TimedWord]


def _lines(words: Sequence[TimedWord]) -> list[str]:
    """One line, or else the two most even."""
    texts = [word.text for word in words]
    if len(whole := " ".join(texts)) <= LINE_CHARACTERS or len(texts) == 1:
        return [whole]
    splits = ([" ".join(texts[:at]), " ".join(texts[at:])] for at in range(1, len(texts)))
    return min(splits, key=lambda lines: max(map(len, lines)))


def cues(transcript: Transcript) -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's start, end and lines. A cue ends with a sentence, at a pause, or when it is full."""
    groups: list[list[TimedWord]] = []
    for word in transcript.words:
        group = groups[-1] if groups else []
        fits = bool(group) and max(map(len, _lines([*group, word]))) <= LINE_CHARACTERS
        if fits and word.end > word.start:
            has_ended = re.search(r"[.!?。！？][\"'”’»)]*$", group[-1].text) and group[-1].end - group[0].start > 1
            fits = (
                word.start - group[-1].end < _PAUSE_SECONDS
                and word.end - group[0].start <= CUE_SECONDS
                and not has_ended
            )
        if fits:
            group.append(word)
        else:
            groups.append([word])
    for group, limit in zip(groups, [*(group[0].start for group in groups[1:]), transcript.seconds], strict=False):
        start = group[0].start
        yield start, max(group[-1].end, min(start + _SHORTEST_CUE_SECONDS, limit), start + 0.001), _lines(group)


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def subrip(transcript: Transcript) -> str:
    blocks = []
    for number, (start, end, lines) in enumerate(cues(transcript), 1):
        text = _SUBRIP_MARKUP.sub(lambda match: match[0] + "\u2060", "\n".join(lines))
        blocks.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text}\n\n")
    return "".join(blocks)


def webvtt(transcript: Transcript) -> str:
    blocks = ["WEBVTT\n\n"]
    for start, end, lines in cues(transcript):
        text = html.escape("\n".join(lines), quote=False)
        blocks.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{text}\n\n")
    return "".join(blocks)


def ctm(transcript: Transcript) -> str:
    name = re.sub(r"\s|^;", "_", transcript.name)  # fields are parted by spaces, and ;; begins a comment
    return "".join(
        f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence or 0:.3f}\n"
        for word in transcript.words
    )


def textgrid(transcript: Transcript) -> str:
    """One tier of words. Praat has no empty intervals, so a word with no frames joins its neighbour."""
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
