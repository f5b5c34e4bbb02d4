"""Launches the transducer loss's CUDA kernels."""

from ctckit.lattice.reduction import OUTCOME_BYTES
from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program, RowReading, row_constants, row_reading
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, round_up, smaller
from ctckit.runtime.steps import Steps
from ctckit.transducer.options import HIGHEST_LOG_PROBABILITY, NEGLIGIBLE_FLOAT32, NEGLIGIBLE_FLOAT64

_OF_THE_LOSS = "input_lengths target_lengths labels label_starts label_stride label_count width result"
_OF_THE_GRADIENT = "gradient gradient_stride duration_gradient duration_gradient_stride upstream upstream_stride"
_OF_DURATIONS = "duration_scores duration_sequence_stride duration_frame_stride duration_column_stride"
PROGRAM = Program(__file__, "transducer.cu", optional=f"{_OF_THE_LOSS} {_OF_THE_GRADIENT} {_OF_DURATIONS}")
_THREADS = 256  # of every kernel, at most
_SWEEP_SHARED_BYTES = 2 * _THREADS * 16 + 32
_MOST_LOADS = 36  # that a lane has in flight


def _reading(classes: int) -> RowReading:
    """Returns how a node's row is read.

    Long rows are cut into equal parts, as 2^n tokens and a blank would else leave a part with one class.
    """
    if classes <= 32:
        return RowReading(group=4, unroll=8)  # few lanes, as each repeats the work on its node's arcs
    if classes <= 256:
        return row_reading(classes)
    parts = ceil_div(classes, WARP * _MOST_LOADS)
    return RowReading(group=WARP, unroll=ceil_div(classes, WARP * parts))


def constants(dtype: str, classes: int, durations: tuple[int, ...], modified: bool) -> Constants:
    own = {
        "MODIFIED": modified,
        "DURATION_COUNT": len(durations),
        "DURATION_OF_K": "".join(f"k=={k}?{duration}:" for k, duration in enumerate(durations)) + "0",
        "LONGEST": max(durations, default=1),
        "NEGLIGIBLE": NEGLIGIBLE_FLOAT64 if dtype == "float64" else NEGLIGIBLE_FLOAT32,
        "HIGHEST_LOG_PROBABILITY": HIGHEST_LOG_PROBABILITY,
        "SWEEP_SHARED_BYTES": _SWEEP_SHARED_BYTES,
    }
    return *row_constants(dtype, _reading(classes)), *own.items()


def saved_parts(job: Job, dtype: str, durations: tuple[int, ...]) -> dict[str, Int]:
    """Returns the bytes of each thing that the loss keeps for its gradient."""
    sequences = job["sequences"]
    value = 2 * FLOAT_BYTES[real_dtype(dtype)]
    plane = value * sequences * job["frames"] * job["columns"]
    parts = {"softmax": plane, "arcs": (2 + len(durations)) * plane, "alpha": plane, "beta": plane}
    parts |= {"edges": 2 * value * sequences * job["frames"], "column_labels": 4 * sequences * job["columns"]}
    return parts | {"outcomes": OUTCOME_BYTES * sequences, "losses": 8 * sequences, "counters": 8}


class Launcher:
    """Writes the loss or its gradient into a plan."""

    def __init__(
        self, steps: Steps, gpu: Gpu, job: Job, dtype: str, classes: int, durations: tuple[int, ...], modified: bool
    ) -> None:
        self.steps = steps
        self.gpu = gpu
        self.job = job
        self.constants = constants(dtype, classes, durations, modified)
        self.group = _reading(classes).group

    def loss(self) -> None:
        self._launch(self._over_nodes("read_rows"))
        threads = smaller(round_up(self.job["width"] + 1, WARP), _THREADS)
        self._launch(Launch("sweep", 2 * self.job["sequences"], threads, _SWEEP_SHARED_BYTES))

    def gradient(self) -> None:
        self._launch(self._over_nodes("write_gradient"))

    def _over_nodes(self, kernel: str) -> Launch:
        nodes = self.job["sequences"] * self.job["frames"] * self.job["columns"]
        return Launch(kernel, larger(ceil_div(nodes * self.group, _THREADS), 1), _THREADS)

    def _launch(self, launch: Launch) -> None:
        self.gpu.launch(self.steps, PROGRAM, self.constants, self.job, launch)
