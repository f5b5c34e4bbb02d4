"""The CTC loss of a linear layer: an output layer, with CTC's own kernels on its picks."""

from collections.abc import Sequence

from ctckit.lattice.reduction import reduction_number
from ctckit.lattice.targets import Labelling, read_batch
from ctckit.loss import cpu, cuda, plan
from ctckit.loss.options import Options
from ctckit.output_layer import plan as output_layer
from ctckit.output_layer.checks import count_classes
from ctckit.output_layer.options import Layer
from ctckit.runtime import checks
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import row_reading
from ctckit.runtime.devices import Device
from ctckit.runtime.sizes import Int, Job, room_for, smaller
from ctckit.runtime.steps import Output, Steps

_USUAL_PICKS = 128  # which sets how the GPU reads their rows; any number works


def logits_shape(shapes: Sequence[Sequence[int]], options: Options) -> tuple[int, int, int]:
    """Checks the shapes of the hidden values, the weight and the bias. Returns (T, B, C)."""
    hidden, weight, bias = shapes
    if len(hidden) not in (2, 3):
        layout = "(B, T, J)" if options.batch_first else "(T, B, J)"
        raise ValueError(f"hidden must be shaped {layout} or (T, J), not {tuple(hidden)}")
    logits = *hidden[:-1], count_classes(weight, bias, hidden[-1], 0)
    return checks.score_sizes("hidden", logits, "float32", options.batch_first)


def _picks(frames: int, width: int) -> Int:
    """A target with more labels than there are frames is impossible, whichever they are."""
    return 1 + smaller(width, frames + 1)


def outputs(shapes: Sequence[Sequence[int]], dtype: str, width: int, options: Options) -> dict[str, Output]:
    frames, sequences, classes = logits_shape(shapes, options)
    job = {"sequences": sequences, "frames": frames, "columns": 1, "picks": _picks(frames, width)}
    one_each = options.reduction == "none" and len(shapes[0]) == 3
    return output_layer.outputs(job, Layer(dtype, shapes[0][-1], classes), one_each, True)


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, options: Options, batched: bool, saves: bool, fits: bool
) -> None:
    """`fits` says whether the lattice may be kept whole."""

    def lattice(job: dict[str, Int]) -> None:
        picks = job["picks"]
        keeps = saves and fits
        job = plan.with_options(steps, job, picks, options) | {"normalize": False, "posteriors": False}
        job |= {"scores": job["picked"], "frame_stride": picks, "sequence_stride": picks * job["frames"]}
        job |= {"gradient": job["coefficients"], "gradient_frame_stride": picks}
        job["gradient_sequence_stride"] = job["sequence_stride"]
        parts = (cpu if gpu is None else cuda).saved_parts(job, layer.real)
        job |= steps.scratch({"saved": room_for(parts) * keeps})

        def on_gpu(gpu: Gpu) -> cuda.Launcher:
            return cuda.Launcher(steps, gpu, job, layer.real, row_reading(_USUAL_PICKS), options)

        with steps.temporarily():
            cpu.forward(steps, job, layer.real, keeps) if gpu is None else on_gpu(gpu).forward(keeps)
        job["result"] = 0
        if saves:
            with steps.when(job["frames"]):
                cpu.backward(steps, job, layer.real, keeps) if gpu is None else on_gpu(gpu).backward(keeps)

    job = {**job, "normalize": options.normalize}
    output_layer.forward(steps, job, gpu, layer, batched and options.reduction == "none", saves, lattice)


class Call(output_layer.Call):
    def __init__(
        self,
        device: Device,
        shapes: Sequence[Sequence[int]],
        dtype: str,
        labelling: Labelling,
        options: Options,
        allow_tf32: bool,
    ) -> None:
        reduction_number(options.reduction)
        sizes = frames, sequences, classes = logits_shape(shapes, options)
        if max(classes, frames * sequences) > checks.LARGEST_AXIS:
            raise ValueError(f"the logits are {sizes}; neither C nor T * B may be over {checks.LARGEST_AXIS}")
        batch = read_batch(device, sizes, labelling, options.blank, options.max_target_length)
        self._key = plan.plan_options(options, batch.job)
        self._batched = len(shapes[0]) == 3
        axes = "TJ" if not self._batched else "BTJ" if options.batch_first else "TBJ"
        layer = Layer(dtype, shapes[0][-1], classes, allow_tf32=allow_tf32)
        super().__init__(device, layer, {"columns": 1}, batch, options, axes)
        self.make_room_for(batch.job["width"])

    def make_room_for(self, width: int) -> None:
        """Sizes what is saved for targets of so many labels, which must be no fewer than the longest has."""
        self.job["picks"] = _picks(self.job["frames"], width)  # type: ignore[assignment]

    def forward_plan(self, layer: Layer, saves: bool) -> tuple:
        fits = plan.can_save(self.job, self.layer.real, self.device.gpu is not None)
        return _forward, layer, self._key, self._batched, saves, fits
