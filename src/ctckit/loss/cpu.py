"""Launches the loss's CPU kernels."""

import ctypes
import math
from typing import Any

import numpy as np

from ctckit.loss import cpu_kernels
from ctckit.loss.arguments import Batch
from ctckit.runtime import threads
from ctckit.runtime.arrays import (
    FLOAT_BYTES,
    View,
    carve,
    ceil_div,
    real_dtype,
    round_up,
    workspace_bytes,
)
from ctckit.runtime.target import LANES

# A lattice up to this size is kept whole. A larger one costs more in page faults and cache misses than
# recomputing it in segments does.
WHOLE_LATTICE_BYTES = 4 << 20
SEGMENT_BYTES = 256 << 10
_ELEMENTS_A_TASK = 1 << 15


def _column_stride(classes: int, width: Any) -> int:
    # The smaller of the two, with no comparison for torch.compile to specialise on.
    return round_up((classes + width + 1 - abs(classes - width - 1)) // 2, LANES)


def _saved_parts(frames: int, sequences: int, classes: int, width: int, dtype: str) -> dict[str, int]:
    columns, real = _column_stride(classes, width), FLOAT_BYTES[real_dtype(dtype)]
    return {
        "weights": 8 * sequences,
        "column_counts": 4 * sequences,
        "column_classes": 4 * sequences * columns,
        "softmax": 2 * real * sequences * frames,
        "occupancy": real * sequences * frames * columns,
    }


def saved_bytes(frames: int, sequences: int, classes: int, width: int, dtype: str) -> int:
    """About the size of the logits at most, so there is no budget to pass."""
    return workspace_bytes(_saved_parts(frames, sequences, classes, width, dtype))


def _job(batch: Batch, logits: View) -> dict[str, int]:
    return batch.job | {
        "logits": logits.address,
        "frame_stride": logits.strides[0],
        "sequence_stride": logits.strides[1],
        "column_stride": _column_stride(logits.shape[2], batch.width),
    }


def forward(batch: Batch, logits: View, result: int, saved: int) -> None:
    frames, sequences, classes = logits.shape
    real = real_dtype(logits.dtype)
    job = _job(batch, logits)
    parts = _saved_parts(frames, sequences, classes, batch.width, logits.dtype)
    pairs, columns = round_up(batch.width + 1, LANES), job["column_stride"]
    if not saved:
        segment, checkpoints = 1, 0
        addresses, _memory = batch.device.workspace(parts | {"occupancy": 0})
        job |= addresses | {"occupancy": 0}
    else:
        frame_bytes = 2 * (pairs + columns) * FLOAT_BYTES[real]
        whole = frames * frame_bytes <= WHOLE_LATTICE_BYTES
        segment = max(frames, 1) if whole else max(SEGMENT_BYTES // frame_bytes, math.isqrt(frames))
        checkpoints = frames // segment
        job |= carve(saved, parts)
    workers = threads.worth_waking(
        batch.device.threads(), sequences, frames * sequences * (classes / 2 + 2 * pairs + 20)
    )
    integers = np.zeros((workers, round_up(2 * pairs + classes, 32)), np.int32)
    reals_stride = round_up(2 * pairs * (4 + segment + 2 * checkpoints) + 2 * columns * segment, 32)
    reals = batch.device.scratch(workers * reals_stride * FLOAT_BYTES[real])
    losses = np.empty(sequences)
    job |= {
        "pair_stride": pairs,
        "segment_frames": segment,
        "losses": losses.ctypes.data,
        "worker_integers": integers.ctypes.data,
        "worker_integers_stride": integers.shape[1],
        "worker_reals": reals.address,
        "worker_reals_stride": reals_stride,
    }
    cpu_kernels.sweep.run(logits.dtype, sequences, workers, job)

    possible = losses != np.inf
    weights = np.where(np.isnan(losses), np.nan, possible)
    if batch.options.zero_infinity:
        losses[~possible] = 0
    if batch.options.reduction == "mean":
        shares = 1 / (sequences * np.maximum(batch.owners[1], 1))
        weights *= shares
        losses *= shares
    ctypes.memmove(job["weights"], weights.tobytes(), weights.nbytes)
    if result:
        with np.errstate(over="ignore"):
            values = (losses if batch.options.reduction == "none" else losses.sum()).astype(real)
        ctypes.memmove(result, values.tobytes(), values.nbytes)


def backward(batch: Batch, logits: View, saved: int, output: dict[str, int]) -> None:
    frames, sequences, classes = logits.shape
    parts = _saved_parts(frames, sequences, classes, batch.width, logits.dtype)
    if not saved:
        memory = batch.device.scratch(workspace_bytes(parts))
        saved = memory.address
        forward(batch, logits, 0, saved)
    task_frames = ceil_div(_ELEMENTS_A_TASK, classes)
    tasks = ceil_div(frames * sequences, task_frames)
    workers = threads.worth_waking(batch.device.threads(), tasks, frames * sequences * (classes + 20))
    rows = np.zeros((workers, round_up(classes, 32) + 32), real_dtype(logits.dtype))
    job = _job(batch, logits) | carve(saved, parts) | output
    job |= {
        "task_frames": task_frames,
        "worker_reals": rows.ctypes.data,
        "worker_reals_stride": rows.shape[1],
    }
    cpu_kernels.write_gradient.run(logits.dtype, tasks, workers, job)
