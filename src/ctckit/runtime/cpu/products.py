"""Matrix products on the CPU as steps of a plan. The right operand is packed first, so that it can serve several."""

from typing import NamedTuple

from ctckit.runtime import target
from ctckit.runtime.arrays import FLOAT_BYTES, Matrix, real_dtype
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu import amx, gemm, memory, pairs
from ctckit.runtime.cpu.gemm import PANEL
from ctckit.runtime.cpu.kernel import Bytes, Int32s, Kernel, Reals, Scores, inline, workers_for
from ctckit.runtime.cpu.memory import load_first, store
from ctckit.runtime.sizes import Int, ceil_div, round_up
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_TASK_ROWS, _TASK_PANELS = 96, 256 // PANEL  # both operands of a task then stay in the second-level cache
_AMX_DEPTH = 16 * amx.SIDE  # in words, so that a block's left operand stays in the first-level cache
_MULTIPLICATIONS_A_NANOSECOND = 4 * LANES
_CLEARED_BYTES = 1 << 20  # by a task


class Packing(NamedTuple):
    source: Scores
    depth_stride: int
    column_stride: int
    depth: int
    columns: int
    packed: Reals


@Kernel
def pack_panel(job: Packing, panel: int, worker: int) -> None:
    packed = job.packed + panel * job.depth * PANEL
    count = min(job.columns - panel * PANEL, PANEL)
    source = job.source + panel * PANEL * job.column_stride
    for k in range(job.depth):
        if job.column_stride == 1:
            for first in range(0, PANEL, LANES):
                store(
                    packed + (k * PANEL + first), load_first(source + (k * job.depth_stride + first), count - first, 0)
                )
        else:
            for column in range(PANEL):
                packed[k * PANEL + column] = source[k + column * job.column_stride] if column < count else 0


class Result(NamedTuple):
    result: Reals
    result_stride: int
    rows: int
    panels: int
    depth: int
    adds: int


class Product(NamedTuple):
    whole: Result
    left: Reals
    row_stride: int
    depth_stride: int
    packed: Reals


class PairedProduct(NamedTuple):
    whole: Result
    left: Int32s
    packed: Int32s
    uses_amx: int


@inline
def _begin_block(job: Result, task: int) -> tuple[Pointer, int, int, int, int]:
    """Clears a task's block unless it is added to. Returns it, its first row and panel, and how many of each it has."""
    bands = (job.rows + _TASK_ROWS - 1) // _TASK_ROWS
    first_row = task % bands * _TASK_ROWS
    first_panel = task // bands * _TASK_PANELS
    rows = min(_TASK_ROWS, job.rows - first_row)
    panels = min(_TASK_PANELS, job.panels - first_panel)
    result = job.result + (first_row * job.result_stride + first_panel * PANEL)
    for row in range(0 if job.adds else rows):
        memory.clear(result + row * job.result_stride, panels * PANEL)
    return result, first_row, first_panel, rows, panels


@Kernel
def multiply_block(job: Product, task: int, worker: int) -> None:
    result, first_row, first_panel, rows, panels = _begin_block(job.whole, task)
    stride, depth = job.whole.result_stride, job.whole.depth
    left = job.left + first_row * job.row_stride
    right = job.packed + first_panel * depth * PANEL
    gemm.multiply(result, stride, left, job.row_stride, job.depth_stride, right, depth * PANEL, rows, panels, depth)


