"""Environment variables that are read at every call."""

import functools
import os

_key = functools.cache(os.environ.encodekey)


def setting(name: str) -> str | None:
    """Does what `os.environ.get` does, which raises and catches two exceptions for a variable that is not set."""
    return os.environ[name] if _key(name) in os.environ._data else None  # type: ignore[attr-defined]
