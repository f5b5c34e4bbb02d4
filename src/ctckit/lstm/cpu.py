"""Launches the LSTM's CPU kernels, for float32 and float64."""

import ctypes
from typing import Any

import numpy as np

from ctckit.lstm import cpu_backward, cpu_forward
from ctckit.lstm.cpu_backward import BLOCK_ROWS
from ctckit.lstm.cpu_forward import SAVED_BLOCKS
from ctckit.lstm.cpu_gemm import DEPTH, PANEL
from ctckit.lstm.layer import SUMS, Layer
from ctckit.runtime import threads
from ctckit.runtime.arrays import FLOAT_BYTES, Array, ceil_div, round_up
from ctckit.runtime.target import LANES

_LARGEST_TILE = 48  # sequences; their gates then stay in the second-level cache between product and cell
_CHUNK_ROWS = 96
_NANOSECONDS_A_MULTIPLY = 0.03


def saved_bytes(steps: int, sequences: int, units: int, directions: int, dtype: str) -> int:
    return directions * steps * sequences * SAVED_BLOCKS * round_up(units, LANES) * FLOAT_BYTES[dtype]


def starting_cells(layer: Layer, saved: Array, steps: np.ndarray, sequences: np.ndarray) -> Array:
    """The cell state that each of those steps began with. `saved` is of one direction, viewed as reals."""
    units = layer.sizes[3]
    rows = (layer.lengths.cumsum() - layer.lengths)[sequences] + steps
    return saved.reshape(-1, SAVED_BLOCKS, round_up(units, LANES))[rows, -1, :units]


def _plan(layer: Layer, buffers: dict[str, int]) -> tuple[dict[str, Any], int, int]:
    """The fields that both passes share, the number of steps in use, and the number of threads."""
    steps, sequences, inputs, units, directions = layer.sizes
    lengths: Any = np.full(sequences, steps, np.int64) if layer.lengths is None else layer.lengths
    order = np.argsort(-lengths, kind="stable").astype(np.int64)
    row_starts = np.concatenate([[0], lengths.cumsum()])
    rows = int(row_starts[-1])
    nanoseconds = (rows + 16) * directions * 4 * units * (inputs + units) * _NANOSECONDS_A_MULTIPLY
    available = layer.device.threads()
    workers = threads.worth_waking(available, available, nanoseconds)
    tiles = min(sequences, round_up(ceil_div(sequences, _LARGEST_TILE), max(workers // directions, 1)))
    job = {
        "padded": round_up(units, LANES),
        "lengths": lengths.ctypes.data,
        "order": order.ctypes.data,
        "row_starts": row_starts.ctypes.data,
        "owners": (lengths, order, row_starts),
        "tiles": tiles,
        "tile_size": ceil_div(sequences, tiles),
        "steps": steps,
        "sequences": sequences,
        "reverse": layer.reverse,
        "inputs": inputs,
        "units": units,
        "directions": directions,
    }
    return job | layer.activations._asdict() | buffers, rows, workers


def _workspace(layer: Layer, job: dict[str, Any], workers: int, scratch: int, parts: dict[str, int]) -> None:
    """Adds buffers to the job. Sizes count elements, and `scratch` is one worker's."""
    job["scratch_stride"] = round_up(scratch, 32)
    size = FLOAT_BYTES[layer.dtype]
    parts = parts | {"scratch": workers * job["scratch_stride"]}
    addresses, job["memory"] = layer.device.workspace({name: size * count for name, count in parts.items()})
    job |= addresses


def forward(layer: Layer, buffers: dict[str, int]) -> None:
    _, _, inputs, units, directions = layer.sizes
    job, rows, workers = _plan(layer, buffers)
    padded, tile_size, dtype = job["padded"], job["tile_size"], layer.dtype
    chunk_rows = max(min(_CHUNK_ROWS, rows), tile_size)
    scratch = 2 * tile_size * (padded + LANES) + chunk_rows * (4 * padded + inputs + 2 * LANES)
    _workspace(layer, job, workers, scratch, {"packed": directions * 4 * padded * (inputs + units + 1)})
    job["chunk_rows"] = chunk_rows
    tasks = directions * job["tiles"]
    cpu_forward.pack_transposed.run(dtype, directions * 4 * padded // PANEL, workers, job)
    cpu_forward.run_forward.run(dtype, tasks, min(workers, tasks), job)


def backward(layer: Layer, buffers: dict[str, int]) -> None:
    _, sequences, inputs, units, directions = layer.sizes
    job, rows, workers = _plan(layer, buffers)
    gates, dtype = 4 * job["padded"], layer.dtype
    input_columns, hidden_columns = round_up(inputs, PANEL), round_up(units, PANEL)
    wants_x, wants_weights = buffers["dx"] != 0, buffers["d_vectors"] != 0
    dz_stride = directions * gates + LANES
    scratch = max(
        job["tile_size"] * (2 * hidden_columns + gates + 3 * LANES + SUMS * job["padded"]),
        BLOCK_ROWS * (DEPTH + input_columns + hidden_columns + LANES),
    )
    parts = {
        "packed_input_weights": wants_x * directions * gates * input_columns,
        "packed_hidden_weights": directions * gates * hidden_columns,
        "packed_x": wants_weights * rows * input_columns,
        "packed_previous": wants_weights * directions * rows * hidden_columns,
        "dz": rows * dz_stride,
    }
    _workspace(layer, job, workers, scratch, parts)
    weight_tasks = wants_weights * directions * ceil_div(gates, BLOCK_ROWS)
    sums = np.empty((sequences, directions, SUMS * units), dtype)
    job |= {"dz_stride": dz_stride, "weight_tasks": weight_tasks, "sums": sums.ctypes.data}
    tasks = directions * job["tiles"]
    cpu_backward.pack_weights.run(dtype, 4 * directions, workers, job)
    cpu_backward.run_backward.run(dtype, tasks, min(workers, tasks), job)
    cpu_backward.run_products.run(dtype, weight_tasks + wants_x * ceil_div(rows, BLOCK_ROWS), workers, job)
    if wants_weights:
        totals = sums.sum(0)
        vectors = np.concatenate([totals[:, : 4 * units], totals], 1)
        ctypes.memmove(buffers["d_vectors"], vectors.ctypes.data, vectors.nbytes)
