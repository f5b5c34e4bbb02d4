"""Launches the loss's CUDA kernels. Every launch shape comes from array shapes alone."""

import functools
import math
from typing import Any

from ctckit.loss.arguments import Batch
from ctckit.runtime.arrays import FLOAT_BYTES, View, carve, ceil_div, real_dtype, workspace_bytes
from ctckit.runtime.cuda import WARP, Constants, Launch, Program, row_constants, row_reading

PROGRAM = Program(__file__, "loss.cu")
# A larger lattice is not kept. The backward pass then works in windows of this size, from checkpoints.
LATTICE_BYTES = 1 << 30
_ROW_THREADS = 256
_SWEEP_SHARED_BYTES = 4624
_MOST_WARPS = 8
_SCHEDULERS = 4  # of a multiprocessor: up to so many warps step without waiting for one another
_MARGIN_BYTES = 128  # for each column: the chunk of frames by which the sweep reads ahead


def constants(dtype: str, reading: tuple[int, int], merge_repeated: bool) -> Constants:
    return (
        *row_constants(dtype, reading),
        ("MERGE_REPEATED", merge_repeated),
        ("SWEEP_SHARED_BYTES", _SWEEP_SHARED_BYTES),
    )


def _saved_parts(frames: int, sequences: int, width: int, window: int, dtype: str) -> dict[str, int]:
    value = 2 * FLOAT_BYTES[real_dtype(dtype)]
    return {
        "softmax": value * sequences * frames,
        "outcomes": 2 * value * sequences,
        "before_lattice": _MARGIN_BYTES * width,
        "lattice": value * sequences * window * width,
        "after_lattice": _MARGIN_BYTES * width,
    }


def saved_bytes(frames: int, sequences: int, classes: int, width: int, dtype: str) -> int:
    parts = _saved_parts(frames, sequences, width, frames, dtype)
    return 0 if parts["lattice"] > LATTICE_BYTES else workspace_bytes(parts)


class _Plan:
    """All that follows from the shapes: the workspaces' layouts and the launches."""

    def __init__(self, multiprocessors: int, shape: tuple[int, ...], width: int, dtype: str, merge: bool) -> None:
        frames, sequences, classes = shape
        value = 2 * FLOAT_BYTES[real_dtype(dtype)]
        group, unroll = reading = row_reading(classes)
        self.constants = constants(dtype, reading, merge)
        warps = width // WARP + 1
        # Short strips while there are multiprocessors to spare; a hop between blocks is not free.
        spread = 2 * sequences * ceil_div(warps, _SCHEDULERS) <= multiprocessors
        strips = ceil_div(warps, _SCHEDULERS if spread else _MOST_WARPS)
        columns, edge_stride = min(classes, width + 1), frames // 2 + 1
        self.state_bytes = 2 * value * sequences * (width + 1)
        self.saved = _saved_parts(frames, sequences, width, frames, dtype)
        self.scratch = {
            "before_emissions": _MARGIN_BYTES * columns,
            "emissions": value * sequences * frames * columns,
            "after_emissions": _MARGIN_BYTES * columns,
            "alpha_out": self.state_bytes,
            "beta_out": self.state_bytes,
            "edges": 2 * value * sequences * (strips - 1) * edge_stride,
            "counters": 8,
            "losses": 8 * sequences,
        }
        self.scratch_bytes = workspace_bytes(self.scratch)
        sweeps, threads = 2 * sequences * strips, WARP * ceil_div(warps, strips)
        self.job = PROGRAM.blank_job | {"window": frames, "halves": 1, "sweep_blocks": sweeps}
        self.job |= {"columns": columns, "strips": strips, "edge_stride": edge_stride}
        self.rows = Launch("read_rows", max(ceil_div(frames * sequences * group, _ROW_THREADS), 1), _ROW_THREADS)
        self.outer = Launch("sweep_outer", sweeps, threads, _SWEEP_SHARED_BYTES)
        self.inner = Launch("sweep_inner", sweeps + sequences, threads, _SWEEP_SHARED_BYTES)
        self.score = Launch("sweep_inner", sequences, threads, _SWEEP_SHARED_BYTES)
        self._frame_threads = sequences * ceil_div(classes, group * unroll) * group
        self._totals_bytes = _ROW_THREADS * unroll * value // 2

    def gradient(self, frames: int) -> Launch:
        blocks = ceil_div(frames * self._frame_threads, _ROW_THREADS)
        return Launch("write_gradient", blocks, _ROW_THREADS, self._totals_bytes)


