"""Lets torch.compile trace our LSTM.

Dynamo turns away every instance of `torch.nn.LSTM`, subclasses too, unless its `allow_rnn` setting is on. It takes
over a second to import, so the setting is made whenever that happens, if it ever does.
"""

import functools
import importlib.machinery
import sys
from typing import Any

_SETTINGS = "torch._dynamo.config"


class _SetOnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _SETTINGS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_set(module: Any) -> None:
                execute(module)
                module.allow_rnn = True

            spec.loader.exec_module = execute_and_set
        return spec


@functools.cache
def allow_tracing() -> None:
    settings: Any = sys.modules.get(_SETTINGS)
    if settings is None:
        sys.meta_path.insert(0, _SetOnImport())
    else:
        settings.allow_rnn = True
