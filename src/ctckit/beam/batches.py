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
    return Batch(0, dtype, np.zeros((3, 1), np.int64), True, [])


def pruned(
    scores: Array, lengths: Integers, batch_first: bool, vocabulary: Vocabulary, pruning: cuda.Pruning
) -> Batch | None:
    """Prunes a tensor on a GPU, of which that leaves little."""
    if not (is_tensor(scores) and len(vocabulary) >= cuda.FEWEST_CLASSES and pruning.threshold < math.inf):
        return None
    try:
        if not frontends.torch.is_direct(scores) or (device := frontends.device_of(scores)).gpu is None:
            return None
    except (MissingExtraError, UnsupportedGpuError):  # scores can still be copied from such a GPU
        return None
    view = checks.scores_view("scores", scores, device, batch_first)
    frames, sequences, classes = view.shape
    vocabulary._check_classes("scores", classes)
    lengths = checks.sequence_lengths("lengths", lengths, sequences, frames)
    if not frames * sequences or (lists := cuda.shortlists(device, view, lengths, vocabulary.blank, pruning)) is None:
        return None
    layout = np.empty((3, sequences), np.int64)
    layout[0], layout[1], layout[2] = frames * np.arange(sequences), 1, frames if lengths is None else lengths
    return Batch(0, real_dtype(view.dtype), layout, scores.ndim == 2, [], lists)


def read(
    name: str, scores: Array, lengths: Integers, batch_first: bool, vocabulary: Vocabulary, warns: bool = True
) -> Batch:
    refuse_packed(name, scores)
    is_list = isinstance(scores, list | tuple) and (not scores or any(getattr(each, "ndim", 0) == 2 for each in scores))
    arrays = [checks.on_host(name, as_array(name, each)) for each in (scores if is_list else [scores])]
    is_double = any(each.dtype == np.float64 for each in arrays)
    views = list[View]()
    for index, array in enumerate(arrays):
        own = f"{name}[{index}]" if is_list else name
        if is_list and array.ndim != 2:
            raise ValueError(f"{own} must be shaped (T, C), not {array.shape}")
        if array.dtype.kind == "f" and array.itemsize < 8:  # so that the kernel has only two forms to compile
            array = array.astype(np.float64 if is_double else np.float32, copy=False)
        views.append(checks.scores_view(own, array, NUMPY, batch_first))
        vocabulary._check_classes(own, views[-1].shape[2])
    if not views:
        return no_frames("float32")._replace(layout=np.zeros((3, 0), np.int64), is_single=False)
    first = views[0]
    sequences = len(views) if is_list else views[0].shape[1]
    layout = np.empty((3, sequences), np.int64)
    if is_list:
        size = FLOAT_BYTES[first.dtype]
        layout.T[:] = [((view.address - first.address) // size, view.strides[0], view.shape[0]) for view in views]
    else:
        layout[0], layout[1], layout[2] = first.strides[1] * np.arange(sequences), first.strides[0], first.shape[0]
    if lengths is not None:
        lengths = checks.sequence_lengths("lengths", lengths, sequences, max(view.shape[0] for view in views))
        for index in np.flatnonzero(lengths > layout[2])[:1]:
            raise ValueError(f"lengths of sequence {index} is {lengths[index]}, but it has {layout[2, index]} frames")
        layout[2] = lengths
    if warns and sequences and layout[2, 0]:
        checks.warn_of_probabilities(NUMPY, first.address, first.dtype, first.shape[2])
    return Batch(first.address, first.dtype, layout, not is_list and arrays[0].ndim == 2, views)
