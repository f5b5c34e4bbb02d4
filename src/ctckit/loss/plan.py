"""The loss's two plans, and the checked call that runs them."""

from ctckit.lattice.delay import penalty_word
from ctckit.lattice.reduction import reduction_number
from ctckit.lattice.targets import PLACED, Batch, Labelling, read_batch
from ctckit.loss import cpu, cuda
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, View, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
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


def _begin(steps: Steps, job: Job, classes: int, options: Options) -> dict[str, Int]:
    flags = {name: getattr(options, name) for name in ("normalize", "merge_repeated", "zero_infinity", "as_torch")}
    job = {"delay_penalty": 0, **job}
    return steps.placed(job, *PLACED) | flags | {"classes": classes, "reduction": reduction_number(options.reduction)}


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, batched: bool, saves: bool
) -> None:
    job = _begin(steps, job, classes, options)
    job |= steps.allocate(outputs(job, dtype, batched and options.reduction == "none", saves, gpu is not None))
    with steps.when(job["sequences"]):
        if gpu is None:
            cpu.forward(steps, job, dtype, saves)
        else:
            cuda.Launcher(steps, gpu, job, dtype, classes, options).forward(saves)


def _backward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, options: Options, axes: str, saved: bool
) -> None:
    """`axes` are the gradient's, in the order of its memory."""
    frames, sequences, batch_major = job["frames"], job["sequences"], axes == "BTC"
    shape = tuple([{"T": frames, "B": sequences, "C": classes}[axis] for axis in axes])
    job = _begin(steps, job, classes, options) | steps.allocate({"gradient": Output(shape, dtype)})
    job["gradient_frame_stride"] = classes if batch_major else sequences * classes
    job["gradient_sequence_stride"] = frames * classes if batch_major else classes
    with steps.when(frames * sequences):
        if gpu is None:
            cpu.backward(steps, job, dtype, saved)
        else:
            cuda.Launcher(steps, gpu, job, dtype, classes, options).backward(saved)


class Call:
    """A checked call, for both passes. It holds no logits, since autograd may drop and recompute those."""

    def __init__(self, device: Device, dtype: str, classes: int, batched: bool, options: Options, batch: Batch) -> None:
        """`options` are part of the plans' key, so they are plain values, with no bound."""
        self.job, self.uploads, self.held = batch
        self.device, self.dtype, self.classes, self.batched, self.options = device, dtype, classes, batched, options
        self._key = options
        if device.is_host and self.job["frames"] and self.job["sequences"]:
            checks.warn_of_probabilities(device, self.job["scores"], dtype, classes)
        if options.delay_penalty != 0:  # a schedule may change it at every step, so its value is in the job
            self.job["delay_penalty"] = penalty_word(options.delay_penalty, self.job["frames"], self.job["width"])
            self._key = options._replace(delay_penalty=1.0)

    def loss(self, saves: bool = False) -> tuple[Array, Array | None]:
        """The loss, and what `gradient` takes."""
        saves = saves and can_save(self.job, self.dtype, self.device.gpu is not None)
        plan = plan_for(self.device, _forward, self.dtype, self.classes, self._key, self.batched, saves)
        results = plan.run(self.job, self.uploads)
        if self.job["sequences"] == 0:
            results["result"] = self.device.zeroed(results["result"])
        return results["result"], results.get("saved")

    def gradient(
        self,
        saved: Array,
        upstream: Array = None,
        posteriors: bool = False,
        dense: bool = False,
        moved: View | None = None,
    ) -> Array:
        """Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy.

        `moved` are the logits, if they are no longer where they were.
        """
        device, job, batch_first = self.device, self.job.copy(), self.options.batch_first
        if moved is not None:
            if moved.shape != (job["frames"], job["sequences"], self.classes) or moved.dtype != self.dtype:
                raise RuntimeError("the logits have another shape or type than in the forward pass")
            job["scores"], (job["frame_stride"], job["sequence_stride"], _) = moved.address, moved.strides
        job["saved"], job["upstream"], job["posteriors"] = device.address(saved), device.address(upstream), posteriors
        job["upstream_stride"] = device.view(upstream).strides[0] if upstream is not None and upstream.ndim else 0
        batch_major = batch_first if dense else job["frame_stride"] < job["sequence_stride"]
        axes = "TC" if not self.batched else "BTC" if batch_major else "TBC"
        plan = plan_for(device, _backward, self.dtype, self.classes, self._key, axes, saved is not None)
        # With labels on a GPU, the saved bytes hold all else that was uploaded.
        result = plan.run(job, b"" if self.uploads and saved is not None and job["labels"] > 0 else self.uploads)[
            "gradient"
        ]
        return result.swapaxes(0, 1) if self.batched and batch_major != batch_first else result

    def loss_and_gradient(self, posteriors: bool, dense: bool = False) -> tuple[Array, Array]:
        losses, saved = self.loss(saves=True)
        return losses, self.gradient(saved, None, posteriors, dense)


def checked(device: Device, logits: Array, labelling: Labelling, options: Options) -> tuple[Call, View]:
    """Any form of call, and the logits that its job points to, which must be kept while it runs."""
    reduction_number(options.reduction)
    view = checks.scores_view("logits", logits, device, options.batch_first)
    batch = read_batch(device, view, labelling, options.blank, options.max_target_length)
    plain = options._replace(blank=batch[0]["blank"], max_target_length=None)
    return Call(device, view.dtype, view.shape[2], logits.ndim == 3, plain, batch), view
