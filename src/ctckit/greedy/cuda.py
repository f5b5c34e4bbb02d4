"""Launches greedy decoding's CUDA kernels."""

from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Launch, Program, row_constants, row_reading
from ctckit.runtime.sizes import Job, ceil_div, larger, round_up, smaller
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "greedy.cu")
_THREADS = 256
_MOST_THREADS = 1024


def decode(steps: Steps, gpu: Gpu, job: Job, dtype: str, classes: int, confidence: bool, restricted: bool) -> None:
    """Picks each frame's best class, and then collapses each sequence's into labels."""
    rows = job["frames"] * job["sequences"]
    reading = row_reading(classes)
    job = {**job, **steps.scratch({"winners": 4 * rows, "probabilities": 8 * rows if confidence else 0})}
    kernel = "pick_winners_with_options" if restricted or confidence else "pick_winners"
    pick = Launch(kernel, ceil_div(rows * reading.group, _THREADS), _THREADS)
    threads = smaller(round_up(larger(job["frames"], 1), WARP), _MOST_THREADS)
    collapse = Launch("collapse", job["sequences"], threads, shared_bytes=8 * WARP)
    gpu.launch(steps, PROGRAM, row_constants(dtype, reading), job, pick, collapse)
