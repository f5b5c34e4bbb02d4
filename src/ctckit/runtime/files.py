"""Writes files so that a crash or a full disk never leaves half of one."""

import contextlib
import errno
import functools
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LONGEST_STEM_BYTES = 64  # of a temporary name, which must fit wherever the real one does


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on the disk. Links, modes and pipes stay."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            with _written_aside(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextlib.contextmanager
def _written_aside(target: Path) -> Iterator[BinaryIO]:
    stem = os.fsencode(target.name)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
    for leftover in _leftovers(target.parent).pop(stem, ()):
        with contextlib.suppress(OSError):
            _remove_unless_in_use(leftover)
    aside = target.with_name(f".{stem}.{uuid.uuid4().hex}.tmp")
    try:
        with aside.open("xb") as file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                _lock(file)
            with contextlib.suppress(OSError):  # some have no modes, and a new file has none to keep
                shutil.copymode(target, aside)
            yield file
            _flush_to_disk(file)
            if sys.platform == "win32":
                file.close()  # Windows renames no open file. Elsewhere the lock lasts until the name is gone.
            aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network mounts cannot do it
            raise


@functools.lru_cache(16)
def _leftovers(folder: Path) -> dict[str, list[Path]]:
    """Finds what killed processes had begun to write, by stem. A folder is listed once, however many files follow."""
    found: dict[str, list[Path]] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            match = re.fullmatch(r"\.(.*)\.[0-9a-f]{32}\.tmp", name)
            if match:
                found.setdefault(match[1], []).append(folder / name)
    return found


def _lock(file: BinaryIO) -> None:
    """Takes the file's lock, or raises. NFS locks only a writable descriptor, and SMB then allows no other."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_unless_in_use(path: Path) -> None:
    """Raises if its writer is still at work. Windows needs no lock for that, as it removes no open file."""
    with path.open("r+b") as file:
        _lock(file)
    path.unlink()


def unwritable(folder: Path) -> Path | None:
    """Returns what stands in the way of making `folder` and writing in it: the nearest of its parents that exists."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest


def require_binary(file: BinaryIO) -> None:
    if not isinstance(file.read(0), bytes):
        raise TypeError("a file must be opened in binary mode, as with 'rb'")


def content_of(file: BinaryIO) -> bytes:
    """Returns all of an open file, from its start if it can go back."""
    require_binary(file)
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()
