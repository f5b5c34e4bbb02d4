"""Masking, reversing and picking the last step of padded sequences.

All three take `(T, B, ...)`, or `(B, T, ...)` with `batch_first`, in any real dtype, and are differentiable.
They select and never multiply, so NaN in the padding does not spread. They also take pyopencl arrays.
"""

from typing import Any

import numpy as np

from ctckit.runtime.arrays import Array, as_array, is_opencl, lacks_kernels
from ctckit.sequence import dispatch
from ctckit.sequence.dispatch import LAST, MASK, REVERSE


def sequence_mask(
    x: Array, lengths: Any, value: float = 0, *, batch_first: bool = False, inplace: bool = False
) -> Array:
    """`x` with every step from each sequence's length on replaced by `value`.

    With `inplace`, `x` itself is changed and returned, and only its padding is touched.

    Example:
        >>> sequence_mask(np.array([[1, 2, np.nan, np.inf]]), [2], batch_first=True).tolist()
        [[1.0, 2.0, 0.0, 0.0]]
    """
    if inplace and as_array("x", x, or_opencl=True) is not x and not isinstance(x, np.ndarray):
        raise TypeError(f"inplace needs a NumPy array or a torch tensor, not {type(x).__name__}")
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"value must be a number, not {type(value).__name__}")
    if inplace and (isinstance(x, np.ndarray) or is_opencl(x)):
        return dispatch.mask_in_place(x, lengths, value, batch_first)
    return _move(MASK, x, lengths, value, batch_first, inplace)


def sequence_last(x: Array, lengths: Any = None, *, batch_first: bool = False) -> Array:
    """Each sequence's last step in use, shaped `(B, ...)`; zeros for length 0.

    Example:
        >>> sequence_last(np.array([[1, 2, 3, 9], [4, 5, 6, 7]]), [3, 0], batch_first=True).tolist()
        [3, 0]
    """
    return _move(LAST, x, lengths, 0, batch_first)


def sequence_reverse(x: Array, lengths: Any = None, *, batch_first: bool = False) -> Array:
    """Each sequence's steps in use, in reverse order. The padding stays where it is.

    Example:
        >>> sequence_reverse(np.array([[1, 2, 3, 9]]), [3], batch_first=True).tolist()
        [[3, 2, 1, 9]]
    """
    return _move(REVERSE, x, lengths, 0, batch_first)


def _move(mode: int, x: Array, lengths: Any, value: float, batch_first: bool, inplace: bool = False) -> Array:
    x = as_array("x", x, or_opencl=True)
    if x.ndim < 2:
        raise ValueError(f"x must have a time axis and a batch axis, but is shaped {tuple(x.shape)}")
    steps = x.shape[1 if batch_first else 0]
    if isinstance(x, np.ndarray) or is_opencl(x):
        return dispatch.move(x, lengths, mode, value, batch_first, steps)
    import ctckit.sequence.autograd as autograd

    if lacks_kernels(x):
        result = autograd.move(x.cpu(), lengths, mode, value, batch_first, steps).to(x.device)
        return x.copy_(result) if inplace else result
    if inplace:
        return autograd.mask_in_place(x, lengths, value, batch_first)
    return autograd.move(x, lengths, mode, value, batch_first, steps)
