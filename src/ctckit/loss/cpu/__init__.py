"""Launches the loss's CPU kernels."""

from ctckit.loss.cpu.gradient import write_gradient
from ctckit.loss.cpu.sweep import sweep
from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cpu.kernel import task_elements, workers_for
from ctckit.runtime.sizes import Int, Job, block, carve, ceil_div, larger, root, round_up, smaller, where
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

# A lattice up to this size is kept whole. A larger one costs more in page faults and cache misses than
# recomputing it in segments does.
WHOLE_LATTICE_BYTES = 4 << 20
SEGMENT_BYTES = 256 << 10


def _column_stride(job: Job) -> Int:
    """Returns room for a column for each class that a target may use, the blank included."""
    return round_up(smaller(job["classes"], job["width"] + 1), LANES)


def saved_parts(job: Job, dtype: str) -> dict[str, Int]:
    """Returns the sizes in bytes of what the sweep leaves for the gradient."""
    sequences = job["sequences"]
    columns = _column_stride(job)
    real = FLOAT_BYTES[real_dtype(dtype)]
    return {
        "weights": 8 * sequences,
        "column_counts": 4 * sequences,
        "column_classes": 4 * sequences * columns,
        "softmax": 2 * real * sequences * job["frames"],
        "occupancy": real * sequences * job["frames"] * columns,
    }


def forward(steps: Steps, job: Job, dtype: str, saves: bool) -> None:
    """Writes the loss into a plan. With `saves`, it also leaves what the gradient needs."""
    parts = saved_parts(job, dtype)
    if saves:
        kept = carve(job["saved"], parts)
    else:
        kept = steps.scratch(parts | {"occupancy": 0})
        kept["occupancy"] = 0  # a null address, so the sweep stops at the loss
    _sweep(steps, {**job, **kept}, dtype, for_gradient=saves)


def _sweep(steps: Steps, job: Job, dtype: str, for_gradient: bool) -> None:
    """Chooses the length of a segment, takes each worker's scratch memory, and launches the sweep."""
    frames = job["frames"]
    sequences = job["sequences"]
    classes = job["classes"]
    real = FLOAT_BYTES[real_dtype(dtype)]
    pairs = round_up(job["width"] + 1, LANES)
    columns = _column_stride(job)

    segment: Int = 1
    checkpoints: Int = 0
    if for_gradient:
        frame_bytes = 2 * (pairs + columns) * real
        part = larger(SEGMENT_BYTES // frame_bytes, root(frames, 2))
        segment = where(frames * frame_bytes > WHOLE_LATTICE_BYTES, part, larger(frames, 1))
        checkpoints = frames // segment

    workers = workers_for(steps, sequences, nanoseconds=frames * sequences * (classes // 2 + 2 * pairs + 20))
    integers = round_up(2 * pairs + classes, 32)
    rows = 6 + segment + 2 * checkpoints  # two each for the delays, and for the states forwards and backwards
    reals = round_up(2 * pairs * rows + 2 * columns * segment, 32)
    parts = {"losses": 8 * sequences, "worker_integers": 4 * workers * integers, "worker_reals": real * workers * reals}
    job = {**job, **steps.scratch(parts), "worker_integers_stride": integers, "worker_reals_stride": reals}
    job |= {"column_stride": columns, "pair_stride": pairs, "segment_frames": segment, "finished": block(0)}
    sweep.launch(steps, dtype, sequences, workers, job)


def backward(steps: Steps, job: Job, dtype: str, saved: bool) -> None:
    """Writes the gradient into a plan. If the forward pass has not `saved` its results, the sweep runs again."""
    parts = saved_parts(job, dtype)
    rows = job["frames"] * job["sequences"]
    classes = job["classes"]
    kept = carve(job["saved"], parts) if saved else steps.scratch(parts)
    job = {**job, **kept}
    if not saved:
        _sweep(steps, job | {"result": 0}, dtype, for_gradient=True)
    task_frames = ceil_div(task_elements(steps, rows * classes), classes)
    stride = round_up(classes, 32) + 32
    tasks = ceil_div(rows, task_frames)
    workers = workers_for(steps, tasks, rows * (classes + 20))
    job |= steps.scratch({"worker_reals": workers * stride * FLOAT_BYTES[real_dtype(dtype)]})
    job |= {"column_stride": _column_stride(job), "task_frames": task_frames, "worker_reals_stride": stride}
    write_gradient.launch(steps, dtype, tasks, workers, job)
