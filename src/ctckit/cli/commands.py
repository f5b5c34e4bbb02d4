"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

import dataclasses
import enum
import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ctckit
from ctckit.cli import USER_ERROR
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import unwritable
from ctckit.text.unicode import text_lines

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_RECOGNIZE_AT_ONCE = 256

Data = Annotated[
    Path, Argument(metavar="DATA", help="A folder, tar or zip of line images with .gt.txt files beside them.")
]
Model = Annotated[Path, Argument(metavar="MODEL", help="A folder that `ctckit train` wrote.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Use only what lies under a folder of this name.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
Lm = Annotated[Path | None, Option(metavar="FILE", help="An n-gram model of words or characters, for beam search.")]
Beam = Annotated[int | None, Option(min=1, metavar="N", help="Search this many prefixes; 16 with --lm or --hotword.")]
Hotwords = Annotated[list[str] | None, Option("--hotword", metavar="W", help="A word or phrase to favour. Repeatable.")]
LmWeight = Annotated[float, Option(metavar="X", help="How much the language model counts.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]


class Format(enum.StrEnum):
    TXT = "txt"
    JSON = "json"


def run() -> int:
    try:
        return app(sys.argv[1:] or ["--help"], prog_name="ctckit", standalone_mode=False) or 0
    except typer.Abort:
        return 130
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error, whose class differs between Typer's versions
            raise
        raise ValueError(f"{error.format_message()} See ctckit --help.") from None


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Train and run text-line recognisers on ctckit's LSTM and CTC kernels."""
    if version:
        print(ctckit.__version__)
        raise typer.Exit


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="For the model and the picture.")] = Path("ctckit-demo"),
    device: Device = None,
) -> None:
    """Train on lines that it renders itself, then read unseen ones."""
    from ctckit.cli import progress
    from ctckit.recognizer import Recognizer, rendering, training
    from ctckit.recognizer.recognizer import pick_device

    place, model, picture = pick_device(device), out / "model", out / "readings.png"
    _check_destination(model, overwrite=picture.exists(), advice="choose another --out")
    settings = training.Settings(epochs=5)
    progress.say("Rendering lines")
    seen, unseen = rendering.demo_lines(2000, 300, settings.architecture.height)
    progress.train(seen, [], model, settings, place)
    readings = Recognizer.load(model, place)._read([line.columns for line in unseen])
    rendering.draw_readings(unseen[:12], readings[:12]).save(picture)
    print(f"{len(unseen)} unseen lines: {progress.rates(ctckit.error_rates([line.text for line in unseen], readings))}")
    print(f"Some of them, with what was read: {picture}")


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(metavar="MODEL", help="The folder to write the model to.")],
    split: Split = None,
    valid: Annotated[Path | None, Option(metavar="DATA", help="Score each epoch on these, and keep the best.")] = None,
    valid_split: Annotated[str | None, Option(metavar="NAME", help="As --split, for --valid or else for DATA.")] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 12, or more for under 1,000 lines.")
    ] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Fit the schedule into this much time.")] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Lines in each step.")] = 8,
    learning_rate: Annotated[float, Option(metavar="R", help="At its peak.")] = 0.004,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="For weights, order and distortions.")] = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a recogniser on line images."""
    for name, value in (("--minutes", minutes), ("--learning-rate", learning_rate)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}")
    from ctckit.cli import progress
    from ctckit.recognizer import training
    from ctckit.recognizer.recognizer import pick_device

    place = pick_device(device)
    _check_destination(out, overwrite, advice="pass --overwrite to replace it")
    settings = training.Settings(epochs, minutes, seed, batch_size, learning_rate)
    height, skipped = settings.architecture.height, progress.Skipped()
    lines = progress.read(data, split, height, skipped)
    validation = progress.read(valid or data, valid_split, height, skipped) if valid or valid_split else []
    lines = training.without(lines, validation)
    progress.train(training.trainable(lines, skipped), validation, out, settings, place)
    print(out)


def _check_destination(folder: Path, overwrite: bool, advice: str) -> None:
    """Before training, so that no run is lost at its end."""
    from ctckit.recognizer import storage

    if nearest := unwritable(folder):
        raise ValueError(f"cannot write the model to {folder}: {nearest} is not a writable folder")
    if storage.holds_model(folder) and not overwrite:
        raise ValueError(f"{folder} already holds a model; {advice}")


@app.command()
def evaluate(
    model: Model,
    data: Data,
    split: Split = None,
    as_json: Annotated[bool, Option("--json", help="Print the rates, as fractions, and their counts.")] = False,
    lm: Lm = None,
    beam: Beam = None,
    hotwords: Hotwords = None,
    lm_weight: LmWeight = 0.5,
    device: Device = None,
) -> None:
    """Print a model's character and word error rates."""
    from ctckit.cli import progress
    from ctckit.recognizer import Recognizer, training

    recognizer, skipped = Recognizer.load(model, device), progress.Skipped()
    decoder = _decoder(recognizer.vocabulary, lm, beam, hotwords, lm_weight)
    lines = progress.read(data, split, recognizer.height, skipped)
    rates = training.evaluate(recognizer, lines, decoder)
    if as_json:
        print(json.dumps(dataclasses.asdict(rates) | {"lines": len(lines), "skipped": skipped.count}))
    else:
        print(f"{len(lines)} lines{f', {skipped.count} skipped' if skipped.count else ''}: {progress.rates(rates)}")


