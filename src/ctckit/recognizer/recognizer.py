"""Reads and aligns lines and recordings with a trained model."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ctckit.align import forced_align
from ctckit.align.text import align_text
from ctckit.beam import BeamDecoder
from ctckit.frontends.torch import device_of
from ctckit.greedy import greedy_decode
from ctckit.loss import ctc_loss
from ctckit.recognizer.features import audio, images
from ctckit.recognizer.features.framing import Cut
from ctckit.recognizer.features.inputs import ColourLines, LineImages, Waveform
from ctckit.recognizer.models import foreign, pretrained, storage
from ctckit.recognizer.models.model import AnyModel
from ctckit.recognizer.models.network import stack_lines
from ctckit.recognizer.pages import boxes
from ctckit.runtime.cuda.gpu import UnsupportedGpuError
from ctckit.runtime.extras import MissingExtraError
from ctckit.runtime.untraced import untraced
from ctckit.sequence import sequence_reverse
from ctckit.text import direction
from ctckit.text.pieces import GAP
from ctckit.text.results import Hypothesis, Word
from ctckit.text.unicode import normalize_text
from ctckit.text.vocabulary import Vocabulary

# A long recording is read in windows, each of which keeps only what has this much sound on both sides.
WINDOW_SECONDS, CONTEXT_SECONDS = 30, 4
Listener = Callable[[float], None]  # told what share of a recording has been read


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked; by default the GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; try cpu or cuda") from None
    try:
        device_of(torch.empty(0, device=device))
        torch.zeros(1, device=device).cpu()
    except UnsupportedGpuError as error:
        raise ValueError(f"{error}; choose the device cpu") from None
    except MissingExtraError:
        raise
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"the device {name!r} is not available here; `ctckit info` lists those that are") from None
    return device


@untraced
class Recognizer:
    """A trained recogniser of text lines or of speech. Make one with `Recognizer.load`."""

    def __init__(self, model: AnyModel) -> None:
        self._model = model
        self.vocabulary: Vocabulary = model.vocabulary

    @classmethod
    def load(
        cls, model: str | os.PathLike[str], device: str | torch.device | None = None, *, language: str | None = None
    ) -> "Recognizer":
        """Opens a folder that `ctckit train` wrote, a Hugging Face CTC speech model, or an ONNX file.

        An ONNX file is one that `ctckit export` wrote or a PaddleOCR recogniser, and runs on the CPU. Any other model
        runs on `device`, or else on the GPU if there is one. `language` chooses among those of a model such as MMS.
        """
        place, name = pick_device(device), Path(model).as_posix()
        if not Path(model, storage.DESCRIPTION).exists() and not name.endswith(".onnx") and pretrained.names_one(name):
            return cls(pretrained.Pretrained(name, place, language))
        if language is not None:
            raise ValueError(f"{name} has no languages to choose from")
        if Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir():
            return cls(foreign.load(Path(model)))
        own = storage.load(Path(model))
        own.network.to(place)
        return cls(own)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def height(self) -> int:
        """The height in pixels that lines are scaled to; for speech, the number of features a step."""
        return self._model.input.height

    @property
    def sample_rate(self) -> int | None:
        """What sound is resampled to; None for a recogniser of images."""
        return None if isinstance(self._model.input, LineImages) else self._model.input.rate

    def seconds(self, frame: int) -> float:
        """When a frame of a recording begins."""
        if isinstance(kind := self._model.input, LineImages):
            raise ValueError("this model reads images, whose frames are not times")
        return max(frame - kind.margin_frames, 0) * kind.frame_samples / kind.rate

    def recognize(
        self, inputs: Any, *, decoder: BeamDecoder | None = None, sample_rate: int | None = None
    ) -> list[Hypothesis]:
        """One `Hypothesis` for each input, in order. A single input may be given bare; the result is still a list.

        An image is a path, a PIL image, or an `(H, W)` or `(H, W, channels)` array of one line of text. A recording
        is a path, or an array of samples at `sample_rate`, which is by default the model's own. Decoding is greedy,
        unless a `decoder` is given, which is made from this recogniser's `vocabulary`.
        """
        if self.sample_rate is None:
            return self._read(_each(inputs, self._model.input.features), decoder)
        return _each(inputs, lambda source: self._decode_one(self._scores(source, sample_rate), decoder)[0])

    def scores(self, source: Any, *, sample_rate: int | None = None) -> Tensor:
        """One input's logits `(T, C)`, on the model's device. They begin at the right if its lines do."""
        return _each([source], lambda source: self._scores(source, sample_rate))[0]

    def align(
        self, source: Any, text: str, *, skip_ends: bool = False, sample_rate: int | None = None, romanize: bool = False
    ) -> list[Word]:
        """`align_text` for one input."""
        return self._aligned(self.scores(source, sample_rate=sample_rate), text, skip_ends, romanize)

    def prepare(self, inputs: Any, *, sample_rate: int | None = None) -> dict[str, np.ndarray]:
        """What the model that `ctckit export` wrote takes for those inputs: `images` and `widths`."""
        if isinstance(kind := self._model.input, Waveform | ColourLines):
            raise ValueError("only a model that ctckit train wrote can be exported")
        rows = _each(inputs, lambda each: kind.features(audio.Clip(each, sample_rate) if self.sample_rate else each))
        ink, frames = stack_lines(rows, torch.device("cpu"))
        return {"images": ink.mT.contiguous().numpy(), "widths": frames.numpy() * images.FRAME_COLUMNS}

    def _scores(self, source: Any, sample_rate: int | None = None, listener: Listener | None = None) -> Tensor:
        def logits_of(rows: np.ndarray) -> Tensor:
            ((_, logits, frames),) = self._scanned([rows])
            return logits[: frames[0], 0]

        if isinstance(kind := self._model.input, LineImages):
            return logits_of(kind.features(source))
        hop, parts = kind.frame_samples, list[Tensor]()
        size, context = (round(seconds * kind.rate / hop) for seconds in (WINDOW_SECONDS, CONTEXT_SECONDS))
        with audio.opened(audio.Clip(source, sample_rate), kind.rate) as (seconds, blocks):
            for samples, is_last in audio.windows(blocks, size * hop, (size - 2 * context) * hop):
                logits = logits_of(kind.of_samples(samples))
                parts.append(logits[context if parts else 0 : None if is_last else size - context])
                if listener is not None:
                    listener(min(self.seconds(sum(map(len, parts))) / (seconds or math.inf), 1))
        return torch.cat(parts)

    def _read(self, rows: Sequence[np.ndarray], decoder: BeamDecoder | None = None) -> list[Hypothesis]:
        """`recognize` for inputs that are already features."""
        return [found[0] for found in self._read_several(rows, decoder, 1)]

    def _read_several(
        self, rows: Sequence[np.ndarray], decoder: BeamDecoder | None, nbest: int
    ) -> list[list[Hypothesis]]:
        found: dict[int, list[Hypothesis]] = {}
        for batch, logits, frames in self._batches(rows):
            found.update(zip(batch, self._decode(logits, frames, decoder, nbest), strict=True))
        return [found[index] for index in range(len(rows))]

    def _batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
        if isinstance(self._model.input, Waveform):
            return (([index], self._scores(samples)[:, None], None) for index, samples in enumerate(rows))
        return self._scanned(rows)

    def _scanned(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """With frames in the direction of reading, so that a decoder meets words as its language model knows them."""
        for batch, logits, frames in self._model.batches(rows):
            yield batch, sequence_reverse(logits, frames) if self._model.input.direction == "rtl" else logits, frames

    def _read_boxed(
        self, cuts: Sequence[Cut], sizes: Sequence[tuple[int, int]], decoder: BeamDecoder | None, nbest: int
    ) -> list[tuple[list[Hypothesis], list[boxes.Boxed]]]:
        """Also where the best reading's words lie, in images of those sizes."""
        kind, vocabulary, results = self._model.input, self.vocabulary, {}
        assert isinstance(kind, LineImages)
        texts = [text.replace(GAP, " ") for text in vocabulary._texts]
        for batch, logits, frames in self._scanned(list(map(kind.features, cuts))):
            found = self._decode_as_scanned(logits, frames, decoder, nbest)
            tokens = forced_align(logits, [list(each[0].ids) for each in found], frames, blank=vocabulary.blank).tokens
            fields = map(tokens.unpadded, (tokens.ids, tokens.starts, tokens.ends, tokens.confidences))
            for index, own, count, ids, *rest in zip(batch, found, frames.tolist(), *fields, strict=True):
                read = list(map(boxes.Token, [texts[label] for label in ids], *rest))
                results[index] = (
                    list(map(self._as_read, own)),
                    boxes.words(read, count, kind, cuts[index], sizes[index]),
                )
        return [results[index] for index in range(len(cuts))]

    def _aligned(self, scores: Tensor, text: str, skip_ends: bool, romanize: bool) -> list[Word]:
        way = self._model.input.direction
        scan = direction.scanned(text := " ".join(text.split()), way) if way else text
        words = align_text(scores, scan, self.vocabulary, skip_ends=skip_ends, romanize=romanize)
        return words if scan == text else direction.words_as_read(words, text)

    def _as_read(self, found: Hypothesis) -> Hypothesis:
        if direction.scanned(found.text, way := self._model.input.direction) == found.text:
            return found
        text = direction.as_read(" ".join(word.text for word in found.words), way)
        words, ids = tuple(direction.words_as_read(found.words, text)), found.ids
        with contextlib.suppress(ValueError):
            ids = tuple(self.vocabulary.encode(text))
        return dataclasses.replace(found, text=normalize_text(text), ids=ids, words=words)

    def _decode_one(self, logits: Tensor, decoder: BeamDecoder | None, nbest: int = 1) -> list[Hypothesis]:
        return self._decode(logits[:, None], None, decoder, nbest)[0]

    def _decode(
        self, logits: Tensor, frames: Tensor | None, decoder: BeamDecoder | None, nbest: int
    ) -> list[list[Hypothesis]]:
        return [list(map(self._as_read, each)) for each in self._decode_as_scanned(logits, frames, decoder, nbest)]

    def _decode_as_scanned(
        self, logits: Tensor, frames: Tensor | None, decoder: BeamDecoder | None, nbest: int
    ) -> list[list[Hypothesis]]:
        if decoder is not None:
            return decoder.decode(logits, frames, nbest=nbest)
        blank = self.vocabulary.blank
        tokens = greedy_decode(logits, frames, blank=blank, confidence=True)
        labels = tokens.tolist()
        scores = (-ctc_loss(logits, labels, frames, blank=blank, reduction="none")).tolist()
        return [
            [Hypothesis(normalize_text(self.vocabulary.decode(ids)), tuple(ids), score, score, 0.0, tuple(words))]
            for ids, score, words in zip(labels, scores, self.vocabulary.words(tokens), strict=True)
        ]


def _each(inputs: Any, function: Callable[[Any], Any]) -> list[Any]:
    """The function of each input. An error names the input."""
    single = isinstance(inputs, str | os.PathLike | bytes | Image.Image | np.ndarray | torch.Tensor)
    results = []
    for index, source in enumerate([inputs] if single else inputs):
        with named(source if isinstance(source, str | os.PathLike) else f"input {index}"):
            results.append(function(source))
    return results


@contextlib.contextmanager
def named(name: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
