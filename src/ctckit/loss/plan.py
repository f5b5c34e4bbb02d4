"""The loss's two plans, and the checked call that runs them."""

from ctckit.lattice.delay import penalty_word
from ctckit.lattice.reduction import reduction_number
from ctckit.lattice.targets import PLACED, Batch, Labelling, read_batch
from ctckit.loss import cpu, cuda
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, View, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import row_reading
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Int, Job, room_for
from ctckit.runtime.steps import Output, Steps


def outputs(job: Job, dtype: str, one_each: bool, saves: bool, on_gpu: bool) -> dict[str, Output]:
    """Describes the results: the loss, and with `saves` the bytes that the gradient needs from it."""
    shape = (job["sequences"],) if one_each else ()
    results = {"result": Output(shape, real_dtype(dtype))}
    if saves:
        parts = (cuda if on_gpu else cpu).saved_parts(job, dtype)
        results["saved"] = Output((room_for(parts),), "uint8")
    return results


def can_save(job: Job, dtype: str, on_gpu: bool) -> bool:
    """Says whether the loss may keep its lattice for the gradient, which otherwise recomputes it.

    Only the GPU has a budget for that, since the CPU saves no more than the logits.
    """
    return not on_gpu or not cuda.lattice_bytes(job, job["frames"], dtype) > cuda.LATTICE_BYTES


def with_options(steps: Steps, job: Job, classes: Int, options: Options) -> dict[str, Int]:
    """Returns the job as the kernels take it: with the options as fields, and real addresses for the labelling."""
    defaults = {"delay_penalty": 0, "is_probability": options.normalize and not options.delay_penalty}
    return steps.placed({**defaults, **job}, *PLACED) | {
        "normalize": options.normalize,
        "merge_repeated": options.merge_repeated,
        "zero_infinity": options.zero_infinity,
        "as_torch": options.as_torch,
        "classes": classes,
        "reduction": reduction_number(options.reduction),
    }


def write_loss(
    steps: Steps, job: dict[str, Int], gpu: Gpu | None, dtype: str, classes: int, options: Options, saves: bool
) -> None:
    """Writes the launches that compute the loss. `classes` only sets how a GPU reads the rows."""
    if gpu is None:
        cpu.forward(steps, job, dtype, saves)
    else:
        cuda.Launcher(steps, gpu, job, dtype, row_reading(classes), options).forward(saves)


def write_gradient(
    steps: Steps, job: dict[str, Int], gpu: Gpu | None, dtype: str, classes: int, options: Options, has_saved: bool
) -> None:
    """Writes the launches that compute the gradient. `classes` only sets how a GPU reads the rows."""
    if gpu is None:
        cpu.backward(steps, job, dtype, has_saved)
    else:
        cuda.Launcher(steps, gpu, job, dtype, row_reading(classes), options).backward(has_saved)


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, batched: bool, saves: bool
) -> None:
    """Writes the plan of the loss."""
    job = with_options(steps, job, classes, options)
    one_each = batched and options.reduction == "none"
    job |= steps.allocate(outputs(job, dtype, one_each, saves, on_gpu=gpu is not None))
    with steps.when(job["sequences"]):
        write_loss(steps, job, gpu, dtype, classes, options, saves)


def _backward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, axes: str, has_saved: bool
) -> None:
    """Writes the plan of the gradient. `axes` are the gradient's, in the order of its memory."""
    frames = job["frames"]
    sequences = job["sequences"]
    sizes = {"T": frames, "B": sequences, "C": classes}
    shape = tuple(sizes[axis] for axis in axes)
    job = with_options(steps, job, classes, options)
    job |= steps.allocate({"gradient": Output(shape, dtype)})
    if axes == "BTC":
        job["gradient_frame_stride"] = classes
        job["gradient_sequence_stride"] = frames * classes
    else:
        job["gradient_frame_stride"] = sequences * classes
        job["gradient_sequence_stride"] = classes
    with steps.when(frames * sequences):
        write_gradient(steps, job, gpu, dtype, classes, options, has_saved)


