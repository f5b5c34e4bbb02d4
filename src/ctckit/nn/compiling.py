"""Lets torch.compile trace our recurrent layers, and leaves torch's own as they were.

Dynamo turns away every instance of `torch.nn.LSTM` or `GRU`, subclasses too, unless its `allow_rnn` setting is on. The
method that asks is wrapped, and sees the setting on only while it looks at one of ours. Dynamo takes over a second to
import, so that is done whenever it is imported, if it ever is.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_BUILDER = "torch._dynamo.variables.builder"


def refuse_script(module: object) -> NoReturn:
    """Serves as `__prepare_scriptable__`, which `torch.jit.script` calls before it reads any source."""
    name = type(module).__name__
    raise NotImplementedError(f"torch.jit.script cannot compile ctckit's {name}; call ctckit.restore(model) first")


def allow_tracing(ours: type) -> None:
    """Opens Dynamo to the instances of that class, now or when it is imported."""
    if _BUILDER in sys.modules:
        _wrap(sys.modules[_BUILDER], ours)
    else:
        sys.meta_path.insert(0, _ImportHook(ours))


def _wrap(builder: ModuleType, ours: type) -> None:
    """Wraps the method of Dynamo's that looks at a module, so that it allows ours.

    A Dynamo that lacks these private names is left as it is. It then runs our layers between two graphs.
    """
    try:
        stock = builder.VariableBuilder.wrap_module
        config = builder.config
        _ = config.allow_rnn, config.patch  # which must both exist
    except AttributeError:
        return

    def wrap_module(*arguments: object, **keywords: object) -> object:
        if not any(isinstance(each, ours) for each in arguments):
            return stock(*arguments, **keywords)
        with config.patch(allow_rnn=True):
            return stock(*arguments, **keywords)

    builder.VariableBuilder.wrap_module = wrap_module


class _ImportHook:
    """Lets the usual finders and loader import Dynamo's builder, wraps its method, and removes itself."""

    def __init__(self, ours: type) -> None:
        self._ours = ours
        self._loader: Any = None

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _BUILDER:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None:
            self._loader = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _wrap(module, self._ours)
