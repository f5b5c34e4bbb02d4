"""Reads the text that is to be aligned: plain lines, SubRip or WebVTT."""

import html
import os
import re
from pathlib import Path
from typing import NamedTuple

import regex

from ctckit.runtime.extras import needs_extra
from ctckit.text.unicode import text_lines

LARGEST_TEXT_BYTES = 16 << 20
_FILE_NAME = re.compile(
    r"^\S*([/\\]\S*|\.[a-z]\w{1,11})$|[\w)]\.[a-z][a-z\d]{1,4}$|^(\.{0,2}|~|\w:)[/\\]\w", re.IGNORECASE
)
_TIMES = re.compile(r"^[ \t]*[\d:]+:\d+(?:[.,]\d+)?[ \t]*-->", re.MULTILINE)
# The lines of YouTube's SBV, of SubStation Alpha, and of LRC lyrics.
_OTHER_TIMES = re.compile(r"^(?:(?:Dialogue:[^,]*,)?\d+:\d\d:\d\d\.\d+,\d+:\d\d:|\[\d+:\d\d\.\d+\])", re.MULTILINE)
_TAGS = {"srt": re.compile(r"(?i)</?(?:[bius]|font)\b[^<>]*>|\{\\[^{}]*\}|\u2060"), "vtt": re.compile(r"<[^<>]*>")}
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Tibetan}"
# A line may break before or after a letter of those scripts, but not before a closing mark or after an opening one.
_BREAK = regex.compile(
    rf"(?<=[^\p{{Ps}}\p{{Pi}}เแโใไ])(?=[\p{{L}}\p{{N}}\p{{Ps}}\p{{Pi}}])(?!\p{{Line_Break=CJ}})"
    rf"(?:(?=[\p{{Ps}}\p{{Pi}}]*[{_UNSPACED}])|(?<=[{_UNSPACED}][\p{{P}}\p{{M}}]*))"
)


class Cue(NamedTuple):
    lines: list[str]  # as plain text
    markup: str  # as it was written
    format: str


class Text(NamedTuple):
    lines: list[str]  # of subtitles, one for each cue
    cues: list[Cue]


def read(given: str) -> Text:
    """A file's name, or the words themselves. What looks like a name is one, so that a mistyped one is not aligned."""
    content = given
    if os.path.exists(given):
        parts, size = [], 0
        for line in text_lines(Path(given)):
            parts.append(line.rstrip("\r\n"))
            if (size := size + len(line.encode())) > LARGEST_TEXT_BYTES:
                raise ValueError(f"{given} is over the limit of {LARGEST_TEXT_BYTES >> 20} MB")
        content = "\n".join(parts)
    elif _FILE_NAME.search(given):
        raise ValueError(f"{given}: No such file. If those are the words that are spoken, put them in a file")
    cues = _cues(content.strip(), given) if _TIMES.search(content) or content.lstrip().startswith("WEBVTT") else None
    if cues is None and _OTHER_TIMES.search(content):
        raise ValueError(f"{given[:200]} has the times of subtitles; save it as SubRip, WebVTT or plain text")
    lines = content.split("\n") if cues is None else [" ".join(cue.lines) for cue in cues]
    if not "".join(lines).strip():
        raise ValueError("the text is empty")
    return Text([" ".join(line.split()) for line in lines], cues or [])


def _cues(content: str, name: str) -> list[Cue]:
    with needs_extra("speech", "Reading subtitles"):
        import srt
        import webvtt
    form = "vtt" if content.startswith("WEBVTT") else "srt"
    try:
        if form == "vtt":
            texts = [caption.raw_text for caption in webvtt.from_string(content)]
        else:
            texts = [subtitle.content for subtitle in srt.parse(content)]
    except (srt.SRTParseError, srt.TimestampParseError, webvtt.errors.MalformedCaptionError):
        texts = None
    # The parsers pass over a cue that they cannot read, or take it into the one before.
    filled = len(re.findall(_TIMES.pattern + r".*\n.", content, re.MULTILINE))
    if texts is None or len(texts) < filled:
        raise ValueError(f"{name[:200]} has the times of subtitles, but is not whole SubRip or WebVTT")
    cues = []
    for text in texts:
        markup = "\n".join(line for line in text.split("\n") if line.strip())
        plain = html.unescape(_TAGS[form].sub("", markup)) if form == "vtt" else _TAGS[form].sub("", markup)
        if lines := [line.strip() for line in plain.split("\n") if line.strip()]:
            cues.append(Cue(lines, re.sub(r"<[\d:.]+>", "", markup) if form == "vtt" else markup, form))
    return cues


def units(text: str) -> tuple[list[str], list[bool]]:
    """Its words, but single letters in scripts without spaces; and whether each is joined to the one before."""
    words = [[word] if word.isascii() else _BREAK.split(word) for word in text.split()]
    return [part for word in words for part in word], [at > 0 for word in words for at in range(len(word))]
