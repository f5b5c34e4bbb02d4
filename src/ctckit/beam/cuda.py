"""Prunes scores on their GPU, and brings what is left of them to the host."""

from typing import NamedTuple

import numpy as np

from ctckit.beam.records import CANDIDATE, SUMMARY
from ctckit.runtime import checks
from ctckit.runtime.arrays import View, word_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Launch, Program, RowReading, row_constants, row_reading
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job, ceil_div
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "shortlist.cu")
FEWEST_CLASSES = 64  # with fewer, a whole frame is hardly more to copy than its list
_MOST_A_FRAME = 32  # candidates, on average
_THREADS = 256
_COUNTER_BYTES = 8


class Pruning(NamedTuple):
    """Which classes of a frame are kept: the allowed ones within the threshold of its best."""

    threshold: float
    allowed: np.ndarray | None


class Shortlists(NamedTuple):
    """What pruning leaves of a batch, as the bytes of SUMMARY and CANDIDATE records."""

    summaries: np.ndarray  # for each sequence, one for each of the batch's frames; those past its length are not set
    candidates: np.ndarray


def _build(steps: Steps, job: Job, gpu: Gpu, dtype: str, reading: RowReading) -> None:
    rows = job["frames"] * job["sequences"]
    launch = Launch("shortlist", ceil_div(rows * reading.group, _THREADS), _THREADS)
    gpu.launch(steps, PROGRAM, row_constants(dtype, reading), steps.placed(job, "lengths", "allowed"), launch)


def shortlists(
    device: Device, scores: View, lengths: np.ndarray | None, blank: int, pruning: Pruning
) -> Shortlists | None:
    """Returns the shortlists, or None if pruning leaves so much that copying the scores whole is as quick."""
    frames, sequences, classes = scores.shape
    room = min(frames * sequences * min(classes // 8, _MOST_A_FRAME), checks.LARGEST_AXIS)
    head = _COUNTER_BYTES + frames * sequences * SUMMARY.itemsize
    memory = device.empty((head + room * CANDIDATE.itemsize,), "uint8")
    device.zeroed(memory[:_COUNTER_BYTES])
    job = {"scores": scores.address, "frame_stride": scores.strides[0], "sequence_stride": scores.strides[1]}
    job |= {"frames": frames, "sequences": sequences, "classes": classes, "blank": blank, "room": room}
    start = device.address(memory)
    job |= {"threshold": word_of(pruning.threshold), "claimed": start}
    job |= {"summaries": start + _COUNTER_BYTES, "candidates": start + head}
    integers = {"lengths": lengths, "allowed": pruning.allowed}
    uploads = device.place(job, integers)
    plan_for(device, _build, scores.dtype, row_reading(classes)).run(job, uploads)
    copied = device.fetched(memory[:head])
    count = copied[:_COUNTER_BYTES].view(np.int64).item()
    if count > room:
        return None
    candidates = device.fetched(memory[head : head + count * CANDIDATE.itemsize])
    return Shortlists(copied[_COUNTER_BYTES:], candidates)
