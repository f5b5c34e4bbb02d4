"""The disk cache of compiled kernels, CPU and CUDA alike.

An entry is named by a hash of everything that shaped it, appears by an atomic rename and starts with its own
checksum. So processes and unlike machines can share a folder with no lock, and a damaged entry is rebuilt.
"""

import contextlib
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ctckit.runtime.files import replacing

QUIET_SECONDS = 2.0
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """Returns where entries live; None for an account that has no home."""
    chosen = os.environ.get("CTCKIT_CACHE")
    if chosen:
        return Path(chosen)
    with contextlib.suppress(RuntimeError):
        usual = platformdirs.user_cache_path("ctckit", appauthor=False, opinion=False)
        if usual.is_absolute():
            return usual
    return None


class _Wait:
    """Says once, on a terminal, why nothing seems to happen."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._is_told = False

    def during(self, build: Callable[[], bytes]) -> bytes:
        if self._is_told or not (sys.stderr and sys.stderr.isatty()):
            return build()
        start = time.monotonic()
        timer = threading.Timer(QUIET_SECONDS - self._seconds, self._tell)
        timer.start()
        try:
            return build()
        finally:
            timer.cancel()
            self._seconds += time.monotonic() - start

    def _tell(self) -> None:
        self._is_told = True
        print("ctckit: compiling kernels for this machine. They are cached for later runs.", file=sys.stderr)


_wait = _Wait()


def path_of(name: str, ingredients: object) -> Path | None:
    home = folder()
    return home and home / f"{name}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]}.bin"


def fetch(name: str, ingredients: object, build: Callable[[], bytes]) -> bytes:
    """Returns the stored result of `build` for these ingredients. With no writable cache it is built every time."""
    path = path_of(name, ingredients)
    if path is None:
        return _wait.during(build)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        code = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(code).digest():
            return code
    code = _wait.during(build)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code
