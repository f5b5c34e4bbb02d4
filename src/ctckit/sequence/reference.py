"""The definitions of the sequence functions, on `(T, B, ...)` arrays."""

from collections.abc import Sequence

import numpy as np


def mask(x: np.ndarray, lengths: Sequence[int], value: float = 0) -> np.ndarray:
    result = x.copy()
    for sequence, length in enumerate(lengths):
        result[length:, sequence] = value
    return result


def last(x: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    result = np.zeros(x.shape[1:], x.dtype)
    for sequence, length in enumerate(lengths):
        if length > 0:
            result[sequence] = x[length - 1, sequence]
    return result


def reverse(x: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    result = x.copy()
    for sequence, length in enumerate(lengths):
        result[:length, sequence] = x[:length, sequence][::-1]
    return result
