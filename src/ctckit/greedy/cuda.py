"""Launches greedy decoding's CUDA kernels."""

from typing import Any

from ctckit.runtime.arrays import Device, ceil_div, round_up
from ctckit.runtime.cuda import WARP, Launch, Program, row_constants, row_reading

PROGRAM = Program(__file__, "greedy.cu")
_THREADS = 256


def decode(device: Device, dtype: str, job: dict[str, int]) -> None:
    gpu: Any = device.gpu
    frames, sequences = job["frames"], job["sequences"]
    rows, reading = frames * sequences, row_reading(job["classes"])
    addresses, _memory = device.workspace({"winners": 4 * rows, "probabilities": 8 * rows * bool(job["confidences"])})
    kernel = "pick_winners_with_options" if job["allowed"] or job["confidences"] else "pick_winners"
    launches = [Launch(kernel, ceil_div(rows * reading[0], _THREADS), _THREADS)] if rows else []
    launches.append(Launch("collapse", sequences, min(round_up(max(frames, 1), WARP), 1024), 2 * WARP * 4))
    gpu.launch(PROGRAM, row_constants(dtype, reading), PROGRAM.pack(job | addresses), *launches)
