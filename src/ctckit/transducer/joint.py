"""The transducer loss of a joint network: an output layer, with the transducer's own kernels on its picks."""

from collections.abc import Sequence
from typing import NamedTuple

from ctckit.lattice.targets import Labelling
from ctckit.output_layer import plan as output_layer
from ctckit.output_layer.checks import count_classes
from ctckit.output_layer.options import Layer, read_activation
from ctckit.runtime import checks
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.sizes import Int, Job
from ctckit.runtime.steps import Output, Steps
from ctckit.transducer import plan
from ctckit.transducer.options import Options

_PICKS = 2  # the blank and the next label


class JointOptions(NamedTuple):
    """The transducer's options, and the joint's own."""

    blank: int = 0
    reduction: str = "none"
    zero_infinity: bool = False
    durations: tuple[int, ...] = ()
    sigma: float = 0.0
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    normalize: bool = True
    clamp: float = 0.0
    modified: bool = False
    activation: str = "tanh"
    dropout: float = 0.0

    @property
    def of_lattice(self) -> Options:
        """Returns the transducer's options alone."""
        return Options(**{name: getattr(self, name) for name in Options._fields})


def logits_shape(shapes: Sequence[Sequence[int]], options: JointOptions) -> tuple[int, int, int, int]:
    """Checks the shapes of the encoder's frames, the predictor's, the weight and the bias. Returns (B, T, U + 1, C)."""
    encoder, predictor, weight, bias = shapes
    read_activation(options.activation)
    if checks.finite("dropout", options.dropout, 0) > 1:
        raise ValueError(f"dropout must be at most 1, not {options.dropout}")
    if len(encoder) != 3:
        raise ValueError(f"encoder must be shaped (B, T, J), not {tuple(encoder)}")
    sequences, frames, units = encoder
    if len(predictor) != 3 or (predictor[0], predictor[2]) != (sequences, units) or predictor[1] == 0:
        raise ValueError(f"predictor must be shaped ({sequences}, U + 1, {units}), not {tuple(predictor)}")
    return sequences, frames, predictor[1], count_classes(weight, bias, units, len(options.durations))


def outputs(shapes: Sequence[Sequence[int]], dtype: str, options: JointOptions) -> dict[str, Output]:
    """Describes the loss and the saved bytes."""
    sequences, frames, columns, classes = logits_shape(shapes, options)
    job = {"sequences": sequences, "frames": frames, "columns": columns, "picks": _PICKS}
    _, _, units = shapes[0]
    layer = Layer(dtype, units, classes, extras=len(options.durations))
    return output_layer.outputs(job, layer, one_each=options.reduction == "none", saves=True)


def _forward(steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, kind: plan.Kind, saves: bool) -> None:
    """Writes the plan of the forward pass."""

    def lattice(job: dict[str, Int]) -> None:
        """Writes the loss of the picked log-probabilities, and their gradient, which are the layer's coefficients."""
        record = _PICKS + layer.extras  # a node's values: its picks, and then the durations'
        extras_offset = _PICKS * FLOAT_BYTES[layer.real]
        job |= steps.scratch(plan.saved_parts(job, kind, on_gpu=gpu is not None))
        job["normalize"] = False
        job["scores"] = job["picked"]
        job["duration_scores"] = job["picked"] + extras_offset
        job["gradient"] = job["coefficients"]
        job["duration_gradient"] = job["coefficients"] + extras_offset
        for prefix in ("", "duration_"):
            job[f"{prefix}column_stride"] = job[f"{prefix}gradient_stride"] = record
            job[f"{prefix}frame_stride"] = record * job["columns"]
            job[f"{prefix}sequence_stride"] = record * job["columns"] * job["frames"]
        launcher = plan.launcher(steps, job, gpu, kind)
        launcher.loss()
        if saves:
            with steps.when(job["frames"]):
                launcher.gradient()

    output_layer.forward(steps, job, gpu, layer, kind.one_each, saves, lattice)


class Call(output_layer.Call):
    """A checked call of `joint_transducer_loss`, for both passes."""

    def __init__(
        self,
        device: Device,
        shapes: Sequence[Sequence[int]],
        dtype: str,
        labelling: Labelling,
        options: JointOptions,
        allow_tf32: bool,
    ) -> None:
        shape = logits_shape(shapes, options)
        of_lattice = options.of_lattice
        job = plan.job_of(shape, of_lattice) | {"picks": _PICKS}
        activation = read_activation(options.activation)
        extras = len(options.durations)
        _, _, units = shapes[0]
        _, _, _, classes = shape
        has_dropout = options.dropout > 0
        layer = Layer(dtype, units, classes, extras, activation, has_dropout, allow_tf32)
        self._kind = plan.Kind.of(layer.real, _PICKS, of_lattice)
        batch = plan.read_labelling(device, shape, labelling, job["blank"])
        super().__init__(device, layer, job, batch, options, "BTJ")

    def forward_plan(self, layer: Layer, saves: bool) -> tuple:
        return _forward, layer, self._kind, saves
