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
    model: Model
    optimizer: dict[str, Tensor]
    position: Position
    run: dict[str, Any]  # the settings, and a digest of the data


def save(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"network.{name}": tensor for name, tensor in checkpoint.model.network.state_dict().items()}
    tensors |= {f"optimizer.{name}": tensor for name, tensor in checkpoint.optimizer.items()}
    description = {"format": FORMAT, "version": VERSION, "model": storage.describe(checkpoint.model)}
    description |= {"position": dataclasses.asdict(checkpoint.position), "run": checkpoint.run}
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / NAME) as file:
        file.write(storage.serialized(tensors, {"ctckit": json.dumps(description)}))


def parse(content: bytes, path: Path) -> Checkpoint:
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        description = json.loads(header["__metadata__"]["ctckit"])
        if (description["format"], description["version"]) != (FORMAT, VERSION):
            raise ValueError(
                f"its version is {description['version']!r}, and this ctckit reads {VERSION}; upgrade ctckit"
            )
        network, optimizer = (
            {name.removeprefix(part): tensor for name, tensor in tensors.items() if name.startswith(part)}
            for part in ("network.", "optimizer.")
        )
        model = storage.build(storage.checked(description["model"]), network)
        return Checkpoint(model, optimizer, Position(**description["position"]), dict(description["run"]))
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}") from None
