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
FEWEST_SECONDS_BETWEEN_CHECKPOINTS = 1  # when epochs are short
MOST_SECONDS_BETWEEN_CHECKPOINTS = 300  # when they are long
_REPORT_EVERY = 10  # steps; a report decodes a batch and waits for the GPU
_WARM_UP = 0.05  # the learning rate rises within this share of the run
_COOL_DOWN = 0.7  # and falls to 0 over this share, at its end
_YOUNG_CER = 0.9  # a new model writes next to nothing for a while, which is no reason to stop
_MAY_CHANGE = "epochs", "minutes", "patience", "mixed_precision", "fine_tunes"  # on resuming


@dataclass(frozen=True)
class Settings:
    """How to train. With neither `epochs` nor `minutes`, the run's length follows from the data."""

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
    """A report on a run.

    `loss` (a character) and `cer` are running means over recent training batches, distortions included.
    """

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
            reason = f"the {lines.kind.noun} is too {size} for its text, which needs {needed} frames and has {frames}"
            skip(name, reason)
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
    count = max(round(fraction * len(lines)), 1)
    chosen = np.random.default_rng([seed, 2]).permutation(len(lines))[:count]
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
    characters = {" "}
    for _, text in lines.labels():
        characters.update(text)

    kind: Any
    if base is None:
        kind = lines.kind
        vocabulary = Vocabulary(["<blank>", *sorted(characters)])
        usual = FOR_IMAGES if _is_framed(kind) else Architecture()
        network = Network(dataclasses.replace(usual, **(sizes or {})), len(vocabulary))
    else:
        kind = base.input
        known = base.vocabulary.tokens
        vocabulary = Vocabulary([*known, *sorted(characters - set(known))], blank=base.vocabulary.blank)
        network = _with_more_classes(base.network, len(vocabulary))

    direction = direction or main_direction(text for _, text in lines.labels())
    if _is_framed(kind):
        kind = dataclasses.replace(kind, direction=direction)
    elif isinstance(kind, LineImages) and direction == "rtl":
        raise ValueError("a model of version 1 cannot learn lines that run from right to left; train without --from")
    return Model(network, vocabulary, kind)


def _with_more_classes(base: Network, classes: int) -> Network:
    """Returns a copy with so many classes. New ones start as the mean of the old, so they never win at first."""
    network = Network(base.architecture, classes)
    weights = base.state_dict()
    for name in ("classifier.weight", "classifier.bias"):
        old = weights[name]
        new = old.mean(0).expand(classes - len(old), *old.shape[1:])
        weights[name] = torch.cat([old, new])
    network.load_state_dict(weights)
    return network


