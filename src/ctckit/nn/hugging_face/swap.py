"""Gives one of transformers' transducers a subclass whose `forward` and `generate` run on our kernels.

Methods that were set on the model itself would stay bound to it in the copies that DataParallel makes.
"""

import functools
from typing import Any

from ctckit.nn.hugging_face import generation, training


def take_over(model: Any) -> None:
    """Gives the model our subclass of its class, unless it has that already."""
    if not hasattr(model, "_ctckit_stock_class"):
        stock: Any = type(model)
        model.__class__ = _subclass_of(stock)


def give_back(model: Any) -> None:
    """Gives the model its own class again, if `take_over` has changed it."""
    model.__class__ = vars(type(model)).get("_ctckit_stock_class", type(model))


@functools.cache
def _subclass_of(stock: Any) -> type:
    """Returns our subclass. It has the same name, by which transformers saves a model and looks up facts about it."""

    @functools.wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return training.forward(stock.forward, self, *arguments, **options)

    @functools.wraps(stock.generate)
    def generate(self: Any, *arguments: Any, **options: Any) -> Any:
        return generation.generate(stock.generate, self, *arguments, **options)

    def __reduce_ex__(self: Any, protocol: int) -> tuple:
        return new_model, (stock,), self.__getstate__()

    members = {
        "forward": forward,
        "generate": generate,
        "__reduce_ex__": __reduce_ex__,
        "_ctckit_stock_class": stock,
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
    }
    return type(stock.__name__, (stock,), members)


def new_model(stock: type) -> Any:
    """Returns an empty model of the subclass. Pickles name this function."""
    return object.__new__(_subclass_of(stock))
