"""What the CPU's greedy search is given."""

from typing import Annotated, NamedTuple

from ctckit.runtime.arrays import record
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, Reals
from ctckit.transducer_search.cpu.network import Layers
from ctckit.transducer_search.network import PROGRESS

# The first sequence that has had no slot yet, the lengths of the three lists, and the frames to score for each slot.
TALLY = record(longs="next_sequence searching advancing projecting window")
Progresses = Annotated[Pointer, PROGRESS]


class Search(NamedTuple):
    """The network, the rules, the results and the crew's scratch memory."""

    network: Layers
    frames: int
    sequences: int
    lengths: Int64s  # or null
    stop: Int64s  # null, or a word that is set when the caller gives up

    blank: int
    start: int
    max_symbols: int
    keeps_blanks: int
    durations: Int64s

    # A `State`, as an earlier search left it or null, and as this one leaves it.
    given_progress: Progresses
    given_recent: Int32s
    given_cells: Reals
    progress: Progresses
    recent: Int32s
    cells: Reals

    capacity: int  # of a sequence's row in the next four
    ids: Int64s
    starts: Int64s
    ends: Int64s
    confidences: Reals
    counts: Int64s
    scores: Float64s

    members: int  # of the crew
    board: Int64s
    tally: Annotated[Pointer, TALLY]
    last_step: Int64s  # -1 until it is known
    slots: int
    occupants: Int64s  # each slot's sequence, or -1
    searching: Int64s  # the slots in use
    advancing: Int64s  # those among them that have a new label
    projecting: Int64s  # those that have a new label or a new sequence
    wanted_columns: int  # of the joint; with fewer sequences than that, each gets several frames scored at once
    column_numbers: Int64s  # 0, 1, 2, ...
