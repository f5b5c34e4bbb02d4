"""Launches the loss's CUDA kernels. Every launch shape comes from array shapes alone."""

from ctckit.lattice.reduction import OUTCOME_BYTES
from ctckit.loss.options import Options
from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program, RowReading, row_constants
from ctckit.runtime.sizes import Int, Job, carve, ceil_div, larger, root, smaller, where
from ctckit.runtime.steps import Steps

_OF_THE_SWEEPS = "emissions alpha_out beta_out edges counters losses result"
_OF_WINDOWS = "alpha_start alpha_in beta_start beta_in"
_OF_THE_GRADIENT = "gradient gradient_frame_stride gradient_sequence_stride posteriors upstream upstream_stride"
PROGRAM = Program(__file__, "loss.cu", optional=f"{_OF_THE_SWEEPS} {_OF_WINDOWS} {_OF_THE_GRADIENT}")
# A larger lattice is not kept. The backward pass then works in windows of this size, from checkpoints.
LATTICE_BYTES = 1 << 30
_ROW_THREADS = 256
_SWEEP_SHARED_BYTES = 4624
_MOST_WARPS = 8
_SCHEDULERS = 4  # of a multiprocessor: up to so many warps step without waiting for one another
_MARGIN_BYTES = 128  # for each column: the chunk of frames by which the sweep reads ahead
_VALUE_BYTES = {dtype: 2 * FLOAT_BYTES[real_dtype(dtype)] for dtype in FLOAT_BYTES}


def constants(dtype: str, reading: RowReading, options: Options) -> Constants:
    own = (
        ("MERGE_REPEATED", options.merge_repeated),
        ("DELAYED", options.delay_penalty != 0),
        ("SWEEP_SHARED_BYTES", _SWEEP_SHARED_BYTES),
    )
    return row_constants(dtype, reading) + own


def lattice_bytes(job: Job, window: Int, dtype: str) -> Int:
    return _VALUE_BYTES[dtype] * job["sequences"] * window * job["width"]


def saved_parts(job: Job, dtype: str) -> dict[str, Int]:
    """Returns the bytes of each thing that the forward pass keeps for the backward pass."""
    return {
        "softmax": _VALUE_BYTES[dtype] * job["sequences"] * job["frames"],
        "outcomes": OUTCOME_BYTES * job["sequences"],
        "before_lattice": _MARGIN_BYTES * job["width"],
        "lattice": lattice_bytes(job, job["frames"], dtype),
        "after_lattice": _MARGIN_BYTES * job["width"],
    }


class Launcher:
    """Writes the forward or the backward pass into a plan."""

    def __init__(self, steps: Steps, gpu: Gpu, job: Job, dtype: str, reading: RowReading, options: Options) -> None:
        frames = job["frames"]
        sequences = job["sequences"]
        classes = job["classes"]
        value = _VALUE_BYTES[dtype]
        group, unroll = reading
        self.steps = steps
        self.gpu = gpu
        self.dtype = dtype
        self.constants = constants(dtype, reading, options)
        warps = job["width"] // WARP + 1
        # Short strips while there are multiprocessors to spare; a hop between blocks is not free.
        crowded = 2 * sequences * ceil_div(warps, _SCHEDULERS) > gpu.multiprocessors
        strips = ceil_div(warps, where(crowded, _MOST_WARPS, _SCHEDULERS))
        columns = smaller(classes, job["width"] + 1)
        edge_stride = frames // 2 + 1
        self.state_bytes = 2 * value * sequences * (job["width"] + 1)
        self.saved = saved_parts(job, dtype)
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
        sweeps = 2 * sequences * strips
        threads = WARP * ceil_div(warps, strips)
        self.job = {**job, "window": frames, "halves": 1, "sweep_blocks": sweeps}
        self.job |= {"columns": columns, "strips": strips, "edge_stride": edge_stride}
        self.rows = Launch("read_rows", larger(ceil_div(frames * sequences * group, _ROW_THREADS), 1), _ROW_THREADS)
        self.outer = Launch("sweep_outer", sweeps, threads, _SWEEP_SHARED_BYTES)
        self.inner = Launch("sweep_inner", sweeps, threads, _SWEEP_SHARED_BYTES)
        self._frame_threads = sequences * ceil_div(classes, group * unroll) * group
        self._totals_bytes = _ROW_THREADS * unroll * value // 2

    def forward(self, saves: bool) -> None:
        if saves:
            self.job |= self.steps.scratch(self.scratch) | carve(self.job["saved"], self.saved)
            inner_and_score = self.inner._replace(blocks=self.inner.blocks + self.job["sequences"])
            self._launch(self.rows, self.outer, inner_and_score)
        else:
            self.job |= self.steps.scratch(self.scratch | self.saved | {"lattice": 0})
            self._score()

    def backward(self, saved: bool) -> None:
        if saved:
            self.job |= carve(self.job["saved"], self.saved)
            self._launch(self._gradient(self.job["frames"]))
        else:
            self._recompute_in_windows()

    def _launch(self, *launches: Launch, **fields: Int) -> None:
        self.gpu.launch(self.steps, PROGRAM, self.constants, self.job, *launches, **fields)

    def _score(self) -> None:
        """Computes the losses alone, with no lattice."""
        score_alone = self.inner._replace(blocks=self.job["sequences"])
        self._launch(self.rows, self.outer, score_alone, lattice=0, sweep_blocks=0)

    def _gradient(self, frames: Int) -> Launch:
        blocks = ceil_div(frames * self._frame_threads, _ROW_THREADS)
        return Launch("write_gradient", blocks, _ROW_THREADS, self._totals_bytes)

    def _recompute_in_windows(self) -> None:
        """Computes the gradient a window of frames at a time.

        Given alpha at its start and beta at its end, a window is a small problem of the same kind.
        """
        job = self.job
        frames = larger(self.job["frames"], 1)
        state = self.state_bytes
        # Below twice the square root of the frames, checkpoints would take more room than shorter windows save.
        windows = ceil_div(frames, larger(2 * LATTICE_BYTES // larger(state, 1), 2 * root(frames, 2)))
        window = ceil_div(frames, windows)
        last = windows - 1
        parts = {"lattice": lattice_bytes(job, window, self.dtype), "alphas": last * state, "betas": last * state}
        job |= self.steps.scratch(self.scratch | self.saved | parts)

        def alpha(index: Int) -> Int:
            """Returns where a window starts from; null for the first."""
            return (index > 0) * (job["alphas"] + (index - 1) * state)

        def beta(index: Int) -> Int:
            """Returns where a window ends; null for the last."""
            return (index < last) * (job["betas"] + index * state)

        self._score()
        job["window"] = window
        with self.steps.repeat(last) as index:
            mirror = last - index
            forwards = {"alpha_start": index * window, "alpha_in": alpha(index), "alpha_out": alpha(index + 1)}
            backwards = {"beta_start": mirror * window, "beta_in": beta(mirror), "beta_out": beta(mirror - 1)}
            self._launch(self.outer, halves=0, lattice=0, **forwards, **backwards)
        with self.steps.repeat(ceil_div(frames, window)) as index:
            start = index * window
            ends = {"alpha_start": start, "beta_start": start, "alpha_in": alpha(index), "beta_in": beta(index)}
            self._launch(self.outer, self.inner, self._gradient(smaller(window, frames - start)), **ends)
