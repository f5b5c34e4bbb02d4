"""The steps of an output layer, in the order that the CPU and the GPU share, and the call that runs them."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ctckit.lattice.targets import PLACED, Batch
from ctckit.output_layer import cpu, cuda
from ctckit.output_layer.options import Layer
from ctckit.output_layer.tiling import CLASSES_ALIGNED, ROWS_ALIGNED, tiling
from ctckit.runtime.arrays import FLOAT_BYTES, Array, View, word_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Int, Job, carve, ceil_div, larger, room_for, round_up, smaller
from ctckit.runtime.steps import Output, Steps

Launcher = cpu.Launcher | cuda.Launcher
# Writes a loss's steps. Its job has the picks as `picked`, their own labels, and room for `coefficients` if it saves.
Lattice = Callable[[dict[str, Int]], None]
_GRADIENTS_FIELDS = "sequences", "frames", "columns", "picks", "blank", "most_rows", "dropped_below", "kept_scale"


def node_count(job: Job) -> Int:
    """Counts the nodes, padding included. CTC has one column."""
    return job["sequences"] * job["frames"] * job["columns"]


def saved_parts(job: Job, layer: Layer) -> dict[str, Int]:
    """Returns the sizes in bytes of what the forward pass leaves for the backward pass."""
    nodes = node_count(job)
    real = FLOAT_BYTES[layer.real]
    return {
        "count": 8,  # of the nodes in the list
        "nodes": 4 * nodes,  # the list: first of those in use, and then of those with a coefficient
        "places": 4 * nodes,  # where each node is in that list, or -1
        "chosen": 4 * job["sequences"] * job["columns"] * (job["picks"] - 1),  # the labels' classes
        "softmax": 2 * real * nodes,
        "coefficients": real * nodes * (job["picks"] + layer.extras),
    }


def outputs(job: Job, layer: Layer, one_each: bool, saves: bool) -> dict[str, Output]:
    """Returns the shapes and types of the forward pass's results. `one_each` gives each sequence its own loss."""
    shape = (job["sequences"],) if one_each else ()
    results = {"result": Output(shape, layer.real)}
    if saves:
        results["saved"] = Output((room_for(saved_parts(job, layer)),), "uint8")
    return results


def _launcher(steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, is_backward: bool) -> Launcher:
    """Chooses the tiles, and returns the device's launcher.

    The job's `most_rows` bounds the nodes in use. It is their number if the host knows the lengths.
    """
    job = {**job, "classes": layer.classes, "outputs": layer.outputs, "units": layer.units}
    job["record"] = job["picks"] + layer.extras
    element_bytes = FLOAT_BYTES[layer.real if gpu is None else layer.dtype]
    tiles = tiling(layer, job["most_rows"], element_bytes, on_gpu=gpu is not None, is_backward=is_backward)
    if gpu is None:
        return cpu.Launcher(steps, job, layer, tiles)
    return cuda.Launcher(steps, gpu, job, layer, tiles)


@contextlib.contextmanager
def _each_chunk(launcher: Launcher) -> Iterator[None]:
    """Repeats the steps inside for each chunk of classes."""
    job = launcher.job
    size = launcher.tiling.classes
    with launcher.steps.repeat(ceil_div(job["outputs"], size)) as turn:
        job["first_class"] = turn * size
        job["chunk_outputs"] = smaller(size, job["outputs"] - job["first_class"])
        job["chunk_width"] = round_up(job["chunk_outputs"], CLASSES_ALIGNED)
        launcher.prepare_weight()
        yield
    job |= {"first_class": 0, "chunk_outputs": 0, "chunk_width": 0}  # a turn has no value outside its loop


