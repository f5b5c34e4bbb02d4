"""`ctckit demo` and `ctckit train`."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import ctckit
from ctckit.cli.options import Data, Device, Direction, Images, Overwrite, Root, Split, Strict, Workers
from ctckit.cli.status import USER_ERROR
from ctckit.runtime.files import unwritable

if TYPE_CHECKING:
    from ctckit.recognizer.training.checkpoints import Checkpoint
    from ctckit.recognizer.training.cluster import Cluster

_FINE_TUNING_RATE = 0.001


def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="For the model and the picture.")] = Path("ctckit-demo"),
    device: Device = None,
) -> None:
    """Train on lines that it renders itself, then read unseen ones."""
    from ctckit.cli import progress
    from ctckit.recognizer.data import rendering
    from ctckit.recognizer.data.lines import Lines
    from ctckit.recognizer.features.inputs import LineImages
    from ctckit.recognizer.models.network import Architecture
    from ctckit.recognizer.recognizer import Recognizer, pick_device
    from ctckit.recognizer.training import loop
    from ctckit.recognizer.training.cluster import Cluster

    place = pick_device(device)
    model = out / "model"
    picture = out / "readings.png"
    _check_destination(model, overwrite=picture.exists(), advice="choose another --out")
    progress.say("Rendering lines")
    kind = LineImages(Architecture.height, True)
    seen, unseen = rendering.demo_lines(2000, 300, kind)
    lines = Lines.of(seen, kind)
    settings = dataclasses.replace(loop.usual_settings(kind, place), epochs=3)
    progress.train(loop.Trainer(loop.new_model(lines, 0), lines, None, settings, Cluster(place)), model)
    readings = Recognizer.load(model, place)._read([line.columns for line in unseen])
    rendering.draw_readings(unseen[:12], readings[:12]).save(picture)
    print(f"{len(unseen)} unseen lines: {progress.rates(ctckit.error_rates([line.text for line in unseen], readings))}")
    print(f"Some of them, with what was read: {picture}")


def train(
    data: Data,
    out: Annotated[Path, Option(metavar="MODEL", help="The folder to write the model to.")],
    split: Split = None,
    valid: Annotated[Path | None, Option(metavar="DATA", help="Score each epoch on these, and keep the best.")] = None,
    valid_split: Annotated[str | None, Option(metavar="NAME", help="As --split, for --valid or else for DATA.")] = None,
    patience: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after N epochs that do not lower the validation error.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 8, or 12 for speech; more for few or hard lines.")
    ] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Fit the schedule into this much time.")] = None,
    base: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Fine-tune this model, adding any new characters.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out, if there is one.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Lines in a step, for each process; 8, or 4 images on the CPU.")
    ] = None,
    learning_rate: Annotated[
        float | None,
        Option(metavar="R", help=f"At its peak; 0.005, 0.004 for speech, or {_FINE_TUNING_RATE} with --from."),
    ] = None,
    dropout: Annotated[
        float | None, Option(min=0, max=0.9, metavar="P", help="After the LSTM; 0.1, or 0.2 for speech.")
    ] = None,
    mixed_precision: Annotated[
        bool, Option(help="On a GPU, compute in bfloat16, or in float16 if it lacks that.")
    ] = True,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="For weights, order and distortions.")] = 0,
    tensorboard: Annotated[Path | None, Option(metavar="FOLDER", help="Write TensorBoard logs there.")] = None,
    workers: Workers = None,
    device: Device = None,
    strict: Strict = False,
    overwrite: Overwrite = False,
    root: Root = None,
    valid_fraction: Annotated[
        float | None, Option(metavar="F", help="Keep this share of DATA, such as 0.1, for validation.")
    ] = None,
    height: Annotated[
        int | None, Option(min=16, max=512, metavar="N", help="Pixels that lines are scaled to, or mel bands; 40.")
    ] = None,
    hidden_size: Annotated[
        int | None, Option(min=1, max=4096, metavar="N", help="Units of the LSTM; 64, or 128 for speech.")
    ] = None,
    layers: Annotated[int | None, Option(min=1, max=16, metavar="N", help="Layers of the LSTM; 1.")] = None,
    direction: Annotated[
        Direction, Option(case_sensitive=False, help="Which way the lines run; auto goes by their letters.")
    ] = Direction.AUTO,
    images: Images = None,
) -> None:
    """Train a recogniser on line images, on pages with PAGE XML or ALTO, or on speech."""
    for name, value in (("--minutes", minutes), ("--learning-rate", learning_rate)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}")
    if valid_fraction is not None and (valid or valid_split or not 0 < valid_fraction < 1):
        raise ValueError("--valid-fraction must lie between 0 and 1, and takes the place of --valid and --valid-split")
    if patience and not (valid or valid_split or valid_fraction):
        raise ValueError("--patience needs --valid, --valid-split or --valid-fraction")
    if resume and overwrite:
        raise ValueError("--resume goes on with the earlier run and --overwrite replaces it; pass only one")
    from ctckit.cli import progress
    from ctckit.recognizer.features.inputs import trainable_kinds
    from ctckit.recognizer.models import storage
    from ctckit.recognizer.models.network import Architecture
    from ctckit.recognizer.training import loop
    from ctckit.recognizer.training.step import half_type

    with progress.processes(device) as cluster:
        checkpoint = _destination(out, resume, overwrite, cluster)
        start = checkpoint.model if checkpoint else storage.load(base) if base else None
        sizes = {"height": height, "hidden_size": hidden_size, "layers": layers}
        given: dict[str, Any] = {name: size for name, size in sizes.items() if size}
        if start and dataclasses.replace(start.network.architecture, **given) != start.network.architecture:
            raise ValueError("--height, --hidden-size and --layers cannot change a model that is resumed or fine-tuned")
        way = None if direction is Direction.AUTO else direction.value
        if checkpoint and way and checkpoint.model.input.direction not in (way, None):
            raise ValueError(f"cannot resume: the direction was {checkpoint.model.input.direction}")
        kinds = [start.input] if start else trainable_kinds(height or Architecture.height)
        log = progress.tensorboard(tensorboard, checkpoint, cluster)
        skipped = progress.Skipped(cluster.is_first)
        lines = progress.read_together(cluster, data, split, kinds, skipped, workers, root, images)
        validation = None
        if valid or valid_split:
            validation = progress.read_together(
                cluster, valid or data, valid_split, [lines.kind], skipped, workers, root, images
            )
        elif valid_fraction:
            validation = loop.held_out(lines, valid_fraction, seed)
        lines = lines if validation is None else loop.without(lines, validation)
        lines = loop.trainable(lines, skipped)
        usual = dataclasses.asdict(loop.usual_settings(lines.kind, cluster.device))
        usual["batch_size"] *= cluster.size
        usual |= checkpoint.run if checkpoint else {"learning_rate": _FINE_TUNING_RATE} if base else {}
        settings = loop.Settings(
            epochs,
            minutes,
            seed,
            batch_size * cluster.size if batch_size else usual["batch_size"],
            learning_rate or usual["learning_rate"],
            usual["weight_decay"],
            dropout=usual["dropout"] if dropout is None else dropout,
            patience=patience,
            fine_tunes=base is not None,
            mixed_precision=mixed_precision and half_type(cluster.device) is not None,
        )
        trainer = loop.Trainer(
            checkpoint or loop.new_model(lines, seed, start, given, way), lines, validation, settings, cluster
        )
        progress.train(trainer, out, log)
        if cluster.is_first:
            print(out)
    raise typer.Exit(USER_ERROR if strict and skipped.count else 0)


def _check_destination(folder: Path, overwrite: bool, advice: str) -> None:
    """Checks the folder before training, so that no run is lost at its end."""
    from ctckit.recognizer.models import storage

    nearest = unwritable(folder)
    if nearest:
        raise ValueError(f"cannot write the model to {folder}: {nearest} is not a writable folder")
    if storage.holds_model(folder) and not overwrite:
        raise ValueError(f"{folder} already holds a model; {advice}")


def _destination(folder: Path, resume: bool, overwrite: bool, cluster: "Cluster") -> "Checkpoint | None":
    """Checks the folder, and gives what to resume from. Only the first process needs to see it."""
    from ctckit.recognizer.training import checkpoints

    def look() -> bytes | None:
        goes_on = resume and path.exists()
        advice = (
            "it has no checkpoint to resume" if resume else "pass --resume to go on, or pass --overwrite to replace it"
        )
        _check_destination(folder, overwrite or goes_on, advice)
        return path.read_bytes() if goes_on else None

    path = folder / checkpoints.NAME
    content = cluster.on_first(look)
    return None if content is None else checkpoints.parse(content, path)
