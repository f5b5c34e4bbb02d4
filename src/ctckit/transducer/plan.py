"""The transducer loss's plans, and the checked call that runs them.

A node is a frame and a column, which counts the labels so far. Three passes make the loss: *rows* reads each node's
logits, *sweep* sums the paths, and *gradient* reads them once more.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ctckit.lattice.delay import penalty_word
from ctckit.lattice.reduction import NONE, reduction_number
from ctckit.lattice.targets import PLACED, Batch, Labelling, read_batch
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, View, real_dtype, word_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Int, Job, carve, room_for
from ctckit.runtime.steps import Output, Steps
from ctckit.transducer import cpu, cuda
from ctckit.transducer.options import Options

Views = Sequence[View]  # the logits, and then those of the durations if there are any
_NO_CLAMP = word_of(math.inf)


class Kind(NamedTuple):
    """What a plan is built for."""

    dtype: str
    classes: int
    durations: tuple[int, ...]
    modified: bool
    one_each: bool  # whether the result has a loss for each sequence

    @classmethod
    def of(cls, dtype: str, classes: int, options: Options) -> "Kind":
        one_each = reduction_number(options.reduction) == NONE
        return cls(dtype, classes, tuple(options.durations), options.modified, one_each)


def check_shapes(shape: Sequence[int], dtype: str, timing: tuple[Sequence[int], str] | None, options: Options) -> None:
    """Checks the logits' shape and type, and `timing`, which is the same of the durations' logits or None."""
    checks.check_floats("logits", dtype)
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"logits must be shaped (B, T, U + 1, C) with C > 0, not {tuple(shape)}")
    if (timing is None) != (not options.durations):
        raise ValueError("duration_logits and durations must be given together")
    if timing is None:
        return
    timing_shape, timing_dtype = timing
    wanted = (*shape[:3], len(options.durations))
    if tuple(timing_shape) != wanted:
        raise ValueError(f"duration_logits must be shaped {wanted}, not {tuple(timing_shape)}")
    if timing_dtype != dtype:
        raise TypeError(f"duration_logits must be {dtype}, as logits is, not {timing_dtype}")


def outputs(shape: Sequence[Int], kind: Kind, on_gpu: bool) -> dict[str, Output]:
    """Describes the results for (B, T, U + 1) nodes. `saved` is all that the gradient needs but the logits."""
    sequences, frames, columns = shape[:3]
    parts = saved_parts({"sequences": sequences, "frames": frames, "columns": columns}, kind, on_gpu)
    result = Output((sequences,) if kind.one_each else (), real_dtype(kind.dtype))
    return {"result": result, "saved": Output((room_for(parts),), "uint8")}


def saved_parts(job: Job, kind: Kind, on_gpu: bool) -> dict[str, Int]:
    """Returns the size in bytes of each part of what the loss saves."""
    return (cuda if on_gpu else cpu).saved_parts(job, kind.dtype, kind.durations)


def launcher(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind) -> cpu.Launcher | cuda.Launcher:
    """Returns the device's launcher, for a job that has an address for each of the saved parts."""
    job = {**job, "classes": kind.classes}
    if gpu is None:
        return cpu.Launcher(steps, job, kind.dtype, kind.classes, kind.durations, kind.modified)
    return cuda.Launcher(steps, gpu, job, kind.dtype, kind.classes, kind.durations, kind.modified)


def _forward(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind) -> None:
    """Writes the plan of the loss."""
    on_gpu = gpu is not None
    nodes = (job["sequences"], job["frames"], job["columns"])
    addresses = steps.allocate(outputs(nodes, kind, on_gpu))
    addresses |= carve(addresses["saved"], saved_parts(job, kind, on_gpu))
    with steps.when(job["sequences"]):
        launcher(steps, steps.placed(job, *PLACED) | addresses, gpu, kind).loss()


def _backward(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind) -> None:
    """Writes the plan of the gradients."""
    nodes = (job["sequences"], job["frames"], job["columns"])
    durations = len(kind.durations)
    gradients = {"gradient": Output((*nodes, kind.classes), kind.dtype)}
    if durations:
        gradients["duration_gradient"] = Output((*nodes, durations), kind.dtype)
    job = {**job, "duration_gradient": 0, "gradient_stride": kind.classes, "duration_gradient_stride": durations}
    job |= steps.allocate(gradients)
    job |= carve(job["saved"], saved_parts(job, kind, on_gpu=gpu is not None))
    with steps.when(job["sequences"] * job["frames"]):
        launcher(steps, job, gpu, kind).gradient()


