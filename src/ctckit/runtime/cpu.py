"""Compiles, caches and runs CPU kernels.

A kernel is a function `(job, task, worker)`. `job` is a NamedTuple of integers, typed pointers and
other such tuples. Threads draw task numbers from a shared counter, and `worker` numbers the thread, for its
scratch memory. A task's result must not depend on who runs it, and tasks never wait for one another.

Numba's own disk cache is not used: it misses edits to a callee in another file, can mix up entries when two
processes compile at once, and raises on import when no folder is writable.
"""

import contextlib
import ctypes
import functools
import gc
import hashlib
import inspect
import itertools
import operator
import os
import struct
import threading
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from ctckit.runtime import cache, target, threads
from ctckit.runtime.arrays import real_dtype
from ctckit.runtime.memory import I64, PointerType
from ctckit.runtime.records import RecordsType

# The pointer fields of a job. The first two follow the dtype that the kernel is run with.
Scores = Annotated[Any, "score"]
Reals = Annotated[Any, "real"]
Float32s = Annotated[Any, "float32"]
Float64s = Annotated[Any, "float64"]
Int32s = Annotated[Any, "int32"]
Int64s = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]

_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
    "no_rewrites": True,
}
inline: Callable[[Any], Any] = numba.njit(forceinline=True, **_OPTIONS)
outline: Callable[[Any], Any] = numba.njit(**_OPTIONS)

_NEXT_WORKER, _NEXT_TASK, _TASKS, _HEADER_WORDS = range(4)
_ENTRY = "ctckit_worker"
_compiling = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child forked halfway through a compilation would inherit LLVM's locks, held for ever.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@intrinsic
def _draw(_: Any, block: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), I64(1), "monotonic")

    return types.int64(block, types.int64), lower


def _hints(job_type: Any) -> dict[str, Any]:
    return typing.get_type_hints(job_type, include_extras=True)


def _field_names(job_type: Any) -> list[str]:
    """In order, with those of nested tuples in their place."""
    hints = _hints(job_type).items()
    return [name for field, hint in hints for name in (_field_names(hint) if hasattr(hint, "_fields") else [field])]


def _numba_type(hint: Any, dtype: str) -> Any:
    if hint is int:
        return types.int64
    if hasattr(hint, "_fields"):
        return types.BaseTuple.from_types([_numba_type(field, dtype) for field in _hints(hint).values()], hint)
    element = hint.__metadata__[0]
    if not isinstance(element, str):
        return RecordsType(element)
    return PointerType({"score": dtype, "real": real_dtype(dtype)}.get(element, element))


def _job_reader(job_type: Any, dtype: str) -> Any:
    job = _numba_type(job_type, dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        indices = itertools.count(_HEADER_WORDS)

        def read(field: Any) -> Any:
            if isinstance(field, types.BaseTuple):
                return context.make_tuple(builder, field, [read(item) for item in field])
            word = builder.load(builder.gep(values[0], [ir.IntType(32)(next(indices))]))
            return word if field == types.int64 else builder.inttoptr(word, context.get_value_type(field))

        return read(job)

    return intrinsic(lambda _, block: (job(block), lower))


def _folders_used(function: Any) -> list[Path]:
    """This one, the function's own, and those of the kernel functions that it can reach."""
    files, waiting = {__file__}, [function]
    while waiting:
        reached = waiting.pop()
        if (file := inspect.getfile(reached)) not in files:
            files.add(file)
            waiting += [value.py_func for value in reached.__globals__.values() if isinstance(value, Dispatcher)]
    return sorted({Path(file).parent for file in files})


@functools.cache
def _digest_of_sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Numba makes objects by the million, and each full collection also walks all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel:
    """Decorates a kernel function. What it calls from other modules must be imported by name."""

    def __init__(self, function: Callable[[Any, int, int], None]) -> None:
        self._function = function
        self._job_type = next(iter(typing.get_type_hints(function).values()))
        names = _field_names(self._job_type)
        assert len(set(names)) == len(names), "a job's fields are given by name, nested ones too"
        self._fields, words = operator.itemgetter(*names), _HEADER_WORDS + len(names)
        self._layout = struct.Struct(f"{words}q")
        self._block = ctypes.c_int64 * words
        self._loaded: dict[str, tuple[Any, Any]] = {}

    def run(self, dtype: str, tasks: int, workers: int, job: Mapping[str, int]) -> None:
        if tasks == 0:
            return
        worker, _ = self._loaded.get(dtype) or self._load(dtype)
        block = self._block()
        self._layout.pack_into(block, 0, 0, 0, tasks, *self._fields(job))
        threads.run(worker, block, workers)

    def _load(self, dtype: str) -> tuple[Any, Any]:
        with _compiling:
            if dtype not in self._loaded:
                folders = _folders_used(self._function)
                name = f"{Path(inspect.getfile(self._function)).parent.name}-{self._function.__name__}-{dtype}"
                machine = llvm.get_process_triple(), target.CPU_NAME, target.FEATURES
                ingredients = [*map(_digest_of_sources, folders), machine, numba.__version__]
                code = cache.fetch(name, ingredients, lambda: self._compile(dtype))
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                self._loaded[dtype] = threads.WORKER(engine.get_function_address(_ENTRY)), engine
            return self._loaded[dtype]

    def _compile(self, dtype: str) -> bytes:
        # Inlined by Numba, since LLVM would optimise the whole kernel once on its own and then again in place.
        read_job, run_task = _job_reader(self._job_type, dtype), numba.njit(inline="always", **_OPTIONS)(self._function)

        def work(block: Any) -> None:
            job = read_job(block)
            worker = _draw(block, _NEXT_WORKER)
            while True:
                task = _draw(block, _NEXT_TASK)
                if task >= block[_TASKS]:
                    break
                run_task(job, task, worker)

        with _without_collections():
            options = {name: _OPTIONS[name] for name in ("error_model", "_nrt", "no_rewrites")}
            compiled = numba.cfunc(types.void(PointerType("int64")), **options)(work)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        module.get_function(compiled.native_name).name = _ENTRY
        return target.machine().emit_object(module)
