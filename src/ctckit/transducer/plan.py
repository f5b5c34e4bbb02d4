"""The transducer loss's plans, and the checked call that runs them.

A node is a frame and a column, which counts the labels so far. Three passes make the loss: *rows* reads each node's
logits, *sweep* sums the paths, and *gradient* reads them once more. Rows and gradient work on a tile, a box of nodes
that starts at column 0. For logits that exist, that is all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.lattice.delay import penalty_word
from ctckit.lattice.reduction import NONE, reduction_number
from ctckit.lattice.targets import PLACED, Batch, Labelling, read_batch
from ctckit.runtime import checks
from ctckit.runtime.arrays import FLOAT_BYTES, Array, View, real_dtype, word_of
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Int, Job, carve, room_for
from ctckit.runtime.steps import Output, Steps
from ctckit.transducer import cpu, cuda
from ctckit.transducer.options import Options

Views = Sequence[View]  # a tile's logits, and then those of its durations if there are any
ShortCut = Callable[..., Batch | None]  # a front end's, for the labellings that it can check sooner than `read_batch`
_NO_CLAMP = word_of(math.inf)


class Kind(NamedTuple):
    """What a plan is built for."""

    dtype: str
    classes: int
    durations: tuple[int, ...]
    one_each: bool

    @classmethod
    def of(cls, dtype: str, classes: int, options: Options) -> "Kind":
        return cls(dtype, classes, tuple(options.durations), reduction_number(options.reduction) == NONE)


def check_shapes(shape: Sequence[int], dtype: str, timing: tuple[Sequence[int], str] | None, options: Options) -> None:
    """`timing` is the shape and type of the durations' logits."""
    checks.check_floats("logits", dtype)
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"logits must be shaped (B, T, U + 1, C) with C > 0, not {tuple(shape)}")
    if (timing is None) != (not options.durations):
        raise ValueError("duration_logits and durations must be given together")
    if timing is not None and tuple(timing[0]) != (wanted := (*shape[:3], len(options.durations))):
        raise ValueError(f"duration_logits must be shaped {wanted}, not {tuple(timing[0])}")
    if timing is not None and timing[1] != dtype:
        raise TypeError(f"duration_logits must be {dtype}, as logits is, not {timing[1]}")


def outputs(shape: Sequence[Int], kind: Kind, on_gpu: bool) -> dict[str, Output]:
    """For (B, T, U + 1) nodes. `saved` is all that the gradient needs but the logits."""
    parts = (cuda if on_gpu else cpu).saved_parts(_sizes(shape), kind.dtype, kind.durations)
    result = Output((shape[0],) if kind.one_each else (), real_dtype(kind.dtype))
    return {"result": result, "saved": Output((room_for(parts),), "uint8")}


def _sizes(shape: Sequence[Int]) -> dict[str, Int]:
    return {"sequences": shape[0], "frames": shape[1], "columns": shape[2]}


def _launcher(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind) -> cpu.Launcher | cuda.Launcher:
    parts = (cuda if gpu else cpu).saved_parts(job, kind.dtype, kind.durations)
    job = {**job, **carve(job["saved"], parts), "classes": kind.classes}
    return cuda.Launcher(steps, gpu, job, *kind[:3]) if gpu else cpu.Launcher(steps, job, *kind[:3])


def _forward(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind, rows: bool, sweep: bool) -> None:
    """A job that does only one of the two passes brings its own `saved`."""
    wanted = outputs([job[name] for name in ("sequences", "frames", "columns")], kind, gpu is not None)
    made = steps.allocate({name: wanted[name] for name in ["result", "saved"][: sweep * (1 + rows)]})
    with steps.when(job["sequences"]):
        launcher = _launcher(steps, steps.placed(job, *PLACED) | made, gpu, kind)
        if rows:
            launcher.rows()
        if sweep:
            launcher.sweep()


def _backward(steps: Steps, job: Job, gpu: Gpu | None, kind: Kind, in_place: bool) -> None:
    nodes, count = (job["tile_sequences"], job["tile_frames"], job["tile_columns"]), len(kind.durations)
    if in_place:
        stride = job["column_stride"]
        made = {"gradient": job["scores"], "duration_gradient": job["duration_scores"]}
        made |= {"gradient_stride": stride, "duration_gradient_stride": stride}
    else:
        widths = {"gradient": kind.classes} | ({"duration_gradient": count} if count else {})
        made = {"duration_gradient": 0, "gradient_stride": kind.classes, "duration_gradient_stride": count}
        made |= steps.allocate({name: Output((*nodes, width), kind.dtype) for name, width in widths.items()})
    with steps.when(nodes[0] * nodes[1]):
        _launcher(steps, {**job, **made}, gpu, kind).gradient()


def _tile(views: Views, origin: Sequence[int]) -> dict[str, int]:
    job = {"first_sequence": origin[0], "first_frame": origin[1]}
    job["scores"], shape, strides, _, _ = views[0]
    job["tile_sequences"], job["tile_frames"], job["tile_columns"], _ = shape
    job["sequence_stride"], job["frame_stride"], job["column_stride"], _ = strides
    job["duration_scores"], _, strides, _, _ = views[-1]
    job["duration_sequence_stride"], job["duration_frame_stride"], job["duration_column_stride"], _ = strides
    return job


