"""A trained model on disk: a folder with `ctckit.json` and `model.safetensors`. docs/training.md has the format."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ctckit.recognizer.features.inputs import LineImages, LogMel
from ctckit.recognizer.models.model import KINDS_THAT_OPEN, Model
from ctckit.recognizer.models.network import Architecture, Network
from ctckit.runtime.files import replacing
from ctckit.text.direction import DIRECTIONS
from ctckit.text.unicode import decode_text
from ctckit.text.vocabulary import Vocabulary

DESCRIPTION = "ctckit.json"
WEIGHTS = "model.safetensors"
FORMAT = "ctckit-recognizer"
VERSION = 3
_LARGEST_DESCRIPTION_BYTES = 16 << 20
_LIMITS = {"height": 512, "channels": 4096, "hidden_size": 16384, "layers": 64}


class Description(NamedTuple):
    """What a model's `ctckit.json` says."""

    architecture: Architecture
    vocabulary: Vocabulary
    input: LineImages | LogMel


def holds_model(folder: Path) -> bool:
    """Says whether a folder holds a model of ours or of another tool's, whose weights may have the same name."""
    return (folder / DESCRIPTION).exists() or (folder / WEIGHTS).exists()


def describe_input(kind: LineImages | LogMel) -> dict[str, Any]:
    """Describes the input in the oldest version that can hold it."""
    if isinstance(kind, LineImages) and kind.is_framed:
        return {"version": 3, "input": kind.name, "direction": kind.direction}
    version = 2 if isinstance(kind, LogMel) else 1
    return {"version": version, "input": kind.name}


def input_of(description: dict[str, Any], version: object, height: int) -> LineImages | LogMel:
    """Returns the kind of input from what `describe_input` wrote."""
    if version not in range(1, VERSION + 1):
        raise ValueError(f"its version is {version!r}, and this ctckit reads up to {VERSION}; upgrade ctckit")
    kind = description.get("input", LineImages.name)
    if kind not in (LineImages.name, LogMel.name):
        raise ValueError(f"its input is {kind!r}, not {LineImages.name} or {LogMel.name}")
    if kind == LogMel.name:
        return LogMel(height)
    if version != 3:
        return LineImages(height)
    if description["direction"] not in DIRECTIONS:
        raise ValueError(f"its direction is {description['direction']!r}, not ltr or rtl")
    return LineImages(height, is_framed=True, direction=description["direction"])


def describe(model: Model) -> dict[str, Any]:
    """Returns the content of the model's `ctckit.json`."""
    return {
        "format": FORMAT,
        **describe_input(model.input),
        "unicode": "NFC",
        "network": dataclasses.asdict(model.network.architecture),
        "blank": model.vocabulary.blank,
        "tokens": model.vocabulary.tokens,
    }


def serialized(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Returns the content of a safetensors file."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(on_host, metadata)


def save(folder: Path, model: Model) -> None:
    """Saves a model. Whenever this is cut short, the folder opens as the old model or as the new one.

    Two files cannot be replaced at once. So a new description first waits under a name that is made from its weights,
    and counts from the moment that those are in place.
    """
    weights = serialized(model.network.state_dict())
    description = (json.dumps(describe(model), ensure_ascii=False, indent=1) + "\n").encode()
    folder.mkdir(parents=True, exist_ok=True)
    waiting = _waiting_description(folder, weights)
    final = folder / DESCRIPTION
    any_waiting = f".{DESCRIPTION}.*.next"
    is_new = any(folder.glob(any_waiting)) or not final.exists() or final.read_bytes() != description
    if is_new:
        with replacing(waiting) as file:
            file.write(description)
    with replacing(folder / WEIGHTS) as file:
        file.write(weights)
    if is_new:
        waiting.replace(final)
        for stale in folder.glob(any_waiting):
            stale.unlink()


def _waiting_description(folder: Path, weights: bytes) -> Path:
    """Returns where the description of those weights waits while they are saved."""
    digest = hashlib.sha256(weights).hexdigest()[:16]
    return folder / f".{DESCRIPTION}.{digest}.next"


def load(folder: Path) -> Model:
    """Opens the model that `save` wrote there, on the CPU."""
    weights = (folder / WEIGHTS).read_bytes() if (folder / WEIGHTS).is_file() else None
    path = _waiting_description(folder, weights or b"")
    if not path.is_file():
        path = folder / DESCRIPTION
    if not path.is_file() or weights is None:
        missing = WEIGHTS if path.is_file() else DESCRIPTION
        cause = f"it has no {missing}" if folder.is_dir() else "it is not a folder"
        raise ValueError(f"{folder} is not a model that ctckit train wrote: {cause}. {KINDS_THAT_OPEN}")
    description = _read_description(path)
    try:
        return build(description, safetensors.torch.load(weights))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged ({error})") from None
    except ValueError as error:
        raise ValueError(f"{folder / WEIGHTS}: {error}") from None


def _read_description(path: Path) -> Description:
    try:
        if path.stat().st_size > _LARGEST_DESCRIPTION_BYTES:
            raise ValueError(f"it is over the limit of {_LARGEST_DESCRIPTION_BYTES >> 20} MB")
        return checked(json.loads(decode_text(path.read_bytes())))
    except KeyError as error:
        raise ValueError(f"{path} cannot be used: it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be used: {error}") from None


def build(description: Description, weights: dict[str, Tensor]) -> Model:
    """Makes the model on the CPU, if the weights are finite and have the shapes that the description implies."""
    with torch.device("meta"):  # nothing is allocated until the weights bear the description out
        network = Network(description.architecture, len(description.vocabulary))
    expected = network.state_dict()
    for name in sorted({*expected, *weights}):
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
            raise ValueError(f"it does not match its description, first at {name}")
        if not weights[name].isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values")
    network.to_empty(device="cpu").load_state_dict(weights)
    return Model(network.eval(), description.vocabulary, description.input)


def checked(description: Any) -> Description:
    """Checks and reads what `describe` wrote. A missing entry raises KeyError."""
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ValueError(f"its format is not {FORMAT!r}")
    kind = input_of(description, description["version"], height=0)  # the height is checked with the other sizes
    architecture = _checked_architecture(description["network"])
    if not isinstance(description["tokens"], list):
        raise ValueError("tokens must be a list")
    vocabulary = Vocabulary(description["tokens"], blank=description["blank"])
    return Description(architecture, vocabulary, dataclasses.replace(kind, height=architecture.height))


def _checked_architecture(network: Any) -> Architecture:
    sizes = {name: network[name] for name in _LIMITS}
    sizes["channels"] = tuple(sizes["channels"])
    for name, limit in _LIMITS.items():
        if name == "channels":
            is_valid = len(sizes[name]) == 3 and all(_is_size(size, limit) for size in sizes[name])
        else:
            is_valid = _is_size(sizes[name], limit)
        if not is_valid:
            raise ValueError(f"{name} is {sizes[name]!r}; sizes must be whole numbers from 1 to {limit}")
    context = network.get("context", 0)
    if context not in range(_LIMITS["layers"] + 1):
        raise ValueError(f"context is {context!r}; it must be a whole number from 0 to {_LIMITS['layers']}")
    return Architecture(**sizes, context=int(context))


def _is_size(value: object, limit: int) -> bool:
    return type(value) is int and 0 < value <= limit
