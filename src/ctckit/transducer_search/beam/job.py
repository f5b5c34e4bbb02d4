"""What the search's kernels are given, and where one sequence's part of it lies."""

from typing import Annotated, Any, NamedTuple

from ctckit.beam.cpu.text import Language
from ctckit.beam.records import ENTRY, FINAL
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Float64s, Int32s, Int64s, inline
from ctckit.runtime.cpu.records import Record
from ctckit.transducer_search.beam.records import FIRST_LABEL, HYPOTHESIS, ROW, SEARCH

Hypotheses = Annotated[Pointer, HYPOTHESIS]
Rows = Annotated[Pointer, ROW]


class Beams(NamedTuple):
    """The searches of all sequences, and their requests to the network."""

    language: Language
    classes: int
    context: int
    max_symbols: int
    start: int
    moves: Int64s  # for each duration, how far a label moves and how far a blank does
    move_count: int
    blank_threshold: float
    duration_threshold: float
    hopes: int  # how many more are kept at a frame for the hotwords that they have begun

    sequences: int
    searches: Annotated[Pointer, SEARCH]
    pools: Hypotheses
    in_hand: Hypotheses  # a pool's worth for each sequence, and one spare
    pool_size: int
    pool_limit: int  # between two steps
    histories: Annotated[Pointer, ENTRY]
    history_size: int
    unsettled_limit: int
    finals: Annotated[Pointer, FINAL]  # a pool's worth for each sequence

    slot_count: int  # for each sequence, as are the next two counts
    slot_digests: Int64s
    slot_labels: Int32s
    answer_count: int
    answer_keys: Int64s
    answer_frames: Int64s
    answers: Float64s
    answer_stride: int
    most_rows: int
    frames_ahead: int
    guess_margin: float
    own_steps: Int32s  # each sequence's requests
    own_rows: Rows
    all_steps: Int32s  # those of all sequences, end to end
    all_rows: Rows
    totals: Int64s  # of those two lists

    numbers: Float64s  # each worker's scratch, as is the next
    places: Int32s
    scratch_stride: int


class Beam(NamedTuple):
    """One sequence's search, and the scratch memory of the worker that has it."""

    sequence: int
    search: Record
    pool: Any
    hand: Any
    history: Any
    numbers: Pointer
    places: Pointer


@inline
def step_size(context: int) -> int:
    """Returns how many int32 a request for a step of the predictor has."""
    return FIRST_LABEL + context
