"""Other tools' calls, as adapters over ctckit's kernels. Each keeps that tool's conventions and none of its defects."""

import importlib
from typing import Any

from ctckit.compat import released
from ctckit.runtime.extras import needs_extra

_TOOLS = "flax", "mxnet", "openvino", "optax", "paddle", "pyctcdecode", "torchaudio", "warpctc"

released.name_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module 'ctckit.compat' has no attribute {name!r}; it has {', '.join(_TOOLS)}")
    with needs_extra("flax" if name == "flax" else "jax", f"ctckit.compat.{name}"):  # the others need no extra
        return importlib.import_module(f"ctckit.compat.{name}")
