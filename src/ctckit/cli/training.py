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
    from ctckit.recognizer.models.model import Model
    from ctckit.recognizer.training.checkpoints import Checkpoint
    from ctckit.recognizer.training.cluster import Cluster

_FINE_TUNING_RATE = 0.001
_DEMO_SEEN_LINES = 2000
_DEMO_UNSEEN_LINES = 300
_DEMO_DRAWN_LINES = 12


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

    cluster = Cluster(pick_device(device))
    model = out / "model"
    picture = out / "readings.png"
    _check_destination(model, overwrite=picture.exists(), advice="choose another --out")
    progress.say("Rendering lines")
    kind = LineImages(Architecture.height, is_framed=True)
    seen, unseen = rendering.demo_lines(_DEMO_SEEN_LINES, _DEMO_UNSEEN_LINES, kind)
    lines = Lines.of(seen, kind)
    settings = dataclasses.replace(loop.usual_settings(kind, cluster.device), epochs=3)
    trainer = loop.Trainer(loop.new_model(lines, seed=0), lines, validation=None, settings=settings, cluster=cluster)
    progress.train(trainer, model)

    readings = Recognizer.load(model, cluster.device)._read([line.columns for line in unseen])
    rendering.draw_readings(unseen[:_DEMO_DRAWN_LINES], readings[:_DEMO_DRAWN_LINES]).save(picture)
    rates = ctckit.error_rates([line.text for line in unseen], readings)
    print(f"{len(unseen)} unseen lines: {progress.rates(rates)}")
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
    from ctckit.cli.data_sets import DataReader
    from ctckit.recognizer.features.inputs import trainable_kinds
    from ctckit.recognizer.models.network import Architecture
    from ctckit.recognizer.recognizer import pick_device
    from ctckit.recognizer.training import loop
    from ctckit.recognizer.training.cluster import joined
    from ctckit.recognizer.training.step import half_type

    sizes = {"height": height, "hidden_size": hidden_size, "layers": layers}
    sizes = {name: size for name, size in sizes.items() if size}
    way = None if direction is Direction.AUTO else direction.value
    with joined(pick_device(device)) as cluster:
        checkpoint = _checkpoint_to_resume(out, resume, overwrite, cluster)
        earlier = _earlier_model(checkpoint, base, sizes, way)
        log = progress.tensorboard(tensorboard, checkpoint, cluster)

        kinds = [earlier.input] if earlier else trainable_kinds(height or Architecture.height)
        skipped = progress.Skipped(aloud=cluster.is_first)
        reader = DataReader(skipped, workers, root, images)
        lines = reader.read_together(cluster, data, split, kinds)
        validation = None
        if valid or valid_split:
            validation = reader.read_together(cluster, valid or data, valid_split, [lines.kind])
        elif valid_fraction:
            validation = loop.held_out(lines, valid_fraction, seed)
        if validation is not None:
            lines = loop.without(lines, validation)
        lines = loop.trainable(lines, skipped)

        defaults = dataclasses.asdict(loop.usual_settings(lines.kind, cluster.device))
        defaults["batch_size"] *= cluster.size
        if checkpoint:
            defaults |= checkpoint.run
        elif base:
            defaults["learning_rate"] = _FINE_TUNING_RATE
        settings = loop.Settings(
            epochs=epochs,
            minutes=minutes,
            seed=seed,
            batch_size=batch_size * cluster.size if batch_size else defaults["batch_size"],
            learning_rate=learning_rate or defaults["learning_rate"],
            weight_decay=defaults["weight_decay"],
            dropout=defaults["dropout"] if dropout is None else dropout,
            patience=patience,
            fine_tunes=base is not None,
            mixed_precision=mixed_precision and half_type(cluster.device) is not None,
        )
        start = checkpoint or loop.new_model(lines, seed, earlier, sizes, way)
        trainer = loop.Trainer(start, lines, validation, settings, cluster)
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


def _checkpoint_to_resume(folder: Path, resume: bool, overwrite: bool, cluster: "Cluster") -> "Checkpoint | None":
    """Checks the folder, and returns what to resume from, if anything. Only the first process needs to see it."""
    from ctckit.recognizer.training import checkpoints

    path = folder / checkpoints.NAME

    def check_and_read() -> bytes | None:
        goes_on = resume and path.exists()
        advice = "pass --resume to go on, or pass --overwrite to replace it"
        if resume:
            advice = "it has no checkpoint to resume"
        _check_destination(folder, overwrite or goes_on, advice)
        return path.read_bytes() if goes_on else None

    content = cluster.on_first(check_and_read)
    return None if content is None else checkpoints.parse(content, path)


def _earlier_model(
    checkpoint: "Checkpoint | None", base: Path | None, sizes: dict[str, Any], direction: str | None
) -> "Model | None":
    """Returns the model that is resumed or fine-tuned, if there is one, and checks that the options fit it."""
    from ctckit.recognizer.models import storage

    if checkpoint:
        model = checkpoint.model
    elif base:
        model = storage.load(base)
    else:
        return None
    architecture = model.network.architecture
    if dataclasses.replace(architecture, **sizes) != architecture:
        raise ValueError("--height, --hidden-size and --layers cannot change a model that is resumed or fine-tuned")
    if checkpoint and direction and model.input.direction not in (direction, None):
        raise ValueError(f"cannot resume: the direction was {model.input.direction}")
    return model
