"""Finds the transcribed lines of a data set that consists of PAGE XML or ALTO files and their scans."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ctckit.recognizer.data.lines import Store
from ctckit.recognizer.data.preparing import PageLines, Task, reason
from ctckit.recognizer.data.sources import Entry
from ctckit.recognizer.features.inputs import Input
from ctckit.recognizer.pages import layout, scans
from ctckit.recognizer.pages.opening import is_xml

LINE_MARK = ", text line "  # between the name of a page and a line's id


class _ParsedPage(NamedTuple):
    """A page whose XML has been read, and whose scan is still to be found."""

    name: PurePosixPath  # of its XML file, within the data set
    page: layout.Page


class PageFinder:
    """Goes through the pages of the data set at `path`.

    `entries` lists its files anew at each call. `is_ours` says whether a file belongs to this process's share, and
    `skip` is told the name of whatever cannot be used, and why.
    """

    def __init__(
        self,
        path: Path,
        entries: Callable[[], Iterator[Entry]],
        is_ours: Callable[[object], bool],
        skip: Callable[[str, str], None],
    ) -> None:
        self._entries = entries
        self._is_ours = is_ours
        self._skip = skip
        self._folder: Path | None = None  # where the files' names begin; an archive has none
        if path.is_dir():
            self._folder = path
        elif is_xml(path):
            self._folder = path.parent
        self._faulty_names = list[PurePosixPath]()
        self.has_pages = False

    def texts(self) -> Iterator[str]:
        """Yields the text of each line. A page that is there in both formats counts once."""
        formats: dict[tuple[str, int], str] = {}
        for name, page in self._parsed_pages():
            texts = [line.text for line in page.lines if line.text]
            stem = scans.stem(page.image_name.replace("\\", "/")) or name.stem
            first_format = formats.setdefault((stem, hash(tuple(sorted(texts)))), page.format)
            if first_format == page.format:
                yield from texts

    def tasks(
        self, store: Store, kind: Input, image_names: list[str], xml_names: list[str], scans_folder: Path | None
    ) -> Iterator[Task]:
        """Adds the transcribed lines to `store`, and yields for each page the task of cutting them out."""
        archived_names = [*image_names, *xml_names] if self._folder is None else None
        finder = scans.Scans(scans_folder, archived_names)
        waiting = dict[str, Task]()  # by the name of their scan in the archive
        for scan, parsed in self._transcribed_pages(finder):
            task = self._store_lines(store, kind, parsed)
            if task is None:
                continue
            if finder.are_on_disk:
                yield _with_image(task, Path(scan))
            else:
                waiting[scan] = task
        if waiting:  # a tar is cheap to read only in order, so its scans take a second pass
            for entry in self._entries():
                task = waiting.get(str(entry.name))
                if task:
                    yield _with_image(task, entry.read())
        if self.has_pages and scans_folder is None:
            self._skip_undescribed(finder, image_names)

    def _parsed_pages(self) -> Iterator[_ParsedPage]:
        """Yields the PAGE XML and ALTO files. Faulty ones are reported, and XML of other kinds is passed over."""
        for entry in self._entries():
            if not is_xml(entry.name):
                continue
            try:
                page = layout.parse(entry.read(layout.LARGEST_XML_BYTES))
            except layout.NoLayoutError:
                continue
            except (ValueError, OSError) as error:
                self._skip_page(entry.name, error)
            else:
                self.has_pages = True
                yield _ParsedPage(entry.name, page)

    def _transcribed_pages(self, finder: scans.Scans) -> Iterator[tuple[str, _ParsedPage]]:
        """Yields the path of each scan, with the first page that has text for it."""
        formats = dict[str, str]()
        for parsed in self._parsed_pages():
            page = parsed.page
            has_text = any(line.text for line in page.lines)
            try:
                scan = finder.find(page, self._path_of(parsed.name))
                if has_text and formats.get(scan) == page.format:
                    raise ValueError(f"another file already describes {scan}")
            except (ValueError, OSError) as error:
                self._skip_page(parsed.name, error)
                continue
            if has_text and scan not in formats:
                formats[scan] = page.format
                yield scan, parsed

    def _store_lines(self, store: Store, kind: Input, parsed: _ParsedPage) -> Task | None:
        """Stores a page's transcribed lines. Returns their task, which still lacks its image, if there are any."""
        if not self._is_ours(parsed.name):
            return None
        page = parsed.page
        numbers = []
        outlines = []
        for line in page.lines:
            if not line.text:
                continue
            name = f"{parsed.name}{LINE_MARK}{line.name}"
            if line.fault:
                self._skip(name, line.fault)
            else:
                numbers.append(store.add(name, kind, line.text))
                outlines.append(line.outline)
        if not numbers:
            return None
        return Task(numbers[0], kind, PageLines(b"", outlines, page.size, page.is_in_pixels, page.unit))

    def _skip_page(self, name: PurePosixPath, error: Exception) -> None:
        self._faulty_names.append(name)
        if self._is_ours(name):
            self._skip(str(name), reason(error))

    def _skip_undescribed(self, finder: scans.Scans, image_names: list[str]) -> None:
        """Reports the images that no page describes, but for those whose XML was itself reported."""
        for xml_name in self._faulty_names:
            finder.note_faulty(self._path_of(xml_name))
        for name in image_names:
            if self._is_ours(name) and not finder.is_described(self._path_of(name)):
                self._skip(name, "no PAGE XML or ALTO file describes it")

    def _path_of(self, name: str | PurePosixPath) -> str:
        """Returns the path by which `Scans` knows one of the data set's files."""
        return str(name) if self._folder is None else scans.place(self._folder / str(name))


def _with_image(task: Task, image: Path | bytes) -> Task:
    return task._replace(source=task.source._replace(image=image))
