"""MXNet's CTC loss and sequence operators. docs/from-mxnet.md lists what differs."""

import types

import numpy as np

from ctckit import loss, sequence
from ctckit.compat.common import beside, cast, feasible, flag, known_as, one_of, shaped, zero_unless
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, is_tensor
from ctckit.runtime.frontends import as_array
from ctckit.runtime.untraced import untraced

__all__ = ["CTCLoss", "GluonCTCLoss", "SequenceLast", "SequenceMask", "SequenceReverse", "contrib", "ctc_loss"]


def CTCLoss(
    data: Array,
    label: Integers,
    data_lengths: Integers = None,
    label_lengths: Integers = None,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
) -> Array:
    """Returns each item's loss, `[N]`, from logits `[T, N, C]` and labels `[N, L]`; 0 if its label needs more frames.

    With `blank_label="first"` the blank is 0 and a label ends at its first 0. With `"last"` the blank is C - 1 and a
    label ends at its first -1. Float labels and lengths are rounded, halves away from zero.

    Example:
        >>> CTCLoss(np.zeros((2, 2, 3)), [[1, 0], [1, 1]]).round(4).tolist()
        [1.0986, 0.0]
    """
    _check_flag("data_lengths", data_lengths, "use_data_lengths", use_data_lengths)
    _check_flag("label_lengths", label_lengths, "use_label_lengths", use_label_lengths)
    is_first = one_of("blank_label", blank_label, ("first", "last")) == "first"
    return _losses("data", shaped("data", data, "TNC"), label, data_lengths, label_lengths, is_first)


ctc_loss = CTCLoss
contrib = types.SimpleNamespace(CTCLoss=CTCLoss, ctc_loss=CTCLoss)


class GluonCTCLoss:
    """`gluon.loss.CTCLoss`: the blank is last, labels are padded with -1, and `weight` scales every loss."""

    def __init__(self, layout: str = "NTC", label_layout: str = "NT", weight: float | None = None) -> None:
        self.layout = one_of("layout", layout, ("NTC", "TNC"))
        self.label_layout = one_of("label_layout", label_layout, ("NT", "TN"))
        if not (weight is None or isinstance(weight, int | float | np.number)):
            raise TypeError(f"weight must be a number or None, not {weight!r}")
        self.weight = weight

    def __call__(
        self,
        pred: Array,
        label: Integers,
        pred_lengths: Integers = None,
        label_lengths: Integers = None,
        sample_weight: Array = None,
    ) -> Array:
        """Returns each item's loss, `[N]`, times `sample_weight`, which broadcasts against it."""
        pred = shaped("pred", pred, self.layout)
        label = shaped("label", label, self.label_layout)
        pred = pred.swapaxes(0, 1) if self.layout == "NTC" else pred
        label = label.swapaxes(0, 1) if self.label_layout == "TN" else label
        losses = _losses("pred", pred, label, pred_lengths, label_lengths, is_first=False)
        if sample_weight is not None:
            weights = cast(beside(losses, sample_weight), losses.dtype)
            if weights.ndim and weights.shape[-1] not in (1, len(losses)):
                raise ValueError(f"sample_weight must broadcast against [{len(losses)}], but is {list(weights.shape)}")
            losses = losses * weights
        return losses if self.weight is None else losses * float(self.weight)


def SequenceMask(
    data: Array, sequence_length: Integers = None, use_sequence_length: bool = False, value: float = 0, axis: int = 0
) -> Array:
    """Returns `data` with each item's steps from its length on replaced by `value`, which is first rounded to float32.

    Example:
        >>> SequenceMask(np.ones((3, 2)), [1.9, 7], use_sequence_length=True, value=-1).T.tolist()
        [[1.0, -1.0, -1.0], [1.0, 1.0, 1.0]]
    """
    data, lengths = _sequences(data, sequence_length, use_sequence_length, axis, clamp=True)
    with np.errstate(over="ignore"), known_as(x="data", lengths="sequence_length"):
        stored = checks.on_host("value", value)
        if stored.ndim or stored.dtype.kind not in "biuf":
            raise TypeError(f"value must be a number, not {value!r}")
        return sequence.sequence_mask(data, lengths, float(stored.astype(np.float32)), batch_first=axis == 1)