@app.command()
def recognize(
    model: Model,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Images of one line each.")],
    output_format: Annotated[
        Format, Option("--format", case_sensitive=False, help="Either gives a line a file.")
    ] = Format.TXT,
    lm: Lm = None,
    beam: Beam = None,
    hotwords: Hotwords = None,
    lm_weight: LmWeight = 0.5,
    device: Device = None,
) -> None:
    """Print the text of each image, in order."""
    from ctckit.cli import progress
    from ctckit.recognizer import Recognizer, images
    from ctckit.recognizer.data import reason

    recognizer, skipped = Recognizer.load(model, device), progress.Skipped()
    decoder = _decoder(recognizer.vocabulary, lm, beam, hotwords, lm_weight)
    for start in range(0, len(files), _RECOGNIZE_AT_ONCE):
        paths, lines, faults = files[start : start + _RECOGNIZE_AT_ONCE], {}, {}
        for path in paths:
            try:
                lines[path] = images.line_columns(path, recognizer.height)
            except (ValueError, OSError) as error:
                faults[path] = reason(error)
                skipped(str(path), faults[path])
        readings = dict(zip(lines, recognizer._read(list(lines.values()), decoder), strict=True))
        for path in paths:
            if output_format is Format.JSON:
                result = dataclasses.asdict(readings[path]) if path in readings else {"error": faults[path]}
                print(json.dumps({"file": str(path), **result}, ensure_ascii=False))
            else:  # an empty line for a bad file keeps the others beside their inputs
                print(readings[path].text if path in readings else "")
    raise typer.Exit(USER_ERROR if skipped.count else 0)


def _decoder(
    vocabulary: ctckit.Vocabulary, lm: Path | None, beam: int | None, hotwords: list[str] | None, lm_weight: float
) -> ctckit.BeamDecoder | None:
    if not (lm or beam or hotwords):
        return None
    return ctckit.BeamDecoder(vocabulary, lm=lm, beam_size=beam or 16, hotwords=hotwords, lm_weight=lm_weight)


@app.command()
def lm(
    text: Annotated[Path, Argument(metavar="TEXT", help="One sentence a line, plain or gzipped.")],
    out: Annotated[Path, Option(metavar="FILE", help="The ARPA file to write; gzipped if its name ends in .gz.")],
    order: Annotated[int | None, Option(min=1, metavar="N", help="By default 4, or 6 with --chars.")] = None,
    chars: Annotated[bool, Option("--chars", help="Model characters, not words.")] = False,
    normalize: Annotated[bool, Option(help="Put the text in Unicode NFC, as ctckit's recognisers write it.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Estimate an n-gram language model."""
    _check_new_file(out, overwrite)
    ctckit.NgramLM.estimate(text_lines(text), order or (6 if chars else 4), chars=chars, normalize=normalize).save_arpa(
        out
    )
    print(out)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a trained recogniser as ONNX, for any batch and width, with its vocabulary."""
    _check_new_file(out, overwrite)
    from ctckit.recognizer import storage

    with needs_extra("onnx", "ctckit export"):
        from ctckit.recognizer.export import export

        export(*storage.load(model), out)
    print(out)


def _check_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir() or unwritable(path.absolute().parent):
        raise ValueError(f"cannot write {path}: it must be a file in a writable folder")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} already exists; pass --overwrite to replace it")


@app.command()
def info() -> None:
    """Print versions, devices, which kernels run here, and the cache."""
    from ctckit.cli.info import facts

    for name, value in facts():
        print(f"{name:<8}{value}")
