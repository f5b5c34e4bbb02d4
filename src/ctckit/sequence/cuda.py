"""Launches the sequence functions' CUDA kernel."""

import math
from typing import Any

from ctckit.runtime.arrays import Device, ceil_div
from ctckit.runtime.cuda import WARP, Launch, Program

PROGRAM = Program(__file__, "sequence.cu")
UNITS = {1: "char", 2: "short", 4: "int", 8: "uint2", 16: "uint4"}
_THREADS, _UNROLL = 256, 8
_ALIGNED = [f"{side}{part}" for side in ("source", "result") for part in ("", "_step_stride", "_sequence_stride")]


def move(device: Device, job: dict[str, int]) -> None:
    gpu: Any = device.gpu
    unit = math.gcd(16, job["row_size"], *[job[name] for name in _ALIGNED])
    units = job["row_size"] // unit
    # Short rows get a lane for each unit, which keeps a warp's accesses together.
    wanted = max(min(units, WARP), min(ceil_div(units, _UNROLL), _THREADS))
    lanes = 1 << (wanted - 1).bit_length()
    tiles = ceil_div(units, lanes * _UNROLL)
    blocks = ceil_div(job["result_steps"] * job["sequences"], _THREADS // lanes) * tiles
    packed = PROGRAM.pack(job | {"row_lanes": lanes, "row_tiles": tiles})
    gpu.launch(PROGRAM, (("UNIT", UNITS[unit]),), packed, Launch("move_rows", blocks, _THREADS))
