"""Seeded batches for the transducer losses, and their float64 answers."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from ctckit.transducer import reference
from tests.helpers import array

DURATIONS = [0, 1, 3]
each_kind = pytest.mark.parametrize("durations", [None, DURATIONS], ids=["rnnt", "tdt"])


class Case(NamedTuple):
    logits: torch.Tensor
    targets: np.ndarray
    input_lengths: np.ndarray
    target_lengths: np.ndarray
    duration_logits: torch.Tensor | None
    durations: list[int] | None

    def on(self, target, grad=False):
        return target.put(self.logits, grad=grad), *map(target.put, self[1:4])

    def timing(self, target, grad=False):
        if self.durations is None:
            return {}
        return {"duration_logits": target.put(self.duration_logits, grad=grad), "durations": self.durations}

    def exact(self, blank=0, **options):
        logits, timing = array(self.logits), array(self.duration_logits if self.durations else self.logits[..., :1])
        losses, gradient, of_durations = np.zeros(len(logits)), np.zeros_like(logits), np.zeros_like(timing)
        for index, (target, frames, length) in enumerate(zip(*self[1:4], strict=True)):
            used = np.s_[index, :frames, : length + 1]
            timed = (timing[used], self.durations) if self.durations else ()
            losses[index], gradient[used], of_durations[used] = reference.loss_and_gradients(
                logits[used], target[:length], blank, *timed, **options
            )
        return losses, gradient, of_durations


def ragged(sequences, frames, labels, classes, dtype=torch.float32, durations=None, blank=0, seed=0, scale=1.0):
    """The first sequence is full. Padding holds NaN scores and impossible labels."""
    rng = np.random.default_rng(seed)
    scores = scale * rng.standard_normal((sequences, frames, labels + 1, classes + len(durations or ())))
    targets = (blank + rng.integers(1, classes, (sequences, labels))) % classes
    input_lengths = rng.integers(frames // 2, frames + 1, sequences)
    target_lengths = rng.integers(labels // 3, labels + 1, sequences)
    input_lengths[0], target_lengths[0] = frames, labels
    for index in range(sequences):
        scores[index, input_lengths[index] :] = scores[index, :, target_lengths[index] + 1 :] = np.nan
        targets[index, target_lengths[index] :] = 10**9
    logits, timing = torch.from_numpy(scores).to(dtype).tensor_split([classes], 3)
    return Case(logits, targets, input_lengths, target_lengths, timing if durations else None, durations)
