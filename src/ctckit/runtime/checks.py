"""Argument checks that the operations share. What is on the GPU is left for the kernels to guard."""

import operator
import os
from typing import Any

import numpy as np

from ctckit.runtime.arrays import FLOAT_BYTES, Array, Device, View, device_of, is_opencl, is_tensor

LARGEST_AXIS = 2**30  # kernels count frames, classes and labels in 32 bits; offsets are 64-bit


def checking_gpu_values() -> bool:
    return os.environ.get("CTCKIT_CHECK", "0") not in ("", "0")


def scores_view(name: str, scores: Array, device: Device, batch_first: bool) -> View:
    """Scores as (T, B, C) with a dense last axis; copied only if that axis is not dense."""
    view = device.view(scores)
    if view.dtype not in FLOAT_BYTES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {view.dtype}")
    shape = view.shape
    if len(shape) not in (2, 3) or shape[-1] == 0:
        layout = "(B, T, C)" if batch_first else "(T, B, C)"
        raise ValueError(f"{name} must be shaped {layout} or (T, C) with C > 0, not {tuple(shape)}")
    if max(*shape, shape[0] * shape[-2] if len(shape) == 3 else 0) > LARGEST_AXIS:
        raise ValueError(f"{name} is shaped {tuple(shape)}; neither C nor T * B may be over {LARGEST_AXIS}")
    if view.strides[-1] != 1 and shape[-1] > 1:
        view = device.view(device.contiguous(scores))
    if len(shape) == 2:
        return view._replace(shape=(shape[0], 1, shape[1]), strides=(view.strides[0], 0, 1))
    return view.time_major(batch_first)


def blank_index(blank: Any, classes: int) -> int:
    try:
        index = operator.index(blank)
    except TypeError:
        raise TypeError(f"blank must be an integer, not {blank!r}") from None
    if not -classes <= index < classes:
        raise ValueError(f"blank is {index}, but there are only {classes} classes")
    return index % classes


def on_host(name: str, values: Any) -> np.ndarray:
    """Numbers as a NumPy array, in whatever type they came."""
    if is_tensor(values):
        if values.is_floating_point():
            values = values.double()
        return values.numpy(force=True)
    if is_opencl(values):
        return device_of(values).contiguous(values).get()
    if isinstance(values, list | tuple) and values and is_tensor(values[0]):
        values = [item.tolist() if is_tensor(item) else item for item in values]
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length") from None


def whole_numbers(name: str, array: np.ndarray) -> np.ndarray:
    """An int64 copy, so that the caller cannot change checked values before the backward pass."""
    if array.dtype.kind == "f":
        whole = (array == np.trunc(array)) & (np.abs(array, dtype=np.float64) < 2.0**62)
        if not whole.all():
            where = np.argwhere(np.atleast_1d(~whole))[0].tolist()
            raise ValueError(f"{name}{where} is {array[~whole][0]}, which is not a whole number")
    elif array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array.astype(np.int64, order="C")


def on_gpu(name: str, values: Array, device: Device) -> Array:
    """A dense int32 or int64 array. A fraction becomes a value that no length or label can have."""
    dtype = device.dtype(values)
    if dtype not in FLOAT_BYTES and "int" not in dtype:
        raise TypeError(f"{name} must hold integers, not {dtype}")
    return device.dense_integers(values)


def sequence_lengths(
    name: str, values: Any, sequences: int, limit: int | None, device: Device, unit: str = "frames"
) -> Array | None:
    """One length a sequence: an int64 NumPy array checked against `limit`, or a tensor on the GPU."""
    if values is None:
        return None
    if device.holds(values) and not checking_gpu_values():
        lengths = on_gpu(name, values, device)
    else:
        lengths = whole_numbers(name, on_host(name, values))
    if lengths.shape != (sequences,):
        if lengths.shape != (sequences, 1) and (lengths.ndim or sequences != 1):
            raise ValueError(
                f"{name} must have one entry for each of the {sequences} sequences, "
                f"but is shaped {tuple(lengths.shape)}"
            )
        lengths = lengths.reshape(sequences)
    if limit is not None and isinstance(lengths, np.ndarray) and sequences:
        beyond = lengths.view(np.uint64) > limit  # a negative length is huge when unsigned
        if np.count_nonzero(beyond):
            index = int(beyond.argmax())
            raise ValueError(f"{name} of sequence {index} is {lengths[index]}, outside 0..{limit}, the {unit} present")
    return lengths
