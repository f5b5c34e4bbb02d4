"""Launches forced alignment's CUDA kernels. `align.cu` says how the work is divided."""

from ctckit.align.reference import SILENCE_SHARE
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program, RowReading, row_constants, row_reading
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, root, round_up, smaller, where
from ctckit.runtime.steps import Steps

PROGRAM = Program(__file__, "align.cu", optional="before after first records segment_start tiles windowed")
CHOICE_BYTES = 256 << 20  # a batch whose choices take more is swept in segments
CHECKPOINT_BYTES = 256 << 20
# These three are as in align.cu.
_THREADS = 256
_PAIRS = 4
_STRETCH = 256
_FRAME_BYTES = 40
_SWEEP_SHARED_BYTES = _FRAME_BYTES * _STRETCH + 16 * (_THREADS + 1)


def constants(dtype: str, reading: RowReading) -> Constants:
    return *row_constants(dtype, reading), ("SILENCE_SHARE", SILENCE_SHARE)


def align(steps: Steps, gpu: Gpu, job: Job, dtype: str, classes: int) -> None:
    """Sweeps the lattice forwards, traces the best path back, and writes the results."""
    frames = job["frames"]
    sequences = job["sequences"]
    reading = row_reading(classes)
    padded = round_up(job["width"] + 1, _PAIRS)
    rows = frames * sequences
    lattice_bytes = 16 * sequences * padded
    # Past the budget for checkpoints, they and one segment's choices take equal room.
    spacing = smaller(frames * lattice_bytes // CHECKPOINT_BYTES, root(64 * frames * padded, 3))
    has_too_many_choices = rows * padded // _PAIRS > CHOICE_BYTES
    segment = round_up(larger(where(has_too_many_choices, spacing, frames), 1), _STRETCH)
    segments = ceil_div(frames, segment)
    in_segments = segments > 1
    last = segments - 1
    window = where(in_segments, smaller(padded, segment + 2 * _PAIRS), padded)
    parts = {"rows": _FRAME_BYTES * rows, "states": 4 * sequences, "choices": sequences * segment * window // _PAIRS}
    parts |= {"spares": 2 * lattice_bytes, "checkpoints": larger(last, 0) * lattice_bytes}
    job = {**job, **steps.scratch(parts), "padded": padded, "segment": segment, "choice_stride": window // _PAIRS}

    def launch(*launches: Launch, **fields: Int) -> None:
        gpu.launch(steps, PROGRAM, constants(dtype, reading), job, *launches, **fields)

    def spare(stretch: Int) -> Int:
        """Returns the lattice that a stretch leaves."""
        return job["spares"] + (stretch & 1) * lattice_bytes

    def checkpoint(index: Int) -> Int:
        """Returns the lattice at a segment's start; null for the first."""
        return (index > 0) * (job["checkpoints"] + (index - 1) * lattice_bytes)

    def last_stretch(index: Int) -> Int:
        return (smaller(segment, frames - index * segment) - 1) // _STRETCH

    def sweep(index: Int, pairs: Int, keeps: Int, **fields: Int) -> None:
        """Sweeps one segment from its checkpoint, and if it `keeps` then into the next checkpoint."""
        threads = smaller(round_up(ceil_div(pairs, _PAIRS), WARP), _THREADS)
        tiles = larger(ceil_div(pairs - _STRETCH, _PAIRS * _THREADS - _STRETCH), 1)
        with steps.repeat(last_stretch(index) + 1) as stretch:
            before = where(stretch > 0, spare(stretch - 1), checkpoint(index))
            is_last = 1 - (stretch < last_stretch(index))
            after = where(keeps * is_last, checkpoint(index + 1), spare(stretch))
            start = index * segment
            first = start + stretch * _STRETCH
            kernel = Launch("sweep", sequences * tiles, threads, _SWEEP_SHARED_BYTES)
            launch(kernel, before=before, after=after, segment_start=start, first=first, tiles=tiles, **fields)

    launch(Launch("read_rows", ceil_div(rows * reading.group, _THREADS), _THREADS))
    with steps.repeat(segments) as index:
        sweep(index, padded, keeps=index < last, records=1 - in_segments)
    launch(Launch("choose_ends", sequences, _THREADS, 8 * _THREADS), after=spare(last_stretch(last)))
    with steps.repeat(segments) as turn:
        with steps.when(in_segments):
            sweep(last - turn, window, keeps=0, records=1, windowed=1)
        launch(Launch("trace", sequences, WARP), segment_start=(last - turn) * segment, windowed=in_segments)
    blocks = ceil_div(rows, _THREADS)
    launch(Launch("write_tokens", blocks, _THREADS), Launch("write_path", blocks, _THREADS))
