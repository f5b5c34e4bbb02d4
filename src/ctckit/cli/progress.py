"""What the commands show on standard error while they work."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ctckit.recognizer import data, training
from ctckit.text.error_rates import ErrorRates

# File names are users' text: never markup, and never broken across lines.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    _console.print("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message))


def rates(found: ErrorRates) -> str:
    return (
        f"{found.cer:.2%} character errors ({found.character_errors} of {found.characters}), "
        f"{found.wer:.2%} word errors ({found.word_errors} of {found.words})"
    )


class Skipped:
    """Names and counts the files that cannot be used."""

    count = 0

    def __call__(self, name: str, reason: str) -> None:
        self.count += 1
        say(f"skipped {name}: {reason}")


def read(path: Path, split: str | None, height: int, skipped: Skipped) -> list[data.Line]:
    with _console.status("Reading lines"):
        return data.read_lines(path, split, height, skipped)


def train(
    lines: Sequence[data.Line],
    validation: Sequence[data.Line],
    folder: Path,
    settings: training.Settings,
    device: torch.device,
) -> None:
    """Trains under a progress bar, with a line for each epoch that also serves where there is no terminal."""
    say(f"Training on {len(lines)} lines, on {device}")
    start = time.monotonic()
    columns = (
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%"),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(
        *columns, console=_console, transient=True, refresh_per_second=2, disable=not _console.is_terminal
    ) as bar:
        task = bar.add_task("preparing kernels", total=1)

        def report(progress: training.Progress) -> None:
            summary = f"epoch {progress.epoch}  loss {progress.loss:.3f}  character errors {progress.cer:.1%}"
            bar.update(task, completed=progress.fraction, description=summary)
            if progress.ends_epoch:
                valid = f"  on validation lines {progress.validation.cer:.2%}" if progress.validation else ""
                say(f"{summary}{valid}  {time.monotonic() - start:.0f} s")

        training.train(lines, validation, folder, settings, device, report)
