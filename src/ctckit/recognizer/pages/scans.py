"""Finds the scan that a PAGE XML or ALTO file describes. All paths here have forward slashes."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from ctckit.recognizer.features import images
from ctckit.recognizer.pages.layout import Page

# Words by which a folder's name tells what kind of files it holds.
_XML_WORDS = re.compile(r"(alto|page)?xml|alto|page|ocr|htr|gt|(full)?texts?|transcript(ion)?s?|layouts?|annotations?")
_SCAN_WORDS = re.compile(r"tiff?s?|jpe?gs?|jp|pngs?|images?|imgs?|scans?|masters?|originals?|default|max")


class _Folder:
    """A folder's subfolders, and its scans and XML files by their stems."""

    def __init__(self) -> None:
        self.subfolders = set[str]()
        self.xml_stems = set[str]()
        self.scans: dict[str, list[str]] = {}

    def add(self, name: str) -> None:
        if name.lower().endswith(images.SUFFIXES):
            self.scans.setdefault(stem(name), []).append(name)
        elif name.lower().endswith(".xml"):
            self.xml_stems.add(stem(name))


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def place(path: Path) -> str:
    """Returns the path by which a file on the disk is known here."""
    return Path(os.path.abspath(path)).as_posix()


def check_root(root: Path | None) -> None:
    if root is not None and not root.is_dir():
        raise ValueError(f"--images {root} is not a folder")


def _folder_on_disk(path: str) -> _Folder:
    """Returns what a folder on the disk holds, which is nothing if it is not there."""
    folder = _Folder()
    _, subfolders, names = next(os.walk(path), ("", [], []))
    folder.subfolders.update(name for name in subfolders if not name.startswith("."))
    for name in names:
        folder.add(name)
    return folder


def _folders_in_archive(names: Iterable[str]) -> Callable[[str], _Folder]:
    """Returns a function that says what a folder holds, in an archive with those files."""
    folders: dict[str, _Folder] = {}
    for name in names:
        parent, child = posixpath.split(name)
        folders.setdefault(parent or ".", _Folder()).add(child)
        while parent.strip("/"):
            parent, child = posixpath.split(parent)
            folders.setdefault(parent or ".", _Folder()).subfolders.add(child)
    return lambda path: folders.get(path) or _Folder()


