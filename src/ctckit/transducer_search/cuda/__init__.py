"""Launches a transducer's greedy search on a GPU."""

import functools

from ctckit.rnn.cuda.division import THREADS
from ctckit.rnn.layer import Cell
from ctckit.runtime.arrays import FLOAT_BYTES, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Int, Job, ceil_div, smaller
from ctckit.runtime.steps import Steps
from ctckit.transducer_search.cuda.division import Division
from ctckit.transducer_search.network import CONVOLUTION, Network

_MOST_TILES = 32  # of one launch; a block has a bit for each
_ALONE_THREADS = 512
_CHOICE_BYTES = 48  # at most, of the Choice that each warp of alone.cu hands in
_OPTIONAL = "first_sequence wave_sequences ranked mailboxes streams mailbox_vectors vectors"


def cell_file(cell: Cell) -> str:
    """Returns the header that has the predictor's arithmetic."""
    folder = "transducer_search/cuda" if cell == CONVOLUTION else "rnn/cells"
    return f"{folder}/{cell.name}.cuh"


@functools.cache
def program(name: str, cell: Cell) -> Program:
    return Program(__file__, f"{name}.cu", _OPTIONAL, CELL_FILE=cell_file(cell))


def constants(network: Network) -> Constants:
    """Returns what every program of a search must define."""
    named = network._asdict() | network.cell_activations._asdict()
    del named["cell"], named["cell_activations"]
    named["gates"] = network.cell.gates
    named["peephole_rows"] = network.cell.peephole_rows
    named["durations"] = len(network.durations)
    return tuple((name.upper(), value) for name, value in named.items())


def search(steps: Steps, gpu: Gpu, job: Job, network: Network, divided: Division | None) -> None:
    """Writes a search into a plan. With no division, each sequence is searched alone."""

    def launch_alone(kernel: str, sequences: Int, **fields: Int) -> None:
        launch = Launch(kernel, sequences, _ALONE_THREADS, _ALONE_THREADS // WARP * _CHOICE_BYTES)
        gpu.launch(steps, program("alone", network.cell), constants(network), job, launch, **fields)

    if divided is None:
        launch_alone("begin", job["sequences"])
    else:
        most = smaller(job["sequences"], _MOST_TILES * divided.sequences)
        mailbox_bytes = ceil_div(most, divided.sequences) * divided.tile_mailbox_bytes
        parts = {"ranked": 4 * most, "mailboxes": mailbox_bytes, "streams": divided.blocks * divided.block_stream_bytes}
        wave = {**steps.scratch(parts), "mailbox_vectors": mailbox_bytes // 16}
        pipeline = program("pipeline", network.cell)
        resident = Launch("pipeline", divided.blocks, THREADS, divided.shared_bytes, cooperative=True)
        with steps.repeat(ceil_div(job["sequences"], _MOST_TILES * divided.sequences)) as turn:
            wave["first_sequence"] = turn * most
            wave["wave_sequences"] = smaller(most, job["sequences"] - turn * most)
            launch_alone("begin", wave["wave_sequences"], **wave)
            gpu.launch(steps, pipeline, constants(network) + divided.constants, job, resident, **wave)

    vector_values = network.context * network.embedding_size + network.units + 2 * network.joint_size
    vector_bytes = vector_values * FLOAT_BYTES[real_dtype(network.dtype)]
    launch_alone("finish", job["sequences"], **steps.scratch({"vectors": job["sequences"] * vector_bytes}))
