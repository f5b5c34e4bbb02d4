"""Launches greedy decoding's OpenCL kernels."""

from typing import Any

from ctckit.runtime.arrays import ceil_div, real_dtype
from ctckit.runtime.opencl import Program, score_constants

PROGRAM = Program(__file__, "greedy.cl")
_UNROLL, _ROUNDS = 8, 8


def decode(device: Any, dtype: str, job: dict[str, Any]) -> None:
    rows = job["frames"] * job["sequences"]
    # Few items a row keep the joining cheap; fewer than 8 would not fill a 32-byte sector.
    lanes = min(max(8, 1 << (ceil_div(job["classes"], _ROUNDS * _UNROLL) - 1).bit_length()), device.items)
    wants_confidence, is_restricted = (not isinstance(job[name], int) for name in ("confidences", "allowed"))
    job = job | {
        "winners": device.empty((rows,), "int32"),
        "probabilities": device.empty((rows,), real_dtype(dtype)) if wants_confidence else 0,
    }
    options = ("CONFIDENCE", int(wants_confidence)), ("RESTRICTED", int(is_restricted))
    constants = *score_constants(dtype), ("LANES", lanes), ("UNROLL", _UNROLL), *options
    device.launch(PROGRAM, constants, "pick_winners", ceil_div(rows * lanes, device.items), job)
    device.launch(PROGRAM, constants, "collapse", job["sequences"], job)
