"""A stack's two plans, and the checked call that runs them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.rnn import cpu, cuda
from ctckit.rnn.cuda import precompile, tiers
from ctckit.rnn.cuda.tiers import Tier
from ctckit.rnn.layer import DIRECTION_PREFIXES, KINDS, Bounds, Form, Stack, Wanted
from ctckit.runtime import checks, target
from ctckit.runtime.arrays import FLOAT_BYTES, Array, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import Builder, Plan, plan_for
from ctckit.runtime.sizes import Int, Job, carve, room_for
from ctckit.runtime.steps import Output, Steps


class Results(NamedTuple):
    """What a stack's forward pass returns."""

    output: Array  # (T, B, D * H)
    final_hidden: Array = None  # (L * D, B, H); None for one step, where it is the output
    final_cell: Array = None  # None unless the cell has two states
    saved: Array = None  # the launchers' own bytes, for the backward pass


class Gradients(NamedTuple):
    """What a stack's backward pass returns. One that is not wanted is None."""

    dx: Array = None
    d_parameters: Array = None  # all in one, as `Stack.gradient_views` says
    d_initial_hidden: Array = None
    d_initial_cell: Array = None


_STATES = "initial_hidden", "final_hidden", "initial_cell", "final_cell"
_FOR_BACKWARD = "output", "saved", "d_output", "d_final_hidden", "d_final_cell"
_FIRST_HIDDEN_WEIGHTS = 4  # among a stack's arrays, after x, the two states and the input's weights
_ABSENT = {prefix + kind: 0 for prefix in DIRECTION_PREFIXES for kind in KINDS}


def multiplies_halves_on_cpu(dtype: str) -> bool:
    """Says whether the CPU takes the matrices of such a layer as they are. All else it takes as float32."""
    return dtype == "bfloat16" and target.MULTIPLIES_BFLOAT16


class _Shapes(NamedTuple):
    """The shapes of a stack's arrays."""

    x: tuple[Int, ...]
    output: tuple[Int, ...]
    hidden: tuple[Int, ...]
    cell: tuple[Int, ...]


def _shapes(job: Job, stack: Stack) -> _Shapes:
    """Returns the shapes of a stack's input, output and two states."""
    first = stack.layers[0]
    sequences = job["sequences"]
    steps: tuple[Int, ...] = () if stack.form.one_step else (job["steps"],)
    states: tuple[Int, ...] = () if stack.form.one_step else (len(stack.layers) * first.directions,)
    return _Shapes(
        x=(*steps, sequences, first.width),
        output=(*steps, sequences, first.directions * first.hidden),
        hidden=(*states, sequences, first.hidden),
        cell=(*states, sequences, first.units),
    )


def _output_bytes(job: Job, stack: Stack) -> Int:
    layer = stack.layers[0]
    return job["steps"] * job["sequences"] * (layer.directions * layer.hidden * FLOAT_BYTES[stack.dtype])


def _saved_parts(job: Job, stack: Stack, on_gpu: bool) -> dict[str, Int]:
    """Returns the sizes of what the backward pass needs: each layer's own bytes, and the later layers' inputs."""
    launcher = cuda if on_gpu else cpu
    layer_bytes = launcher.saved_bytes(job, stack.layers[0])
    count = len(stack.layers)
    parts = {f"{index}.saved": layer_bytes for index in range(count)}
    return parts | dict.fromkeys([f"{index}.x" for index in range(1, count)], _output_bytes(job, stack))


def outputs(job: Job, stack: Stack, saves: bool, on_gpu: bool) -> dict[str, Output]:
    """Returns the shapes and types of the fields of `Results` that the forward pass makes."""
    shapes = _shapes(job, stack)
    results = {"output": Output(shapes.output, stack.dtype)}
    if not stack.form.one_step:
        results["final_hidden"] = Output(shapes.hidden, stack.dtype)
    if stack.form.settings.cell.two_states:
        results["final_cell"] = Output(shapes.cell, stack.dtype)
    if saves:
        size = room_for(_saved_parts(job, stack, on_gpu))
        results["saved"] = Output((size,), "uint8")
    return results


def gradients(job: Job, stack: Stack, wanted: Wanted) -> dict[str, Output]:
    """Returns the shapes and types of the fields of `Gradients` that the backward pass makes."""
    shapes = _shapes(job, stack)
    results = {}
    if wanted.x:
        results["dx"] = Output(shapes.x, stack.dtype)
    if wanted.parameters:
        results["d_parameters"] = Output((stack.gradient_size,), stack.dtype)
    if wanted.state:
        results["d_initial_hidden"] = Output(shapes.hidden, stack.dtype)
    if wanted.state and stack.form.settings.cell.two_states:
        results["d_initial_cell"] = Output(shapes.cell, real_dtype(stack.dtype))
    return results


