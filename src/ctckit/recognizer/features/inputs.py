"""The kinds of input that a model can take. Each turns a file or an array into rows of features."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from ctckit.recognizer.features import audio, images, line_normalization
from ctckit.recognizer.features.line_normalization import Cut
from ctckit.recognizer.features.outlines import Frame

LONGEST_UTTERANCE_SECONDS = 3600  # in a data set, whose recordings are each read whole


def _all_samples(source: Any, rate: int) -> np.ndarray:
    clip = source if isinstance(source, audio.Clip) else audio.Clip(source)
    return audio.read(clip, rate, LONGEST_UTTERANCE_SECONDS)


@dataclass(frozen=True)
class LineImages:
    """Pictures of lines of text, scaled to `height`. With `is_framed`, the writing is first cut out straight.

    A model of version 1 sees the whole picture, and has no direction: its labels are matched from the left.
    """

    height: int
    is_framed: bool = False
    direction: str | None = None
    frame_columns: int = images.FRAME_COLUMNS
    name: ClassVar = "line-image"
    noun: ClassVar = "image"
    suffixes: ClassVar = images.SUFFIXES
    dtype: ClassVar = np.uint8
    channels: ClassVar = 1
    margin_columns: ClassVar = images.MARGIN_COLUMNS

    def cut(self, source: Any) -> Cut:
        """Returns the line at the model's height."""
        if isinstance(source, Cut):
            return source
        image = images.open_line(source)
        line_normalization.refuse_page(image)
        if self.is_framed:
            return line_normalization.cut_line(images.eight_bits(image), self.height)
        return Cut(images.scaled(self._in_model_colours(image), self.height), Frame.of_box(0, 0, *image.size))

    def features(self, source: Any) -> np.ndarray:
        image = self.cut(source).image
        if self.is_framed:
            return images.with_margins(line_normalization.ink(image).T)
        return images.line_columns(image, self.height)

    def _in_model_colours(self, image: Image) -> Image:
        return images.solid_grey(image)


@dataclass(frozen=True)
class ColourLines(LineImages):
    """Lines as PaddleOCR's models take them: each column is its pixels' blue, green and red."""

    channels: ClassVar = 3
    margin_columns: ClassVar = 0

    def features(self, source: Any) -> np.ndarray:
        pixels = np.asarray(self.cut(source).image.convert("RGB"))
        return pixels[..., ::-1].swapaxes(0, 1).reshape(-1, self.channels * self.height)

    def _in_model_colours(self, image: Image) -> Image:
        return image if image.mode == "RGB" and not image.has_transparency_data else images.eight_bits(image)


@dataclass(frozen=True)
class LogMel:
    """Recordings as log-mel columns of `height` bands, which a model reads like a line image."""

    height: int
    name: ClassVar = "log-mel"
    noun: ClassVar = "recording"
    suffixes: ClassVar = audio.SUFFIXES
    channels: ClassVar = 1
    direction: ClassVar = None
    dtype: ClassVar = np.uint8
    rate: ClassVar = audio.MEL_RATE
    frame_samples: ClassVar = audio.MEL_HOP * images.FRAME_COLUMNS
    margin_frames: ClassVar = images.MARGIN_COLUMNS // images.FRAME_COLUMNS

    def features(self, source: Any) -> np.ndarray:
        return self.of_samples(_all_samples(source, self.rate))

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        return audio.log_mel(samples, self.height)


@dataclass(frozen=True)
class Waveform:
    """Recordings as bare samples at `rate`, for pretrained models that make their own features."""

    rate: int
    frame_samples: int
    height: ClassVar = 1
    name: ClassVar = "waveform"
    noun: ClassVar = "recording"
    suffixes: ClassVar = audio.SUFFIXES
    channels: ClassVar = 1
    direction: ClassVar = None
    dtype: ClassVar = np.float32
    margin_frames: ClassVar = 0

    def features(self, source: Any) -> np.ndarray:
        return self.of_samples(_all_samples(source, self.rate))

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        return samples[:, None]


Input = LineImages | LogMel | Waveform


def trainable_kinds(height: int) -> list[Input]:
    """Returns what a new model may take. Its direction is settled once its texts are known."""
    return [LineImages(height, is_framed=True), LogMel(height)]
