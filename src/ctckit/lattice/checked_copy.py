"""Checks and copies a batch's lengths and labels on the host, in one native call.

On a GPU a loss's call is bound by the host, and Python runs 2.6 times slower than usual around autograd's hand-over
between threads. NumPy would take several times as long as this.
"""

import ctypes
import functools
from collections.abc import Callable

from numba import types

from ctckit.runtime import compiler
from ctckit.runtime.compiler import Pointer


def _copy_checked(
    copy: Pointer, input_lengths: Pointer, target_lengths: Pointer, labels: Pointer, sizes: Pointer
) -> int:
    """Returns the longest target's length, or -1 for a bad value. With labels, copies are int64, and else int32."""
    sequences = sizes[0]
    frames = sizes[1]
    stride = sizes[2]
    classes = sizes[3]
    blank = sizes[4]
    has_labels = sizes[5]
    step = 1 + has_labels
    longest = 0
    for sequence in range(sequences):
        used = input_lengths[sequence]
        length = target_lengths[sequence]
        if not (0 <= used <= frames and 0 <= length <= stride):
            return -1
        copy[step * sequence], copy[step * (sequences + sequence)], longest = used, length, max(longest, length)
        for index in range(sequence * stride, sequence * stride + length * has_labels):
            if not 0 <= labels[index] < classes or labels[index] == blank:
                return -1
            copy[2 * (2 * sequences + index)] = labels[index]
    return longest


@functools.cache
def copier() -> Callable[..., int]:
    """Returns `_copy_checked`, compiled. It takes addresses or buffers, and `copy` must hold zeros."""
    signature = types.int64(types.CPointer(types.int32), *[types.CPointer(types.int64)] * 4)
    address = compiler.load("checked-copy", [__file__], lambda: _copy_checked, signature)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(address)
