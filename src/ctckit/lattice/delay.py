"""The delay penalty, which both losses take.

It weighs a label by exp(penalty * (middle - t)). Kernels use exp(-|penalty| * distance), with the distance from the
frame that the penalty favours most. That is never above 1, and every path has the same labels, so the rest is fixed.
"""

from ctckit.runtime.arrays import word_of
from ctckit.runtime.checks import finite

_LARGEST_TOTAL = 1e8  # of a path's penalties; a probability below exp(-1.86e8) counts as 0


def penalty_word(penalty: float, frames: int, labels: int) -> int:
    """Returns the penalty as a field of a job."""
    penalty = finite("delay_penalty", penalty)
    if abs(penalty) * frames * labels > _LARGEST_TOTAL:
        raise ValueError(
            f"delay_penalty is {penalty}; times {frames} frames and {labels} labels, that is over {_LARGEST_TOTAL:g}"
        )
    return word_of(penalty)
