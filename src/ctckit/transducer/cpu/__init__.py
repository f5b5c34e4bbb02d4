"""Launches the transducer loss's CPU kernels."""

from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cpu.kernel import Kernel, task_elements, workers_for
from ctckit.runtime.sizes import Int, Job, block, ceil_div
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES
from ctckit.transducer.cpu.gradient import write_nodes
from ctckit.transducer.cpu.job import DURATIONS, PLANE
from ctckit.transducer.cpu.rows import read_nodes
from ctckit.transducer.cpu.sweep import sweep_nodes


def saved_parts(job: Job, dtype: str, durations: tuple[int, ...]) -> dict[str, Int]:
    """Returns the sizes in bytes of what the loss leaves for the gradient."""
    sequences = job["sequences"]
    record = FLOAT_BYTES[real_dtype(dtype)] * (DURATIONS + PLANE * len(durations))
    return {
        "records": record * sequences * ceil_div(job["columns"], LANES) * (job["frames"] + LANES - 1),
        "extents": 8 * sequences,
        "column_labels": 4 * sequences * job["columns"],
        "weights": 8 * sequences,
        "losses": 8 * sequences,
    }


class Launcher:
    """Writes the loss or its gradient into a plan."""

    def __init__(
        self, steps: Steps, job: Job, dtype: str, classes: int, durations: tuple[int, ...], modified: bool
    ) -> None:
        self.steps = steps
        self.dtype = dtype
        self.classes = classes
        # For each move, the frames that its blank takes and those that its label takes.
        if durations:
            self.moves = [(duration, duration) for duration in durations]
        else:
            self.moves = [(1, 1 if modified else 0)]
        self.job = {
            **job,
            "modified": modified,
            "duration_count": len(durations),
            "strips": ceil_div(job["columns"], LANES),
        }

    def loss(self) -> None:
        """Reads the logits into the lattice's records, and sweeps each sequence's lattice."""
        self._over_nodes(read_nodes)
        job = self.job
        real = real_dtype(self.dtype)
        longest_move = max(blank_frames for blank_frames, _ in self.moves)
        line_steps = job["frames"] + (2 * LANES + longest_move)
        sequences = job["sequences"]
        nanoseconds = sequences * job["strips"] * line_steps * 100 * len(self.moves)
        workers = workers_for(self.steps, sequences, nanoseconds)
        lines = workers * (3 + job["strips"]) * line_steps * (PLANE * FLOAT_BYTES[real])
        job = job | self.steps.scratch({"worker_lines": lines}) | {"line_steps": line_steps, "finished": block(0)}
        job["moves"] = block(*[frames for move in self.moves for frames in move])
        sweep_nodes.launch(self.steps, real, sequences, workers, job)

    def gradient(self) -> None:
        self._over_nodes(write_nodes)

    def _over_nodes(self, kernel: Kernel) -> None:
        """Launches a kernel whose tasks each have all the nodes of a run of frames."""
        frames = self.job["sequences"] * self.job["frames"]
        columns = self.job["columns"]
        task_frames = ceil_div(task_elements(self.steps, frames * columns * self.classes), columns * self.classes)
        tasks = ceil_div(frames, task_frames)
        workers = workers_for(self.steps, tasks, frames * columns * (self.classes + 20))
        kernel.launch(self.steps, self.dtype, tasks, workers, self.job | {"task_frames": task_frames})
