"""Arrays as plans see them."""

import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from ctckit.runtime.sizes import Int

Array: TypeAlias = Any  # a NumPy array, a torch tensor or a pyopencl array; naming the last two would import them
Integers: TypeAlias = Array | Sequence[int] | Sequence[Sequence[int]] | None  # lengths or labels, as users give them
FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
NOT_WHOLE = 2**31 - 1  # a value that no length or label can have


class View(NamedTuple):
    """Memory with no framework attached. Strides count elements; `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    owner: Array

    def swapped(self) -> "View":
        """Returns the view with its first two axes exchanged."""
        address, shape, strides, dtype, owner = self
        return View(address, (shape[1], shape[0], *shape[2:]), (strides[1], strides[0], *strides[2:]), dtype, owner)


class Matrix(NamedTuple):
    """A matrix in a plan, stored row by row."""

    address: Int
    row_stride: Int
    transposed: bool = False
    batch_stride: Int = 0  # in elements, as is the other

    @property
    def T(self) -> "Matrix":
        return self._replace(transposed=not self.transposed)

    @property
    def strides(self) -> tuple[Int, Int]:
        """Returns the strides from row to row and from column to column, once it is transposed."""
        return (1, self.row_stride) if self.transposed else (self.row_stride, 1)

    def in_batch(self, index: int, dtype: str) -> "Matrix":
        return self._replace(address=self.address + index * FLOAT_BYTES[dtype] * self.batch_stride)


def real_dtype(dtype: str) -> str:
    """Returns the type that sums and states are kept in."""
    return "float64" if dtype == "float64" else "float32"


def record(floats: str = "", longs: str = "", integers: str = "", **nested: np.dtype) -> np.dtype:
    """Returns a kernel's record, from the names of its float64, int64 and int32 fields."""
    kinds = (floats, "f8"), (longs, "i8"), (integers, "i4")
    dtype = np.dtype([*nested.items(), *[(name, kind) for names, kind in kinds for name in names.split()]], align=True)
    assert dtype.itemsize % 8 == 0
    return dtype


def apart(dtype: np.dtype) -> np.dtype:
    """Returns the record with room after it, so that threads which write to neighbours share no cache line."""
    names = dtype.names or ()
    layout = {"names": names, "formats": [dtype[name] for name in names], "itemsize": dtype.itemsize + 128}
    return np.dtype(layout, align=True)  # type: ignore[call-overload]


def word_of(number: float) -> int:
    """Returns a float64 as a field of a job."""
    return struct.unpack("q", struct.pack("d", number))[0]


def addresses_of(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Returns the arrays' addresses as fields of a job. The caller keeps the arrays alive."""
    return {name: array.ctypes.data for name, array in arrays.items()}


def is_tensor(value: object) -> TypeGuard[Array]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    """Says whether it is an array or a tracer of JAX's."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_opencl(value: object) -> bool:
    arrays = sys.modules.get("pyopencl.array")
    return arrays is not None and isinstance(value, arrays.Array)
