"""Launches greedy decoding's OpenCL kernels."""

from collections.abc import Mapping

from ctckit.runtime.arrays import Array, is_opencl, real_dtype
from ctckit.runtime.devices import Device
from ctckit.runtime.opencl.device import Fields, OpenClDevice, Program, score_constants
from ctckit.runtime.sizes import ceil_div
from ctckit.runtime.steps import Output

PROGRAM = Program(__file__, "greedy.cl")
_UNROLL = 8
_ROUNDS = 8


def decode(device: Device, job: Fields, dtype: str, outputs: Mapping[str, Output]) -> list[Array]:
    """Picks each frame's winner, then collapses each sequence, and returns the fields of `Tokens`."""
    assert isinstance(device, OpenClDevice)
    results = {name: device.empty(*output) for name, output in outputs.items()}
    rows = job["frames"] * job["sequences"]
    # Few items a row keep the joining cheap; fewer than 8 would not fill a 32-byte sector.
    needed = ceil_div(job["classes"], _ROUNDS * _UNROLL)
    power_of_two = 1 << (needed - 1).bit_length()
    lanes = min(max(8, power_of_two), device.items)
    wants_confidence = "confidences" in results
    is_restricted = is_opencl(job["allowed"])
    job = {**job, "confidences": 0, **results, "winners": device.empty((rows,), "int32")}
    job["probabilities"] = device.empty((rows,), real_dtype(dtype)) if wants_confidence else 0
    options = ("CONFIDENCE", int(wants_confidence)), ("RESTRICTED", int(is_restricted))
    constants = *score_constants(dtype), ("LANES", lanes), ("UNROLL", _UNROLL), *options
    device.launch(PROGRAM, constants, "pick_winners", ceil_div(rows * lanes, device.items), job)
    device.launch(PROGRAM, constants, "collapse", job["sequences"], job)
    return list(results.values())
