"""The sequence functions as one operation: each row of the result is a row of the input, or a fill value."""

import functools
import math
from typing import Any

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Device, View, as_array, device_of

# SPREAD, the transpose of LAST, puts a (B, ...) array at each sequence's last step and zeros elsewhere.
MASK, REVERSE, LAST, SPREAD = range(4)


def result_shape(shape: tuple[int, ...], mode: int, batch_first: bool, steps: int) -> tuple[int, ...]:
    if mode == LAST:
        return shape[0 if batch_first else 1], *shape[2:]
    if mode == SPREAD:
        return (shape[0], steps, *shape[1:]) if batch_first else (steps, *shape)
    return tuple(shape)


def move(x: Array, lengths: Any, mode: int, value: float, batch_first: bool, steps: int) -> Array:
    device = device_of(x)
    fill = _fill_pattern(device.dtype(x), value, math.copysign(1, value))
    source = _rows(device.view(x), mode != SPREAD, batch_first)
    if source is None:
        source = _rows(device.view(device.contiguous(x)), mode != SPREAD, batch_first)
    result = device.empty(result_shape(x.shape, mode, batch_first, steps), x.dtype)
    launch(device, source, _rows(device.view(result), mode != LAST, batch_first), lengths, mode, fill, steps)
    return result


def mask_in_place(x: Array, lengths: Any, value: float, batch_first: bool) -> Array:
    if x.ndim < 2:
        raise ValueError(f"x must have a time axis and a batch axis, but is shaped {tuple(x.shape)}")
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise ValueError("x is read-only, so it cannot be masked in place")
    device, addressable = device_of(x), as_array("x", x, or_opencl=True)
    view = device.view(addressable)
    if any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True)) and all(x.shape):
        raise ValueError("x is broadcast, so its steps share memory and cannot be masked in place")
    steps = x.shape[1 if batch_first else 0]
    rows = _rows(view, True, batch_first) if addressable is x else None
    if rows is None and device.queue is not None:
        raise ValueError("a pyopencl array can be masked in place only if the axes after its first two are dense")
    if rows is None:
        x[...] = move(addressable, lengths, MASK, value, batch_first, steps)
    else:
        launch(device, rows, rows, lengths, MASK, _fill_pattern(view.dtype, value, math.copysign(1, value)), steps)
    return x


def _rows(view: View, has_time: bool, batch_first: bool) -> View | None:
    """The view as (T, B, row); None if the trailing axes are not dense."""
    if not has_time:
        view = view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
    address, shape, strides, dtype, owner = view.time_major(has_time and batch_first)
    row = 1
    for size, stride in zip(shape[:1:-1], strides[:1:-1], strict=True):
        if size > 1 and stride != row and all(shape):
            return None
        row *= size
    return View(address, (shape[0], shape[1], row), (strides[0], strides[1], 1), dtype, owner)


def launch(
    device: Device, source: Any, result: Any, lengths: Any, mode: int, fill: tuple[int, int], steps: int
) -> None:
    result_steps, sequences, row = result.shape
    if max(steps, sequences) > checks.LARGEST_AXIS:
        raise ValueError(f"x may have at most {checks.LARGEST_AXIS} steps and as many sequences")
    size, pattern = fill
    lengths = checks.sequence_lengths("lengths", lengths, sequences, steps, device, "steps")
    if not all(result.shape):
        return
    addresses, _owners = device.integers((lengths,))
    job = {
        "source": source.address,
        "source_step_stride": size * source.strides[0],
        "source_sequence_stride": size * source.strides[1],
        "result": result.address,
        "result_step_stride": size * result.strides[0],
        "result_sequence_stride": size * result.strides[1],
        "steps": steps,
        "result_steps": result_steps,
        "sequences": sequences,
        "row_size": size * row,
        "lengths": addresses[0],
        "mode": mode,
        "in_place": source is result,
        "pattern": pattern,
    }
    if device.gpu is not None:
        import ctckit.sequence.cuda as cuda

        cuda.move(device, job)
    elif device.queue is not None:
        import ctckit.sequence.opencl as opencl

        opencl.move(device, job)
    else:
        import ctckit.sequence.cpu as cpu

        cpu.move(device, job)


@functools.lru_cache(maxsize=256)
def _fill_pattern(dtype: str, value: float, _sign_of_zero: float) -> tuple[int, int]:
    """An element's size, and eight bytes of `value` repeated. A fraction is cut off for integers."""
    if not dtype.startswith(("float16", "float32", "float64", "bfloat16", "int", "uint", "bool")):
        raise TypeError(f"x must hold real numbers of at most 64 bits, not {dtype}")
    if "int" in dtype and not (math.isfinite(value) and np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max):
        raise ValueError(f"value is {value}, which {dtype} cannot hold")
    with np.errstate(over="ignore"):
        element = np.array(int(value) if "int" in dtype else value, "float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":
        bits = int(element.view(np.uint32))
        element = np.array(0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    return element.itemsize, int(np.full(8 // element.itemsize, element).view(np.int64)[0])
