"""optax's CTC loss. docs/jax.md lists what differs."""

import numpy as np
from jax import numpy as jnp

from ctckit import loss
from ctckit.compat.common import known_as
from ctckit.frontends.jax.arguments import is_unread
from ctckit.runtime.arrays import Array

__all__ = ["ctc_loss"]


def ctc_loss(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    *,
    blank_id: int = 0,
    log_epsilon: float = -1e5,
) -> Array:
    """Returns each sequence's loss, from `[B, T, C]` logits and `[B, L]` labels.

    A padding is 1 where its entry is unused.

    Padding must come last. A target that needs more frames than it has gets the loss `-log_epsilon`, and no gradient.
    """
    logits = jnp.asarray(logits)
    if logits.ndim != 3:
        raise ValueError(f"logits must be shaped [B, T, C], not {list(logits.shape)}")
    frames = _lengths("logit_paddings", logit_paddings, logits.shape[:2])
    lengths = _lengths("label_paddings", label_paddings, np.shape(labels))
    with known_as(targets="labels", blank="blank_id"):
        losses = loss.ctc_loss(logits, labels, frames, lengths, blank_id, "none", batch_first=True)
    return jnp.where(losses == jnp.inf, -log_epsilon, losses)


def _lengths(name: str, paddings: Array, shape: tuple[int, ...]) -> Array:
    """Turns paddings into lengths. Traced ones that are not zeros and then ones give -1, which makes the loss NaN."""
    numpy = jnp if is_unread(paddings) else np
    paddings = numpy.asarray(paddings)
    if paddings.shape != shape or len(shape) != 2:
        raise ValueError(f"{name} must have the two axes of what it pads, {list(shape)}, not {list(paddings.shape)}")
    lengths = (paddings == 0).sum(1)
    is_suffix = (paddings == (numpy.arange(shape[1])[None] >= lengths[:, None])).all(1)
    if numpy is np and not is_suffix.all():
        raise ValueError(f"{name} of sequence {is_suffix.argmin()} must be zeros and then ones")
    return numpy.where(is_suffix, lengths, -1)
