"""A stack's two plans, and the checked call that runs them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.rnn import cpu, cuda
from ctckit.rnn.cuda import precompile, tiers
from ctckit.rnn.cuda.tiers import Tier
from ctckit.rnn.layer import DIRECTION_PREFIXES, KINDS, Activations, Bounds, Form, Stack, Wanted
from ctckit.runtime import checks, target
from ctckit.runtime.arrays import FLOAT_BYTES, Array, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import Builder, Plan, plan_for
from ctckit.runtime.sizes import Int, Job, carve, room_for
from ctckit.runtime.steps import Output, Steps


class Results(NamedTuple):
    output: Array  # (T, B, D * H)
    final_hidden: Array = None  # (L * D, B, H); None for one step, where it is the output
    final_cell: Array = None  # None unless the cell has two states
    saved: Array = None  # the launchers' own bytes, for the backward pass


class Gradients(NamedTuple):
    dx: Array = None
    d_parameters: Array = None  # all in one, as `Stack.gradient_views` says
    d_initial_hidden: Array = None
    d_initial_cell: Array = None


_STATES = "initial_hidden", "final_hidden", "initial_cell", "final_cell"
_FOR_BACKWARD = "output", "saved", "d_output", "d_final_hidden", "d_final_cell"
_ABSENT = {prefix + kind: 0 for prefix in DIRECTION_PREFIXES for kind in KINDS}


def multiplies_halves_on_cpu(dtype: str) -> bool:
    """Says whether the CPU takes the matrices of such a layer as they are. All else it takes as float32."""
    return dtype == "bfloat16" and target.MULTIPLIES_BFLOAT16


def _shapes(job: Job, stack: Stack) -> list[tuple[Int, ...]]:
    """Returns the shapes of x, the output, h and c."""
    first = stack.layers[0]
    sequences = job["sequences"]
    counts = job["steps"], job["steps"], len(stack.layers) * first.directions, len(stack.layers) * first.directions
    widths = first.width, first.directions * first.hidden, first.hidden, first.units
    return [(count, sequences, width)[stack.form.one_step :] for count, width in zip(counts, widths, strict=True)]


def _output_bytes(job: Job, stack: Stack) -> Int:
    layer = stack.layers[0]
    return job["steps"] * job["sequences"] * (layer.directions * layer.hidden * FLOAT_BYTES[stack.dtype])


def _saved_parts(job: Job, stack: Stack, on_gpu: bool) -> dict[str, Int]:
    each = (cuda if on_gpu else cpu).saved_bytes(job, stack.layers[0])
    count = len(stack.layers)
    parts = {f"{index}.saved": each for index in range(count)}
    return parts | dict.fromkeys([f"{index}.x" for index in range(1, count)], _output_bytes(job, stack))


def outputs(job: Job, stack: Stack, saves: bool, on_gpu: bool) -> dict[str, Output]:
    _, output, hidden, cell = (Output(shape, stack.dtype) for shape in _shapes(job, stack))
    found = {"output": output} | ({} if stack.form.one_step else {"final_hidden": hidden})
    found |= {"final_cell": cell} if stack.form.settings.cell.two_states else {}
    return found | ({"saved": Output((room_for(_saved_parts(job, stack, on_gpu)),), "uint8")} if saves else {})


def gradients(job: Job, stack: Stack, wanted: Wanted) -> dict[str, Output]:
    found = {}
    x, _, hidden, cell = _shapes(job, stack)
    if wanted.x:
        found["dx"] = Output(x, stack.dtype)
    if wanted.parameters:
        found["d_parameters"] = Output((stack.gradient_size,), stack.dtype)
    if wanted.state:
        found["d_initial_hidden"] = Output(hidden, stack.dtype)
    if wanted.state and stack.form.settings.cell.two_states:
        found["d_initial_cell"] = Output(cell, real_dtype(stack.dtype))
    return found


def _between_layers(steps: Steps, job: Job, stack: Stack, name: str) -> dict[str, Int]:
    """Takes scratch memory for the inputs of all layers but the first, or for their gradients.

    Two buffers take turns.
    """
    buffers = steps.scratch(dict.fromkeys("01"[: len(stack.layers) - 1], _output_bytes(job, stack)))
    return {f"{index}.{name}": buffers[str((index - 1) % 2)] for index in range(1, len(stack.layers))}


def _layer_job(job: Job, stack: Stack, index: int) -> dict[str, Int]:
    """A field named `2.x` is the x of layer 2."""
    own = {**_ABSENT, **job}
    layer = stack.layers[index]
    own |= {name.split(".")[1]: value for name, value in job.items() if name.startswith(f"{index}.")}
    own["output"], own["d_output"] = (
        job.get(f"{index + 1}.x", job["output"]),
        job.get(f"{index + 1}.dx", job.get("d_output", 0)),
    )
    for state in _STATES:
        size = FLOAT_BYTES[real_dtype(stack.dtype) if state == "initial_cell" else stack.dtype]
        offset = job["sequences"] * (
            index * layer.directions * size * (layer.units if "cell" in state else layer.hidden)
        )
        own |= {name: job[name] + offset * (job[name] > 0) for name in (state, f"d_{state}") if name in job}
    return own | {"ragged": 0 if index else job["ragged"]}  # a layer's output has zeros for padding


def _forward(steps: Steps, job: Job, gpu: Gpu | None, stack: Stack, saves: bool, tier: Tier) -> None:
    job = {**steps.placed(job, "lengths"), "saved": 0, "final_cell": 0}
    job |= steps.allocate(outputs(job, stack, saves, gpu is not None))
    job.setdefault("final_hidden", job["output"])
    if saves:
        job |= carve(job["saved"], _saved_parts(job, stack, gpu is not None))
    else:
        job |= _between_layers(steps, job, stack, "x")
    for index, layer in enumerate(stack.layers):
        with steps.when(job["sequences"]), steps.temporarily():
            if gpu is None:
                cpu.forward(steps, _layer_job(job, stack, index), layer)
            else:
                cuda.Forward(steps, gpu, _layer_job(job, stack, index), layer, tier).write(saves)


def _backward(steps: Steps, job: Job, gpu: Gpu | None, stack: Stack, wanted: Wanted, tier: Tier) -> None:
    job = steps.placed(job, "lengths") | dict.fromkeys(Gradients._fields, 0)
    job |= steps.allocate(gradients(job, stack, wanted)) | _between_layers(steps, job, stack, "dx")
    job |= carve(job["saved"], _saved_parts(job, stack, gpu is not None))
    for index, layer in reversed(list(enumerate(stack.layers))):
        own = _layer_job(job, stack, index)
        its_wanted = wanted._replace(x=wanted.x or index > 0)
        for name, offset in stack.gradient_offsets[index].items():
            own[f"d_{name}"] = job["d_parameters"] + offset * FLOAT_BYTES[stack.dtype]
        own["d_vectors"] = own["d_input_bias"]
        with steps.when(job["sequences"]), steps.temporarily():
            if gpu is None:
                cpu.backward(steps, own, layer, its_wanted)
            else:
                cuda.Backward(steps, gpu, own, layer, tier).write(its_wanted)


class Call:
    """Arrays are as `Form` lists them, dense and of one dtype, except that the initial cell state is never a half.

    On the CPU the matrices may be bfloat16 beside float32. Once checked, it runs on the addresses of those arrays, or
    of any like them; an absent one's is 0.
    """

    def __init__(self, device: Device, arrays: Sequence[Array], bounds: Bounds, form: Form) -> None:
        lengths, resets = bounds
        dtype = device.dtype(arrays[0])
        has_half_matrices = device.gpu is None and device.dtype(arrays[4]) != dtype
        if resets is not None or has_half_matrices:
            settings = form.settings._replace(has_resets=resets is not None, has_half_matrices=has_half_matrices)
            form = form._replace(settings=settings)
        self.device = device
        self.stack = Stack.of(arrays, dtype, form)
        self.resets = resets
        self.steps, self.sequences = (1, *arrays[0].shape)[-3:-1]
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
        return Results(**self._run(_forward, saves, self.stack.fields, addresses))

    def backward(self, addresses: Sequence[int], wanted: Wanted) -> Gradients:
        """The addresses go on with those of the output, the saved bytes, and the three results' gradients."""
        found = Gradients(**self._run(_backward, wanted, [*self.stack.fields, *_FOR_BACKWARD], addresses))
        if wanted.parameters and self.sequences == 0:
            return found._replace(d_parameters=self.device.zeroed(found.d_parameters))
        return found

    def starting_cells(self, saved: Array, steps: np.ndarray, sequences: np.ndarray) -> Array:
        """Returns the cell state that each of those steps began with, for one direction and lengths on the host."""
        (layer,) = self.stack.layers
        lengths = np.asarray(self.lengths)
        if self.device.gpu is None:
            return cpu.starting_cells(layer, saved, (lengths.cumsum() - lengths)[sequences] + steps)
        return cuda.starting_cells(layer, saved, self.steps, self.sequences)[steps, sequences]

    def folding_pays(self) -> bool:
        """Says whether a plain layer, with the projection multiplied into its recurrent weights, would be quicker."""
        gpu = self.device.gpu
        layer = self.stack.layers[0]
        return layer.projection > 0 and gpu is not None and tiers.folding_pays(gpu, layer, self.steps, self.sequences)

    def torch_is_quicker(self) -> bool:
        """Says whether torch has this very layer, and would run its forward pass sooner."""
        gpu = self.device.gpu
        layer = self.stack.layers[0]
        if gpu is None or self.lengths is not None or self.resets is not None or layer.takes_gates:
            return False
        is_plain = layer.settings.activations == Activations() and not (layer.peepholes or layer.settings.reverse)
        return is_plain and tiers.torch_is_quicker(gpu, self.stack, self.steps, self.sequences)

    def _run(self, build: Builder, kind: Hashable, fields: Sequence[str], addresses: Sequence[int]) -> dict[str, Array]:
        gpu = self.device.gpu if self.steps == 1 else self.device.usable_gpu()  # one step is never resident
        if (kind, gpu) not in self._plans:
            self._plans[kind, gpu] = self._plan(build, kind, gpu)
        plan, needs_blas = self._plans[kind, gpu]
        job = dict(zip(fields, addresses, strict=True), blas=needs_blas and self.device.blas_handle(), **self._job)
        return plan.run(job, self._uploads)

    def _plan(self, build: Builder, kind: Hashable, gpu: Gpu | None) -> tuple[Plan, bool]:
        tier = None if gpu is None else tiers.choose(gpu, self.stack, self.steps, self.sequences, build is _backward)
        if gpu is not None and tier is not None:
            precompile.beside(gpu, self.stack, tier, self.sequences, trains=build is _backward or kind is True)
        return plan_for(self.device, build, self.stack, kind, tier), tier is not None and not tier.one_step
