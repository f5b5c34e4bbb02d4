"""What the commands show on standard error, and log, while they work."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ctckit.recognizer.training import loop
from ctckit.recognizer.training.checkpoints import Checkpoint
from ctckit.recognizer.training.cluster import Cluster
from ctckit.runtime.extras import needs_extra
from ctckit.text.error_rates import ErrorRates
from ctckit.text.unicode import printable

# File names are users' text: never markup, and never broken across lines.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _shows_bars() -> bool:
    return _console.is_terminal and os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    _console.print(printable(message))


def rates(errors: ErrorRates) -> str:
    return (
        f"{errors.cer:.2%} character errors ({errors.character_errors} of {errors.characters}), "
        f"{errors.wer:.2%} word errors ({errors.word_errors} of {errors.words})"
    )


class Skipped:
    """Counts the files and lines that cannot be used, and names them unless another process does."""

    def __init__(self, aloud: bool = True) -> None:
        self.count = 0
        self._aloud = aloud

    def __call__(self, name: str, reason: str) -> None:
        self.count += 1
        if self._aloud:
            say(f"skipped {name}: {reason}")


@contextlib.contextmanager
def bar(description: str) -> Iterator[Callable[..., None]]:
    """Shows a progress bar. It gives a function that takes the fraction that is done, and perhaps a new description."""
    with Progress(
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%"),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=_console,
        transient=True,
        refresh_per_second=2,
        disable=not _shows_bars(),
    ) as shown:
        task = shown.add_task(printable(description), total=1)
        yield lambda fraction, description=None: shown.update(task, completed=fraction, description=description)


def spinner(description: str) -> contextlib.AbstractContextManager:
    """Shows that work of unknown length is going on."""
    return _console.status(description) if _shows_bars() else contextlib.nullcontext()


def tensorboard(folder: Path | None, checkpoint: Checkpoint | None, cluster: Cluster) -> Any:
    """Returns a writer of TensorBoard logs, or None if this process is to write none."""
    if folder is None or not cluster.is_first:
        return None
    with needs_extra("tensorboard", "--tensorboard"):
        import tensorboard  # noqa: F401 (torch would raise a plain ImportError)
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter(str(folder), purge_step=checkpoint.position.steps + 1 if checkpoint else None)


def train(trainer: loop.Trainer, folder: Path, log: Any = None) -> None:
    """Trains under a progress bar, with a line for each epoch that also serves where there is no terminal."""
    cluster = trainer.cluster
    start = time.monotonic()

    def tell(message: str) -> None:
        if cluster.is_first:
            say(message)

    opening = f"Training on {len(trainer.lines)} lines, on {cluster.device}"
    if cluster.size > 1:
        opening += f" and {cluster.size - 1} more"
    if trainer.settings.mixed_precision:
        opening += ", in mixed precision"
    tell(opening)
    if trainer.position.steps:
        tell(f"Resuming after step {trainer.position.steps}, {trainer.fraction:.0%} of the way")
    with bar("preparing kernels") as update, log or contextlib.nullcontext():

        def report(progress: loop.Progress) -> None:
            summary = f"epoch {progress.epoch}  loss {progress.loss:.3f}  character errors {progress.cer:.1%}"
            update(progress.fraction, summary)
            if log:
                _log_figures(log, progress)
            if progress.validation:
                summary += f"  on validation lines {progress.validation.cer:.2%}"
            if progress.ends_epoch:
                tell(f"{summary}  {time.monotonic() - start:.0f} s")

        trainer.run(folder, report)
    if trainer.has_stalled:
        tell(
            f"Stopped early: the validation error has not fallen for {trainer.position.stale_epochs} epochs. "
            "To go on, resume with a higher --patience."
        )


def _log_figures(log: Any, progress: loop.Progress) -> None:
    log.add_scalar("train/loss", progress.loss, progress.steps)
    log.add_scalar("train/cer", progress.cer, progress.steps)
    log.add_scalar("train/learning_rate", progress.learning_rate, progress.steps)
    if progress.validation:
        log.add_scalar("valid/cer", progress.validation.cer, progress.steps)
        log.add_scalar("valid/wer", progress.validation.wer, progress.steps)
