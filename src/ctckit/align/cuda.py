"""Launches forced alignment's CUDA kernels. `align.cu` says how the work is divided."""

from typing import Any

from ctckit.align.reference import SILENCE_SHARE
from ctckit.runtime.arrays import Device, ceil_div, round_up
from ctckit.runtime.cuda import WARP, Constants, Launch, Program, row_constants, row_reading

PROGRAM = Program(__file__, "align.cu")
CHOICE_BYTES = 256 << 20  # a batch whose choices take more is swept in segments
CHECKPOINT_BYTES = 256 << 20
_THREADS, _PAIRS, _STRETCH = 256, 4, 256  # as in align.cu
_FRAME_BYTES = 40
_SWEEP_SHARED_BYTES = _FRAME_BYTES * _STRETCH + 16 * (_THREADS + 1)


def constants(dtype: str, reading: tuple[int, int]) -> Constants:
    return *row_constants(dtype, reading), ("SILENCE_SHARE", SILENCE_SHARE)


def align(device: Device, dtype: str, given: dict[str, int]) -> None:
    gpu: Any = device.gpu
    frames, sequences, reading = given["frames"], given["sequences"], row_reading(given["classes"])
    padded = round_up(given["width"] + 1, _PAIRS)
    lattice_bytes = 16 * sequences * padded
    segment = round_up(max(frames, 1), _STRETCH)
    if sequences * frames * padded // _PAIRS > CHOICE_BYTES:
        # Past the budget for checkpoints, they and one segment's choices take equal room.
        spacing = min(frames * lattice_bytes // CHECKPOINT_BYTES, round((64 * frames * padded) ** (1 / 3)))
        segment = round_up(max(spacing, 1), _STRETCH)
    firsts = range(0, frames, segment)
    in_segments = len(firsts) > 1
    window = min(padded, segment + 2 * _PAIRS) if in_segments else padded
    parts = {
        "rows": _FRAME_BYTES * sequences * frames,
        "states": 4 * sequences,
        "choices": sequences * segment * window // _PAIRS,
    }
    addresses, _memory = device.workspace(parts | {"lattices": (2 + len(firsts[1:])) * lattice_bytes})
    job = (
        PROGRAM.blank_job
        | given
        | addresses
        | {"padded": padded, "segment": segment, "choice_stride": window // _PAIRS}
    )
    spare, other_spare, *checkpoints = [job["lattices"] + index * lattice_bytes for index in range(2 + len(firsts[1:]))]

    def launch(kernel: str, blocks: int, threads: int, shared: int = 0) -> None:
        gpu.launch(PROGRAM, constants(dtype, reading), PROGRAM.pack(job), Launch(kernel, blocks, threads, shared))

    def sweep(index: int, pairs: int, result: int | None) -> None:
        """One segment, from its checkpoint, into `result` or else a spare lattice."""
        threads = min(round_up(ceil_div(pairs, _PAIRS), WARP), _THREADS)
        job["tiles"] = max(ceil_div(pairs - _STRETCH, _PAIRS * _THREADS - _STRETCH), 1)
        job["after"], job["segment_start"] = checkpoints[index - 1] if index else 0, firsts[index]
        stretches = range(firsts[index], min(firsts[index] + segment, frames), _STRETCH)
        for job["first"] in stretches:
            job["before"], job["after"] = job["after"], other_spare if job["after"] == spare else spare
            job["after"] = result if result and job["first"] == stretches[-1] else job["after"]
            launch("sweep", sequences * job["tiles"], threads, _SWEEP_SHARED_BYTES)

    if frames:
        launch("read_rows", ceil_div(sequences * frames * reading[0], _THREADS), _THREADS)
    job["records"] = not in_segments
    for index, checkpoint in zip(range(len(firsts)), [*checkpoints, None], strict=False):
        sweep(index, padded, checkpoint)
    launch("choose_ends", sequences, _THREADS, 8 * _THREADS)
    job["records"], job["windowed"] = True, in_segments
    for index in reversed(range(len(firsts))):
        if in_segments:
            sweep(index, window, None)
        launch("trace", sequences, WARP)
    if frames:
        launch("write_tokens", ceil_div(sequences * frames, _THREADS), _THREADS)
        launch("write_path", ceil_div(sequences * frames, _THREADS), _THREADS)
