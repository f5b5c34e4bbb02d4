"""CTC and transducer losses, decoding, alignment, LSTM and GRU for speech, OCR and handwriting recognisers.

Each name is imported when it is first used, so importing the package loads nothing else and compiles nothing.
"""

import os
from typing import Any

import lazy_loader

from ctckit.runtime.extras import needs_extra

__version__ = "0.4.0"

_import, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)
_EXTRAS = {  # the extra that each name needs
    "nn": "torch",
    "TransducerDecoder": "torch",
    "accelerate": "torch",
    "patch_torch": "torch",
    "restore": "torch",
    "jax": "jax",
    "Recognizer": "cli",
}

# Packages are left out, and so are the names that need an extra, so that `import *` works without torch.
__all__ = sorted(set(_NAMES) - set(_EXTRAS) - set(os.listdir(__path__[0])))


def __getattr__(name: str) -> Any:
    with needs_extra(_EXTRAS.get(name, "all"), f"ctckit.{name}"):
        return _import(name)


def __dir__() -> list[str]:
    """Lists the names, but for those that need an extra, since `help` fetches each one."""
    return sorted({*globals(), *__all__})
