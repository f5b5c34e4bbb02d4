"""Matrix products as steps of a plan, through the cuBLAS that the framework has loaded, on its handle.

`torch.mm` would do, but it takes TF32 from a global flag other than the one that governs torch's LSTM.
"""

import struct
from typing import NamedTuple

from ctckit.runtime.cuda.gpu import Gpu, function_address
from ctckit.runtime.sizes import Int, block
from ctckit.runtime.steps import Steps

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# Pedantic, because plain float32 turns into TF32 when the handle's owner has allowed that.
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F, _COMPUTE_TF32 = 68, 69, 70, 77
_DEFAULT_ALGORITHM = -1


class Matrix(NamedTuple):
    """Row-major."""

    address: Int
    row_stride: Int
    transposed: bool = False


class Products:
    def __init__(self, steps: Steps, gpu: Gpu, handle: Int, dtype: str, allow_tf32: bool) -> None:
        self._steps, self._handle, self._dtype, self._library = steps, handle, dtype, gpu.cublas
        for_float32 = _COMPUTE_TF32 if allow_tf32 else _COMPUTE_32F_PEDANTIC
        self._compute = {"float64": _COMPUTE_64F, "float32": for_float32}.get(dtype, _COMPUTE_32F)

    def multiply(
        self, c: Matrix, a: Matrix, b: Matrix, sizes: tuple[Int, Int, Int], add: bool = False, wide: bool = False
    ) -> None:
        """`c = a @ b`, for (rows, columns, depth). `add` adds to `c`, and `wide` makes it float32 beside halves."""
        (rows, columns, depth), kind, dtype = sizes, _DATA_TYPES[self._dtype], self._dtype
        (one,) = struct.unpack("q", struct.pack("d" if dtype == "float64" else "f4x", 1))
        with self._steps.when(rows * columns * depth):
            # cuBLAS is column-major, so it is asked for the transpose: c^T = b^T a^T.
            self._steps.call(
                function_address(self._library, "cublasGemmEx"),
                *(self._handle, b.transposed, a.transposed, columns, rows, depth, block(one)),
                *(b.address, kind, b.row_stride, a.address, kind, a.row_stride, block(one if add else 0)),
                *(c.address, 0 if wide and dtype != "float64" else kind, c.row_stride),
                *(self._compute, _DEFAULT_ALGORITHM),
                explain=lambda status: f"cuBLAS failed with status {status} on a {dtype} product",
            )
