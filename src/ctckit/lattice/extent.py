"""One sequence's lengths and labels, as CPU kernels read them. `targets.py` has checked them."""

from typing import NamedTuple

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Int64s, inline
from ctckit.runtime.cpu.memory import is_null


class Labels(NamedTuple):
    """The fields of a job that say where a batch's lengths and labels are."""

    input_lengths: Int64s
    target_lengths: Int64s
    labels: Int64s
    label_starts: Int64s
    label_stride: int


@inline
def extent_of(given: Labels, sequence: int, all_frames: int) -> tuple[int, int, Pointer]:
    """Returns the frames in use, the target's length, and its labels."""
    start = sequence * given.label_stride if is_null(given.label_starts) else given.label_starts[sequence]
    frames = all_frames if is_null(given.input_lengths) else given.input_lengths[sequence]
    return frames, given.target_lengths[sequence], given.labels + start
