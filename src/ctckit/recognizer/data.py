"""Pairs line images with the `.gt.txt` transcripts beside them."""

import unicodedata
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ctckit.recognizer import images, sources
from ctckit.text.unicode import decode_text, normalize_text

TRANSCRIPT_SUFFIX = ".gt.txt"
LARGEST_TRANSCRIPT_BYTES = 64 << 10
Skip = Callable[[str, str], None]  # told the name of each line that cannot be used, and why


class Line(NamedTuple):
    name: str
    columns: np.ndarray  # as `images.line_columns` gives them
    text: str


def read_lines(path: Path, split: str | None, height: int, skip: Skip) -> list[Line]:
    """The usable lines under `path`, sorted by name. With `split`, only those under a folder of that name."""
    pictures: dict[PurePosixPath, np.ndarray | str] = {}  # a string says why the file is of no use
    transcripts: dict[str, tuple[PurePosixPath, str, str | None]] = {}
    folders: set[str] = set()
    whole = split is None or (path.is_dir() and path.resolve().name == split)
    for entry in sources.entries(path):
        folders.update(entry.name.parts[:-1])
        if not (whole or split in entry.name.parts[:-1]):
            continue
        if entry.name.name.lower().endswith(TRANSCRIPT_SUFFIX):
            key = _key(str(entry.name)[: -len(TRANSCRIPT_SUFFIX)])
            try:
                transcripts[key] = entry.name, read_transcript(entry.read(LARGEST_TRANSCRIPT_BYTES)), None
            except (ValueError, OSError) as error:
                transcripts[key] = entry.name, "", reason(error)
        elif entry.name.suffix.lower() in images.SUFFIXES:
            try:
                pictures[entry.name] = images.line_columns(entry.read(), height)
            except (ValueError, OSError) as error:
                pictures[entry.name] = reason(error)
    if not whole and split not in folders:
        present = ", ".join(sorted(folders)[:20]) or "none"
        raise ValueError(f"{path} has no folder named {split!r}; its folders are: {present}")
    if not pictures or not transcripts:
        raise ValueError(f"{path} has no line images with {TRANSCRIPT_SUFFIX} files beside them")

    lines, unpaired = [], set(transcripts)
    for name, picture in sorted(pictures.items(), key=lambda item: item[0]):
        # a.png.gt.txt, a.gt.txt, and a.gt.txt for OCRopus's a.bin.png or a.nrm.png
        stem = name.with_suffix("")
        stems = [name, stem, *([stem.with_suffix("")] if stem.suffix in (".bin", ".nrm", ".raw") else [])]
        keys = [key for key in map(_key, stems) if key in transcripts]
        if not keys:
            skip(str(name), f"there is no {stem.name}{TRANSCRIPT_SUFFIX} beside it")
            continue
        unpaired.discard(keys[0])
        transcript, text, fault = transcripts[keys[0]]
        if isinstance(picture, str):
            skip(str(name), picture)
        elif fault:
            skip(str(transcript), fault)
        else:
            lines.append(Line(str(name), picture, text))
    for key in sorted(unpaired):
        skip(str(transcripts[key][0]), "there is no image beside it")
    if not lines:
        raise ValueError(f"none of the lines in {path} can be used")
    return lines


def read_transcript(data: bytes) -> str:
    rows = [row for row in decode_text(data).splitlines() if row.strip()]
    if len(rows) != 1:
        raise ValueError(
            f"the transcript has {len(rows)} lines of text, not one" if rows else "the transcript is empty"
        )
    return normalize_text(rows[0])


def reason(error: Exception) -> str:
    """An error's message without the path, which the caller names."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def _key(stem: object) -> str:
    return unicodedata.normalize("NFC", str(stem))  # macOS decomposes file names
