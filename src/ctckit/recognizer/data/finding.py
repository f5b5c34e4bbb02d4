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
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.data import manifests, preparing, sources
from ctckit.recognizer.data.lines import INDEX, Lines, Store, restored, stored
from ctckit.recognizer.data.page_lines import LINE_MARK, PageFinder
from ctckit.recognizer.data.preparing import Task, reason
from ctckit.recognizer.data.rows import Row
from ctckit.recognizer.features import audio, images
from ctckit.recognizer.features.inputs import Input, LineImages
from ctckit.recognizer.pages import scans
from ctckit.recognizer.pages.opening import is_xml
from ctckit.text.unicode import decode_text, normalize_text

OUR_SUFFIX = ".gt.txt"
# The others count only beside an input, as any folder may hold a README.txt.
TRANSCRIPT_SUFFIXES = OUR_SUFFIX, ".txt", ".lab"
LIST_SUFFIX = ".trans.txt"  # LibriSpeech's: each line is a recording's name and its text
LARGEST_TRANSCRIPT_BYTES = 64 << 10
LARGEST_LIST_BYTES = 16 << 20
_SAMPLED_ROWS = 50  # which show whether a manifest holds texts, or the names of their files
Skip = Callable[[str, str], None]  # told the name of each line that cannot be used, and why


class _Share(NamedTuple):
    """The part of a data set that one of several processes reads."""

    part: int = 0
    parts: int = 1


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
    path, split = _located(path, split)
    reader = _Reader(path, split, kinds, skip, _Share(*share), root)
    try:
        for number, features in preparing.prepared(reader.input_tasks(), workers):
            reader.store.complete(number, features)
        reader.pair()
        for number, features in preparing.prepared(reader.page_tasks(scans_folder), workers):
            reader.store.complete(number, features)
        return reader.lines()
    except sqlite3.OperationalError as error:
        raise ValueError(
            f"cannot keep the features in the temporary folder ({error}); set TMPDIR to a larger one"
        ) from None


def read_texts(path: Path, split: str | None, kinds: Sequence[Input], skip: Skip) -> Iterator[str]:
    """Yields the transcripts of a data set, whose inputs need not be there."""
    data_path, split = _located(path, split)
    reader = _Reader(data_path, split, kinds, skip, _Share(), root=None, reads_inputs=False)
    for _ in reader.input_tasks():  # this fills the store
        pass
    reader.pair()
    reader.check_split()
    has_any = False
    for text in reader.texts():
        has_any = True
        yield text
    if not has_any:
        raise ValueError(f"{path} has no transcripts, such as {OUR_SUFFIX} files, PAGE XML or ALTO")


def _located(path: Path, split: str | None) -> tuple[Path, str | None]:
    """Returns what to read, which may be a manifest inside the folder, and the split that is still to be picked."""
    manifest = _manifest_in(path / split) if split else None
    if manifest:
        return manifest, None
    return _manifest_in(path) or path, split


def read_transcript(data: bytes) -> str:
    """Returns the normalised text of a transcript's file, which must have just one line."""
    rows = [row for row in decode_text(data).splitlines() if row.strip()]
    if not rows:
        raise ValueError("the transcript is empty")
    if len(rows) > 1:
        raise ValueError(f"the transcript has {len(rows)} lines of text, not one")
    return normalize_text(rows[0])


def _spoken(transcript: str, kind_name: str) -> str:
    """Returns the words of a transcript.

    TIMIT's transcripts begin with the recording's first and last sample numbers.
    """
    return transcript if kind_name == LineImages.name else re.sub(r"^0 [1-9]\d{3,6} (?=\D)", "", transcript)


def _is_manifest(path: Path) -> bool:
    return path.is_file() and path.name.lower().removesuffix(".gz").endswith(manifests.SUFFIXES)


def _manifest_in(folder: Path) -> Path | None:
    """Returns the list that a toolkit keeps in a data set's folder, unless the inputs have transcripts of their own."""
    for name in manifests.USUAL_NAMES:
        if os.path.isfile(folder / name):
            return None if _has_transcripts_beside_inputs(folder) else folder / name
    return None


def _has_transcripts_beside_inputs(folder: Path) -> bool:
    for _, _, file_names in os.walk(folder):
        names = [name.lower() for name in file_names]
        input_stems = {name.partition(".")[0] for name in names if name.endswith(images.SUFFIXES + audio.SUFFIXES)}
        if not input_stems:
            continue
        for name in names:
            if name.endswith(LIST_SUFFIX):
                return True
            if name.endswith(TRANSCRIPT_SUFFIXES) and name.partition(".")[0] in input_stems:
                return True
    return False


