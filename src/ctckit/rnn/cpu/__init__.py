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
    """Returns how many reals one direction saves for one step of one sequence."""
    blocks = SAVED_BLOCKS + 1 if layer.projection else SAVED_BLOCKS
    return blocks * round_up(layer.units, LANES)


def saved_bytes(job: Job, layer: Layer) -> Int:
    return job["steps"] * job["sequences"] * (layer.directions * _saved_size(layer) * FLOAT_BYTES[layer.dtype])


def starting_cells(layer: Layer, saved: Array, rows: np.ndarray) -> Array:
    """Returns the old c of those rows of `saved`, which is viewed as reals.

    Its rows are the steps in use, with the sequences end to end.
    """
    size = _saved_size(layer)
    first = (SAVED_BLOCKS - 1) * round_up(layer.units, LANES)
    by_row = saved[: len(saved) // size * size].reshape(-1, size)
    return by_row[rows, first : first + layer.units]


def divide(layer: Layer, sequences: Int, workers: Int, most_slices: int) -> tuple[Int, Int]:
    """Returns the number of tiles, and of the members of each one's crew."""
    threads = larger(workers // layer.directions, 1)
    recurrent_weights = layer.gates * layer.hidden + layer.units * layer.projection
    is_cached = recurrent_weights * FLOAT_BYTES[layer.dtype] <= weights.CACHED_BYTES
    least_rows = _ROWS_IF_CACHED if is_cached else _ROWS_IF_NOT
    largest_crew = max(layer.gates // _LEAST_COLUMNS, 1)
    crews = smaller(ceil_div(threads, largest_crew), sequences // _LEAST_CREW_ROWS)
    full_tiles = larger(larger(sequences // least_rows, crews), 1)

    tile_rows = larger(sequences // full_tiles, least_rows // 2)
    step_nanoseconds = recurrent_weights * tile_rows // _MULTIPLIES_A_NANOSECOND
    slices = smaller(threads // full_tiles, most_slices)
    slices = smaller(slices, step_nanoseconds // _LEAST_NANOSECONDS_A_SLICE)
    slices = larger(slices, 1)
    slices = ceil_div(most_slices, ceil_div(most_slices, slices))  # more would not make the largest any smaller

    tiles = round_up(ceil_div(sequences, _LARGEST_TILE), threads // slices)
    return smaller(sequences, tiles), slices


def _layer_fields(layer: Layer) -> dict[str, Int]:
    """Returns the fields of `Batch` and `Tiling` that follow from the layer alone."""
    cell = layer.cell
    return {
        **layer.settings.activations._asdict(),
        "reverse": layer.settings.reverse,
        "takes_gates": layer.takes_gates,
        "cell": CELLS.index(cell),
        "gates": cell.gates,
        "two_states": cell.two_states,
        "two_dz": cell.two_dz,
        "summed_rows": cell.summed_rows,
        "inputs": layer.inputs,
        "units": layer.units,
        "padded": round_up(layer.units, LANES),
        "hidden": layer.hidden,
        "projects": layer.projection > 0,
        "directions": layer.directions,
    }


def _begin(steps: Steps, job: Job, layer: Layer, least_slice: int, gate_blocks: int) -> dict[str, Int]:
    """Divides and sorts the sequences. Returns the job, with the fields that both passes share."""
    sequences = job["sequences"]
    weight_count = layer.directions * layer.gates * (layer.inputs + layer.hidden)
    multiplies = (job["steps"] * sequences + 8) * weight_count
    workers = workers_for(steps, steps.threads, multiplies // _MULTIPLIES_A_NANOSECOND)
    tiles, slices = divide(layer, sequences, workers, ceil_div(layer.units, least_slice))
    members = layer.directions * tiles * slices

    parts = dict.fromkeys(("lengths", "order", "row_starts"), 8 * sequences + 8)
    parts["places"] = 8 * job["steps"] + 8
    parts["boards"] = members * (8 * BOARD_WORDS)
    job = {**job, "given_lengths": job["lengths"], **steps.scratch(parts), **_layer_fields(layer)}
    job |= {"workers": workers, "members": members, "tiles": tiles, "slices": slices}
    job["tile_size"] = ceil_div(sequences, larger(tiles, 1))
    # Strides that are no power of two keep the rows of a tile in different cache sets.
    job["state_stride"] = round_up(max(layer.units, layer.hidden), PANEL) + LANES
    job["gates_stride"] = round_up(gate_blocks * job["padded"], PANEL) + LANES
    job["saved_size"] = _saved_size(layer) * (job["saved"] > 0)
    order_sequences.launch(steps, "int64", tasks=1, workers=1, job=job)
    return job


def _reals(steps: Steps, layer: Layer, **counts: Int) -> dict[str, Int]:
    """Takes scratch memory for so many reals under each name, and returns its addresses."""
    return steps.scratch({name: count * FLOAT_BYTES[layer.dtype] for name, count in counts.items()})


def _workspace(steps: Steps, job: Job, layer: Layer, scratch: Int, rows_of_gates: Int = 0) -> dict[str, Int]:
    """Returns each worker's own scratch memory, and for each crew three states and those rows."""
    scratch = round_up(scratch, 32)
    home = round_up(3 * job["tile_size"] * job["state_stride"] + rows_of_gates * job["gates_stride"], 32)
    homes = where(job["slices"] > 1, layer.directions * job["tiles"], job["workers"])
    addresses = _reals(steps, layer, scratch=job["workers"] * scratch, homes=homes * home)
    return addresses | {"scratch_stride": scratch, "home_stride": home}


def _prepare_weights(steps: Steps, job: dict[str, Int], layer: Layer, transposed: bool, **uses: Int) -> Int:
    """Adds those weights to the job, given how often each is used. Returns the room that a product with any takes."""
    room: Int = 0
    for kind, count in uses.items():
        job |= weights.prepare(steps, job, layer, kind, transposed, count)
        room = larger(room, job[f"{kind}.spare_size"])
    return room


def forward(steps: Steps, job: Job, layer: Layer) -> None:
    """Writes one layer's forward pass into a plan."""
    grain = PANEL if layer.cell.gates * LANES % PANEL else LANES
    job = _begin(steps, job, layer, least_slice=grain, gate_blocks=layer.cell.gates)
    tiles = job["tiles"]
    rows = job["steps"] * job["tile_size"]
    chunk_rows = larger(smaller(_CHUNK_ROWS, rows), larger(job["tile_size"], 1))
    job |= {"grain": grain, "chunk_rows": chunk_rows}

    recurrent_products = job["steps"] - (job["initial_hidden"] < 1)  # a state of zeros needs none
    spare = _prepare_weights(
        steps,
        job,
        layer,
        transposed=True,
        input_weights=tiles * ceil_div(rows, chunk_rows),
        hidden_weights=tiles * recurrent_products,
        projection=tiles * job["steps"],
    )
    rows_of_gates = chunk_rows + job["tile_size"] if layer.cell.two_dz else chunk_rows
    job |= _workspace(steps, job, layer, chunk_rows * (layer.inputs + LANES) + spare, rows_of_gates)
    run_forward.launch(steps, layer.dtype, job["members"], job["workers"], job)


def backward(steps: Steps, job: Job, layer: Layer, wanted: Wanted) -> None:
    """Writes one layer's backward pass into a plan: the recurrence, and then the gradients that follow from its dz."""
    dz_blocks = 2 * layer.cell.gates if layer.cell.two_dz else layer.cell.gates
    job = _begin(steps, job, layer, least_slice=PANEL, gate_blocks=dz_blocks)
    job["dz_width"] = dz_blocks * job["padded"] + round_up(layer.projection, LANES)
    job["dz_stride"] = layer.directions * job["dz_width"] + LANES
    sums = job["sequences"] * (layer.directions * layer.cell.summed_rows * job["padded"])
    dz_dtype = "bfloat16" if layer.settings.has_half_matrices else layer.dtype
    job |= steps.scratch({"dz": job["steps"] * job["sequences"] * job["dz_stride"] * FLOAT_BYTES[dz_dtype]})
    job |= _reals(steps, layer, sums=sums)
    with steps.temporarily():
        tiles = job["tiles"]
        products = job["steps"] if wanted.state else job["steps"] - 1
        spare = _prepare_weights(
            steps, job, layer, transposed=False, hidden_weights=tiles * products, projection=tiles * job["steps"]
        )
        job |= _workspace(steps, job, layer, spare, rows_of_gates=job["tile_size"])
        run_backward.launch(steps, layer.dtype, job["members"], job["workers"], job)
    _gradients(steps, job, layer, of_x=wanted.x and layer.inputs > 0, of_parameters=wanted.parameters)


def _gradients(steps: Steps, job: dict[str, Int], layer: Layer, of_x: bool, of_parameters: bool) -> None:
    """Launches the kernels of gradients.py. What is not wanted gets no tasks and no memory."""
    directions = layer.directions
    workers = job["workers"]
    in_pairs = layer.settings.has_half_matrices
    inputs, hidden, units = (round_up(size, PANEL) for size in (layer.inputs, layer.hidden, layer.units))
    rows = job["steps"] * job["sequences"]
    row_blocks = ceil_div(rows, BLOCK_ROWS)

    # A task of dx has a block of rows and a group of panels, small enough that each worker gets about four.
    spare = _prepare_weights(steps, job, layer, transposed=False, input_weights=row_blocks if of_x else 0)
    groups = ceil_div(4 * workers, larger(row_blocks, 1))
    job["dx_panels"] = larger(ceil_div(inputs // PANEL, groups), 1)
    dx_tasks = row_blocks * ceil_div(inputs // PANEL, job["dx_panels"]) if of_x else 0

    # A task of the weights has a block of one direction's gates or projection, and one split of the rows.
    gate_blocks = ceil_div(layer.cell.gates * job["padded"], BLOCK_ROWS)
    if layer.cell.two_dz:
        gate_blocks = 2 * gate_blocks
    job["blocks"] = gate_blocks + ceil_div(layer.projection, BLOCK_ROWS)
    job["most_splits"] = ceil_div(_LEAST_WEIGHT_TASKS, directions * job["blocks"])
    job["matrix_size"] = directions * (layer.gates * (layer.inputs + layer.hidden) + layer.units * layer.projection)
    summed_rows = rows if of_parameters else 0
    splits = larger(smaller(job["most_splits"], ceil_div(summed_rows, LEAST_SPLIT_ROWS)), 1)
    job["weight_tasks"] = splits * directions * job["blocks"] if of_parameters else 0

    packed_rows = round_up(summed_rows, paired.DEPTH_GRAIN) // 2 if in_pairs else summed_rows
    job |= _reals(
        steps,
        layer,
        packed_x=packed_rows * inputs,
        packed_previous=packed_rows * (directions * hidden),
        packed_unprojected=packed_rows * (directions * units) if layer.projection else 0,
        parts=(splits - 1) * job["matrix_size"],
    )
    if in_pairs:
        spare = larger(spare, paired.room_for(BLOCK_DEPTH))
    block_room = BLOCK_ROWS * (BLOCK_DEPTH + max(inputs + hidden, units) + LANES)
    job |= _workspace(steps, job, layer, block_room + spare)

    vector_tasks = directions * layer.cell.summed_rows
    part_tasks = (splits > 1) * ceil_div(job["matrix_size"], ADDED_AT_ONCE)
    gradients.pack_inputs.launch(steps, layer.dtype, row_blocks if of_parameters else 0, workers, job)
    gradients.run_products.launch(steps, layer.dtype, job["weight_tasks"] + dx_tasks, workers, job)
    gradients.add_up.launch(steps, layer.dtype, vector_tasks + part_tasks if of_parameters else 0, workers, job)
