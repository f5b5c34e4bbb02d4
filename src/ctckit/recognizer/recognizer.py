"""Reads lines with a trained network."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ctckit.beam import BeamDecoder
from ctckit.greedy import greedy_decode
from ctckit.loss import ctc_loss
from ctckit.recognizer import images, storage
from ctckit.recognizer.network import Network, stack_lines
from ctckit.text.results import Hypothesis
from ctckit.text.unicode import normalize_text
from ctckit.text.vocabulary import Vocabulary

_BATCH_COLUMNS = 1 << 14


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked; by default the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; try cpu or cuda") from None
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"the device {name!r} is not available here; `ctckit info` lists those that are") from None
    return device


class Recognizer:
    """A trained line recogniser. Make one with `Recognizer.load`."""

    def __init__(self, network: Network, vocabulary: Vocabulary) -> None:
        self._network = network
        self.vocabulary = vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str], device: str | torch.device | None = None) -> "Recognizer":
        """Opens a folder that `ctckit train` wrote, on `device` or else on the GPU if there is one."""
        network, vocabulary = storage.load(Path(model))
        return cls(network.to(pick_device(device)), vocabulary)

    @property
    def device(self) -> torch.device:
        return self._network.classifier.weight.device

    @property
    def height(self) -> int:
        """The height in pixels that lines are scaled to."""
        return self._network.architecture.height

    def recognize(self, inputs: Any, *, decoder: BeamDecoder | None = None) -> list[Hypothesis]:
        """One `Hypothesis` for each input, in order.

        An input is a path, a PIL image, or an `(H, W)` or `(H, W, channels)` array of one line of text.
        A single input may be given bare; the result is still a list. Decoding is greedy, unless a `decoder`
        is given, which is made from this recogniser's `vocabulary`.
        """
        return self._read(self._columns(inputs), decoder)

    def prepare(self, inputs: Any) -> dict[str, np.ndarray]:
        """What the model that `ctckit export` wrote takes for those inputs: `images` and `widths`."""
        ink, frames = stack_lines(self._columns(inputs), torch.device("cpu"))
        return {"images": ink.mT.contiguous().numpy(), "widths": frames.numpy() * images.FRAME_COLUMNS}

    def _columns(self, inputs: Any) -> list[np.ndarray]:
        single = isinstance(inputs, str | os.PathLike | bytes | Image.Image | np.ndarray | torch.Tensor)
        lines = []
        for index, source in enumerate([inputs] if single else inputs):
            try:
                lines.append(images.line_columns(source, self.height))
            except ValueError as error:
                name = source if isinstance(source, str | os.PathLike) else f"input {index}"
                raise ValueError(f"{name}: {error}") from None
        return lines

    @torch.no_grad()
    def _read(self, lines: Sequence[np.ndarray], decoder: BeamDecoder | None = None) -> list[Hypothesis]:
        """`recognize` for lines that are already columns."""
        self._network.eval()
        blank = self.vocabulary.blank
        found: dict[int, Hypothesis] = {}
        for batch in _batches_by_width(map(len, lines)):
            ink, frames = stack_lines([lines[index] for index in batch], self.device)
            logits = self._network(ink, frames)
            if decoder is not None:
                found |= {index: best for index, (best,) in zip(batch, decoder.decode(logits, frames), strict=True)}
                continue
            tokens = greedy_decode(logits, frames, blank=blank, confidence=True)
            labels = tokens.tolist()
            scores = (-ctc_loss(logits, labels, frames, blank=blank, reduction="none")).tolist()
            for index, ids, score, words in zip(batch, labels, scores, self.vocabulary.words(tokens), strict=True):
                text = normalize_text(self.vocabulary.decode(ids))
                found[index] = Hypothesis(text, tuple(ids), score, score, 0.0, tuple(words))
        return [found[index] for index in range(len(lines))]


def _batches_by_width(widths: Iterable[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index, width in sorted(enumerate(widths), key=lambda item: item[1]):
        if batch and (len(batch) + 1) * width > _BATCH_COLUMNS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
