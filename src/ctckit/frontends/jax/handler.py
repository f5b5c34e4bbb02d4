"""The function that XLA calls: it finds a registered program, fills in its addresses, and runs the native loop.

It is compiled by Numba, so it needs no C compiler, and it never takes the GIL. XLA's structs are read as 64-bit words,
at the places that xla/ffi/api/c_api.h gives them. abi.py checks those.
"""

import ctypes
import functools
import hashlib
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
_DATA = 3  # of XLA_FFI_Buffer
_EXTENSION_TYPE, _METADATA = 1, 3  # of XLA_FFI_Metadata_Extension
_ASKS_FOR_METADATA = 1  # an extension's type
_SCALAR_VALUE = 1  # of XLA_FFI_Scalar
_LOW_HALF = 0xFFFFFFFF
_INTERNAL_ERROR = 13

# The table holds the loop's address, two messages, XLA's version, and lists of programs by their keys' lowest bits.
_LOOP, _UNKNOWN, _FAILED, _VERSION, _FIRST_LIST = range(5)
_LISTS = 1024
_HAS_STREAMS = 1  # the bit of a key that is set for a GPU's program
_KEY, _ORDINAL, _NEXT, _OPERANDS, _OUTPUTS, _CODE, _WORDS, _FRAME = range(8)  # of a program
_SYMBOL = "ctckit_xla_table"
_table = np.zeros(_FIRST_LIST + _LISTS, np.int64)
_alive: list[object] = []  # XLA may run a program at any time, so none is ever freed
_adding = threading.Lock()
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))


@intrinsic
def _at(_: Context, address: types.Type) -> Intrinsic:
    """Turns an address into a pointer to 64-bit words."""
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
    words[0] = size
    words[1] = 0
    words[2] = first
    words[3] = second
    words[4] = address_of(words)  # the function's one argument
    api = _at(_at(call)[_API])
    result = call_function(api[function], address_of(words) + 32, 1)
    return result, words[3]


@inline
def _error(call: int, message: int) -> int:
    """Returns a new error of XLA's, with the text at that address."""
    error, _ = _ask(call, _CREATE_ERROR, 28, message, _INTERNAL_ERROR)
    return error


@inline
def _describe_handler(extension: int) -> None:
    """Answers XLA's question of what the handler speaks: XLA's own version, with no traits."""
    metadata = _at(_at(extension)[_METADATA])
    metadata[1] = 24  # the size of the version's struct
    metadata[2] = 0  # its extension
    metadata[3] = _the_table()[_VERSION]
    metadata[4] = 0  # the traits


@inline
def _find_program(key: int, ordinal: int) -> int:
    """Returns the address of the program of that key for that device, or null."""
    address = _the_table()[_FIRST_LIST + key % _LISTS]
    while address and not (_at(address)[_KEY] == key and _at(address)[_ORDINAL] == ordinal):
        address = _at(address)[_NEXT]
    return address


@inline
def _data_of(buffers: int, index: int) -> int:
    """Returns the address of the values of one buffer, out of XLA's list of arguments or of results."""
    buffer = _at(buffers)[index]
    return _at(buffer)[_DATA]


@inline
def _run_program(call: int, program_address: int, stream: int) -> int:
    """Runs the native loop on a copy of the program's frame, with this call's addresses. Returns 0 for success."""
    call_frame = _at(call)
    program = _at(program_address)
    frame_address = _malloc(8 * program[_WORDS])
    if not frame_address:
        return 1
    frame = _at(frame_address)
    for index in range(program[_WORDS]):
        frame[index] = program[_FRAME + index]
    frame[0] = stream
    for index in range(program[_OPERANDS]):
        frame[1 + index] = _data_of(call_frame[_ARGUMENTS], index)
    for index in range(program[_OUTPUTS]):
        frame[1 + program[_OPERANDS] + index] = _data_of(call_frame[_RESULTS], index)

    loop_arguments = stack_words(2)
    loop_arguments[0] = program[_CODE]
    loop_arguments[1] = frame_address
    failed = call_function(_the_table()[_LOOP], address_of(loop_arguments), 2)
    _free(frame_address)
    return failed


def _handle(call: int) -> int:
    """Serves one call of XLA's, given the address of its call frame. Returns null, or an error."""
    call_frame = _at(call)
    extension = call_frame[_EXTENSION]
    if extension and _at(extension)[_EXTENSION_TYPE] & _LOW_HALF == _ASKS_FOR_METADATA:
        _describe_handler(extension)
        return 0

    key_attribute = _at(call_frame[_ATTRIBUTES])[0]
    key_address = _at(key_attribute)[_SCALAR_VALUE]
    key = _at(key_address)[0]
    stream = 0
    ordinal = 0
    if key & _HAS_STREAMS:
        error, stream = _ask(call, _GET_STREAM, 32, call_frame[_CONTEXT], 0)
        if error:
            return error
        error, ordinal = _ask(call, _GET_ORDINAL, 28, call_frame[_CONTEXT], 0)
        if error:
            return error

    program = _find_program(key, ordinal & _LOW_HALF)
    if not program:
        return _error(call, _the_table()[_UNKNOWN])
    if _run_program(call, program, stream):
        return _error(call, _the_table()[_FAILED])
    return 0


def _keep(content: bytes) -> int:
    """Returns the address of a copy that is never freed."""
    copy = ctypes.create_string_buffer(content)
    _alive.append(copy)
    return ctypes.addressof(copy)


def _version() -> tuple[int, ...]:
    """Returns the major and minor version of XLA's foreign function interface."""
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
    _table[_VERSION] = minor << 32 | major
    _table[_LOOP] = loop.address()
    _table[_UNKNOWN] = _keep(b"ctckit: this program was compiled in another process; trace it here first")
    _table[_FAILED] = _keep(b"ctckit: out of memory, or a call to the CUDA driver or to cuBLAS failed")
    llvm.add_symbol(_SYMBOL, _table.ctypes.data)
    address = compiler.load("xla", __file__, lambda: _handle, types.int64(types.int64))
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
    name = f"ctckit_{platform}"
    jax.ffi.register_ffi_target(name, capsule, platform=platform.replace("cuda", "CUDA"))
    return name


def key_of(description: str, has_streams: bool) -> int:
    """Returns the key of the program that a text describes. One bit of it tells the handler to ask for a stream."""
    digest = hashlib.sha256(description.encode()).digest()
    key = int.from_bytes(digest[:7]) << 1
    return key | _HAS_STREAMS if has_streams else key


def add(key: int, ordinal: int, operands: int, outputs: int, code: bytes, frame: bytes) -> None:
    """Registers a program for one device. Its frame begins with room for the stream, the operands and the outputs."""
    with _adding:
        slot = _FIRST_LIST + key % _LISTS
        header = np.zeros(_FRAME, np.int64)
        header[_KEY] = key
        header[_ORDINAL] = ordinal
        header[_NEXT] = _table[slot]
        header[_OPERANDS] = operands
        header[_OUTPUTS] = outputs
        header[_CODE] = _keep(code)
        header[_WORDS] = len(frame) // 8
        _table[slot] = _keep(header.tobytes() + frame)
