"""pyctcdecode's `build_ctcdecoder` and its decoder. docs/from-pyctcdecode.md lists what differs."""

import copy
import math
import os
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ctckit.beam import BeamDecoder
from ctckit.compat.common import known_as
from ctckit.runtime import checks
from ctckit.text.ngram import NgramLM
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary, in_order

__all__ = ["BeamSearchDecoderCTC", "build_ctcdecoder"]

_USUAL_UNKNOWN_OFFSET = -10.0
_DECODERS_KEPT = 8
_SEQUENCES_AT_ONCE = 64


def build_ctcdecoder(
    labels: Iterable[str],
    kenlm_model_path: str | os.PathLike[str] | None = None,
    unigrams: Collection[str] | None = None,
    alpha: float = 0.5,
    beta: float = 1.5,
    unk_score_offset: float = _USUAL_UNKNOWN_OFFSET,
    lm_score_boundary: bool = True,
) -> "BeamSearchDecoderCTC":
    """The blank is `""`, `<pad>`, `[PAD]` or `_`, or else comes after the labels. `unigrams` is not needed.

    Example:
        >>> build_ctcdecoder([" ", "a", "b"]).decode(np.eye(4)[[1, 3, 1, 0, 2]])
        'aa b'
    """
    lm = None if kenlm_model_path is None else NgramLM.load(kenlm_model_path)
    decoder = BeamSearchDecoderCTC(_vocabulary(in_order(labels)), lm)
    decoder.reset_params(alpha, beta, unk_score_offset, lm_score_boundary)
    return decoder


class BeamSearchDecoderCTC:
    """Takes `(T, C)` logits, log-probabilities or probabilities. `pool` is not used: batches run on threads."""

    def __init__(self, vocabulary: Vocabulary, lm: NgramLM | None) -> None:
        self._vocabulary, self._lm = vocabulary, lm
        self._weights: dict[str, Any] = {}
        self._decoders: dict[tuple[Any, ...], BeamDecoder] = {}

    def reset_params(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        lm_score_boundary: bool | None = None,
    ) -> None:
        bonus = None if unk_score_offset is None else math.log(10) * (unk_score_offset - _USUAL_UNKNOWN_OFFSET)
        given = {"lm_weight": alpha, "word_bonus": beta, "unknown_bonus": bonus, "sentence_marks": lm_score_boundary}
        self._weights |= {name: value for name, value in given.items() if value is not None}
        self._decoders = {}

    def cleanup(self) -> None:
        """Frees what was prepared for earlier calls. Dropping the decoder does so too."""
        self._decoders = {}

    def decode(
        self,
        logits: Any,
        beam_width: int = 100,
        beam_prune_logp: float = -10.0,
        token_min_logp: float = -5.0,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = 10.0,
        lm_start_state: int | None = None,
    ) -> str:
        decoder = self._decoder(beam_width, beam_prune_logp, token_min_logp, hotwords, hotword_weight, lm_start_state)
        return _search(decoder, [logits], 1)[0][0][0].text

    def decode_beams(
        self,
        logits: Any,
        beam_width: int = 100,
        beam_prune_logp: float = -10.0,
        token_min_logp: float = -5.0,
        prune_history: bool = False,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = 10.0,
        lm_start_state: int | None = None,
    ) -> list[tuple[Any, ...]]:
        """Best first: `(text, lm_state, [(word, (start, end)), ...], acoustic score, combined score)`."""
        decoder = self._decoder(beam_width, beam_prune_logp, token_min_logp, hotwords, hotword_weight, lm_start_state)
        beams = _within(_search(decoder, [logits], beam_width)[0], beam_prune_logp)
        return [(found.text, None if self._lm is None else state, *_details(found)) for found, state in beams]

    def decode_batch(
        self,
        pool: Any,
        logits_list: Iterable[Any],
        beam_width: int = 100,
        beam_prune_logp: float = -10.0,
        token_min_logp: float = -5.0,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = 10.0,
    ) -> list[str]:
        decoder = self._decoder(beam_width, beam_prune_logp, token_min_logp, hotwords, hotword_weight)
        return [beams[0][0].text for beams in _search(decoder, list(logits_list), 1)]

    def decode_beams_batch(
        self,
        pool: Any,
        logits_list: Iterable[Any],
        beam_width: int = 100,
        beam_prune_logp: float = -10.0,
        token_min_logp: float = -5.0,
        prune_history: bool = False,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = 10.0,
    ) -> list[list[tuple[Any, ...]]]:
        """As `decode_beams` for each, without the `lm_state`."""
        decoder = self._decoder(beam_width, beam_prune_logp, token_min_logp, hotwords, hotword_weight)
        results = _search(decoder, list(logits_list), beam_width)
        return [[(found.text, *_details(found)) for found, _ in _within(beams, beam_prune_logp)] for beams in results]

    def _decoder(
        self, width: int, beam_floor: float, token_floor: float, hotwords: Any, weight: float, state: int | None = None
    ) -> BeamDecoder:
        phrases = (hotwords,) if isinstance(hotwords, str) else () if hotwords is None else tuple(hotwords)
        key = width, beam_floor, token_floor, phrases, weight
        if (decoder := self._decoders.get(key)) is None:
            options: dict[str, Any] = {
                "beam_threshold": max(-beam_floor, 0),
                "token_threshold": max(-token_floor, 0),
            } | self._weights
            with known_as(beam_size="beam_width", lm_weight="alpha", word_bonus="beta"):
                decoder = BeamDecoder(
                    self._vocabulary, lm=self._lm, beam_size=width, hotwords=phrases, hotword_weight=weight, **options
                )
            self._decoders = dict([*self._decoders.items(), (key, decoder)][-_DECODERS_KEPT:])
        if state is not None:
            if not (isinstance(state, int) and -1 <= state < 2**31):
                raise TypeError(f"lm_start_state must be a state that decode_beams returned, not {state!r}")
            decoder = copy.copy(decoder)
            decoder._first_lm_state, decoder._plan = state, None
        return decoder


