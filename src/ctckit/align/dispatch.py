"""Checks forced alignment's arguments, allocates its results and picks the launcher for the device."""

import struct
from typing import Any

from ctckit.loss.arguments import Options, prepare
from ctckit.runtime.arrays import Array, real_dtype

RESULTS = "path", "totals", "ids", "counts", "starts", "ends", "confidences"


def result_layouts(batch: tuple[int, ...], frames: int, dtype: str) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of each of RESULTS. `batch` is (B,), or () for one sequence."""
    reals = {"totals": real_dtype(dtype), "confidences": real_dtype(dtype)}
    return [(batch if name in ("totals", "counts") else (*batch, frames), reals.get(name, "int64")) for name in RESULTS]


def align(
    scores: Array,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    batch_first: bool,
    wildcard: bool,
    skip_ends: bool,
    penalty: float,
    max_target_length: int | None,
) -> list[Array]:
    options = Options(blank, "none", False, batch_first, True, True, max_target_length)
    view, batch = prepare(scores, targets, input_lengths, target_lengths, options, wildcard=wildcard, name="scores")
    device, (frames, sequences, _) = batch.device, view.shape
    layouts = result_layouts(() if batch.unbatched else (sequences,), frames, view.dtype)
    results = [device.empty(*layout) for layout in layouts]
    job = batch.job | dict(zip(RESULTS, map(device.address, results), strict=True))
    job |= {"scores": view.address, "frame_stride": view.strides[0], "sequence_stride": view.strides[1]}
    job |= {"width": min(batch.width, frames), "wildcard": wildcard, "skip_ends": skip_ends}  # no longer target fits
    (job["penalty"],) = struct.unpack("q", struct.pack("d", penalty))
    if sequences and device.gpu is not None:
        import ctckit.align.cuda as cuda

        cuda.align(device, view.dtype, job)
    elif sequences:
        import ctckit.align.cpu as cpu

        cpu.align(device, view.dtype, job, penalty)
    return results
