"""Forced alignment: the likeliest path that spells a given target."""

import numpy as np

from ctckit.align import plan
from ctckit.lattice.targets import Labelling
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.frontends import as_array, frontend_of
from ctckit.text.results import Alignment, Tokens


def forced_align(
    scores: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    *,
    batch_first: bool = False,
    wildcard: bool = False,
    skip_ends: bool = False,
    wildcard_penalty: float = 1.0,
    max_target_length: int | None = None,
) -> Alignment:
    """Returns each sequence's best path: the true one, with no band or window, and the same one on every device.

    Scores, targets and lengths are as for `ctc_loss`. A sequence that cannot be aligned gets score `-inf` and token
    length -1, and `explain` says why. Of equally good paths, the one that reaches each state earliest wins.

    Args:
        wildcard: Allows the label C, one past the last class, which matches any frames at `wildcard_penalty` below
            their best class. It leaves the silence around it to the blank.
        skip_ends: Lets the blanks before the first label and after the last pass over speech at that penalty.

    Example:
        >>> alignment = forced_align(9 * np.eye(3)[[1, 2, 2, 0, 0]], [1, 2])
        >>> alignment.path.tolist(), alignment.tokens.unpadded(alignment.tokens.ends)
        ([1, 2, 2, 0, 0], [1, 3])
    """
    scores = as_array("scores", scores)
    if not (isinstance(wildcard_penalty, int | float | np.number) and 0 < wildcard_penalty <= 1e6):
        raise ValueError(f"wildcard_penalty must be above 0 and at most a million, not {wildcard_penalty!r}")
    labelling = Labelling(targets, input_lengths, target_lengths)
    options = plan.Options(
        blank, batch_first, bool(wildcard), bool(skip_ends), float(wildcard_penalty), max_target_length
    )
    frontend = frontend_of(scores)
    if frontend is not None:
        path, totals, *tokens = frontend.forced_align(scores, labelling, options)
        return Alignment(path, totals, Tokens(*tokens))
    path, totals, *tokens = plan.align(NUMPY, scores, labelling, options)
    return Alignment(path, totals[()], Tokens(*tokens))