def _vocabulary(labels: list[str]) -> Vocabulary:
    are_pieces = any(label.startswith(("▁", "##")) for label in labels)
    blanks = [index for index, label in enumerate(labels) if re.fullmatch(r"([<\[]pad[>\]])?", label, re.IGNORECASE)]
    blank = blanks[0] if blanks else labels.index("_") if "_" in labels and not are_pieces else len(labels)
    unknown = "▁⁇" if any(label.startswith("▁") for label in labels) else "⁇"
    first = next((label for label in labels if re.fullmatch(r"[<\[]unk[>\]]|▁⁇▁", label, re.IGNORECASE)), None)
    tokens = [unknown if label == first else label for label in labels]
    return Vocabulary([*tokens[:blank], "", *tokens[blank + 1 :]], blank=blank)


def _logarithms(logits: Any) -> np.ndarray:
    scores = logits if isinstance(logits, np.ndarray) else checks.on_host("logits", logits)
    if scores.ndim != 2:
        raise ValueError(f"logits must be shaped (time, vocabulary), not {scores.shape}")
    if scores.size and scores[0].min() >= 0 and scores.min() >= 0 and abs(scores.sum(1, float).mean() - 1) < 0.01:
        return np.log(scores.clip(1e-15, dtype=np.float64))
    return scores if scores.dtype.kind == "f" else scores.astype(np.float32)


def _search(decoder: BeamDecoder, inputs: list[Any], nbest: int) -> list[list[tuple[Hypothesis, int]]]:
    results = []
    for first in range(0, len(inputs), _SEQUENCES_AT_ONCE):
        arrays = [_logarithms(logits) for logits in inputs[first : first + _SEQUENCES_AT_ONCE]]
        lengths, batch = list(map(len, arrays)), arrays[0][None]
        for array in arrays:
            decoder.vocabulary._check_classes("logits", array.shape[1])
        if len(arrays) > 1:
            batch = np.empty((len(arrays), max(lengths), batch.shape[2]), np.result_type(np.float32, *arrays))
            for row, array in zip(batch, arrays, strict=True):
                row[: len(array)] = array
        with known_as(scores="logits"):
            results += decoder._decode(batch, lengths, True, nbest, first)
    return results


def _within(beams: list[tuple[Hypothesis, int]], floor: float) -> list[tuple[Hypothesis, int]]:
    return [beam for beam in beams if beam[0].score >= beams[0][0].score + min(floor, 0)]


def _details(found: Hypothesis) -> tuple[list[tuple[str, tuple[int, int]]], float, float]:
    return [(word.text, (word.start, word.end)) for word in found.words], found.acoustic_score, found.score
