"""Turns a Python function into an object file, by quick_pipeline.py or else by Numba's ordinary one.

The quick one leans on Numba's internals, and is tried only on versions that we know. The ordinary one uses public
names alone. It gives the same results, and takes about three times as long to compile.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import llvmlite.binding as llvm
import numba
from numba.extending import typeof_impl

from ctckit.runtime import target

ENTRY = "ctckit_entry"
OLDEST_KNOWN = (0, 61)
NEWEST_KNOWN = (0, 68)
_NUMBA_PREFIX = "_ZN"  # of the functions that Numba has translated


class Pipeline(Protocol):
    """A way to translate Python functions to LLVM."""

    def helper(self, function: Callable[..., object], inline: bool) -> Any:
        """Returns Numba's dispatcher for a function that kernels call."""

    def translate(self, function: Callable[..., object], signature: Any) -> tuple[llvm.ModuleRef, str]:
        """Returns a module with the function and all that it calls, and the name of its C entry there."""


class _Ordinary:
    """The pipeline that uses only Numba's public decorators."""

    def helper(self, function: Callable[..., object], inline: bool) -> Any:
        return numba.njit(function, forceinline=inline, error_model="numpy")

    def translate(self, function: Callable[..., object], signature: Any) -> tuple[llvm.ModuleRef, str]:
        compiled = numba.cfunc(signature, error_model="numpy")(function)
        return llvm.parse_assembly(compiled.inspect_llvm()), compiled.native_name


ORDINARY = _Ordinary()
_in_use: Pipeline = ORDINARY  # compiler.py lets one thread compile at a time


class Helper:
    """A function that kernels can call. Numba sees it as a dispatcher of the pipeline that is in use."""

    def __init__(self, function: Callable[..., object], inline: bool) -> None:
        self.dispatcher_of: Callable[[Any], Any] = functools.cache(lambda pipeline: pipeline.helper(function, inline))

    def __call__(self, *arguments: object) -> Any:
        raise TypeError("a helper of kernels has no code that Python can call")


@typeof_impl.register(Helper)
def _type_of_helper(helper: Helper, _: object) -> Any:
    return numba.typeof(helper.dispatcher_of(_in_use))


def machine_code(function: Callable[..., object], signature: Any) -> bytes:
    """Returns an object file, in which the function is a C function named ENTRY."""
    version = tuple(int(part) for part in numba.__version__.split(".")[:2])
    if OLDEST_KNOWN <= version <= NEWEST_KNOWN:
        # A name that has gone may fail in any way. A fault of the function's own is raised again below.
        with contextlib.suppress(Exception):
            from ctckit.runtime import quick_pipeline

            return _compile(quick_pipeline, function, signature)
    return _compile(ORDINARY, function, signature)


def _compile(pipeline: Pipeline, function: Callable[..., object], signature: Any) -> bytes:
    with _using(pipeline):
        module, entry = pipeline.translate(function, signature)
    machine = target.machine()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.get_function(entry).name = ENTRY
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != ENTRY:
            each.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    for each in module.functions:
        if each.is_declaration and each.name.startswith(_NUMBA_PREFIX):
            raise RuntimeError(f"Numba left {each.name} out of the code of {function.__name__}")
    return machine.emit_object(module)


def provide_symbols(code: bytes) -> None:
    """Has Numba give LLVM the functions of its own that the code refers to. Loading it without them would crash."""
    _start_numba(compiles=False)
    if b"NRT_" in code or not llvm.address_of_symbol("numba_gil_ensure"):
        _start_numba(compiles=True)


@functools.cache
def _start_numba(compiles: bool) -> None:
    """Makes Numba register its functions: most on its first decorator, and the rest when it first compiles."""
    with _using(ORDINARY):
        decorate = numba.cfunc("void()") if compiles else numba.njit
        decorate(lambda: None)


@contextlib.contextmanager
def _using(pipeline: Pipeline) -> Iterator[None]:
    """Chooses the pipeline for a while. It lifts NUMBA_DISABLE_JIT too, since kernels cannot run as Python."""
    global _in_use
    _in_use = pipeline
    was_disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = was_disabled
