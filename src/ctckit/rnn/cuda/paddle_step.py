"""Launches one fused step of Paddle's cell on a GPU."""

from ctckit.rnn.layer import Activations
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Job, ceil_div
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "paddle_step.cu")
_THREADS = 256
_SUM_THREADS = 1024


def constants(dtype: str, activations: Activations) -> Constants:
    return (
        ("DTYPE", dtype),
        ("GATE", activations.gate),
        ("CANDIDATE", activations.candidate),
        ("STATE", activations.state),
    )


def step(steps: Steps, gpu: Gpu, job: Job, dtype: str, activations: Activations, backward: bool) -> None:
    cells = Launch("backward" if backward else "forward", ceil_div(job["rows"] * job["units"], _THREADS), _THREADS)
    sum_blocks = job["sums"] * 3 * ceil_div(job["units"], WARP)  # none unless the peepholes' gradients are wanted
    sums = Launch("add_to_peepholes", sum_blocks, _SUM_THREADS, 8 * _SUM_THREADS)
    gpu.launch(steps, PROGRAM, constants(dtype, activations), job, cells, sums)
