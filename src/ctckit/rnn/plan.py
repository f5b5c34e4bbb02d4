"""A layer's two plans, and the checked call that runs them."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ctckit.rnn import cpu, cuda
from ctckit.rnn.layer import Inputs, Layer, Settings, Wanted
from ctckit.runtime import checks
from ctckit.runtime.arrays import FLOAT_BYTES, Array, Integers, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import Builder, plan_for
from ctckit.runtime.sizes import Int, Job
from ctckit.runtime.steps import Output, Steps


class Results(NamedTuple):
    output: Array  # (T, B, D * H)
    final_hidden: Array  # (D, B, H)
    final_cell: Array
    saved: Array = None  # the launcher's own bytes, for the backward pass


class Gradients(NamedTuple):
    dx: Array = None
    d_parameters: Array = None  # end to end, as `Layer.parameters` lists them
    d_initial_hidden: Array = None
    d_initial_cell: Array = None


def outputs(job: Job, layer: Layer, saves: bool, on_gpu: bool) -> dict[str, Output]:
    state = Output((layer.directions, job["sequences"], layer.units), layer.dtype)
    output = Output((job["steps"], job["sequences"], layer.directions * layer.units), layer.dtype)
    saved = {"saved": Output(((cuda if on_gpu else cpu).saved_bytes(job, layer),), "uint8")} if saves else {}
    return {"output": output, "final_hidden": state, "final_cell": state} | saved


def gradients(job: Job, layer: Layer, wanted: Wanted) -> dict[str, Output]:
    found, state = {}, (layer.directions, job["sequences"], layer.units)
    if wanted.x:
        found["dx"] = Output((job["steps"], job["sequences"], layer.width), layer.dtype)
    if wanted.parameters:
        found["d_parameters"] = Output((sum(layer.parameter_sizes().values()),), layer.dtype)
    if wanted.state:
        found["d_initial_hidden"] = Output(state, layer.dtype)
        found["d_initial_cell"] = Output(state, real_dtype(layer.dtype))
    return found


def _forward(steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, saves: bool, tier: cuda.Tier) -> None:
    job = {**steps.placed(job, "lengths"), "saved": 0, **steps.allocate(outputs(job, layer, saves, gpu is not None))}
    with steps.when(job["sequences"]):
        if gpu is None:
            cpu.forward(steps, job, layer)
        else:
            cuda.Forward(steps, gpu, job, layer, tier).write(saves)


def _backward(steps: Steps, job: Job, gpu: Gpu | None, layer: Layer, wanted: Wanted, tier: cuda.Tier) -> None:
    job = {
        **steps.placed(job, "lengths"),
        **dict.fromkeys(Gradients._fields, 0),
        **steps.allocate(gradients(job, layer, wanted)),
    }
    address: Int = job["d_parameters"]
    for name, size in layer.parameter_sizes().items():
        job[f"d_{name}"], address = address, address + size * FLOAT_BYTES[layer.dtype]
    job["d_vectors"] = job["d_input_bias"]
    with steps.when(job["sequences"]):
        if gpu is None:
            cpu.backward(steps, job, layer, wanted)
        else:
            cuda.Backward(steps, gpu, job, layer, tier).write(wanted)


class Call:
    """Arrays are dense and of the layer's dtype, except that the initial cell state is never a half."""

    def __init__(self, device: Device, inputs: Inputs, lengths: Integers, settings: Settings) -> None:
        self.device, self.layer = device, Layer.of(inputs, device.dtype(inputs.x), settings)
        self.steps, self.sequences, _ = inputs.x.shape
        if self.steps * self.sequences >= checks.LARGEST_AXIS:  # kernels and cuBLAS number rows in 32 bits
            raise ValueError(f"a batch must have fewer than {checks.LARGEST_AXIS} steps in all")
        trusted = checks.trusted(device)
        self.lengths = checks.sequence_lengths("lengths", lengths, self.sequences, self.steps, trusted, "steps")
        self._job = {"steps": self.steps, "sequences": self.sequences, "ragged": lengths is not None}
        self._integers = {"lengths": self.lengths}
        self._uploads = device.place(self._job, self._integers)

    def forward(self, inputs: Inputs, saves: bool) -> Results:
        return Results(**self._run(_forward, saves, inputs._asdict()))

    def backward(self, inputs: Inputs, results: Results, upstream: Results, wanted: Wanted) -> Gradients:
        """Of `results` it reads the output and the saved bytes. The final states' gradients may be None."""
        arrays = {"d_output": upstream.output, "d_final_hidden": upstream.final_hidden}
        arrays |= {"d_final_cell": upstream.final_cell, "output": results.output, "saved": results.saved}
        found = Gradients(**self._run(_backward, wanted, inputs._asdict() | arrays))
        if wanted.parameters and self.sequences == 0:
            found.d_parameters[...] = 0
        return found

    def starting_cells(self, saved: Array, steps: np.ndarray, sequences: np.ndarray) -> Array:
        """The cell state that each of those steps began with, in a layer of one direction with lengths on the host."""
        if self.device.gpu is None:
            return cpu.starting_cells(self.layer, saved, (self.lengths.cumsum() - self.lengths)[sequences] + steps)
        return cuda.starting_cells(self.layer, saved, self.steps, self.sequences)[steps, sequences]

    def _run(self, build: Builder, kind: Hashable, arrays: Mapping[str, Array]) -> dict[str, Array]:
        device, tier = self.device, cuda.STEPWISE_TIER
        job = dict(zip(arrays, map(device.address, arrays.values()), strict=True), **self._job)
        if device.gpu is not None:
            job["blas"] = device.blas_handle()
            tier = cuda.choose_tier(device.gpu, self.layer, self.sequences, build is _backward)
        return plan_for(device, build, self.layer, kind, tier).run(job, self._uploads)
