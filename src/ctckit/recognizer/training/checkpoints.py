"""All that `--resume` needs, in one file that is replaced atomically. docs/training.md has the format."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ctckit.recognizer.models import storage
from ctckit.recognizer.models.model import Model
from ctckit.runtime.files import replacing

NAME = "checkpoint.safetensors"
FORMAT = "ctckit-checkpoint"
VERSION = 1


@dataclass
class Position:
    """How far a run has come. Every random choice follows from the seed and these, so no generator is stored."""

    steps: int = 0
    seconds: float = 0.0
    best_cer: float | None = None
    stale_epochs: int = 0  # since the validation error last fell
    loss: float | None = None  # a running mean, as is the next
    cer: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run, from which it can go on."""

    model: Model
    optimizer: dict[str, Tensor]
    position: Position
    run: dict[str, Any]  # the settings, and a digest of the data


def save(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"network.{name}": tensor for name, tensor in checkpoint.model.network.state_dict().items()}
    tensors |= {f"optimizer.{name}": tensor for name, tensor in checkpoint.optimizer.items()}
    description = {
        "format": FORMAT,
        "version": VERSION,
        "model": storage.describe(checkpoint.model),
        "position": dataclasses.asdict(checkpoint.position),
        "run": checkpoint.run,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / NAME) as file:
        file.write(storage.serialized(tensors, {"ctckit": json.dumps(description)}))


def parse(content: bytes, path: Path) -> Checkpoint:
    """Reads the content of a file that `save` wrote. `path` only names it in errors."""
    try:
        tensors = safetensors.torch.load(content)
        description = json.loads(_metadata(content)["ctckit"])
        if (description["format"], description["version"]) != (FORMAT, VERSION):
            raise ValueError(
                f"its version is {description['version']!r}, and this ctckit reads {VERSION}; upgrade ctckit"
            )
        model = storage.build(storage.checked(description["model"]), _under_prefix(tensors, "network."))
        optimizer = _under_prefix(tensors, "optimizer.")
        return Checkpoint(model, optimizer, Position(**description["position"]), dict(description["run"]))
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}") from None


def _metadata(content: bytes) -> dict[str, str]:
    """Returns the metadata of a safetensors file, which begins with its header's size in eight bytes."""
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    return header["__metadata__"]


def _under_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
