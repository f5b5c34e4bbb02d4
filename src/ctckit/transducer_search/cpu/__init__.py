"""A transducer's greedy search on the CPU.

A label is bound by reading the weights. So all the sequences in hand take each step together, and a crew of threads
shares out the rows of each matrix. A sequence that ends gives its slot to the next.
"""

from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cpu.crew import BOARD_WORDS, Crew, share, takes_part
from ctckit.runtime.cpu.kernel import Kernel, inline, noinline
from ctckit.runtime.cpu.memory import clear, is_null, read_count
from ctckit.runtime.sizes import Job, larger, smaller
from ctckit.runtime.steps import Steps
from ctckit.transducer_search.cpu import network as layers
from ctckit.transducer_search.cpu import progress
from ctckit.transducer_search.cpu.job import TALLY, Search
from ctckit.transducer_search.cpu.network import Places, slot_at
from ctckit.transducer_search.network import Network

_LONGEST_WINDOW = 4


@inline
def _refill(job: Search, number: int) -> bool:
    """Replaces a slot's sequence once it has ended. Returns whether the slot has a new one."""
    tally = job.tally[0]
    slot = slot_at(job.network, number)
    is_new = False
    while job.occupants[number] < 0 or not progress.goes_on(job, job.occupants[number]):
        if job.occupants[number] >= 0:
            progress.finish(job, job.occupants[number], slot)
        if tally.next_sequence == job.sequences:
            job.occupants[number] = -1
            return False
        progress.begin(job, tally.next_sequence, slot)
        job.occupants[number] = tally.next_sequence
        is_new = True
        tally.next_sequence += 1
    return is_new


@noinline
def _list_work(job: Search) -> None:
    """Lists the slots that each part of the next step is for."""
    tally = job.tally[0]
    tally.searching = tally.advancing = tally.projecting = 0
    for number in range(job.slots):
        is_new = _refill(job, number)
        if job.occupants[number] < 0:
            continue
        has_new_label = job.progress[job.occupants[number]].has_new_label
        job.searching[tally.searching] = number
        tally.searching += 1
        if has_new_label:
            job.advancing[tally.advancing] = number
            tally.advancing += 1
        if has_new_label or is_new:
            job.projecting[tally.projecting] = number
            tally.projecting += 1
    columns_each = job.wanted_columns // max(tally.searching, 1)
    tally.window = max(min(columns_each, _LONGEST_WINDOW), 1)


@inline
def _activate_windows(job: Search, crew: Crew) -> None:
    """Makes the joint's input for each frame of each sequence's window."""
    window = job.tally[0].window
    for index in range(job.tally[0].searching):
        sequence = job.occupants[job.searching[index]]
        slot = slot_at(job.network, job.searching[index])
        standing = job.progress[sequence]
        for ahead in range(window):
            frame = min(standing.frame + ahead, standing.length - 1)
            layers.activate(job.network, index * window + ahead, slot.predicted, sequence, frame, crew)


@Kernel
def prepare_transducer_search(job: Search, task: int, worker: int) -> None:
    """Clears the crew's board, and empties the slots."""
    clear(job.board, job.members * BOARD_WORDS)
    job.last_step[0] = -1
    job.tally[0].next_sequence = 0
    for number in range(job.slots):
        job.occupants[number] = -1
    for number in range(max(job.slots, job.wanted_columns)):
        job.column_numbers[number] = number


@Kernel
def transducer_search(job: Search, member: int, worker: int) -> None:
    """Takes one member of the crew through every step of the search."""
    crew = Crew(job.board, job.members, member)
    tally = job.tally[0]
    step = 0
    while True:
        while takes_part(crew):
            for _ in share(crew, 1):  # one part alone has this work
                _list_work(job)
                if tally.searching == 0 or (not is_null(job.stop) and read_count(job.stop)):
                    job.last_step[0] = step
        if read_count(job.last_step) == step:  # a member that is behind must not look at the lists
            return
        layers.advance_predictor(job.network, Places(job.advancing, tally.advancing), crew)
        while takes_part(crew):
            layers.project(job.network, Places(job.projecting, tally.projecting), crew)
            _activate_windows(job, crew)
        while takes_part(crew):
            layers.score(job.network, Places(job.column_numbers, tally.searching * tally.window), crew)
        while takes_part(crew):
            for index in share(crew, tally.searching):
                number = job.searching[index]
                progress.choose(job, job.occupants[number], slot_at(job.network, number), index * tally.window)
        step += 1


def search(steps: Steps, job: Job, network: Network) -> None:
    """Writes the search into a plan."""
    sizes = layers.sizes_of(network)
    real_bytes = FLOAT_BYTES[real_dtype(network.dtype)]
    sizes["wanted_columns"] = 8 if network.durations else 16  # RNN-T meets a blank on every frame
    slots = smaller(job["sequences"], layers.MOST_SLOTS)
    columns = larger(slots, sizes["wanted_columns"])
    members = layers.crew_size(steps, network, slots, job["frames"])

    parts = dict.fromkeys(["occupants", "searching", "advancing", "projecting"], 8 * slots)
    parts |= {
        "board": 8 * BOARD_WORDS * members,
        "tally": TALLY.itemsize,
        "last_step": 8,
        "column_numbers": 8 * columns,
    }
    parts["slot_memory"] = slots * (sizes["slot_stride"] * real_bytes)
    parts["column_memory"] = columns * (sizes["column_stride"] * real_bytes)
    job = {**job, **sizes, **steps.scratch(parts), "members": members, "slots": slots}
    prepare_transducer_search.launch(steps, network.dtype, tasks=1, workers=1, job=job)
    transducer_search.launch(steps, network.dtype, members, members, job)
