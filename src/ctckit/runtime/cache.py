"""The disk cache of compiled kernels, CPU and CUDA alike.

An entry is named by a hash of everything that shaped it, appears by an atomic rename and starts with its own
checksum. So processes and unlike machines can share a folder with no lock, and a damaged entry is rebuilt.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """Where entries live; None for an account that has no home."""
    if chosen := os.environ.get("CTCKIT_CACHE"):
        return Path(chosen)
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base, "ctckit")
    try:
        return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "ctckit"
    except RuntimeError:
        return None


def fetch(name: str, ingredients: object, build: Callable[[], bytes]) -> bytes:
    """The stored result of `build` for these ingredients. With no writable cache it is built every time."""
    home = folder()
    if home is None:
        return build()
    path = home / f"{name}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        code = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(code).digest():
            return code
    code = build()
    aside = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        home.mkdir(parents=True, exist_ok=True)
        aside.write_bytes(hashlib.sha256(code).digest() + code)
        aside.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            aside.unlink()
    return code