def plan_options(options: Options, job: dict[str, int]) -> Options:
    """Returns the options as a plan's key. A schedule may change the penalty at every step, so it goes into the job."""
    penalty = options.delay_penalty
    if penalty != 0:
        job["delay_penalty"] = penalty_word(penalty, job["frames"], job["width"])
    elif options.max_target_length is None and type(options.blank) is int:
        return options
    return options._replace(blank=job["blank"], max_target_length=None, delay_penalty=float(penalty != 0))


class Call:
    """A checked call, for both passes. It holds no logits, since autograd may drop and recompute those."""

    def __init__(self, device: Device, logits: View, batched: bool, options: Options, batch: Batch) -> None:
        self.device = device
        self.batched = batched
        self.options = options
        self.batch = batch
        self.shape = logits.shape
        self.dtype = logits.dtype
        self._classes = logits.shape[2]
        self._plan_options = plan_options(options, batch.job)

    def loss(self, logits: View, saves: bool = False) -> tuple[Array, Array | None]:
        """Returns the loss, and what `gradient` takes."""
        device = self.device
        job = self.batch.job
        job["scores"] = logits.address
        job["frame_stride"], job["sequence_stride"], _ = logits.strides
        saves = saves and can_save(job, self.dtype, on_gpu=device.gpu is not None)
        plan = plan_for(device, _forward, self.dtype, self._classes, self._plan_options, self.batched, saves)
        results = plan.run(job, self.batch.uploads)
        loss = results["result"] if job["sequences"] else device.zeroed(results["result"])
        return loss, results.get("saved")

    def has_read(self, address: int, strides: tuple[int, ...]) -> bool:
        """Says whether `loss` read the logits from that memory, with the strides in the caller's order."""
        job = self.batch.job
        if address != job.get("scores"):
            return False
        if self.options.batch_first:
            return strides == (job["sequence_stride"], job["frame_stride"], 1)
        return strides == (job["frame_stride"], job["sequence_stride"], 1)

    def gradient(
        self, logits: View | None, saved: Array, upstream: Array = None, posteriors: bool = False, dense: bool = False
    ) -> Array:
        """Returns the gradient of the logits, weighted by `upstream`, or else the posteriors.

        Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy. With None for the logits,
        they are where `loss` read them.
        """
        device = self.device
        job = self.batch.job.copy()
        if logits is not None:
            if logits.shape != self.shape or logits.dtype != self.dtype:
                raise RuntimeError("the logits have another shape or type than in the forward pass")
            job["scores"] = logits.address
            job["frame_stride"], job["sequence_stride"], _ = logits.strides
        job["saved"] = device.address(saved)
        job["upstream"] = device.address(upstream)
        job["posteriors"] = posteriors
        has_one_each = upstream is not None and upstream.ndim > 0
        job["upstream_stride"] = device.view(upstream).strides[0] if has_one_each else 0

        batch_first = self.options.batch_first
        batch_major = batch_first if dense else job["frame_stride"] < job["sequence_stride"]
        axes = "TC"
        if self.batched:
            axes = "BTC" if batch_major else "TBC"
        has_saved = saved is not None
        plan = plan_for(device, _backward, self.dtype, self._classes, self._plan_options, axes, has_saved)

        uploads = self.batch.uploads
        if uploads and has_saved and job["labels"] > 0:  # a real address, since one in the uploads is negative
            uploads = b""  # the labels are on a GPU, and the saved bytes hold all else that was uploaded
        gradient = plan.run(job, uploads)["gradient"]
        if self.batched and batch_major != batch_first:
            return gradient.swapaxes(0, 1)
        return gradient

    def loss_and_gradient(self, logits: View, posteriors: bool, dense: bool = False) -> tuple[Array, Array]:
        losses, saved = self.loss(logits, saves=True)
        return losses, self.gradient(logits, saved, posteriors=posteriors, dense=dense)


def checked(device: Device, logits: Array, labelling: Labelling, options: Options) -> tuple[Call, View]:
    """Returns the call, and the logits as it reads them, which are a copy if their last axis is not dense."""
    reduction_number(options.reduction)
    view = checks.scores_view("logits", logits, device, options.batch_first)
    batch = read_batch(device, view.shape, labelling, options.blank, options.max_target_length)
    if device.is_host and batch.job["frames"] and batch.job["sequences"]:
        checks.warn_of_probabilities(device, view.address, view.dtype, view.shape[2])
    batched = logits.ndim == 3
    return Call(device, view, batched, options, batch), view
