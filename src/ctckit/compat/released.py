"""Opens the adapters' objects that releases 0.2 and 0.3 pickled."""

import importlib
import math
import sys
import types
from typing import Any

_USUAL_UNKNOWN_OFFSET = -10.0


def name_moved_modules() -> None:
    """Lets pickle find the classes of two modules that have moved. torch is imported only if it looks for one."""
    _name_moved("ctckit.compat.torchaudio_modules", "ctckit.compat.torchaudio.transforms", "RNNTLoss")
    _name_moved("ctckit.compat.torchaudio_decoder", "ctckit.compat.torchaudio.decoder", "CTCDecoder", "CTCHypothesis")


def _name_moved(old_module: str, new_module: str, *classes: str) -> None:
    def find(name: str) -> type:
        if name not in classes:
            raise AttributeError(name)
        return getattr(importlib.import_module(new_module), name)

    sys.modules[old_module] = types.ModuleType(old_module)
    vars(sys.modules[old_module])["__getattr__"] = find


def pyctcdecode_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns today's attributes for those of a pyctcdecode decoder. The first release kept our own weights."""
    old = state["_weights"]
    if not isinstance(old, dict):
        return state
    weights = types.SimpleNamespace(
        alpha=old["lm_weight"],
        beta=old["word_bonus"],
        unk_score_offset=old["unknown_bonus"] / math.log(10) + _USUAL_UNKNOWN_OFFSET,
        score_boundary=old["sentence_marks"],
    )
    return state | {"_weights": weights}