class Call:
    """The sizes and options of a call. It holds no logits, since autograd may drop and recompute those."""

    def __init__(self, device: Device, shape: Sequence[int], dtype: str, options: Options) -> None:
        sequences, frames, columns, classes = shape
        if max(classes, columns, sequences * frames * columns) > checks.LARGEST_AXIS:
            raise ValueError(
                f"the logits are {tuple(shape)}; neither C nor B * T * (U + 1) may be over {checks.LARGEST_AXIS}"
            )
        self.device, self.shape, self.options, self.kind = device, shape, options, Kind.of(dtype, classes, options)
        sigma, penalty, fastemit = options.sigma, options.delay_penalty, options.fastemit
        self.job = {
            "sequences": sequences,
            "frames": frames,
            "columns": columns,
            "blank": checks.blank_index(options.blank, classes),
            "reduction": reduction_number(options.reduction),
            "zero_infinity": options.zero_infinity,
            "normalize": options.normalize,
            "sigma": 0 if sigma == 0 else word_of(checks.finite("sigma", sigma, 0)),
            "delay_penalty": 0 if penalty == 0 else penalty_word(penalty, frames, columns - 1),
            "fastemit": 0 if fastemit == 0 else word_of(checks.finite("fastemit", fastemit, 0)),
            "clamp": word_of(options.clamp) if options.clamp > 0 else _NO_CLAMP,
        }

    def read(self, labelling: Labelling, short_cut: ShortCut | None = None) -> None:
        """Needed for the loss, but not for the gradient."""
        sequences, frames, columns, classes = self.shape
        found = short_cut and short_cut(self.device, labelling, frames, sequences, classes, self.job["blank"])
        if found and found[0]["width"] < columns:
            batch, self.uploads, self.held = found
            self._labelled = self.job | batch
            return
        bound = columns - 1 if self.device.holds(labelling.target_lengths) else None
        sizes = View(0, (frames, sequences, classes), (0, 0, 1), self.kind.dtype, None)
        batch, self.uploads, self.held = read_batch(self.device, sizes, labelling, self.options.blank, bound)
        if batch["width"] >= columns and isinstance(lengths := self.held["target_lengths"], np.ndarray):
            raise ValueError(
                f"the target of sequence {lengths.argmax()} has {lengths.max()} labels, so the axis U + 1 must have "
                f"at least {lengths.max() + 1} entries, not {columns}"
            )
        self._labelled = self.job | batch | {"width": min(batch["width"], columns - 1)}

    def loss(self, views: Views) -> tuple[Array, Array]:
        """The loss, and what `gradients` takes."""
        self._whole = _tile(views, (0, 0))
        results = self._run(self._whole, True, True)
        return results["result"], results["saved"]

    def new_saved(self) -> Array:
        return self.device.empty(*outputs(self.shape, self.kind, self.device.gpu is not None)["saved"])  # type: ignore[arg-type]

    def read_tile(self, saved: Array, views: Views, origin: Sequence[int]) -> None:
        self._run(_tile(views, origin) | {"saved": self.device.address(saved)}, True, False)

    def loss_of_tiles(self, saved: Array) -> Array:
        """Once every node in use has been in a tile."""
        return self._run({"saved": self.device.address(saved)}, False, True)["result"]

    def _run(self, fields: dict[str, int], rows: bool, sweep: bool) -> dict[str, Array]:
        results = plan_for(self.device, _forward, self.kind, rows, sweep).run(self._labelled | fields, self.uploads)
        if sweep and self.job["sequences"] == 0:
            results["result"] = self.device.zeroed(results["result"])
        return results

    def gradients(
        self, saved: Array, logits: View | None, upstream: Array = None, origin: Sequence[int] | None = None
    ) -> list[Array]:
        """Those of the logits and the durations. A tile, which has an `origin`, is overwritten with them instead.

        A tile is dense but for its last axis, where the durations follow the classes. With no `logits`, they are where
        `loss` read them.
        """
        device, job = self.device, self.job | (self._whole if logits is None else _tile([logits], origin or (0, 0)))
        job["duration_scores"] = 0 if origin is None else job["scores"] + self.shape[3] * FLOAT_BYTES[self.kind.dtype]
        job["saved"], job["upstream"] = device.address(saved), device.address(upstream)
        job["upstream_stride"] = device.view(upstream).strides[0] if upstream is not None and upstream.ndim else 0
        return list(plan_for(device, _backward, self.kind, origin is not None).run(job).values())

    def loss_and_gradients(self, views: Views) -> tuple[Array, ...]:
        losses, saved = self.loss(views)
        return losses, *self.gradients(saved, None)


def dense_rows(device: Device, array: Array) -> View:
    """Copied only if the last axis is not dense."""
    view = device.view(array)
    return view if view.strides[-1] == 1 or view.shape[-1] == 1 else device.view(device.contiguous(array))


def checked(
    device: Device,
    logits: Array,
    duration_logits: Array,
    labelling: Labelling,
    options: Options,
    short_cut: ShortCut | None = None,
) -> tuple[Call, Views]:
    timing = None if duration_logits is None else (duration_logits.shape, device.dtype(duration_logits))
    check_shapes(shape := logits.shape, dtype := device.dtype(logits), timing, options)
    call = Call(device, shape, dtype, options)
    call.read(labelling, short_cut)
    return call, [dense_rows(device, each) for each in (logits, duration_logits) if each is not None]
