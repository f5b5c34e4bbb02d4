"""CTC loss, decoding and LSTM for speech, OCR and handwriting recognisers.

Importing the package compiles nothing and imports neither torch nor Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ctckit.align import forced_align
from ctckit.align.text import align_text
from ctckit.beam import BeamDecoder
from ctckit.greedy import greedy_decode
from ctckit.loss import Problem, ctc_loss, ctc_loss_and_grad, ctc_posteriors, explain
from ctckit.runtime.extras import needs_extra
from ctckit.sequence import sequence_last, sequence_mask, sequence_reverse
from ctckit.text.error_rates import ErrorRates, error_rates
from ctckit.text.ngram import NgramLM
from ctckit.text.results import Alignment, Hypothesis, Tokens, Word
from ctckit.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ctckit import compat as compat
    from ctckit import nn as nn
    from ctckit.nn import accelerate as accelerate
    from ctckit.recognizer import Recognizer as Recognizer

__version__ = "0.1.0"

# The names that need an extra are left out, so that `import *` works without torch.
__all__ = [
    "Alignment",
    "BeamDecoder",
    "ErrorRates",
    "Hypothesis",
    "NgramLM",
    "Problem",
    "Tokens",
    "Vocabulary",
    "Word",
    "align_text",
    "ctc_loss",
    "ctc_loss_and_grad",
    "ctc_posteriors",
    "error_rates",
    "explain",
    "forced_align",
    "greedy_decode",
    "sequence_last",
    "sequence_mask",
    "sequence_reverse",
]

_ON_FIRST_USE = {
    "nn": ("nn", "torch"),
    "compat": ("compat", "torch"),
    "accelerate": ("nn", "torch"),
    "Recognizer": ("recognizer", "cli"),
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'ctckit' has no attribute {name!r}")
    home, extra = _ON_FIRST_USE[name]
    with needs_extra(extra, f"ctckit.{name}"):
        module = importlib.import_module(f"ctckit.{home}")
    return module if name == home else getattr(module, name)