def _between_layers(steps: Steps, job: Job, stack: Stack, name: str) -> dict[str, Int]:
    """Takes scratch memory for the inputs of all layers but the first, or for their gradients.

    Two buffers take turns.
    """
    buffer_of = {index: "odd" if index % 2 else "even" for index in range(1, len(stack.layers))}
    buffers = steps.scratch(dict.fromkeys(buffer_of.values(), _output_bytes(job, stack)))
    return {f"{index}.{name}": buffers[buffer] for index, buffer in buffer_of.items()}


def _layer_job(job: Job, stack: Stack, index: int) -> dict[str, Int]:
    """Returns the job of one layer, from the stack's. There, a field named `2.x` is the x of layer 2."""
    layer = stack.layers[index]
    fields = {**_ABSENT, **job}
    prefix = f"{index}."
    for name, value in job.items():
        if name.startswith(prefix):
            fields[name.removeprefix(prefix)] = value

    # A layer writes the next one's input, unless it is the last.
    fields["output"] = job.get(f"{index + 1}.x", job["output"])
    fields["d_output"] = job.get(f"{index + 1}.dx", job.get("d_output", 0))
    if index > 0:
        fields["ragged"] = 0  # a layer's output has zeros for padding

    for state in _STATES:
        dtype = real_dtype(stack.dtype) if state == "initial_cell" else stack.dtype
        width = layer.units if "cell" in state else layer.hidden
        offset = job["sequences"] * (index * layer.directions * width * FLOAT_BYTES[dtype])
        for name in (state, f"d_{state}"):
            if name in job:
                fields[name] = job[name] + offset * (job[name] > 0)  # a null address stays null
    return fields


def _forward(steps: Steps, job: Job, gpu: Gpu | None, stack: Stack, saves: bool, tier: Tier) -> None:
    """Builds the plan of the forward pass."""
    job = {**steps.placed(job, "lengths"), "saved": 0, "final_cell": 0}
    job |= steps.allocate(outputs(job, stack, saves, on_gpu=gpu is not None))
    job.setdefault("final_hidden", job["output"])
    if saves:
        job |= carve(job["saved"], _saved_parts(job, stack, on_gpu=gpu is not None))
    else:
        job |= _between_layers(steps, job, stack, "x")
    for index, layer in enumerate(stack.layers):
        with steps.when(job["sequences"]), steps.temporarily():
            if gpu is None:
                cpu.forward(steps, _layer_job(job, stack, index), layer)
            else:
                cuda.Forward(steps, gpu, _layer_job(job, stack, index), layer, tier).write(saves)


def _backward(steps: Steps, job: Job, gpu: Gpu | None, stack: Stack, wanted: Wanted, tier: Tier) -> None:
    """Builds the plan of the backward pass."""
    job = steps.placed(job, "lengths") | dict.fromkeys(Gradients._fields, 0)
    job |= steps.allocate(gradients(job, stack, wanted))
    job |= _between_layers(steps, job, stack, "dx")
    job |= carve(job["saved"], _saved_parts(job, stack, on_gpu=gpu is not None))
    for index, layer in reversed(list(enumerate(stack.layers))):
        layer_job = _layer_job(job, stack, index)
        layer_wanted = wanted._replace(x=wanted.x or index > 0)
        for name, offset in stack.gradient_offsets[index].items():
            layer_job[f"d_{name}"] = job["d_parameters"] + offset * FLOAT_BYTES[stack.dtype]
        layer_job["d_vectors"] = layer_job["d_input_bias"]
        with steps.when(job["sequences"]), steps.temporarily():
            if gpu is None:
                cpu.backward(steps, layer_job, layer, layer_wanted)
            else:
                cuda.Backward(steps, gpu, layer_job, layer, tier).write(layer_wanted)


