"""The definition of forced alignment: slow, obvious, float64."""

from collections.abc import Sequence

import numpy as np

SILENCE_SHARE = 1 / 16  # of its penalty, which a wildcard pays for a blank frame


def align(
    scores: np.ndarray, target: Sequence[int], blank: int = 0, skip_ends: bool = False, penalty: float = 1.0
) -> tuple[list[int] | None, float]:
    """Returns each frame's class on the best path through `(T, C)` scores, or None, and its log probability."""
    scores, anything = scores - scores.max(1, keepdims=True), np.full(len(scores), -penalty)
    with_wildcard = np.c_[scores, np.maximum(scores[:, blank] - penalty * SILENCE_SHARE, anything)]
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    emissions = with_wildcard[:, states]
    if skip_ends:
        emissions[:, [0, -1]] = np.maximum(scores[:, blank], anything)[:, None]
    may_skip = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    best = np.r_[0, np.full(len(states) - 1, -np.inf)]
    steps_back = []
    for row in emissions:
        padded = np.r_[-np.inf, -np.inf, best]
        choices = np.stack([best, padded[1:-1], np.where(may_skip, padded[:-2], -np.inf)])
        steps_back.append(choices.argmax(0))
        best = choices.max(0) + row
    state = len(states) - 1 - int(best[::-1][:2].argmax())
    if best[state] == -np.inf:
        return None, -np.inf
    total = best[state] - np.logaddexp.reduce(scores, 1).sum()
    path = []
    for steps in reversed(steps_back):
        path.append(int(states[state]))
        state -= steps[state]
    return path[::-1], float(total)
