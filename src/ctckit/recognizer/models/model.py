"""A model of ctckit's own: the network, its vocabulary and its kind of input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctckit.recognizer.features.inputs import LineImages, LogMel
from ctckit.recognizer.models.network import Network, stack_lines
from ctckit.text.vocabulary import Vocabulary

_BATCH_COLUMNS = 1 << 14


@dataclass(frozen=True)
class Model:
    network: Network
    vocabulary: Vocabulary
    input: LineImages | LogMel

    @property
    def device(self) -> torch.device:
        return self.network.classifier.weight.device

    @torch.no_grad()
    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """For each batch of like widths: which of `rows` it has, their logits `(T, B, C)` and their frame counts."""
        self.network.eval()
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while waiting:
            size = max(_BATCH_COLUMNS // len(rows[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            ink, frames = stack_lines([rows[index] for index in batch], self.device)
            yield batch, self.network(ink, frames), frames
