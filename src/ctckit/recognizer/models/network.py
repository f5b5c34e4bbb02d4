"""The recogniser's network: convolutions, a bidirectional LSTM and a linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctckit.nn import LSTM
from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.sequence import sequence_mask

# Convolution libraries plan anew for every shape, so batches come in few widths.
WIDTH_STEP = 32


@dataclass(frozen=True)
class Architecture:
    """The sizes of a network."""

    height: int = 40
    channels: tuple[int, int, int] = (16, 48, 48)
    hidden_size: int = 128
    layers: int = 1
    context: int = 0  # convolutions along the line, before the LSTM


# With convolutions along the line and a path around the LSTM, handwriting is learnt in half the time.
FOR_IMAGES = Architecture(channels=(16, 48, 64), hidden_size=64, context=3)


class Network(torch.nn.Module):
    """Turns the columns of line images, or of log-mel spectrograms, into CTC logits."""

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        self.architecture = architecture
        first, second, third = architecture.channels
        # Images lie as (B, channel, column, row), channels last: in memory that is already (B, T, features).
        # A kernel of 3 at stride 2 never looks past an even width, so these two need no mask between them.
        self.strokes = torch.nn.Sequential(*_block(1, first, stride=(2, 2)), *_block(first, second, stride=(2, 2)))
        self.shapes = torch.nn.Sequential(*_block(second, third, stride=(1, 2)))
        features = third * ceil_div(architecture.height, 8)  # each of the three blocks halves the height
        classifier_inputs = 2 * architecture.hidden_size
        if architecture.context:
            self.narrowing = _along_line(features, 2 * third, size=1)
            features = 2 * third
            blocks = [_along_line(features, features, size=3) for _ in range(architecture.context)]
            self.context = torch.nn.ModuleList(blocks)
            classifier_inputs += features  # the path around the LSTM
        self.lstm = LSTM(features, architecture.hidden_size, architecture.layers, bidirectional=True)
        self.dropout = torch.nn.Dropout(0.0)  # training sets its rate
        self.classifier = torch.nn.Linear(classifier_inputs, classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, ink: Tensor, frames: Tensor) -> Tensor:
        """Returns logits `(T, B, C)` for `ink` `(B, width, height)` in 0..1. In evaluation, padding changes nothing."""
        x = self.strokes(ink[..., None].permute(0, 3, 1, 2))
        x = self.shapes(_masked(x, frames))  # (B, channel, T, row)
        if not self.architecture.context:
            x = x.permute(2, 0, 3, 1).flatten(2)  # (T, B, features)
            states, _ = self.lstm(x, lengths=frames)
            return self.classifier(self.dropout(states))

        x = x.permute(0, 2, 3, 1).flatten(2)  # (B, T, features)
        x = self.narrowing(x[:, :, None].permute(0, 3, 1, 2))  # (B, features, T, 1)
        for block in self.context:
            x = x + block(_masked(x, frames))
        x = x.squeeze(3).permute(2, 0, 1)  # (T, B, features)
        states, _ = self.lstm(x, lengths=frames)
        return self.classifier(self.dropout(torch.cat([states, x], dim=2)))


def _masked(x: Tensor, frames: Tensor) -> Tensor:
    """Returns `(B, channel, T, row)` values with zeros past each line's end."""
    return sequence_mask(x.permute(0, 2, 3, 1), frames, batch_first=True).permute(0, 3, 1, 2)


def _along_line(inputs: int, outputs: int, size: int) -> torch.nn.Module:
    """Returns a convolution over `size` frames, with its normalisation and activation."""
    convolution = torch.nn.Conv2d(inputs, outputs, (size, 1), padding=(size // 2, 0), bias=False)
    return torch.nn.Sequential(convolution, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU(inplace=True))


def _block(inputs: int, outputs: int, stride: tuple[int, int]) -> list[torch.nn.Module]:
    """Returns a 3 by 3 convolution, its normalisation and its activation."""
    convolution = torch.nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
    return [convolution, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU(inplace=True)]


def stack_lines(lines: Sequence[np.ndarray], device: torch.device, least_width: int = 0) -> tuple[Tensor, Tensor]:
    """Returns the network's two arguments, from lines' columns. The frame counts stay on the host."""
    widths = [len(line) for line in lines]
    padded_width = round_up(max(*widths, least_width), WIDTH_STEP)
    height = lines[0].shape[1]
    batch = np.zeros((len(lines), padded_width, height), np.uint8)
    for row, line in zip(batch, lines, strict=True):
        row[: len(line)] = line
    ink = torch.from_numpy(batch).to(device) / 255
    return ink, torch.tensor(widths) // FRAME_COLUMNS


def onnx_inputs(lines: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the exported network's two arguments, from lines' columns."""
    ink, frames = stack_lines(lines, torch.device("cpu"))
    return {"images": ink.mT.contiguous().numpy(), "widths": frames.numpy() * FRAME_COLUMNS}
