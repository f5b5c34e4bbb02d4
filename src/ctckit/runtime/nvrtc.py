"""Compiles CUDA programs to cubins with NVRTC. No GPU, driver or toolkit is needed."""

from typing import Any

from cuda.bindings import nvrtc

from ctckit.runtime import cache
from ctckit.runtime.cuda import Constants, Program


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {nvrtc.nvrtcGetErrorString(result[0])[1].decode()}")
    return result[1:]


def version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


def _options(constants: Constants, capability: int) -> list[str]:
    # Multiply-adds are written out, so that a value's bits do not depend on how its loop was unrolled.
    fixed = ["--std=c++17", "--fmad=false", f"--gpu-architecture=sm_{capability}", "--ptxas-options=-v"]
    return fixed + [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in constants]


def compile_program(program: Program, constants: Constants, capability: int) -> tuple[bytes, str]:
    """The cubin, and the log, which gives each kernel's registers and spills."""
    names, texts = ([item.encode() for item in items] for items in (program.headers, program.headers.values()))
    source = program.source.encode()
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(source, program.path.name.encode(), len(names), texts, names))
    try:
        options = [option.encode() for option in _options(constants, capability)]
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        # Not `b" " * size`: for an empty log that is the one shared b" ", which NVRTC would overwrite.
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(handle))[0])
        _checked(nvrtc.nvrtcGetProgramLog(handle, log))
        text = log.decode().rstrip("\0")
        if failed:
            raise RuntimeError(f"NVRTC could not compile {program.path.name} for sm_{capability}:\n{text}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(handle))[0])
        _checked(nvrtc.nvrtcGetCUBIN(handle, code))
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def cubin(program: Program, constants: Constants, capability: int) -> bytes:
    ingredients = program.source, program.headers, _options(constants, capability), version()
    name = f"{program.path.parent.name}-{program.path.stem}-sm{capability}"
    return cache.fetch(name, ingredients, lambda: compile_program(program, constants, capability)[0])
