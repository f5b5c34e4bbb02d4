"""Trains a recogniser, on one process or on several."""

import dataclasses
import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctckit.greedy import greedy_decode
from ctckit.lattice.targets import frames_needed
from ctckit.recognizer.data.finding import Skip
from ctckit.recognizer.data.lines import Lines
from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.recognizer.features.inputs import Input, LineImages
from ctckit.recognizer.models import storage
from ctckit.recognizer.models.model import Model
from ctckit.recognizer.models.network import FOR_IMAGES, Architecture, Network, stack_lines
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.training import augmentation, checkpoints
from ctckit.recognizer.training.checkpoints import Checkpoint, Position
from ctckit.recognizer.training.cluster import Cluster
from ctckit.recognizer.training.evaluation import evaluate
from ctckit.recognizer.training.step import TrainingStep
from ctckit.text.direction import main_direction, shown
from ctckit.text.error_rates import ErrorRates, error_rates
from ctckit.text.vocabulary import Vocabulary

DEFAULT_EPOCHS = 12
IMAGE_EPOCHS = 8
# Images that still have so many errors after a quarter of the usual run, as handwriting does, get a longer one.
HARD_CER = 0.12
HARD_EPOCHS = 28
HARD_GPU_EPOCHS = 84
FEWEST_DEFAULT_STEPS = 1500  # a small data set gets more epochs: CTC needs some hundred steps to take hold
MOST_FRAMES = 5010  # of one line: the widest image that is read, or 160 s of sound
SECONDS_BETWEEN_CHECKPOINTS = 1, 300  # at least, when epochs are short; and at most, when they are long
_REPORT_EVERY = 10  # steps; a report decodes a batch and waits for the GPU
_WARM_UP = 0.05
_YOUNG_CER = 0.9  # a new model writes next to nothing for a while, which is no reason to stop
_MAY_CHANGE = "epochs", "minutes", "patience", "mixed_precision", "fine_tunes"  # on resuming


@dataclass(frozen=True)
class Settings:
    epochs: int | None = None
    minutes: float | None = None
    seed: int = 0
    batch_size: int = 8  # of all processes together
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    dropout: float = 0.2
    patience: int | None = None
    mixed_precision: bool = False
    fine_tunes: bool = False


@dataclass(frozen=True)
class Progress:
    """`loss` (a character) and `cer` are running means over recent training batches, distortions included."""

    fraction: float
    epoch: int
    steps: int
    loss: float
    cer: float
    learning_rate: float
    ends_epoch: bool = False
    validation: ErrorRates | None = None


def usual_settings(kind: Input, device: torch.device) -> Settings:
    """Returns the default settings. Small batches learn more from each line, and on the CPU they cost no more."""
    if _is_framed(kind):
        return Settings(batch_size=4 if device.type == "cpu" else 8, learning_rate=5e-3, weight_decay=0.15, dropout=0.1)
    return Settings()


def _is_framed(kind: Input) -> bool:
    return isinstance(kind, LineImages) and kind.is_framed


def trainable(lines: Lines, skip: Skip) -> Lines:
    """Returns the lines that are long enough for their text, and not too long to train on."""
    kept = np.zeros(len(lines), bool)
    size = "narrow" if isinstance(lines.kind, LineImages) else "short"
    for position, (name, text) in enumerate(lines.labels()):
        frames = lines.index["width"][position] // FRAME_COLUMNS
        needed = frames_needed(list(text))
        if frames < needed:
            skip(
                name, f"the {lines.kind.noun} is too {size} for its text, which needs {needed} frames and has {frames}"
            )
        elif frames > MOST_FRAMES:
            skip(name, "the recording is over the limit of 160 s for training; cut it into utterances")
        else:
            kept[position] = True
    if not kept.any():
        raise ValueError(f"every line is too {size} for its text, or too long")
    return lines.only(kept)


def without(lines: Lines, validation: Lines) -> Lines:
    """Returns the lines that are not also validation lines, by their features, since their names may differ."""
    kept = lines.only(~np.isin(lines.index["digest"], validation.index["digest"]))
    if not kept:
        raise ValueError("every line is a validation line, which leaves none to train on")
    return kept


def held_out(lines: Lines, fraction: float, seed: int) -> Lines:
    """Returns that share of the lines, and at least one."""
    chosen = np.random.default_rng([seed, 2]).permutation(len(lines))[: max(round(fraction * len(lines)), 1)]
    return lines.only(np.sort(chosen))


