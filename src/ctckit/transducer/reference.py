"""The definition of the transducer losses: slow, obvious, float64."""

import itertools
from collections.abc import Sequence

import numpy as np


def loss_and_gradients(
    logits: np.ndarray,
    target: Sequence[int],
    blank: int = 0,
    duration_logits: np.ndarray | None = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    fastemit: float = 0.0,
    modified: bool = False,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Returns the loss and gradients of one sequence of `(T, U + 1, C)` logits.

    The second gradient is that of the durations, or 0 for RNN-T.
    """
    frames, columns, _ = logits.shape
    scores = _log_softmax(logits)
    timing = _log_softmax(np.zeros((frames, columns, 1)) if duration_logits is None else duration_logits)
    # RNN-T is TDT with one duration of weight 1, which is a frame for the blank and none for a label.
    moves = [(1, int(modified))] if durations is None else [(duration, duration) for duration in durations]
    arcs = []  # (source, destination, class, index of the duration, log-weight), in the order of their sources
    for t, u, (index, (after_blank, after_label)) in itertools.product(range(frames), range(columns), enumerate(moves)):
        weight = timing[t, u, index] - sigma
        if after_blank > 0 and t + after_blank <= frames:
            arcs.append(((t, u), (t + after_blank, u), blank, index, weight + scores[t, u, blank]))
        if u < len(target) and t + after_label < frames + modified:
            weight += scores[t, u, target[u]] + delay_penalty * ((frames - 1) / 2 - t)
            arcs.append(((t, u), (t + after_label, u + 1), target[u], index, weight))

    before, after = np.full((2, frames + 1, columns), -np.inf)
    before[0, 0] = after[frames, len(target)] = 0
    for source, destination, _, _, weight in arcs:
        before[destination] = np.logaddexp(before[destination], before[source] + weight)
    for source, destination, _, _, weight in reversed(arcs):
        after[source] = np.logaddexp(after[source], weight + after[destination])

    shares = np.zeros_like(scores)
    duration_shares = np.zeros_like(timing)
    for source, destination, symbol, index, weight in arcs if after[0, 0] > -np.inf else ():
        share = np.exp(before[source] + weight + after[destination] - after[0, 0]) * (1 + fastemit * (symbol != blank))
        shares[source][symbol] += share
        duration_shares[source][index] += share
    visits = shares.sum(2, keepdims=True)
    return -after[0, 0], np.exp(scores) * visits - shares, np.exp(timing) * visits - duration_shares


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
