"""The definition of the CTC loss: slow, obvious, float64."""

from collections.abc import Sequence

import numpy as np


def loss_and_gradient(
    logits: np.ndarray,
    target: Sequence[int],
    blank: int = 0,
    normalize: bool = True,
    merge_repeated: bool = True,
    delay_penalty: float = 0.0,
) -> tuple[float, np.ndarray]:
    """Returns the loss and gradient of one sequence of `(T, C)` scores.

    An impossible target has loss `inf` and gradient 0.
    """
    scores = np.asarray(logits, np.float64)
    if normalize:
        scores = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    if len(scores) == 0:
        return (np.inf if len(target) else 0.0), scores
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    emissions = scores[:, states]
    is_label = np.arange(len(states)) % 2 == 1
    earliness = len(scores) // 2 - np.arange(len(scores))
    bonus = np.outer(delay_penalty * earliness, is_label)  # for entering a state
    none = np.zeros_like(bonus)
    before = _arrivals(emissions, states, merge_repeated, entering=bonus, leaving=none)
    # The paths onwards from a state are those that arrive at it when frames and states both run backwards.
    after = _arrivals(np.flip(emissions), np.flip(states), merge_repeated, entering=none, leaving=np.flip(bonus))
    after = np.flip(after)
    through = before + emissions + after
    total = np.logaddexp.reduce(through[0])
    if total == -np.inf:
        return np.inf, np.zeros_like(scores)
    gradient = np.exp(scores) if normalize else np.zeros_like(scores)
    np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return float(-total), gradient


def _arrivals(
    emissions: np.ndarray, states: np.ndarray, merge_repeated: bool, entering: np.ndarray, leaving: np.ndarray
) -> np.ndarray:
    """Returns the log-probability of reaching each state at each frame, before that frame's emission."""
    is_label = np.arange(len(states)) % 2 == 1
    may_stay = ~is_label | merge_repeated
    may_skip = is_label & ((states != np.roll(states, 2)) | (not merge_repeated))
    arrivals = np.full(emissions.shape, -np.inf)
    arrivals[0, :2] = entering[0, :2]
    for frame in range(1, len(emissions)):
        previous = arrivals[frame - 1] + emissions[frame - 1]
        left = np.concatenate([[-np.inf, -np.inf], previous + leaving[frame - 1]])
        moved = np.logaddexp(left[1:-1], np.where(may_skip, left[:-2], -np.inf)) + entering[frame]
        arrivals[frame] = np.logaddexp(np.where(may_stay, previous, -np.inf), moved)
    return arrivals
