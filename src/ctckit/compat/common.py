"""What the adapters share: checks in the other tool's own words, and the little that NumPy and torch spell apart."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctckit.lattice.targets import frames_needed
from ctckit.runtime.arrays import Array, Integers, is_tensor
from ctckit.runtime.frontends import as_array


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Returns the value, if it is among the choices."""
    if not isinstance(value, str | int | np.integer | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    """Returns True or False, and refuses all else: a model file holds the text "false", which is true in Python."""
    return bool(one_of(name, value, (True, False)))


def shaped(name: str, value: object, axes: str, or_opencl: bool = False) -> Array:
    """Returns an array with one axis for each letter."""
    array = as_array(name, value, or_opencl)
    if array.ndim != len(axes):
        raise ValueError(f"{name} must be shaped [{', '.join(axes)}], not {list(array.shape)}")
    return array


def beside(array: Array, values: Integers) -> Array:
    """Returns `values` as the same kind of array as `array`, on its device."""
    if not is_tensor(array):
        return np.asarray(values)
    import torch

    return torch.as_tensor(values, device=array.device)


def cast(array: Array, dtype: Any) -> Array:
    """Returns the array in another dtype. `dtype` is a name, or a dtype of the array's own kind."""
    if not is_tensor(array):
        return array.astype(dtype, copy=False)
    import torch

    return array.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def zero_unless(kept: np.ndarray, values: Array) -> Array:
    """Returns the values, with 0 where `kept` is false."""
    return values.where(beside(values, kept), 0) if is_tensor(values) else np.where(kept, values, 0)


def feasible(targets: Sequence[np.ndarray], frames: np.ndarray) -> np.ndarray:
    """Says whether each target has as many frames as it needs."""
    return np.array([frames_needed(target) for target in targets], np.int64) <= frames


@contextlib.contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Makes an error that begins with one of our arguments' names begin with the caller's name for it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        message = str(error)
        ours = next((name for name in names if message.startswith((f"{name} ", f"{name}["))), None)
        if ours is None:
            raise
        raise type(error)(names[ours] + message.removeprefix(ours)) from None
