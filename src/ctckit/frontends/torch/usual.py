"""A short cut through `read_batch` for the losses as training loops call them: padded targets and lengths as tensors.

On a GPU that call is bound by the host, and Python runs 2.6 times slower than usual around autograd's hand-over between
threads. So values on the host are checked and copied in one native call. Any other form, and any mistake, is left to
the general path, which also words the error.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Callable

import numpy as np
import torch
from numba import types
from torch import Tensor

from ctckit.frontends.torch.devices import TorchDevice
from ctckit.frontends.torch.gate import is_plain
from ctckit.lattice.targets import Batch, Labelling
from ctckit.loss.plan import Call
from ctckit.runtime import compiler
from ctckit.runtime.arrays import Array
from ctckit.runtime.checks import LARGEST_AXIS, trusted
from ctckit.runtime.compiler import Pointer

_SIZES = struct.Struct("6q").pack


def _copy_checked(
    copy: Pointer, input_lengths: Pointer, target_lengths: Pointer, labels: Pointer, sizes: Pointer
) -> int:
    """Returns the longest target's length, or -1 for a bad value. With labels, copies are int64, and else int32."""
    sequences, frames, stride, classes, blank, has_labels = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
    step, longest = 1 + has_labels, 0
    for sequence in range(sequences):
        used, length = input_lengths[sequence], target_lengths[sequence]
        if not (0 <= used <= frames and 0 <= length <= stride):
            return -1
        copy[step * sequence], copy[step * (sequences + sequence)], longest = used, length, max(longest, length)
        for index in range(sequence * stride, sequence * stride + length * has_labels):
            if not 0 <= labels[index] < classes or labels[index] == blank:
                return -1
            copy[2 * (2 * sequences + index)] = labels[index]
    return longest


@functools.cache
def _copier() -> Callable[..., int]:
    signature = types.int64(types.CPointer(types.int32), *[types.CPointer(types.int64)] * 4)
    address = compiler.load("usual", [__file__], lambda: _copy_checked, signature)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(address)


def read_usual(
    device: TorchDevice, labelling: Labelling, frames: int, sequences: int, classes: int, blank: int
) -> Batch | None:
    """Its job lacks the scores' fields. Tensors are int64, or int32 if they are on the GPU."""
    tensors: tuple[Tensor, Tensor, Tensor] = labelling  # type: ignore[assignment]
    for each in tensors:
        if not (type(each) is Tensor and is_plain(each) and each.is_contiguous()):
            return None
        if not (each.dtype is torch.int64 or (each.dtype is torch.int32 and device.holds(each))):
            return None
    labels, input_lengths, target_lengths = tensors
    if labels.ndim != 2 or type(blank) is not int:
        return None
    (rows, stride), place = labels.shape, input_lengths.device
    if not (
        input_lengths.shape == target_lengths.shape == (rows,) == (sequences,)
        and 0 <= blank < classes <= LARGEST_AXIS
        and 0 < frames * sequences <= LARGEST_AXIS
        and stride <= LARGEST_AXIS
        and labels.device == device.device
        and target_lengths.device == place
        and trusted(device) is device
    ):
        return None
    found = [each.data_ptr() | (each.dtype is torch.int32) for each in (input_lengths, target_lengths, labels)]
    if device.holds(input_lengths):
        width, uploads = stride, b""
        held = {"labels": labels, "input_lengths": input_lengths, "target_lengths": target_lengths}
    elif input_lengths.is_cpu:
        on_cpu = device.gpu is None
        uploads, held = (
            (bytes(8 * sequences * (2 + stride)), {}) if on_cpu else (bytes(8 * sequences), {"labels": labels})
        )
        width = _copier()(uploads, *found, _SIZES(sequences, frames, stride, classes, blank, on_cpu))
        found = [~0, ~(8 * sequences), ~(16 * sequences)] if on_cpu else [~1, ~(4 * sequences | 1), found[2]]
    else:
        return None
    job = {"frames": frames, "sequences": sequences, "width": width, "blank": blank, "label_stride": stride}
    job["input_lengths"], job["target_lengths"], job["labels"] = found
    job["label_count"], job["label_starts"] = sequences * stride, 0
    return None if width < 0 else (job, uploads, held)


def labelling_of(call: Call) -> Labelling:
    """As it was checked. What the short cut copied is read back from the uploads."""
    job, uploads, held, on_gpu = call.job, call.uploads, call.held, call.device.gpu is not None

    def values(name: str, *shape: int) -> Array:
        if name in held:
            return held[name]
        return (
            np.frombuffer(uploads, np.int32 if on_gpu else np.int64, math.prod(shape), ~job[name] & ~1)
            .reshape(shape)
            .copy()
        )

    sequences = job["sequences"]
    return Labelling(
        values("labels", sequences, job["label_stride"]),
        values("input_lengths", sequences),
        values("target_lengths", sequences),
    )
