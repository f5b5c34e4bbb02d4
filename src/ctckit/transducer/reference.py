"""The definition of the transducer losses: slow, obvious, float64."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class _Arc(NamedTuple):
    """A move from one node to another. A node is a frame and a count of labels."""

    source: tuple[int, int]
    destination: tuple[int, int]
    symbol: int
    duration_index: int
    log_weight: float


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
    last_label_frame = frames if modified else frames - 1  # where a label may arrive
    arcs = []  # in the order of their sources
    for t, u in itertools.product(range(frames), range(columns)):
        for index, (after_blank, after_label) in enumerate(moves):
            weight = timing[t, u, index] - sigma
            if after_blank > 0 and t + after_blank <= frames:
                arcs.append(_Arc((t, u), (t + after_blank, u), blank, index, weight + scores[t, u, blank]))
            if u < len(target) and t + after_label <= last_label_frame:
                weight += scores[t, u, target[u]] + delay_penalty * ((frames - 1) / 2 - t)
                arcs.append(_Arc((t, u), (t + after_label, u + 1), target[u], index, weight))

    before, after = np.full((2, frames + 1, columns), -np.inf)
    before[0, 0] = after[frames, len(target)] = 0
    for arc in arcs:
        before[arc.destination] = np.logaddexp(before[arc.destination], before[arc.source] + arc.log_weight)
    for arc in reversed(arcs):
        after[arc.source] = np.logaddexp(after[arc.source], arc.log_weight + after[arc.destination])
    total = after[0, 0]

    shares = np.zeros_like(scores)
    duration_shares = np.zeros_like(timing)
    if total > -np.inf:
        for arc in arcs:
            share = np.exp(before[arc.source] + arc.log_weight + after[arc.destination] - total)
            if arc.symbol != blank:
                share *= 1 + fastemit
            shares[arc.source][arc.symbol] += share
            duration_shares[arc.source][arc.duration_index] += share
    visits = shares.sum(2, keepdims=True)
    return -total, np.exp(scores) * visits - shares, np.exp(timing) * visits - duration_shares


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
