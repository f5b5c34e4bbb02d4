"""OpenVINO's two greedy decoders and its CTC loss. docs/from-openvino.md lists what differs."""

from typing import Any

import numpy as np

from ctckit import loss
from ctckit.compat.common import cast, flag, known_as, one_of, shaped
from ctckit.greedy import greedy_decode
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, is_opencl, is_tensor
from ctckit.runtime.frontends import device_of
from ctckit.runtime.untraced import untraced

__all__ = ["ctc_greedy_decoder", "ctc_greedy_decoder_seq_len", "ctc_loss"]

_LARGEST_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}
_INDEX_TYPES = {"i32": "int32", "i64": "int64"}


def ctc_greedy_decoder(
    data: Array, sequence_mask: Array, ctc_merge_repeated: bool = True, *, always_first_frame: bool = False
) -> Array:
    """Runs `CTCGreedyDecoder-1`, whose classes are `[N, T, 1, 1]` in the dtype of `data`, filled up with -1.

    `data` is `[T, N, C]` with the blank last. An item ends at the first 0 in its column of `sequence_mask` `[T, N]`.
    `always_first_frame` decodes frame 0 whatever the mask says, as the OpenCL kernel of 2019 did.

    Example:
        >>> ctc_greedy_decoder(np.eye(3)[[[1], [1], [2], [0]]], np.ones((4, 1))).ravel().tolist()
        [1.0, 0.0, -1.0, -1.0]
    """
    data = shaped("data", data, "TNC", or_opencl=True)
    mask = shaped("sequence_mask", sequence_mask, "TN", or_opencl=True)
    frames, items, classes = data.shape
    if tuple(mask.shape) != (frames, items):
        raise ValueError(f"sequence_mask must be shaped [{frames}, {items}], as data is, not {list(mask.shape)}")
    device: Any = device_of(data)
    dtype = device.dtype(data)
    if classes - 2 > _LARGEST_EXACT.get(dtype, classes):
        raise ValueError(
            f"data has {classes} classes, but its dtype, {dtype}, numbers them exactly only up to "
            f"{_LARGEST_EXACT[dtype]}; use ctc_greedy_decoder_seq_len, which answers in integers"
        )
    unread = min(int(flag("always_first_frame", always_first_frame)), frames)
    if is_opencl(data) and device.holds(mask):
        lengths = device.count_leading(mask, unread)
    else:
        mask = mask if is_tensor(mask) else checks.on_host("sequence_mask", mask)
        lengths = unread + (mask[unread:] != 0).cumprod(0).sum(0)
    with known_as(scores="data"):
        tokens = greedy_decode(data, lengths, blank=-1, merge_repeated=flag("ctc_merge_repeated", ctc_merge_repeated))
    return _converted(tokens.ids.reshape(items, frames, 1, 1), data.dtype)


def ctc_greedy_decoder_seq_len(
    data: Array,
    sequence_length: Integers,
    blank_index: Integers = None,
    merge_repeated: bool = True,
    classes_index_type: str = "i32",
    sequence_length_type: str = "i32",
) -> tuple[Array, Array]:
    """Runs `CTCGreedyDecoderSeqLen-6`, which gives the classes `[N, T]`, filled up with -1, and their counts `[N]`.

    `data` is `[N, T, C]`. The blank is last by default; an index outside 0..C-1, even -1, drops nothing.
    """
    data = shaped("data", data, "NTC", or_opencl=True)
    class_type = _INDEX_TYPES[one_of("classes_index_type", classes_index_type, list(_INDEX_TYPES))]
    count_type = _INDEX_TYPES[one_of("sequence_length_type", sequence_length_type, list(_INDEX_TYPES))]
    index = _blank(blank_index, data.shape[2])
    merges = flag("merge_repeated", merge_repeated)
    blank = index if 0 <= index < data.shape[2] else None
    with known_as(scores="data", lengths="sequence_length"):
        tokens = greedy_decode(data, sequence_length, blank=blank, merge_repeated=merges, batch_first=True)
    return _converted(tokens.ids, class_type), _converted(tokens.lengths, count_type)


@untraced
def ctc_loss(
    logits: Array,
    logit_length: Integers,
    labels: Integers,
    label_length: Integers,
    blank_index: Integers = None,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: bool = True,
    unique: bool = False,
) -> Array:
    """Runs `CTCLoss-4` on logits `[N, T, C]` and labels `[N, T]`. Each item's loss is `inf` if it is impossible.

    `preprocess_collapse_repeated` shrinks each run in a label to one entry, and `unique` keeps only each class's
    first. Without `ctc_merge_repeated` a path only loses its blanks. The blank is last by default.
    """
    logits = shaped("logits", logits, "NTC")
    labels = checks.on_host("labels", labels)
    items, frames, classes = logits.shape
    if labels.shape != (items, frames):
        raise ValueError(f"labels must be shaped [{items}, {frames}], as wide as the logits, not {list(labels.shape)}")
    blank = _blank(blank_index, classes)
    if not 0 <= blank < classes:
        raise ValueError(f"blank_index is {blank}, outside 0..{classes - 1}")
    if label_length is None:
        raise TypeError("label_length is missing")
    widths = checks.sequence_lengths("label_length", label_length, items, frames, unit="labels")
    collapses = flag("preprocess_collapse_repeated", preprocess_collapse_repeated)
    if flag("unique", unique) or collapses:
        labels = labels.copy()
        for item, row in enumerate(labels):
            label = row[: widths[item]]
            kept = _first_of_each_class(label) if unique else _first_of_each_run(label)
            row[: len(kept)], widths[item] = label[kept], len(kept)
    merges = flag("ctc_merge_repeated", ctc_merge_repeated)
    with known_as(targets="labels", input_lengths="logit_length"):
        return loss.ctc_loss(
            logits, labels, logit_length, widths, blank, "none", batch_first=True, merge_repeated=merges
        )


def _first_of_each_class(label: np.ndarray) -> np.ndarray:
    _, places = np.unique(label, return_index=True)
    return np.sort(places)


def _first_of_each_run(label: np.ndarray) -> np.ndarray:
    is_first = np.ones(len(label), bool)
    is_first[1:] = label[1:] != label[:-1]
    return np.flatnonzero(is_first)


def _blank(blank_index: Integers, classes: int) -> int:
    if blank_index is None:
        return classes - 1
    values = checks.whole_numbers("blank_index", blank_index)
    if values.size != 1:
        raise ValueError(f"blank_index must have one element, but is shaped {list(values.shape)}")
    return int(values.item())


def _converted(integers: Array, dtype: Any) -> Array:
    device: Any = device_of(integers)
    return device.converted(integers, dtype) if is_opencl(integers) else cast(integers, dtype)
