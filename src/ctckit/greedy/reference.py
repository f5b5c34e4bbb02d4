"""The definition of greedy decoding: slow, obvious, float64."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np


def decode(
    scores: np.ndarray, blank: int = 0, merge_repeated: bool = True, allowed: Iterable[int] | None = None
) -> list[tuple[int, int, int, float]]:
    """Returns (class, start, end, confidence) of each token of one sequence of `(T, C)` scores."""
    scores = np.asarray(scores, np.float64)
    candidates = range(scores.shape[1]) if allowed is None else sorted({blank, *allowed})
    winners = [max(candidates, key=row.__getitem__) for row in scores]  # moves only to a greater score
    with np.errstate(invalid="ignore"):
        probabilities = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    tokens = []
    if merge_repeated:
        runs = [list(run) for _, run in groupby(range(len(scores)), key=winners.__getitem__)]
    else:
        runs = [[frame] for frame in range(len(scores))]
    for frames in runs:
        winner = winners[frames[0]]
        if winner != blank:
            confidence = float(probabilities[frames, winner].mean())
            tokens.append((winner, frames[0], frames[-1] + 1, confidence))
    return tokens
