"""Scores on the host, in the one form that the search's kernel takes, whether they came as one array or as a list."""

import math
from typing import NamedTuple

import numpy as np

from ctckit.beam import cuda
from ctckit.runtime import checks, frontends
from ctckit.runtime.arrays import FLOAT_BYTES, Array, Integers, View, is_tensor, real_dtype
from ctckit.runtime.cuda.gpu import UnsupportedGpuError
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.extras import MissingExtraError
from ctckit.runtime.frontends import as_array, refuse_packed
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary


class Batch(NamedTuple):
    """The scores of some sequences. `owners` keep their memory alive."""

    address: int
    dtype: str
    layout: np.ndarray  # rows of each sequence's offset, the stride of its frames, and its length
    is_single: bool
    owners: list[Array]
    shortlists: cuda.Shortlists | None = None  # in place of the scores; `layout` then counts summaries

    @property
    def lengths(self) -> np.ndarray:
        return self.layout[2]


class Found(NamedTuple):
    """A hypothesis, and what other tools' results also hold."""

    hypothesis: Hypothesis
    lm_state: int  # before the end of the sentence
    labels: np.ndarray  # a LABEL for each token


def no_frames(dtype: str) -> Batch:
    """Returns a single sequence with no frames."""
    return Batch(0, dtype, np.zeros((3, 1), np.int64), is_single=True, owners=[])


def pruned(
    scores: Array, lengths: Integers, batch_first: bool, vocabulary: Vocabulary, pruning: cuda.Pruning
) -> Batch | None:
    """Prunes a tensor on its GPU. It returns None for other scores, and where pruning would leave too much."""
    if not (is_tensor(scores) and len(vocabulary) >= cuda.FEWEST_CLASSES and pruning.threshold < math.inf):
        return None
    try:
        device = frontends.device_of(scores) if frontends.torch.is_direct(scores) else NUMPY
    except (MissingExtraError, UnsupportedGpuError):  # scores can still be copied from such a GPU
        return None
    if device.gpu is None:
        return None
    view = checks.scores_view("scores", scores, device, batch_first)
    frames, sequences, classes = view.shape
    vocabulary._check_classes("scores", classes)
    lengths = checks.sequence_lengths("lengths", lengths, sequences, frames)
    lists = cuda.shortlists(device, view, lengths, vocabulary.blank, pruning) if frames * sequences else None
    if lists is None:
        return None
    layout = _layout(frames * np.arange(sequences), 1, frames if lengths is None else lengths)
    return Batch(0, real_dtype(view.dtype), layout, is_single=scores.ndim == 2, owners=[], shortlists=lists)


def read(
    name: str,
    scores: Array,
    vocabulary: Vocabulary,
    lengths: Integers = None,
    batch_first: bool = False,
    warns: bool = True,
) -> Batch:
    """Checks one array of scores or a list of them, and brings it to the host. It `warns` of probabilities."""
    refuse_packed(name, scores)
    is_list = isinstance(scores, list | tuple) and (not scores or any(getattr(each, "ndim", 0) == 2 for each in scores))
    arrays = [checks.on_host(name, as_array(name, each)) for each in (scores if is_list else [scores])]
    if not arrays:
        return no_frames("float32")._replace(layout=np.zeros((3, 0), np.int64), is_single=False)
    views = _views(name, arrays, is_list, batch_first, vocabulary)
    first = views[0]
    if is_list:
        offsets = [(view.address - first.address) // FLOAT_BYTES[first.dtype] for view in views]
        layout = _layout(offsets, [view.strides[0] for view in views], [view.shape[0] for view in views])
    else:
        layout = _layout(first.strides[1] * np.arange(first.shape[1]), first.strides[0], first.shape[0])
    batch = Batch(first.address, first.dtype, layout, is_single=not is_list and arrays[0].ndim == 2, owners=views)
    frames = batch.lengths
    if lengths is not None:
        lengths = checks.sequence_lengths("lengths", lengths, len(frames), max(view.shape[0] for view in views))
        too_long = np.flatnonzero(lengths > frames)
        if len(too_long):
            index = too_long[0]
            raise ValueError(f"lengths of sequence {index} is {lengths[index]}, but it has {frames[index]} frames")
        frames[:] = lengths
    if warns and len(frames) and frames[0]:
        checks.warn_of_probabilities(NUMPY, first.address, first.dtype, len(vocabulary))
    return batch


def _views(name: str, arrays: list[np.ndarray], is_list: bool, batch_first: bool, vocabulary: Vocabulary) -> list[View]:
    """Returns each array as (T, B, C) scores, all of one dtype."""
    is_double = any(array.dtype == np.float64 for array in arrays)
    views = []
    for index, array in enumerate(arrays):
        its_name = f"{name}[{index}]" if is_list else name
        if is_list and array.ndim != 2:
            raise ValueError(f"{its_name} must be shaped (T, C), not {array.shape}")
        if array.dtype.kind == "f" and array.itemsize < 8:  # so that the kernel has only two forms to compile
            array = array.astype(np.float64 if is_double else np.float32, copy=False)
        view = checks.scores_view(its_name, array, NUMPY, batch_first)
        vocabulary._check_classes(its_name, view.shape[2])
        views.append(view)
    return views


def _layout(offsets: Array, frame_strides: Array, lengths: Array) -> np.ndarray:
    """Returns a batch's layout. A stride or a length may be one number for all the sequences."""
    layout = np.empty((3, len(offsets)), np.int64)
    layout[0] = offsets
    layout[1] = frame_strides
    layout[2] = lengths
    return layout
