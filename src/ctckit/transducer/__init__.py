"""The transducer losses, RNN-T and TDT, from logits or straight from the joint network's inputs."""

from collections.abc import Sequence

from ctckit.lattice.targets import Labelling
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.frontends import as_array, frontend_of
from ctckit.transducer import plan
from ctckit.transducer.joint import JointOptions
from ctckit.transducer.options import Options, read_durations

__all__ = ["joint_transducer_loss", "transducer_loss", "transducer_loss_and_grad"]


def transducer_loss(
    logits: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    duration_logits: Array = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    fastemit: float = 0.0,
    modified: bool = False,
) -> Array:
    """Returns the negative log-likelihood of each target under a transducer: RNN-T, or TDT if there are durations.

    Args:
        logits: `(B, T, U + 1, C)` scores for each frame and each count of labels so far. Log-softmax is applied inside.
        targets: `(B, U)` padded labels, or all labels end to end. None may be the blank.
        input_lengths: Frames in use; None means all. Padding is never read and has gradient 0.
        target_lengths: Labels in use; None means up to the first negative one. Zero is allowed.
        blank: The blank class. Negative counts from the end.
        reduction: `"none"`; `"sum"`; `"mean"`, which first divides each loss by its target's length; `"mean_batch"`,
            the plain mean; or `"mean_volume"`, the sum over the sum of the targets' lengths.
        zero_infinity: Report 0 in place of `inf` for an impossible target. Its gradient is 0 either way.
        duration_logits: For TDT, `(B, T, U + 1, len(durations))` scores, in the type of `logits`.
        durations: For TDT, the frames that each of those moves on by, such as `[0, 1, 2, 3, 4]`; at most 32.
        sigma: Taken off every arc's log-probability, which favours long durations.
        delay_penalty: Favours early labels. A label at frame t adds this times `(T - 1) / 2 - t` to its path's
            log-probability, where T is the sequence's own length.
        fastemit: The gradient through labels is multiplied by `1 + fastemit`. The loss is unchanged.
        modified: Use k2's topology, in which a label also moves on by one frame and a path needs no closing blank.

    Returns:
        The loss in nats, as float64 for float64 scores and as float32 otherwise.

    Example:
        The label can come at either of two frames, and each of those paths has three arcs: -log(2/8) = 1.3863.

        >>> import numpy as np
        >>> float(transducer_loss(np.zeros((1, 2, 2, 2)), [[1]]).round(4))
        1.3863
    """
    options = Options(
        blank,
        reduction,
        bool(zero_infinity),
        read_durations(durations),
        sigma,
        delay_penalty,
        fastemit,
        modified=bool(modified),
    )
    return loss_with(logits, duration_logits, Labelling(targets, input_lengths, target_lengths), options)


def loss_with(logits: Array, duration_logits: Array, labelling: Labelling, options: Options) -> Array:
    """Computes `transducer_loss` from its gathered arguments."""
    frontend = frontend_of(logits)
    if frontend is not None:
        return frontend.transducer_loss(logits, duration_logits, labelling, options)
    call, views = _on_numpy(logits, duration_logits, labelling, options)
    loss, _ = call.loss(views)
    return loss[()]  # an array of no axes becomes a scalar


def transducer_loss_and_grad(
    logits: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    *,
    duration_logits: Array = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    fastemit: float = 0.0,
    modified: bool = False,
) -> tuple[Array, ...]:
    """Returns each sequence's loss, and the gradient of their sum, without autograd. Arguments are `transducer_loss`'s.

    With durations there is a third result, the gradient of `duration_logits`.

    Example:
        >>> import numpy as np
        >>> losses, gradient = transducer_loss_and_grad(np.zeros((1, 1, 2, 2)), [[1]])
        >>> gradient[0, 0].tolist()
        [[0.5, -0.5], [-0.5, 0.5]]
    """
    options = Options(
        blank,
        durations=read_durations(durations),
        sigma=sigma,
        delay_penalty=delay_penalty,
        fastemit=fastemit,
        modified=bool(modified),
    )
    labelling = Labelling(targets, input_lengths, target_lengths)
    frontend = frontend_of(logits)
    if frontend is not None:
        return frontend.transducer_loss_and_grad(logits, duration_logits, labelling, options)
    call, views = _on_numpy(logits, duration_logits, labelling, options)
    return call.loss_and_gradients(views)


def joint_transducer_loss(
    encoder: Array,
    predictor: Array,
    weight: Array,
    bias: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    key: Array = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    fastemit: float = 0.0,
    modified: bool = False,
) -> Array:
    """Returns `transducer_loss` of a joint network's logits, which are made a tile at a time and never exist at once.

    The logits are `linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)`. All four get
    their exact gradients. They are torch tensors or JAX arrays. The other arguments are `transducer_loss`'s.

    Args:
        encoder: `(B, T, J)`.
        predictor: `(B, U + 1, J)`.
        weight: `(C, J)`. With durations it has a row more for each, after those of the classes.
        bias: One entry for each row of `weight`, or None.
        activation: `"tanh"`, `"relu"`, `"gelu"`, `"silu"` or `"leaky_relu"`.
        dropout: The probability that a hidden value is set to 0. It draws from torch's generator. Pass 0 to evaluate.
        key: In JAX, the random key that dropout draws from.
    """
    frontend = frontend_of(encoder)
    if frontend is None:
        raise TypeError(f"encoder must be a torch tensor or a JAX array, not {type(encoder).__name__}")
    options = JointOptions(
        blank=blank,
        reduction=reduction,
        zero_infinity=bool(zero_infinity),
        durations=read_durations(durations),
        sigma=sigma,
        delay_penalty=delay_penalty,
        fastemit=fastemit,
        modified=bool(modified),
        activation=activation,
        dropout=dropout,
    )
    labelling = Labelling(targets, input_lengths, target_lengths)
    return frontend.joint_transducer_loss([encoder, predictor, weight, bias], labelling, options, key)


def _on_numpy(
    logits: Array, duration_logits: Array, labelling: Labelling, options: Options
) -> tuple[plan.Call, plan.Views]:
    """Returns the checked call for logits that belong to no framework, and its views of them."""
    if duration_logits is not None:
        duration_logits = as_array("duration_logits", duration_logits)
        if frontend_of(duration_logits) is not None:
            kind = type(duration_logits).__name__
            raise TypeError(f"duration_logits must be a NumPy array, as logits is, not {kind}")
    return plan.checked(NUMPY, as_array("logits", logits), duration_logits, labelling, options)
