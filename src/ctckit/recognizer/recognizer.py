"""Reads and aligns lines and recordings with a trained model."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.align.text import align_text
from ctckit.beam import BeamDecoder
from ctckit.frontends.torch import device_of
from ctckit.nn.transducer_decoder import TransducerDecoder
from ctckit.recognizer import reading_order, sources
from ctckit.recognizer.features import audio
from ctckit.recognizer.features.inputs import ColourLines, LineImages, Waveform
from ctckit.recognizer.models import foreign, pretrained, storage
from ctckit.recognizer.models.model import AnyModel, Batch
from ctckit.recognizer.models.network import onnx_inputs
from ctckit.recognizer.readings import Decoder, decode, scores_in_scan_order
from ctckit.recognizer.speech import durations
from ctckit.recognizer.speech.hearing import Hearing, by_ctc, by_transducer, windows_queue
from ctckit.recognizer.speech.queue import Listener
from ctckit.runtime.cuda.gpu import UnsupportedGpuError
from ctckit.runtime.extras import MissingExtraError
from ctckit.runtime.untraced import untraced
from ctckit.text import direction
from ctckit.text.results import Hypothesis, Word
from ctckit.text.vocabulary import Vocabulary

CTC_MODEL = "nvidia/parakeet-ctc-0.6b"  # to suggest where a transducer cannot serve
_LONGEST_ENCODED_SECONDS = 120  # of a recording that a transducer is tuned on, which is not read in pieces
_BLANKS_LEAD = 1.0  # over the other classes where sound is lost, so that no word moves there without need


def pick_device(name: str | torch.device | None) -> torch.device:
    """Returns the named device, checked; by default the GPU if there is one."""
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
        """Opens a folder that `ctckit train` wrote, a Hugging Face speech model (CTC or transducer), or an ONNX file.

        An ONNX file is one that `ctckit export` wrote or a PaddleOCR recogniser, and runs on the CPU. Any other model
        runs on `device`, or else on the GPU if there is one. `language` chooses among those of a model such as MMS.
        """
        checked_device = pick_device(device)
        path = Path(model)
        name = path.as_posix()
        is_ours = (path / storage.DESCRIPTION).exists()
        if not is_ours and not name.endswith(".onnx") and pretrained.is_hugging_face_model(name):
            return cls(pretrained.Pretrained(name, checked_device, language))
        if language is not None:
            raise ValueError(f"{name} has no languages to choose from")
        if path.suffix.lower() == ".onnx" and not path.is_dir():
            return cls(foreign.load(path))
        trained = storage.load(path)
        trained.network.to(checked_device)
        return cls(trained)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def height(self) -> int:
        """Returns the height in pixels that lines are scaled to; for speech, the number of features a step."""
        return self._model.input.height

    @property
    def sample_rate(self) -> int | None:
        """Returns what sound is resampled to; None for a recogniser of images."""
        return None if isinstance(self._model.input, LineImages) else self._model.input.rate

    def seconds(self, frame: int) -> float:
        """Returns when a frame of a recording begins."""
        kind = self._model.input
        if isinstance(kind, LineImages):
            raise ValueError("this model reads images, whose frames are not times")
        return max(frame - kind.margin_frames, 0) * kind.frame_samples / kind.rate

    def decoder(self, **options: Any) -> Decoder:
        """Returns a `BeamDecoder` for a CTC model, or a `TransducerDecoder` for a transducer, with those options."""
        if self._transducer is None:
            return BeamDecoder(self.vocabulary, **options)
        return self._transducer.decoder(**options)

    def recognize(
        self,
        inputs: Any,
        *,
        decoder: Decoder | None = None,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | None = None,
    ) -> list[Hypothesis]:
        """Returns one `Hypothesis` for each input, in order.

        A single input may be given bare; the result is still a list.

        An image is a path, a PIL image, or an `(H, W)` or `(H, W, channels)` array of one line of text. A recording
        is a path, or an array of samples at `sample_rate`, which is by default the model's own. An open binary file
        serves wherever a path does. Inputs that are given together are read in batches, which is much quicker on a GPU.
        Decoding is greedy, unless a `decoder` is given.

        `channel` and `track` choose one of a recording's, counted from 1. By default the main track's are mixed.
        """
        wanted = BeamDecoder if self._transducer is None else TransducerDecoder
        if decoder is not None and not isinstance(decoder, wanted):
            raise TypeError(f"decoder must be a {wanted.__name__} for this model, as recognizer.decoder() makes")
        self._check_choice(channel, track)
        if self.sample_rate is None:
            return self._read(sources.for_each_input(inputs, self._model.input.features), decoder)
        names = []
        results = list[Hypothesis]()

        def clips() -> Iterator[audio.Clip]:
            for name, source in sources.with_names(inputs):
                names.append(name)
                yield audio.Clip(sources.lasting_form(source, inputs), sample_rate, channel=channel, track=track)

        with self._hearing(clips(), decoder, nbest=1) as hearing:
            while hearing.queue.has_more():
                with sources.named(names[len(results)]):
                    results.append(hearing.next().hypotheses[0])
        return results

    def scores(
        self, source: Any, *, sample_rate: int | None = None, channel: int | None = None, track: int | None = None
    ) -> Tensor:
        """Returns one input's logits `(T, C)`, on a CTC model's device. They begin at the right if its lines do."""
        self._require_ctc("scores")
        self._check_choice(channel, track)
        clip = audio.Clip(source, sample_rate, channel=channel, track=track)
        with sources.named(sources.name_of(source)):
            return self._scores(clip)

    def align(
        self,
        source: Any,
        text: str,
        *,
        skip_ends: bool = False,
        sample_rate: int | None = None,
        romanize: bool = False,
        channel: int | None = None,
        track: int | None = None,
    ) -> list[Word]:
        """Does `align_text` for one input. It needs a CTC model."""
        self._require_ctc("align")
        self._check_choice(channel, track)
        clip = audio.Clip(source, sample_rate, channel=channel, track=track)
        with sources.named(sources.name_of(source)):
            scores = self._scores_to_align(clip)
        return self._aligned(scores, text, skip_ends, romanize)

    def prepare(self, inputs: Any, *, sample_rate: int | None = None) -> dict[str, np.ndarray]:
        """Returns what the model that `ctckit export` wrote takes for those inputs: `images` and `widths`."""
        kind = self._model.input
        if isinstance(kind, Waveform | ColourLines):
            raise ValueError("only a model that ctckit train wrote can be exported")

        def features_of(source: Any) -> np.ndarray:
            if self.sample_rate:
                source = audio.Clip(source, sample_rate)
            return kind.features(source)

        return onnx_inputs(sources.for_each_input(inputs, features_of))

    @property
    def _transducer(self) -> pretrained.Pretrained | None:
        """Returns the model if it is a transducer, and None if it is a CTC model."""
        if isinstance(self._model, pretrained.Pretrained) and self._model.is_transducer:
            return self._model
        return None

    def _require_ctc(self, task: str) -> None:
        if self._transducer is not None:
            raise ValueError(f"{task} needs a CTC model, such as {CTC_MODEL}, but this one is a transducer")

    def _check_choice(self, channel: int | None, track: int | None) -> None:
        """Refuses a channel or a track for a model of images."""
        if self.sample_rate is None and (channel, track) != (None, None):
            raise ValueError("a channel or a track is for recordings, but this model reads images")

    def _covering(self, words: Sequence[Word], frames: int) -> list[Word]:
        """Returns a CTC model's words with ends that cover their sound."""
        if not self._writes_pieces:
            return list(words)
        return durations.covering(words, frames, self._frame_seconds)

    @property
    def _frame_seconds(self) -> float:
        kind = self._model.input
        assert not isinstance(kind, LineImages)
        return kind.frame_samples / kind.rate

    @property
    def _writes_pieces(self) -> bool:
        """Says whether the model's tokens are pieces of words, and not letters."""
        return isinstance(self._model, pretrained.Pretrained) and self.vocabulary._tokenizer is not None

    def _scores(self, clip: audio.Clip, listener: Listener | None = None) -> Tensor:
        """Returns one input's logits. The clip's source may also be an image."""
        if isinstance(self._model.input, LineImages):
            (batch,) = scores_in_scan_order(self._model, [self._model.input.features(clip.source)])
            return batch.logits[: batch.frames[0], 0]
        with contextlib.closing(windows_queue(self._model, [clip], decode=None)) as queue:
            return torch.cat([part.scores for part in queue.next_recording(listener)])

    def _scores_to_align(self, clip: audio.Clip, listener: Listener | None = None) -> Tensor:
        """Returns the logits to align a text to.

        Where sound is lost, any token fits. Silence would push the lost words onto their neighbours' sound.
        """
        gaps: list[tuple[float, float]] = []
        scores = self._scores(clip._replace(gaps=gaps), listener)
        if gaps:
            times = [self.seconds(frame) for frame in range(len(scores))]
            for first, end in np.searchsorted(times, gaps).tolist():
                scores[first:end] = 0
                scores[first:end, self.vocabulary.blank] = _BLANKS_LEAD
        return scores

    @contextlib.contextmanager
    def _hearing(self, clips: Iterable[audio.Clip], decoder: Decoder | None, nbest: int) -> Iterator[Hearing]:
        """Starts to read the recordings, and stops the threads that read them at the end of the block."""
        if self._transducer is None:
            decode_batch = functools.partial(decode, self._model, decoder=decoder, nbest=nbest)
            hearing = by_ctc(self._model, clips, decode_batch, self._with_covering_words)
        else:
            assert not isinstance(decoder, BeamDecoder)
            hearing = by_transducer(self._transducer, clips, decoder, nbest)
        with contextlib.closing(hearing.queue):
            yield hearing

    def _with_covering_words(self, hypothesis: Hypothesis, frames: int) -> Hypothesis:
        if not self._writes_pieces:
            return hypothesis
        return dataclasses.replace(hypothesis, words=tuple(self._covering(hypothesis.words, frames)))

    def _read(self, rows: Sequence[np.ndarray], decoder: Decoder | None = None) -> list[Hypothesis]:
        """Does `recognize` for inputs that are already features."""
        return [hypotheses[0] for hypotheses in self._read_several(rows, decoder, nbest=1)]

    def _read_several(self, rows: Sequence[np.ndarray], decoder: Decoder | None, nbest: int) -> list[list[Hypothesis]]:
        """Returns the `nbest` readings of each input, from its features."""
        if isinstance(self._model.input, Waveform):
            with self._hearing(map(audio.Clip, rows), decoder, nbest) as hearing:
                return [hearing.next().hypotheses for _ in rows]
        readings: dict[int, list[Hypothesis]] = {}
        for indices, logits, frames in scores_in_scan_order(self._model, rows):
            decoded = decode(self._model, logits, frames, decoder, nbest)
            readings.update(zip(indices, decoded, strict=True))
        return [readings[index] for index in range(len(rows))]

    def _batches(self, rows: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yields what a decoder takes, in reading order: CTC's logits, or a transducer's encoded frames."""
        transducer = self._transducer
        if transducer is not None:
            rate = transducer.input.rate
            if max(map(len, rows)) > _LONGEST_ENCODED_SECONDS * rate:
                raise ValueError(f"a recording is over the limit of {_LONGEST_ENCODED_SECONDS} s; tune on utterances")
            sounds = [audio.read(audio.Clip(row), rate) for row in rows]
            yield from transducer.batches([transducer.features(sound) for sound in sounds])
        elif isinstance(self._model.input, Waveform):
            for index, samples in enumerate(rows):
                scores = self._scores(audio.Clip(samples))
                yield Batch([index], scores[:, None], torch.tensor([len(scores)]))
        else:
            for indices, logits, frames in scores_in_scan_order(self._model, rows):
                order = reading_order.frame_order(logits, frames, self.vocabulary, self._model.input.direction)
                yield Batch(indices, reading_order.reordered(logits, order), frames)

    def _aligned(self, scores: Tensor, text: str, skip_ends: bool, romanize: bool) -> list[Word]:
        """Aligns a text to one input's logits, and returns its words in reading order."""
        way = self._model.input.direction
        scan = text
        if way:
            text = " ".join(text.split())
            scan = direction.scanned(text, way)
        words = align_text(scores, scan, self.vocabulary, skip_ends=skip_ends, romanize=romanize)
        words = self._covering(words, len(scores))
        return words if scan == text else direction.words_as_read(words, text)
