"""Brings a batch's targets and lengths to the one form that a jitted function takes: int32, with padded targets.

`lattice/targets.py` reads and checks them. What is here pads its results, and stands in for its checks of values where
those are traced or on a GPU, or where the sizes to check against are symbols.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax.arguments import as_int32, is_unread, read_lengths
from ctckit.frontends.jax.symbolic import is_symbolic
from ctckit.lattice import targets
from ctckit.lattice.targets import Labelling
from ctckit.runtime import checks
from ctckit.runtime.devices import NUMPY


class Rules(NamedTuple):
    """What the lengths and labels of a batch must keep to."""

    frames: int
    sequences: int
    classes: int
    blank: int
    bound: int | None  # on a target's length
    wildcard: bool = False  # whether there is one label past the last class

    @classmethod
    def of_ctc(cls, sizes: tuple[int, int, int], options: Any) -> "Rules":
        """Returns the rules of a CTC loss, from T, B and C."""
        frames, sequences, classes = sizes
        return cls(frames, sequences, classes, checks.blank_index(options.blank, classes), options.max_target_length)

    @classmethod
    def of_transducer(cls, shape: tuple[int, ...], options: Any) -> "Rules":
        """Returns the rules of a transducer loss, from its logits' `(B, T, U + 1, C)`."""
        sequences, frames, columns, classes = shape
        return cls(frames, sequences, classes, checks.blank_index(options.blank, classes), bound=columns - 1)

    @property
    def _label_limit(self) -> int:
        return self.classes + 1 if self.wildcard else self.classes

    def read(self, given: Labelling) -> Labelling:
        """Returns the batch as int32, with its targets padded. It is called before the jitted function."""
        has_symbols = any(is_symbolic(size) for size in (self.sequences, self.classes, self.bound))
        if has_symbols or is_unread((given.targets, given.target_lengths)):
            rows, target_lengths = self._unchecked_targets(given)
        else:
            rows, target_lengths = self._checked_targets(given)
        input_lengths = read_lengths("input_lengths", given.input_lengths, self.sequences, self.frames)
        return Labelling(rows[:, : self.bound], input_lengths, target_lengths)

    def _checked_targets(self, given: Labelling) -> tuple[Any, Any]:
        """Returns the padded targets and their lengths, which the host has checked."""
        blank = checks.blank_index(self.blank, self.classes)
        checked = targets.read_targets(given, self.sequences, self._label_limit, blank, self.bound, NUMPY)
        labels = as_int32("targets", checked.labels)
        lengths = as_int32("target_lengths", checked.lengths)
        if checked.starts is None:
            return labels, lengths
        return _padded(labels, lengths, checked.width), lengths

    def _unchecked_targets(self, given: Labelling) -> tuple[Any, Any]:
        """Returns the padded targets and their lengths, whose values are left for `guarded` to check."""
        labels = given.targets
        if not is_unread(labels):
            labels = targets.read_labels(labels, NUMPY)
        labels = as_int32("targets", labels)

        if targets.is_end_to_end(labels, self.sequences):
            lengths = targets.required_lengths(given.target_lengths, self.sequences)
            lengths = read_lengths("target_lengths", lengths, self.sequences, limit=None)
            if isinstance(lengths, np.ndarray):
                width = lengths.max(initial=0)
            else:
                width = labels.shape[0] if self.bound is None else self.bound
            return _padded(labels, lengths, width), lengths

        lengths = read_lengths("target_lengths", given.target_lengths, self.sequences, limit=None)
        rows = targets.as_rows(labels, self.sequences, "be end to end")
        if lengths is None:
            lengths = targets.count_labels(rows).astype("int32")
        return rows, lengths

    def guarded(self, labelling: Any) -> tuple[Labelling, Array]:
        """Returns what `read` gave, with no frames or labels for a bad sequence, and which those were."""
        labels, input_lengths, target_lengths = labelling
        if input_lengths is None:
            input_lengths = jnp.full(self.sequences, self.frames, "int32")
        width = labels.shape[1]
        blank = checks.blank_index(self.blank, self.classes)

        is_bad = (input_lengths < 0) | (input_lengths > self.frames)
        is_bad |= (target_lengths < 0) | (target_lengths > width)
        is_wrong = (labels < 0) | (labels >= self._label_limit) | (labels == blank)
        is_in_use = jnp.arange(width) < target_lengths[:, None]
        is_bad |= (is_wrong & is_in_use).any(1)
        return Labelling(labels, jnp.where(is_bad, 0, input_lengths), jnp.where(is_bad, 0, target_lengths)), is_bad


def _padded(labels: Any, lengths: Any, width: int) -> Array:
    """Turns targets that are end to end into `(B, width)`. Whatever lies past the last label reads as -1."""
    total = labels.shape[0]
    # After a length out of range no start can be trusted, and this one puts them all past the end.
    counted = jnp.where((lengths < 0) | (lengths > total), total + 1, lengths)
    starts = counted.cumsum() - counted
    places = starts[:, None] + jnp.arange(width)
    return jnp.append(labels, -1)[places.clip(max=total)]