@contextlib.contextmanager
def _each_tile(launcher: Launcher, rows: Int) -> Iterator[None]:
    """Repeats the steps inside for each tile of rows, with its logits made. Rows past the list's end hold zeros."""
    job = launcher.job
    size = launcher.tiling.rows
    padded = round_up(larger(rows, 1), ROWS_ALIGNED)
    with launcher.steps.repeat(ceil_div(padded, size)) as turn:
        job["first_row"] = turn * size
        job["tile_rows"] = smaller(size, padded - job["first_row"])
        with launcher.steps.when(1 - job["first_class"]):  # later chunks have the same one tile
            launcher.make_hidden()
        yield
    job |= {"first_row": 0, "tile_rows": 0}


def forward(
    steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, one_each: bool, saves: bool, lattice: Lattice
) -> None:
    """Writes the forward pass into a plan: the layer's picks, and then the loss's own steps, which `lattice` writes."""
    job = steps.placed(job, *PLACED) | steps.allocate(outputs(job, layer, one_each, saves))
    parts = saved_parts(job, layer)
    if saves:
        job |= carve(job["saved"], parts)
    else:
        job |= steps.scratch(parts | {"coefficients": 0})
    own_labels = {"own_labels": 8 * job["sequences"] * job["width"], "own_lengths": 8 * job["sequences"]}
    job |= steps.scratch(own_labels | {"picked": parts["coefficients"]})

    launcher = _launcher(steps, job, gpu, layer, is_backward=False)
    launcher.choose_classes()
    launcher.list_nodes(with_coefficients=False)
    rows = launcher.listed_rows(may_wait=1 - job["knows_rows"])
    with steps.temporarily():
        launcher.allocate_for_forward()
        with _each_chunk(launcher), _each_tile(launcher, rows):
            launcher.read_logits()

    labelling: dict[str, Int] = {"labels": job["own_labels"], "target_lengths": job["own_lengths"], "blank": 0}
    labelling |= {"label_starts": 0, "label_stride": job["width"], "label_count": job["sequences"] * job["width"]}
    with steps.when(job["sequences"]):
        lattice(job | labelling | {"upstream": 0, "upstream_stride": 0})
    if saves:
        launcher.list_nodes(with_coefficients=True)


def _gradient_outputs(job: Job, layer: Layer, axes: str, of_weight: bool) -> dict[str, Output]:
    """Returns the shapes and types of the gradients.

    `axes` names those of the first input, as in "TBJ". Without `of_weight`, the weight and the bias get none.
    """
    sizes = {"B": job["sequences"], "T": job["frames"], "J": layer.units}
    shapes = {"encoder": tuple(sizes[axis] for axis in axes)}
    if layer.is_joint:
        shapes["predictor"] = job["sequences"], job["columns"], layer.units
    if of_weight:
        shapes["weight"] = layer.outputs, layer.units
        shapes["bias"] = (layer.outputs,)
    return {f"{name}_gradient": Output(shape, layer.dtype) for name, shape in shapes.items()}


def _backward(steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, axes: str, of_weight: bool) -> None:
    """Builds the plan of the backward pass."""
    wanted = _gradient_outputs(job, layer, axes, of_weight)
    job = {"predictor_gradient": 0, **job, **steps.allocate(wanted), **carve(job["saved"], saved_parts(job, layer))}
    batch_first = axes.startswith("B")
    job["gradient_sequence_stride"] = layer.units * job["frames"] if batch_first else layer.units
    job["gradient_frame_stride"] = layer.units if batch_first else layer.units * job["sequences"]

    launcher = _launcher(steps, job, gpu, layer, is_backward=True)
    launcher.allocate_for_backward(of_weight)
    rows = launcher.listed_rows(may_wait=1)
    with _each_chunk(launcher):
        launcher.begin_chunks_gradient()
        with _each_tile(launcher, rows):
            launcher.make_slopes()
            launcher.multiply_slopes()
            chunk_end = launcher.job["first_class"] + launcher.tiling.classes
            with steps.when(chunk_end - layer.outputs + 1):  # in the last chunk
                launcher.hand_back_hidden_slopes()
        launcher.finish_chunks_gradient()
    launcher.finish_inputs_gradients()


