"""Masking, reversing and picking the last step of padded sequences.

All three take `(T, B, ...)`, or `(B, T, ...)` with `batch_first`, in any real dtype, and are differentiable.
They select and never multiply, so NaN in the padding does not spread. They also take pyopencl arrays.
"""

import numpy as np

from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.frontends import as_array, device_of, frontend_of
from ctckit.sequence import plan
from ctckit.sequence.modes import LAST, MASK, REVERSE, Move


def sequence_mask(
    x: Array, lengths: Integers, value: float = 0, *, batch_first: bool = False, inplace: bool = False
) -> Array:
    """Returns `x` with every step from each sequence's length on replaced by `value`.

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
    return _move(x, lengths, Move(MASK, value, batch_first), inplace)


def sequence_last(x: Array, lengths: Integers = None, *, batch_first: bool = False) -> Array:
    """Returns each sequence's last step in use, shaped `(B, ...)`; zeros for length 0.

    Example:
        >>> sequence_last(np.array([[1, 2, 3, 9], [4, 5, 6, 7]]), [3, 0], batch_first=True).tolist()
        [3, 0]
    """
    return _move(x, lengths, Move(LAST, 0, batch_first))


def sequence_reverse(x: Array, lengths: Integers = None, *, batch_first: bool = False) -> Array:
    """Returns each sequence's steps in use, in reverse order. The padding stays where it is.

    Example:
        >>> sequence_reverse(np.array([[1, 2, 3, 9]]), [3], batch_first=True).tolist()
        [[3, 2, 1, 9]]
    """
    return _move(x, lengths, Move(REVERSE, 0, batch_first))


def _move(original: Array, lengths: Integers, how: Move, inplace: bool = False) -> Array:
    """Hands any of the three functions to the array's front end, or to the plan if it needs none."""
    x = as_array("x", original, or_opencl=True)
    if x.ndim < 2:
        raise ValueError(f"x must have a time axis and a batch axis, but is shaped {tuple(x.shape)}")
    frontend = frontend_of(x)
    if frontend is not None:
        return frontend.move(x, lengths, how, inplace)
    if inplace:
        return plan.mask_in_place(device_of(x), original, lengths, how)
    return plan.move(device_of(x), x, lengths, how)
