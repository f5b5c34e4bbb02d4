"""Writes files so that a crash or a full disk never leaves half of one."""

import contextlib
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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk. Links, modes and pipes are kept."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        for leftover in _leftovers(target.parent).pop(target.name[:100], ()):
            with contextlib.suppress(OSError), _locked(leftover):
                leftover.unlink()
        aside = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.tmp")
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(aside.open("xb"))
            stack.callback(aside.unlink, missing_ok=True)
            stack.callback(file.close)  # Windows removes no open file
            with contextlib.suppress(OSError):  # some file systems have no locks or modes, and a new file has no mode
                stack.enter_context(_locked(aside))
            with contextlib.suppress(OSError):
                shutil.copymode(target, aside)
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            aside.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@functools.lru_cache(16)
def _leftovers(folder: Path) -> dict[str, list[Path]]:
    """What killed processes had begun to write, by name. A folder is listed once, however many files go into it."""
    found: dict[str, list[Path]] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if match := re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.tmp", name):
                found.setdefault(match[1], []).append(folder / name)
    return found


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises if its writer is still at work. On Windows, that file cannot be removed anyway."""
    if sys.platform == "win32":
        yield
    else:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


def unwritable(folder: Path) -> Path | None:
    """What stands in the way of making `folder` and writing in it: the nearest of its parents that exists."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest
