"""Launches a layer's CPU kernels, for float32 and float64."""

import numpy as np

from ctckit.rnn.cpu.backward_pass import BLOCK_ROWS, pack_weights, run_backward, run_products
from ctckit.rnn.cpu.forward_pass import SAVED_BLOCKS, order_sequences, pack_transposed, run_forward
from ctckit.rnn.cpu.gemm import DEPTH, PANEL
from ctckit.rnn.layer import SUMMED_ROWS, Layer, Wanted
from ctckit.runtime.arrays import FLOAT_BYTES, Array
from ctckit.runtime.cpu.kernel import workers_for
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, round_up, smaller
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_LARGEST_TILE = 48  # sequences; their gates then stay in the second-level cache between product and cell
_CHUNK_ROWS = 96
_MULTIPLIES_A_NANOSECOND = 33


def saved_bytes(job: Job, layer: Layer) -> Int:
    row = SAVED_BLOCKS * round_up(layer.units, LANES) * FLOAT_BYTES[layer.dtype]
    return job["steps"] * job["sequences"] * (layer.directions * row)


def starting_cells(layer: Layer, saved: Array, rows: np.ndarray) -> Array:
    """`saved` is viewed as reals. Its rows are the steps in use, with the sequences end to end."""
    row = SAVED_BLOCKS * round_up(layer.units, LANES)
    return saved[: len(saved) // row * row].reshape(-1, SAVED_BLOCKS, row // SAVED_BLOCKS)[rows, -1, : layer.units]


def _begin(steps: Steps, job: Job, layer: Layer) -> tuple[dict[str, Int], Int]:
    """Sorts the sequences. Returns the fields that both passes share, and the number of threads."""
    sequences, inputs, units, directions = job["sequences"], layer.inputs, layer.units, layer.directions
    multiplies = (job["steps"] * sequences + 16) * (directions * 4 * units * (inputs + units))
    workers = workers_for(steps, steps.threads, multiplies // _MULTIPLIES_A_NANOSECOND)
    tiles = smaller(sequences, round_up(ceil_div(sequences, _LARGEST_TILE), larger(workers // directions, 1)))
    parts = dict.fromkeys(("lengths", "order", "row_starts"), 8 * sequences + 8) | {"places": 8 * job["steps"] + 8}
    job = {**job, "given_lengths": job["lengths"], **steps.scratch(parts), **layer.settings.activations._asdict()}
    job |= {"inputs": inputs, "units": units, "directions": directions, "reverse": layer.settings.reverse}
    job |= {"padded": round_up(units, LANES), "tiles": tiles, "tile_size": ceil_div(sequences, larger(tiles, 1))}
    order_sequences.launch(steps, "int64", 1, 1, job)
    return job, workers


def _workspace(steps: Steps, layer: Layer, workers: Int, scratch: Int, parts: Job) -> dict[str, Int]:
    """Sizes count elements, and `scratch` is one worker's."""
    stride, size = round_up(scratch, 32), FLOAT_BYTES[layer.dtype]
    parts = {name: size * count for name, count in {**parts, "scratch": workers * stride}.items()}
    return steps.scratch(parts) | {"scratch_stride": stride}


def forward(steps: Steps, job: Job, layer: Layer) -> None:
    job, workers = _begin(steps, job, layer)
    padded, tile_size, directions = job["padded"], job["tile_size"], layer.directions
    chunk_rows = larger(smaller(_CHUNK_ROWS, job["steps"] * job["sequences"]), tile_size)
    scratch = 2 * tile_size * (padded + LANES) + chunk_rows * (4 * padded + layer.inputs + 2 * LANES)
    packed = directions * 4 * padded * (layer.inputs + layer.units + 1)
    job |= _workspace(steps, layer, workers, scratch, {"packed": packed})
    job |= {"chunk_rows": chunk_rows, "projected": job["x"] if layer.takes_gates else 0}
    pack_transposed.launch(steps, layer.dtype, directions * 4 * padded // PANEL, workers, job)
    run_forward.launch(steps, layer.dtype, directions * job["tiles"], workers, job)


def backward(steps: Steps, job: Job, layer: Layer, wanted: Wanted) -> None:
    job, workers = _begin(steps, job, layer)
    rows, gates, directions = job["steps"] * job["sequences"], 4 * job["padded"], layer.directions
    input_columns, hidden_columns = round_up(layer.inputs, PANEL), round_up(layer.units, PANEL)
    multiplies_x, dz_stride = wanted.x and not layer.takes_gates, directions * gates + LANES
    scratch = larger(
        job["tile_size"] * (2 * hidden_columns + gates + 3 * LANES + SUMMED_ROWS * job["padded"]),
        BLOCK_ROWS * (DEPTH + input_columns + hidden_columns + LANES),
    )
    parts = {
        "packed_input_weights": directions * gates * input_columns if multiplies_x else 0,
        "packed_hidden_weights": directions * gates * hidden_columns,
        "packed_x": rows * input_columns if wanted.parameters else 0,
        "packed_previous": rows * directions * hidden_columns if wanted.parameters else 0,
        "dz": rows * dz_stride,
        "sums": job["sequences"] * directions * SUMMED_ROWS * layer.units,
    }
    weight_tasks = directions * ceil_div(gates, BLOCK_ROWS) if wanted.parameters else 0
    job |= _workspace(steps, layer, workers, scratch, parts) | {"dz_stride": dz_stride, "weight_tasks": weight_tasks}
    job |= {"d_projected": job["dx"], "dx": 0} if layer.takes_gates else {"d_projected": 0}
    pack_weights.launch(steps, layer.dtype, 4 * directions, workers, job)
    run_backward.launch(steps, layer.dtype, directions * job["tiles"], workers, job)
    input_tasks = ceil_div(rows, BLOCK_ROWS) if multiplies_x else 0
    run_products.launch(steps, layer.dtype, weight_tasks + input_tasks, workers, job)