def new_model(
    lines: Lines,
    seed: int,
    base: Model | None = None,
    sizes: dict[str, Any] | None = None,
    direction: str | None = None,
) -> Model:
    """Makes a model for those lines' characters: from scratch, or from `base` with the new ones after its own."""
    torch.manual_seed(seed)
    known = ["<blank>"] if base is None else base.vocabulary.tokens
    characters = {" "}.union(character for _, text in lines.labels() for character in text)
    vocabulary = Vocabulary([*known, *sorted(characters - set(known))], blank=base.vocabulary.blank if base else 0)
    architecture = dataclasses.replace(FOR_IMAGES if _is_framed(lines.kind) else Architecture(), **sizes or {})
    network = Network(base.network.architecture if base else architecture, len(vocabulary))
    if base is not None:
        weights = base.network.state_dict()
        fresh = network.state_dict()
        for name in ("classifier.weight", "classifier.bias"):
            # The new classes start as the mean of the old, so they never win and the model reads as it did.
            weights[name] = torch.cat([weights[name], weights[name].mean(0).expand_as(fresh[name])[len(known) :]])
        network.load_state_dict(weights)
    kind: Any = base.input if base else lines.kind
    own = direction or main_direction(text for _, text in lines.labels())
    if _is_framed(kind):
        kind = dataclasses.replace(kind, direction=own)
    elif isinstance(kind, LineImages) and own == "rtl":
        raise ValueError("a model of version 1 cannot learn lines that run from right to left; train without --from")
    return Model(network, vocabulary, kind)


