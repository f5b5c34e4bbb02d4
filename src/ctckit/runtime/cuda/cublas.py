"""Matrix products as steps of a plan, through the cuBLAS that the framework has loaded, on its handle.

`torch.mm` would do, but it takes TF32 from a global flag other than the one that governs torch's LSTM.
"""

import struct
from collections.abc import Sequence

from ctckit.runtime.arrays import Matrix, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.libraries import function_address
from ctckit.runtime.sizes import Int, block
from ctckit.runtime.steps import Steps

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# Pedantic, because plain float32 turns into TF32 when the handle's owner has allowed that.
_COMPUTE_32F = 68
_COMPUTE_32F_PEDANTIC = 69
_COMPUTE_64F = 70
_COMPUTE_TF32 = 77
_DEFAULT_ALGORITHM = -1
# In true float32 a batch of long products takes up to 2.6 times as long as they do one by one (on an H200).
LEAST_UNBATCHED_DEPTH = 2048


class Products:
    """Writes cuBLAS's calls for matrices of one dtype into a plan."""

    def __init__(self, steps: Steps, gpu: Gpu, handle: Int, dtype: str, allow_tf32: bool) -> None:
        self._steps = steps
        self._handle = handle
        self._dtype = dtype
        self._library = gpu.cublas
        for_float32 = _COMPUTE_TF32 if allow_tf32 else _COMPUTE_32F_PEDANTIC
        self._compute = {"float64": _COMPUTE_64F, "float32": for_float32}.get(dtype, _COMPUTE_32F)
        (self._one,) = struct.unpack("q", struct.pack("d" if dtype == "float64" else "f4x", 1))

    def transpose(self, to: Matrix, source: Matrix, rows: Int, columns: Int) -> None:
        """Transposes float32 values. The sizes are the source's."""
        self._steps.call(
            function_address(self._library, "cublasSgeam"),
            *(self._handle, True, False, rows, columns, block(self._one), source.address, source.row_stride),
            *(block(0), to.address, to.row_stride, to.address, to.row_stride),
            explain=lambda status: f"cuBLAS failed with status {status} on a transposition",
        )

    def multiply(
        self, c: Matrix, a: Matrix, b: Matrix, sizes: Sequence[Int], add: Int = 0, wide: bool = False, batch: int = 1
    ) -> None:
        """Computes `c = a @ b`, for (rows, columns, depth).

        `add` adds to `c`, and `wide` makes it float32 beside halves.
        """
        rows, columns, depth = sizes
        kind = _DATA_TYPES[self._dtype]
        dtype = self._dtype

        is_long = isinstance(depth, int) and depth >= LEAST_UNBATCHED_DEPTH
        if batch > 1 and is_long and self._compute == _COMPUTE_32F_PEDANTIC:
            for index in range(batch):
                self.multiply(c.in_batch(index, dtype), a.in_batch(index, dtype), b.in_batch(index, dtype), sizes, add)
            return

        def words(matrix: Matrix, kind: int) -> list[Int]:
            plain = [matrix.address, kind, matrix.row_stride]
            return [*plain, matrix.batch_stride] if batch > 1 else plain

        function = "cublasGemmStridedBatchedEx" if batch > 1 else "cublasGemmEx"
        result_kind = _DATA_TYPES[real_dtype(dtype)] if wide else kind
        # cuBLAS is column-major, so it is asked for the transpose: c^T = b^T a^T.
        arguments = [self._handle, b.transposed, a.transposed, columns, rows, depth]
        arguments += [block(self._one), *words(b, kind), *words(a, kind)]
        arguments += [block(self._one * add), *words(c, result_kind)]
        if batch > 1:
            arguments.append(batch)
        arguments += [self._compute, _DEFAULT_ALGORITHM]
        with self._steps.when(rows * columns * depth):
            self._steps.call(
                function_address(self._library, function),
                *arguments,
                explain=lambda status: f"cuBLAS failed with status {status} on a {dtype} product",
            )
