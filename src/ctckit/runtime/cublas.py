"""Matrix products through the cuBLAS that the framework has already loaded, on its handle.

`torch.mm` would do, but it takes TF32 from a global flag other than the one that governs torch's LSTM.
"""

import ctypes
import functools
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from ctckit.runtime.cuda import Matrix

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# Pedantic, because plain float32 turns into TF32 when the handle's owner has allowed that.
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F, _COMPUTE_TF32 = 68, 69, 70, 77
_DEFAULT_ALGORITHM = -1
_FACTORS = {kind: (ctypes.pointer(kind(0)), ctypes.pointer(kind(1))) for kind in (ctypes.c_float, ctypes.c_double)}


@functools.cache
def _gemm() -> Any:
    function = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path).cublasGemmEx
    pointer: Any = ctypes.c_void_p
    integer: Any = ctypes.c_int
    matrix = [pointer, integer, integer]
    function.argtypes = [
        pointer,
        *[integer] * 5,
        pointer,
        *matrix,
        *matrix,
        pointer,
        *matrix,
        integer,
        integer,
    ]
    return function


def multiply(
    handle: int,
    dtype: str,
    allow_tf32: bool,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    sizes: tuple[int, int, int],
    add: bool = False,
    wide: bool = False,
) -> None:
    rows, columns, depth = sizes
    compute = _COMPUTE_64F if dtype == "float64" else _COMPUTE_32F
    if dtype == "float32":
        compute = _COMPUTE_TF32 if allow_tf32 else _COMPUTE_32F_PEDANTIC
    kind = _DATA_TYPES[dtype]
    factors = _FACTORS[ctypes.c_double if dtype == "float64" else ctypes.c_float]
    # cuBLAS is column-major, so it is asked for the transpose: c^T = b^T a^T.
    status = _gemm()(
        *(handle, b[2], a[2], columns, rows, depth, factors[1], b[0], kind, b[1], a[0], kind, a[1], factors[add]),
        *(c[0], 0 if wide and dtype != "float64" else kind, c[1], compute, _DEFAULT_ALGORITHM),
    )
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status} on a {dtype} product of sizes {sizes}")