class Trainer:
    """Trains a model, or goes on from a checkpoint.

    It writes the model after each epoch; with validation lines, only when it is the best so far.
    """

    def __init__(
        self, start: Model | Checkpoint, lines: Lines, validation: Lines | None, settings: Settings, cluster: Cluster
    ) -> None:
        if min(len(lines), settings.batch_size) < cluster.size:
            raise ValueError(f"there are {cluster.size} processes, but only {len(lines)} lines")
        self.lines = lines
        self.validation = validation
        self.cluster = cluster
        self._stepped_at: float | None = None
        self._saved_at = 0.0
        self._data_digest = _digest(lines, validation)
        if len(set(cluster.gather(self._data_digest))) > 1:
            raise ValueError("the processes have read different data")

        if isinstance(start, Checkpoint):
            self.model = start.model
            self.position = start.position
            self.settings = self._resumed_settings(settings, start.run)
        else:
            self.model = start
            self.position = Position()
            self.settings = settings
        network = self.model.network.to(cluster.device)
        network.dropout.p = settings.dropout
        self.step = TrainingStep(network, settings.weight_decay, settings.mixed_precision, is_shared=cluster.size > 1)
        if isinstance(start, Checkpoint):
            self.step.restore(start.optimizer)

        # A last batch too small to give every process a line joins the one before.
        self.steps_an_epoch = max(math.ceil((len(lines) - cluster.size + 1) / settings.batch_size), 1)
        self.last_step = self._planned_epochs() * self.steps_an_epoch

    @property
    def fraction(self) -> float:
        """Returns how far along the run is, by steps or by time, whichever is further. The learning rate follows it."""
        allowed_seconds = 60 * (self.settings.minutes or math.inf)
        by_time = self.position.seconds / allowed_seconds
        return min(max(self.position.steps / self.last_step, by_time), 1)

    @property
    def has_stalled(self) -> bool:
        return self.position.stale_epochs >= (self.settings.patience or math.inf)

    def run(self, folder: Path, report: Callable[[Progress], None]) -> None:
        """Trains to the end, and writes the model and its checkpoints to the folder."""
        self._folder = folder
        self._checkpoint()  # from now on the folder can always be resumed
        if self.settings.fine_tunes and self.validation and self.position.best_cer is None:
            self._validate_and_save()  # so that the model kept is never worse than the one given
        while self.fraction < 1 and not self.has_stalled:
            self._epoch(report)
        self._checkpoint()

    def _planned_epochs(self) -> float:
        """Returns how many epochs the run has, which is infinite if only time limits it."""
        if self.settings.epochs:
            return self.settings.epochs
        if self.settings.minutes:
            return math.inf
        usual = IMAGE_EPOCHS if _is_framed(self.lines.kind) else DEFAULT_EPOCHS
        return max(usual, math.ceil(FEWEST_DEFAULT_STEPS / self.steps_an_epoch))

    def _learning_rate(self) -> float:
        rising = 0.1 + self.fraction / _WARM_UP
        falling = (1 - self.fraction) / _COOL_DOWN
        return self.settings.learning_rate * min(rising, 1, falling)

    def _epoch(self, report: Callable[[Progress], None]) -> None:
        """Trains to the end of the present epoch, or of the run, and then validates and saves."""
        position = self.position
        epoch, steps_done = divmod(position.steps, self.steps_an_epoch)
        batches = self._shuffled_batches(epoch)
        self.model.network.train()
        for number in range(steps_done, self.steps_an_epoch):
            rate = self._learning_rate()
            is_reported = number % _REPORT_EVERY == 0
            self._train_on(batches[number], rate, is_reported)
            progress = Progress(
                fraction=self.fraction,
                epoch=epoch + 1,
                steps=position.steps,
                loss=position.loss or 0,
                cer=position.cer or 0,
                learning_rate=rate,
            )
            if is_reported:
                report(progress)
            if self.fraction == 1 or number + 1 == self.steps_an_epoch:
                break
            if time.monotonic() - self._saved_at > MOST_SECONDS_BETWEEN_CHECKPOINTS:
                self._require_finite(epoch)
                if self.cluster.is_first and position.best_cer is None:
                    storage.save(self._folder, self.model)
                self._checkpoint()

        self._require_finite(epoch)
        self._lengthen_if_hard()
        rates = self._validate_and_save()
        if time.monotonic() - self._saved_at > FEWEST_SECONDS_BETWEEN_CHECKPOINTS:
            self._checkpoint()
        report(dataclasses.replace(progress, ends_epoch=True, validation=rates))

    def _lengthen_if_hard(self) -> None:
        """Lengthens a run of the default length on images, if many errors remain after a quarter of it."""
        if self.settings.epochs or self.settings.minutes or not _is_framed(self.lines.kind):
            return
        planned_epochs = self.last_step // self.steps_an_epoch
        if self.position.steps // self.steps_an_epoch != planned_epochs // 4:
            return
        spacing = max(len(self.lines) // 100, 1)  # for a sample of about a hundred lines
        sample = self.lines.only(slice(self.cluster.rank, None, spacing * self.cluster.size))
        if evaluate(Recognizer(self.model), sample, self.cluster).rates.cer > HARD_CER:
            hard_epochs = HARD_GPU_EPOCHS if self.cluster.device.type == "cuda" else HARD_EPOCHS
            epochs = int(planned_epochs * hard_epochs // IMAGE_EPOCHS)
            self.settings = dataclasses.replace(self.settings, epochs=epochs)
            self.last_step = epochs * self.steps_an_epoch

    def _shuffled_batches(self, epoch: int) -> list[np.ndarray]:
        """Returns the indices of each batch's lines, which are of roughly one width. The batches are shuffled."""
        rng = np.random.default_rng([self.settings.seed, 0, epoch])
        rough_widths = self.lines.index["width"] * (1 + 0.1 * rng.random(len(self.lines)))
        by_width = np.argsort(rough_widths, kind="stable")
        batches = np.split(by_width, self.settings.batch_size * np.arange(1, self.steps_an_epoch))
        return [batches[number] for number in rng.permutation(self.steps_an_epoch)]

    def _train_on(self, batch: np.ndarray, rate: float, is_reported: bool) -> None:
        """Takes one step on this process's share of the lines with those indices."""
        cluster = self.cluster
        vocabulary = self.model.vocabulary
        share = slice(cluster.rank, None, cluster.size)
        lines = [self.lines[index] for index in batch[share]]
        seeds = np.random.SeedSequence([self.settings.seed, 1, self.position.steps])
        seed = int(seeds.generate_state(1)[0])
        torch.manual_seed(seed + 1 + cluster.rank)  # for dropout

        widths = self.lines.index["width"][batch]
        ink, _ = stack_lines([line.columns for line in lines], cluster.device, least_width=int(widths.max()))
        all_frames = torch.from_numpy(widths // FRAME_COLUMNS)
        distort = augmentation.distort if isinstance(self.lines.kind, LineImages) else augmentation.distort_sound
        ink, frames = distort(ink, all_frames, torch.Generator().manual_seed(seed), share)

        texts = [shown(line.text, self.model.input.direction) for line in lines]
        targets = [vocabulary.encode(text) for text in texts]
        weight = len(lines) * cluster.size / len(batch)
        loss, logits = self.step(ink, frames, targets, rate, weight)
        if is_reported:
            best_ids = greedy_decode(logits, frames, blank=vocabulary.blank).tolist()
            cer = error_rates(texts, map(vocabulary.decode, best_ids)).cer
            self._update_running_means(loss.item(), weight * cer)
        self._count_step()

    def _update_running_means(self, loss: float, cer: float) -> None:
        """Averages a step's figures over the processes, and blends them into the position's."""
        position = self.position
        means = np.mean(self.cluster.gather((loss, cer)), axis=0)
        if position.loss is not None:
            means = 0.8 * np.array([position.loss, position.cer]) + 0.2 * means
        position.loss, position.cer = means.tolist()

    def _count_step(self) -> None:
        """Adds a step and its time to the position."""
        position = self.position
        now = time.monotonic()
        position.steps += 1
        if self._stepped_at is not None:  # the clock starts after the first step, which may have compiled kernels
            position.seconds += now - self._stepped_at
        self._stepped_at = now
        if self.settings.minutes:
            position.seconds = self.cluster.agree(position.seconds)

    def _require_finite(self, epoch: int) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.network.parameters()):
            raise ValueError(f"training diverged in epoch {epoch + 1}; try a lower learning rate")

    def _validate_and_save(self) -> ErrorRates | None:
        """Scores the validation lines, if there are any, and saves the model unless it is worse than the best."""
        position = self.position
        cluster = self.cluster
        rates = None
        best = math.inf if position.best_cer is None else position.best_cer
        if self.validation:
            share = self.validation.only(slice(cluster.rank, None, cluster.size))
            rates = evaluate(Recognizer(self.model), share, cluster).rates
            if rates.cer < best or best > _YOUNG_CER:
                position.stale_epochs = 0
            else:
                position.stale_epochs += 1
            position.best_cer = min(best, rates.cer)
        if cluster.is_first and (rates is None or rates.cer <= best):
            storage.save(self._folder, self.model)
        return rates

    def _checkpoint(self) -> None:
        if self.cluster.is_first:
            run = dataclasses.asdict(self.settings) | {"data": self._data_digest}
            checkpoints.save(self._folder, Checkpoint(self.model, self.step.moments(), self.position, run))
        self._saved_at = time.monotonic()

    def _resumed_settings(self, settings: Settings, run: dict[str, Any]) -> Settings:
        """Checks the settings against the earlier run's. Its length and patience stay, unless they are given again."""
        if run.get("data") != self._data_digest:
            raise ValueError("cannot resume: the data or the validation lines are not those of the earlier run")
        for name, value in dataclasses.asdict(settings).items():
            if name in _MAY_CHANGE or run.get(name) == value:
                continue
            setting = name.replace("_", " ")
            hint = "that is --batch-size times the processes" if name == "batch_size" else "repeat the earlier options"
            raise ValueError(f"cannot resume: the {setting} was {run.get(name)}, and is now {value}; {hint}")
        if settings.patience is None:
            settings = dataclasses.replace(settings, patience=run.get("patience"))
        if not (settings.epochs or settings.minutes):
            settings = dataclasses.replace(settings, epochs=run.get("epochs"), minutes=run.get("minutes"))
        return settings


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