def _joined(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


class Scans:
    """Finds pages' scans, and remembers which it found.

    It looks under `root` if there is one, and otherwise near the XML file: on the disk, or among the names of the
    files in its `archive`.
    """

    def __init__(self, root: Path | None = None, archive: Iterable[str] | None = None) -> None:
        check_root(root)
        self._root = None if root is None else place(root)
        self.are_on_disk = archive is None or root is not None
        self._folder = functools.cache(_folder_on_disk) if self.are_on_disk else _folders_in_archive(archive or ())
        self._beside = functools.cache(self._folders_beside)
        # The stems that were found, each with its scan's folder, or with the folder of its whole package.
        self._used = set[tuple[str, str]]()
        self._used_in_packages = set[tuple[str, str]]()

    def find(self, page: Page, xml: str) -> str:
        """Returns the path of the scan of the page that was read from `xml`."""
        written_path = page.image_name.replace("\\", "/")
        written_name = posixpath.basename(written_path)
        names = [written_name, unquote(written_name)] if written_name else []
        stems = [*map(stem, names), stem(xml), stem(stem(xml))]
        for folders, name in self._places(page, written_path, posixpath.dirname(xml), names):
            found = self._named(folders, name) if name else self._with_stem(folders, stems)
            if found:
                chosen = self._chosen(found, page)
                self._note_use(chosen, xml)
                return chosen
        image = f"its image {written_name or stem(xml)!r}"
        if self._root:
            raise ValueError(f"{image} is not under {self._root}")
        advice = "pass --images with the folder of the scans"
        raise ValueError(f"{image} is neither beside it nor in a folder near it; {advice}")

    def is_described(self, path: str) -> bool:
        """Says whether this scan was found for a page, or is another size or format of one that was."""
        folder = _joined(path, "..")
        if (folder, stem(path)) in self._used:
            return True
        package = _joined(folder, "..")
        return (package, stem(path)) in self._used_in_packages and not self._folder(folder).xml_stems

    def note_faulty(self, xml: str) -> None:
        """Takes the scans that are named like a faulty file, and lie near it, as described. The file is reported."""
        home = _joined(xml, "..")
        near = [home, _joined(home, "..")]
        if not self._folder(home).scans:
            near += self._beside(home)
        self._used.update((folder, stem(xml)) for folder in near)

    def _note_use(self, scan: str, xml: str) -> None:
        """Notes a scan as described. A METS package has a folder for each size of it, beside the folder of the XML."""
        folder = _joined(scan, "..")
        home = _joined(xml, "..")
        self._used.add((folder, stem(scan)))
        if folder != home and _joined(folder, "..") == _joined(home, ".."):
            self._used_in_packages.add((_joined(folder, ".."), stem(scan)))

    def _places(self, page: Page, written: str, home: str, names: list[str]) -> Iterator[tuple[list[str], str | None]]:
        """Yields folders to look in together, the likeliest first, with a name or None for any of the right stem."""
        wanted = [*names, None]
        if self._root:
            for folders in self._mirrored(self._root, home):
                for name in wanted:
                    yield folders, name
            return

        for path in filter(None, (page.scan_path, written)):
            folder, name = posixpath.split(path)
            yield [_joined(home, folder)], name
            if folder:  # OCR-D's paths begin in the folder above
                yield [_joined(home, "..", folder)], name
        for name in wanted:
            yield [_joined(home)], name
            yield [_joined(home, "..")], name
        if not self._folder(_joined(home)).scans:  # or else the folders beside it are other volumes
            for name in wanted:
                yield self._beside(home), name

    def _folders_beside(self, home: str) -> list[str]:
        """Returns the folders within and beside this one, but for other volumes and those with XML of their own."""
        near = self._inside(_joined(home))
        for path in self._inside(_joined(home, "..")):
            if _are_of_one_volume(posixpath.basename(home), posixpath.basename(path)):
                near.append(path)
        return [path for path in near if self._folder(path).xml_stems.isdisjoint(self._folder(path).scans)]

    def _mirrored(self, root: str, home: str) -> Iterator[list[str]]:
        """Yields the folders under `root` that repeat an end of the path `home`, the longest first, and then `root`.

        For XML in `a/b/alto` they are `root/a/b/alto` and those within it, `root/a/b` and those within it that are not
        other volumes, and then the same without `a`, and so on.
        """
        parts = [part for part in home.split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            tail = parts[start:]
            mirror = posixpath.join(root, "/".join(tail))
            yield [mirror]
            yield self._inside(mirror)
            if len(tail) > 1:
                above = posixpath.dirname(mirror)
                yield [above]
                yield [path for path in self._inside(above) if _are_of_one_volume(tail[-1], posixpath.basename(path))]
        yield [root]

    def _inside(self, folder: str) -> list[str]:
        return [_joined(folder, name) for name in sorted(self._folder(folder).subfolders)]

    def _named(self, folders: list[str], name: str) -> list[str]:
        """Returns the files of that name in those folders."""
        found = []
        for folder in folders:
            path = _joined(folder, name)
            if self.are_on_disk:  # where it may have any extension
                exists = os.path.isfile(path)
            else:
                exists = name in self._folder(folder).scans.get(stem(name), ())
            if exists:
                found.append(path)
        return found

    def _with_stem(self, folders: list[str], stems: list[str]) -> list[str]:
        """Returns the scans with the first of `stems` that any has: one a folder, in the preferred format."""
        for wanted in stems:
            found = []
            for folder in folders:
                names = self._folder(folder).scans.get(wanted)
                if names:
                    found.append(_joined(folder, min(names, key=_format_rank)))
            if found:
                return found
        return []

    def _chosen(self, found: list[str], page: Page) -> str:
        """Returns the only scan that was found, or else the only one of the page's size."""
        fitting = found
        if len(found) > 1 and self.are_on_disk and page.is_in_pixels:
            fitting = [path for path in found if _size_of(path) == page.size]
        if len(fitting) != 1:
            raise ValueError(f"its image could be {' or '.join(found[:4])}; pass --images with the right folder")
        return fitting[0]


def _are_of_one_volume(xml_folder: str, scan_folder: str) -> bool:
    """Says whether two folders side by side hold one volume's XML and scans, and are not two volumes.

    Only their names can tell `alto` and `tif` from `vol2` and `vol1`: one must name a kind of file, and the other not.
    """
    if _has_word(xml_folder, _XML_WORDS) and not _has_word(scan_folder, _XML_WORDS):
        return True
    return _has_word(scan_folder, _SCAN_WORDS) and not _has_word(xml_folder, _SCAN_WORDS)


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word) for word in re.findall("[a-z]+", name.lower()))


def _format_rank(name: str) -> int:
    return images.SUFFIXES.index(posixpath.splitext(name)[1].lower())


def _size_of(path: str) -> tuple[int, int]:
    with images.opened(path) as image:
        return image.size
