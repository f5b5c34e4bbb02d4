"""Argument checks that the operations share. What is on the GPU is left for the kernels to guard."""

import ctypes
import math
import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np

from ctckit.runtime.arrays import FLOAT_BYTES, Array, Integers, View, is_opencl
from ctckit.runtime.devices import NUMPY, Device
from ctckit.runtime.environment import setting
from ctckit.runtime.frontends import device_of, frontend_of, refuse_packed

LARGEST_AXIS = 2**30  # kernels count frames, classes and labels in 32 bits; offsets are 64-bit


def trusted(device: Device) -> Device:
    """Returns the device whose lengths and labels stay unread by the host. With CTCKIT_CHECK that is none."""
    return NUMPY if setting("CTCKIT_CHECK") not in (None, "", "0") and not device.is_traced else device


def check_floats(name: str, dtype: str) -> None:
    if dtype not in FLOAT_BYTES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype}")


def score_sizes(name: str, shape: Sequence[int], dtype: str, batch_first: bool) -> tuple[int, int, int]:
    """Returns T, B and C."""
    check_floats(name, dtype)
    if len(shape) not in (2, 3) or shape[-1] == 0:
        layout = "(B, T, C)" if batch_first else "(T, B, C)"
        raise ValueError(f"{name} must be shaped {layout} or (T, C) with C > 0, not {tuple(shape)}")
    if len(shape) == 2:
        return shape[0], 1, shape[1]
    return (shape[1], shape[0], shape[2]) if batch_first else (shape[0], shape[1], shape[2])


def scores_view(name: str, scores: Array, device: Device, batch_first: bool) -> View:
    """Returns the scores as (T, B, C) with a dense last axis. They are copied only if that axis is not dense."""
    view = device.view(scores)
    _, shape, strides, dtype, _ = view
    if len(shape) != 3 or dtype not in FLOAT_BYTES or shape[2] == 0:
        frames, _, classes = score_sizes(name, shape, dtype, batch_first)
        view = view._replace(shape=(frames, 1, classes), strides=(strides[0], 0, strides[1]))
        batch_first = False
    first, second, classes = view.shape
    if classes > LARGEST_AXIS or (first * second or first + second) > LARGEST_AXIS:
        raise ValueError(f"{name} is shaped {tuple(shape)}; neither C nor T * B may be over {LARGEST_AXIS}")
    if strides[-1] != 1 and classes > 1 and first * second:
        return scores_view(name, device.contiguous(scores), device, batch_first)
    return view.swapped() if batch_first else view


def warn_of_probabilities(device: Device, address: int, dtype: str, classes: int) -> None:
    """Warns if scores look like probabilities, going by their first frame if the host can read it at no cost."""
    if device.is_host and dtype != "bfloat16" and classes > 1:
        if dtype == "float32" and not 0 <= ctypes.c_float.from_address(address).value <= 1:
            return  # as is usual, and at a tenth of the cost
        row = np.frombuffer(ctypes.string_at(address, classes * FLOAT_BYTES[dtype]), dtype)
        if 0 <= row.item(0) <= 1 and row.min() >= 0 and abs(row.sum(dtype=float) - 1) < 0.01:
            warnings.warn("these scores look like probabilities; pass logits or their logarithms", stacklevel=2)


def blank_index(blank: SupportsIndex, classes: int) -> int:
    """Returns the blank's class. A negative one counts from the end."""
    try:
        index = operator.index(blank)
    except TypeError:
        raise TypeError(f"blank must be an integer, not {blank!r}") from None
    if not -classes <= index < classes:
        raise ValueError(f"blank is {index}, but there are only {classes} classes")
    return index % classes


def finite(name: str, value: float, least: float = -math.inf) -> float:
    """Returns an argument as a float, if it is a finite number and not below `least`."""
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (value >= least and abs(value) < math.inf):
        lower_end = f" and at least {least}" if least > -math.inf else ""
        raise ValueError(f"{name} must be finite{lower_end}, not {value}")
    return float(value)


def count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Returns an argument as an int, if it is a whole number in that range."""
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        upper_end = f" to {most:,}" if most < math.inf else ""
        raise ValueError(f"{name} must be a whole number from {least}{upper_end}, not {value!r}")
    return int(value)


def on_host(name: str, values: Integers) -> np.ndarray:
    """Returns numbers as a NumPy array, in whatever type they came, except that bfloat16 is widened."""
    frontend = frontend_of(values)
    if frontend is not None:
        return frontend.to_numpy(name, values)
    if is_opencl(values):
        return device_of(values).contiguous(values).get()
    refuse_packed(name, values)
    if isinstance(values, list | tuple) and values and frontend_of(values[0]) is not None:
        values = [on_host(name, item) for item in values]
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length") from None


def whole_numbers(name: str, values: Integers) -> np.ndarray:
    """Returns an int64 copy on the host, so that the caller cannot change checked values before the backward pass."""
    array = on_host(name, values)
    if array.dtype.kind == "f":
        whole = (array == np.trunc(array)) & (np.abs(array, dtype=np.float64) < 2.0**62)
        if not whole.all():
            where = np.argwhere(np.atleast_1d(~whole))[0].tolist()
            raise ValueError(f"{name}{where} is {array[~whole][0]}, which is not a whole number")
    elif array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array.astype(np.int64, "C")


def allowed_mask(allowed: Integers, classes: int, blank: int) -> np.ndarray:
    """Says for each class whether it may be chosen."""
    indices = whole_numbers("allowed", allowed).ravel()
    outside = indices[(indices < 0) | (indices >= classes)]
    if len(outside):
        raise ValueError(f"allowed holds {outside[0]}, outside 0..{classes - 1}")
    mask = np.zeros(classes, np.int64)
    mask[indices] = mask[blank] = 1
    return mask


def on_gpu(name: str, values: Array, device: Device) -> Array:
    """Returns a dense int32 or int64 array. A fraction becomes a value that no length or label can have."""
    dtype = device.dtype(values)
    if dtype not in FLOAT_BYTES and "int" not in dtype:
        raise TypeError(f"{name} must hold integers, not {dtype}")
    return device.dense_integers(name, values)


def check_one_each(name: str, shape: tuple[int, ...], sequences: int) -> None:
    """Accepts a row or a column with an entry for each sequence, and for one sequence a single number."""
    if shape not in ((sequences,), (sequences, 1)) and (shape or sequences != 1):
        raise ValueError(f"{name} must have one entry for each of the {sequences} sequences, but is shaped {shape}")


def sequence_lengths(
    name: str, values: Integers, sequences: int, limit: int | None, device: Device = NUMPY, unit: str = "frames"
) -> Array:
    """Returns one length a sequence: an int64 NumPy array checked against `limit`, or an array that `device` holds."""
    if values is None:
        return None
    lengths = on_gpu(name, values, device) if device.holds(values) else whole_numbers(name, values)
    if lengths.shape != (sequences,):
        check_one_each(name, tuple(lengths.shape), sequences)
        lengths = lengths.reshape(sequences)
    if limit is None or not isinstance(lengths, np.ndarray) or not sequences:
        return lengths
    if lengths.item(lengths.argmin()) < 0 or lengths.item(lengths.argmax()) > limit:  # far quicker than min and max
        index = ((lengths < 0) | (lengths > limit)).argmax()
        raise ValueError(f"{name} of sequence {index} is {lengths[index]}, outside 0..{limit}, the {unit} present")
    return lengths
