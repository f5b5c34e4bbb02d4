"""Other tools' calls, as adapters over ctckit's kernels. Each keeps that tool's conventions and none of its defects."""

import importlib
from typing import Any

_TOOLS = "mxnet", "openvino", "paddle", "pyctcdecode", "torchaudio", "warpctc"


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module 'ctckit.compat' has no attribute {name!r}; it has {', '.join(_TOOLS)}")
    return importlib.import_module(f"ctckit.compat.{name}")
