"""Seeded batches for the loss, and their float64 answers."""

from typing import NamedTuple

import numpy as np
import torch

from ctckit.loss import reference
from tests.helpers import array


class Case(NamedTuple):
    logits: torch.Tensor
    targets: np.ndarray
    input_lengths: np.ndarray
    target_lengths: np.ndarray

    def on(self, target, grad=False):
        return target.put(self.logits, grad=grad), *map(target.put, self[1:])

    def exact(self, blank=0, **options):
        logits = array(self.logits)
        losses, gradient = np.zeros(logits.shape[1]), np.zeros_like(logits)
        for index, (target, frames, length) in enumerate(zip(*self[1:], strict=True)):
            losses[index], gradient[:frames, index] = reference.loss_and_gradient(
                logits[:frames, index], target[:length], blank, **options
            )
        return losses, gradient


def ragged(frames, sequences, classes, labels, dtype=torch.float32, blank=0, seed=0, scale=1.0):
    """The first sequence is full. Padding holds NaN scores and impossible labels."""
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(scale * rng.standard_normal((frames, sequences, classes))).to(dtype)
    targets = (blank + rng.integers(1, classes, (sequences, labels))) % classes
    input_lengths = rng.integers(frames // 2, frames + 1, sequences)
    target_lengths = rng.integers(labels // 3, labels + 1, sequences)
    input_lengths[0], target_lengths[0] = frames, labels
    for index in range(sequences):
        logits[input_lengths[index] :, index] = torch.nan
        targets[index, target_lengths[index] :] = 10**9
    return Case(logits, targets, input_lengths, target_lengths)
