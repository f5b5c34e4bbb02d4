"""Arrays as launchers see them, and the devices that hold them."""

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ctckit.runtime import threads

if TYPE_CHECKING:
    from ctckit.runtime.cuda import Gpu

Array = Any  # a NumPy array or a torch tensor
FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
NOT_WHOLE = 2**31 - 1  # a value that no length or label can have
ALIGNMENT = 128  # of each part of a workspace: a cache line on every device


class View(NamedTuple):
    """Memory with no framework attached. Strides count elements; `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    owner: Any

    def time_major(self, batch_first: bool) -> "View":
        if not batch_first:
            return self
        address, shape, strides, dtype, owner = self
        return View(address, (shape[1], shape[0], *shape[2:]), (strides[1], strides[0], *strides[2:]), dtype, owner)


def real_dtype(dtype: str) -> str:
    """The type that sums and states are kept in."""
    return "float64" if dtype == "float64" else "float32"


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return (count + size - 1) // size * size


def record(floats: str = "", longs: str = "", integers: str = "", **nested: np.dtype) -> np.dtype:
    """A kernel's record, from the names of its float64, int64 and int32 fields."""
    kinds = (floats, "f8"), (longs, "i8"), (integers, "i4")
    dtype = np.dtype([*nested.items(), *[(name, kind) for names, kind in kinds for name in names.split()]], align=True)
    assert dtype.itemsize % 8 == 0
    return dtype


def addresses_of(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """As fields of a job. The caller keeps the arrays alive."""
    return {name: array.ctypes.data for name, array in arrays.items()}


def workspace_bytes(parts: dict[str, int]) -> int:
    return sum([round_up(size, ALIGNMENT) for size in parts.values()])


def carve(address: int, parts: dict[str, int]) -> dict[str, int]:
    """The address of each named part of a workspace, from the parts' sizes in bytes."""
    addresses = {}
    for name, size in parts.items():
        addresses[name] = address
        address += round_up(size, ALIGNMENT)
    return addresses


class Device:
    """Allocates and describes one framework's arrays in one place. This base class is NumPy's."""

    gpu: "Gpu | None" = None
    queue: Any = None  # OpenCL's

    def threads(self) -> int:
        return threads.available()

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def dtype(self, array: Array) -> str:
        return _numpy_name(array.dtype)

    def address(self, array: Array | None) -> int:
        return 0 if array is None else array.ctypes.data

    def view(self, array: Array) -> View:
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return View(array.ctypes.data, array.shape, strides, _numpy_name(array.dtype), array)

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def scratch(self, size: int) -> View:
        """`size` aligned bytes, which last as long as the view and the work queued while it lived."""
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return View(round_up(memory.ctypes.data, ALIGNMENT), (size,), (1,), "uint8", memory)

    def holds(self, values: object) -> bool:
        """Whether `values` is in this GPU's memory, where the host must not look at it."""
        return False

    def dense_integers(self, values: Array) -> Array:
        """Numbers that this device `holds`, as dense int32 or int64. A fraction becomes NOT_WHOLE."""
        raise NotImplementedError

    def integers(self, arrays: Sequence[Array | None]) -> tuple[list[int], list[Any]]:
        """How kernels address each array of integers (0 for None), and what keeps them alive."""
        return [0 if array is None else array.ctypes.data for array in arrays], list(arrays)

    def workspace(self, parts: dict[str, int]) -> tuple[dict[str, int], View]:
        memory = self.scratch(workspace_bytes(parts))
        return carve(memory.address, parts), memory


NUMPY = Device()


@functools.cache
def _numpy_name(dtype: np.dtype) -> str:
    return dtype.name


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_opencl(value: object) -> bool:
    arrays = sys.modules.get("pyopencl.array")
    return arrays is not None and isinstance(value, arrays.Array)


def as_array(name: str, value: object, or_opencl: bool = False) -> Array:
    """A tensor as it is; anything else as a NumPy array that kernels can address."""
    if is_tensor(value):
        return value
    if is_opencl(value):
        if not or_opencl:
            raise TypeError(f"{name} is a pyopencl array, which only greedy_decode and the sequence functions take")
        return value
    if not isinstance(value, np.ndarray | list | tuple):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(value).__name__}")
    array = np.asarray(value)
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def device_of(array: Array) -> Device:
    if isinstance(array, np.ndarray):
        return NUMPY
    if not is_tensor(array):
        from ctckit.runtime.opencl import OpenClDevice

        return OpenClDevice(array)
    import ctckit.runtime.tensors as tensors

    return tensors.device_for(array.device)


def lacks_kernels(array: Array) -> bool:
    """Whether a tensor must be computed through the CPU. Warns, once for each kind of device."""
    if isinstance(array, np.ndarray) or array.is_cpu:
        return False
    if array.is_cuda and sys.modules["torch"].version.hip is None:
        return False
    _warn_of_detour("ROCm" if array.is_cuda else array.device.type)
    return True


@functools.cache
def _warn_of_detour(kind: str) -> None:
    warnings.warn(f"ctckit has no kernels for {kind} devices and computes on the CPU instead", stacklevel=4)
