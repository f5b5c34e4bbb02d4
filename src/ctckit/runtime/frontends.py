"""Finds the front end for a user's array. Front ends build on the operations, which know them only through this."""

import importlib
import sys
from types import ModuleType

import numpy as np

from ctckit.runtime.arrays import Array, is_jax, is_opencl, is_tensor
from ctckit.runtime.devices import NUMPY, Device

_this = sys.modules[__name__]


def __getattr__(framework: str) -> ModuleType:
    """Imports a front end when it is first used.

    torch.compile cannot trace an import by name, but it does look up a module's attribute.
    """
    if framework not in ("torch", "jax"):
        raise AttributeError(framework)
    globals()[framework] = importlib.import_module(f"ctckit.frontends.{framework}")
    return globals()[framework]


def frontend_of(array: object) -> ModuleType | None:
    """Returns the front end for an array, or None.

    NumPy's and pyopencl's arrays need none, as they have no gradients and are never traced.
    """
    if is_tensor(array):
        return _this.torch
    return _this.jax if is_jax(array) else None


def refuse_packed(name: str, value: object) -> None:
    if type(value).__name__ == "PackedSequence":
        advice = "unpack it with pad_packed_sequence"
        raise TypeError(f"{name} is a PackedSequence, which only nn.LSTM and nn.GRU take; {advice}")


def as_array(name: str, value: object, or_opencl: bool = False) -> Array:
    """Returns a framework's array as it is; anything else as a NumPy array that kernels can address."""
    frontend = frontend_of(value)
    if frontend is not None:
        return frontend.dense(name, value)
    if is_opencl(value):
        if not or_opencl:
            raise TypeError(f"{name} is a pyopencl array, which only greedy_decode and the sequence functions take")
        return value
    refuse_packed(name, value)
    if not isinstance(value, np.ndarray | list | tuple):
        raise TypeError(f"{name} must be a NumPy array, a torch tensor or a JAX array, not {type(value).__name__}")
    array = np.asarray(value)
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def device_of(array: Array) -> Device:
    frontend = frontend_of(array)
    if frontend is not None:
        return frontend.device_of(array)
    if is_opencl(array):
        from ctckit.runtime.opencl.device import OpenClDevice

        return OpenClDevice(array)
    return NUMPY
