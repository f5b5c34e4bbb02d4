"""The sequence functions on the CPU: a task copies or fills a run of the result's rows, in memory order."""

from typing import NamedTuple

from ctckit.runtime import huge_pages
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Bytes, Int64s, Kernel, inline, workers_for
from ctckit.runtime.cpu.memory import as_words, copy, is_null, splat, store
from ctckit.runtime.sizes import Job, ceil_div
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES
from ctckit.sequence.modes import LAST, MASK, REVERSE

_BYTES_A_TASK = 1 << 21  # a huge page, so that two threads seldom fault on the same one


class Rows(NamedTuple):
    """The source and the result as rows of bytes, and how one becomes the other."""

    source: Bytes
    source_step_stride: int
    source_sequence_stride: int
    result: Bytes
    result_step_stride: int
    result_sequence_stride: int
    steps: int
    result_steps: int
    sequences: int
    row_size: int
    lengths: Int64s
    mode: int
    in_place: int
    pattern: int
    task_rows: int


@inline
def _source_step(mode: int, step: int, length: int) -> int:
    """Returns the step that a row comes from; -1 for the fill value."""
    if mode == MASK:
        return step if step < length else -1
    if mode == REVERSE:
        return length - 1 - step if step < length else step
    if mode == LAST:
        return length - 1
    return 0 if step == length - 1 else -1


@inline
def _fill(row: Pointer, size: int, pattern: int) -> None:
    """Fills `size` bytes with the eight bytes of `pattern`, repeated."""
    words = as_words(row)
    whole = size // (8 * LANES) * LANES
    for word in range(0, whole, LANES):
        store(words + word, splat(words, pattern))
    for byte in range(8 * whole, size):
        row[byte] = pattern >> (8 * (byte & 7))


@Kernel
def move_rows(job: Rows, task: int, worker: int) -> None:
    """Writes `task_rows` rows of the result."""
    batch_major = job.result_step_stride < job.result_sequence_stride
    inner_count = job.result_steps if batch_major else job.sequences
    first = task * job.task_rows
    outer = first // inner_count
    inner = first % inner_count
    for _ in range(min(job.task_rows, job.result_steps * job.sequences - first)):
        sequence, step = (outer, inner) if batch_major else (inner, outer)
        row = job.result + (step * job.result_step_stride + sequence * job.result_sequence_stride)
        length = job.steps if is_null(job.lengths) else job.lengths[sequence]
        origin = _source_step(job.mode, step, length)
        if origin < 0:
            _fill(row, job.row_size, job.pattern)
        elif not job.in_place:
            offset = origin * job.source_step_stride + sequence * job.source_sequence_stride
            copy(row, job.source + offset, job.row_size)
        inner += 1
        if inner >= inner_count:
            outer += 1
            inner = 0


def move(steps: Steps, job: Job) -> None:
    """Writes the move into a plan."""
    rows = job["result_steps"] * job["sequences"]
    size = job["row_size"]
    task_rows = ceil_div(_BYTES_A_TASK, size + 64)
    tasks = ceil_div(rows, task_rows)
    workers = workers_for(steps, tasks, rows * (size // 10 + 5))
    huge_pages.ask_for(steps, job["result"], rows * size * (1 - job["in_place"]))
    move_rows.launch(steps, "uint8", tasks, workers, {**job, "task_rows": task_rows})
