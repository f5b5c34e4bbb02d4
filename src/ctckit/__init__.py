"""CTC and transducer losses, decoding, alignment, LSTM and GRU for speech, OCR and handwriting recognisers.

Each name is imported when it is first used, so importing the package loads nothing else and compiles nothing.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from ctckit.runtime.extras import needs_extra

if TYPE_CHECKING:
    from ctckit import compat as compat
    from ctckit import jax as jax
    from ctckit import nn as nn
    from ctckit.align import forced_align as forced_align
    from ctckit.align.segments import align_segments as align_segments
    from ctckit.align.text import align_text as align_text
    from ctckit.beam import BeamDecoder as BeamDecoder
    from ctckit.greedy import greedy_decode as greedy_decode
    from ctckit.loss import Problem as Problem
    from ctckit.loss import ctc_loss as ctc_loss
    from ctckit.loss import ctc_loss_and_grad as ctc_loss_and_grad
    from ctckit.loss import ctc_posteriors as ctc_posteriors
    from ctckit.loss import explain as explain
    from ctckit.nn import accelerate as accelerate
    from ctckit.nn import patch_torch as patch_torch
    from ctckit.nn import restore as restore
    from ctckit.recognizer import Recognizer as Recognizer
    from ctckit.sequence import sequence_last as sequence_last
    from ctckit.sequence import sequence_mask as sequence_mask
    from ctckit.sequence import sequence_reverse as sequence_reverse
    from ctckit.text.error_rates import ErrorRates as ErrorRates
    from ctckit.text.error_rates import error_rates as error_rates
    from ctckit.text.ngram import NgramLM as NgramLM
    from ctckit.text.results import Alignment as Alignment
    from ctckit.text.results import Hypothesis as Hypothesis
    from ctckit.text.results import Segment as Segment
    from ctckit.text.results import Tokens as Tokens
    from ctckit.text.results import Word as Word
    from ctckit.text.vocabulary import Vocabulary as Vocabulary
    from ctckit.transducer import joint_transducer_loss as joint_transducer_loss
    from ctckit.transducer import transducer_loss as transducer_loss
    from ctckit.transducer import transducer_loss_and_grad as transducer_loss_and_grad

__version__ = "0.3.0"

_MODULES = {
    "align": ["forced_align"],
    "align.segments": ["align_segments"],
    "align.text": ["align_text"],
    "beam": ["BeamDecoder"],
    "greedy": ["greedy_decode"],
    "loss": ["Problem", "ctc_loss", "ctc_loss_and_grad", "ctc_posteriors", "explain"],
    "nn": ["accelerate", "patch_torch", "restore"],
    "recognizer": ["Recognizer"],
    "sequence": ["sequence_last", "sequence_mask", "sequence_reverse"],
    "text.error_rates": ["ErrorRates", "error_rates"],
    "text.ngram": ["NgramLM"],
    "text.results": ["Alignment", "Hypothesis", "Segment", "Tokens", "Word"],
    "text.vocabulary": ["Vocabulary"],
    "transducer": ["joint_transducer_loss", "transducer_loss", "transducer_loss_and_grad"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
_EXTRAS = {"nn": "torch", "jax": "jax", "recognizer": "cli"}

# The names that need an extra are left out, so that `import *` works without torch.
__all__ = sorted(name for name, module in _HOMES.items() if module not in _EXTRAS)


def __getattr__(name: str) -> Any:
    home = _HOMES.get(name, name)
    if name.startswith("_") or importlib.util.find_spec(f"ctckit.{home}") is None:
        raise AttributeError(f"module 'ctckit' has no attribute {name!r}")
    with needs_extra(_EXTRAS.get(home, "all"), f"ctckit.{name}"):
        module = importlib.import_module(f"ctckit.{home}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
