"""pyctcdecode's `build_ctcdecoder` and its decoder. docs/from-pyctcdecode.md lists what differs."""

import importlib.util
import json
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ctckit.beam import BeamDecoder, batches, model_folder
from ctckit.beam.batches import Found
from ctckit.beam.hotwords import weighted
from ctckit.compat import released
from ctckit.compat.common import known_as
from ctckit.compat.pyctcdecode.alphabet import Alphabet, alphabet_of, vocabulary_of
from ctckit.runtime import checks
from ctckit.runtime.files import replacing
from ctckit.runtime.untraced import untraced
from ctckit.text.ngram import NgramLM
from ctckit.text.ngram.tables import STATE_BITS, Mapped
from ctckit.text.results import Hypothesis
from ctckit.text.token_files import in_order
from ctckit.text.vocabulary import Vocabulary

__all__ = ["BeamSearchDecoderCTC", "build_ctcdecoder", "stand_in"]

_DECODERS_KEPT = 8


class _Limits(NamedTuple):
    """A call's pruning, under pyctcdecode's names."""

    beam_width: int
    beam_prune_logp: float
    token_min_logp: float


def build_ctcdecoder(
    labels: Iterable[str],
    kenlm_model_path: str | os.PathLike[str] | None = None,
    unigrams: Collection[str] | None = None,
    alpha: float = 0.5,
    beta: float = 1.5,
    unk_score_offset: float = -10.0,
    lm_score_boundary: bool = True,
) -> "BeamSearchDecoderCTC":
    """Returns a decoder for those labels.

    The blank is `""`, `<pad>`, `[PAD]` or `_`, or else comes after the labels. `unigrams` is not needed.

    Example:
        >>> build_ctcdecoder([" ", "a", "b"]).decode(np.eye(4)[[1, 3, 1, 0, 2]])
        'aa b'
    """
    lm = None if kenlm_model_path is None else NgramLM.load(kenlm_model_path)
    names = in_order(labels)
    decoder = BeamSearchDecoderCTC(vocabulary_of(names), lm)
    decoder._blank_is_a_guess = "" not in names and len(names) == len(decoder._vocabulary)
    decoder.reset_params(alpha, beta, unk_score_offset, lm_score_boundary)
    return decoder


