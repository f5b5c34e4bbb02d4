"""CUDA kernels as launchers see them: a source file, its compile-time constants and one job struct.

Every kernel takes a single `Job` by value, whose fields are all 8 bytes wide. Its declaration is read from the
source, and launchers give the fields by name, so the two sides cannot drift apart.
"""

import abc
import functools
import operator
import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Constants = tuple[tuple[str, object], ...]  # become #defines; never a size that changes with the batch
Matrix = tuple[int, int, bool]  # row-major: its address, its row stride, and whether to read it transposed
WARP = 32


class Program:
    """A `.cu` file. It may include the `.cuh` files in its own folder and in this one."""

    def __init__(self, module_file: str, name: str) -> None:
        self.path = Path(module_file).with_name(name)

    @functools.cached_property
    def source(self) -> str:
        return self.path.read_text(encoding="utf-8")

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        paths = [*Path(__file__).parent.glob("*.cuh"), *self.path.parent.glob("*.cuh")]
        return {path.name: path.read_text(encoding="utf-8") for path in sorted(paths)}

    @functools.cached_property
    def blank_job(self) -> dict[str, int]:
        """Every field, set to 0."""
        declaration = re.search(r"struct Job \{(.*?)\};", "".join([self.source, *self.headers.values()]), re.S)
        assert declaration is not None
        return dict.fromkeys(re.findall(r"(\w+)\s*[,;]", re.sub(r"//.*", "", declaration[1])), 0)

    @functools.cached_property
    def pack(self) -> Callable[[Mapping[str, int]], bytes]:
        fields, layout = operator.itemgetter(*self.blank_job), struct.Struct(f"{len(self.blank_job)}q")
        return lambda job: layout.pack(*fields(job))


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False  # every block is resident at once, or the launch is refused


UPLOAD = Program(__file__, "upload.cu")


class Gpu(abc.ABC):
    """One GPU and the caller's current stream on it."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for

    @abc.abstractmethod
    def launch(self, program: Program, constants: Constants, job: bytes, *launches: Launch) -> None:
        """Queues kernels of one program, in order, on the same job."""

    @abc.abstractmethod
    def clear(self, address: int, size: int) -> None: ...

    @abc.abstractmethod
    def resident_clusters(self, size: int) -> int:
        """How many clusters of `size` blocks run at once, at one block a multiprocessor; 0 if none can."""

    @abc.abstractmethod
    def multiplier(self, dtype: str, allow_tf32: bool) -> Callable[..., None]:
        """A function `(c, a, b, (rows, columns, depth), add=False, wide=False)` that computes `c = a @ b`.

        `add` adds to `c`, and `wide` says that `c` is float32 although the operands are halves.
        """

    def upload(self, address: int, values: Any) -> None:
        """Writes int32 `values`, which travel as kernel arguments."""
        capacity = 128 if values.size <= 128 else 1000
        for start in range(0, values.size, capacity):
            part: np.ndarray = values[start : start + capacity]
            job = struct.pack("2q", address + 4 * start, part.size) + part.tobytes().ljust(4 * capacity)
            self.launch(UPLOAD, (("CAPACITY", capacity),), job, Launch("upload", -(-part.size // WARP), WARP))


def row_reading(classes: int) -> tuple[int, int]:
    """softmax.cuh's GROUP and UNROLL for rows of that length."""
    return (8, 4) if classes <= 32 else (8, 16) if classes <= 128 else (32, 16) if classes <= 512 else (32, 32)


def row_constants(dtype: str, reading: tuple[int, int]) -> Constants:
    """What a program that includes softmax.cuh must define."""
    return ("DTYPE", dtype), ("GROUP", reading[0]), ("UNROLL", reading[1])