def job_of(shape: Sequence[int], options: Options) -> dict[str, int]:
    """Checks the sizes of `(B, T, U + 1, C)` logits and the options, and returns them as a job's fields."""
    sequences, frames, columns, classes = shape
    if max(classes, columns, sequences * frames * columns) > checks.LARGEST_AXIS:
        limit = f"neither C nor B * T * (U + 1) may be over {checks.LARGEST_AXIS}"
        raise ValueError(f"the logits are {tuple(shape)}; {limit}")
    if options.modified and options.durations:
        raise ValueError("modified is for RNN-T; with durations, leave 0 out of them so that every label moves on")
    sigma = options.sigma
    penalty = options.delay_penalty
    fastemit = options.fastemit
    return {
        "sequences": sequences,
        "frames": frames,
        "columns": columns,
        "blank": checks.blank_index(options.blank, classes),
        "reduction": reduction_number(options.reduction),
        "zero_infinity": options.zero_infinity,
        "normalize": options.normalize,
        "is_probability": bool(options.normalize and penalty == 0),
        "sigma": 0 if sigma == 0 else word_of(checks.finite("sigma", sigma, 0)),
        "delay_penalty": 0 if penalty == 0 else penalty_word(penalty, frames, columns - 1),
        "fastemit": 0 if fastemit == 0 else word_of(checks.finite("fastemit", fastemit, 0)),
        "clamp": word_of(options.clamp) if options.clamp > 0 else _NO_CLAMP,
    }


def read_labelling(device: Device, shape: Sequence[int], labelling: Labelling, blank: int) -> Batch:
    """Reads the targets for `(B, T, U + 1, C)` logits, which have room for U labels."""
    sequences, frames, columns, classes = shape
    bound = columns - 1 if device.holds(labelling.target_lengths) else None
    batch = read_batch(device, (frames, sequences, classes), labelling, blank, bound)
    if batch.job["width"] >= columns:
        lengths = batch.on_host("target_lengths", device)
        if lengths is not None:
            needed = f"the axis U + 1 must have at least {lengths.max() + 1} entries, not {columns}"
            raise ValueError(f"the target of sequence {lengths.argmax()} has {lengths.max()} labels, so {needed}")
        batch.job["width"] = columns - 1
    return batch


class Call:
    """The sizes and options of a call. It holds no logits, since autograd may drop and recompute those."""

    batch: Batch  # which the loss needs, but not the gradient

    def __init__(self, device: Device, shape: Sequence[int], dtype: str, options: Options) -> None:
        self.device = device
        self.shape = shape
        self.options = options
        self.job = job_of(shape, options)
        self.kind = Kind.of(dtype, shape[3], options)

    def loss(self, views: Views, saves: bool = True) -> tuple[Array, Array]:
        """Returns the loss, and what `gradients` takes. The loss needs that too, so it is there whatever `saves` is."""
        job = self.job | self.batch.job
        logits = views[0]
        durations = views[-1]  # for RNN-T the logits again, which are then not read as durations
        job["scores"] = logits.address
        job["duration_scores"] = durations.address
        job["sequence_stride"], job["frame_stride"], job["column_stride"], _ = logits.strides
        job["duration_sequence_stride"], job["duration_frame_stride"], job["duration_column_stride"], _ = (
            durations.strides
        )
        results = plan_for(self.device, _forward, self.kind).run(job, self.batch.uploads)
        loss = results["result"] if job["sequences"] else self.device.zeroed(results["result"])
        return loss, results["saved"]

    def gradients(self, logits: View, saved: Array, upstream: Array = None) -> list[Array]:
        """Returns the gradient of the logits, and that of the durations' logits if there are any."""
        if logits.shape != self.shape or logits.dtype != self.kind.dtype:
            raise RuntimeError("the logits have another shape or type than in the forward pass")
        device = self.device
        job = self.job.copy()
        job["scores"] = logits.address
        job["sequence_stride"], job["frame_stride"], job["column_stride"], _ = logits.strides
        job["saved"] = device.address(saved)
        job["upstream"] = device.address(upstream)
        has_one_each = upstream is not None and upstream.ndim > 0
        job["upstream_stride"] = device.view(upstream).strides[0] if has_one_each else 0
        return list(plan_for(device, _backward, self.kind).run(job).values())

    def loss_and_gradients(self, views: Views) -> tuple[Array, ...]:
        losses, saved = self.loss(views)
        return losses, *self.gradients(views[0], saved)


def dense_rows(device: Device, array: Array) -> View:
    """Returns a view of the array, which is copied only if its last axis is not dense."""
    view = device.view(array)
    if view.strides[-1] == 1 or view.shape[-1] == 1:
        return view
    return device.view(device.contiguous(array))


def checked(
    device: Device, logits: Array, duration_logits: Array, labelling: Labelling, options: Options
) -> tuple[Call, Views]:
    """Checks the arguments, and returns the call with the views that its `loss` takes."""
    timing = None if duration_logits is None else (duration_logits.shape, device.dtype(duration_logits))
    shape = logits.shape
    dtype = device.dtype(logits)
    check_shapes(shape, dtype, timing, options)
    call = Call(device, shape, dtype, options)
    call.batch = read_labelling(device, shape, labelling, call.job["blank"])
    views = [dense_rows(device, logits)]
    if duration_logits is not None:
        views.append(dense_rows(device, duration_logits))
    return call, views
