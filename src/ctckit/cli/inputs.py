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
    """A file to read, and the name of its result."""

    file: Path
    name: Path  # of its result within --out-dir, without an extension

    @classmethod
    def of(cls, file: Path) -> "Source":
        return cls(file, Path(file.stem))


class Finder(NamedTuple):
    """Finds the files that a model can read in the folders among the arguments."""

    kind: Input
    finds_lines: bool  # as with --page
    output_format: str
    out_dir: Path | None
    scans: Scans
    skipped: progress.Skipped
    aloud: bool  # whether this process says what it passes over

    def sources(self, paths: Sequence[Path]) -> list[Source]:
        """Returns the files to read, in order.

        A file in a folder is named by its path in there. Several folders also keep their own names.
        """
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
        if not (is_speech or self.finds_lines):
            layouts = self._layout_files(files)
            if layouts:
                return layouts
        readable = [file for file in files if self._is_readable(file)]
        others = len(files) - len(readable)
        if readable and others and self.aloud:
            noun = "file" if others == 1 else "files"
            progress.say(f"{folder}: passed over {others} other {noun} with no {self.kind.noun}")
        return readable

    def _is_readable(self, file: Path) -> bool:
        suffix = file.suffix.lower()
        if suffix in self.kind.suffixes or (self.finds_lines and suffix == ".pdf"):
            return True
        return not isinstance(self.kind, LineImages) and containers.holds_sound(file)

    def _layout_files(self, files: list[Path]) -> list[Path]:
        """Returns the PAGE XML and ALTO files, and names the scans that none of them describes.

        Of a scan that both formats describe, one format is taken.
        """
        chosen = []
        by_scan: dict[str, dict[str, list[Path]]] = {}  # and then by format
        for file in filter(opening.is_xml, files):
            try:
                page = opening.read_layout(file)
                scan = self.scans.find(page, place(file))
            except layout.NoLayoutError:
                continue
            except (ValueError, OSError):  # which is reported in its turn
                chosen.append(file)
                self.scans.note_faulty(place(file))
            else:
                by_format = by_scan.setdefault(scan, {})
                by_format.setdefault(page.format, []).append(file)
        for by_format in by_scan.values():
            chosen += by_format.get(self.output_format) or by_format.get("page") or by_format["alto"]
        if not chosen:
            return []
        for file in files:
            if file.suffix.lower() in images.SUFFIXES and not self.scans.is_described(place(file)):
                self.skipped(str(file), "no PAGE XML or ALTO file describes it; read it by itself with --page")
        return sorted(chosen)


def _below_the_shared_top(folder: Path, folders: list[Path]) -> Path:
    """Returns the folder's path from the deepest folder that holds all those on its drive."""
    absolute = Path(place(folder))
    top = os.path.commonpath([other for other in folders if other.drive == absolute.drive])
    return absolute.relative_to(top)
