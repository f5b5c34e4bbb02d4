"""The loss's two plans, and the checked call that runs them."""

from ctckit.lattice.targets import Labelling, read_batch
from ctckit.loss import cpu, cuda
from ctckit.loss.options import NONE, Options, reduction_number
from ctckit.runtime import checks, plan
from ctckit.runtime.arrays import Array, View, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device, Placed
from ctckit.runtime.sizes import Job, room_for
from ctckit.runtime.steps import Output, Steps


def outputs(job: Job, dtype: str, one_each: bool, saves: bool, on_gpu: bool) -> dict[str, Output]:
    """`saved` is what the gradient needs from the loss."""
    result = {"result": Output((job["sequences"],) if one_each else (), real_dtype(dtype))}
    parts = (cuda if on_gpu else cpu).saved_parts(job, dtype)
    return result | {"saved": Output((room_for(parts),), "uint8")} if saves else result


def can_save(job: Job, dtype: str, on_gpu: bool) -> bool:
    """Past the GPU's memory budget the gradient recomputes what it needs. The CPU saves no more than the logits."""
    return not on_gpu or not cuda.lattice_bytes(job, job["frames"], dtype) > cuda.LATTICE_BYTES


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, merge: bool, one_each: bool, saves: bool
) -> None:
    job = {**job, "classes": classes, "merge_repeated": merge}
    job |= steps.allocate(outputs(job, dtype, one_each, saves, gpu is not None))
    with steps.when(job["sequences"]):
        if gpu is None:
            cpu.forward(steps, job, dtype, saves)
        else:
            cuda.Launcher(steps, gpu, job, dtype, classes, merge).forward(saves)


def _backward(
    steps: Steps, job: Job, gpu: Gpu | None, dtype: str, classes: int, merge: bool, axes: str, saved: bool
) -> None:
    """`axes` are the gradient's, in the order of its memory."""
    frames, sequences, batch_major = job["frames"], job["sequences"], axes == "BTC"
    shape = tuple([{"T": frames, "B": sequences, "C": classes}[axis] for axis in axes])
    job = {**job, "classes": classes, "merge_repeated": merge, **steps.allocate({"gradient": Output(shape, dtype)})}
    job["gradient_frame_stride"] = classes if batch_major else sequences * classes
    job["gradient_sequence_stride"] = frames * classes if batch_major else classes
    with steps.when(frames * sequences):
        if gpu is None:
            cpu.backward(steps, job, dtype, saved)
        else:
            cuda.Launcher(steps, gpu, job, dtype, classes, merge).backward(saved)


class Call:
    """A checked call. It serves both passes, but holds no logits between them, as autograd may drop those."""

    def __init__(self, device: Device, logits: Array, labelling: Labelling, options: Options) -> None:
        reduction = reduction_number(options.reduction)
        self.logits = view = checks.scores_view("logits", logits, device, options.batch_first)
        job, self.placed = read_batch(device, view, labelling, options.blank, options.max_target_length)
        job["logits"], job["reduction"], job["as_torch"] = view.address, reduction, options.as_torch
        job["normalize"], job["zero_infinity"] = bool(options.normalize), bool(options.zero_infinity)
        self.device, self.options, self.job, self._batched = device, options, job, logits.ndim == 3
        self._kernels = view.dtype, view.shape[2], bool(options.merge_repeated)
        self._one_each = reduction == NONE and self._batched

    def loss(self, saves: bool = False) -> tuple[Array, Array | None]:
        """The loss, and what `gradient` takes."""
        saves = saves and can_save(self.job, self.logits.dtype, self.device.gpu is not None)
        results = plan.run(self.device, _forward, (*self._kernels, self._one_each, saves), self.job, self.placed)
        if self.job["sequences"] == 0:
            results["result"][...] = 0
        return results["result"], results.get("saved")

    def gradient(
        self, logits: View, saved: Array | None, upstream: Array = None, posteriors: bool = False, dense: bool = False
    ) -> Array:
        """Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy."""
        device, placed, batch_first, job = self.device, self.placed, bool(self.options.batch_first), self.job.copy()
        job["logits"], (job["frame_stride"], job["sequence_stride"], _) = logits.address, logits.strides
        job["saved"], job["upstream"], job["posteriors"] = device.address(saved), device.address(upstream), posteriors
        job["upstream_stride"] = device.view(upstream).strides[0] if self._one_each and upstream is not None else 0
        if saved is not None and placed.addresses["labels"] > 0:  # on a GPU, whose saved bytes hold the lengths
            placed = Placed(placed.addresses, b"", placed.arrays)
        batch_major = batch_first if dense else logits.strides[0] < logits.strides[1]
        axes = "TC" if not self._batched else "BTC" if batch_major else "TBC"
        result = plan.run(device, _backward, (*self._kernels, axes, saved is not None), job, placed)["gradient"]
        return result.swapaxes(0, 1) if self._batched and batch_major != batch_first else result

    def loss_and_gradient(self, posteriors: bool, dense: bool = False) -> tuple[Array, Array]:
        losses, saved = self.loss(saves=True)
        return losses, self.gradient(self.logits, saved, None, posteriors, dense)

    def labelling(self) -> Labelling:
        """As it was checked."""
        arrays = self.placed.arrays
        return Labelling(arrays["labels"], arrays["input_lengths"], arrays["target_lengths"])
