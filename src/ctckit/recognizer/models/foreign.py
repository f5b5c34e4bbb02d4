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
from ctckit.recognizer.models.model import KINDS_THAT_OPEN, Batch
from ctckit.recognizer.models.network import onnx_inputs
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.sizes import round_up
from ctckit.text import token_files
from ctckit.text.direction import main_direction
from ctckit.text.unicode import decode_text
from ctckit.text.vocabulary import LARGEST_FILE_BYTES, Vocabulary

_PADDLE_HEIGHT = 48
_PADDLE_WIDTH = 320  # its models learnt on lines that were padded to this width
_ONLY_FATAL_ERRORS = 4  # a level of ONNX Runtime's log


def load(path: Path) -> "Exported | Paddle":
    """Opens an ONNX file as whichever of the two kinds its inputs and outputs show it to be."""
    with needs_extra("onnx", "An ONNX model"):
        import onnxruntime
    content = path.read_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    session = None
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        input_names = [argument.name for argument in session.get_inputs()]
        metadata = session.get_modelmeta().custom_metadata_map
        if input_names == ["images", "widths"] and "tokens" in metadata:
            return Exported(session, metadata)
        if not _has_paddle_shapes(session):
            raise ValueError(f"it is neither what ctckit export writes nor a PaddleOCR recogniser. {KINDS_THAT_OPEN}")
        return Paddle(session, metadata, path)
    except Exception as error:  # ONNX Runtime's errors have no common class
        cause = str(error).strip().splitlines()[0]
        if session is None:
            cause = f"{cause.rstrip('.')}. {KINDS_THAT_OPEN}"
        raise ValueError(f"{path} cannot be used: {cause}") from None


def _has_paddle_shapes(session: Any) -> bool:
    """Says whether the model takes only `(B, 3, H, W)` images, and gives only `(B, T, C)` scores."""
    shapes = [argument.shape for argument in (*session.get_inputs(), *session.get_outputs())]
    if [len(shape) for shape in shapes] != [4, 3]:
        return False
    _, channels, _, _ = shapes[0]
    return channels == 3


class Exported:
    """A model that `ctckit export` wrote."""

    device = torch.device("cpu")

    def __init__(self, session: Any, metadata: dict[str, str]) -> None:
        self._session = session
        version = int(metadata.get("version", 1))
        self.vocabulary = Vocabulary(json.loads(metadata["tokens"]), blank=int(metadata["blank"]))
        self.input: Input = storage.input_of(metadata, version, int(metadata["height"]))

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[Batch]:
        for index, columns in enumerate(rows):
            logits = self._session.run(None, onnx_inputs([columns]))[0]
            frames = torch.tensor([len(columns) // FRAME_COLUMNS])
            yield Batch([index], torch.from_numpy(logits).transpose(0, 1), frames)


class Paddle:
    """A PaddleOCR recogniser. How many classes it has, and how wide a frame is, are found by running it once."""

    device = torch.device("cpu")

    def __init__(self, session: Any, metadata: dict[str, str], path: Path) -> None:
        self._session = session
        (image,) = session.get_inputs()
        _, _, height, width = image.shape
        self._input_name = image.name
        self._has_fixed_width = _is_fixed(width)
        self._width = width if _is_fixed(width) else _PADDLE_WIDTH
        if not _is_fixed(height):
            height = _PADDLE_HEIGHT

        frames, classes = self._probabilities(np.zeros((self._width, 3 * height), np.uint8)).shape
        self.vocabulary = _paddle_vocabulary(metadata, path, classes)
        direction = main_direction(token for token in self.vocabulary.tokens if not token.isascii())
        frame_columns = max(round(self._width / frames), 1)
        self.input: Input = ColourLines(height, is_framed=False, direction=direction, frame_columns=frame_columns)

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Scores one line at a time, since these models' results change when they are padded."""
        assert isinstance(self.input, ColourLines)
        frame_columns = self.input.frame_columns
        for index, columns in enumerate(rows):
            if self._has_fixed_width:
                probabilities = self._probabilities_in_windows(columns, frame_columns)
            else:
                probabilities = self._probabilities(columns)
            frames = math.ceil(len(columns) / frame_columns)
            logits = probabilities[:frames].clamp(min=1e-30).log()
            yield Batch([index], logits[:, None], torch.tensor([len(logits)]))

    def _probabilities_in_windows(self, columns: np.ndarray, frame_columns: int) -> Tensor:
        """Reads a line in overlapping windows of the model's width. Squeezing it would leave too few frames."""
        margin = self._width // frame_columns // 4
        step = max(2 * margin, 1)
        parts = []
        for start in range(0, len(columns), step * frame_columns):
            window = self._probabilities(columns[start : start + self._width])
            first = margin if start else 0
            if start + self._width >= len(columns):
                parts.append(window[first:])
                break
            parts.append(window[first : margin + step])
        return torch.cat(parts)

    def _probabilities(self, columns: np.ndarray) -> Tensor:
        """Runs the model on one line, and returns `(T, C)` probabilities, those of the padding included."""
        pixels = columns.reshape(len(columns), -1, 3).T.astype(np.float32) / 127.5 - 1
        width = self._width
        if not self._has_fixed_width:
            width = max(width, round_up(len(columns), 8))
        padded = np.pad(pixels, ((0, 0), (0, 0), (0, width - len(columns))))
        outputs = self._session.run(None, {self._input_name: padded[None]})[0]
        scores = torch.from_numpy(outputs[0])
        return scores if scores.min() >= 0 else scores.softmax(1)


def _is_fixed(size: object) -> bool:
    """Says whether an axis of an ONNX input has one size. Any other has a name, None or -1."""
    return isinstance(size, int) and size > 0


def _paddle_vocabulary(metadata: dict[str, str], path: Path, classes: int) -> Vocabulary:
    """Returns the vocabulary from the one dictionary whose size fits the model."""
    dictionaries = list(_dictionaries(metadata, path))
    # The blank comes first, and most models add a space at the end.
    fitting = {tuple(tokens) for tokens in dictionaries if classes - len(tokens) in (1, 2)}
    if len(fitting) != 1:
        message = f"put its dictionary, of {classes - 2} lines, beside it as {path.stem}.txt"
        if dictionaries:
            sizes = ", ".join(str(len(tokens)) for tokens in dictionaries[:9])
            message += f"; the lists there now have {sizes}"
        raise ValueError(message)
    tokens = ["<blank>", *fitting.pop(), " "]
    return Vocabulary(tokens[:classes])


def _dictionaries(metadata: dict[str, str], path: Path) -> Iterator[list[str]]:
    """Yields the dictionary named like the model or inside it; failing those, any that lie beside it."""
    namesake = path.with_suffix(".txt")
    if namesake.exists():
        files = [namesake]
    elif "character" in metadata:
        yield metadata["character"].removesuffix("\n").split("\n")
        return
    else:
        files = [*path.parent.glob("*.txt"), *path.parent.glob("inference.yml")]
    for file in files:
        if file.stat().st_size > LARGEST_FILE_BYTES:
            continue
        try:
            text = decode_text(file.read_bytes())
            if file.suffix == ".txt":
                yield token_files.parse(text, must_be_json=False, language=None, lacks_blank=False)
            else:
                yield _dictionary_in_yaml(text)
        except ValueError:
            if file == namesake:
                raise


def _dictionary_in_yaml(text: str) -> list[str]:
    with needs_extra("onnx", "PaddleOCR's inference.yml"):
        import yaml
    settings = yaml.load(text, yaml.BaseLoader)
    return list(settings.get("PostProcess", {}).get("character_dict", []))
