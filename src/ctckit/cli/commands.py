"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ctckit
from ctckit.cli import aligning, reading, training
from ctckit.cli.options import Overwrite, Split, check_new_file
from ctckit.cli.status import INTERRUPTED
from ctckit.runtime import cache
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import unwritable
from ctckit.text.unicode import text_lines

_DATA_SET_NAME = re.compile(r"\.(tar(\.\w+)?|tgz|zip|([ct]sv|jsonl?|ndjson|list|scp|xml)(\.gz)?)$")

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def run() -> int:
    """Runs the command that the process's arguments name, and returns its exit status."""
    try:
        return app(sys.argv[1:] or ["--help"], prog_name="ctckit", standalone_mode=False) or 0
    except typer.Abort:
        return INTERRUPTED
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error, whose class differs between Typer's versions
            raise
        raise ValueError(f"{error.format_message()} See ctckit --help.") from None


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Train and run recognisers of text lines and speech on ctckit's LSTM and CTC kernels."""
    if version:
        print(ctckit.__version__)
        raise typer.Exit


app.command()(training.demo)
app.command()(training.train)
app.command()(reading.evaluate)
app.command()(reading.recognize)
app.command()(reading.tune)
app.command()(aligning.align)
app.command()(aligning.segment)


@app.command()
def lm(
    text: Annotated[
        Path, Argument(metavar="TEXT", help="One sentence a line, plain or gzipped; or DATA, for its transcripts.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The ARPA file to write; gzipped if its name ends in .gz.")],
    order: Annotated[int | None, Option(min=1, metavar="N", help="By default 4, or 6 with --chars.")] = None,
    chars: Annotated[bool, Option("--chars", help="Model characters, not words.")] = False,
    normalize: Annotated[bool, Option(help="Put the text in Unicode NFC, as ctckit's recognisers write it.")] = True,
    overwrite: Overwrite = False,
    prune: Annotated[
        str,
        Option(metavar="0,0,1", help="For each order, drop n-grams seen at most so often. The last serves the rest."),
    ] = "0",
    split: Split = None,
) -> None:
    """Estimate an n-gram language model."""
    if out.resolve() == text.resolve():
        raise ValueError(f"{out} is the text itself; choose another --out")
    if not re.fullmatch(r"\d{1,9}([, ]+\d{1,9})*", prune, re.ASCII):
        raise ValueError(f"--prune must be counts such as 0,0,1, not {prune!r}")
    check_new_file(out, overwrite)
    from ctckit.text.ngram import arpa, estimation

    if order is None:
        order = 6 if chars else 4
    limits = [int(count) for count in re.findall(r"\d+", prune)]
    words, orders = estimation.estimate(_sentences(text, split), order, chars, normalize, limits)
    arpa.save(out, words, orders)
    print(out)


def _sentences(path: Path, split: str | None) -> Iterable[str]:
    """Returns the lines of a text file, or the transcripts of a data set."""
    is_data_set = path.is_dir() or _DATA_SET_NAME.search(path.name.lower())
    if not (is_data_set or split):
        return text_lines(path)
    from ctckit.cli import progress
    from ctckit.recognizer.data import finding
    from ctckit.recognizer.features.inputs import trainable_kinds
    from ctckit.recognizer.models.network import Architecture

    return finding.read_texts(path, split, trainable_kinds(Architecture.height), progress.Skipped())


@app.command()
def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A folder that `ctckit train` wrote.")],
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a trained recogniser as ONNX, for any batch and width, with its vocabulary."""
    check_new_file(out, overwrite)
    from ctckit.recognizer.models import storage

    with needs_extra("onnx", "ctckit export"):
        from ctckit.recognizer.models.export import export

        export(storage.load(model), out)
    print(out)


@app.command()
def info(
    warm: Annotated[
        bool, Option("--warm", help="First compile the kernels into the cache, as for a container image.")
    ] = False,
) -> None:
    """Print versions, devices, which kernels run here, and the cache."""
    from ctckit.cli.info import facts

    if warm:
        from ctckit.cli import precompile

        folder = cache.folder()
        if folder is None or unwritable(folder):
            raise ValueError("the cache has no writable folder to fill; set CTCKIT_CACHE")
        for part in precompile.warm():
            print(f"Compiling {part}", file=sys.stderr)
    for name, value in facts():
        print(f"{name:<8}{value}")
