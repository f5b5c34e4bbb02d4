"""Connectionist temporal classification: the loss, its gradient and its posteriors."""

from ctckit.lattice.targets import Labelling
from ctckit.loss import plan
from ctckit.loss.diagnosis import Problem, explain
from ctckit.loss.options import Options
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.frontends import as_array, frontend_of

__all__ = ["Problem", "ctc_loss", "ctc_loss_and_grad", "ctc_posteriors", "explain", "linear_ctc_loss"]


def ctc_loss(
    logits: Array = None,
    targets: Integers = None,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    batch_first: bool = False,
    normalize: bool = True,
    merge_repeated: bool = True,
    max_target_length: int | None = None,
    log_probs: Array = None,
    delay_penalty: float = 0.0,
) -> Array:
    """Returns the negative log-likelihood of each target, summed over all of its alignments.

    A drop-in for `torch.nn.functional.ctc_loss`, except that log-softmax is applied inside.

    Args:
        logits: `(T, B, C)` scores, `(B, T, C)` with `batch_first`, or `(T, C)` for one sequence.
        targets: `(B, L)` padded labels, or all labels end to end. None may be the blank.
        input_lengths: Frames in use; None means all. Later frames are never read and have gradient 0.
        target_lengths: Labels in use; None means up to the first negative one. Zero is allowed.
        blank: The blank class. Negative counts from the end.
        reduction: `"none"`; `"sum"`; `"mean"`, which first divides each loss by its target's length; `"mean_batch"`,
            the plain mean; or `"mean_volume"`, the sum over the sum of the targets' lengths.
        zero_infinity: Report 0 in place of `inf` for an impossible target. Its gradient is 0 either way.
        batch_first: Whether the batch axis of `logits` comes before time.
        normalize: If false, scores are taken as log-probabilities just as they are.
        merge_repeated: If false, the loss is that of a decoder which only drops blanks.
        max_target_length: An upper bound, which saves a synchronisation when targets are end to end and
            their lengths are on the GPU. Such targets may then have spare room at the end.
        log_probs: torch's name for `logits`.
        delay_penalty: Favours early labels, for streaming models. Each label adds this times `T // 2 - t` to its
            path's log-probability, where t is its first frame and T the sequence's own length.

    Returns:
        The loss in nats, as float64 for float64 scores and as float32 otherwise.

    Example:
        Six of the eight paths through three frames spell `[1]`, and -log(6/8) = 0.2877:

        >>> import numpy as np
        >>> float(ctc_loss(np.zeros((3, 1, 2)), [[1]]).round(4))
        0.2877
    """
    options = Options(
        blank,
        reduction,
        bool(zero_infinity),
        bool(batch_first),
        bool(normalize),
        bool(merge_repeated),
        max_target_length,
        delay_penalty=delay_penalty,
    )
    return loss_of(logits, log_probs, Labelling(targets, input_lengths, target_lengths), options)


def loss_of(logits: Array, log_probs: Array, labelling: Labelling, options: Options) -> Array:
    """Computes `ctc_loss` from its gathered arguments."""
    if (logits is None) == (log_probs is None):
        raise TypeError("ctc_loss takes its scores as exactly one of logits and log_probs")
    logits = log_probs if logits is None else logits
    frontend = frontend_of(logits)
    if frontend is not None:
        return frontend.ctc_loss(logits, labelling, options)
    call, view = plan.checked(NUMPY, as_array("logits", logits), labelling, options)
    loss, _ = call.loss(view)
    return loss[()]  # an array of no axes becomes a scalar


def linear_ctc_loss(
    hidden: Array,
    weight: Array,
    bias: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    batch_first: bool = False,
    normalize: bool = True,
    merge_repeated: bool = True,
    max_target_length: int | None = None,
    delay_penalty: float = 0.0,
) -> Array:
    """Returns `ctc_loss` of `linear(hidden, weight, bias)`, whose logits are made a tile at a time and never exist at
    once.

    All three get their exact gradients. They are torch tensors or JAX arrays. The other arguments are `ctc_loss`'s.

    Args:
        hidden: `(T, B, J)`, `(B, T, J)` with `batch_first`, or `(T, J)` for one sequence.
        weight: `(C, J)`.
        bias: `(C,)`, or None.

    Example:
        >>> import torch
        >>> round(linear_ctc_loss(torch.ones(3, 1, 8), torch.zeros(2, 8), None, [[1]]).item(), 4)
        0.2877
    """
    frontend = frontend_of(hidden)
    if frontend is None:
        raise TypeError(f"hidden must be a torch tensor or a JAX array, not {type(hidden).__name__}")
    options = Options(
        blank,
        reduction,
        bool(zero_infinity),
        bool(batch_first),
        bool(normalize),
        bool(merge_repeated),
        max_target_length,
        delay_penalty=delay_penalty,
    )
    return frontend.linear_ctc_loss([hidden, weight, bias], Labelling(targets, input_lengths, target_lengths), options)


def ctc_loss_and_grad(
    logits: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    *,
    batch_first: bool = False,
    normalize: bool = True,
    merge_repeated: bool = True,
    max_target_length: int | None = None,
    delay_penalty: float = 0.0,
) -> tuple[Array, Array]:
    """Returns each sequence's loss, and the gradient of their sum, without autograd. Arguments are `ctc_loss`'s.

    Example:
        >>> import numpy as np
        >>> losses, gradient = ctc_loss_and_grad(np.zeros((2, 1, 3)), [[1]])
        >>> (3 * gradient[0, 0]).round().astype(int).tolist()
        [0, -1, 1]
    """
    options = Options(
        blank,
        batch_first=bool(batch_first),
        normalize=bool(normalize),
        merge_repeated=bool(merge_repeated),
        max_target_length=max_target_length,
        delay_penalty=delay_penalty,
    )
    return _without_autograd(logits, Labelling(targets, input_lengths, target_lengths), options, posteriors=False)


def ctc_posteriors(
    logits: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    *,
    batch_first: bool = False,
    normalize: bool = True,
    merge_repeated: bool = True,
    max_target_length: int | None = None,
    delay_penalty: float = 0.0,
) -> Array:
    """Returns the probability that each frame is aligned to each class, given the target. Shaped like `logits`.

    A frame in use sums to 1. Padding and impossible sequences are 0. Arguments are `ctc_loss`'s.

    Example:
        >>> import numpy as np
        >>> ctc_posteriors(np.zeros((2, 3)), [1])[0].round(3).tolist()
        [0.333, 0.667, 0.0]
    """
    options = Options(
        blank,
        batch_first=bool(batch_first),
        normalize=bool(normalize),
        merge_repeated=bool(merge_repeated),
        max_target_length=max_target_length,
        delay_penalty=delay_penalty,
    )
    labelling = Labelling(targets, input_lengths, target_lengths)
    _, posteriors = _without_autograd(logits, labelling, options, posteriors=True)
    return posteriors


def _without_autograd(logits: Array, labelling: Labelling, options: Options, posteriors: bool) -> tuple[Array, Array]:
    """Returns each sequence's loss, and either the gradient of their sum or the posteriors."""
    frontend = frontend_of(logits)
    if frontend is not None:
        return frontend.ctc_loss_and_grad(logits, labelling, options, posteriors)
    call, view = plan.checked(NUMPY, as_array("logits", logits), labelling, options)
    losses, gradient = call.loss_and_gradient(view, posteriors)
    return losses[()], gradient
