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
    """`saved` is what the gradient needs from the loss."""
    result = {"result": Output((job["sequences"],) if one_each else (), real_dtype(dtype))}
    parts = (cuda if on_gpu else cpu).saved_parts(job, dtype)
    return result | {"saved": Output((room_for(parts),), "uint8")} if saves else result


def can_save(job: Job, dtype: str, on_gpu: bool) -> bool:
    """Past the GPU's memory budget the gradient recomputes what it needs. The CPU saves no more than the logits."""
    return not on_gpu or not cuda.lattice_bytes(job, job["frames"], dtype) > cuda.LATTICE_BYTES


def with_options(steps: Steps, job: Job, classes: Int, options: Options) -> dict[str, Int]:
    flags = {name: getattr(options, name) for name in ("normalize", "merge_repeated", "zero_infinity", "as_torch")}
    job = {"delay_penalty": 0, "is_probability": options.normalize and not options.delay_penalty, **job}
    return steps.placed(job, *PLACED) | flags | {"classes": classes, "reduction": reduction_number(options.reduction)}


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, batched: bool, saves: bool
) -> None:
    job = with_options(steps, job, classes, options)
    job |= steps.allocate(outputs(job, dtype, batched and options.reduction == "none", saves, gpu is not None))
    with steps.when(job["sequences"]):
        if gpu is None:
            cpu.forward(steps, job, dtype, saves)
        else:
            cuda.Launcher(steps, gpu, job, dtype, row_reading(classes), options).forward(saves)


def _backward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, axes: str, saved: bool
) -> None:
    """`axes` are the gradient's, in the order of its memory."""
    frames = job["frames"]
    sequences = job["sequences"]
    batch_major = axes == "BTC"
    shape = tuple([{"T": frames, "B": sequences, "C": classes}[axis] for axis in axes])
    job = with_options(steps, job, classes, options) | steps.allocate({"gradient": Output(shape, dtype)})
    job["gradient_frame_stride"] = classes if batch_major else sequences * classes
    job["gradient_sequence_stride"] = frames * classes if batch_major else classes
    with steps.when(frames * sequences):
        if gpu is None:
            cpu.backward(steps, job, dtype, saved)
        else:
            cuda.Launcher(steps, gpu, job, dtype, row_reading(classes), options).backward(saved)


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
        self._kind = logits.dtype, logits.shape[2], plan_options(options, batch.job)

    def loss(self, logits: View, saves: bool = False) -> tuple[Array, Array | None]:
        """Returns the loss, and what `gradient` takes."""
        device, job = self.device, self.batch.job
        job["scores"], (job["frame_stride"], job["sequence_stride"], _) = logits.address, logits.strides
        saves = saves and can_save(job, self.dtype, device.gpu is not None)
        results = plan_for(device, _forward, *self._kind, self.batched, saves).run(job, self.batch.uploads)
        return results["result"] if job["sequences"] else device.zeroed(results["result"]), results.get("saved")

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
        """Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy.

        With None for the logits, they are where `loss` read them.
        """
        device = self.device
        job = self.batch.job.copy()
        batch_first = self.options.batch_first
        if logits is not None:
            if logits.shape != self.shape or logits.dtype != self.dtype:
                raise RuntimeError("the logits have another shape or type than in the forward pass")
            job["scores"], (job["frame_stride"], job["sequence_stride"], _) = logits.address, logits.strides
        job["saved"], job["upstream"], job["posteriors"] = device.address(saved), device.address(upstream), posteriors
        job["upstream_stride"] = device.view(upstream).strides[0] if upstream is not None and upstream.ndim else 0
        batch_major = batch_first if dense else job["frame_stride"] < job["sequence_stride"]
        axes = "TC" if not self.batched else "BTC" if batch_major else "TBC"
        plan = plan_for(device, _backward, *self._kind, axes, saved is not None)
        # With labels on a GPU, the saved bytes hold all else that was uploaded.
        uploads = b"" if self.batch.uploads and saved is not None and job["labels"] > 0 else self.batch.uploads
        result = plan.run(job, uploads)["gradient"]
        return result.swapaxes(0, 1) if self.batched and batch_major != batch_first else result

    def loss_and_gradient(self, logits: View, posteriors: bool, dense: bool = False) -> tuple[Array, Array]:
        losses, saved = self.loss(logits, saves=True)
        return losses, self.gradient(logits, saved, None, posteriors, dense)


def checked(device: Device, logits: Array, labelling: Labelling, options: Options) -> tuple[Call, View]:
    """Returns the call, and the logits as it reads them, which are a copy if their last axis is not dense."""
    reduction_number(options.reduction)
    view = checks.scores_view("logits", logits, device, options.batch_first)
    batch = read_batch(device, view.shape, labelling, options.blank, options.max_target_length)
    if device.is_host and batch.job["frames"] and batch.job["sequences"]:
        checks.warn_of_probabilities(device, view.address, view.dtype, view.shape[2])
    return Call(device, view, logits.ndim == 3, options, batch), view
