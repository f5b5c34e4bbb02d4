"""Keeps large work arrays from one call to the next. Faulting in new pages can take longer than the work itself."""

import math

import numpy as np

_MOST_BYTES = 64 << 20  # of one array that is kept


class Spares:
    """Holds at most one array of each name. Threads may share it, as an array is taken out while it is in use."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._buffers.pop(name, None)
        if buffer is None or buffer.nbytes < size:
            buffer = np.empty(size, np.uint8)
        return np.ndarray(shape, dtype, buffer)

    def keep(self, name: str, array: np.ndarray) -> None:
        """Takes back an array that nothing reads any more."""
        owner = array if array.base is None else array.base
        if owner.nbytes <= _MOST_BYTES:
            self._buffers[name] = owner
