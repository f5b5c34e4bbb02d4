"""Brings a transducer's frames into the one form that its searches take, and greedy results to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ctckit.frontends.torch import gate
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.text.results import TokenTimes
from ctckit.transducer_search.network import Found

Encoded = Tensor | Sequence[Tensor]


def as_batch(name: str, encoded: Encoded, lengths: Integers) -> tuple[Tensor, Integers, bool]:
    """Returns `(B, T, J)` frames, their lengths, and whether one sequence was given bare."""
    if isinstance(encoded, list | tuple):
        return *_padded(name, encoded, lengths), False
    frames = _checked_frames(name, encoded, "(B, T, J) or (T, J)", ranks=(2, 3))
    is_single = frames.dim() == 2
    return frames[None] if is_single else frames, lengths, is_single


def _padded(name: str, sequences: Sequence[Tensor], lengths: Integers) -> tuple[Tensor, Integers]:
    if not sequences:
        raise ValueError(f"{name} is an empty list")
    for index, frames in enumerate(sequences):
        _checked_frames(f"{name}[{index}]", frames, "(T, J)", ranks=(2,))
        if (frames.shape[1], frames.device) != (sequences[0].shape[1], sequences[0].device):
            raise ValueError(f"{name}[{index}] differs from {name}[0] in its width or its device")
    present = np.array([len(frames) for frames in sequences])
    used = present if lengths is None else checks.sequence_lengths("lengths", lengths, len(present), present.max())
    for index in np.flatnonzero(used > present)[:1]:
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
    ids, starts, ends = torch.stack([each[:, :longest] for each in (found.ids, found.starts, found.ends)]).cpu().numpy()
    return TokenTimes.of_rows(ids, starts, ends, found.confidences[:, :longest].contiguous().cpu().numpy(), counts)
