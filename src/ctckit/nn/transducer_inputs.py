"""Brings a transducer's frames into the one form that its searches take, and greedy results to the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ctckit.frontends.torch import gate
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.text.results import TokenTimes
from ctckit.transducer_search.network import Found

Encoded = Tensor | Sequence[Tensor]


class Frames(NamedTuple):
    """An encoder's output, as the searches take it."""

    batch: Tensor  # (B, T, J)
    lengths: Integers
    is_single: bool  # whether one sequence was given with no batch axis


def as_batch(name: str, encoded: Encoded, lengths: Integers) -> Frames:
    """Checks frames of any form that a decoder takes, and returns them as one batch."""
    if isinstance(encoded, list | tuple):
        frames, lengths = _padded(name, encoded, lengths)
        return Frames(frames, lengths, is_single=False)
    frames = _checked_frames(name, encoded, "(B, T, J) or (T, J)", ranks=(2, 3))
    if frames.dim() == 2:
        return Frames(frames[None], lengths, is_single=True)
    return Frames(frames, lengths, is_single=False)


def _padded(name: str, sequences: Sequence[Tensor], lengths: Integers) -> tuple[Tensor, Integers]:
    """Returns a list of `(T, J)` frames as one padded batch, with the lengths in use."""
    if not sequences:
        raise ValueError(f"{name} is an empty list")
    for index, frames in enumerate(sequences):
        _checked_frames(f"{name}[{index}]", frames, "(T, J)", ranks=(2,))
        if (frames.shape[1], frames.device) != (sequences[0].shape[1], sequences[0].device):
            raise ValueError(f"{name}[{index}] differs from {name}[0] in its width or its device")
    present = np.array([len(frames) for frames in sequences])
    used = present if lengths is None else checks.sequence_lengths("lengths", lengths, len(present), present.max())
    too_long = np.flatnonzero(used > present)
    if len(too_long):
        index = int(too_long[0])
        raise ValueError(f"lengths of sequence {index} is {used[index]}, but it has {present[index]} frames")
    return nn.utils.rnn.pad_sequence([frames.detach() for frames in sequences], batch_first=True), used


def _checked_frames(name: str, frames: object, layout: str, ranks: tuple[int, ...]) -> Tensor:
    if not isinstance(frames, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(frames).__name__}")
    if not frames.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {frames.dtype}")
    if gate.dense(name, frames).dim() not in ranks:
        raise ValueError(f"{name} must be shaped {layout}, not {tuple(frames.shape)}")
    return frames


def tokens_on_host(name: str, found: Found) -> list[TokenTimes]:
    """Returns each sequence's tokens. Raises if one has failed."""
    counts = found.counts.tolist()
    if -1 in counts:
        cause = "its length is out of range, or its logits hold NaN or +inf"
        raise ValueError(f"sequence {counts.index(-1)} of {name} cannot be decoded: {cause}")
    longest = max(counts, default=0)
    integers = torch.stack([each[:, :longest] for each in (found.ids, found.starts, found.ends)])  # for one copy
    ids, starts, ends = integers.cpu().numpy()
    confidences = found.confidences[:, :longest].contiguous().cpu().numpy()
    return TokenTimes.of_rows(ids, starts, ends, confidences, counts)
