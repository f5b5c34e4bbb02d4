"""Checks scores, targets and lengths, and brings every form of them to the one that kernels take."""

import math
from typing import Any, NamedTuple

import numpy as np

from ctckit.lattice.checked_copy import copier, pack_limits
from ctckit.runtime import checks
from ctckit.runtime.arrays import NOT_WHOLE, Array, Integers, is_tensor
from ctckit.runtime.devices import Device, upload_offset, uploaded_at
from ctckit.runtime.frontends import refuse_packed


class Labelling(NamedTuple):
    """A batch's targets and lengths, in any form that the user may give them."""

    targets: Integers
    input_lengths: Integers
    target_lengths: Integers


PLACED = "input_lengths", "target_lengths", "labels", "label_starts"  # the fields of a job that hold addresses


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
        """Returns the targets and lengths that were checked, even if the caller has since changed those on the host."""
        sequences = self.job["sequences"]
        labels = self._values("labels", device, sequences, self.job["label_stride"])
        input_lengths = self._values("input_lengths", device, sequences)
        target_lengths = self._values("target_lengths", device, sequences)
        return Labelling(labels, input_lengths, target_lengths)

    def _values(self, name: str, device: Device, *shape: int) -> Array:
        """Returns the array behind a field: the one that is held, or else a copy out of the uploads."""
        if name in self.held:
            return self.held[name]
        dtype = np.int64 if device.gpu is None else np.int32
        values = np.frombuffer(self.uploads, dtype, math.prod(shape), upload_offset(self.job[name]))
        return values.reshape(shape).copy()


class Targets(NamedTuple):
    """A batch's targets, padded or end to end. Label j of a sequence is `labels.flat[start + j]`."""

    labels: Array
    lengths: Array
    starts: Array | None  # of targets that are end to end
    stride: int  # from one padded target's start to the next
    width: int  # no valid length is greater


def read_batch(
    device: Device, sizes: tuple[int, ...], given: Labelling, blank: int, bound: int | None, wildcard: bool = False
) -> Batch:
    """Checks a batch's targets and lengths, and puts them where the device's kernels can read them.

    `sizes` are T, B and C, `bound` is `max_target_length`, and `wildcard` allows one label past the last class.
    """
    frames, sequences, classes = sizes
    if not (type(blank) is int and 0 <= blank < classes):
        blank = checks.blank_index(blank, classes)
    if wildcard:
        classes += 1
    trusted = checks.trusted(device)
    addresses = trusted.dense_labelling(*given)
    if addresses is not None:
        batch = _read_dense(device, given, addresses, frames, sequences, classes, blank, bound)
        if batch is not None:
            return batch

    input_lengths = checks.sequence_lengths("input_lengths", given.input_lengths, sequences, frames, trusted)
    labels, lengths, starts, stride, width = read_targets(given, sequences, classes, blank, bound, trusted)
    if isinstance(labels, np.ndarray) and not isinstance(lengths, np.ndarray):
        labels = labels.clip(-NOT_WHOLE, NOT_WHOLE)  # they are unchecked, and a bad one must still be bad in 32 bits
    job = {"frames": frames, "sequences": sequences, "width": width, "blank": blank, "label_stride": stride}
    job["label_count"] = sequences * stride if starts is None else labels.shape[0]
    integers = {"input_lengths": input_lengths, "target_lengths": lengths, "labels": labels, "label_starts": starts}
    return Batch(job, device.place(job, integers), integers)


