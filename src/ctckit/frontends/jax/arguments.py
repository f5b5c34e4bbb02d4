"""Brings lengths and labels to int32 arrays that keep every kernel in bounds, and says which sequences' were bad.

Values that the host can read are checked there, and a bad one raises. Traced ones, and those on a GPU, are not read.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax.symbolic import is_symbolic
from ctckit.lattice import targets
from ctckit.lattice.targets import Labelling
from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Integers
from ctckit.runtime.devices import NUMPY


def dense(name: str, array: Array) -> Array:
    return array


def to_numpy(name: str, array: Array) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise NotImplementedError(
            f"{name} is read on the host here, which a trace cannot record; is every array of this call JAX's?"
        )
    return np.asarray(array.astype("float32") if array.dtype == jnp.bfloat16 else array)


def _device_of(array: object) -> Any:
    return next(iter(array.devices())) if isinstance(array, Array) and not isinstance(array, jax.core.Tracer) else None


def is_unread(values: object) -> bool:
    return any(
        isinstance(each, Array) and getattr(_device_of(each), "platform", "") != "cpu"
        for each in jax.tree.leaves(values)
    )


@contextlib.contextmanager
def beside(array: Array) -> Iterator[None]:
    """Surrounds a public call, whose kernels are then those of the array's platform, with JAX's usual promotions."""
    if any(jax.typeof(array).sharding.spec):
        raise NotImplementedError("an array that is sharded over an explicit axis must be passed inside jax.shard_map")
    own = contextlib.nullcontext() if _device_of(array) is None else jax.default_device(_device_of(array).platform)
    try:
        with own, jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            yield
    except TypeError as error:
        if "forward-mode" in str(error):
            raise NotImplementedError("forward-mode derivatives of ctckit's kernels are not implemented") from None
        raise


def as_int32(name: str, values: Any) -> Any:
    """A fraction, or a number too large, becomes a value that no length or label can have."""
    if not is_unread(values):
        return checks.whole_numbers(name, values).clip(-NOT_WHOLE, NOT_WHOLE).astype(np.int32)
    if isinstance(values, list | tuple) and len({jnp.asarray(row).shape for row in values}) > 1:
        raise ValueError(f"{name} has rows of unequal length; pad them into one array before they are traced")
    values = jax.lax.stop_gradient(jnp.asarray(values))
    if jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.where(values == jnp.trunc(values), values.astype("int32"), NOT_WHOLE)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    return (
        values.clip(max=NOT_WHOLE).clip(min=-1 * (values.dtype.kind == "i")) if values.itemsize > 4 else values
    ).astype("int32")


def read_lengths(name: str, values: Integers, sequences: int, limit: int | None, unit: str = "frames") -> Any:
    if not is_unread(values):
        lengths = checks.sequence_lengths(name, values, sequences, None if is_symbolic(limit) else limit, NUMPY, unit)
        return None if lengths is None else as_int32(name, lengths)
    lengths = as_int32(name, values)
    checks.check_one_each(name, lengths.shape, sequences)
    return lengths.reshape(sequences)


def guarded(lengths: Array | None, limit: int) -> tuple[Array | None, Array]:
    """Returns the values with 0 for those out of range, and which those were."""
    if lengths is None:
        return None, jnp.zeros(1, bool)
    is_bad = (lengths < 0) | (lengths > limit)
    return jnp.where(is_bad, 0, lengths), is_bad


class Rules(NamedTuple):
    """What the lengths and labels of a batch must keep to."""

    frames: int
    sequences: int
    classes: int
    blank: int
    bound: int | None  # on a target's length
    wildcard: bool = False

    def read(self, given: Labelling) -> Labelling:
        """Reads the batch, and pads its targets."""
        frames, sequences, _, blank, bound, wildcard = self
        if not is_unread(given[::2]) and not any(map(is_symbolic, (sequences, self.classes, bound))):
            sizes = frames, sequences, self.classes
            targets.read_batch(NUMPY, sizes, given._replace(input_lengths=None), blank, bound, wildcard)
        labels = given.targets if is_unread(given.targets) else targets.read_labels(given.targets, NUMPY)
        labels = as_int32("targets", labels)
        lengths = read_lengths("target_lengths", given[2], sequences, None)
        if labels.ndim == 1 and sequences != 1:
            if lengths is None and sequences != 0:
                raise ValueError("targets that are end to end need target_lengths")
            lengths = np.zeros(0, np.int32) if lengths is None else lengths
            width = lengths.max(initial=0) if isinstance(lengths, np.ndarray) else bound or labels.shape[0]
            counted = jnp.where((lengths < 0) | (lengths > labels.shape[0]), labels.shape[0] + 1, lengths)
            places = (counted.cumsum() - counted)[:, None] + jnp.arange(width)
            labels = jnp.append(labels, -1)[places.clip(max=labels.shape[0])]
        labels = labels[None] if labels.ndim == 1 else labels
        if labels.ndim != 2 or labels.shape[0] != sequences:
            raise ValueError(f"targets must be shaped ({sequences}, L), or be end to end, not {labels.shape}")
        lengths = (labels >= 0).cumprod(1).sum(1, dtype="int32") if lengths is None else lengths
        return Labelling(labels[:, :bound], read_lengths("input_lengths", given[1], sequences, frames), lengths)

    def guarded(self, labelling: Any) -> tuple[Labelling, Array]:
        """Returns what `read` gave, with no frames or labels for a bad sequence, and which those were."""
        labels, frames, lengths = labelling
        frames = jnp.full(self.sequences, self.frames, "int32") if frames is None else frames
        is_bad = guarded(frames, self.frames)[1] | guarded(lengths, labels.shape[1])[1]
        blank = checks.blank_index(self.blank, self.classes)
        wrong = (labels < 0) | (labels >= self.classes + self.wildcard) | (labels == blank)
        is_bad |= (wrong & (jnp.arange(labels.shape[1]) < lengths[:, None])).any(1)
        return Labelling(labels, jnp.where(is_bad, 0, frames), jnp.where(is_bad, 0, lengths)), is_bad


def marked(result: Array, is_bad: Array, mark: float) -> Array:
    """`result` has an entry for each sequence, or one for all."""
    return jnp.where(is_bad if result.ndim else is_bad.any(), mark, result)
