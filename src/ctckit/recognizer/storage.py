"""A trained model on disk: a folder with `ctckit.json` and `model.safetensors`. docs/recogniser.md has the format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ctckit.recognizer.network import Architecture, Network
from ctckit.text.unicode import decode_text
from ctckit.text.vocabulary import Vocabulary

DESCRIPTION, WEIGHTS = "ctckit.json", "model.safetensors"
FORMAT, VERSION = "ctckit-recognizer", 1
_LARGEST_DESCRIPTION_BYTES = 16 << 20
_LIMITS = {"height": 512, "channels": 4096, "hidden_size": 16384, "layers": 64}


def holds_model(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists() or (folder / WEIGHTS).exists()


def save(folder: Path, network: Network, vocabulary: Vocabulary) -> None:
    """Both files are written aside in full before either replaces an older one."""
    description = {
        "format": FORMAT,
        "version": VERSION,
        "input": "line-image",
        "unicode": "NFC",
        "network": dataclasses.asdict(network.architecture),
        "blank": vocabulary.blank,
        "tokens": vocabulary.tokens,
    }
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    contents = {
        WEIGHTS: safetensors.torch.save(weights),
        DESCRIPTION: (json.dumps(description, ensure_ascii=False, indent=1) + "\n").encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    asides = {name: folder / f".{name}.{os.getpid()}.tmp" for name in contents}
    try:
        for name, content in contents.items():
            with asides[name].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name, aside in asides.items():
            aside.replace(folder / name)
    finally:
        for aside in asides.values():
            aside.unlink(missing_ok=True)


def load(folder: Path) -> tuple[Network, Vocabulary]:
    for name in (DESCRIPTION, WEIGHTS):
        if not (folder / name).is_file():
            missing = f"it has no {name}" if folder.is_dir() else "it is not a folder"
            raise ValueError(f"{folder} is not a model that ctckit train wrote: {missing}")
    try:
        architecture, vocabulary = _read_description(folder / DESCRIPTION)
    except KeyError as error:
        raise ValueError(f"{folder / DESCRIPTION} cannot be used: it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{folder / DESCRIPTION} cannot be used: {error}") from None
    try:
        weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged ({error})") from None
    with torch.device("meta"):  # nothing is allocated until the weights bear the description out
        network = Network(architecture, len(vocabulary))
    expected = network.state_dict()
    for name in sorted({*expected, *weights}):
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
            raise ValueError(f"{folder / WEIGHTS} does not match {DESCRIPTION}, first at {name}")
    network.to_empty(device="cpu").load_state_dict(weights)
    return network.eval(), vocabulary


def _read_description(path: Path) -> tuple[Architecture, Vocabulary]:
    if path.stat().st_size > _LARGEST_DESCRIPTION_BYTES:
        raise ValueError(f"it is over the limit of {_LARGEST_DESCRIPTION_BYTES >> 20} MB")
    description: Any = json.loads(decode_text(path.read_bytes()))
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ValueError(f"its format is not {FORMAT!r}")
    if description["version"] != VERSION:
        raise ValueError(f"its version is {description['version']!r}, and this ctckit reads {VERSION}; upgrade ctckit")
    sizes = {name: description["network"][name] for name in _LIMITS}
    sizes["channels"] = tuple(sizes["channels"])
    for name, limit in _LIMITS.items():
        values = sizes[name] if name == "channels" else (sizes[name],)
        if len(values) != (3 if name == "channels" else 1) or not all(
            type(v) is int and 0 < v <= limit for v in values
        ):
            raise ValueError(f"{name} is {sizes[name]!r}; sizes must be whole numbers from 1 to {limit}")
    if not isinstance(description["tokens"], list):
        raise ValueError("tokens must be a list")
    return Architecture(**sizes), Vocabulary(description["tokens"], blank=description["blank"])