@untraced
class BeamSearchDecoderCTC:
    """Takes `(T, C)` logits, log-probabilities or probabilities. `pool` is not used: batches run on threads."""

    _ALPHABET_SERIALIZED_FILENAME = model_folder.ALPHABET
    _LANGUAGE_MODEL_SERIALIZED_DIRECTORY = model_folder.FOLDER
    _model_key = "weights"
    _blank_is_a_guess = False

    def __init__(self, vocabulary: Vocabulary, lm: NgramLM | None) -> None:
        self._vocabulary = vocabulary
        self._lm = lm
        self._weights = SimpleNamespace(**model_folder.USUAL_WEIGHTS)
        self._decoders: dict[tuple[Any, ...], BeamDecoder] = {}

    def reset_params(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        lm_score_boundary: bool | None = None,
    ) -> None:
        given = zip(model_folder.USUAL_WEIGHTS, (alpha, beta, unk_score_offset, lm_score_boundary), strict=True)
        vars(self._weights).update({name: np.array(value).item() for name, value in given if value is not None})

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
        limits = _Limits(beam_width, beam_prune_logp, token_min_logp)
        (beams,) = self._search([logits], 1, limits, hotwords, hotword_weight, lm_start_state)
        return beams[0].hypothesis.text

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
        """Returns each `(text, lm_state, [(word, (start, end)), ...], acoustic score, combined score)`, best first."""
        limits = _Limits(beam_width, beam_prune_logp, token_min_logp)
        (beams,) = self._search([logits], beam_width, limits, hotwords, hotword_weight, lm_start_state)
        return [
            (found.text, None if self._lm is None else state, *_details(found))
            for found, state, _ in _within(beams, beam_prune_logp)
        ]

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
        limits = _Limits(beam_width, beam_prune_logp, token_min_logp)
        return [beams[0].hypothesis.text for beams in self._search(logits_list, 1, limits, hotwords, hotword_weight)]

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
        """Returns what `decode_beams` does for each, without the `lm_state`."""
        limits = _Limits(beam_width, beam_prune_logp, token_min_logp)
        results = self._search(logits_list, beam_width, limits, hotwords, hotword_weight)
        return [[(found.text, *_details(found)) for found, *_ in _within(beams, beam_prune_logp)] for beams in results]

    def save_to_dir(self, filepath: str | os.PathLike[str]) -> None:
        """Saves the decoder in pyctcdecode's layout, which Hugging Face folders use."""
        folder = Path(filepath)
        inner = Path(filepath, model_folder.FOLDER)
        texts = {folder / model_folder.ALPHABET: json.dumps(self._alphabet._asdict())}
        folder.mkdir(parents=True, exist_ok=True)
        if self._lm is not None:
            is_binary = isinstance(self._lm._tables, Mapped)
            earlier = model_folder.model_file(folder)
            file = inner / ("lm.bin" if is_binary else "lm.arpa")
            if earlier not in (None, file) and not _was_loaded_from(self._lm, earlier):
                raise ValueError(f"{inner} already has the model {earlier.name}; remove it, or choose another folder")
            inner.mkdir(exist_ok=True)
            if earlier in (None, file):
                (self._lm.save if is_binary else self._lm.save_arpa)(file)
            words = [word for index, word in enumerate(self._lm.words) if index not in self._lm._marks]
            texts[inner / model_folder.WORDS] = "".join(f"{word}\n" for word in sorted(words))
            texts[inner / model_folder.WEIGHTS] = json.dumps(vars(self._weights))
        for path, text in texts.items():
            with replacing(path) as out:
                out.write(text.encode("utf-8", "surrogateescape"))

    @classmethod
    def load_from_dir(
        cls, filepath: str | os.PathLike[str], unigram_encoding: str | None = None
    ) -> "BeamSearchDecoderCTC":
        folder = Path(filepath)
        file = model_folder.model_file(folder)
        decoder = cls(vocabulary_of(model_folder.labels(folder)), None if file is None else NgramLM.load(file))
        decoder.reset_params(*model_folder.weights(folder).values())
        return decoder

    @classmethod
    def load_from_hf_hub(cls, model_id: str, cache_dir: str | None = None, **kwargs: Any) -> "BeamSearchDecoderCTC":
        """Loads a decoder from the Hub. `kwargs` go to `huggingface_hub.snapshot_download`."""
        folder = model_folder.folder_of(model_id, cache_dir=cache_dir, **kwargs)
        if folder is None:
            raise ValueError(f"{model_id} has no {model_folder.ALPHABET}, so it carries no decoder")
        return cls.load_from_dir(folder)

    @property
    def model_container(self) -> dict[str, SimpleNamespace]:
        """Returns the place where transformers finds `alpha` and the other weights, to read and to set."""
        return {self._model_key: self._weights}

    @property
    def _alphabet(self) -> Alphabet:
        return alphabet_of(self._vocabulary)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoders": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(released.pyctcdecode_state(state), _decoders={})

    def _search(
        self,
        inputs: Iterable[Any],
        nbest: int,
        limits: _Limits,
        hotwords: Iterable[str] | None,
        weight: float,
        state: int | None = None,
    ) -> list[list[Found]]:
        arrays = [*map(_logarithms, inputs)]
        has_extra_class = bool(arrays) and arrays[0].shape[1] == len(self._vocabulary) + 1
        decoder = self._decoder(limits, has_extra_class)
        for array in arrays:
            decoder.vocabulary._check_classes("logits", array.shape[1])
        if state is not None:
            if not (isinstance(state, int) and abs(state) <= 2**STATE_BITS):
                raise TypeError(f"lm_start_state must be a state that decode_beams returned, not {state!r}")
            decoder = decoder._with()
            decoder._scoring.first_lm_state = state
        with known_as(scores="logits"):
            batch = batches.read("scores", arrays, decoder.vocabulary)
            return decoder._decode(batch, nbest, weighted(hotwords, weight))

    def _decoder(self, limits: _Limits, has_extra_class: bool) -> BeamDecoder:
        """Returns a decoder with those limits and the present weights. The latest few are kept.

        Scores with one class more have their blank last, and then a `<pad>` among the labels writes nothing.
        """
        key = limits, has_extra_class, *vars(self._weights).values()
        decoder = self._decoders.get(key)
        if decoder is None:
            vocabulary = self._vocabulary
            options = model_folder.as_options(**vars(self._weights))
            if has_extra_class and self._blank_is_a_guess:
                vocabulary = Vocabulary([*vocabulary.tokens, ""], blank=-1)
            options["beam_threshold"] = max(-limits.beam_prune_logp, 0)
            options["token_threshold"] = max(-limits.token_min_logp, 0)
            with known_as(beam_size="beam_width", lm_weight="alpha", word_bonus="beta"):
                decoder = BeamDecoder(vocabulary, lm=self._lm, beam_size=limits.beam_width, **options)
            self._decoders = dict([*self._decoders.items(), (key, decoder)][-_DECODERS_KEPT:])
        return decoder


def stand_in() -> None:
    """Makes `import pyctcdecode` give this module, so that transformers' `Wav2Vec2ProcessorWithLM` runs on it."""
    for part in ("", ".alphabet", ".constants"):
        sys.modules[f"pyctcdecode{part}"] = importlib.import_module(__name__ + part)
    if importlib.util.find_spec("transformers"):
        processing = importlib.import_module("transformers.models.wav2vec2_with_lm.processing_wav2vec2_with_lm")
        vars(processing).update(is_pyctcdecode_available=lambda: True, is_kenlm_available=lambda: True)


def _logarithms(logits: Any) -> np.ndarray:
    """Returns the scores as floats on the host, or their logarithms if they are probabilities."""
    scores = logits if isinstance(logits, np.ndarray) else checks.on_host("logits", logits)
    if scores.ndim != 2:
        raise ValueError(f"logits must be shaped (time, vocabulary), not {scores.shape}")
    if scores.size and scores[0].min() >= 0 and scores.min() >= 0 and abs(scores.sum(1, float).mean() - 1) < 0.01:
        return np.log(scores.clip(1e-15, dtype=np.float64))
    return scores if scores.dtype.kind == "f" else scores.astype(np.float32)


def _within(beams: list[Found], floor: float) -> list[Found]:
    """Returns the beams that are at most `-floor` below the best."""
    return [beam for beam in beams if beam.hypothesis.score >= beams[0].hypothesis.score + min(floor, 0)]


def _details(found: Hypothesis) -> tuple[list[tuple[str, tuple[int, int]]], float, float]:
    return [(word.text, (word.start, word.end)) for word in found.words], found.acoustic_score, found.score


def _was_loaded_from(lm: NgramLM, path: Path) -> bool:
    return lm._source is not None and lm._source.path == path.resolve() and lm._source.is_unchanged()
