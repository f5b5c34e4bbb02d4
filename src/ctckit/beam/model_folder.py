"""The language model that a Hugging Face folder carries, in the layout that pyctcdecode gave it.

alphabet.json                 the tokens, with "" for the blank
language_model/attrs.json     the weights
language_model/unigrams.txt   the words, which we read from the model
language_model/NAME           ARPA or a KenLM binary
"""

import json
import math
import os
from pathlib import Path
from typing import Any

from ctckit.runtime import hub
from ctckit.text.unicode import decode_text

ALPHABET = "alphabet.json"
FOLDER = "language_model"
WEIGHTS = "attrs.json"
WORDS = "unigrams.txt"
USUAL_WEIGHTS = {"alpha": 0.5, "beta": 1.5, "unk_score_offset": -10.0, "score_boundary": True}
_LARGEST_JSON_BYTES = 64 << 20


def folder_of(model: str | os.PathLike[str], **download: Any) -> Path | None:
    """Returns a model's folder. For a name on the Hub, only the language model is fetched; None if it has none."""
    name = Path(model).as_posix()
    if not hub.is_hub_name(name):
        return Path(model)
    return hub.fetch(name, ALPHABET, others=f"{FOLDER}/*", **download)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_LARGEST_JSON_BYTES >> 20} MB")
        content = json.loads(decode_text(path.read_bytes()))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return content


def labels(folder: Path) -> list[str]:
    """Returns the tokens that the folder lists."""
    found = _read(folder / ALPHABET).get("labels")
    if not isinstance(found, list) or "" not in found:
        raise ValueError(f'{folder / ALPHABET} has no list of labels with "" for the blank')
    return found


def model_file(folder: Path) -> Path | None:
    """Returns the language model's file. Of an ARPA file and the binary built from it, that is the binary."""
    files = [path for path in sorted(folder.glob(f"{FOLDER}/[!._]*")) if path.name not in (WEIGHTS, WORDS)]
    files = [path for path in files if path.suffix.lower() in (".bin", ".binary")] or files
    if len(files) > 1:
        raise ValueError(f"{folder / FOLDER} has both {files[0].name} and {files[1].name}; keep one model there")
    return files[0] if files else None


def weights(folder: Path) -> dict[str, Any]:
    """Returns the folder's weights under pyctcdecode's names, with the usual ones for those that it lacks."""
    path = folder / FOLDER / WEIGHTS
    found = USUAL_WEIGHTS | (_read(path) if path.exists() else {})
    for name in USUAL_WEIGHTS:
        if not isinstance(found[name], int | float):
            raise ValueError(f"{path}: {name} must be a number, not {found[name]!r}")
    return {name: found[name] for name in USUAL_WEIGHTS}


def as_options(alpha: float, beta: float, unk_score_offset: float, score_boundary: bool) -> dict[str, Any]:
    """Turns pyctcdecode's weights into options for `BeamDecoder`.

    Its cost of spelling does the work of the usual offset.
    """
    bonus = math.log(10) * (unk_score_offset - USUAL_WEIGHTS["unk_score_offset"])
    return {"lm_weight": alpha, "word_bonus": beta, "unknown_bonus": bonus, "sentence_marks": bool(score_boundary)}


def options(folder: Path | None) -> dict[str, Any]:
    """Returns the decoder's options for a folder, which are empty if it carries no model."""
    file = None if folder is None else model_file(folder)
    if folder is None or file is None:
        return {}
    return {"lm": file} | as_options(**weights(folder))
