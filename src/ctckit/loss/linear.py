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
    classes = count_classes(weight, bias, hidden[-1], 0)
    return checks.score_sizes("hidden", (*hidden[:-1], classes), "float32", options.batch_first)


def _picks(frames: int, width: int) -> Int:
    """Counts the classes that the loss needs of each frame: the blank and the target's labels.

    A target with more labels than there are frames is impossible, whichever they are.
    """
    return 1 + smaller(width, frames + 1)


def outputs(shapes: Sequence[Sequence[int]], dtype: str, width: int, options: Options) -> dict[str, Output]:
    """Describes the loss and the saved bytes, for targets of up to `width` labels."""
    frames, sequences, classes = logits_shape(shapes, options)
    job = {"sequences": sequences, "frames": frames, "columns": 1, "picks": _picks(frames, width)}
    hidden = shapes[0]
    one_each = options.reduction == "none" and len(hidden) == 3
    return output_layer.outputs(job, Layer(dtype, hidden[-1], classes), one_each, saves=True)


def _forward(
    steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, options: Options, batched: bool, saves: bool, fits: bool
) -> None:
    """Writes the plan of the forward pass. `fits` says whether the lattice may be kept whole."""

    def lattice(job: dict[str, Int]) -> None:
        """Writes the loss of the picked log-probabilities, and their gradient, which are the layer's coefficients."""
        picks = job["picks"]
        job = plan.with_options(steps, job, picks, options)
        job["normalize"] = job["posteriors"] = False
        job["scores"] = job["picked"]
        job["gradient"] = job["coefficients"]
        job["frame_stride"] = job["gradient_frame_stride"] = picks
        job["sequence_stride"] = job["gradient_sequence_stride"] = picks * job["frames"]
        keeps = saves and fits
        parts = (cpu if gpu is None else cuda).saved_parts(job, layer.real)
        job |= steps.scratch({"saved": room_for(parts) if keeps else 0})

        with steps.temporarily():
            plan.write_loss(steps, job, gpu, layer.real, _USUAL_PICKS, options, keeps)
        job["result"] = 0
        if saves:
            with steps.when(job["frames"]):
                plan.write_gradient(steps, job, gpu, layer.real, _USUAL_PICKS, options, keeps)

    job = {**job, "normalize": options.normalize}
    one_each = batched and options.reduction == "none"
    output_layer.forward(steps, job, gpu, layer, one_each, saves, lattice)


class Call(output_layer.Call):
    """A checked call of `linear_ctc_loss`, for both passes."""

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
        sizes = logits_shape(shapes, options)
        frames, sequences, classes = sizes
        if max(classes, frames * sequences) > checks.LARGEST_AXIS:
            raise ValueError(f"the logits are {sizes}; neither C nor T * B may be over {checks.LARGEST_AXIS}")
        batch = read_batch(device, sizes, labelling, options.blank, options.max_target_length)
        self._plan_options = plan.plan_options(options, batch.job)
        hidden = shapes[0]
        self._batched = len(hidden) == 3
        axes = "TJ"
        if self._batched:
            axes = "BTJ" if options.batch_first else "TBJ"
        layer = Layer(dtype, hidden[-1], classes, allow_tf32=allow_tf32)
        super().__init__(device, layer, {"columns": 1}, batch, options, axes)
        self.make_room_for(batch.job["width"])

    def make_room_for(self, width: int) -> None:
        """Sizes what is saved for targets of so many labels, which must be no fewer than the longest has."""
        self.job["picks"] = _picks(self.job["frames"], width)  # type: ignore[assignment]

    def forward_plan(self, layer: Layer, saves: bool) -> tuple:
        fits = plan.can_save(self.job, self.layer.real, on_gpu=self.device.gpu is not None)
        return _forward, layer, self._plan_options, self._batched, saves, fits
