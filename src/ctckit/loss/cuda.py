"""Launches the loss's CUDA kernels. Every launch shape comes from array shapes alone."""

import functools
from typing import Any

from ctckit.loss.arguments import Batch
from ctckit.runtime.arrays import FLOAT_BYTES, View, address_of, carve, ceil_div, real_dtype, workspace_bytes
from ctckit.runtime.cuda import WARP, Constants, Launch, Program, row_reading

PROGRAM = Program(__file__, "loss.cu")
# A larger lattice is not kept. The backward pass then works in windows of this size, from checkpoints.
LATTICE_BYTES = 1 << 30
_ROW_THREADS = 256
_SWEEP_SHARED_BYTES = 4624
_MOST_WARPS = 8
_SCHEDULERS = 4  # of a multiprocessor: up to so many warps step without waiting for one another
_MARGIN_BYTES = 128  # for each column: the chunk of frames by which the sweep reads ahead

_UNSET = dict.fromkeys(
    """lattice emissions columns alpha_start beta_start alpha_in beta_in alpha_out beta_out strips
    sweep_blocks edges edge_stride counters losses result gradient gradient_frame_stride gradient_sequence_stride
    upstream upstream_stride posteriors""".split(),
    0,
)


@functools.cache
def constants(dtype: str, reading: tuple[int, int], merge_repeated: bool) -> Constants:
    names = "DTYPE", "GROUP", "UNROLL", "MERGE_REPEATED", "SWEEP_SHARED_BYTES"
    return tuple(zip(names, (dtype, *reading, merge_repeated, _SWEEP_SHARED_BYTES), strict=True))


def _saved_parts(frames: int, sequences: int, width: int, window: int, dtype: str) -> dict[str, int]:
    real = FLOAT_BYTES[real_dtype(dtype)]
    margin = _MARGIN_BYTES * width
    return {
        "softmax": 2 * real * sequences * frames,
        "weights": real * sequences,
        "before_lattice": margin,
        "lattice": 2 * real * sequences * window * width,
        "after_lattice": margin,
    }


def saved_bytes(frames: int, sequences: int, classes: int, width: int, dtype: str) -> int:
    parts = _saved_parts(frames, sequences, width, frames, dtype)
    return 0 if parts["lattice"] > LATTICE_BYTES else workspace_bytes(parts)


class _Run:
    """The job of one pass, and its launches."""

    def __init__(self, batch: Batch, logits: View) -> None:
        self.frames, self.sequences, self.classes = logits.shape
        self.device, self.width, self.dtype = batch.device, batch.width, logits.dtype
        self.gpu: Any = batch.device.gpu
        self.real = FLOAT_BYTES[real_dtype(logits.dtype)]
        self.group, self.unroll = reading = row_reading(self.classes)
        self.constants = constants(logits.dtype, reading, bool(batch.options.merge_repeated))
        self.job = {
            **_UNSET,
            **batch.job,
            "logits": logits.address,
            "frame_stride": logits.strides[0],
            "sequence_stride": logits.strides[1],
            "window": self.frames,
            "halves": 1,
        }

    def saved_parts(self, window: int) -> dict[str, int]:
        return _saved_parts(self.frames, self.sequences, self.width, window, self.dtype)

    def _launch(self, kernel: str, shape: Launch, **fields: int) -> None:
        self.job.update(fields)
        self.gpu.launch(PROGRAM, self.constants, kernel, shape, PROGRAM.pack(self.job))

    def read_rows(self, extra_parts: dict[str, int]) -> None:
        """Allocates what the sweeps need, and fills in the emissions."""
        warps = self.width // WARP + 1
        # A strip for each multiprocessor while there are any to spare; a hop between blocks is not free.
        spread = 2 * self.sequences * ceil_div(warps, _SCHEDULERS) <= self.gpu.multiprocessors
        strips = ceil_div(warps, _SCHEDULERS if spread else _MOST_WARPS)
        self.sweep_threads, self.sweep_blocks = WARP * ceil_div(warps, strips), 2 * self.sequences * strips
        columns, edge_stride = min(self.classes, self.width + 1), self.frames // 2 + 1
        self.state_bytes = 4 * self.real * self.sequences * (self.width + 1)
        parts = {
            "before_emissions": _MARGIN_BYTES * columns,
            "emissions": 2 * self.real * self.sequences * self.frames * columns,
            "after_emissions": _MARGIN_BYTES * columns,
            "alpha_middle": self.state_bytes,
            "beta_middle": self.state_bytes,
            "edges": 4 * self.real * self.sequences * (strips - 1) * edge_stride,
            "counters": 8,
            "losses": 8 * self.sequences,
            **extra_parts,
        }
        addresses, self.memory = self.device.workspace(parts)
        self.job.update(addresses)
        shape = Launch(
            max(ceil_div(self.frames * self.sequences * self.group, _ROW_THREADS), 1), _ROW_THREADS
        )
        self._launch("read_rows", shape, columns=columns, strips=strips, edge_stride=edge_stride)

    def sweep_outer(self, **fields: int) -> None:
        self._launch(
            "sweep_outer", Launch(self.sweep_blocks, self.sweep_threads, _SWEEP_SHARED_BYTES), **fields
        )

    def sweep_both_halves(self, occupancies: bool, scores: bool, **fields: int) -> None:
        alpha, beta = self.job["alpha_middle"], self.job["beta_middle"]
        self.sweep_outer(alpha_out=alpha, beta_out=beta, **fields)
        blocks = self.sweep_blocks * occupancies
        shape = Launch(blocks + self.sequences * scores, self.sweep_threads, _SWEEP_SHARED_BYTES)
        self._launch("sweep_inner", shape, alpha_in=alpha, beta_in=beta, sweep_blocks=blocks)

    def write_gradient(self, frames: int) -> None:
        tasks = frames * self.sequences * ceil_div(self.classes, self.group * self.unroll)
        shared = _ROW_THREADS * self.unroll * self.real
        self._launch(
            "write_gradient", Launch(ceil_div(tasks * self.group, _ROW_THREADS), _ROW_THREADS, shared)
        )


