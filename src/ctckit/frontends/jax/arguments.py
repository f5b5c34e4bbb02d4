"""Reads the arguments of a call on JAX's arrays: where they are, their options, and their integers.

Values that the host can read are checked there, and a bad one raises. Traced ones, and those on a GPU, are *unread*.
Those are brought into bounds by XLA's own operations, which also say which sequences' were bad.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax.symbolic import is_symbolic
from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Integers
from ctckit.runtime.devices import NUMPY


def dense(name: str, array: Array) -> Array:
    """Returns the array as it is, since JAX has no sparse or nested kind of it to refuse."""
    return array


def to_numpy(name: str, array: Array) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise NotImplementedError(
            f"{name} is read on the host here, which a trace cannot record; is every array of this call JAX's?"
        )
    return np.asarray(array.astype("float32") if array.dtype == jnp.bfloat16 else array)


def static(options: Any) -> Any:
    """Returns the options as plain values, which `jit` can take as fixed."""
    values = []
    for name, value in options._asdict().items():
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a Python value, and cannot be traced")
        values.append(value.item() if isinstance(value, Array) else value)
    return type(options)(*values)


def _platform_of(array: object) -> str | None:
    """Returns the platform that a JAX array is on. A tracer has none, and nor has anything else."""
    if not isinstance(array, Array) or isinstance(array, jax.core.Tracer):
        return None
    return next(iter(array.devices())).platform


def is_unread(values: object) -> bool:
    """Says whether any of the values is traced or on a GPU, where the host does not look at it."""
    return any(isinstance(leaf, Array) and _platform_of(leaf) != "cpu" for leaf in jax.tree.leaves(values))


@contextlib.contextmanager
def beside(array: Array) -> Iterator[None]:
    """Surrounds a public call, whose kernels are then those of the array's platform, with JAX's usual promotions."""
    if any(jax.typeof(array).sharding.spec):
        raise NotImplementedError("an array that is sharded over an explicit axis must be passed inside jax.shard_map")
    platform = _platform_of(array)
    on_platform = contextlib.nullcontext() if platform is None else jax.default_device(platform)
    try:
        with on_platform, jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            yield
    except TypeError as error:
        if "forward-mode" in str(error):
            raise NotImplementedError("forward-mode derivatives of ctckit's kernels are not implemented") from None
        raise


def as_int32(name: str, values: Any) -> Any:
    """Returns lengths or labels as int32: in NumPy if the host can read them, and else in JAX.

    A number too large, or an unread fraction, becomes a value that no length or label can have.
    """
    if not is_unread(values):
        return checks.whole_numbers(name, values).clip(-NOT_WHOLE, NOT_WHOLE).astype(np.int32)
    if isinstance(values, list | tuple) and len({jnp.asarray(row).shape for row in values}) > 1:
        raise ValueError(f"{name} has rows of unequal length; pad them into one array before they are traced")
    values = jax.lax.stop_gradient(jnp.asarray(values))
    if jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.where(values == jnp.trunc(values), values.astype("int32"), NOT_WHOLE)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    if values.itemsize > 4:
        lowest = -1 if values.dtype.kind == "i" else 0
        values = values.clip(lowest, NOT_WHOLE)
    return values.astype("int32")


def read_lengths(name: str, values: Integers, sequences: int, limit: int | None, unit: str = "frames") -> Any:
    """Returns an int32 length for each sequence, or None for None. Those on the host are checked against `limit`."""
    if is_unread(values):
        lengths = as_int32(name, values)
        checks.check_one_each(name, lengths.shape, sequences)
        return lengths.reshape(sequences)
    known_limit = None if is_symbolic(limit) else limit
    lengths = checks.sequence_lengths(name, values, sequences, known_limit, NUMPY, unit)
    return None if lengths is None else as_int32(name, lengths)


def guarded(lengths: Array | None, limit: int) -> tuple[Array | None, Array]:
    """Returns the lengths with 0 for those out of range, and which those were."""
    if lengths is None:
        return None, jnp.zeros(1, bool)
    is_bad = (lengths < 0) | (lengths > limit)
    return jnp.where(is_bad, 0, lengths), is_bad


def marked(result: Array, is_bad: Array, mark: float) -> Array:
    """Puts `mark` in the result of each bad sequence. A result for the whole batch gets it if any is bad."""
    return jnp.where(is_bad if result.ndim else is_bad.any(), mark, result)
