"""torchaudio's forced alignment, RNN-T loss and CTC decoder. docs/from-torchaudio.md lists what differs."""

import importlib
import math
import os
from pathlib import Path
from typing import Any

from ctckit.beam import BeamDecoder
from ctckit.beam.lexicon import read_file
from ctckit.compat.torchaudio.functional import TokenSpan, forced_align, merge_tokens, rnnt_loss
from ctckit.runtime.extras import needs_extra
from ctckit.text.unicode import text_lines
from ctckit.text.vocabulary import Vocabulary

__all__ = ["TokenSpan", "ctc_decoder", "forced_align", "merge_tokens", "rnnt_loss"]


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
    if isinstance(words, dict):
        last_tokens = {spelling[-1] for spellings in words.values() for spelling in spellings}
        if sil_token not in last_tokens:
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
    )
    most_tokens = max(beam_size_token or len(tokens), 1)
    decoder = decoder._with(word_bonus=word_score if lexicon else 0, most_tokens=most_tokens)
    with needs_extra("torch", "ctckit.compat.torchaudio.ctc_decoder"):
        module = importlib.import_module("ctckit.compat.torchaudio.decoder")
    return module.CTCDecoder(decoder, nbest, tokens.index(sil_token), sil_score, has_lexicon=bool(lexicon))


def __getattr__(name: str) -> type:
    """Imports `RNNTLoss` when it is first used, since it needs torch."""
    if name != "RNNTLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("torch", f"ctckit.compat.torchaudio.{name}"):
        return importlib.import_module("ctckit.compat.torchaudio.transforms").RNNTLoss
