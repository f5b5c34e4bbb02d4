"""The sequence functions are one operation: each row of the result is a row of the input, or a fill value."""

from typing import NamedTuple

# SPREAD, the transpose of LAST, puts a (B, ...) array at each sequence's last step and zeros elsewhere.
MASK, REVERSE, LAST, SPREAD = range(4)


class Move(NamedTuple):
    """Which of the sequence functions is wanted, and its options."""

    mode: int
    value: float
    batch_first: bool
    steps: int = 0  # of SPREAD's result; the other modes see them in their input

    def steps_of(self, shape: tuple[int, ...]) -> int:
        """Returns the length of the time axis, for an input of that shape."""
        if self.mode == SPREAD:
            return self.steps
        return shape[1] if self.batch_first else shape[0]

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.mode == LAST:
            sequences = shape[0] if self.batch_first else shape[1]
            return sequences, *shape[2:]
        if self.mode == SPREAD:
            return (shape[0], self.steps, *shape[1:]) if self.batch_first else (self.steps, *shape)
        return tuple(shape)
