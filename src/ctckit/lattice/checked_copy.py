"""Checks and copies a batch's lengths and labels on the host, in one native call.

On a GPU a loss's call is bound by the host, and Python runs 2.6 times slower than usual around autograd's hand-over
between threads. NumPy would take several times as long as this.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

from numba import types

from ctckit.runtime import compiler
from ctckit.runtime.compiler import Pointer

# What the values are checked against, as six int64 in this order.
_SEQUENCES, _FRAMES, _STRIDE, _CLASSES, _BLANK, _HAS_LABELS = range(6)
pack_limits = struct.Struct("6q").pack


def _copy_checked(
    copy: Pointer, input_lengths: Pointer, target_lengths: Pointer, labels: Pointer, limits: Pointer
) -> int:
    """Copies the input lengths, the target lengths and any labels, one after another, and checks each value.

    Returns the longest target's length, or -1 for a bad value. `copy` points to int32. With labels, each value takes
    two of those, and so reads as an int64.
    """
    sequences = limits[_SEQUENCES]
    frames = limits[_FRAMES]
    stride = limits[_STRIDE]
    classes = limits[_CLASSES]
    blank = limits[_BLANK]
    has_labels = limits[_HAS_LABELS]
    step = 2 if has_labels else 1
    longest = 0
    for sequence in range(sequences):
        used_frames = input_lengths[sequence]
        length = target_lengths[sequence]
        if not (0 <= used_frames <= frames and 0 <= length <= stride):
            return -1
        copy[step * sequence] = used_frames
        copy[step * (sequences + sequence)] = length
        longest = max(longest, length)
        if has_labels:
            start = sequence * stride
            for index in range(start, start + length):
                if not 0 <= labels[index] < classes or labels[index] == blank:
                    return -1
                copy[2 * (2 * sequences + index)] = labels[index]
    return longest


@functools.cache
def copier() -> Callable[..., int]:
    """Returns `_copy_checked`, compiled. It takes addresses or buffers, and `copy` must hold zeros."""
    int64s = types.CPointer(types.int64)
    signature = types.int64(types.CPointer(types.int32), int64s, int64s, int64s, int64s)
    address = compiler.load("checked-copy", __file__, lambda: _copy_checked, signature)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(address)