def forward(batch: Batch, logits: View, result: View, saved: View | None) -> None:
    run = _Run(batch, logits)
    if saved is None:
        run.read_rows(run.saved_parts(0))
        run.job["lattice"] = 0
    else:
        run.job.update(carve(saved.address, run.saved_parts(run.frames)))
        run.read_rows({})
    run.sweep_both_halves(occupancies=saved is not None, scores=True, result=address_of(result))


def backward(batch: Batch, logits: View, saved: View | None, output: dict[str, int]) -> None:
    run = _Run(batch, logits)
    run.job.update(output)
    if saved is None:
        _recompute_in_windows(run)
    else:
        run.job.update(carve(saved.address, run.saved_parts(run.frames)))
        run.write_gradient(run.frames)


def _recompute_in_windows(run: _Run) -> None:
    """Given alpha at its start and beta at its end, a window of frames is a small problem of the same kind."""
    frame_bytes = 2 * run.real * run.sequences * (run.width + 1)
    # Below the square root of twice the frames, checkpoints would take more room than shorter windows save.
    windows = ceil_div(run.frames, max(LATTICE_BYTES // frame_bytes, int((4 * run.frames) ** 0.5)))
    window = ceil_div(run.frames, windows)
    parts = run.saved_parts(window)
    checkpoint_bytes = 2 * frame_bytes * (windows - 1)
    run.read_rows(parts | {"alphas": checkpoint_bytes, "betas": checkpoint_bytes})
    lattice = run.job["lattice"]
    # The states at each window's start and end.
    alphas = [0, *(run.job["alphas"] + index * run.state_bytes for index in range(windows - 1))]
    betas = [*(run.job["betas"] + index * run.state_bytes for index in range(windows - 1)), 0]
    if windows > 1:
        run.sweep_both_halves(occupancies=False, scores=True, lattice=0)
    for index, mirror in zip(range(windows - 1), range(windows - 1, 0, -1), strict=True):
        run.job.update(alpha_start=index * window, alpha_in=alphas[index], alpha_out=alphas[index + 1])
        run.job.update(beta_start=mirror * window, beta_in=betas[mirror], beta_out=betas[mirror - 1])
        run.sweep_outer(window=window, halves=0)
    run.job.update(lattice=lattice, window=window, halves=1)
    for index, start in enumerate(range(0, run.frames, window)):
        run.job.update(alpha_start=start, beta_start=start, alpha_in=alphas[index], beta_in=betas[index])
        run.sweep_both_halves(occupancies=True, scores=windows == 1)
        run.write_gradient(min(window, run.frames - start))
