"""The definition of what beam search looks for, by trying every path: for tiny inputs only."""

import itertools
from collections import defaultdict

import numpy as np


def labellings(scores: np.ndarray, blank: int = 0) -> dict[tuple[int, ...], tuple[float, tuple[int, ...]]]:
    """Returns the log probability and the likeliest path of each label sequence that `(T, C)` scores allow."""
    log_probabilities = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
    paths = defaultdict(list)
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        paths[labels].append((float(log_probabilities[range(len(path)), path].sum()), path))
    totals = {labels: float(np.logaddexp.reduce([score for score, _ in own])) for labels, own in paths.items()}
    return {labels: (total, max(paths[labels])[1]) for labels, total in totals.items() if total > -np.inf}
