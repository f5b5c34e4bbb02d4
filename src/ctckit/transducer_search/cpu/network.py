"""The network on the CPU, for both searches. A function that takes a crew does one member's share, for all slots."""

from typing import NamedTuple

from ctckit.output_layer.cpu.activation import activate_joint
from ctckit.rnn.cells.common import Advance, Cells
from ctckit.rnn.cells.simd import step_forward
from ctckit.rnn.layer import CELLS
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.crew import Crew, share, takes_part
from ctckit.runtime.cpu.kernel import Int64s, Reals, Scores, inline, noinline, workers_for
from ctckit.runtime.cpu.memory import at_address, copy, load, load_first, store, store_first
from ctckit.runtime.cpu.simd import maximum
from ctckit.runtime.sizes import Int, larger, round_up
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES
from ctckit.transducer_search.cpu.products import Columns, multiply, rows_of
from ctckit.transducer_search.network import LayerWeights, Network

MOST_SLOTS = 128  # more would not read the weights less often, and would leave the second-level cache
_INPUT, _HIDDEN, _INPUT_BIAS, _HIDDEN_BIAS, _PEEPHOLES, _ADDRESSES = range(len(LayerWeights._fields) + 1)
_WEIGHTS_A_NANOSECOND = 8
_MULTIPLIES_A_NANOSECOND = 50
_NANOSECONDS_A_MEMBER = 6000  # of a step, which has about six meetings of the crew


class Layers(NamedTuple):
    """The frames, the network's sizes and weights, and the memory for its vectors."""

    encoded: Scores
    sequence_stride: int
    frame_stride: int

    # A `Network`, with its cell as a place in CELLS, or -1 for a convolution.
    cell: int
    gates: int
    takes_summed_z: int
    gate: int
    candidate: int
    state: int
    output_gate: int
    layer_count: int
    embedding_size: int
    context: int
    groups: int
    units: int
    padded_units: int
    joint_size: int
    joint_activation: int
    classes: int
    duration_count: int

    embedding: Scores
    layers: Int64s  # for each layer, the addresses of its `LayerWeights`
    projection: Scores
    projection_bias: Scores
    joint: Scores
    joint_bias: Scores

    slot_memory: Reals
    slot_stride: int
    column_memory: Reals  # the joint's input, and then its logits
    column_stride: int


class Places(NamedTuple):
    """A list of slots, or of the joint's columns."""

    numbers: Pointer
    size: int


class Slot(NamedTuple):
    """The vectors of one text that the predictor has in hand. Those of layers are `padded_units` apart."""

    h: Pointer
    new_h: Pointer  # waits here until every thread has read the old one
    c: Pointer
    z: Pointer
    hidden_z: Pointer
    predicted: Pointer
    embedded: Pointer  # each channel's values for the recent labels lie together, as a convolution's weights do


@inline
def slot_at(network: Layers, number: int) -> Slot:
    """Returns where the vectors of the slot of that number lie."""
    h = network.slot_memory + number * network.slot_stride
    new_h = h + network.layer_count * network.padded_units
    c = new_h + network.layer_count * network.padded_units
    z = c + network.layer_count * network.padded_units
    hidden_z = z + network.gates * network.padded_units
    predicted = hidden_z + network.gates * network.padded_units
    return Slot(h, new_h, c, z, hidden_z, predicted, predicted + network.joint_size)


def sizes_of(network: Network) -> dict[str, int]:
    """Returns the fields of `Layers` that follow from the network."""
    padded_units = round_up(network.units, LANES)
    unit_vectors = 3 * network.layers + 2 * network.cell.gates
    slot_values = unit_vectors * padded_units + network.joint_size + network.context * network.embedding_size
    return {
        **network.cell_activations._asdict(),
        "cell": CELLS.index(network.cell) if network.is_recurrent else -1,
        "gates": network.cell.gates,
        "takes_summed_z": not network.cell.two_dz,
        "layer_count": network.layers,
        "embedding_size": network.embedding_size,
        "context": network.context,
        "groups": network.groups,
        "units": network.units,
        "joint_size": network.joint_size,
        "joint_activation": network.joint_activation,
        "classes": network.classes,
        "duration_count": len(network.durations),
        "padded_units": padded_units,
        "slot_stride": _odd_lines(slot_values),
        "column_stride": _odd_lines(network.joint_size + network.outputs),
    }


