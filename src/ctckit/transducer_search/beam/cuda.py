"""Answers a round of the beam search on a GPU: cuBLAS multiplies, and network.cu does the rest."""

import functools
from typing import NamedTuple

from ctckit.rnn.layer import Cell
from ctckit.runtime.arrays import FLOAT_BYTES, Matrix, real_dtype
from ctckit.runtime.cuda.cublas import Products
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Launch, Program
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, round_up
from ctckit.runtime.steps import Steps
from ctckit.transducer_search import cuda as greedy
from ctckit.transducer_search.beam.records import FIRST_LABEL, ROW
from ctckit.transducer_search.network import Network

_THREADS = 256
_SHARED_BYTES = 1024
_ALIGNED_VALUES = 8  # cuBLAS is many times slower on rows that are no multiple of 16 bytes
# With fewer shapes cuBLAS chooses its kernel more quickly, and always the same one for a single sequence.
_ROWS_AT_ONCE = 32


class _Product(NamedTuple):
    """The shape of a matrix as `pack_weights` lays it out."""

    rows: int
    depth: int


@functools.cache
def program(cell: Cell) -> Program:
    return Program(__file__, "network.cu", optional="step_count row_count layer", CELL_FILE=greedy.cell_file(cell))


def _products(network: Network) -> list[_Product]:
    """Lists the layers' matrices, the projection and the joint. network.cu works out the same shapes."""
    gate_rows = network.cell.gates * network.units * (2 if network.cell.two_dz else 1)
    hidden = network.units if network.is_recurrent else 0
    inputs = [network.context * network.embedding_size] + [network.units] * (network.layers - 1)
    shapes = [(gate_rows, size + hidden) for size in inputs]
    shapes += [(network.joint_size, network.units), (network.outputs, network.joint_size)]
    return [_Product(round_up(rows, _ALIGNED_VALUES), round_up(depth, _ALIGNED_VALUES)) for rows, depth in shapes]


class Answering:
    """Writes the network's part of the rounds into a plan. The weights are packed once, before the first."""

    def __init__(self, steps: Steps, job: Job, network: Network, gpu: Gpu) -> None:
        self._steps = steps
        self._gpu = gpu
        self._network = network
        self._shapes = _products(network)
        self._products = Products(steps, gpu, job["handle"], network.dtype, allow_tf32=False)
        self._score_bytes = FLOAT_BYTES[network.dtype]
        capacity = round_up(job["sequences"] * job["most_rows"], _ROWS_AT_ONCE)
        parts = {
            "packed": sum(rows * depth for rows, depth in self._shapes) * self._score_bytes,
            "operands": capacity * (sum(depth for _, depth in self._shapes) * self._score_bytes),
            "sums": capacity * (max(rows for rows, _ in self._shapes) * FLOAT_BYTES[real_dtype(network.dtype)]),
            "steps": capacity * (4 * (FIRST_LABEL + network.context)),
            "rows": capacity * ROW.itemsize,
        }
        self._job = {**job, **steps.scratch(parts), "capacity": capacity}
        self._launch("pack_weights", sum(rows for rows, _ in self._shapes))

    def answer(self, step_count: Int, row_count: Int) -> None:
        """Runs that many steps of the predictor and rows of the joint, and waits for them."""
        counts = {"step_count": step_count, "row_count": row_count}
        layers = self._network.layers
        self._launch("take_requests", larger(step_count, ceil_div(row_count, _THREADS)), **counts)
        for layer in range(layers):
            self._multiply(layer, step_count)
            self._launch("advance_cells", step_count, layer=layer, **counts)
        self._multiply(layers, step_count)  # the projection
        self._launch("activate_rows", row_count, **counts)
        self._multiply(layers + 1, row_count)  # the joint
        self._launch("answer_rows", row_count, **counts)
        self._gpu.wait(self._steps)

    def _launch(self, kernel: str, blocks: Int, **fields: Int) -> None:
        launch = Launch(kernel, blocks, _THREADS, _SHARED_BYTES)
        network = self._network
        self._gpu.launch(self._steps, program(network.cell), greedy.constants(network), self._job, launch, **fields)

    def _multiply(self, number: int, count: Int) -> None:
        """Multiplies that many rows by the matrix with that number among `_products`."""
        job = self._job
        earlier = self._shapes[:number]
        rows, depth = self._shapes[number]
        weights = job["packed"] + self._score_bytes * sum(shape.rows * shape.depth for shape in earlier)
        operands = job["operands"] + job["capacity"] * (self._score_bytes * sum(shape.depth for shape in earlier))
        sums = Matrix(job["sums"], rows)
        sizes = round_up(count, _ROWS_AT_ONCE), rows, depth
        self._products.multiply(sums, Matrix(operands, depth), Matrix(weights, depth).T, sizes, wide=True)
