"""The kinds of input that a model can take. Each turns a file or an array into rows of features."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ctckit.recognizer.features import audio, images

LONGEST_UTTERANCE_SECONDS = 3600  # in a data set, whose recordings are each read whole


def _whole(source: Any, rate: int) -> np.ndarray:
    return audio.read(source if isinstance(source, audio.Clip) else audio.Clip(source), rate, LONGEST_UTTERANCE_SECONDS)


@dataclass(frozen=True)
class LineImages:
    height: int
    name: ClassVar = "line-image"
    noun: ClassVar = "image"
    suffixes: ClassVar = images.SUFFIXES
    dtype: ClassVar = np.uint8

    def features(self, source: Any) -> np.ndarray:
        return images.line_columns(source, self.height)


@dataclass(frozen=True)
class LogMel:
    height: int
    name: ClassVar = "log-mel"
    noun: ClassVar = "recording"
    suffixes: ClassVar = audio.SUFFIXES
    dtype: ClassVar = np.uint8
    rate: ClassVar = audio.MEL_RATE
    frame_samples: ClassVar = audio.MEL_HOP * images.FRAME_COLUMNS
    margin_frames: ClassVar = images.MARGIN_COLUMNS // images.FRAME_COLUMNS

    def features(self, source: Any) -> np.ndarray:
        return self.of_samples(_whole(source, self.rate))

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        return audio.log_mel(samples, self.height)


@dataclass(frozen=True)
class Waveform:
    """For pretrained models, which make their own features."""

    rate: int
    frame_samples: int
    height: ClassVar = 1
    name: ClassVar = "waveform"
    noun: ClassVar = "recording"
    suffixes: ClassVar = audio.SUFFIXES
    dtype: ClassVar = np.float32
    margin_frames: ClassVar = 0

    def features(self, source: Any) -> np.ndarray:
        return self.of_samples(_whole(source, self.rate))

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        return samples[:, None]


Input = LineImages | LogMel | Waveform
TRAINABLE: dict[str, type[LineImages] | type[LogMel]] = {LineImages.name: LineImages, LogMel.name: LogMel}
