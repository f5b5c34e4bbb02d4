"""Recognisers of text lines and speech, built from the operations: data, features, models, training and output.

Nothing is imported here, so that the processes that prepare data do not load torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctckit.recognizer.recognizer import Recognizer

__all__ = ["Recognizer"]


def __getattr__(name: str) -> Any:
    if name != "Recognizer":
        raise AttributeError(f"module 'ctckit.recognizer' has no attribute {name!r}")
    from ctckit.recognizer.recognizer import Recognizer

    return Recognizer
