"""Goes through the inputs that a recogniser is given, and names each in its errors."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ctckit.runtime.files import content_of


def name_of(source: Any, index: int = 0) -> object:
    """Returns what an error should call an input."""
    return source if isinstance(source, str | os.PathLike) else f"input {index}"


def with_names(inputs: Any) -> Iterator[tuple[object, Any]]:
    """Yields each input's name and the input. A single input may be given bare."""
    is_file = isinstance(inputs, str | os.PathLike | bytes) or hasattr(inputs, "read")
    if is_file or isinstance(inputs, Image.Image | np.ndarray | Tensor):
        inputs = [inputs]
    for index, source in enumerate(inputs):
        yield name_of(source, index), source


def lasting_form(source: Any, inputs: object) -> Any:
    """Returns an input in a form that stays valid.

    We read ahead and on threads, while a generator may close its file or fill the same array again.
    """
    if hasattr(source, "read") and source is not inputs:
        return content_of(source)
    is_array = isinstance(source, np.ndarray) or (isinstance(source, Tensor) and source.is_leaf)
    if is_array and isinstance(inputs, Iterator):
        return copy.deepcopy(source)
    return source


def for_each_input(inputs: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Calls the function on each input. An error names the input."""
    results = []
    for name, source in with_names(inputs):
        with named(name):
            results.append(function(source))
    return results


@contextlib.contextmanager
def named(name: object) -> Iterator[None]:
    """Puts the name before the message of a ValueError that the block raises."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
