"""Greedy decoding's plan, and the checks before it."""

from typing import NamedTuple

from ctckit.greedy import cpu, cuda
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, is_opencl, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Output, Steps


class Options(NamedTuple):
    """The options of `greedy_decode` that are no arrays."""

    blank: int | None
    merge_repeated: bool
    batch_first: bool
    confidence: bool


def outputs(job: Job, dtype: str, batched: bool, confidence: bool) -> dict[str, Output]:
    """Returns the shapes and types of the fields of `Tokens`."""
    batch = (job["sequences"],) if batched else ()
    by_frame = Output((*batch, job["frames"]), "int64")
    tokens = {"ids": by_frame, "counts": Output(batch, "int64"), "starts": by_frame, "ends": by_frame}
    if confidence:
        tokens["confidences"] = Output(by_frame.shape, real_dtype(dtype))
    return tokens


def _build(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, batched: bool, confidence: bool, classes: int, restricted: bool
) -> None:
    job = {
        **steps.placed(job, "lengths", "allowed"),
        "confidences": 0,
        **steps.allocate(outputs(job, dtype, batched, confidence)),
    }
    if gpu is None:
        cpu.decode(steps, job, dtype)
    else:
        cuda.decode(steps, gpu, job, dtype, classes, confidence, restricted)


def blank_of(options: Options, classes: int, restricted: bool) -> int:
    """Checks the blank, and returns its class, or -1 if there is none."""
    if options.blank is None and restricted:
        raise ValueError("allowed needs a blank, but blank is None")
    return -1 if options.blank is None else checks.blank_index(options.blank, classes)


def decode(
    device: Device, scores: Array, lengths: Integers, allowed: Integers, options: Options, mask: Array = None
) -> list[Array]:
    """Returns the fields of `Tokens`. A front end may give `allowed_mask`'s result in place of `allowed`."""
    view = checks.scores_view("scores", scores, device, options.batch_first)
    trusted = checks.trusted(device)
    frames, sequences, classes = view.shape
    blank = blank_of(options, classes, restricted=allowed is not None)
    lengths = checks.sequence_lengths("lengths", lengths, sequences, frames, trusted)
    if allowed is not None:
        mask = allowed_mask(allowed, classes, blank, trusted)
    if options.confidence and frames and sequences:  # the labels are the same from probabilities
        checks.warn_of_probabilities(device, view.address, view.dtype, classes)
    integers = {"lengths": lengths, "allowed": mask}
    job = {"scores": view.address, "frame_stride": view.strides[0], "sequence_stride": view.strides[1]}
    job |= {"frames": frames, "sequences": sequences, "classes": classes, "blank": blank}
    job["merge_repeated"] = bool(options.merge_repeated)
    uploads = device.place(job, integers)
    batched = scores.ndim == 3
    confidence = bool(options.confidence)
    if is_opencl(scores):
        from ctckit.greedy import opencl

        return opencl.decode(device, job, view.dtype, outputs(job, view.dtype, batched, confidence))
    restricted = mask is not None
    plan = plan_for(device, _build, view.dtype, batched, confidence, classes, restricted)
    return list(plan.run(job, uploads).values())


def allowed_mask(allowed: Integers, classes: int, blank: int, device: Device) -> Array:
    """Says for each class whether it may be chosen. On the GPU an index out of range allows nothing."""
    if device.gpu is not None and device.holds(allowed):
        indices = checks.on_gpu("allowed", allowed, device).long().flatten()
        indices = indices.where((indices >= 0) & (indices < classes), blank)
        mask = indices.new_zeros(classes).index_fill_(0, indices, 1)
        mask[blank : blank + 1].fill_(1)
        return mask
    return checks.allowed_mask(allowed, classes, blank)
