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
    """A right operand of `(depth, columns)`, and where its panels go."""

    source: Scores
    depth_stride: int
    column_stride: int
    depth: int
    columns: int
    packed: Reals


@Kernel
def pack_panel(job: Packing, panel: int, worker: int) -> None:
    """Packs PANEL columns as gemm.py wants them. One of the source's two strides is 1."""
    packed = job.packed + panel * job.depth * PANEL
    count = min(job.columns - panel * PANEL, PANEL)
    source = job.source + panel * PANEL * job.column_stride
    for k in range(job.depth):
        if job.column_stride == 1:
            for first in range(0, PANEL, LANES):
                values = load_first(source + (k * job.depth_stride + first), count - first, 0)
                store(packed + (k * PANEL + first), values)
        else:
            for column in range(PANEL):
                packed[k * PANEL + column] = source[k + column * job.column_stride] if column < count else 0


class Result(NamedTuple):
    """The result of a product, and its sizes. With `adds`, the product is added to what is there."""

    result: Reals
    result_stride: int
    rows: int
    panels: int
    depth: int
    adds: int


class Product(NamedTuple):
    """A product of reals, whose left operand is read where it lies."""

    whole: Result
    left: Reals
    row_stride: int
    depth_stride: int
    packed: Reals


class PairedProduct(NamedTuple):
    """A product of bfloat16, with both operands packed by pairs.py."""

    whole: Result
    left: Int32s
    packed: Int32s
    uses_amx: int


class _Block(NamedTuple):
    """The part of a result that one task computes."""

    corner: Pointer
    first_row: int
    first_panel: int
    rows: int
    panels: int


@inline
def _begin_block(job: Result, task: int) -> _Block:
    """Returns a task's block, which is cleared unless it is added to."""
    bands = (job.rows + _TASK_ROWS - 1) // _TASK_ROWS
    first_row = task % bands * _TASK_ROWS
    first_panel = task // bands * _TASK_PANELS
    rows = min(_TASK_ROWS, job.rows - first_row)
    panels = min(_TASK_PANELS, job.panels - first_panel)
    corner = job.result + (first_row * job.result_stride + first_panel * PANEL)
    if not job.adds:
        for row in range(rows):
            memory.clear(corner + row * job.result_stride, panels * PANEL)
    return _Block(corner, first_row, first_panel, rows, panels)


@Kernel
def multiply_block(job: Product, task: int, worker: int) -> None:
    """Computes one block of a product of reals."""
    corner, first_row, first_panel, rows, panels = _begin_block(job.whole, task)
    stride = job.whole.result_stride
    depth = job.whole.depth
    left = job.left + first_row * job.row_stride
    right = job.packed + first_panel * depth * PANEL
    gemm.multiply(corner, stride, left, job.row_stride, job.depth_stride, right, depth * PANEL, rows, panels, depth)


