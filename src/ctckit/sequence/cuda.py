"""Launches the sequence functions' CUDA kernel."""

import math
from typing import Any

from ctckit.runtime.arrays import Device, ceil_div
from ctckit.runtime.cuda import WARP, Launch, Program

PROGRAM = Program(__file__, "sequence.cu")
UNITS = {1: "char", 2: "short", 4: "int", 8: "uint2", 16: "uint4"}
_THREADS, _UNROLL = 256, 8
_ROWS_TO_FILL_A_GPU, _TILES_A_WARP = 4096, 8
_ALIGNED = [f"{side}{part}" for side in ("source", "result") for part in ("", "_step_stride", "_sequence_stride")]


def move(device: Device, job: dict[str, int]) -> None:
    gpu: Any = device.gpu
    unit = math.gcd(16, job["row_size"], *[job[name] for name in _ALIGNED])
    units = job["row_size"] // unit
    rows = job["result_steps"] * job["sequences"]
    # In place, most rows need nothing, and starting blocks only for them to leave would take most of the time.
    warp_a_row = job["in_place"] and rows >= _ROWS_TO_FILL_A_GPU
    # Short rows get a lane for each unit, which keeps a warp's accesses together.
    wanted = max(min(units, WARP), 1 if warp_a_row else min(ceil_div(units, _UNROLL), _THREADS))
    lanes = 1 << (wanted - 1).bit_length()
    tiles = ceil_div(units, lanes * _UNROLL * (_TILES_A_WARP if warp_a_row else 1))
    blocks = ceil_div(rows, _THREADS // lanes) * tiles
    packed = PROGRAM.pack(job | {"row_lanes": lanes, "row_tiles": tiles})
    gpu.launch(PROGRAM, (("UNIT", UNITS[unit]),), packed, Launch("move_rows", blocks, _THREADS))