class Call:
    """A checked call of a stack. It runs on the addresses of its arrays, or of any like them; an absent one's is 0.

    Arrays are as `Form` lists them, dense and of one dtype, except that the initial cell state is never a half. On the
    CPU the matrices may be bfloat16 beside float32.
    """

    def __init__(self, device: Device, arrays: Sequence[Array], bounds: Bounds, form: Form) -> None:
        lengths, resets = bounds
        x = arrays[0]
        dtype = device.dtype(x)
        has_half_matrices = device.gpu is None and device.dtype(arrays[_FIRST_HIDDEN_WEIGHTS]) != dtype
        if resets is not None or has_half_matrices:
            settings = form.settings._replace(has_resets=resets is not None, has_half_matrices=has_half_matrices)
            form = form._replace(settings=settings)
        self.device = device
        self.stack = Stack.of(arrays, dtype, form)
        self.resets = resets
        shape = x.shape
        self.steps = 1 if form.one_step else shape[0]
        self.sequences = shape[-2]
        if self.steps * self.sequences >= checks.LARGEST_AXIS:  # kernels and cuBLAS number rows in 32 bits
            raise ValueError(f"a batch must have fewer than {checks.LARGEST_AXIS} steps in all")
        self._job = {"steps": self.steps, "sequences": self.sequences, "ragged": lengths is not None, "lengths": 0}
        self._job["resets"] = device.address(resets)
        self.lengths = lengths
        self._uploads = b""
        self._plans = dict[Hashable, tuple[Plan, bool]]()
        if lengths is not None:
            trusted = checks.trusted(device)
            self.lengths = checks.sequence_lengths("lengths", lengths, self.sequences, self.steps, trusted, "steps")
            self._integers = {"lengths": self.lengths}
            self._uploads = device.place(self._job, self._integers)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.lengths, self.resets)

    def with_resets(self, resets: Array) -> "Call":
        """Returns the same call, with its plans, for other resets of the same shape."""
        other = object.__new__(Call)
        vars(other).update(vars(self), resets=resets, _job=self._job | {"resets": self.device.address(resets)})
        return other

    def forward(self, addresses: Sequence[int], saves: bool) -> Results:
        """Runs the forward pass on the arrays at those addresses."""
        return Results(**self._run(_forward, saves, self.stack.fields, addresses))

    def backward(self, addresses: Sequence[int], wanted: Wanted) -> Gradients:
        """Runs the backward pass.

        The addresses are the forward pass's, and then those of the output, the saved bytes, and the three results'
        gradients.
        """
        results = Gradients(**self._run(_backward, wanted, [*self.stack.fields, *_FOR_BACKWARD], addresses))
        if wanted.parameters and self.sequences == 0:
            return results._replace(d_parameters=self.device.zeroed(results.d_parameters))
        return results

    def starting_cells(self, saved: Array, steps: np.ndarray, sequences: np.ndarray) -> Array:
        """Returns the cell state that each of those steps began with, for one direction and lengths on the host."""
        (layer,) = self.stack.layers
        lengths = np.asarray(self.lengths)
        if self.device.gpu is None:
            first_rows = lengths.cumsum() - lengths
            return cpu.starting_cells(layer, saved, first_rows[sequences] + steps)
        return cuda.starting_cells(layer, saved, self.steps, self.sequences)[steps, sequences]

    def folding_pays(self) -> bool:
        """Says whether a plain layer, with the projection multiplied into its recurrent weights, would be quicker."""
        gpu = self.device.gpu
        layer = self.stack.layers[0]
        return layer.projection > 0 and gpu is not None and tiers.folding_pays(gpu, layer, self.steps, self.sequences)

    def _run(self, build: Builder, kind: Hashable, fields: Sequence[str], addresses: Sequence[int]) -> dict[str, Array]:
        """Runs the plan that `build` writes. `kind` is its option: `saves` forwards, and `wanted` backwards."""
        gpu = self.device.gpu if self.steps == 1 else self.device.usable_gpu()  # one step is never resident
        known = self._plans.get((kind, gpu))
        if known is None:
            known = self._plans[kind, gpu] = self._plan(build, kind, gpu)
        plan, needs_blas = known
        job = dict(zip(fields, addresses, strict=True), blas=needs_blas and self.device.blas_handle(), **self._job)
        return plan.run(job, self._uploads)

    def _plan(self, build: Builder, kind: Hashable, gpu: Gpu | None) -> tuple[Plan, bool]:
        """Returns the plan for this call's sizes, and whether it needs cuBLAS."""
        is_backward = build is _backward
        tier = None if gpu is None else tiers.choose(gpu, self.stack, self.steps, self.sequences, is_backward)
        if gpu is not None and tier is not None:
            precompile.beside(gpu, self.stack, tier, self.sequences, trains=is_backward or kind is True)
        needs_blas = tier is not None and not tier.one_step
        return plan_for(self.device, build, self.stack, kind, tier), needs_blas
