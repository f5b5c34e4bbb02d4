"""What the commands show on standard error, and log, while they work."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ctckit.recognizer.data import finding
from ctckit.recognizer.data.lines import Lines, Store
from ctckit.recognizer.features.inputs import Input
from ctckit.recognizer.recognizer import pick_device
from ctckit.recognizer.training import loop
from ctckit.recognizer.training.checkpoints import Checkpoint
from ctckit.recognizer.training.cluster import Cluster, joined
from ctckit.runtime import threads
from ctckit.runtime.extras import needs_extra
from ctckit.text.error_rates import ErrorRates
from ctckit.text.unicode import printable

# File names are users' text: never markup, and never broken across lines.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_MOST_WORKERS = 16


def _shows_bars() -> bool:
    return _console.is_terminal and os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    _console.print(printable(message))


def rates(found: ErrorRates) -> str:
    return (
        f"{found.cer:.2%} character errors ({found.character_errors} of {found.characters}), "
        f"{found.wer:.2%} word errors ({found.word_errors} of {found.words})"
    )


def processes(device: str | None) -> contextlib.AbstractContextManager[Cluster]:
    return joined(pick_device(device))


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
    """Gives a function of the fraction that is done, and perhaps of a new description."""
    percentage = TextColumn("{task.percentage:3.0f}%")
    text = TextColumn("{task.description}", markup=False)
    options: Any = {"console": _console, "transient": True, "refresh_per_second": 2, "disable": not _shows_bars()}
    with Progress(BarColumn(), percentage, TimeRemainingColumn(), text, **options) as shown:
        task = shown.add_task(printable(description), total=1)
        yield lambda fraction, description=None: shown.update(task, completed=fraction, description=description)


def read(
    path: Path,
    split: str | None,
    kinds: Sequence[Input],
    skipped: Skipped,
    workers: int | None,
    share: tuple[int, int] = (0, 1),
    root: Path | None = None,
    images: Path | None = None,
) -> Lines:
    if workers is None:
        workers = min(threads.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS)
    with _console.status("Preparing the data") if _shows_bars() else contextlib.nullcontext():
        return finding.read_lines(path, split, kinds, skipped, workers, share, root, images)


def read_together(
    cluster: Cluster,
    path: Path,
    split: str | None,
    kinds: Sequence[Input],
    skipped: Skipped,
    workers: int | None,
    root: Path | None,
    images: Path | None,
) -> Lines:
    """Does what `read` does, on the first process of each machine alone. The others open a copy of what it prepared."""
    if cluster.size == 1:
        return read(path, split, kinds, skipped, workers, root=root, images=images)
    leader = cluster.rank - int(os.environ.get("LOCAL_RANK", 0))
    found = list[Any]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            if cluster.rank == leader:
                workers = min(threads.cores(), _MOST_WORKERS) if workers is None else workers
                own = read(path, split, kinds, skipped, workers, root=root, images=images)
                copy = Path(folder, "lines")
                own.store.copy_to(copy)
                found = [copy, own.kind, own.index, skipped.count]
        except (ValueError, OSError, sqlite3.OperationalError) as error:
            found = [ValueError(str(error))]
        everyones = cluster.gather(found)
        for failure in (each[0] for each in everyones if len(each) == 1):
            raise failure
        copy, kind, index, skipped.count = everyones[leader]
        lines = Lines(Store(copy), kind, index)
        cluster.gather(None)  # so that all have opened the file before it goes
    return lines


def tensorboard(folder: Path | None, checkpoint: Checkpoint | None, cluster: Cluster) -> Any:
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
    tell = say if cluster.is_first else lambda message: None
    where = f"{cluster.device}{f' and {cluster.size - 1} more' if cluster.size > 1 else ''}"
    tell(
        f"Training on {len(trainer.lines)} lines, on {where}{', in mixed precision' * trainer.settings.mixed_precision}"
    )
    if trainer.position.steps:
        tell(f"Resuming after step {trainer.position.steps}, {trainer.fraction:.0%} of the way")
    with bar("preparing kernels") as update, log or contextlib.nullcontext():

        def report(progress: loop.Progress) -> None:
            summary = f"epoch {progress.epoch}  loss {progress.loss:.3f}  character errors {progress.cer:.1%}"
            update(progress.fraction, summary)
            figures = {
                "train/loss": progress.loss,
                "train/cer": progress.cer,
                "train/learning_rate": progress.learning_rate,
            }
            valid = progress.validation
            if valid:
                summary += f"  on validation lines {valid.cer:.2%}"
                figures |= {"valid/cer": valid.cer, "valid/wer": valid.wer}
            for name, value in figures.items() if log else ():
                log.add_scalar(name, value, progress.steps)
            if progress.ends_epoch:
                tell(f"{summary}  {time.monotonic() - start:.0f} s")

        trainer.run(folder, report)
    if trainer.has_stalled:
        tell(
            f"Stopped early: the validation error has not fallen for {trainer.position.stale_epochs} epochs. "
            "To go on, resume with a higher --patience."
        )
