"""Greedy CTC decoding: each frame's best class, with repeats merged and blanks dropped."""

from ctckit.greedy import plan
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.frontends import as_array, device_of, frontend_of
from ctckit.text.results import Tokens


def greedy_decode(
    scores: Array,
    lengths: Integers = None,
    *,
    blank: int | None = 0,
    merge_repeated: bool = True,
    batch_first: bool = False,
    allowed: Integers | set[int] = None,
    confidence: bool = False,
) -> Tokens:
    """Returns the labels along each sequence's best path, with their frames.

    The arg max moves only to a strictly greater score: ties go to the lowest class, and NaN wins only there.

    Args:
        scores: `(T, B, C)`, `(B, T, C)` with `batch_first`, or `(T, C)` for one sequence. It may be a pyopencl array.
        lengths: Frames in use; None means all. Later frames are never read.
        blank: The blank class. Negative counts from the end. With None, no class is dropped.
        merge_repeated: Whether equal neighbouring frames give one token. Blanks are dropped after merging.
        batch_first: Whether the batch axis of `scores` comes before time.
        allowed: The classes that may be chosen. The blank always may.
        confidence: Also give each token's mean softmax probability, which needs logits or logarithms.

    Example:
        >>> import numpy as np
        >>> tokens = greedy_decode(np.eye(3)[[1, 1, 0, 1, 2, 2]])
        >>> tokens.tolist(), tokens.unpadded(tokens.starts), tokens.unpadded(tokens.ends)
        ([1, 1, 2], [0, 3, 4], [2, 4, 6])
    """
    scores = as_array("scores", scores, or_opencl=True)
    if isinstance(allowed, set | frozenset | range):
        allowed = list(allowed)
    options = plan.Options(blank, merge_repeated, batch_first, confidence)
    frontend = frontend_of(scores)
    if frontend is not None:
        return Tokens(*frontend.greedy_decode(scores, lengths, allowed, options))
    return Tokens(*plan.decode(device_of(scores), scores, lengths, allowed, options))