def _read_dense(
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
    if labels.ndim != 2 or not input_lengths.shape == target_lengths.shape == (sequences,):
        return None
    if frames == 0 or sequences == 0:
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

    # The lengths are on the host. A GPU takes them as int32, and has the labels. The CPU takes all three as int64.
    on_gpu = device.gpu is not None
    if on_gpu:
        lengths_bytes = 4 * sequences
        labels_bytes = 0
    else:
        lengths_bytes = 8 * sequences
        labels_bytes = 8 * sequences * stride
    uploads = bytes(2 * lengths_bytes + labels_bytes)  # new, so the copier may write to it
    limits = pack_limits(sequences, frames, stride, classes, blank, not on_gpu)
    longest = copier()(uploads, job["input_lengths"], job["target_lengths"], job["labels"], limits)
    if longest < 0:
        return None
    job["width"] = longest
    job["input_lengths"] = uploaded_at(0, is_int32=on_gpu)
    job["target_lengths"] = uploaded_at(lengths_bytes, is_int32=on_gpu)
    if on_gpu:
        return Batch(job, uploads, {"labels": labels})
    job["labels"] = uploaded_at(2 * lengths_bytes)
    return Batch(job, uploads, {})


def read_targets(
    given: Labelling, sequences: int, classes: int, blank: int, bound: int | None, device: Device
) -> Targets:
    """Reads targets of any form with their lengths, and checks the values that `device` does not hold."""
    if bound is not None and not (isinstance(bound, int | np.integer) and bound >= 0):
        raise ValueError(f"max_target_length must be an integer of 0 or more, not {bound!r}")
    labels = read_labels(given.targets, device)
    read = _read_end_to_end if is_end_to_end(labels, sequences) else _read_padded
    targets = read(labels, given.target_lengths, sequences, bound, device)
    most_labels = max(targets.width, targets.stride)
    if most_labels > checks.LARGEST_AXIS:
        raise ValueError(f"a target may have at most {checks.LARGEST_AXIS} labels, not {most_labels}")
    if isinstance(labels, np.ndarray) and isinstance(targets.lengths, np.ndarray):
        _check_labels(targets, classes, blank)
    return targets


def read_labels(targets: Integers, device: Device) -> Array:
    """Returns the labels as dense integers: where they are if `device` holds them, and else as int64 on the host."""
    if targets is None:
        raise TypeError("targets is missing")
    if device.holds(targets):
        return checks.on_gpu("targets", targets, device)
    array = checks.on_host("targets", padded_rows(targets))
    if array.dtype.kind == "f":
        # Padding may hold anything, so a fraction is only reported once it is known to be in use.
        is_kept = (array == np.trunc(array)) | (array < -1)
        array = np.where(is_kept, array.astype(np.float64), NOT_WHOLE)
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
    return [list(row) + [-1] * (width - len(row)) for row in rows]


def is_end_to_end(labels: Array, sequences: int) -> bool:
    """Says whether the labels are those of a whole batch on one axis. A single sequence's count as one padded row."""
    return labels.ndim == 1 and sequences != 1


def as_rows(labels: Array, sequences: int, other_form: str) -> Array:
    """Returns padded labels as `(B, L)`. For any other shape it raises, and names `other_form` as a way out."""
    if labels.ndim == 1 and sequences == 1:
        return labels[None]
    if labels.ndim != 2 or labels.shape[0] != sequences:
        raise ValueError(f"targets must be shaped ({sequences}, L), or {other_form}, not {tuple(labels.shape)}")
    return labels


def count_labels(rows: Array) -> Array:
    """Returns the lengths of padded targets that came with none: each ends at its first negative label."""
    return (rows >= 0).cumprod(1).sum(1)


def required_lengths(lengths: Integers, sequences: int) -> Integers:
    """Returns the lengths that came with targets that are end to end. Only an empty batch may lack them."""
    if lengths is not None:
        return lengths
    if sequences != 0:
        raise ValueError("targets that are end to end need target_lengths")
    return []


def _read_padded(labels: Array, lengths: Integers, sequences: int, bound: int | None, device: Device) -> Targets:
    rows = as_rows(labels, sequences, "hold all labels end to end")
    stride = rows.shape[1]
    width = stride if bound is None else min(stride, int(bound))
    if lengths is None:
        lengths = count_labels(rows)
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if isinstance(lengths, np.ndarray):
        width = lengths.item(lengths.argmax()) if sequences else 0  # far quicker than max
    starts = None
    return Targets(rows, lengths, starts, stride, width)


def _read_end_to_end(labels: Array, lengths: Integers, sequences: int, bound: int | None, device: Device) -> Targets:
    lengths = required_lengths(lengths, sequences)
    if bound is None:
        lengths = checks.on_host("target_lengths", lengths)  # the one synchronisation
    total = labels.shape[0]
    width = total if bound is None else min(total, int(bound))
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, width, device, "labels")
    if isinstance(lengths, np.ndarray):
        if lengths.sum() != total:
            raise ValueError(f"target_lengths add up to {lengths.sum()}, but targets holds {total} labels end to end")
        starts = lengths.cumsum() - lengths
        width = int(lengths.max(initial=0))
    else:
        # After a length out of range no start can be trusted, and this one puts them all past the end.
        counted = lengths.where((lengths >= 0) & (lengths <= total), total + 1)
        starts = counted.cumsum(0) - counted
    stride = 0
    return Targets(labels, lengths, starts, stride, width)


def _check_labels(targets: Targets, classes: int, blank: int) -> None:
    """Raises for the first label in use that is the blank or is no class."""
    labels, lengths, starts, stride, _ = targets
    bad = (labels.view(np.uint64) >= classes) | (labels == blank)  # as unsigned, a negative label is too large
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
    """Says what is wrong with a label, or returns None if nothing is."""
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