@Kernel
def multiply_pairs(job: PairedProduct, task: int, worker: int) -> None:
    result, first_row, first_panel, rows, panels = _begin_block(job.whole, task)
    stride, depth = job.whole.result_stride, job.whole.depth
    left = job.left + first_row * depth
    right = job.packed + first_panel * depth * PANEL
    if not job.uses_amx:
        gemm.multiply(result, stride, left, depth, 1, right, depth * PANEL, rows, panels, depth)
        return
    amx.configure()
    for first in range(0, depth, _AMX_DEPTH):
        steps = min(_AMX_DEPTH, depth - first) // amx.SIDE
        for row in range(0, rows, amx.BLOCK):
            for column in range(0, panels * PANEL, amx.BLOCK):
                of_columns = right + ((column // PANEL * depth + first) * PANEL + column % PANEL)
                amx.add_block(
                    (
                        result + (row * stride + column),
                        stride,
                        left + (row * depth + first),
                        depth,
                        of_columns,
                        PANEL,
                        steps,
                    )
                )
    amx.release()


class Products:
    """For inputs of `dtype`. Results and left operands are reals, and a result's sides have room for multiples of 64.

    bfloat16 is multiplied as such where the processor can, with every operand rounded to it.
    """

    def __init__(self, steps: Steps, dtype: str) -> None:
        self._steps = steps
        self._real = real_dtype(dtype)
        self._has_pairs = dtype == "bfloat16" and target.MULTIPLIES_BFLOAT16

    def room_for(self, depth: Int, columns: Int) -> Int:
        """Returns the address of scratch memory for a packed operand of that size."""
        line_bytes = 4 * _pairs(depth) if self._has_pairs else FLOAT_BYTES[self._real] * depth
        return self._steps.scratch({"packed": line_bytes * round_up(columns, max(PANEL, amx.BLOCK))})["packed"]

    def room_for_left(self, rows: Int, depth: Int) -> Int:
        """Returns the address of the scratch memory that `multiply` needs for a left operand of that size."""
        return self.room_for(depth, rows * self._has_pairs)

    def pack(self, packed: Int, source: Matrix, dtype: str, depth: Int, columns: Int) -> None:
        if self._has_pairs:
            self._pack_pairs(packed, source.T, dtype, columns, depth, is_left=False)
            return
        job = {"source": source.address, "depth": depth, "columns": columns, "packed": packed}
        job["depth_stride"], job["column_stride"] = source.strides
        panels = ceil_div(columns, PANEL)
        pack_panel.launch(self._steps, dtype, panels, workers_for(self._steps, panels, depth * columns // 2), job)

    def multiply(
        self, result: Matrix, left: Matrix, room: Int, packed: Int, sizes: tuple[Int, Int, Int], adds: Int = 0
    ) -> None:
        """Computes `result = left @ packed`, for (rows, columns, depth). `adds` adds to the result."""
        rows, columns, depth = sizes
        job = {"result": result.address, "result_stride": result.row_stride, "left": left.address, "packed": packed}
        job["row_stride"], job["depth_stride"] = left.strides
        job |= {"rows": rows, "panels": ceil_div(columns, PANEL), "depth": depth, "adds": adds}
        if self._has_pairs:
            self._pack_pairs(room, left, self._real, rows, depth, is_left=True)
            job |= {
                "left": room,
                "rows": round_up(rows, amx.BLOCK),
                "depth": _pairs(depth),
                "uses_amx": amx.is_usable(),
            }
        tasks = ceil_div(job["rows"], _TASK_ROWS) * ceil_div(job["panels"], _TASK_PANELS)
        workers = workers_for(self._steps, tasks, rows * columns * depth // _MULTIPLICATIONS_A_NANOSECOND)
        (multiply_pairs if self._has_pairs else multiply_block).launch(self._steps, self._real, tasks, workers, job)

    def _pack_pairs(self, packed: Int, source: Matrix, dtype: str, lines: Int, depth: Int, is_left: bool) -> None:
        steps = self._steps
        tasks = round_up(lines, amx.BLOCK if is_left else PANEL) // LANES
        job = {"source": source.address, "lines": lines, "depth": depth, "pairs": _pairs(depth), "is_left": is_left}
        job["line_stride"], job["depth_stride"] = source.strides
        with steps.temporarily():
            job |= steps.scratch({"scratch": 4 * pairs.SCRATCH_WORDS * steps.threads}) | {"packed": packed}
            pairs.pack_pairs.launch(steps, dtype, tasks, workers_for(steps, tasks, lines * depth // 4), job)


def _pairs(depth: Int) -> Int:
    return round_up(ceil_div(depth, 2), amx.SIDE)


class Clearing(NamedTuple):
    start: Bytes
    size: int


@Kernel
def clear_bytes(job: Clearing, task: int, worker: int) -> None:
    memory.clear(job.start + task * _CLEARED_BYTES, min(_CLEARED_BYTES, job.size - task * _CLEARED_BYTES))


def clear(steps: Steps, address: Int, size: Int) -> None:
    tasks = ceil_div(size, _CLEARED_BYTES)
    clear_bytes.launch(steps, "float32", tasks, workers_for(steps, tasks, size // 10), {"start": address, "size": size})
