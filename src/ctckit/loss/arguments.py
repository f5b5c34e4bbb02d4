"""Checks the loss's arguments, and brings every form of targets and lengths to the one that kernels take."""

from typing import Any, NamedTuple

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Array, Device, View, device_of, is_tensor

REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}


class Options(NamedTuple):
    blank: int
    reduction: str
    zero_infinity: bool
    batch_first: bool
    normalize: bool
    merge_repeated: bool
    max_target_length: int | None


class Targets(NamedTuple):
    """Label j of sequence b is `labels.flat[start + j]`, where start is `starts[b]`, or else `b * stride`."""

    labels: Array
    lengths: Array
    starts: Array | None
    stride: int
    width: int  # no valid length is greater


class Batch(NamedTuple):
    """A checked call, less the logits, which autograd may drop and recompute between the two passes."""

    device: Device
    options: Options
    unbatched: bool
    width: int
    job: dict[str, int]  # the fields that every kernel's job shares
    owners: list[Any]


def prepare(
    logits: Array,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    options: Options,
    width: int | None = None,
    wildcard: bool = False,
    name: str = "logits",
) -> tuple[View, Batch]:
    """`width` fixes the room for labels, which otherwise shrinks to the longest target known to the host.

    `wildcard` allows one label past the last class.
    """
    if options.reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {options.reduction!r}")
    device = device_of(logits)
    view = checks.scores_view(name, logits, device, options.batch_first)
    frames, sequences, classes = view.shape
    blank = checks.blank_index(options.blank, classes)
    input_lengths = checks.sequence_lengths("input_lengths", input_lengths, sequences, frames, device)
    found = read_targets(targets, target_lengths, sequences, options.max_target_length, device)
    if isinstance(found.labels, np.ndarray) and isinstance(found.lengths, np.ndarray):
        _check_labels(found, classes + wildcard, blank)
    addresses, owners = device.integers((input_lengths, found.lengths, found.labels, found.starts))
    width = found.width if width is None else width
    if width > checks.LARGEST_AXIS:
        raise ValueError(f"a target may have at most {checks.LARGEST_AXIS} labels, not {width}")
    job = {
        "frames": frames,
        "sequences": sequences,
        "classes": classes,
        "blank": blank,
        "width": width,
        "input_lengths": addresses[0],
        "target_lengths": addresses[1],
        "labels": addresses[2],
        "label_starts": addresses[3],
        "label_stride": found.stride,
        "label_count": found.labels.size if isinstance(found.labels, np.ndarray) else found.labels.numel(),
        "normalize": bool(options.normalize),
        "merge_repeated": bool(options.merge_repeated),
        "zero_infinity": bool(options.zero_infinity),
        "reduction": REDUCTIONS[options.reduction],
    }
    return view, Batch(device, options, logits.ndim == 2, width, job, owners)


def read_targets(targets: Any, lengths: Any, sequences: int, bound: int | None, device: Device) -> Targets:
    if bound is not None and not (isinstance(bound, int | np.integer) and bound >= 0):
        raise ValueError(f"max_target_length must be an integer of 0 or more, not {bound!r}")
    labels = read_labels(targets, device)
    if labels.ndim == 1 and sequences != 1:
        return _end_to_end(labels, lengths, sequences, bound, device)
    if labels.ndim == 1:
        labels = labels[None]
    if labels.ndim != 2 or labels.shape[0] != sequences:
        raise ValueError(
            f"targets must be shaped ({sequences}, L), or hold all labels end to end, not {tuple(labels.shape)}"
        )
    stride = labels.shape[1]
    width = stride if bound is None else min(stride, bound)
    if lengths is None:
        lengths = (labels >= 0).cumprod(1).sum(1)
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if isinstance(lengths, np.ndarray):
        width = int(lengths[lengths.argmax()]) if sequences else 0
    return Targets(labels, lengths, None, stride, width)


def read_labels(targets: Any, device: Device) -> Array:
    if targets is None:
        raise TypeError("targets is missing")
    if device.holds(targets) and not checks.checking_gpu_values():
        return checks.on_gpu("targets", targets, device)
    array = checks.on_host("targets", padded_rows(targets))
    if array.dtype.kind == "f":
        # Padding may hold anything, so a fraction is only reported once it is known to be in use.
        array = np.where((array == np.trunc(array)) | (array < -1), array.astype(np.float64), NOT_WHOLE)
    elif array.dtype.kind not in "iu":
        raise TypeError(f"targets must hold integers, not {array.dtype}")
    if device.gpu is not None or array.dtype.kind == "f":
        array = array.astype(np.float64).clip(-NOT_WHOLE, NOT_WHOLE)
    return array.astype(np.int64, order="C")


def padded_rows(targets: Any) -> Any:
    """A list of targets of unequal length, padded with -1. Anything else is returned as it is."""
    if not isinstance(targets, list | tuple) or len(targets) == 0:
        return targets
    rows = [row.tolist() if is_tensor(row) or isinstance(row, np.ndarray) else row for row in targets]
    if not all(isinstance(row, list | tuple) for row in rows):
        return rows
    width = max([len(row) for row in rows])
    return [[*row, *[-1] * (width - len(row))] for row in rows]


def _end_to_end(labels: Array, lengths: Any, sequences: int, bound: int | None, device: Device) -> Targets:
    if lengths is None:
        if sequences:
            raise ValueError("targets that are end to end need target_lengths")
        lengths = []
    if bound is None:
        lengths = checks.on_host("target_lengths", lengths)  # the one synchronisation
    total = labels.shape[0]
    width = total if bound is None else min(total, bound)
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if not isinstance(lengths, np.ndarray):
        # After a length out of range no start can be trusted, and this one puts them all past the end.
        counted = lengths.where((lengths >= 0) & (lengths <= total), total + 1)
        return Targets(labels, lengths, counted.cumsum(0) - counted, 0, width)
    if lengths.sum() != total:
        raise ValueError(f"target_lengths add up to {lengths.sum()}, but targets holds {total} labels end to end")
    return Targets(labels, lengths, lengths.cumsum() - lengths, 0, int(lengths.max(initial=0)))


def _check_labels(targets: Targets, classes: int, blank: int) -> None:
    bad = (targets.labels.view(np.uint64) >= classes) | (targets.labels == blank)
    if targets.starts is None:
        bad &= np.arange(targets.stride) < targets.lengths[:, None]
    if not np.count_nonzero(bad):
        return
    first = int(bad.argmax())
    if targets.starts is None:
        sequence, position = divmod(first, targets.stride)
    else:
        sequence = int(np.searchsorted(targets.starts, first, side="right")) - 1
        position = first - targets.starts[sequence]
    fault = label_fault(int(targets.labels.flat[first]), position, classes, blank)
    raise ValueError(f"targets of sequence {sequence}: {fault}")


def label_fault(label: int, position: int, classes: int, blank: int) -> str | None:
    if label == blank:
        return f"the label at position {position} is {label}, which is the blank"
    if label == NOT_WHOLE:
        return f"the label at position {position} is not a whole number in 0..{classes - 1}"
    if not 0 <= label < classes:
        return f"the label at position {position} is {label}, outside 0..{classes - 1}"
    return None
