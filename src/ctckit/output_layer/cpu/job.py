"""What the output layer's CPU kernels share. cuda/job.cuh says what the fields mean; a tile here holds reals."""

from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int32s, Int64s, Reals, inline

NO_CLASS = 2**31 - 1
TASK_ROWS = 16


class Nodes(NamedTuple):
    """The lattice's size, and the list of the nodes that get a row of logits."""

    sequences: int
    frames: int
    columns: int
    count: Int64s
    nodes: Int32s
    places: Int32s


class Picks(NamedTuple):
    """Which outputs each node picks, and what is kept for it between the passes."""

    classes: int
    outputs: int
    blank: int
    picks: int
    record: int
    chosen: Int32s
    softmax: Reals
    coefficients: Reals


class Tile(NamedTuple):
    """The rows and the chunk of classes that are being worked on."""

    first_row: int
    tile_rows: int
    first_class: int
    chunk_outputs: int
    chunk_width: int


@inline
def node_at(listed: Nodes, row: int) -> int:
    """Returns the node at that place of the list, or -1 past its end."""
    return listed.nodes[row] + 0 if row < listed.count[0] else -1


class Place(NamedTuple):
    """Where a node lies in the batch."""

    sequence: int
    frame: int
    column: int


@inline
def place_of(listed: Nodes, node: int) -> Place:
    line = node // listed.columns
    return Place(line // listed.frames, line % listed.frames, node % listed.columns)


@inline
def chosen_by(listed: Nodes, picks: Picks, node: int) -> Pointer:
    """Returns the classes that a node picks, besides the blank."""
    sequence, _, column = place_of(listed, node)
    return picks.chosen + (sequence * listed.columns + column) * (picks.picks - 1)


@inline
def output_of(picks: Picks, chosen: Pointer, entry: int) -> int:
    """Returns the output that an entry of a node's record stands for."""
    if entry >= picks.picks:
        return picks.classes + entry - picks.picks
    return picks.blank if entry == 0 else chosen[entry - 1] + 0
