"""A device allocates and describes one framework's arrays in one place."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctckit.runtime import threads
from ctckit.runtime.arrays import Array, View
from ctckit.runtime.cuda.gpu import Gpu

_name_of = functools.cache(lambda dtype: dtype.name)  # NumPy works it out anew each time


class Placed(NamedTuple):
    """Lengths and labels where kernels can read them, once a plan has been run with `uploads`."""

    addresses: dict[str, int]
    uploads: bytes
    owners: list[Array]


class Device:
    """This base class is NumPy's."""

    gpu: Gpu | None = None

    def context(self) -> tuple[int, int, int, int]:
        """The stream, the most threads, and `threads.team`."""
        count = threads.available()
        return 0, count, *threads.team(count)

    def blas_handle(self) -> int:
        """cuBLAS's, on a GPU."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def dtype(self, array: Array) -> str:
        return _name_of(array.dtype)

    def address(self, array: Array | None) -> int:
        return 0 if array is None else array.ctypes.data

    def view(self, array: Array) -> View:
        strides = tuple([stride // array.dtype.itemsize for stride in array.strides])
        return View(self.address(array), array.shape, strides, _name_of(array.dtype), array)

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def holds(self, values: object) -> bool:
        """Whether `values` is in this GPU's memory, where the host must not look at it."""
        return False

    def dense_integers(self, name: str, values: Array) -> Array:
        """Numbers that this device `holds`, as dense int32 or int64. A fraction becomes NOT_WHOLE."""
        raise NotImplementedError

    def place(self, **integers: Array | None) -> Placed:
        """Takes NumPy arrays, and what `dense_integers` returned. None has the address 0."""
        return Placed({name: NUMPY.address(array) for name, array in integers.items()}, b"", [*integers.values()])


NUMPY = Device()
