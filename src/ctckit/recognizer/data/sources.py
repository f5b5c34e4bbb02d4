"""Lists the files of a folder, a tar or a zip. Archives are read in place; nothing is extracted."""

import functools
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

LARGEST_FILE_BYTES = 256 << 20
MOST_FILES = 10_000_000
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)


class Entry(NamedTuple):
    """A file. In a tar it is cheap to read only until the next entry is taken."""

    name: PurePosixPath
    size: int
    load: Callable[[], bytes]

    @classmethod
    def of_file(cls, path: Path) -> "Entry":
        return cls(PurePosixPath(path.name), path.stat().st_size, path.read_bytes)

    def read(self, limit: int = LARGEST_FILE_BYTES) -> bytes:
        if self.size > limit:
            raise ValueError(f"the file has {self.size:,} bytes, over the limit of {limit:,}")
        try:
            return self.load()
        except (*_DAMAGE, RuntimeError) as error:  # zipfile's word for an encrypted member
            raise ValueError(f"it cannot be read from the archive ({error})") from None


def entries(path: Path) -> Iterator[Entry]:
    """Yields every file under `path`, but for hidden ones and the resource forks that macOS adds."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    try:
        if path.is_dir():
            found = _folder_entries(path)
        elif tarfile.is_tarfile(path):
            found = _tar_entries(path)
        elif zipfile.is_zipfile(path):
            found = _zip_entries(path)
        else:
            raise ValueError(f"{path} is not a folder, a tar or a zip, nor a CSV, TSV or JSON Lines manifest")
        for count, entry in enumerate(found):
            if count == MOST_FILES:
                raise ValueError(f"{path} holds more than {MOST_FILES:,} files, which is the limit")
            if not _is_hidden(entry.name):
                yield entry
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged ({error})") from None


def _is_hidden(name: PurePosixPath) -> bool:
    return any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in name.parts)


def _folder_entries(root: Path) -> Iterator[Entry]:
    """Yields the files in order of name. Links are followed, but to each folder only once."""

    def refuse(error: OSError) -> None:
        raise error  # os.walk would pass over a folder that it cannot list, and all its lines with it

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for name in sorted(names):
            path = Path(folder, name)
            if path.is_file() or not path.exists():  # a broken link is reported when it is read
                size = path.stat().st_size if path.exists() else 0
                yield Entry(PurePosixPath(path.relative_to(root).as_posix()), size, path.read_bytes)


def _tar_entries(path: Path) -> Iterator[Entry]:
    # Following a link needs the list of all members, so that is left to a second reader, which is otherwise idle.
    with tarfile.open(path) as archive, tarfile.open(path) as for_links:

        def load(member: tarfile.TarInfo) -> bytes:
            try:
                file = archive.extractfile(member) if member.isfile() else for_links.extractfile(member.name)
            except (KeyError, RecursionError):
                file = None
            data = b"" if file is None else file.read(LARGEST_FILE_BYTES + 1)
            if file is None or len(data) > LARGEST_FILE_BYTES:
                raise ValueError("it links to no file of usable size in the archive")
            return data

        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isfile() or member.islnk() or member.issym():
                yield Entry(PurePosixPath(member.name), member.size, functools.partial(load, member))
        # tarfile takes a header that is cut short for the end. The real end is a block of zeros.
        stream: Any = archive.fileobj
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it stops before its end")


def _zip_entries(path: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                name = PurePosixPath(member.filename.replace("\\", "/"))
                yield Entry(name, member.file_size, functools.partial(archive.read, member))
