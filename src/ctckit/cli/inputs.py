"""Which files `ctckit recognize` reads for its arguments, and what their results are called."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ctckit.cli import progress
from ctckit.recognizer.data import sources
from ctckit.recognizer.features import containers, images
from ctckit.recognizer.features.inputs import Input, LineImages
from ctckit.recognizer.pages import layout, opening
from ctckit.recognizer.pages.scans import Scans, place


class Source(NamedTuple):
    file: Path
    name: Path  # of its result within --out-dir, without an extension

    @classmethod
    def of(cls, file: Path) -> "Source":
        return cls(file, Path(file.stem))


class Finder(NamedTuple):
    kind: Input
    finds_lines: bool
    output_format: str
    out_dir: Path | None
    scans: Scans
    skipped: progress.Skipped
    tells: bool

    def sources(self, paths: Sequence[Path]) -> list[Source]:
        """A file in a folder is named by its path in there. Several folders also keep their own names."""
        folders = [Path(place(path)) for path in paths if path.is_dir()]
        found = []
        for path in paths:
            files = self._in_folder(path) if path.is_dir() else None
            if files:
                within = _below_the_shared_top(path, folders)
                found += [Source(file, within / file.relative_to(path).with_suffix("")) for file in files]
            else:  # an empty folder stays, and is reported in its turn
                found.append(Source.of(path))
        return found

    def _in_folder(self, folder: Path) -> list[Path]:
        """Returns its PAGE XML and ALTO files, or else all that the model reads."""
        files = sorted(folder / entry.name for entry in sources.entries(folder))
        results = Path(place(self.out_dir or folder))
        if Path(place(folder)) in results.parents:  # earlier results within the folder are no input
            files = [file for file in files if results not in Path(place(file)).parents]
        is_speech = not isinstance(self.kind, LineImages)
        described = [] if is_speech or self.finds_lines else self._described(files)
        if described:
            return described
        suffixes = (*self.kind.suffixes, *[".pdf"] * self.finds_lines)
        found = [
            file for file in files if file.suffix.lower() in suffixes or (is_speech and containers.holds_sound(file))
        ]
        others = len(files) - len(found)
        if found and others and self.tells:
            progress.say(f"{folder}: passed over {others} other file{'s' * (others > 1)} with no {self.kind.noun}")
        return found

    def _described(self, files: list[Path]) -> list[Path]:
        """Of a scan that both formats describe, one file is taken. Scans that none describes are named."""
        faulty = []
        by_scan = dict[str, dict[str, list[Path]]]()
        for file in filter(opening.is_xml, files):
            try:
                page = opening.read_layout(file)
                by_scan.setdefault(self.scans.find(page, place(file)), {}).setdefault(page.format, []).append(file)
            except layout.NoLayoutError:
                continue
            except (ValueError, OSError):  # which is reported in its turn
                faulty.append(file)
                self.scans.note_faulty(place(file))
        chosen = faulty.copy()
        for formats in by_scan.values():
            chosen += formats.get(self.output_format) or formats.get("page") or formats["alto"]
        for file in files if chosen else ():
            if file.suffix.lower() in images.SUFFIXES and not self.scans.is_described(place(file)):
                self.skipped(str(file), "no PAGE XML or ALTO file describes it; read it by itself with --page")
        return sorted(chosen)


def _below_the_shared_top(folder: Path, folders: list[Path]) -> Path:
    own = Path(place(folder))
    return own.relative_to(os.path.commonpath([other for other in folders if other.drive == own.drive]))