def _key(name: object) -> bytes:
    """Returns the key under which a transcript is stored, and looked up for its input."""
    return stored(unicodedata.normalize("NFC", str(name)))  # macOS decomposes file names


class _Reader:
    """Gathers a data set's inputs and transcripts in a store, and pairs them."""

    def __init__(
        self,
        path: Path,
        split: str | None,
        kinds: Sequence[Input],
        skip: Skip,
        share: _Share,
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
        self.reads_inputs = reads_inputs
        self.is_manifest = _is_manifest(path)
        self.takes_all = split is None or (path.is_dir() and path.resolve().name == split)
        self.has_split = self.takes_all
        self.folders = set[str]()  # to list if the split is not among them
        self.paired_kinds = set[str]()  # the names of the kinds of input that have transcripts
        self.xml_names = list[str]()
        self.store = Store()

    def input_tasks(self) -> Iterator[Task]:
        """Yields a task for each input of this share. All inputs and transcripts go to the store on the way."""
        return self._manifest_tasks() if self.is_manifest else self._file_tasks()

    def page_tasks(self, scans_folder: Path | None) -> Iterator[Task]:
        """Yields a task for each page of PAGE XML or ALTO, unless some inputs have transcripts of their own."""
        kind = self._kind_of(".png")
        if self.paired_kinds or not self.xml_names or kind is None:
            return
        # The images that were taken for lines are the pages' scans.
        query = "SELECT name FROM lines WHERE kind = ? ORDER BY name"
        image_names = [restored(name) for (name,) in self.store.execute(query, (kind.name,))]
        for table in ("lines", "features", "transcripts"):
            self.store.execute(f"DELETE FROM {table}")
        pages = self._page_finder()
        yield from pages.tasks(self.store, kind, image_names, self.xml_names, scans_folder)
        if pages.has_pages:
            self.paired_kinds.add(kind.name)

    def pair(self) -> None:
        """Gives each input that has no text yet the transcript beside it."""
        for number, name, kind_name, text in self.store.execute("SELECT id, name, kind, text FROM lines"):
            if text is not None or self._pair_input(number, PurePosixPath(restored(name)), kind_name):
                self.paired_kinds.add(kind_name)

    def texts(self) -> Iterator[str]:
        """Yields the texts of inputs, and of files that can only be transcripts. Failing both, it yields the pages'."""
        execute = self.store.execute
        has_any = False
        for (text,) in execute("SELECT text FROM lines WHERE text != '' ORDER BY name, id"):
            has_any = True
            yield text
        for name, text, fault in execute("SELECT name, text, fault FROM transcripts WHERE NOT is_used ORDER BY name"):
            has_any = True
            if fault:
                self.skip(restored(name), restored(fault))
            else:
                yield text
        if self.xml_names and not has_any:
            yield from self._page_finder().texts()

    def check_split(self) -> None:
        if not self.has_split:
            present = ", ".join(sorted(self.folders - {""})[:20]) or "none"
            what = "split" if self.is_manifest else "folder"
            raise ValueError(f"{self.path} has no {what} named {self.split!r}; its {what}s are: {present}")

    def lines(self) -> Lines:
        """Returns the lines that have both features and a text, and reports the others."""
        self.check_split()
        kind = self._paired_kind()
        lines = Lines(self.store, kind, np.fromiter(self._usable(kind), INDEX))
        for (name,) in self.store.execute("SELECT name FROM transcripts WHERE NOT is_used ORDER BY name"):
            if self._is_ours(restored(name)):
                self.skip(restored(name), f"there is no {kind.noun} beside it")
        if not lines and self.share.parts == 1:
            hint = "; if its paths begin in another folder, pass --root" if self.is_manifest else ""
            raise ValueError(f"none of the lines in {self.path} can be used{hint}")
        return lines

    def _page_finder(self) -> PageFinder:
        return PageFinder(self.path, self._entries, self._is_ours, self.skip)

    def _entries(self) -> Iterator[sources.Entry]:
        """Returns the files of the split."""
        if is_xml(self.path) and self.path.is_file():
            return iter([sources.Entry.of_file(self.path)])
        return (entry for entry in sources.entries(self.path) if self._is_in_split(entry.name.parts[:-1]))

    def _file_tasks(self) -> Iterator[Task]:
        for entry in self._entries():
            name = entry.name.name.lower()
            if name.endswith(".xml"):
                self.xml_names.append(str(entry.name))
            elif name.endswith(LIST_SUFFIX):
                self._add_list(entry)
            elif name.endswith(TRANSCRIPT_SUFFIXES):
                self._add_transcript(entry)
            else:
                task = self._add_input(entry)
                if task:
                    yield task

    def _add_input(self, entry: sources.Entry) -> Task | None:
        """Stores a file's name if it is an input. Returns its task, if this process is to prepare it."""
        kind = self._kind_of(entry.name.name.lower())
        if kind is None:
            return None
        name = str(entry.name)
        if not (self.reads_inputs and self._is_ours(name)):
            self.store.add(name, kind)
            return None
        try:
            content = entry.read()
        except (ValueError, OSError) as error:
            self.store.add(name, kind, fault=reason(error))
            return None
        return Task(self.store.add(name, kind), kind, content)

    def _add_transcript(self, entry: sources.Entry) -> None:
        try:
            text = read_transcript(entry.read(LARGEST_TRANSCRIPT_BYTES))
            fault = None
        except (ValueError, OSError) as error:
            text = ""
            fault = reason(error)
        name = str(entry.name)
        suffix = next(suffix for suffix in TRANSCRIPT_SUFFIXES if name.lower().endswith(suffix))
        self._keep_transcript(name[: -len(suffix)], suffix, name, text, fault)

    def _add_list(self, entry: sources.Entry) -> None:
        """Stores each line of a LibriSpeech list as a transcript."""
        try:
            for line in decode_text(entry.read(LARGEST_LIST_BYTES)).splitlines():
                stem, _, text = normalize_text(line).partition(" ")
                if not stem:
                    continue
                name = f"{stem} in {entry.name}"
                fault = None if text else "the transcript is empty"
                self._keep_transcript(str(entry.name.parent / stem), OUR_SUFFIX, name, text, fault)
        except (ValueError, OSError) as error:
            if self._is_ours(entry.name):
                self.skip(str(entry.name), reason(error))

    def _keep_transcript(self, stem: str, suffix: str, name: str, text: str, fault: str | None) -> None:
        is_used = suffix != OUR_SUFFIX  # so that a README.txt is not reported as lacking its input
        values = _key(stem + suffix), stored(name), text, stored(fault) if fault else None, is_used
        self.store.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?, ?)", values)

    def _manifest_tasks(self) -> Iterator[Task]:
        rows = manifests.rows(self.path)
        top = list(itertools.islice(rows, _SAMPLED_ROWS))
        names_transcripts = all(row.fault or row.text.strip().lower().endswith(TRANSCRIPT_SUFFIXES) for row in top)
        for count, row in enumerate(itertools.chain(top, rows)):
            if count == sources.MOST_FILES:
                raise ValueError(f"{self.path} has more than {sources.MOST_FILES:,} rows, which is the limit")
            file = PurePosixPath(row.path.replace("\\", "/"))
            splits = file.parts[:-1] if row.split is None else (row.split,)
            if not row.fault and not self._is_in_split(splits):
                continue
            kind = self._kind_of(file.name.lower()) or self.kinds[0]
            text, fault = self._text_and_fault(row, kind, names_transcripts)
            if fault:
                self._skip_row(row, fault)
                continue
            name = str(file) if row.offset is None else f"{file} at {row.offset:g} s"
            number = self.store.add(name, kind, text)
            if self._is_ours(name):
                yield Task(number, kind, self._source(kind, row))

    def _text_and_fault(self, row: Row, kind: Input, names_transcript: bool) -> tuple[str, str | None]:
        """Returns a row's text, read from its file if the row only names one, and why it is unusable if it is."""
        text = normalize_text(row.text)
        fault = row.fault
        if not fault and not text:
            fault = "the transcript is empty"
        if names_transcript and not fault:
            try:
                entry = sources.Entry.of_file(self._resolved(row.text.strip()))
                text = _spoken(read_transcript(entry.read(LARGEST_TRANSCRIPT_BYTES)), kind.name)
            except (ValueError, OSError) as error:
                fault = f"{text}: {reason(error)}"
        if len(stored(text)) > LARGEST_TRANSCRIPT_BYTES or re.search("[\0\ud800-\udfff]", text):
            fault = f"the transcript is not Unicode text of at most {LARGEST_TRANSCRIPT_BYTES:,} bytes"
        return text, fault

    def _skip_row(self, row: Row, fault: str) -> None:
        if self.share.part == 0:  # every process reads the whole manifest, and one reports
            listed_in = "text" if self.path.suffix == ".scp" else self.path.name
            self.skip(f"{listed_in}, line {row.line}" if row.line else listed_in, fault)

    def _source(self, kind: Input, row: Row) -> Path | audio.Clip:
        path = self._resolved(row.path)
        if isinstance(kind, LineImages):
            return path
        return audio.Clip(path, offset=row.offset or 0, duration=row.duration, channel=row.channel, track=row.track)

    def _resolved(self, written: str) -> Path:
        """Returns the file that a manifest's path means: under the first root that has it, or else the very first."""
        paths = [(root / written.replace("\\", "/")).absolute() for root in self.roots]
        return next((path for path in paths if os.path.exists(path)), paths[0])

    def _pair_input(self, number: int, name: PurePosixPath, kind_name: str) -> bool:
        """Gives an input its transcript, and says whether it has one.

        That is a.png.gt.txt or a.gt.txt, which also serves OCRopus's a.bin.png and a.nrm.png.
        """
        bare_name = name.with_suffix("")
        stems = [name, bare_name]
        if bare_name.suffix in (".bin", ".nrm", ".raw"):
            stems.append(bare_name.with_suffix(""))
        for suffix, stem in itertools.product(TRANSCRIPT_SUFFIXES, stems):
            key = _key(f"{stem}{suffix}")
            found = self.store.execute("SELECT name, text, fault FROM transcripts WHERE key = ?", (key,)).fetchone()
            if found is None:
                continue
            transcript_name, text, fault = found
            self.store.execute("UPDATE transcripts SET is_used = 1 WHERE key = ?", (key,))
            self.store.execute("UPDATE lines SET text = ? WHERE id = ?", (_spoken(text, kind_name), number))
            if fault and self._is_ours(name):
                self.skip(restored(transcript_name), restored(fault))
            return True
        return False

    def _paired_kind(self) -> Input:
        """Returns the first kind of input that has transcripts."""
        if len(self.paired_kinds) > 1:
            both = f"{self.path} has transcripts for both images and recordings"
            if self.is_manifest:
                raise ValueError(f"{both}; a model reads only one kind")
            warnings.warn(f"{both}; the images are used", stacklevel=4)
        for kind in self.kinds:
            if kind.name in self.paired_kinds:
                return kind
        if self.is_manifest:
            raise ValueError(f"{self.path} has no rows with both a file and a text")
        wanted = " or ".join("line images" if isinstance(kind, LineImages) else "recordings" for kind in self.kinds)
        raise ValueError(f"{self.path} has no {wanted} with transcripts, such as {OUR_SUFFIX} files beside them")

    def _usable(self, kind: Input) -> Iterator[tuple[int, int, int]]:
        """Yields the `INDEX` entry of each usable line of this share, and reports the others."""
        query = "SELECT id, width, digest, name, text, fault FROM lines WHERE kind = ? ORDER BY name, id"
        for number, width, digest, stored_name, text, fault in self.store.execute(query, (kind.name,)):
            name = restored(stored_name)
            if not self._is_ours(name):
                continue
            if text is None:
                self.skip(name, f"there is no {PurePosixPath(name).stem}{OUR_SUFFIX} beside it")
            elif fault:
                self.skip(name, restored(fault))
            elif text:
                yield number, width, digest

    def _is_in_split(self, folders: Sequence[str]) -> bool:
        """Says whether a file under those folders is to be read. It also notes them, for `check_split`."""
        if not self.has_split and len(self.folders) < 1000:
            self.folders.update(folders)
        if self.split in folders:
            self.has_split = True
            return True
        return self.takes_all

    def _kind_of(self, name: str) -> Input | None:
        return next((kind for kind in self.kinds if name.endswith(kind.suffixes)), None)

    def _is_ours(self, name: object) -> bool:
        """Says whether a file or a line is in this process's share. The lines of a page stay together."""
        file_name = str(name).partition(LINE_MARK)[0]
        return zlib.crc32(stored(file_name)) % self.share.parts == self.share.part
