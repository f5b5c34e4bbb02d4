"""What a recogniser needs of any model, and a model of ctckit's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ctckit.recognizer.features.inputs import Input, LineImages, LogMel
from ctckit.recognizer.models.network import Network, stack_lines
from ctckit.text.vocabulary import Vocabulary

_BATCH_COLUMNS = 1 << 14


class AnyModel(Protocol):
    """Ours, Hugging Face's or an ONNX one. `input` turns a file into its rows, and says where its frames lie."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def input(self) -> Input: ...

    @property
    def device(self) -> torch.device: ...

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """For each batch: which of `rows` it has, their logits `(T, B, C)` and their frame counts."""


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
        self.network.eval()
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while waiting:
            size = max(_BATCH_COLUMNS // len(rows[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            ink, frames = stack_lines([rows[index] for index in batch], self.device)
            yield batch, self.network(ink, frames), frames
