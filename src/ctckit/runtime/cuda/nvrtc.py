"""Compiles CUDA programs with NVRTC. No GPU, driver or toolkit is needed."""

import os
from typing import Any

from cuda.bindings import nvrtc

from ctckit.runtime import cache
from ctckit.runtime.cuda.program import Constants, Program

_TEGRAS = 72, 87, 88, 101, 110  # their code runs on no other card


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {nvrtc.nvrtcGetErrorString(result[0])[1].decode()}")
    return result[1:]


def version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


def architecture(capability: int) -> str:
    """Returns what to compile for. A card that NVRTC does not know gets an earlier one's cubin, or else PTX."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    nearest = max(each for each in known if each == capability or (each < capability and each not in _TEGRAS))
    return f"sm_{nearest}" if nearest // 10 == capability // 10 else f"compute_{nearest}"


def _options(program: Program, constants: Constants, capability: int) -> list[str]:
    target = "sm_90a" if program.is_for_hopper else architecture(capability)
    # Multiply-adds are written out, so that a value's bits do not depend on how its loop was unrolled.
    fixed = ["--std=c++17", "--fmad=false", f"--gpu-architecture={target}", "--ptxas-options=-v"]
    return fixed + [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in constants]


def compile_program(program: Program, constants: Constants, capability: int) -> tuple[bytes, str]:
    """Returns what the driver loads, and the log, which gives each kernel's registers and spills."""
    names = [name.encode() for name in program.headers]
    texts = [text.encode() for text in program.headers.values()]
    source = program.source.encode()
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(source, program.path.name.encode(), len(names), texts, names))

    def fetch(part: str) -> bytes:
        # Not `b" " * size`: for an empty log that is the one shared b" ", which NVRTC would overwrite.
        content = bytearray(*_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(handle)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(handle, content))
        return bytes(content)

    try:
        options = [option.encode() for option in _options(program, constants, capability)]
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = fetch("ProgramLog").decode().rstrip("\0")
        if failed:
            raise RuntimeError(f"NVRTC could not compile {program.path.name} for sm_{capability}:\n{log}")
        return fetch("CUBIN" if architecture(capability).startswith("sm") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _cache_entry(program: Program, constants: Constants, capability: int) -> tuple[str, object]:
    ingredients = program.source, program.headers, _options(program, constants, capability), version()
    return f"cuda-{program.path.stem}-sm{capability}", ingredients


def is_stored(program: Program, constants: Constants, capability: int) -> bool:
    path = cache.path_of(*_cache_entry(program, constants, capability))
    return path is not None and os.path.exists(path)


def image(program: Program, constants: Constants, capability: int) -> bytes:
    """Returns what the driver loads, from the cache if it is there."""
    entry = _cache_entry(program, constants, capability)
    return cache.fetch(*entry, lambda: compile_program(program, constants, capability)[0])
