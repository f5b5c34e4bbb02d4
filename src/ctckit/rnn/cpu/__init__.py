"""Launches a layer's CPU kernels, for float32 and float64."""

import numpy as np

from ctckit.rnn.cells.common import SAVED_BLOCKS
from ctckit.rnn.cpu import gradients, paired, weights
from ctckit.rnn.cpu.backward_pass import run_backward
from ctckit.rnn.cpu.forward_pass import run_forward
from ctckit.rnn.cpu.gradients import ADDED_AT_ONCE, BLOCK_DEPTH, BLOCK_ROWS, LEAST_SPLIT_ROWS
from ctckit.rnn.cpu.tiles import order_sequences
from ctckit.rnn.layer import CELLS, Layer, Wanted
from ctckit.runtime.arrays import FLOAT_BYTES, Array
from ctckit.runtime.cpu.crew import BOARD_WORDS
from ctckit.runtime.cpu.gemm import PANEL
from ctckit.runtime.cpu.kernel import workers_for
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, round_up, smaller, where
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_LARGEST_TILE = 48  # sequences; their gates then stay in the second-level cache between product and cell
_CHUNK_ROWS = 96
_MULTIPLIES_A_NANOSECOND = 33
# How many sequences a tile needs to hide the reading of the weights, from a core's own cache and from further off.
_ROWS_IF_CACHED = 4
_ROWS_IF_NOT = 24
_LEAST_NANOSECONDS_A_SLICE = 3000  # in one step; a round costs a crew about one microsecond
# Each member of a crew reads all of h from the others' caches. Rather than have narrower slices, tiles get smaller.
_LEAST_COLUMNS = 256
_LEAST_CREW_ROWS = 8
_LEAST_WEIGHT_TASKS = 32


def _saved_size(layer: Layer) -> int:
    return (SAVED_BLOCKS + bool(layer.projection)) * round_up(layer.units, LANES)


def saved_bytes(job: Job, layer: Layer) -> Int:
    return job["steps"] * job["sequences"] * (layer.directions * _saved_size(layer) * FLOAT_BYTES[layer.dtype])