class Call:
    """A checked call of a loss with its layer. It holds no input, since autograd may drop and recompute those.

    The inputs are views of the encoder's frames `(B, T, J)`, the predictor's `(B, U + 1, J)` or None, the dense
    weight and bias, and dropout's seed or None.
    """

    def __init__(
        self, device: Device, layer: Layer, job: dict[str, int], batch: Batch, options: Any, axes: str
    ) -> None:
        """Takes a job with `columns` and `picks`, and all that the lattice needs besides the batch."""
        self.device = device
        self.layer = layer
        self.batch = batch
        self.options = options
        self._axes = axes
        self.job = job | batch.job
        self.job["most_rows"], self.job["knows_rows"] = self._nodes_in_use()
        dropout = getattr(options, "dropout", 0.0)
        self.job["dropped_below"] = min(round(dropout * 2**32), 2**32 - 1)
        self.job["kept_scale"] = word_of(1 / (1 - dropout) if dropout < 1 else 0)

    def _nodes_in_use(self) -> tuple[int, bool]:
        """Returns a bound on the nodes in use, and whether it is exact, as it is if the host has the lengths."""
        job = self.job
        batch = self.batch
        frames = batch.on_host("input_lengths", self.device)
        lengths = batch.on_host("target_lengths", self.device) if self.layer.is_joint else None
        uses_all_frames = "input_lengths" in batch.held and batch.held["input_lengths"] is None
        knows_frames = frames is not None or uses_all_frames
        frame_counts = [job["frames"]] * job["sequences"] if frames is None else frames.tolist()
        if lengths is None:
            return sum(frame_counts) * job["columns"], False
        label_nodes = sum(map(operator.mul, frame_counts, lengths.tolist()))
        return sum(frame_counts) + label_nodes, knows_frames

    def forward_plan(self, layer: Layer, saves: bool) -> tuple:
        """Returns the function that builds the forward plan, and then its options."""
        raise NotImplementedError

    def loss(self, views: Sequence[Any], saves: bool) -> tuple[Array, Array | None]:
        """Returns the loss, and what `gradients` takes."""
        job = self.job | self._addresses(views)
        plan = plan_for(self.device, *self.forward_plan(self._layer_for(job), saves))
        results = plan.run(job, self.batch.uploads)
        loss = results["result"]
        if not job["sequences"]:
            loss = self.device.zeroed(loss)
        return loss, results.get("saved")

    def gradients(
        self, views: Sequence[Any], saved: Array, upstream: Array, of_weight: bool = True
    ) -> dict[str, Array]:
        """Returns the inputs' gradients, named `encoder_gradient` and so on."""
        device = self.device
        job = {name: self.job[name] for name in _GRADIENTS_FIELDS} | self._addresses(views)
        job["saved"] = device.address(saved)
        job["upstream"] = device.address(upstream)
        job["upstream_stride"] = device.view(upstream).strides[0] if upstream.ndim else 0
        return plan_for(device, _backward, self._layer_for(job), self._axes, of_weight).run(job)

    def _layer_for(self, job: Job) -> Layer:
        """Returns the layer, marked as fused if this GPU can do that with a weight at this address."""
        gpu = self.device.gpu
        is_aligned = self.device.is_traced or job["weight"] & 15 == 0  # XLA aligns every array
        if gpu is not None and is_aligned and cuda.can_fuse(gpu, self.layer):
            return self.layer._replace(is_fused=True)
        return self.layer

    def _addresses(self, views: Sequence[View | None]) -> dict[str, int]:
        """Returns the fields of the job that say where the inputs are."""
        job = {"blas": 0 if self.device.gpu is None else self.device.blas_handle()}
        for name, view in zip(("encoder", "predictor", "weight", "bias", "seed"), views, strict=True):
            job[name] = 0 if view is None else view.address
        for name, view in zip(("encoder", "predictor"), views, strict=False):
            job[f"{name}_sequence_stride"], job[f"{name}_step_stride"], _ = (0, 0, 0) if view is None else view.strides
        return job