@Kernel
def multiply_pairs(job: PairedProduct, task: int, worker: int) -> None:
    """Computes one block of a product of bfloat16."""
    corner, first_row, first_panel, rows, panels = _begin_block(job.whole, task)
    stride = job.whole.result_stride
    depth = job.whole.depth
    left = job.left + first_row * depth
    right = job.packed + first_panel * depth * PANEL
    if not job.uses_amx:
        gemm.multiply(corner, stride, left, depth, 1, right, depth * PANEL, rows, panels, depth)
        return
    amx.configure()
    is_short = False  # the rows are padded to whole blocks
    for first in range(0, depth, _AMX_DEPTH):
        steps = min(_AMX_DEPTH, depth - first) // amx.SIDE
        for row in range(0, rows, amx.BLOCK):
            for column in range(0, panels * PANEL, amx.BLOCK):
                of_columns = right + ((column // PANEL * depth + first) * PANEL + column % PANEL)
                sums = corner + (row * stride + column)
                of_rows = left + (row * depth + first)
                amx.add_block(sums, stride, of_rows, depth, of_columns, PANEL, steps, is_short)
    amx.release()


class Products:
    """Writes the matrix products of inputs of `dtype` into a plan.

    Results and left operands are reals, and a result's sides have room for multiples of 64. bfloat16 is multiplied as
    such where the processor can, with every operand rounded to it.
    """

    def __init__(self, steps: Steps, dtype: str) -> None:
        self._steps = steps
        self._real = real_dtype(dtype)
        self._has_pairs = dtype == "bfloat16" and target.MULTIPLIES_BFLOAT16

    def room_for(self, depth: Int, columns: Int) -> Int:
        """Returns the address of scratch memory for a packed operand of that size."""
        line_bytes = 4 * _pairs(depth) if self._has_pairs else FLOAT_BYTES[self._real] * depth
        lines = round_up(columns, max(PANEL, amx.BLOCK))
        return self._steps.scratch({"packed": line_bytes * lines})["packed"]

    def room_for_left(self, rows: Int, depth: Int) -> Int:
        """Returns the address of the scratch memory that `multiply` needs for a left operand of that size."""
        return self.room_for(depth, rows if self._has_pairs else 0)

    def pack(self, packed: Int, source: Matrix, dtype: str, depth: Int, columns: Int) -> None:
        """Packs a right operand of `(depth, columns)` into memory from `room_for`."""
        if self._has_pairs:
            self._pack_pairs(packed, source.T, dtype, columns, depth, is_left=False)
            return
        job = {"source": source.address, "depth": depth, "columns": columns, "packed": packed}
        job["depth_stride"], job["column_stride"] = source.strides
        panels = ceil_div(columns, PANEL)
        workers = workers_for(self._steps, panels, nanoseconds=depth * columns // 2)
        pack_panel.launch(self._steps, dtype, panels, workers, job)

    def multiply(
        self,
        result: Matrix,
        left: Matrix,
        room: Int,
        packed: Int,
        *,
        rows: Int,
        columns: Int,
        depth: Int,
        adds: Int = 0,
    ) -> None:
        """Computes `result = left @ packed`, or with `adds` adds that to it. `room` is from `room_for_left`."""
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
        kernel = multiply_pairs if self._has_pairs else multiply_block
        kernel.launch(self._steps, self._real, tasks, workers, job)

    def _pack_pairs(self, packed: Int, source: Matrix, dtype: str, lines: Int, depth: Int, is_left: bool) -> None:
        steps = self._steps
        tasks = round_up(lines, amx.BLOCK if is_left else PANEL) // LANES
        job = {"source": source.address, "lines": lines, "depth": depth, "pairs": _pairs(depth), "is_left": is_left}
        job["line_stride"], job["depth_stride"] = source.strides
        with steps.temporarily():
            job |= steps.scratch({"scratch": 4 * pairs.SCRATCH_WORDS * steps.threads})
            job["packed"] = packed
            workers = workers_for(steps, tasks, nanoseconds=lines * depth // 4)
            pairs.pack_pairs.launch(steps, dtype, tasks, workers, job)


def _pairs(depth: Int) -> Int:
    """Returns the words that a line of that depth takes as bfloat16, padded to whole tiles."""
    return round_up(ceil_div(depth, 2), amx.SIDE)


class Clearing(NamedTuple):
    """The job of `clear_bytes`."""

    start: Bytes
    size: int


@Kernel
def clear_bytes(job: Clearing, task: int, worker: int) -> None:
    memory.clear(job.start + task * _CLEARED_BYTES, min(_CLEARED_BYTES, job.size - task * _CLEARED_BYTES))


def clear(steps: Steps, address: Int, size: Int) -> None:
    """Writes a step into the plan that sets `size` bytes to zero."""
    tasks = ceil_div(size, _CLEARED_BYTES)
    workers = workers_for(steps, tasks, nanoseconds=size // 10)
    clear_bytes.launch(steps, "float32", tasks, workers, {"start": address, "size": size})
