"""The function that XLA calls: it finds a registered program, fills in its addresses, and runs the native loop.

It is compiled by Numba, so it needs no C compiler, and it never takes the GIL. XLA's structs are read as 64-bit words,
at the places that xla/ffi/api/c_api.h gives them. abi.py checks those.
"""

import ctypes
import functools
import re
import threading

import jax
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctckit.frontends.jax import abi
from ctckit.runtime import compiler, loop
from ctckit.runtime.compiler import (
    I64,
    BaseContext,
    Context,
    Intrinsic,
    Signature,
    Values,
    address_of,
    call_function,
    declared,
    stack_words,
)
from ctckit.runtime.cpu.kernel import inline

_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 9, 14, 20  # of XLA_FFI_CallFrame
_CREATE_ERROR, _GET_STREAM, _GET_ORDINAL = 6, 10, 23  # of XLA_FFI_Api
_DATA = 3
_LOW_HALF = 0xFFFFFFFF
_INTERNAL_ERROR = 13

# The table holds the loop's address, two messages, XLA's version, and lists of programs by their keys' lowest bits.
_LOOP, _UNKNOWN, _FAILED, _VERSION, _FIRST_LIST = range(5)
_LISTS = 1024
_KEY, _ORDINAL, _NEXT, _OPERANDS, _OUTPUTS, _CODE, _WORDS, _FRAME = range(8)  # of a program
_MESSAGES = (
    b"ctckit: this program was compiled in another process; trace it here first",
    b"ctckit: out of memory, or a call to the CUDA driver or to cuBLAS failed",
)
_SYMBOL = "ctckit_xla_table"
_table = np.zeros(_FIRST_LIST + _LISTS, np.int64)
_alive, _adding = list[object](), threading.Lock()  # XLA may run a program at any time, so none is ever freed
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))


@intrinsic
def _at(_: Context, address: types.Type) -> Intrinsic:
    signature = types.CPointer(types.int64)(types.int64)
    return signature, lambda _, builder, __, values: builder.inttoptr(values[0], I64.as_pointer())


@intrinsic
def _the_table(_: Context) -> Intrinsic:
    """Refers to the table by its name, as the machine code is cached for other processes."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        symbol = declared(builder, _SYMBOL, ir.FunctionType(I64, []))
        return builder.bitcast(symbol, I64.as_pointer())

    return types.CPointer(types.int64)(), lower


@inline
def _ask(call: int, function: int, size: int, first: int, second: int) -> tuple[int, int]:
    """Calls XLA with a struct of (size, no extension, first, second). Returns its result, and `second` afterwards."""
    words = stack_words(5)
    words[0], words[1], words[2], words[3], words[4] = size, 0, first, second, address_of(words)
    return call_function(_at(_at(call)[_API])[function], address_of(words) + 32, 1), words[3]


def _handle(call: int) -> int:
    """Returns null, or XLA's error."""
    given = _at(call)
    table = _the_table()
    if given[_EXTENSION] and _at(given[_EXTENSION])[1] & _LOW_HALF == 1:  # XLA asks what we speak: its own, no traits
        metadata = _at(_at(given[_EXTENSION])[3])
        metadata[1], metadata[2], metadata[3], metadata[4] = 24, 0, table[_VERSION], 0
        return 0
    key = _at(_at(_at(given[_ATTRIBUTES])[0])[1])[0]
    stream = 0
    ordinal = 0
    if key & 1:  # a GPU's
        error, stream = _ask(call, _GET_STREAM, 32, given[_CONTEXT], 0)
        if not error:
            error, ordinal = _ask(call, _GET_ORDINAL, 28, given[_CONTEXT], 0)
        if error:
            return error
    found = table[_FIRST_LIST + key % _LISTS]
    while found and not (_at(found)[_KEY] == key and _at(found)[_ORDINAL] == ordinal & _LOW_HALF):
        found = _at(found)[_NEXT]
    if not found:
        return _ask(call, _CREATE_ERROR, 28, table[_UNKNOWN], _INTERNAL_ERROR)[0]
    program = _at(found)
    failed = 1
    address = _malloc(8 * program[_WORDS])
    if address:
        frame = _at(address)
        both = stack_words(2)
        for index in range(program[_WORDS]):
            frame[index] = program[_FRAME + index]
        frame[0] = stream
        for index in range(program[_OPERANDS]):
            frame[1 + index] = _at(_at(given[_ARGUMENTS])[index])[_DATA]
        for index in range(program[_OUTPUTS]):
            frame[1 + program[_OPERANDS] + index] = _at(_at(given[_RESULTS])[index])[_DATA]
        both[0] = program[_CODE]
        both[1] = address
        failed = call_function(table[_LOOP], address_of(both), 2)
        _free(address)
    return _ask(call, _CREATE_ERROR, 28, table[_FAILED], _INTERNAL_ERROR)[0] if failed else 0


def _keep(content: bytes) -> int:
    copy = ctypes.create_string_buffer(content)
    _alive.append(copy)
    return ctypes.addressof(copy)


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJOR|INOR) (\d+)", abi.header())))


@functools.cache
def target(platform: str) -> str:
    """Registers the handler for that platform, and returns the name of its custom call."""
    major, minor = _version()
    changed = abi.changed_structs(abi.header())
    if major != 0 or changed:
        raise NotImplementedError(
            f"JAX {jax.__version__} has version {major}.{minor} of XLA's foreign function interface, which has changed "
            f"{', '.join(changed) or 'its major version'}; upgrade ctckit, or use an earlier JAX"
        )
    # XLA drops old versions after a year, so we claim the one that has just been checked.
    _table[:_FIRST_LIST] = loop.address(), *map(_keep, _MESSAGES), minor << 32 | major
    llvm.add_symbol(_SYMBOL, _table.ctypes.data)
    address = compiler.load("xla", [__file__], lambda: _handle, types.int64(types.int64))
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
    name = f"ctckit_{platform}"
    jax.ffi.register_ffi_target(name, capsule, platform=platform.replace("cuda", "CUDA"))
    return name


def add(key: int, ordinal: int, operands: int, outputs: int, code: bytes, frame: bytes) -> None:
    """The key is odd on a GPU. The frame begins with room for the stream, the operands and the outputs."""
    with _adding:
        slot = _FIRST_LIST + key % _LISTS
        header = key, ordinal, _table[slot], operands, outputs, _keep(code), len(frame) // 8
        _table[slot] = _keep(np.array(header, np.int64).tobytes() + frame)