class Trainer:
    """Writes the model after each epoch; with validation lines, only when it is the best so far."""

    def __init__(
        self, start: Model | Checkpoint, lines: Lines, validation: Lines | None, settings: Settings, cluster: Cluster
    ) -> None:
        if min(len(lines), settings.batch_size) < cluster.size:
            raise ValueError(f"there are {cluster.size} processes, but only {len(lines)} lines")
        self.lines = lines
        self.validation = validation
        self.cluster = cluster
        self._clock: float | None = None
        self._saved = 0.0
        self.data = _digest(lines, validation)
        if len(set(cluster.gather(self.data))) > 1:
            raise ValueError("the processes have read different data")
        self.model, self.position = (start, Position()) if isinstance(start, Model) else (start.model, start.position)
        self.settings = settings if isinstance(start, Model) else self._resumed(settings, start.run)
        self.model.network.to(cluster.device).dropout.p = settings.dropout
        self.step = TrainingStep(self.model.network, settings.weight_decay, settings.mixed_precision, cluster.size > 1)
        if isinstance(start, Checkpoint):
            self.step.restore(start.optimizer)
        # A last batch too small to give every process a line joins the one before.
        self.steps_an_epoch = max(math.ceil((len(lines) - cluster.size + 1) / settings.batch_size), 1)
        epochs = IMAGE_EPOCHS if _is_framed(lines.kind) else DEFAULT_EPOCHS
        usual = max(epochs, math.ceil(FEWEST_DEFAULT_STEPS / self.steps_an_epoch))
        self.last_step = (self.settings.epochs or (math.inf if self.settings.minutes else usual)) * self.steps_an_epoch

    @property
    def fraction(self) -> float:
        """Returns how far along the run is, by steps or by time, whichever is further. The learning rate follows it."""
        by_time = self.position.seconds / (60 * (self.settings.minutes or math.inf))
        return min(max(self.position.steps / self.last_step, by_time), 1)

    @property
    def has_stalled(self) -> bool:
        return self.position.stale_epochs >= (self.settings.patience or math.inf)

    def run(self, folder: Path, report: Callable[[Progress], None]) -> None:
        self._folder = folder
        self._checkpoint()  # from now on the folder can always be resumed
        if self.settings.fine_tunes and self.validation and self.position.best_cer is None:
            self._validate_and_save()  # so that the model kept is never worse than the one given
        while self.fraction < 1 and not self.has_stalled:
            self._epoch(report)
        self._checkpoint()

    def _epoch(self, report: Callable[[Progress], None]) -> None:
        position = self.position
        epoch, done = divmod(self.position.steps, self.steps_an_epoch)
        order, sequence = self._shuffled(epoch)
        self.model.network.train()
        for number in range(done, self.steps_an_epoch):
            first = sequence[number] * self.settings.batch_size
            size = self.settings.batch_size
            rate = self.settings.learning_rate * min(0.1 + self.fraction / _WARM_UP, 1, (1 - self.fraction) / 0.7)
            batch = order[first : None if sequence[number] == self.steps_an_epoch - 1 else first + size]
            is_reported = number % _REPORT_EVERY == 0
            self._train_on(batch, rate, is_reported)
            progress = Progress(self.fraction, epoch + 1, position.steps, position.loss or 0, position.cer or 0, rate)
            if is_reported:
                report(progress)
            if self.fraction == 1 or number + 1 == self.steps_an_epoch:
                break
            if time.monotonic() - self._saved > SECONDS_BETWEEN_CHECKPOINTS[1]:
                self._require_finite(epoch)
                if self.cluster.is_first and position.best_cer is None:
                    storage.save(self._folder, self.model)
                self._checkpoint()
        self._require_finite(epoch)
        is_default = not (self.settings.epochs or self.settings.minutes) and _is_framed(self.lines.kind)
        if is_default and position.steps // self.steps_an_epoch == self.last_step // self.steps_an_epoch // 4:
            self._lengthen_if_hard()
        rates = self._validate_and_save()
        if time.monotonic() - self._saved > SECONDS_BETWEEN_CHECKPOINTS[0]:
            self._checkpoint()
        report(dataclasses.replace(progress, ends_epoch=True, validation=rates))

    def _lengthen_if_hard(self) -> None:
        sample = self.lines.only(slice(self.cluster.rank, None, max(len(self.lines) // 100, 1) * self.cluster.size))
        if evaluate(Recognizer(self.model), sample, self.cluster).rates.cer > HARD_CER:
            hard = HARD_GPU_EPOCHS if self.cluster.device.type == "cuda" else HARD_EPOCHS
            epochs = int(self.last_step // self.steps_an_epoch * hard // IMAGE_EPOCHS)
            self.settings = dataclasses.replace(self.settings, epochs=epochs)
            self.last_step = epochs * self.steps_an_epoch

    def _shuffled(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lines in order of roughly their width, and the order in which to take their batches."""
        rng = np.random.default_rng([self.settings.seed, 0, epoch])
        widths = self.lines.index["width"] * (1 + 0.1 * rng.random(len(self.lines)))
        return np.argsort(widths, kind="stable"), rng.permutation(self.steps_an_epoch)

    def _train_on(self, batch: np.ndarray, rate: float, is_reported: bool) -> None:
        position = self.position
        cluster = self.cluster
        vocabulary = self.model.vocabulary
        share = slice(cluster.rank, None, cluster.size)
        lines = [self.lines[index] for index in batch[share]]
        seed = int(np.random.SeedSequence([self.settings.seed, 1, position.steps]).generate_state(1)[0])
        torch.manual_seed(seed + 1 + cluster.rank)  # for dropout
        widths = self.lines.index["width"][batch]
        ink, _ = stack_lines([line.columns for line in lines], cluster.device, int(widths.max()))
        distort = augmentation.distort if isinstance(self.lines.kind, LineImages) else augmentation.distort_sound
        ink, frames = distort(
            ink, torch.from_numpy(widths // FRAME_COLUMNS), torch.Generator().manual_seed(seed), share
        )
        texts = [shown(line.text, self.model.input.direction) for line in lines]
        targets = list(map(vocabulary.encode, texts))
        weight = len(lines) * cluster.size / len(batch)
        loss, logits = self.step(ink, frames, targets, rate, weight)
        if is_reported:
            read = map(vocabulary.decode, greedy_decode(logits, frames, blank=vocabulary.blank).tolist())
            own = loss.item(), weight * error_rates(texts, read).cer
            latest = np.mean(cluster.gather(own), 0)
            recent = latest if position.loss is None else 0.8 * np.array([position.loss, position.cer]) + 0.2 * latest
            position.loss, position.cer = recent.tolist()
        # The clock starts after the first step, which may have compiled kernels.
        before = self._clock
        self._clock = time.monotonic()
        position.steps, position.seconds = position.steps + 1, position.seconds + self._clock - (before or self._clock)
        if self.settings.minutes:
            position.seconds = cluster.agree(position.seconds)

    def _require_finite(self, epoch: int) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.network.parameters()):
            raise ValueError(f"training diverged in epoch {epoch + 1}; try a lower learning rate")

    def _validate_and_save(self) -> ErrorRates | None:
        position = self.position
        cluster = self.cluster
        rates = None
        best = math.inf if position.best_cer is None else position.best_cer
        if self.validation:
            share = self.validation.only(slice(cluster.rank, None, cluster.size))
            rates = evaluate(Recognizer(self.model), share, cluster).rates
            position.stale_epochs = 0 if rates.cer < best or best > _YOUNG_CER else position.stale_epochs + 1
            position.best_cer = min(best, rates.cer)
        if cluster.is_first and (rates is None or rates.cer <= best):
            storage.save(self._folder, self.model)
        return rates

    def _checkpoint(self) -> None:
        if self.cluster.is_first:
            run = dataclasses.asdict(self.settings) | {"data": self.data}
            checkpoints.save(self._folder, Checkpoint(self.model, self.step.moments(), self.position, run))
        self._saved = time.monotonic()

    def _resumed(self, settings: Settings, run: dict[str, Any]) -> Settings:
        """The run's length is the earlier one's unless it is given again."""
        if run.get("data") != self.data:
            raise ValueError("cannot resume: the data or the validation lines are not those of the earlier run")
        for name, value in dataclasses.asdict(settings).items():
            if name not in _MAY_CHANGE and run.get(name) != value:
                hint = (
                    "; that is --batch-size times the processes"
                    if name == "batch_size"
                    else "; repeat the earlier options"
                )
                raise ValueError(
                    f"cannot resume: the {name.replace('_', ' ')} was {run.get(name)}, and is now {value}{hint}"
                )
        kept = ["patience"] * (settings.patience is None) + ["epochs", "minutes"] * (
            not (settings.epochs or settings.minutes)
        )
        return dataclasses.replace(settings, **{name: run.get(name) for name in kept})  # type: ignore[arg-type]


def _digest(*sets: Lines | None) -> str:
    """Returns a digest of the texts and widths.

    The features are left out, as their last bits may differ between machines.
    """
    digest = hashlib.sha256()
    for lines in filter(None, sets):
        digest.update(lines.index["width"].astype("<i8").tobytes())
        for _, text in lines.labels():
            digest.update(f"{text}\n".encode())
    return digest.hexdigest()