_plan = functools.lru_cache(maxsize=2048)(_Plan)


def _begin(batch: Batch, logits: View) -> tuple[Any, _Plan, dict[str, int]]:
    gpu: Any = batch.device.gpu
    plan = _plan(gpu.multiprocessors, logits.shape, batch.width, logits.dtype, batch.job["merge_repeated"])
    job = plan.job | batch.job
    job["logits"], (job["frame_stride"], job["sequence_stride"], _) = logits.address, logits.strides
    return gpu, plan, job


def forward(batch: Batch, logits: View, result: int, saved: int) -> None:
    gpu, plan, job = _begin(batch, logits)
    job["result"] = result
    if saved:
        memory = batch.device.scratch(plan.scratch_bytes)
        job |= carve(memory.address, plan.scratch) | carve(saved, plan.saved)
    else:
        addresses, memory = batch.device.workspace(plan.scratch | plan.saved | {"lattice": 0})
        job |= addresses | {"lattice": 0, "sweep_blocks": 0}
    gpu.launch(PROGRAM, plan.constants, PROGRAM.pack(job), plan.rows, plan.outer, plan.inner if saved else plan.score)


def backward(batch: Batch, logits: View, saved: int, output: dict[str, int]) -> None:
    gpu, plan, job = _begin(batch, logits)
    job |= output
    if saved:
        job |= carve(saved, plan.saved)
        gpu.launch(PROGRAM, plan.constants, PROGRAM.pack(job), plan.gradient(logits.shape[0]))
    else:
        _recompute_in_windows(batch, logits, plan, job)


def _recompute_in_windows(batch: Batch, logits: View, plan: _Plan, job: dict[str, int]) -> None:
    """Given alpha at its start and beta at its end, a window of frames is a small problem of the same kind."""
    gpu: Any = batch.device.gpu
    frames, sequences, _ = logits.shape

    def launch(*launches: Launch, **fields: int) -> None:
        gpu.launch(PROGRAM, plan.constants, PROGRAM.pack(job | fields), *launches)

    # Below twice the square root of the frames, checkpoints would take more room than shorter windows save.
    windows = ceil_div(frames, max(2 * LATTICE_BYTES // plan.state_bytes, 2 * math.isqrt(frames)))
    window, checkpoints = ceil_div(frames, windows), (windows - 1) * plan.state_bytes
    parts = _saved_parts(frames, sequences, batch.width, window, logits.dtype)
    addresses, _memory = batch.device.workspace(plan.scratch | parts | {"alphas": checkpoints, "betas": checkpoints})
    job |= addresses
    # The states at each window's start and end.
    alphas = [0, *range(job["alphas"], job["alphas"] + checkpoints, plan.state_bytes)]
    betas = [*range(job["betas"], job["betas"] + checkpoints, plan.state_bytes), 0]
    launch(plan.rows, plan.outer, plan.score, lattice=0, sweep_blocks=0)
    job["window"] = window
    for index, mirror in zip(range(windows - 1), range(windows - 1, 0, -1), strict=True):
        alpha = {"alpha_start": index * window, "alpha_in": alphas[index], "alpha_out": alphas[index + 1]}
        beta = {"beta_start": mirror * window, "beta_in": betas[mirror], "beta_out": betas[mirror - 1]}
        launch(plan.outer, halves=0, lattice=0, **alpha, **beta)
    for index, start in enumerate(range(0, frames, window)):
        ends = {"alpha_start": start, "beta_start": start, "alpha_in": alphas[index], "beta_in": betas[index]}
        launch(
            plan.outer,
            plan.inner._replace(blocks=plan.outer.blocks),
            plan.gradient(min(window, frames - start)),
            **ends,
        )
