"""torchaudio's forced alignment, RNN-T loss and CTC decoder. docs/from-torchaudio.md lists what differs."""

import importlib
import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ctckit import align, transducer
from ctckit.beam import BeamDecoder
from ctckit.beam.lexicon import read_file
from ctckit.compat.common import beside, cast, known_as, shaped
from ctckit.lattice.targets import Labelling
from ctckit.loss import explain
from ctckit.runtime.arrays import Array, Integers, is_tensor
from ctckit.runtime.extras import needs_extra
from ctckit.text.unicode import text_lines
from ctckit.text.vocabulary import Vocabulary
from ctckit.transducer.options import Options

__all__ = ["TokenSpan", "ctc_decoder", "forced_align", "merge_tokens", "rnnt_loss"]


@dataclass
class TokenSpan:
    """A token's frames, the end exclusive, and the mean of their scores."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def forced_align(
    log_probs: Array, targets: Integers, input_lengths: Integers = None, target_lengths: Integers = None, blank: int = 0
) -> tuple[Array, Array]:
    """Returns each frame's class and its entry of `log_probs` `[B, T, C]`, both `[B, T]`.

    Padding is blank, with score 0.

    Raises:
        RuntimeError: If a sequence cannot be aligned.
    """
    log_probs = shaped("log_probs", log_probs, "BTC")
    arguments = log_probs, targets, input_lengths, target_lengths, blank
    with known_as(scores="log_probs"):
        alignment = align.forced_align(*arguments, batch_first=True)
    if (alignment.tokens.lengths < 0).any():
        problems = "; ".join(f"sequence {each.index}: {each.message}" for each in explain(*arguments, batch_first=True))
        raise RuntimeError(f"targets cannot be aligned: {problems}")
    path = alignment.path
    padding = alignment.path < 0
    path[padding] = blank % log_probs.shape[2]
    sequences, frames = (beside(path, indices) for indices in np.indices(path.shape, sparse=True))
    scores = (log_probs.detach() if is_tensor(log_probs) else log_probs)[sequences, frames, path]
    scores[padding] = 0
    return cast(path, "int32") if str(getattr(targets, "dtype", "")).endswith("int32") else path, scores


def merge_tokens(tokens: Array, scores: Array, blank: int = 0) -> list[TokenSpan]:
    """Returns one row of `forced_align`'s results as spans, with the blanks dropped.

    Example:
        >>> merge_tokens(np.array([0, 7, 7, 0]), np.array([1, 0.5, 1, 1]))
        [TokenSpan(token=7, start=1, end=3, score=0.75)]
    """
    classes = shaped("tokens", tokens, "T").tolist()
    values = shaped("scores", scores, "T").tolist()
    if len(classes) != len(values):
        raise ValueError(f"tokens and scores must be equally long, not {len(classes)} and {len(values)}")
    runs = [(token, list(run)) for token, run in itertools.groupby(range(len(classes)), classes.__getitem__)]
    return [
        TokenSpan(token, run[0], run[-1] + 1, fmean(values[run[0] : run[-1] + 1]))
        for token, run in runs
        if token != blank
    ]


def rnnt_loss(
    logits: Array,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Array:
    """Returns the RNN-T loss of `[B, T, U + 1, C]` logits, in their type. `"mean"` is the plain mean over the batch.

    A `clamp` above 0 bounds each entry of each sequence's gradient. Without `fused_log_softmax`, the logits are
    taken as log-probabilities. `RNNTLoss(blank, clamp, reduction, fused_log_softmax)` is the same as a torch module.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    options = Options(blank, normalize=bool(fused_log_softmax), clamp=float(clamp))
    logits = shaped("logits", logits, "BTUC")
    labelling = Labelling(targets, logit_lengths, target_lengths)
    with known_as(input_lengths="logit_lengths"):
        losses = transducer.loss_with(logits, None, labelling, options)
    return cast(losses if reduction == "none" else getattr(losses, reduction)(), logits.dtype)


def ctc_decoder(
    lexicon: str | os.PathLike[str] | None,
    tokens: str | os.PathLike[str] | list[str],
    lm: str | os.PathLike[str] | None = None,
    lm_dict: str | None = None,
    nbest: int = 1,
    beam_size: int = 50,
    beam_size_token: int | None = None,
    beam_threshold: float = 50,
    lm_weight: float = 2,
    word_score: float = 0,
    unk_score: float = -math.inf,
    sil_score: float = 0,
    log_add: bool = False,
    blank_token: str = "-",
    sil_token: str = "|",
    unk_word: str = "<unk>",
) -> Any:
    """Returns a decoder that takes `[B, T, C]` emissions and lengths, and gives lists of `(tokens, words, score,
    timesteps)`.

    With a lexicon `lm` is a model of words, and without one a model of tokens. `lm_dict`, `unk_word` and `log_add` are
    not used: the words are read from the model, and alignments are always summed.
    """
    if unk_score > -math.inf and lexicon:
        raise NotImplementedError(
            "unk_score must be -inf; for words outside a lexicon use ctckit.BeamDecoder with none"
        )
    if isinstance(tokens, str | os.PathLike):  # a line's further entries are other names for its class
        tokens = [line.split()[0] for line in text_lines(Path(tokens)) if line.strip()]
    for name, token in (("blank_token", blank_token), ("sil_token", sil_token)):
        if token not in tokens:
            raise ValueError(f"{name} is {token!r}, which is not among the tokens")
    vocabulary = Vocabulary(
        tokens, blank=tokens.index(blank_token), separator=None if sil_token == blank_token else sil_token
    )
    words = read_file(Path(lexicon)) if lexicon else None
    if isinstance(words, dict) and not any(spelling[-1] == sil_token for own in words.values() for spelling in own):
        vocabulary = vocabulary._styled(separator=None)  # so a word may follow another directly
    decoder = BeamDecoder(
        vocabulary,
        lm=lm,
        beam_size=beam_size,
        lm_weight=lm_weight / math.log(10),  # theirs multiplies log10
        lexicon=words,
        token_threshold=math.inf,
        beam_threshold=beam_threshold,
        lm_unit="word" if lexicon else "token",
    )._with(word_bonus=word_score if lexicon else 0, most_tokens=max(beam_size_token or len(tokens), 1))
    with needs_extra("torch", "ctckit.compat.torchaudio.ctc_decoder"):
        module = importlib.import_module("ctckit.compat.torchaudio_decoder")
    return module.CTCDecoder(decoder, nbest, tokens.index(sil_token), sil_score, bool(lexicon))


def __getattr__(name: str) -> type:
    if name != "RNNTLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("torch", f"ctckit.compat.torchaudio.{name}"):
        return importlib.import_module("ctckit.compat.torchaudio_modules").RNNTLoss