def _odd_lines(values: int) -> int:
    """Rounds up to an odd number of cache lines, so that the same vector of many slots falls into different sets."""
    return round_up(values, 16) | 16


def crew_size(steps: Steps, network: Network, slots: Int, turns: Int) -> Int:
    """Returns how many threads pay for a launch that takes so many slots through the network so many times."""
    weights = network.weight_count
    nanoseconds = weights // _WEIGHTS_A_NANOSECOND + slots * weights // _MULTIPLIES_A_NANOSECOND
    most_members = larger(nanoseconds // _NANOSECONDS_A_MEMBER, 1)
    return workers_for(steps, most_members, nanoseconds * turns)


@noinline
def embed(network: Layers, slot: Slot, labels: Pointer) -> None:
    """Makes the recent labels the predictor's input. -1 gives zeros."""
    for tap in range(network.context):
        for channel in range(network.embedding_size):
            value = network.embedding[labels[tap] * network.embedding_size + channel] if labels[tap] >= 0 else 0
            slot.embedded[channel * network.context + tap] = value


@inline
def load_cells(network: Layers, slot: Slot, cells: Pointer) -> None:
    """Fills a slot from a kept state, which holds h and then c for each layer."""
    for layer in range(network.layer_count):
        kept = cells + 2 * layer * network.units
        at = layer * network.padded_units
        copy(slot.h + at, kept, network.units)
        copy(slot.new_h + at, kept, network.units)
        copy(slot.c + at, kept + network.units, network.units)


@inline
def save_cells(network: Layers, h: Pointer, c: Pointer, cells: Pointer) -> None:
    """Keeps a slot's h and c in the form that `load_cells` reads."""
    for layer in range(network.layer_count):
        kept = cells + 2 * layer * network.units
        at = layer * network.padded_units
        copy(kept, h + at, network.units)
        copy(kept + network.units, c + at, network.units)


@inline
def _members_rows(crew: Crew, rows: int) -> tuple[int, int]:
    """Returns where the member's rows start and end. They start at a multiple of LANES."""
    vectors = share(crew, (rows + LANES - 1) // LANES)
    return min(vectors.start * LANES, rows), min(vectors.stop * LANES, rows)


@inline
def _parameter(network: Layers, layer: int, kind: int) -> Pointer:
    """Returns one of a layer's `LayerWeights`, or null."""
    return at_address(network.embedding, network.layers[layer * _ADDRESSES + kind])


@inline
def _columns(network: Layers, places: Places, vectors: Pointer, results: Pointer) -> Columns:
    """Takes the vectors of the listed slots, from where they are in the first slot."""
    return Columns(vectors, results, network.slot_stride, places.numbers, places.size)


@inline
def _multiply_gates(
    network: Layers, weights: Pointer, biases: Pointer, depth: int, columns: Columns, crew: Crew
) -> None:
    """Computes the member's units of each gate. They take turns, LANES units at a time, as the cells want them."""
    first, last = _members_rows(crew, network.units)
    for gate in range(network.gates):
        for unit in range(first, last, LANES):
            rows = rows_of(weights, biases, gate * network.units + unit, min(LANES, last - unit), depth)
            results = columns.results + (network.gates * unit + gate * LANES)
            multiply(rows, Columns(columns.vectors, results, columns.stride, columns.slots, columns.width))


@noinline
def _advance_layer(network: Layers, layer: int, places: Places, crew: Crew) -> None:
    """Moves c on, and writes the new h."""
    vectors = slot_at(network, 0)
    at = layer * network.padded_units
    x = vectors.embedded if layer == 0 else vectors.new_h + (at - network.padded_units)
    inputs = network.embedding_size if layer == 0 else network.units
    weights = _parameter(network, layer, _INPUT)
    biases = _parameter(network, layer, _INPUT_BIAS)
    columns = _columns(network, places, x, vectors.z)
    _multiply_gates(network, weights, biases, inputs, columns, crew)

    weights = _parameter(network, layer, _HIDDEN)
    biases = _parameter(network, layer, _HIDDEN_BIAS)
    columns = _columns(network, places, vectors.h + at, vectors.hidden_z)
    _multiply_gates(network, weights, biases, network.units, columns, crew)

    first, last = _members_rows(crew, network.units)
    padded_last = (last + LANES - 1) & -LANES
    peepholes = _parameter(network, layer, _PEEPHOLES)
    nothing_saved = at_address(vectors.z, 0)
    cells = Cells(
        network.units,
        network.padded_units,
        0,
        peepholes,
        network.gate,
        network.candidate,
        network.state,
        network.output_gate,
    )
    for index in range(places.size):
        slot = slot_at(network, places.numbers[index])
        if network.takes_summed_z:
            for place in range(network.gates * first, network.gates * padded_last, LANES):
                store(slot.z + place, load(slot.z + place) + load(slot.hidden_z + place))
        rows = Advance(slot.z, slot.hidden_z, slot.new_h + at, slot.c + at, slot.new_h + at, nothing_saved)
        step_forward(network.cell, cells, first, last, rows)


@noinline
def _convolve(network: Layers, places: Places, crew: Crew) -> None:
    """Writes the new h of a stateless predictor."""
    vectors = slot_at(network, 0)
    first, last = _members_rows(crew, network.units)
    group_units = network.units // network.groups
    depth = network.embedding_size // network.groups * network.context
    unit = first
    while unit < last:
        group = unit // group_units
        count = min(last, (group + 1) * group_units) - unit
        rows = rows_of(_parameter(network, 0, _INPUT), _parameter(network, 0, _INPUT_BIAS), unit, count, depth)
        multiply(rows, _columns(network, places, vectors.embedded + group * depth, vectors.new_h + unit))
        unit += count
    for index in range(places.size):
        new_h = slot_at(network, places.numbers[index]).new_h
        for unit in range(first, last, LANES):
            store(new_h + unit, maximum(0, load(new_h + unit)))


@inline
def advance_predictor(network: Layers, places: Places, crew: Crew) -> None:
    """Takes a round of the crew for each layer."""
    for layer in range(network.layer_count):
        while takes_part(crew):
            if network.cell < 0:
                _convolve(network, places, crew)
            else:
                _advance_layer(network, layer, places, crew)


@noinline
def project(network: Layers, places: Places, crew: Crew) -> None:
    """Projects the new h. A member's rows are those that it then reads in `activate`."""
    vectors = slot_at(network, 0)
    first, last = _members_rows(crew, network.joint_size)
    top_h = vectors.new_h + (network.layer_count - 1) * network.padded_units
    rows = rows_of(network.projection, network.projection_bias, first, last - first, network.units)
    multiply(rows, _columns(network, places, top_h, vectors.predicted + first))


@noinline
def activate(network: Layers, column: int, predicted: Pointer, sequence: int, frame: int, crew: Crew) -> None:
    """Makes one column of the joint's input."""
    first, last = _members_rows(crew, network.joint_size)
    encoded = network.encoded + (sequence * network.sequence_stride + frame * network.frame_stride)
    activated = network.column_memory + column * network.column_stride
    for at in range(first, last, LANES):
        total = load_first(predicted + at, last - at, 0) + load_first(encoded + at, last - at, 0)
        store_first(activated + at, last - at, activate_joint(network.joint_activation, total))


@inline
def logits_at(network: Layers, column: int) -> Pointer:
    return network.column_memory + (column * network.column_stride + network.joint_size)


@noinline
def score(network: Layers, columns: Places, crew: Crew) -> None:
    """Writes the logits of each listed column."""
    first, last = _members_rows(crew, network.classes + network.duration_count)
    rows = rows_of(network.joint, network.joint_bias, first, last - first, network.joint_size)
    logits = logits_at(network, 0) + first
    multiply(rows, Columns(network.column_memory, logits, network.column_stride, columns.numbers, columns.size))
