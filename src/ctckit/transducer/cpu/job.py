"""What the transducer's CPU kernels share: the lattice's layout in memory, and the parts of their jobs.

A strip is LANES columns, one to a lane. Lane i runs i frames late, so a step's nodes lie on an anti-diagonal.
Each step of a strip has a record of planes, and a plane is two vectors:

    plane       after the rows                     after the sweep
    SOFTMAX     shift, reciprocal sum              shift, reciprocal sum times visits
    BLANK       its logarithm, from `split_log`    its share
    LABEL       the same                           its share
    DURATIONS   each one's logit                   its gradient
"""

from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int32s, Reals, Scores, inline
from ctckit.runtime.target import LANES

PLANE = 2 * LANES
SOFTMAX, BLANK, LABEL, DURATIONS = range(0, 4 * PLANE, PLANE)


class Lattice(NamedTuple):
    """The batch's sizes, and its lattices' records."""

    sequences: int
    frames: int
    columns: int
    classes: int
    blank: int
    normalize: int
    duration_count: int
    records: Reals  # (B, strips, T + LANES - 1, planes, PLANE)
    strips: int
    extents: Int32s  # (B, 2): the frames and labels in use
    column_labels: Int32s  # (B, columns)


class Logits(NamedTuple):
    """The `(B, T, columns, classes)` scores, and how many of their frames a task has."""

    scores: Scores
    sequence_stride: int
    frame_stride: int
    column_stride: int
    task_frames: int  # counted on from one sequence to the next


@inline
def record_size(lattice: Lattice) -> int:
    return DURATIONS + PLANE * lattice.duration_count


@inline
def record(lattice: Lattice, sequence: int, strip: int, step: int) -> Pointer:
    """Returns the record of one step of a strip."""
    steps = lattice.frames + LANES - 1
    return lattice.records + ((sequence * lattice.strips + strip) * steps + step) * record_size(lattice)


@inline
def node(lattice: Lattice, sequence: int, frame: int, column: int) -> Pointer:
    """Returns a node's lane of its record."""
    lane = column & (LANES - 1)
    return record(lattice, sequence, column // LANES, frame + lane) + lane
