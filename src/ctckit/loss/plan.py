"""The loss's two plans, and the checked call that runs them."""

from ctckit.lattice.targets import Labelling, read_batch
from ctckit.loss import cpu, cuda
from ctckit.loss.options import NONE, Options, reduction_number
from ctckit.runtime import checks, plan
from ctckit.runtime.arrays import Array, View, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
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
    def __init__(self, device: Device, logits: Array, labelling: Labelling, options: Options) -> None:
        reduction = reduction_number(options.reduction)
        view = checks.scores_view("logits", logits, device, options.batch_first)
        self.job, self.labelling, self.placed = read_batch(
            device, view, labelling, options.blank, options.max_target_length
        )
        self.job["normalize"], self.job["zero_infinity"] = bool(options.normalize), bool(options.zero_infinity)
        self.job["reduction"], self.job["as_torch"] = reduction, options.as_torch
        self.device, self.options, self.logits, self._uploads = device, options, view, self.placed.uploads
        self._kernels = view.dtype, view.shape[2], bool(options.merge_repeated)
        self._batched = logits.ndim == 3
        self.one_each = reduction == NONE and self._batched

    def loss(self, saves: bool = False) -> tuple[Array, Array | None]:
        """The loss, and what `gradient` takes."""
        saves = saves and can_save(self.job, self.logits.dtype, self.device.gpu is not None)
        results = self._run(_forward, (self.one_each, saves), self.logits)
        if self.job["sequences"] == 0:
            results["result"][...] = 0
        return results["result"], results.get("saved")

    def gradient(
        self, logits: View, saved: Array | None, upstream: Array = None, posteriors: bool = False, dense: bool = False
    ) -> Array:
        """Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy."""
        address, batch_first = self.device.address, bool(self.options.batch_first)
        batch_major = batch_first if dense else logits.strides[0] < logits.strides[1]
        stride = self.device.view(upstream).strides[0] if upstream is not None and self.one_each else 0
        job = {"saved": address(saved), "upstream": address(upstream), "upstream_stride": stride}
        axes = "TC" if not self._batched else "BTC" if batch_major else "TBC"
        result = self._run(_backward, (axes, saved is not None), logits, posteriors=posteriors, **job)["gradient"]
        return result.swapaxes(0, 1) if self._batched and batch_major != batch_first else result

    def loss_and_gradient(self, posteriors: bool, dense: bool = False) -> tuple[Array, Array]:
        losses, saved = self.loss(saves=True)
        return losses, self.gradient(self.logits, saved, None, posteriors, dense)

    def forget_logits(self) -> None:
        """Between the two passes they are autograd's to keep, or to drop and recompute."""
        del self.logits

    def _run(self, build: plan.Builder, options: tuple, logits: View, **fields: int) -> dict[str, Array]:
        job = {"logits": logits.address, "frame_stride": logits.strides[0], "sequence_stride": logits.strides[1]}
        uploads, self._uploads = self._uploads, b""
        return plan.run(self.device, build, self._kernels + options, {**job, **self.job, **fields}, uploads)
