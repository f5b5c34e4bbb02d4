"""Writes files so that a crash or a full disk never leaves half of one."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    aside = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with aside.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            aside.unlink()


def remove_leftovers(path: Path) -> None:
    """What `replacing` had written when an earlier process was killed."""
    for aside in path.parent.glob(f".{glob.escape(path.name[:100])}.*.tmp"):
        aside.unlink()


def unwritable(folder: Path) -> Path | None:
    """What stands in the way of making `folder` and writing in it: the nearest of its parents that exists."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest
