"""Finds a data set's inputs and their transcripts, in a folder, an archive, a manifest or pages of XML."""

import itertools
import os
import re
import sqlite3
import unicodedata
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ctckit.recognizer.data import manifests, preparing, sources
from ctckit.recognizer.data.lines import INDEX, Lines, Store, restored, stored
from ctckit.recognizer.data.preparing import Task, reason
from ctckit.recognizer.data.rows import Row
from ctckit.recognizer.features import audio, images
from ctckit.recognizer.features.inputs import Input, LineImages
from ctckit.recognizer.pages import layout, scans
from ctckit.recognizer.pages.opening import is_xml
from ctckit.text.unicode import decode_text, normalize_text

# The first is ours. The others count only beside an input, as any folder may hold a README.txt.
TRANSCRIPT_SUFFIXES = ".gt.txt", ".txt", ".lab"
LIST_SUFFIX = ".trans.txt"  # LibriSpeech's: each line is a recording's name and its text
LARGEST_TRANSCRIPT_BYTES = 64 << 10
LARGEST_LIST_BYTES = 16 << 20
_LINE_MARK = ", text line "  # between the name of a page and a line's id
Skip = Callable[[str, str], None]  # told the name of each line that cannot be used, and why


def read_lines(
    path: Path,
    split: str | None,
    kinds: Sequence[Input],
    skip: Skip,
    workers: int = 0,
    share: tuple[int, int] = (0, 1),
    root: Path | None = None,
    scans_folder: Path | None = None,
) -> Lines:
    """Returns the usable lines of `path`, sorted by name, which must all be of one of `kinds`.

    With `split`, only those under a folder of that name. `share` is (i, n), for part i of n, which may be empty.
    `root` is where a list's relative paths begin, and `scans_folder` is where the images of pages are.
    """
    if root is not None and not root.is_dir():
        raise ValueError(f"--root {root} is not a folder")
    scans.check_root(scans_folder)
    reader = _Reader(*_located(path, split), kinds, skip, share, root)
    try:
        for number, features in preparing.prepared(reader.listed() if reader.is_manifest else reader.found(), workers):
            reader.store.complete(number, features)
        reader.pair()
        for number, features in preparing.prepared(reader.pages(scans_folder), workers):
            reader.store.complete(number, features)
        return reader.lines()
    except sqlite3.OperationalError as error:
        raise ValueError(
            f"cannot keep the features in the temporary folder ({error}); set TMPDIR to a larger one"
        ) from None


def read_texts(path: Path, split: str | None, kinds: Sequence[Input], skip: Skip) -> Iterator[str]:
    """Yields the transcripts of a data set, whose inputs need not be there."""
    reader = _Reader(*_located(path, split), kinds, skip, (0, 1), None, reads_inputs=False)
    count = 0
    for _ in reader.listed() if reader.is_manifest else reader.found():
        pass
    reader.pair()
    reader.check_split()
    for text in reader.texts():
        count += 1
        yield text
    if not count:
        raise ValueError(f"{path} has no transcripts, such as {TRANSCRIPT_SUFFIXES[0]} files, PAGE XML or ALTO")


def _located(path: Path, split: str | None) -> tuple[Path, str | None]:
    listed = _list_in(path / split) if split else None
    if listed:
        return listed, None
    return _list_in(path) or path, split


def read_transcript(data: bytes) -> str:
    rows = [row for row in decode_text(data).splitlines() if row.strip()]
    if len(rows) != 1:
        raise ValueError(
            f"the transcript has {len(rows)} lines of text, not one" if rows else "the transcript is empty"
        )
    return normalize_text(rows[0])


def _spoken(transcript: str, kind_name: str) -> str:
    """Returns the words of a transcript.

    TIMIT's transcripts begin with the recording's first and last sample numbers.
    """
    return transcript if kind_name == LineImages.name else re.sub(r"^0 [1-9]\d{3,6} (?=\D)", "", transcript)


def _is_manifest(path: Path) -> bool:
    return path.is_file() and path.name.lower().removesuffix(".gz").endswith(manifests.SUFFIXES)


def _list_in(folder: Path) -> Path | None:
    """Returns the list that a toolkit keeps in a data set's folder, unless the inputs have transcripts of their own."""
    listed = next(filter(os.path.isfile, (folder / name for name in manifests.USUAL_NAMES)), None)
    if not listed:
        return None
    for _, _, names in os.walk(folder):
        stems = {
            name.partition(".")[0] for name in map(str.lower, names) if name.endswith(images.SUFFIXES + audio.SUFFIXES)
        }
        for name in map(str.lower, names) if stems else ():
            if name.endswith(LIST_SUFFIX) or (name.endswith(TRANSCRIPT_SUFFIXES) and name.partition(".")[0] in stems):
                return None
    return listed


def _key(name: object) -> bytes:
    return stored(unicodedata.normalize("NFC", str(name)))  # macOS decomposes file names


class _Reader:
    def __init__(
        self,
        path: Path,
        split: str | None,
        kinds: Sequence[Input],
        skip: Skip,
        share: tuple[int, int],
        root: Path | None,
        reads_inputs: bool = True,
    ) -> None:
        self.path = path
        self.split = split
        self.kinds = kinds
        self.skip = skip
        self.share = share
        # The second is Common Voice's, and Kaldi's paths begin where its scripts are run.
        self.roots = [root] if root else [path.parent, path.parent / "clips", Path()]
        self.store = Store()
        self.folders = set[str]()
        self.paired_kinds = set[str]()
        self.xml_names = list[str]()
        self.reads_inputs = reads_inputs
        self.faulty_pages = list[PurePosixPath]()
        self.has_split = split is None or (path.is_dir() and path.resolve().name == split)
        self.takes_all = self.has_split
        self.is_manifest = _is_manifest(path)

    def found(self) -> Iterator[Task]:
        """Yields the inputs of a folder or an archive. Transcripts go to the store on the way."""
        for entry in self._entries():
            name = entry.name.name.lower()
            if name.endswith(".xml"):
                self.xml_names.append(str(entry.name))
            elif name.endswith(LIST_SUFFIX):
                self._add_list(entry)
            elif suffix := next(filter(name.endswith, TRANSCRIPT_SUFFIXES), None):
                self._add_transcript(entry, suffix)
            elif (kind := self._kind_of(name)) and not (self.reads_inputs and self._is_ours(entry.name)):
                self.store.add(str(entry.name), kind)
            elif kind:
                try:
                    content = entry.read()
                except (ValueError, OSError) as error:
                    self.store.add(str(entry.name), kind, fault=reason(error))
                else:
                    yield Task(self.store.add(str(entry.name), kind), kind, content)

    def pages(self, root: Path | None) -> Iterator[Task]:
        """Yields the transcribed lines of PAGE XML and ALTO files, unless some inputs have transcripts of their own."""
        kind = self._kind_of(".png")
        if self.paired_kinds or not (self.xml_names and kind):
            return
        query = "SELECT name FROM lines WHERE kind = ? ORDER BY name"
        pictures = [restored(name) for (name,) in self.store.execute(query, (kind.name,))]
        for table in ("lines", "features", "transcripts"):
            self.store.execute(f"DELETE FROM {table}")
        folder = self.path if self.path.is_dir() else self.path.parent if is_xml(self.path) else None
        finder = scans.Scans(root, [*pictures, *self.xml_names] if folder is None else None)

        def path_of(name: object) -> str:
            return str(name) if folder is None else scans.place(folder / str(name))

        formats = dict[str, str]()
        waiting = dict[str, Task]()
        for entry, page in self._layouts():
            self.paired_kinds.add(kind.name)
            try:
                image = finder.find(page, path_of(entry.name))
                if formats.get(image) == page.format and any(line.text for line in page.lines):
                    raise ValueError(f"another file already describes {image}")
            except (ValueError, OSError) as error:
                self._skip_page(entry, error)
                continue
            if image in formats or not any(line.text for line in page.lines):
                continue
            formats[image] = page.format
            task = self._page_task(entry, page, kind)
            if task and finder.are_on_disk:
                yield task._replace(source=task.source._replace(image=Path(image)))
            elif task:
                waiting[image] = task
        for entry in self._entries() if waiting else ():
            task = waiting.get(str(entry.name))
            if task:
                yield task._replace(source=task.source._replace(image=entry.read()))
        for xml in self.faulty_pages:
            finder.note_faulty(path_of(xml))
        for name in pictures if self.paired_kinds and root is None else ():
            if self._is_ours(name) and not finder.is_described(path_of(name)):
                self.skip(name, "no PAGE XML or ALTO file describes it")

    def _layouts(self) -> Iterator[tuple[sources.Entry, layout.Page]]:
        for entry in (entry for entry in self._entries() if is_xml(entry.name)):
            try:
                page = layout.parse(entry.read(layout.LARGEST_XML_BYTES))
            except layout.NoLayoutError:
                continue
            except (ValueError, OSError) as error:
                self._skip_page(entry, error)
            else:
                yield entry, page

    def _skip_page(self, entry: sources.Entry, error: Exception) -> None:
        self.faulty_pages.append(entry.name)
        if self._is_ours(entry.name):
            self.skip(str(entry.name), reason(error))

    def _page_task(self, entry: sources.Entry, page: layout.Page, kind: Input) -> Task | None:
        """Stores a page's transcribed lines. The task still lacks its image."""
        numbers = []
        outlines = []
        for line in page.lines if self._is_ours(entry.name) else ():
            name = f"{entry.name}{_LINE_MARK}{line.name}"
            if line.text and line.fault:
                self.skip(name, line.fault)
            elif line.text:
                numbers.append(self.store.add(name, kind, line.text))
                outlines.append(line.outline)
        source = preparing.PageLines(b"", outlines, page.size, page.is_in_pixels, page.unit)
        return Task(numbers[0], kind, source) if numbers else None

    def _entries(self) -> Iterator[sources.Entry]:
        if is_xml(self.path) and self.path.is_file():
            return iter([sources.Entry(PurePosixPath(self.path.name), self.path.stat().st_size, self.path.read_bytes)])
        return (entry for entry in sources.entries(self.path) if self._is_in_split(entry.name.parts[:-1]))

    def listed(self) -> Iterator[Task]:
        """Yields the inputs of a manifest."""
        rows = manifests.rows(self.path)
        top = list(itertools.islice(rows, 50))
        names_transcripts = all(row.fault or row.text.strip().lower().endswith(TRANSCRIPT_SUFFIXES) for row in top)
        for count, row in enumerate(itertools.chain(top, rows)):
            if count == sources.MOST_FILES:
                raise ValueError(f"{self.path} has more than {sources.MOST_FILES:,} rows, which is the limit")
            file = PurePosixPath(row.path.replace("\\", "/"))
            text = normalize_text(row.text)
            if not row.fault and not self._is_in_split(file.parts[:-1] if row.split is None else (row.split,)):
                continue
            kind = self._kind_of(file.name.lower()) or self.kinds[0]
            name = str(file)
            fault = row.fault or (None if text else "the transcript is empty")
            if names_transcripts and not fault:
                try:
                    place = self._place(row.text.strip())
                    entry = sources.Entry(file, place.stat().st_size, place.read_bytes)
                    text = _spoken(read_transcript(entry.read(LARGEST_TRANSCRIPT_BYTES)), kind.name)
                except (ValueError, OSError) as error:
                    fault = f"{text}: {reason(error)}"
            if len(stored(text)) > LARGEST_TRANSCRIPT_BYTES or re.search("[\0\ud800-\udfff]", text):
                fault = f"the transcript is not Unicode text of at most {LARGEST_TRANSCRIPT_BYTES:,} bytes"
            if fault:
                if self.share[0] == 0:
                    listed_in = "text" if self.path.suffix == ".scp" else self.path.name
                    self.skip(f"{listed_in}, line {row.line}" if row.line else listed_in, fault)
                continue
            name += f" at {row.offset:g} s" if row.offset is not None else ""
            number = self.store.add(name, kind, text)
            if self._is_ours(name):
                yield Task(number, kind, self._source(kind, row))

    def pair(self) -> None:
        for number, name, kind_name, text in self.store.execute("SELECT id, name, kind, text FROM lines"):
            if text is not None or self._pair(number, PurePosixPath(restored(name)), kind_name):
                self.paired_kinds.add(kind_name)

    def texts(self) -> Iterator[str]:
        """Yields those of inputs, and those that can only be transcripts. Failing both, it yields those of pages."""
        execute, has_any = self.store.execute, False
        for (text,) in execute("SELECT text FROM lines WHERE text != '' ORDER BY name, id"):
            has_any = True
            yield text
        for name, text, fault in execute("SELECT name, text, fault FROM transcripts WHERE NOT is_used ORDER BY name"):
            has_any = True
            if fault:
                self.skip(restored(name), restored(fault))
            else:
                yield text
        formats: dict[tuple[str, int], str] = {}
        for entry, page in self._layouts() if self.xml_names and not has_any else ():
            texts = [line.text for line in page.lines if line.text]
            key = scans.stem(page.image_name.replace("\\", "/")) or entry.name.stem, hash(tuple(sorted(texts)))
            if formats.setdefault(key, page.format) == page.format:  # or it is the same page in the other format
                yield from texts

    def check_split(self) -> None:
        if not self.has_split:
            present = ", ".join(sorted(self.folders - {""})[:20]) or "none"
            what = "split" if self.is_manifest else "folder"
            raise ValueError(f"{self.path} has no {what} named {self.split!r}; its {what}s are: {present}")

    def lines(self) -> Lines:
        self.check_split()
        execute, pairs = self.store.execute, self.paired_kinds
        if len(pairs) > 1:
            both = f"{self.path} has transcripts for both images and recordings"
            if self.is_manifest:
                raise ValueError(f"{both}; a model reads only one kind")
            warnings.warn(f"{both}; the images are used", stacklevel=3)
        if not pairs and self.is_manifest:
            raise ValueError(f"{self.path} has no rows with both a file and a text")
        if not pairs:
            wanted = " or ".join("line images" if isinstance(kind, LineImages) else "recordings" for kind in self.kinds)
            raise ValueError(
                f"{self.path} has no {wanted} with transcripts, such as {TRANSCRIPT_SUFFIXES[0]} files beside them"
            )
        kind = next(kind for kind in self.kinds if kind.name in pairs)
        lines = Lines(self.store, kind, np.fromiter(self._usable(kind), INDEX))
        for (name,) in execute("SELECT name FROM transcripts WHERE NOT is_used ORDER BY name"):
            if self._is_ours(restored(name)):
                self.skip(restored(name), f"there is no {kind.noun} beside it")
        if not lines and self.share[1] == 1:
            hint = "; if its paths begin in another folder, pass --root" * self.is_manifest
            raise ValueError(f"none of the lines in {self.path} can be used{hint}")
        return lines

    def _usable(self, kind: Input) -> Iterator[tuple[int, int, int]]:
        query = "SELECT id, width, digest, name, text, fault FROM lines WHERE kind = ? ORDER BY name, id"
        for number, width, digest, content, text, fault in self.store.execute(query, (kind.name,)):
            name = restored(content)
            if not self._is_ours(name):
                continue
            if text is None:
                self.skip(name, f"there is no {PurePosixPath(name).stem}{TRANSCRIPT_SUFFIXES[0]} beside it")
            elif fault:
                self.skip(name, restored(fault))
            elif text:
                yield number, width, digest

    def _pair(self, number: int, name: PurePosixPath, kind_name: str) -> bool:
        """Pairs an input with a.png.gt.txt or a.gt.txt, which also serves OCRopus's a.bin.png and a.nrm.png."""
        stem = name.with_suffix("")
        stems = [name, stem, *([stem.with_suffix("")] if stem.suffix in (".bin", ".nrm", ".raw") else [])]
        for key in (_key(f"{stem}{suffix}") for suffix in TRANSCRIPT_SUFFIXES for stem in stems):
            found = self.store.execute("SELECT name, text, fault FROM transcripts WHERE key = ?", (key,)).fetchone()
            if found:
                self.store.execute("UPDATE transcripts SET is_used = 1 WHERE key = ?", (key,))
                self.store.execute("UPDATE lines SET text = ? WHERE id = ?", (_spoken(found[1], kind_name), number))
                if found[2] and self._is_ours(name):
                    self.skip(restored(found[0]), restored(found[2]))
                return True
        return False

    def _add_transcript(self, entry: sources.Entry, suffix: str) -> None:
        try:
            text = read_transcript(entry.read(LARGEST_TRANSCRIPT_BYTES))
            fault = None
        except (ValueError, OSError) as error:
            text = ""
            fault = reason(error)
        self._keep_transcript(str(entry.name)[: -len(suffix)], suffix, str(entry.name), text, fault)

    def _add_list(self, entry: sources.Entry) -> None:
        try:
            for row in filter(None, map(normalize_text, decode_text(entry.read(LARGEST_LIST_BYTES)).splitlines())):
                stem, _, text = row.partition(" ")
                name = f"{stem} in {entry.name}"
                fault = None if text else "the transcript is empty"
                self._keep_transcript(str(entry.name.parent / stem), TRANSCRIPT_SUFFIXES[0], name, text, fault)
        except (ValueError, OSError) as error:
            if self._is_ours(entry.name):
                self.skip(str(entry.name), reason(error))

    def _keep_transcript(self, stem: str, suffix: str, name: str, text: str, fault: str | None) -> None:
        values = _key(stem + suffix), stored(name), text, fault and stored(fault), suffix in TRANSCRIPT_SUFFIXES[1:]
        self.store.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?, ?)", values)

    def _source(self, kind: Input, row: Row) -> Path | audio.Clip:
        place = self._place(row.path)
        if isinstance(kind, LineImages):
            return place
        return audio.Clip(place, None, row.offset or 0, row.duration, row.channel, row.track)

    def _place(self, written: str) -> Path:
        places = [(root / written.replace("\\", "/")).absolute() for root in self.roots]
        return next(filter(os.path.exists, places), places[0])

    def _is_in_split(self, folders: Sequence[str]) -> bool:
        if not self.has_split and len(self.folders) < 1000:
            self.folders.update(folders)
        self.has_split |= self.split in folders
        return self.takes_all or self.split in folders

    def _kind_of(self, name: str) -> Input | None:
        return next((kind for kind in self.kinds if name.endswith(kind.suffixes)), None)

    def _is_ours(self, name: object) -> bool:
        return zlib.crc32(stored(str(name).partition(_LINE_MARK)[0])) % self.share[1] == self.share[0]
