"""Launches greedy decoding's CUDA kernels."""

from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Launch, Program, row_constants, row_reading
from ctckit.runtime.sizes import Job, ceil_div, larger, round_up, smaller
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "greedy.cu")
_THREADS = 256


def decode(steps: Steps, gpu: Gpu, job: Job, dtype: str, classes: int, confidence: bool, restricted: bool) -> None:
    rows = job["frames"] * job["sequences"]
    reading = row_reading(classes)
    job = {**job, **steps.scratch({"winners": 4 * rows, "probabilities": 8 * rows if confidence else 0})}
    kernel = "pick_winners_with_options" if restricted or confidence else "pick_winners"
    pick = Launch(kernel, ceil_div(rows * reading[0], _THREADS), _THREADS)
    collapse = Launch("collapse", job["sequences"], smaller(round_up(larger(job["frames"], 1), WARP), 1024), 8 * WARP)
    gpu.launch(steps, PROGRAM, row_constants(dtype, reading), job, pick, collapse)
