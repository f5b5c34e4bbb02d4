"""What a recogniser needs of any model, and a model of ctckit's own."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ctckit.recognizer.features.inputs import Input, LineImages, LogMel
from ctckit.recognizer.models.network import Network, stack_lines
from ctckit.text.vocabulary import Vocabulary

_BATCH_COLUMNS = 1 << 14
KINDS_THAT_OPEN = (
    "These open: a folder that ctckit train wrote, an .onnx file that ctckit export wrote, a PaddleOCR recogniser as "
    "an .onnx file, and a Hugging Face CTC or transducer model of speech with safetensors weights"
)


class Batch(NamedTuple):
    """What a model makes of several inputs together."""

    indices: list[int]  # which of the inputs they are
    logits: Tensor  # (T, B, C); a transducer gives its encoder's frames in their place
    frames: Tensor  # how many each input has


class AnyModel(Protocol):
    """A model of ours, of Hugging Face's or in ONNX. `input` turns a file into rows, and says where its frames lie."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def input(self) -> Input: ...

    @property
    def device(self) -> torch.device: ...

    def batches(self, rows: Sequence[Any]) -> Iterator[Batch]:
        """Scores the inputs' features in batches, in any order. A Hugging Face model takes its own `Features`."""


@dataclass(frozen=True)
class Model:
    """A model of the kind that `ctckit train` writes."""

    network: Network
    vocabulary: Vocabulary
    input: LineImages | LogMel

    @property
    def device(self) -> torch.device:
        return self.network.classifier.weight.device

    @torch.no_grad()
    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[Batch]:
        self.network.eval()
        for indices in batches_by_length(rows, _BATCH_COLUMNS):
            ink, frames = stack_lines([rows[index] for index in indices], self.device)
            yield Batch(indices, self.network(ink, frames), frames)


def batches_by_length(rows: Sequence[Sized], padded_size: int) -> Iterator[list[int]]:
    """Yields the indices of rows of like length, longest first: as many as fit in that size once padded, or one."""
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    while waiting:
        longest = max(len(rows[waiting[0]]), 1)
        size = max(padded_size // longest, 1)
        yield waiting[:size]
        waiting = waiting[size:]
