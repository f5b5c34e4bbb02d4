"""Compiles Python functions to machine code with Numba, keeps the code on disk, and loads it for good.

Numba's own disk cache is not used: it misses edits to a callee in another file, can mix up entries when two
processes compile at once, and raises on import when no folder is writable.
"""

import contextlib
import functools
import gc
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctckit.runtime import cache, numba_pipeline, target

Pointer: TypeAlias = Any  # a compiled function's pointer, which has no Python type
BaseContext: TypeAlias = Any  # these four are Numba's internal classes, which are not imported for a name alone
Context: TypeAlias = Any
DataModelManager: TypeAlias = Any
Signature: TypeAlias = Any
Values = Sequence[ir.Value]
Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value]]
I64 = ir.IntType(64)
_PACKAGE = Path(__file__).parents[1]
_compiling = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child forked halfway through a compilation would inherit LLVM's locks, held for ever.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def stack_slot(builder: ir.IRBuilder, kind: ir.Type, count: int = 1) -> ir.Value:
    """Allocates in the function's first block, so that a loop does not grow the stack."""
    with builder.goto_entry_block():
        return builder.alloca(kind, count)


@contextlib.contextmanager
def counted_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Builds a loop whose body runs `count` times, and yields the turn's number, counted from 0."""
    before = builder.block
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    turn = builder.phi(count.type)
    turn.add_incoming(count.type(0), before)
    builder.cbranch(builder.icmp_signed("<", turn, count), body, after)
    builder.position_at_end(body)
    yield turn
    turn.add_incoming(builder.add(turn, count.type(1), flags=["nsw"]), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def declared(builder: ir.IRBuilder, name: str, kind: ir.FunctionType) -> ir.Function:
    """Returns the module's function of that name, which is declared at its first use."""
    return builder.module.globals.get(name) or ir.Function(builder.module, kind, name)


@intrinsic(prefer_literal=True)
def stack_words(_: Context, count: types.IntegerLiteral) -> Intrinsic:
    """Returns a pointer to that many 64-bit words on the stack."""
    return types.CPointer(types.int64)(count), lambda _, builder, *__: stack_slot(builder, I64, count.literal_value)


@intrinsic
def address_of(_: Context, pointer: types.Type) -> Intrinsic:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(values[0], I64)


@intrinsic(prefer_literal=True)
def call_function(_: Context, function: types.Type, arguments: types.Type, count: types.IntegerLiteral) -> Intrinsic:
    """Calls the C function at one address with the `count` words at another."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values) -> ir.Value:
        words = builder.inttoptr(values[1], I64.as_pointer())
        given = [builder.load(builder.gep(words, [I64(index)])) for index in range(count.literal_value)]
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I64, [I64] * len(given)).as_pointer()), given)

    return types.int64(types.int64, types.int64, count), lower


def _digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def _package_digest() -> str:
    """Returns a digest of all the package's Python, since a constant of any file may end up in a kernel."""
    return _digest_of(sorted(_PACKAGE.rglob("*.py")))


def load(name: str, file: str, make: Callable[[], Callable[..., object]], signature: Signature) -> int:
    """Returns the address of the function that `make` returns, which is called only if the cache lacks it.

    `file` is the function's source. It counts beside the package, since a test's kernel lies outside.
    """
    with _compiling:
        machine = llvm.get_process_triple(), target.CPU_NAME, target.FEATURES
        sources = _package_digest(), _digest_of([Path(file)])
        code = cache.fetch(name, [sources, machine, numba.__version__], lambda: _compile(make(), signature))
        numba_pipeline.provide_symbols(code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = engine.get_function_address(numba_pipeline.ENTRY)
        engine.detach()  # never freed: another thread may be inside the code when the interpreter ends
        return address


def _compile(function: Callable[..., object], signature: Signature) -> bytes:
    was_collecting = gc.isenabled()
    gc.disable()  # Numba makes objects by the million, and each full collection also walks all of torch's
    try:
        return numba_pipeline.machine_code(function, signature)
    finally:
        if was_collecting:
            gc.enable()
