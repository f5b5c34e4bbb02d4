"""Reads the text that is to be aligned: plain lines, SubRip or WebVTT."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import regex

from ctckit.recognizer.data import subtitles
from ctckit.recognizer.data.subtitles import Cue
from ctckit.text.unicode import text_lines

LARGEST_TEXT_BYTES = 16 << 20
_FILE_NAME = re.compile(
    r"^\S*([/\\]\S*|\.[a-z]\w{1,11})$|[\w)]\.[a-z][a-z\d]{1,4}$|^(\.{0,2}|~|\w:)[/\\]\w", re.IGNORECASE
)
# The lines of YouTube's SBV, of SubStation Alpha, and of LRC lyrics.
_OTHER_TIMES = re.compile(r"^(?:(?:Dialogue:[^,]*,)?\d+:\d\d:\d\d\.\d+,\d+:\d\d:|\[\d+:\d\d\.\d+\])", re.MULTILINE)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Tibetan}"
# A line may break before or after a letter of those scripts, but not before a closing mark or after an opening one.
_BREAK = regex.compile(
    rf"(?<=[^\p{{Ps}}\p{{Pi}}เแโใไ])(?=[\p{{L}}\p{{N}}\p{{Ps}}\p{{Pi}}])(?!\p{{Line_Break=CJ}})"
    rf"(?:(?=[\p{{Ps}}\p{{Pi}}]*[{_UNSPACED}])|(?<=[{_UNSPACED}][\p{{P}}\p{{M}}]*))"
)


class Text(NamedTuple):
    """The lines that are to be aligned, and their cues if they came as subtitles."""

    lines: list[str]  # of subtitles, what is spoken in each cue
    cues: list[Cue]


def read(given: str) -> Text:
    """Reads a text from the file that `given` names, or else takes `given` for the words themselves.

    What looks like a name is one, so that a mistyped one is not aligned.
    """
    if os.path.exists(given):
        content = _file_content(given)
    elif _FILE_NAME.search(given):
        raise ValueError(f"{given}: No such file. If those are the words that are spoken, put them in a file")
    else:
        content = given
    if subtitles.TIMES.search(content) or content.lstrip().startswith("WEBVTT"):
        cues = subtitles.cues(content.strip(), given)
        lines = [cue.spoken for cue in cues]
    elif _OTHER_TIMES.search(content):
        raise ValueError(f"{given[:200]} has the times of subtitles; save it as SubRip, WebVTT or plain text")
    else:
        cues = []
        lines = content.split("\n")
    if not "".join(lines).strip():
        raise ValueError("the subtitles hold no spoken words" if cues else "the text is empty")
    return Text([" ".join(line.split()) for line in lines], cues)


def _file_content(name: str) -> str:
    lines = []
    size = 0
    for line in text_lines(Path(name)):
        lines.append(line.rstrip("\r\n"))
        size += len(line.encode())
        if size > LARGEST_TEXT_BYTES:
            raise ValueError(f"{name} is over the limit of {LARGEST_TEXT_BYTES >> 20} MB")
    return "\n".join(lines)


def units(text: str) -> tuple[list[str], list[bool]]:
    """Returns its words, but single letters in scripts without spaces; and whether each is joined to the one before."""
    parts = []
    are_joined = []
    for word in text.split():
        word_parts = [word] if word.isascii() else _BREAK.split(word)
        for index, part in enumerate(word_parts):
            parts.append(part)
            are_joined.append(index > 0)
    return parts, are_joined
