"""Launches the sequence functions' CUDA kernel."""

from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Launch, Program
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, smaller, where
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "sequence.cu", optional="lengths pattern")
_THREADS = 256
_UNROLL = 8
_ROWS_TO_FILL_A_GPU = 4096
_TILES_A_WARP = 8
_ALIGNED = [f"{side}{part}" for side in ("source", "result") for part in ("", "_step_stride", "_sequence_stride")]


def move(steps: Steps, gpu: Gpu, job: Job) -> None:
    """Copies or fills each row of the result, as the job's mode says."""
    bits = job["row_size"] | 16
    for name in _ALIGNED:
        bits |= job[name]
    unit = bits & (0 - bits)  # the widest access to which every row is aligned
    units = job["row_size"] // unit
    rows = job["result_steps"] * job["sequences"]
    # In place, most rows need nothing, and starting blocks only for them to leave would take most of the time.
    warp_a_row = job["in_place"] * (rows > _ROWS_TO_FILL_A_GPU)
    # Short rows get a lane for each unit, which keeps a warp's accesses together.
    wanted = larger(smaller(units, WARP), where(warp_a_row, 1, ceil_div(units, _UNROLL)))
    lanes: Int = 1
    for _ in range(_THREADS.bit_length() - 1):  # doubles them up to the power of 2 that is enough
        lanes += lanes * (lanes < wanted)
    tiles = ceil_div(units, lanes * _UNROLL * where(warp_a_row, _TILES_A_WARP, 1))
    launch = Launch("move_rows", ceil_div(rows, _THREADS // lanes) * tiles, _THREADS)
    gpu.launch(steps, PROGRAM, (), job, launch, unit=unit, row_lanes=lanes, row_tiles=tiles)
