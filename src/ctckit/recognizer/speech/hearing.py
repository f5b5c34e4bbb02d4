"""Reads recordings of any length in batches: in windows with a CTC model, and in pieces with a transducer."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctckit.nn.transducer_decoder import TransducerDecoder
from ctckit.recognizer.features import audio
from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.models.model import AnyModel
from ctckit.recognizer.models.pretrained import Pretrained
from ctckit.recognizer.speech import pieces
from ctckit.recognizer.speech.queue import Listener, Queue
from ctckit.text.results import Hypothesis, TokenTimes

# A CTC model reads a long recording in windows, each of which keeps only what has this much sound on both sides.
WINDOW_SECONDS = 30
CONTEXT_SECONDS = 4
Decode = Callable[[Tensor, Tensor | None], list[list[Hypothesis]]]  # from a batch's logits and lengths


class Heard(NamedTuple):
    """A recording's best readings, and what times the letters of the first: CTC's scores, or a transducer's tokens."""

    hypotheses: list[Hypothesis]
    frames: int
    scores: Tensor | None = None
    tokens: TokenTimes | None = None


class _Scored(NamedTuple):
    """What a CTC model made of a window. One that is a whole recording may be decoded already."""

    scores: Tensor
    hypotheses: list[Hypothesis] | None


class Hearing(NamedTuple):
    """Recordings that are being read together, and are handed out one by one."""

    queue: Queue
    join: Callable[[list], Heard]

    def next(self, listener: Listener | None = None) -> Heard:
        """Returns the next recording's readings, or raises its error. The others can still be asked for."""
        return self.join(self.queue.next_recording(listener))


def by_transducer(
    model: Pretrained, clips: Iterable[audio.Clip], decoder: TransducerDecoder | None, nbest: int
) -> Hearing:
    """Starts reading with a transducer. With no decoder it is greedy."""
    reader = pieces.PieceReader(model, decoder or model.decoder(), nbest)

    def join(parts: list[pieces.Piece]) -> Heard:
        whole = pieces.joined(parts, nbest)
        hypotheses = [model.vocabulary._hypothesis(reading) for reading in whole.readings]
        return Heard(hypotheses, whole.end, tokens=whole.readings[0].tokens)

    return Hearing(Queue(clips, model.input.rate, model.device, reader.cut, reader.read), join)


def by_ctc(
    model: AnyModel, clips: Iterable[audio.Clip], decode: Decode, retimed: Callable[[Hypothesis, int], Hypothesis]
) -> Hearing:
    """Starts reading with a CTC model. `retimed` gets each hypothesis with its recording's number of frames."""

    def join(parts: list[_Scored]) -> Heard:
        scores = parts[0].scores if len(parts) == 1 else torch.cat([part.scores for part in parts])
        hypotheses = parts[0].hypotheses or decode(scores[:, None], None)[0]
        return Heard([retimed(each, len(scores)) for each in hypotheses], len(scores), scores)

    return Hearing(windows_queue(model, clips, decode), join)


def windows_queue(model: AnyModel, clips: Iterable[audio.Clip], decode: Decode | None) -> Queue[_Scored]:
    """Returns a queue that scores recordings in windows.

    With `decode`, recordings of one window are also decoded in their batches.
    """
    kind = model.input
    assert not isinstance(kind, LineImages)
    hop = kind.frame_samples
    # In frames.
    size = round(WINDOW_SECONDS * kind.rate / hop)
    context = round(CONTEXT_SECONDS * kind.rate / hop)
    step = size - 2 * context

    features_of = model.features if isinstance(model, Pretrained) else kind.of_samples

    def cut(blocks: Iterator[np.ndarray]) -> Iterator[audio.Window]:
        for window in audio.windows(blocks, size * hop, step * hop):
            yield window._replace(features=features_of(window.samples))

    def score(windows: list[audio.Window]) -> list[_Scored]:
        parts = {}
        # All are scored first, so that the host prepares each batch while a GPU works on the last.
        batches = list(model.batches([window.features for window in windows]))
        for indices, logits, frames in batches:
            are_whole = all(windows[index].start == 0 and windows[index].is_last for index in indices)
            readings = decode(logits, frames) if decode and are_whole else [None] * len(indices)
            for column, (index, count) in enumerate(zip(indices, frames.tolist(), strict=True)):
                first = context if windows[index].start else 0
                end = count if windows[index].is_last else size - context
                parts[index] = _Scored(logits[first:end, column], readings[column])
        return [parts[index] for index in range(len(windows))]

    return Queue(clips, kind.rate, model.device, cut, score)
