"""A device allocates and describes one framework's arrays in one place."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctckit.runtime import threads
from ctckit.runtime.arrays import Array, View
from ctckit.runtime.cuda.gpu import Gpu

RunContext = tuple[int, int, int, int, int]
_KEPT_WORKSPACE_BYTES = 1 << 16  # for each thread on the host, where allocating is a tenth of a small call
_name_of = functools.cache(lambda dtype: dtype.name)  # NumPy works it out anew each time


def uploaded_at(offset: int, is_int32: bool = False) -> int:
    """Returns what stands in a job for the address of so many bytes into the uploads. `Steps.placed` resolves it."""
    return ~(offset | is_int32)


def int32_at(address: Any) -> Any:
    """Returns what stands in a job for int32 values at an address, which may be a symbol. A bare one means int64.

    `Integers` in common.cuh reads it.
    """
    return address | 1


def upload_offset(field: int) -> int:
    """Returns the offset that `uploaded_at` was given."""
    return ~field & ~1


class Device:
    """Where one framework's arrays live. This base class is NumPy's, and the front ends derive their own."""

    gpu: Gpu | None = None
    is_host = True  # whether Python can read what is at an address
    is_traced = False  # if so, arrays have no values yet, and `record` stands in for running a plan
    takes_bare_sizes = False  # whether its allocators also take `(2, 3)` as two arguments, and are then quicker
    record: Callable[..., dict[str, Array]]
    address_of: Callable[[Array], int] = staticmethod(operator.attrgetter("ctypes.data"))

    def context(self) -> RunContext:
        """Returns the stream, the CUDA context or 0 for the primary one, the most threads, and `threads.team`."""
        count = threads.available()
        return 0, 0, count, *threads.team(count)

    def usable_gpu(self) -> Gpu | None:
        """Returns the part of the GPU that the next launch may have. A resident launch must fit in that."""
        return self.gpu

    def blas_handle(self) -> int:
        """Returns cuBLAS's handle, on a GPU."""
        raise NotImplementedError

    def allocator(self, dtype: str) -> Callable[[Sequence[int]], Array]:
        """Returns a function from a shape to a new array."""
        return functools.partial(np.empty, dtype=dtype)

    def workspace_allocator(self) -> Callable[[int], Array]:
        """Returns a function from a size in bytes to memory that is needed only while a plan runs."""
        allocate: Callable[..., Array] = self.allocator("uint8")
        kept = vars(self).setdefault("_kept_workspaces", threading.local())
        if not self.is_host:
            return allocate

        def workspace(size: int) -> Array:
            if size > _KEPT_WORKSPACE_BYTES:
                return allocate(size)
            try:
                return kept.memory
            except AttributeError:
                kept.memory = allocate(_KEPT_WORKSPACE_BYTES)
                return kept.memory

        return workspace

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return self.allocator(dtype)(shape)

    def mailbox(self, size: int) -> np.ndarray:
        """Returns new bytes on the host, which this device's kernels can read and write at the same address."""
        return np.empty(size, np.uint8)

    def fetched(self, array: Array) -> np.ndarray:
        """Returns the device's bytes on the host, once its kernels have written them."""
        return array

    def zeroed(self, array: Array) -> Array:
        array[...] = 0
        return array

    def dtype(self, array: Array) -> str:
        return _name_of(array.dtype)

    def address(self, array: Array | None) -> int:
        return 0 if array is None else self.address_of(array)

    def view(self, array: Array) -> View:
        strides = tuple([stride // array.dtype.itemsize for stride in array.strides])
        return View(self.address(array), array.shape, strides, _name_of(array.dtype), array)

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def holds(self, values: object) -> bool:
        """Says whether `values` is in this GPU's memory, where the host must not look at it."""
        return False

    def dense_labelling(self, labels: object, input_lengths: object, target_lengths: object) -> list[int] | None:
        """Returns their addresses if the labels are this device's, the lengths lie together and all are dense."""
        return None

    def dense_integers(self, name: str, values: Array) -> Array:
        """Returns numbers that this device `holds` as dense int32 or int64. A fraction becomes NOT_WHOLE."""
        raise NotImplementedError

    def place(self, job: dict[str, int], integers: dict[str, Array | None]) -> bytes:
        """Adds the addresses of int64 NumPy arrays, or of what `dense_integers` returned; the caller keeps `integers`.

        Returns the uploads for each run. Values from the host travel in those, so they cannot change once checked.
        """
        uploads = b""
        for name, array in integers.items():
            if array is None:
                job[name] = 0
            else:
                job[name] = uploaded_at(len(uploads))
                uploads += array.tobytes()
        return uploads


NUMPY = Device()
