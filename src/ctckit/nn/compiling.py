"""Lets torch.compile trace our recurrent layers, and leaves torch's own as they were.

Dynamo turns away every instance of `torch.nn.LSTM` or `GRU`, subclasses too, unless its `allow_rnn` setting is on. The
method that asks is wrapped, and sees the setting on only while it looks at one of ours. Dynamo takes over a second to
import, so that is done whenever it is imported, if it ever is.
"""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

_BUILDER = "torch._dynamo.variables.builder"


def refuse_script(module: object) -> NoReturn:
    """As `__prepare_scriptable__`, which `torch.jit.script` calls before it reads any source."""
    name = type(module).__name__
    raise NotImplementedError(f"torch.jit.script cannot compile ctckit's {name}; call ctckit.restore(model) first")


def allow_tracing(ours: type) -> None:
    def wrap(builder: ModuleType) -> None:
        stock = builder.VariableBuilder.wrap_module

        def wrap_module(self: object, value: object) -> object:
            with builder.config.patch(allow_rnn=builder.config.allow_rnn or isinstance(value, ours)):
                return stock(self, value)

        builder.VariableBuilder.wrap_module = wrap_module

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            sys.meta_path.remove(Finder)
            wrap(module)

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _BUILDER else None
            if spec is not None and spec.origin is not None:
                spec.loader = Loader(name, spec.origin)
            return spec

    if _BUILDER in sys.modules:
        wrap(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, Finder)
