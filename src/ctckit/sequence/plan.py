"""The sequence functions' plan, and the checks before it. The result is the caller's, as it may be the input."""

import functools
import math

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, View, is_opencl
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.frontends import as_array
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Steps
from ctckit.sequence import cpu, cuda
from ctckit.sequence.modes import LAST, SPREAD, Move


def move(device: Device, x: Array, lengths: Integers, how: Move) -> Array:
    """Returns the result of a sequence function, in a new array."""
    dtype = device.dtype(x)
    fill_pattern(dtype, how.value, 0)  # refuses the dtype before anything is allocated
    has_time = how.mode != SPREAD
    source = _rows(device.view(x), has_time, how.batch_first)
    if source is None:
        source = _rows(device.view(device.contiguous(x)), has_time, how.batch_first)
    result = device.empty(how.result_shape(x.shape), dtype)
    target = _rows(device.view(result), has_time=how.mode != LAST, batch_first=how.batch_first)
    assert source and target
    _run(device, source, target, lengths, how, how.steps_of(x.shape))
    return result


def mask_in_place(device: Device, x: Array, lengths: Integers, how: Move) -> Array:
    """Fills the padding of `x` itself, and returns it. An array whose rows are not dense goes through a copy."""
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise ValueError("x is read-only, so it cannot be masked in place")
    addressable = as_array("x", x, or_opencl=True)
    view = device.view(addressable)
    is_broadcast = any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True))
    if is_broadcast and all(x.shape):
        raise ValueError("x is broadcast, so its steps share memory and cannot be masked in place")
    rows = _rows(view, has_time=True, batch_first=how.batch_first) if addressable is x else None
    if rows:
        _run(device, rows, rows, lengths, how, how.steps_of(x.shape))
    elif is_opencl(x):
        raise ValueError("a pyopencl array can be masked in place only if the axes after its first two are dense")
    else:
        x[...] = move(device, addressable, lengths, how)
    return x


def _rows(view: View, has_time: bool, batch_first: bool) -> View | None:
    """Returns the view as (T, B, row); None if the trailing axes are not dense."""
    if not has_time:
        view = view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
    elif batch_first:
        view = view.swapped()
    address, shape, strides, dtype, owner = view
    row = 1
    for axis in reversed(range(2, len(shape))):
        if shape[axis] > 1 and strides[axis] != row and all(shape):
            return None
        row *= shape[axis]
    return View(address, (shape[0], shape[1], row), (strides[0], strides[1], 1), dtype, owner)


def _build(steps: Steps, job: Job, gpu: Gpu | None) -> None:
    job = steps.placed(job, "lengths")
    if gpu is None:
        cpu.move(steps, job)
    else:
        cuda.move(steps, gpu, job)


def _run(device: Device, source: View, result: View, lengths: Integers, how: Move, steps: int) -> None:
    """Checks the lengths, and moves the rows between two views from `_rows`."""
    result_steps, sequences, row = result.shape
    if max(steps, sequences) > checks.LARGEST_AXIS:
        raise ValueError(f"x may have at most {checks.LARGEST_AXIS} steps and as many sequences")
    size, pattern = fill_pattern(source.dtype, how.value, math.copysign(1, how.value))
    lengths = checks.sequence_lengths("lengths", lengths, sequences, steps, checks.trusted(device), "steps")
    if not all(result.shape):
        return
    job = {"steps": steps, "result_steps": result_steps, "sequences": sequences, "row_size": size * row}
    job |= {"mode": how.mode, "in_place": source is result, "pattern": pattern}
    for side, view in (("source", source), ("result", result)):
        step_stride, sequence_stride, _ = view.strides
        job[side] = view.address
        job[f"{side}_step_stride"] = size * step_stride
        job[f"{side}_sequence_stride"] = size * sequence_stride
    integers = {"lengths": lengths}  # kept alive until the plan has run
    uploads = device.place(job, integers)
    if is_opencl(source.owner):
        from ctckit.sequence import opencl

        opencl.move(device, job)
    else:
        plan_for(device, _build).run(job, uploads)


@functools.lru_cache(maxsize=256)
def fill_pattern(dtype: str, value: float, _sign_of_zero: float) -> tuple[int, int]:
    """Returns an element's size, and eight bytes of `value` repeated. A fraction is cut off for integers.

    The last argument only keeps 0.0 and -0.0 apart in the cache.
    """
    if not dtype.startswith(("float16", "float32", "float64", "bfloat16", "int", "uint", "bool")):
        raise TypeError(f"x must hold real numbers of at most 64 bits, not {dtype}")
    if "int" in dtype:
        limits = np.iinfo(dtype)
        if not (math.isfinite(value) and limits.min <= int(value) <= limits.max):
            raise ValueError(f"value is {value}, which {dtype} cannot hold")
        value = int(value)
    with np.errstate(over="ignore"):
        element = np.array(_bfloat16_bits(value), np.uint16) if dtype == "bfloat16" else np.array(value, dtype)
    repeated = np.full(8 // element.itemsize, element)
    return element.itemsize, repeated.view(np.int64).item()


def _bfloat16_bits(value: float) -> int:
    """Returns the upper half of the value's float32, rounded to nearest even. NumPy has no bfloat16."""
    if math.isnan(value):
        return 0x7FC0
    bits = np.array(value, np.float32).view(np.uint32).item()
    odd = (bits >> 16) & 1
    return (bits + 0x7FFF + odd) >> 16