def SequenceLast(
    data: Array, sequence_length: Integers = None, use_sequence_length: bool = False, axis: int = 0
) -> Array:
    """Returns each item's last step in use; zeros for length 0."""
    data, lengths = _sequences(data, sequence_length, use_sequence_length, axis)
    with known_as(x="data", lengths="sequence_length"):
        return sequence.sequence_last(data, lengths, batch_first=axis == 1)


def SequenceReverse(
    data: Array, sequence_length: Integers = None, use_sequence_length: bool = False, axis: int = 0
) -> Array:
    """Returns each item's steps in use, in reverse order. As in MXNet, time must be axis 0."""
    data, lengths = _sequences(data, sequence_length, use_sequence_length, one_of("axis", axis, (0,)))
    with known_as(x="data", lengths="sequence_length"):
        return sequence.sequence_reverse(data, lengths)


def _check_flag(name: str, lengths: Integers, flag_name: str, value: object) -> None:
    if flag(flag_name, value) != (lengths is not None):
        given = "is missing" if lengths is None else "is given"
        raise ValueError(f"{name} {given}, but {flag_name} is {bool(value)}; pass the lengths exactly when it is True")


def _sequences(
    data: Array, lengths: Integers, use_lengths: bool, axis: int, clamp: bool = False
) -> tuple[Array, Integers]:
    """Returns the data, and its lengths with their fractions cut off. Lengths on a GPU stay there."""
    _check_flag("sequence_length", lengths, "use_sequence_length", use_lengths)
    one_of("axis", axis, (0, 1))
    data = as_array("data", data)
    if data.ndim < 2:
        layout = "[N, T, ...]" if axis == 1 else "[T, N, ...]"
        raise ValueError(f"data must be shaped {layout}, not {list(data.shape)}")
    if lengths is None:
        return data, None
    if is_tensor(lengths):
        lengths = lengths.detach().double().trunc() if lengths.is_floating_point() else lengths.long()
    else:
        lengths = np.trunc(_numbers("sequence_length", lengths))
    return data, lengths.clip(max=data.shape[axis]) if clamp else lengths


def _numbers(name: str, values: Integers) -> np.ndarray:
    array = checks.on_host(name, values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    return array.astype(np.float64)


def _rounded(name: str, values: Integers) -> Array:
    """Rounds to whole numbers as MXNet does, with halves away from zero."""
    if values is None:
        return None
    array = _numbers(name, values)
    return np.trunc(array + np.copysign(0.5, array))


@untraced
def _losses(
    name: str, data: Array, label: Integers, lengths: Integers, label_lengths: Integers, is_first: bool
) -> Array:
    """Returns the losses of the argument `name`. Labels and lengths are read on the host, as MXNet reads them."""
    frames, items, _ = data.shape
    labels = _rounded("label", shaped("label", label, "NL"))
    if len(labels) != items or labels.shape[1] > frames:
        raise ValueError(f"label must be shaped [{items}, L] with L at most T = {frames}, not {list(labels.shape)}")
    if label_lengths is None:
        label_lengths = (labels != (0 if is_first else -1)).cumprod(1).sum(1)
    widths = _rounded("label_lengths", label_lengths)
    widths = checks.sequence_lengths("label_lengths", widths, items, labels.shape[1], unit="labels")
    lengths = np.full(items, frames) if lengths is None else _rounded(f"{name}_lengths", lengths)
    lengths = checks.sequence_lengths(f"{name}_lengths", lengths, items, frames)
    with known_as(logits=name, targets="label"):
        losses = loss.ctc_loss(data, labels, lengths, widths, 0 if is_first else -1, "none")
    targets = [row[:width] for row, width in zip(labels, widths, strict=True)]
    losses = zero_unless(feasible(targets, lengths), losses)
    if is_tensor(losses) and losses.requires_grad and losses.isinf().any():
        # No path has any probability. MXNet's gradient is then the softmax, which is that of this term.
        totals = sequence.sequence_mask(data, lengths).to(losses.dtype).clamp(min=-1e30).logsumexp(2)
        losses = losses + sequence.sequence_mask(totals, lengths).sum(0).where(losses.isinf(), 0)
    return losses
