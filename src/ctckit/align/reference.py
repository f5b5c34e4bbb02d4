"""The definition of forced alignment: slow, obvious, float64."""

from collections.abc import Sequence

import numpy as np

SILENCE_SHARE = 1 / 16  # of its penalty, which a wildcard pays for a blank frame


def align(
    scores: np.ndarray, target: Sequence[int], blank: int = 0, skip_ends: bool = False, penalty: float = 1.0
) -> tuple[list[int] | None, float]:
    """Returns each frame's class on the best path through `(T, C)` scores, or None, and its log probability."""
    scores = scores - scores.max(1, keepdims=True)
    wildcard_scores = np.maximum(scores[:, blank] - penalty * SILENCE_SHARE, -penalty)
    with_wildcard = np.column_stack([scores, wildcard_scores])
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    emissions = with_wildcard[:, states]
    if skip_ends:
        passing_over = np.maximum(scores[:, blank], -penalty)
        emissions[:, 0] = emissions[:, -1] = passing_over
    may_skip = np.zeros(len(states), bool)
    may_skip[2:] = states[2:] != states[:-2]

    best = np.full(len(states), -np.inf)
    best[0] = 0
    steps_back = []
    for row in emissions:
        padded = np.concatenate([[-np.inf, -np.inf], best])
        from_one_back = padded[1:-1]
        from_two_back = np.where(may_skip, padded[:-2], -np.inf)
        choices = np.stack([best, from_one_back, from_two_back])
        steps_back.append(choices.argmax(0))
        best = choices.max(0) + row

    state = len(states) - 1  # the path ends in the last blank, or in the last label if that is better
    if len(target) and best[state - 1] > best[state]:
        state -= 1
    if best[state] == -np.inf:
        return None, -np.inf
    total = best[state] - np.logaddexp.reduce(scores, 1).sum()
    path = []
    for steps in reversed(steps_back):
        path.append(int(states[state]))
        state -= steps[state]
    return path[::-1], float(total)