def starting_cells(layer: Layer, saved: Array, rows: np.ndarray) -> Array:
    """`saved` is viewed as reals. Its rows are the steps in use, with the sequences end to end."""
    size = _saved_size(layer)
    first = (SAVED_BLOCKS - 1) * round_up(layer.units, LANES)
    return saved[: len(saved) // size * size].reshape(-1, size)[rows, first : first + layer.units]


def divide(layer: Layer, sequences: Int, workers: Int, most_slices: int) -> tuple[Int, Int]:
    """Returns the number of tiles, and of the members of each one's crew."""
    threads = larger(workers // layer.directions, 1)
    recurrent = layer.gates * layer.hidden + layer.units * layer.projection
    least_rows = _ROWS_IF_CACHED if recurrent * FLOAT_BYTES[layer.dtype] <= weights.CACHED_BYTES else _ROWS_IF_NOT
    crews = smaller(ceil_div(threads, max(layer.gates // _LEAST_COLUMNS, 1)), sequences // _LEAST_CREW_ROWS)
    full_tiles = larger(larger(sequences // least_rows, crews), 1)
    nanoseconds = recurrent * larger(sequences // full_tiles, least_rows // 2) // _MULTIPLIES_A_NANOSECOND
    slices = smaller(smaller(threads // full_tiles, most_slices), nanoseconds // _LEAST_NANOSECONDS_A_SLICE)
    slices = larger(slices, 1)
    slices = ceil_div(most_slices, ceil_div(most_slices, slices))  # more would not make the largest any smaller
    return smaller(sequences, round_up(ceil_div(sequences, _LARGEST_TILE), threads // slices)), slices


def _begin(steps: Steps, job: Job, layer: Layer, least_slice: int, gate_blocks: int) -> dict[str, Int]:
    """Divides and sorts the sequences. Returns the fields that both passes share."""
    sequences = job["sequences"]
    inputs = layer.inputs
    units = layer.units
    directions = layer.directions
    multiplies = (job["steps"] * sequences + 8) * (directions * layer.gates * (inputs + layer.hidden))
    workers = workers_for(steps, steps.threads, multiplies // _MULTIPLIES_A_NANOSECOND)
    tiles, slices = divide(layer, sequences, workers, ceil_div(units, least_slice))
    members = directions * tiles * slices
    parts = dict.fromkeys(("lengths", "order", "row_starts"), 8 * sequences + 8) | {"places": 8 * job["steps"] + 8}
    job = {**job, "given_lengths": job["lengths"], **steps.scratch(parts | {"boards": members * (8 * BOARD_WORDS)})}
    job |= layer.settings.activations._asdict() | {"reverse": layer.settings.reverse, "takes_gates": layer.takes_gates}
    job |= dict(zip(layer.cell._fields[1:], layer.cell[1:], strict=True))
    job |= {"cell": CELLS.index(layer.cell), "summed_rows": layer.cell.summed_rows}
    job |= {"inputs": inputs, "units": units, "padded": round_up(units, LANES), "directions": directions}
    job |= {"hidden": layer.hidden, "projects": layer.projection > 0, "workers": workers, "members": members}
    job |= {"tiles": tiles, "slices": slices, "tile_size": ceil_div(sequences, larger(tiles, 1))}
    # Strides that are no power of two keep the rows of a tile in different cache sets.
    job["state_stride"] = round_up(max(units, layer.hidden), PANEL) + LANES
    job["gates_stride"] = round_up(gate_blocks * round_up(units, LANES), PANEL) + LANES
    job["saved_size"] = _saved_size(layer) * (job["saved"] > 0)
    order_sequences.launch(steps, "int64", 1, 1, job)
    return job


def _reals(steps: Steps, layer: Layer, **counts: Int) -> dict[str, Int]:
    return steps.scratch({name: count * FLOAT_BYTES[layer.dtype] for name, count in counts.items()})


def _workspace(steps: Steps, job: Job, layer: Layer, scratch: Int, rows_of_gates: Int = 0) -> dict[str, Int]:
    """Returns each worker's own scratch memory, and for each crew three states and those rows."""
    scratch = round_up(scratch, 32)
    home = round_up(3 * job["tile_size"] * job["state_stride"] + rows_of_gates * job["gates_stride"], 32)
    homes = where(job["slices"] > 1, layer.directions * job["tiles"], job["workers"])
    found = _reals(steps, layer, scratch=job["workers"] * scratch, homes=homes * home)
    return found | {"scratch_stride": scratch, "home_stride": home}


def _prepare(steps: Steps, job: dict[str, Int], layer: Layer, transposed: bool, **uses: Int) -> Int:
    """Adds those weights to the job. Returns the room that a product with any of them takes."""
    room: Int = 0
    for kind, count in uses.items():
        job |= weights.prepare(steps, job, layer, kind, transposed, count)
        room = larger(room, job[f"{kind}.spare_size"])
    return room


def forward(steps: Steps, job: Job, layer: Layer) -> None:
    grain = PANEL if layer.cell.gates * LANES % PANEL else LANES
    job = _begin(steps, job, layer, grain, layer.cell.gates) | {"grain": grain}
    tiles = job["tiles"]
    rows = job["steps"] * job["tile_size"]
    job["chunk_rows"] = chunk_rows = larger(smaller(_CHUNK_ROWS, rows), larger(job["tile_size"], 1))
    products = job["steps"] - (job["initial_hidden"] < 1)
    uses = {"input_weights": ceil_div(rows, chunk_rows), "hidden_weights": products, "projection": job["steps"]}
    spare = _prepare(steps, job, layer, True, **{kind: tiles * count for kind, count in uses.items()})
    rows_of_gates = chunk_rows + layer.cell.two_dz * job["tile_size"]
    job |= _workspace(steps, job, layer, chunk_rows * (layer.inputs + LANES) + spare, rows_of_gates)
    run_forward.launch(steps, layer.dtype, job["members"], job["workers"], job)


def backward(steps: Steps, job: Job, layer: Layer, wanted: Wanted) -> None:
    dz_blocks = (1 + layer.cell.two_dz) * layer.cell.gates
    job = _begin(steps, job, layer, PANEL, dz_blocks)
    job["dz_width"] = dz_blocks * job["padded"] + round_up(layer.projection, LANES)
    job["dz_stride"] = layer.directions * job["dz_width"] + LANES
    sums = job["sequences"] * (layer.directions * layer.cell.summed_rows * job["padded"])
    job |= _reals(steps, layer, dz=job["steps"] * job["sequences"] * job["dz_stride"], sums=sums)
    with steps.temporarily():
        products = job["tiles"] * (job["steps"] - (not wanted.state))
        spare = _prepare(steps, job, layer, False, hidden_weights=products, projection=job["tiles"] * job["steps"])
        job |= _workspace(steps, job, layer, spare, job["tile_size"])
        run_backward.launch(steps, layer.dtype, job["members"], job["workers"], job)
    _gradients(steps, job, layer, wanted.x and layer.inputs > 0, wanted.parameters)


def _gradients(steps: Steps, job: dict[str, Int], layer: Layer, of_x: bool, of_parameters: bool) -> None:
    rows = job["steps"] * job["sequences"]
    directions = layer.directions
    workers = job["workers"]
    inputs, hidden, units = (round_up(size, PANEL) for size in (layer.inputs, layer.hidden, layer.units))
    row_blocks = ceil_div(rows, BLOCK_ROWS)
    in_pairs = layer.settings.has_half_matrices
    packed_rows = of_parameters * (round_up(rows, paired.DEPTH_GRAIN) // 2 if in_pairs else rows)
    spare = _prepare(steps, job, layer, False, input_weights=row_blocks * of_x)
    job["dx_panels"] = larger(ceil_div(inputs // PANEL, ceil_div(4 * workers, larger(row_blocks, 1))), 1)
    gate_blocks = (1 + layer.cell.two_dz) * ceil_div(layer.cell.gates * job["padded"], BLOCK_ROWS)
    job["blocks"] = blocks = gate_blocks + ceil_div(layer.projection, BLOCK_ROWS)
    job["most_splits"] = ceil_div(_LEAST_WEIGHT_TASKS, directions * blocks)
    job["matrix_size"] = size = directions * (
        layer.gates * (layer.inputs + layer.hidden) + layer.units * layer.projection
    )
    splits = larger(smaller(job["most_splits"], ceil_div(rows * of_parameters, LEAST_SPLIT_ROWS)), 1)
    job["weight_tasks"] = splits * directions * blocks * of_parameters
    job |= _reals(
        steps,
        layer,
        packed_x=packed_rows * inputs,
        packed_previous=packed_rows * (directions * hidden),
        packed_unprojected=packed_rows * (directions * units * job["projects"]),
        parts=(splits - 1) * size,
    )
    spare = larger(spare, in_pairs * paired.room_for(BLOCK_DEPTH))
    job |= _workspace(steps, job, layer, BLOCK_ROWS * (BLOCK_DEPTH + max(inputs + hidden, units) + LANES) + spare)
    gradients.pack_inputs.launch(steps, layer.dtype, row_blocks * of_parameters, workers, job)
    tasks = job["weight_tasks"] + row_blocks * ceil_div(inputs // PANEL, job["dx_panels"]) * of_x
    gradients.run_products.launch(steps, layer.dtype, tasks, workers, job)
    tasks = directions * layer.cell.summed_rows + (splits > 1) * ceil_div(size, ADDED_AT_ONCE)
    gradients.add_up.launch(steps, layer.dtype, tasks * of_parameters, workers, job)
