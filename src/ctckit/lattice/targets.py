"""Checks scores, targets and lengths, and brings every form of them to the one that kernels take."""

from typing import NamedTuple

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Array, Integers, View, is_tensor
from ctckit.runtime.devices import Device
from ctckit.runtime.frontends import refuse_packed


class Labelling(NamedTuple):
    """As the user gave them."""

    targets: Integers
    input_lengths: Integers
    target_lengths: Integers


PLACED = "input_lengths", "target_lengths", "labels", "label_starts"
# The fields that every kernel's job shares, the uploads, and the arrays behind those of PLACED.
Batch = tuple[dict[str, int], bytes, dict[str, Array]]
# (labels, lengths, starts, stride, width): label j of sequence b is `labels.flat[start + j]`, where start is
# `starts[b]`, or else `b * stride`. No valid length is greater than `width`.
Targets = tuple[Array, Array, Array, int, int]


def read_batch(
    device: Device, scores: View, given: Labelling, blank: int, bound: int | None, wildcard: bool = False
) -> Batch:
    """`bound` is `max_target_length`, and `wildcard` allows one label past the last class."""
    frames, sequences, classes = scores.shape
    blank, trusted = checks.blank_index(blank, classes), checks.trusted(device)
    input_lengths = checks.sequence_lengths("input_lengths", given.input_lengths, sequences, frames, trusted)
    labels, lengths, starts, stride, width = found = read_targets(given, sequences, bound, trusted)
    if max(width, stride) > checks.LARGEST_AXIS:
        raise ValueError(f"a target may have at most {checks.LARGEST_AXIS} labels, not {max(width, stride)}")
    if isinstance(labels, np.ndarray) and isinstance(lengths, np.ndarray):
        _check_labels(found, classes + wildcard, blank)
    elif isinstance(labels, np.ndarray):
        labels = labels.clip(-NOT_WHOLE, NOT_WHOLE)  # a bad one must still be bad in 32 bits
    job = {"frames": frames, "sequences": sequences, "width": width, "blank": blank, "label_stride": stride}
    job["label_count"] = labels.shape[0] * (stride if starts is None else 1)
    job["scores"], (job["frame_stride"], job["sequence_stride"], _) = scores.address, scores.strides
    integers = dict(zip(PLACED, (input_lengths, lengths, labels, starts), strict=True))
    return job, device.place(job, integers), integers


def read_targets(given: Labelling, sequences: int, bound: int | None, device: Device) -> Targets:
    if bound is not None and not (isinstance(bound, int | np.integer) and bound >= 0):
        raise ValueError(f"max_target_length must be an integer of 0 or more, not {bound!r}")
    labels, lengths = read_labels(given.targets, device), given.target_lengths
    if labels.ndim == 1 and sequences != 1:
        return _end_to_end(labels, lengths, sequences, bound, device)
    if labels.ndim == 1:
        labels = labels[None]
    if labels.ndim != 2 or labels.shape[0] != sequences:
        raise ValueError(
            f"targets must be shaped ({sequences}, L), or hold all labels end to end, not {tuple(labels.shape)}"
        )
    stride = labels.shape[1]
    width = stride if bound is None else min(stride, int(bound))
    if lengths is None:
        lengths = (labels >= 0).cumprod(1).sum(1)
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if isinstance(lengths, np.ndarray):
        width = lengths.item(lengths.argmax()) if sequences else 0
    return labels, lengths, None, stride, width


def read_labels(targets: Integers, device: Device) -> Array:
    if targets is None:
        raise TypeError("targets is missing")
    if device.holds(targets):
        return checks.on_gpu("targets", targets, device)
    array = checks.on_host("targets", padded_rows(targets))
    if array.dtype.kind == "f":
        # Padding may hold anything, so a fraction is only reported once it is known to be in use.
        array = np.where((array == np.trunc(array)) | (array < -1), array.astype(np.float64), NOT_WHOLE)
        array = array.clip(-NOT_WHOLE, NOT_WHOLE)
    elif array.dtype.kind not in "iu":
        raise TypeError(f"targets must hold integers, not {array.dtype}")
    return array.astype(np.int64, "C")


def padded_rows(targets: Integers) -> Integers:
    """A list of targets of unequal length, padded with -1. Anything else is returned as it is."""
    refuse_packed("targets", targets)
    if not isinstance(targets, list | tuple) or len(targets) == 0:
        return targets
    rows = [row.tolist() if is_tensor(row) or isinstance(row, np.ndarray) else row for row in targets]
    if not all(isinstance(row, list | tuple) for row in rows):
        return rows
    width = max([len(row) for row in rows])
    return [[*row, *[-1] * (width - len(row))] for row in rows]


def _end_to_end(labels: Array, lengths: Integers, sequences: int, bound: int | None, device: Device) -> Targets:
    if lengths is None:
        if sequences:
            raise ValueError("targets that are end to end need target_lengths")
        lengths = []
    if bound is None:
        lengths = checks.on_host("target_lengths", lengths)  # the one synchronisation
    total = labels.shape[0]
    width = total if bound is None else min(total, int(bound))
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if not isinstance(lengths, np.ndarray):
        # After a length out of range no start can be trusted, and this one puts them all past the end.
        counted = lengths.where((lengths >= 0) & (lengths <= total), total + 1)
        return labels, lengths, counted.cumsum(0) - counted, 0, width
    if lengths.sum() != total:
        raise ValueError(f"target_lengths add up to {lengths.sum()}, but targets holds {total} labels end to end")
    return labels, lengths, lengths.cumsum() - lengths, 0, int(lengths.max(initial=0))


def _check_labels(targets: Targets, classes: int, blank: int) -> None:
    labels, lengths, starts, stride, _ = targets
    bad = (labels.view(np.uint64) >= classes) | (labels == blank)
    if starts is None:
        bad &= np.arange(stride) < lengths[:, None]
    if not np.count_nonzero(bad):
        return
    first = int(bad.argmax())
    if starts is None:
        sequence, position = divmod(first, stride)
    else:
        sequence = int(np.searchsorted(starts, first, side="right")) - 1
        position = first - starts[sequence]
    fault = label_fault(int(labels.flat[first]), position, classes, blank)
    raise ValueError(f"targets of sequence {sequence}: {fault}")


def label_fault(label: int, position: int, classes: int, blank: int) -> str | None:
    if label == blank:
        return f"the label at position {position} is {label}, which is the blank"
    if label == NOT_WHOLE:
        return f"the label at position {position} is not a whole number in 0..{classes - 1}"
    if not 0 <= label < classes:
        return f"the label at position {position} is {label}, outside 0..{classes - 1}"
    return None


def frames_needed(target: Integers, merge_repeated: bool = True) -> int:
    """One frame for each label, and one for the blank between each two equal neighbours."""
    labels = np.asarray(target)
    return len(labels) + (int(np.count_nonzero(labels[1:] == labels[:-1])) if merge_repeated else 0)
