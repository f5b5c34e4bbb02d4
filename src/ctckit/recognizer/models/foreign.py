"""ONNX models, run by ONNX Runtime on the CPU: those that `ctckit export` wrote, and PaddleOCR's recognisers."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.recognizer.features.inputs import ColourLines, Input
from ctckit.recognizer.models import storage
from ctckit.recognizer.models.model import KINDS_THAT_OPEN
from ctckit.recognizer.models.network import stack_lines
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.sizes import round_up
from ctckit.text import token_files
from ctckit.text.direction import main_direction
from ctckit.text.unicode import decode_text
from ctckit.text.vocabulary import LARGEST_FILE_BYTES, Vocabulary

_PADDLE_HEIGHT, _PADDLE_WIDTH = 48, 320  # its models learnt on lines that were padded to this width


def load(path: Path) -> "Exported | Paddle":
    with needs_extra("onnx", "An ONNX model"):
        import onnxruntime
    options = onnxruntime.SessionOptions()
    content = path.read_bytes()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    session = None
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        metadata = session.get_modelmeta().custom_metadata_map
        if names == ["images", "widths"] and "tokens" in metadata:
            return Exported(session, metadata)
        shapes = [each.shape for each in (*session.get_inputs(), *session.get_outputs())]
        if list(map(len, shapes)) != [4, 3] or shapes[0][1] != 3:
            raise ValueError(f"it is neither what ctckit export writes nor a PaddleOCR recogniser. {KINDS_THAT_OPEN}")
        return Paddle(session, metadata, path)
    except Exception as error:  # ONNX Runtime's errors have no common class
        cause = str(error).strip().splitlines()[0]
        cause = f"{cause.rstrip('.')}. {KINDS_THAT_OPEN}" if session is None else cause
        raise ValueError(f"{path} cannot be used: {cause}") from None


class Exported:
    device = torch.device("cpu")

    def __init__(self, session: Any, metadata: dict[str, str]) -> None:
        self._session = session
        version = int(metadata.get("version", 1))
        self.vocabulary = Vocabulary(json.loads(metadata["tokens"]), blank=int(metadata["blank"]))
        self.input: Input = storage.input_of(metadata, version, int(metadata["height"]))

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        for index, columns in enumerate(rows):
            ink, frames = stack_lines([columns], self.device)
            inputs = {"images": ink.mT.contiguous().numpy(), "widths": frames.numpy() * FRAME_COLUMNS}
            yield [index], torch.from_numpy(self._session.run(None, inputs)[0]).transpose(0, 1), frames


class Paddle:
    device = torch.device("cpu")

    def __init__(self, session: Any, metadata: dict[str, str], path: Path) -> None:
        self._session = session
        (first,) = session.get_inputs()
        height, width = (size if isinstance(size, int) and size > 0 else None for size in first.shape[2:])
        self._name = first.name
        self._is_fixed = width is not None
        height = height or _PADDLE_HEIGHT
        self._width = width or _PADDLE_WIDTH
        frames, classes = self._probabilities(np.zeros((self._width, 3 * height), np.uint8)).shape
        # Its blank comes first, and most models add a space at the end.
        found = list(_dictionaries(metadata, path))
        fitting = {tuple(each) for each in found if classes - len(each) in (1, 2)}
        if len(fitting) != 1:
            present = f"; the lists there now have {', '.join(str(len(each)) for each in found[:9])}" * bool(found)
            raise ValueError(f"put its dictionary, of {classes - 2} lines, beside it as {path.stem}.txt{present}")
        self.vocabulary = Vocabulary(["<blank>", *fitting.pop(), " "][:classes])
        direction = main_direction(token for token in self.vocabulary.tokens if not token.isascii())
        self.input: Input = ColourLines(height, False, direction, max(round(self._width / frames), 1))

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Scores one line at a time, since these models' results change when they are padded."""
        assert isinstance(self.input, ColourLines)
        for index, columns in enumerate(rows):
            frame_columns = self.input.frame_columns
            own = self._in_windows(columns, frame_columns) if self._is_fixed else self._probabilities(columns)
            own = own[: math.ceil(len(columns) / frame_columns)]
            yield [index], own.clamp(min=1e-30).log()[:, None], torch.tensor([len(own)])

    def _in_windows(self, columns: np.ndarray, frame_columns: int) -> Tensor:
        """A line that is too long is read in overlapping pieces, since squeezing it would leave too few frames."""
        margin = self._width // frame_columns // 4
        step = max(2 * margin, 1)
        parts = []
        for start in range(0, len(columns), step * frame_columns):
            is_last = start + self._width >= len(columns)
            own = self._probabilities(columns[start : start + self._width])
            parts.append(own[margin if start else 0 : None if is_last else margin + step])
            if is_last:
                break
        return torch.cat(parts)

    def _probabilities(self, columns: np.ndarray) -> Tensor:
        pixels = columns.reshape(len(columns), -1, 3).T.astype(np.float32) / 127.5 - 1
        width = self._width if self._is_fixed else max(self._width, round_up(len(columns), 8))
        padded = np.pad(pixels, ((0, 0), (0, 0), (0, width - len(columns))))
        scores = torch.from_numpy(self._session.run(None, {self._name: padded[None]})[0][0])
        return scores if scores.min() >= 0 else scores.softmax(1)


def _dictionaries(metadata: dict[str, str], path: Path) -> Iterator[list[str]]:
    """Yields the dictionary inside the model or named like it; failing those, any that lie beside it."""
    own = path.with_suffix(".txt")
    if "character" in metadata and not own.exists():
        yield metadata["character"].removesuffix("\n").split("\n")
        return
    for file in [own] if own.exists() else [*path.parent.glob("*.txt"), *path.parent.glob("inference.yml")]:
        if file.stat().st_size > LARGEST_FILE_BYTES:
            continue
        try:
            text = decode_text(file.read_bytes())
            yield token_files.parse(text, False, None, False) if file.suffix == ".txt" else _listed(text)
        except ValueError:
            if file == own:
                raise


def _listed(settings: str) -> list[str]:
    with needs_extra("onnx", "PaddleOCR's inference.yml"):
        import yaml
    return list(yaml.load(settings, yaml.BaseLoader).get("PostProcess", {}).get("character_dict", []))
