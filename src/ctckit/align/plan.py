"""Forced alignment's plan, and the checks before it."""

from typing import NamedTuple

from ctckit.align import cpu, cuda
from ctckit.lattice.targets import PLACED, Labelling, read_batch
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, real_dtype, word_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.interruption import interruptibly
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Output, Steps

_MOST_UNINTERRUPTED_WORK = 1 << 28  # labels and classes over all frames; about a fifth of a second


class Options(NamedTuple):
    """The options of `forced_align`."""

    blank: int
    batch_first: bool
    wildcard: bool
    skip_ends: bool
    penalty: float
    max_target_length: int | None


def outputs(job: Job, dtype: str, batched: bool) -> dict[str, Output]:
    """Returns the shape and dtype of each result, in the order in which `align` returns them."""
    batch = (job["sequences"],) if batched else ()
    real = real_dtype(dtype)
    by_frame = Output((*batch, job["frames"]), "int64")
    return {
        "path": by_frame,
        "totals": Output(batch, real),
        "ids": by_frame,
        "counts": Output(batch, "int64"),
        "starts": by_frame,
        "ends": by_frame,
        "confidences": Output(by_frame.shape, real),
    }


def _build(steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, batched: bool) -> None:
    job = {**steps.placed(job, *PLACED), "classes": classes, **steps.allocate(outputs(job, dtype, batched))}
    if gpu is None:
        cpu.align(steps, job, dtype)
    else:
        cuda.align(steps, gpu, job, dtype, classes)


def align(device: Device, scores: Array, labelling: Labelling, options: Options) -> list[Array]:
    """Returns the paths, their scores, and the fields of `Tokens`."""
    view = checks.scores_view("scores", scores, device, options.batch_first)
    job, uploads, _integers = read_batch(
        device, view.shape, labelling, options.blank, options.max_target_length, options.wildcard
    )
    classes = view.shape[2]
    job["scores"] = view.address
    job["frame_stride"], job["sequence_stride"], _ = view.strides
    if all(view.shape):
        checks.warn_of_probabilities(device, view.address, view.dtype, classes)
    job["wildcard"] = options.wildcard
    job["skip_ends"] = options.skip_ends
    job["width"] = min(job["width"], job["frames"])  # no longer target fits
    job["penalty"] = word_of(options.penalty)
    batched = scores.ndim == 3
    plan = plan_for(device, _build, view.dtype, classes, batched)

    def run(stop: int) -> list[Array]:
        return list(plan.run(job | {"stop": stop}, uploads).values())

    work = job["sequences"] * job["frames"] * (job["width"] + classes)
    if device.is_host and work > _MOST_UNINTERRUPTED_WORK:
        return interruptibly(run)
    return run(stop=0)
