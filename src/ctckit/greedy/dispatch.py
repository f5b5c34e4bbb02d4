"""Checks greedy decoding's arguments, allocates its results and picks the launcher for the device."""

from typing import Any

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Device, device_of, real_dtype


def decode(
    scores: Array,
    lengths: Any,
    allowed: Any,
    blank: int | None,
    merge_repeated: bool,
    batch_first: bool,
    confidence: bool,
) -> list[Array]:
    """The fields of `Tokens`, in order."""
    device = device_of(scores)
    view = checks.scores_view("scores", scores, device, batch_first)
    frames, sequences, classes = view.shape
    if blank is None and allowed is not None:
        raise ValueError("allowed needs a blank, but blank is None")
    blank = -1 if blank is None else checks.blank_index(blank, classes)
    lengths = checks.sequence_lengths("lengths", lengths, sequences, frames, device)
    addresses, _owners = device.integers((lengths, _allowed_mask(allowed, classes, blank, device)))
    shape = (frames,) if scores.ndim == 2 else (sequences, frames)
    results = {name: device.empty(shape[:-1] if name == "counts" else shape, "int64") for name in _INTEGER_FIELDS}
    if confidence:
        results["confidences"] = device.empty(shape, real_dtype(view.dtype))
    job = {
        "scores": view.address,
        "frame_stride": view.strides[0],
        "sequence_stride": view.strides[1],
        "frames": frames,
        "sequences": sequences,
        "classes": classes,
        "blank": blank,
        "merge_repeated": bool(merge_repeated),
        "lengths": addresses[0],
        "allowed": addresses[1],
        "confidences": 0,
    } | {name: device.address(result) for name, result in results.items()}
    if sequences and device.gpu is not None:
        import ctckit.greedy.cuda as cuda

        cuda.decode(device, view.dtype, job)
    elif sequences and device.queue is not None:
        import ctckit.greedy.opencl as opencl

        opencl.decode(device, view.dtype, job)
    elif sequences:
        import ctckit.greedy.cpu as cpu

        cpu.decode(device, view.dtype, job)
    return list(results.values())


_INTEGER_FIELDS = ("ids", "counts", "starts", "ends")


def _allowed_mask(allowed: Any, classes: int, blank: int, device: Device) -> Array | None:
    """For each class, whether it may be chosen. On the GPU an index out of range allows nothing."""
    if allowed is None:
        return None
    if device.gpu is not None and device.holds(allowed) and not checks.checking_gpu_values():
        indices = checks.on_gpu("allowed", allowed, device).long().flatten()
        indices = indices.where((indices >= 0) & (indices < classes), blank)
        mask = indices.new_zeros(classes).index_fill_(0, indices, 1)
        mask[blank : blank + 1].fill_(1)
        return mask
    indices = checks.whole_numbers("allowed", checks.on_host("allowed", allowed)).ravel()
    for index in indices[(indices < 0) | (indices >= classes)][:1]:
        raise ValueError(f"allowed holds {index}, outside 0..{classes - 1}")
    mask = np.zeros(classes, np.int32)
    mask[indices] = mask[blank] = 1
    return mask
