"""Trains a line recogniser."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ctckit.beam import BeamDecoder
from ctckit.greedy import greedy_decode
from ctckit.loss.diagnosis import frames_needed
from ctckit.recognizer import storage
from ctckit.recognizer.augmentation import distort
from ctckit.recognizer.data import Line, Skip
from ctckit.recognizer.images import FRAME_COLUMNS
from ctckit.recognizer.network import Architecture, Network, stack_lines
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.step import TrainingStep
from ctckit.text.error_rates import ErrorRates, error_rates
from ctckit.text.vocabulary import Vocabulary

DEFAULT_EPOCHS = 12
FEWEST_DEFAULT_STEPS = 1500  # a small data set gets more epochs: CTC needs some hundred steps to take hold
_REPORT_EVERY = 10  # steps; a report decodes a batch and waits for the GPU
_WARM_UP = 0.05


@dataclass(frozen=True)
class Settings:
    epochs: int | None = None
    minutes: float | None = None
    seed: int = 0
    batch_size: int = 8
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    dropout: float = 0.2
    architecture: Architecture = field(default_factory=Architecture)


@dataclass(frozen=True)
class Progress:
    """`loss` (a character) and `cer` are running means over recent training batches, distortions included."""

    fraction: float
    epoch: int
    loss: float
    cer: float
    ends_epoch: bool = False
    validation: ErrorRates | None = None


def trainable(lines: Sequence[Line], skip: Skip) -> list[Line]:
    """The lines that are wide enough for their text."""
    kept = []
    for line in lines:
        frames, needed = len(line.columns) // FRAME_COLUMNS, frames_needed(list(line.text))
        if frames < needed:
            skip(
                line.name,
                f"the image is too narrow for its text, which needs {needed} frames and has {frames}",
            )
        else:
            kept.append(line)
    if not kept:
        raise ValueError("every line is too narrow for its text")
    return kept


def without(lines: Sequence[Line], validation: Sequence[Line]) -> list[Line]:
    """The lines that are not also validation lines, by their pictures, since the two may be named differently."""
    held_out = {line.columns.tobytes() for line in validation}
    kept = [line for line in lines if line.columns.tobytes() not in held_out]
    if not kept:
        raise ValueError("every line is a validation line, which leaves none to train on")
    return kept


def evaluate(recognizer: Recognizer, lines: Sequence[Line], decoder: BeamDecoder | None = None) -> ErrorRates:
    return error_rates([line.text for line in lines], recognizer._read([line.columns for line in lines], decoder))


def train(
    lines: Sequence[Line],
    validation: Sequence[Line],
    folder: Path,
    settings: Settings,
    device: torch.device,
    report: Callable[[Progress], None],
) -> None:
    """Writes the model to `folder` after each epoch; with `validation`, only when it is the best so far."""
    torch.manual_seed(settings.seed)
    generator = torch.Generator().manual_seed(settings.seed)
    vocabulary = Vocabulary(["<blank>", *sorted({" ", *(character for line in lines for character in line.text)})])
    targets = [vocabulary.encode(line.text) for line in lines]
    network = Network(settings.architecture, len(vocabulary), settings.dropout).to(device)
    step = TrainingStep(network, settings.weight_decay)
    clock = _Clock(settings, math.ceil(len(lines) / settings.batch_size))
    best_cer, recent = math.inf, None
    for epoch in itertools.count(1):
        network.train()
        for number, batch in enumerate(_batches([len(line.columns) for line in lines], settings.batch_size, generator)):
            ink, frames = distort(*stack_lines([lines[index].columns for index in batch], device), generator)
            rate = settings.learning_rate * _rate(clock.fraction)
            loss, logits = step(ink, frames, [targets[index] for index in batch], rate)
            clock.tick()
            if number % _REPORT_EVERY == 0:
                read = map(vocabulary.decode, greedy_decode(logits, frames).tolist())
                latest = np.array([loss.item(), error_rates([lines[index].text for index in batch], read).cer])
                recent = latest if recent is None else 0.8 * recent + 0.2 * latest
                report(Progress(clock.fraction, epoch, recent[0], recent[1]))
            if clock.fraction == 1:
                break
        if recent is None or not all(parameter.isfinite().all() for parameter in network.parameters()):
            raise ValueError(f"training diverged in epoch {epoch}; try a lower learning rate")
        rates = evaluate(Recognizer(network, vocabulary), validation) if validation else None
        if rates is None or rates.cer <= best_cer:
            storage.save(folder, network, vocabulary)
            best_cer = rates.cer if rates else best_cer
        report(Progress(clock.fraction, epoch, recent[0], recent[1], True, rates))
        if clock.fraction == 1:
            return


class _Clock:
    """How far along the run is, by steps or by time, whichever is further. The learning rate follows it."""

    def __init__(self, settings: Settings, steps_an_epoch: int) -> None:
        default = max(DEFAULT_EPOCHS, math.ceil(FEWEST_DEFAULT_STEPS / steps_an_epoch))
        self._last_step = (settings.epochs or (math.inf if settings.minutes else default)) * steps_an_epoch
        self._seconds = 60 * (settings.minutes or math.inf)
        self._start = 0.0
        self.steps = 0
        self.fraction = 0.0

    def tick(self) -> None:
        if self.steps == 0:
            self._start = time.monotonic()  # after the first step, which may have compiled kernels
        self.steps += 1
        self.fraction = min(max(self.steps / self._last_step, (time.monotonic() - self._start) / self._seconds), 1)


def _rate(fraction: float) -> float:
    return min(0.1 + fraction / _WARM_UP, 1, (1 - fraction) / 0.7)


def _batches(widths: Sequence[int], size: int, generator: torch.Generator) -> Iterator[list[int]]:
    """Batches of roughly equal width, in random order."""
    jitter = 1 + 0.1 * torch.rand(len(widths), generator=generator)
    batches = torch.argsort(torch.tensor(widths) * jitter).split(size)
    for index in torch.randperm(len(batches), generator=generator).tolist():
        yield batches[index].tolist()
