"""Checks scores, targets and lengths, and brings every form of them to the one that kernels take."""

import ctypes
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ctckit.lattice.checked_copy import copier
from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Array, Integers, is_tensor
from ctckit.runtime.devices import Device, upload_offset, uploaded_at
from ctckit.runtime.frontends import refuse_packed


class Labelling(NamedTuple):
    """As the user gave them."""

    targets: Integers
    input_lengths: Integers
    target_lengths: Integers


PLACED = "input_lengths", "target_lengths", "labels", "label_starts"
_SIX_WORDS = struct.Struct("6q")


class Batch(NamedTuple):
    """A checked labelling, in the form that kernels take."""

    job: dict[str, int]  # the fields that every kernel's job shares
    uploads: bytes
    held: dict[str, Array]  # the arrays behind the fields in PLACED, but for those that are only in the uploads

    def on_host(self, name: str, device: Device) -> np.ndarray | None:
        """Returns the input or target lengths, or None if they are absent or only the device has them."""
        values = self._values(name, device, self.job["sequences"])
        return values if isinstance(values, np.ndarray) else None

    def labelling(self, device: Device) -> Labelling:
        """Returns it as it was checked, whatever the caller has done since to what was on the host."""
        sequences = self.job["sequences"]
        labels = self._values("labels", device, sequences, self.job["label_stride"])
        lengths = [self._values(name, device, sequences) for name in ("input_lengths", "target_lengths")]
        return Labelling(labels, *lengths)

    def _values(self, name: str, device: Device, *shape: int) -> Array:
        if name in self.held:
            return self.held[name]
        dtype = np.int64 if device.gpu is None else np.int32
        return np.frombuffer(self.uploads, dtype, math.prod(shape), upload_offset(self.job[name])).reshape(shape).copy()


# (labels, lengths, starts, stride, width): label j of sequence b is `labels.flat[start + j]`, where start is
# `starts[b]`, or else `b * stride`. No valid length is greater than `width`.
Targets = tuple[Array, Array, Array, int, int]


def read_batch(
    device: Device, sizes: tuple[int, ...], given: Labelling, blank: int, bound: int | None, wildcard: bool = False
) -> Batch:
    """`sizes` are T, B and C, `bound` is `max_target_length`, and `wildcard` allows one label past the last class."""
    frames, sequences, classes = sizes
    if not (type(blank) is int and 0 <= blank < classes):
        blank = checks.blank_index(blank, classes)
    trusted = checks.trusted(device)
    addresses = trusted.dense_labelling(*given)
    if addresses is not None:
        batch = _as_given(device, given, addresses, frames, sequences, classes + wildcard, blank, bound)
        if batch is not None:
            return batch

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
    integers = dict(zip(PLACED, (input_lengths, lengths, labels, starts), strict=True))
    return Batch(job, device.place(job, integers), integers)


def _as_given(
    device: Device,
    given: Any,
    addresses: list[int],
    frames: int,
    sequences: int,
    classes: int,
    blank: int,
    bound: int | None,
) -> Batch | None:
    """Reads padded targets and both lengths that need no conversion, as training loops give them.

    It returns None for any other shape and for any mistake, which the general way then puts into words.
    """
    labels, input_lengths, target_lengths = given
    if labels.ndim != 2 or not input_lengths.shape == target_lengths.shape == (sequences,) or not frames * sequences:
        return None
    rows, stride = labels.shape
    is_within_bound = bound is None or (type(bound) is int and stride <= bound)
    if rows != sequences or stride > checks.LARGEST_AXIS or not is_within_bound:
        return None

    job = {"frames": frames, "sequences": sequences, "width": stride, "blank": blank, "label_stride": stride}
    job["label_count"] = sequences * stride
    job["label_starts"] = 0
    job["labels"], job["input_lengths"], job["target_lengths"] = addresses
    if device.holds(input_lengths):
        return Batch(job, b"", {"labels": labels, "input_lengths": input_lengths, "target_lengths": target_lengths})

    on_gpu = device.gpu is not None  # which has the labels, and takes the lengths as int32
    copy = (ctypes.c_char * (8 * sequences * (1 if on_gpu else 2 + stride)))()
    limits = _SIX_WORDS.pack(sequences, frames, stride, classes, blank, not on_gpu)
    job["width"] = copier()(copy, job["input_lengths"], job["target_lengths"], job["labels"], limits)
    job["input_lengths"] = uploaded_at(0, on_gpu)
    job["target_lengths"] = uploaded_at(sequences * (4 if on_gpu else 8), on_gpu)
    if not on_gpu:
        job["labels"] = uploaded_at(16 * sequences)
    return None if job["width"] < 0 else Batch(job, copy.raw, {"labels": labels} if on_gpu else {})


def read_targets(given: Labelling, sequences: int, bound: int | None, device: Device) -> Targets:
    if bound is not None and not (isinstance(bound, int | np.integer) and bound >= 0):
        raise ValueError(f"max_target_length must be an integer of 0 or more, not {bound!r}")
    labels = read_labels(given.targets, device)
    lengths = given.target_lengths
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
    """Pads a list of targets of unequal length with -1. Anything else is returned as it is."""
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
    """Counts one frame for each label, and one for the blank between each two equal neighbours."""
    labels = np.asarray(target)
    return len(labels) + (int(np.count_nonzero(labels[1:] == labels[:-1])) if merge_repeated else 0)
