"""pyopencl arrays as a device, and OpenCL kernels as launchers see them.

OpenCL has no addresses, so where a job would hold one it holds the array, or 0 for none. A kernel declares each with
`ARRAY(name)`, and every other parameter as `long`. Launchers give them by name. They are called at every run, and not
through a plan, because pyopencl keeps the events that order an array's kernels.
"""

import functools
import math
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from numpy.typing import DTypeLike

from ctckit.runtime.arrays import NOT_WHOLE, Array, is_opencl
from ctckit.runtime.cuda.program import Constants
from ctckit.runtime.devices import Device
from ctckit.runtime.sizes import Int, ceil_div

Fields = Mapping[str, Array]  # or integers
_MOST_ITEMS = 256  # in a work-group
_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_setting_arguments = threading.Lock()  # a kernel object holds its arguments until it is queued


class Program:
    """A `.cl` file. `common.cl` is put before it."""

    def __init__(self, module_file: str, name: str) -> None:
        self.path = Path(module_file).with_name(name)

    @functools.cached_property
    def source(self) -> str:
        return "".join(path.read_text(encoding="utf-8") for path in (Path(__file__).with_name("common.cl"), self.path))

    @functools.cached_property
    def parameters(self) -> dict[str, list[tuple[str, str]]]:
        """Lists for each kernel, in order, (name, "") for each array and ("", name) for each integer."""
        declarations = re.findall(r"KERNEL (\w+)\((.*?)\) \{", self.source, re.S)
        return {name: re.findall(r"ARRAY\((\w+)\)|long (\w+)", text) for name, text in declarations}


_COPIES = Program(__file__, "copies.cl")


@functools.lru_cache(maxsize=256)
def _kernels(context: cl.Context, device: cl.Device, program: Program, constants: Constants) -> dict[str, cl.Kernel]:
    options = ["-cl-std=CL1.2", *(f"-D{name}={value}" for name, value in constants)]
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA's log is never empty
        built = cl.Program(context, program.source).build(options, [device])
    return {kernel.function_name: kernel for kernel in built.all_kernels()}


def score_constants(dtype: str) -> Constants:
    """Returns what `common.cl` needs in order to read and write one dtype."""
    if dtype in _FLOATS:
        return ("STORED", _FLOATS[dtype]), ("FLOAT_BITS", dtype.removeprefix("float"))
    name = _INTEGERS[np.dtype(dtype).itemsize]
    return ("STORED", name if dtype.startswith("int") else f"u{name}"), ("FLOAT_BITS", 0)


class OpenClDevice(Device):
    """The queue of one array. Results are allocated as that array was."""

    is_host = False
    address_of = staticmethod(lambda array: array)

    def __init__(self, array: Array) -> None:
        if array.queue is None:
            raise ValueError("the pyopencl array has no queue; give it one with with_queue()")
        if array.dtype == np.float64 and not array.queue.device.double_fp_config:
            raise TypeError(f"{array.queue.device.name} has no float64; pass float32 or float16")
        self.queue = array.queue
        self._allocator = array.allocator
        self.items = min(_MOST_ITEMS, 1 << (self.queue.device.max_work_group_size.bit_length() - 1))

    def empty(self, shape: Sequence[Int], dtype: DTypeLike) -> Array:
        return cl_array.empty(self.queue, tuple(shape), dtype, allocator=self._allocator)

    def holds(self, values: Array) -> bool:
        return is_opencl(values) and values.context == self.queue.context

    def contiguous(self, array: Array) -> Array:
        return array.with_queue(self.queue) if array.flags.c_contiguous else self._copy(array, array.dtype, "densify")

    def dense_integers(self, name: str, values: Array) -> Array:
        if values.dtype == np.int64 and values.flags.c_contiguous:
            return values
        return self._copy(values, np.int64, "to_integers")

    def converted(self, integers: Array, dtype: DTypeLike) -> Array:
        """Converts dense int64 values to another dtype.

        pyopencl's own `astype` cannot write float16 on most devices.
        """
        result = self.empty(integers.shape, dtype)
        job = {"source": integers, "result": result, "count": integers.size}
        self.launch(
            _COPIES, score_constants(result.dtype.name), "from_integers", ceil_div(result.size, self.items), job
        )
        return result

    def count_leading(self, mask: Array, unread: int) -> Array:
        """Finds in each column of a (T, B) array the index of the first 0 after the `unread` first rows, or else T."""
        steps, columns = mask.shape
        strides = self.view(mask).strides
        job = {"mask": mask, "steps": steps, "step_stride": strides[0], "column_stride": strides[1]}
        job |= {"unread": unread, "result": self.empty((columns,), np.int64)}
        self.launch(_COPIES, score_constants(mask.dtype.name), "count_leading", columns, job)
        return job["result"]

    def place(self, job: dict[str, int], integers: dict[str, Array | None]) -> bytes:
        for name, array in integers.items():
            job[name] = self.address(self._upload(array) if isinstance(array, np.ndarray) else array)
        return b""

    def launch(self, program: Program, constants: Constants, name: str, groups: int, job: Fields) -> None:
        """Queues a kernel after whatever is pending on its arrays, so an out-of-order queue is fine too."""
        if groups == 0:
            return
        kernel = _kernels(self.queue.context, self.queue.device, program, (*constants, ("ITEMS", self.items)))[name]
        arguments: list[object] = []
        arrays = []
        for array_name, integer_name in program.parameters[name]:
            value = job[array_name or integer_name]
            if integer_name:
                arguments.append(np.int64(value))
            elif is_opencl(value):
                arguments += [value.base_data, np.int64(value.offset)]
                arrays.append(value)
            else:
                arguments += [None, np.int64(0)]
        pending = [event for array in arrays for event in array.events]
        with _setting_arguments:
            done = kernel(self.queue, (groups * self.items,), (self.items,), *arguments, wait_for=pending)
        if self.queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            cl.enqueue_barrier(self.queue)  # a memory pool may hand this kernel's scratch to the next call at once
        for array in arrays:
            array.add_event(done)

    def _upload(self, values: np.ndarray) -> Array:
        if values.size == 0:
            return self.empty(values.shape, np.int64)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR  # unlike a queued copy, this waits for nothing
        buffer = cl.Buffer(self.queue.context, flags, hostbuf=np.ascontiguousarray(values, np.int64))
        return cl_array.Array(self.queue, values.shape, np.int64, data=buffer)

    def _copy(self, array: Array, dtype: DTypeLike, kernel: str) -> Array:
        layout = np.array([array.shape, self.view(array).strides]).T
        job = {"source": array, "layout": self._upload(layout), "rank": array.ndim, "count": math.prod(array.shape)}
        job |= {"result": self.empty(array.shape, dtype), "not_whole": NOT_WHOLE}
        stored = array.dtype.name if kernel == "to_integers" else f"int{8 * array.dtype.itemsize}"
        self.launch(_COPIES, score_constants(stored), kernel, ceil_div(job["count"], self.items), job)
        return job["result"]
