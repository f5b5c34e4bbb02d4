"""Keeps torch.compile out of code that works on the host.

Dynamo rewrites the NumPy calls of every function that a compiled one reaches. Some then fail, and others return copies,
which are freed while a kernel still holds their addresses.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Target = TypeVar("Target", bound=Callable[..., Any])
_this = sys.modules[__name__]


def __getattr__(name: str) -> Callable[..., Any]:
    """Made on first use, as it needs Dynamo, which looks up a module's attribute without tracing this."""
    if name != "call_outside_graph":
        raise AttributeError(name)
    globals()[name] = sys.modules["torch"].compiler.disable(operator.call)
    return globals()[name]


def untraced(target: Target) -> Target:
    """Has a function, or a class's methods that are not private, run as written between two graphs."""
    if inspect.isclass(target):
        for name, member in list(vars(target).items()):
            if inspect.isfunction(member) and (name.endswith("__") or not name.startswith("_")):
                setattr(target, name, untraced(member))
        return cast(Target, target)

    @functools.wraps(target)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            return _this.call_outside_graph(target, *arguments, **keywords)
        return target(*arguments, **keywords)

    return cast(Target, call)
