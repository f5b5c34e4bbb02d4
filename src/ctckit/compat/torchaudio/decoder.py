"""The decoder that `compat.torchaudio.ctc_decoder` makes. It needs torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctckit.beam import BeamDecoder, BeamStream, batches
from ctckit.compat.common import known_as, shaped
from ctckit.runtime import checks
from ctckit.runtime.untraced import untraced


class CTCHypothesis(NamedTuple):
    """A hypothesis as torchaudio gives it."""

    tokens: Tensor
    words: list[str]
    score: float
    timesteps: Tensor


@untraced
class CTCDecoder:
    """Decodes a batch when it is called, or one sequence step by step. `silence` is the class that parts words."""

    def __init__(self, decoder: BeamDecoder, nbest: int, silence: int, sil_score: float, has_lexicon: bool) -> None:
        self.nbest = nbest
        self.blank = decoder.vocabulary.blank
        self._decoder = decoder
        self._silence = silence
        self._sil_score = sil_score
        self._has_lexicon = has_lexicon
        self.decode_begin()

    def __call__(self, emissions: Tensor, lengths: Tensor | None = None) -> list[list[CTCHypothesis]]:
        scores, sums = self._scores(emissions, "BTC")
        with known_as(scores="emissions"):
            batch = batches.read("scores", scores, self._decoder.vocabulary, lengths, batch_first=True)
            results = self._decoder._decode(batch, self.nbest)
        hypotheses = []
        for best, frame_sums, length in zip(results, sums, batch.lengths, strict=True):
            hypotheses.append([self._converted(found, frame_sums[:length]) for found in best])
        return hypotheses

    def idxs_to_tokens(self, idxs: Tensor) -> list[str]:
        return [self._decoder.vocabulary.tokens[int(index)] for index in idxs]

    def decode_begin(self) -> None:
        self._stream: BeamStream | None = None
        self._sums = [np.zeros(0)]

    def decode_step(self, emissions: Tensor) -> None:
        scores, sums = self._scores(emissions, "TC")
        self._stream = self._stream or self._decoder.stream()
        self._stream.feed(scores)
        self._sums.append(sums)

    def decode_end(self) -> None:
        """Does nothing, since `get_final_hypothesis` ends the search."""

    def get_final_hypothesis(self) -> list[CTCHypothesis]:
        results = (self._stream or self._decoder.stream())._finish(self.nbest)
        return [self._converted(found, np.concatenate(self._sums)) for found in results]

    def _scores(self, emissions: Tensor, axes: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores with each frame's log-sum, which our search takes away and torchaudio's scores include."""
        scores = checks.on_host("emissions", shaped("emissions", emissions, axes))
        self._decoder.vocabulary._check_classes("emissions", scores.shape[-1])
        if self._sil_score:
            scores = scores.copy()
            scores[..., self._silence] += self._sil_score
        return scores, torch.tensor(scores).logsumexp(-1).double().numpy()

    def _converted(self, result: batches.Found, sums: np.ndarray) -> CTCHypothesis:
        """Returns our hypothesis as torchaudio's, whose path has a frame of silence added at each end."""
        found = result.hypothesis
        tokens = [*found.ids]
        steps = (result.labels["start"] + 1).tolist()
        if tokens[:1] == [self._silence] and steps[0] == 1:
            tokens = tokens[1:]
            steps = steps[1:]
        if not (tokens[-1:] == [self._silence] and steps[-1] == len(sums)):
            tokens = [*tokens, self._silence]
            steps = [*steps, len(sums) + 1]
        words = [word.text for word in found.words] if self._has_lexicon else []
        score = found.score + float(sums.sum())
        return CTCHypothesis(torch.LongTensor([self._silence, *tokens]), words, score, torch.IntTensor([0, *steps]))
