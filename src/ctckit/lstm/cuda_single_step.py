"""Launches one fused step of Paddle's cell on a GPU."""

from typing import Any

from ctckit.runtime.arrays import Device, ceil_div
from ctckit.runtime.cuda import WARP, Constants, Launch, Program

PROGRAM = Program(__file__, "single_step.cu")
_THREADS, _SUM_THREADS = 256, 1024


def constants(dtype: str, gate: int, candidate: int, state: int) -> Constants:
    return ("DTYPE", dtype), ("GATE", gate), ("CANDIDATE", candidate), ("STATE", state)


def run(device: Device, dtype: str, job: dict[str, int], backward: bool, sums: bool) -> None:
    gpu: Any = device.gpu
    blocks = ceil_div(job["rows"] * job["units"], _THREADS)
    launches = [Launch("backward" if backward else "forward", blocks, _THREADS)]
    launches += [Launch("add_to_peepholes", 3 * ceil_div(job["units"], WARP), _SUM_THREADS, 8 * _SUM_THREADS)] * sums
    gpu.launch(PROGRAM, constants(dtype, job["gate"], job["candidate"], job["state"]), PROGRAM.pack(job), *launches)
