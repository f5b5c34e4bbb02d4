"""CUDA kernels as launchers see them: a source file, its compile-time constants and one job struct.

Every kernel takes a `Job` by value, whose fields are all 8 bytes wide. Its declaration is read from the
source, and launchers give the fields by name, so the two sides cannot drift apart.
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from ctckit.runtime.sizes import Int, Job

Constants = tuple[tuple[str, object], ...]  # become #defines; never a size that changes with the batch
WARP = 32
_PACKAGE = Path(__file__).parents[2]


class Program:
    """A `.cu` file. It names its headers by their paths in the package, or by a key of `chosen`.

    `optional` names the job's fields that only some launches need, with spaces between them. They are else 0.
    """

    def __init__(self, module_file: str, name: str, optional: str = "", **chosen: str) -> None:
        self._optional = optional.split()
        self.path = Path(module_file).with_name(name)
        self._chosen = chosen

    def _read(self, path: Path) -> str:
        text = path.read_text(encoding="utf-8")
        return re.sub(r"^#include (\w+)", lambda match: f'#include "{self._chosen[match[1]]}"', text, flags=re.M)

    @functools.cached_property
    def _text(self) -> str:
        return self._read(self.path)

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """Returns the headers that it includes, directly or not."""
        found = {}
        waiting = [self._text]
        while waiting:
            for name in re.findall(r'^#include "(.+)"', waiting.pop(), re.M):
                if name not in found:
                    found[name] = self._read(_PACKAGE / name)
                    waiting.append(found[name])
        return found

    @property
    def is_for_hopper(self) -> bool:
        """Says whether it needs sm_90a, whose instructions no other card has."""
        return "runtime/cuda/hopper.cuh" in self.headers

    @functools.cached_property
    def fields(self) -> list[str]:
        """Returns the names of the job's fields, in order."""
        code = re.sub(r"//.*", "", "\n".join([self._text, *self.headers.values()]))
        (declaration,) = re.findall(r"struct Job \{(.*?)\};", code, re.S)
        return re.findall(r"(\w+)\s*[,;]", declaration)

    def words_of(self, job: Job, own_fields: Job) -> list[Int]:
        """Returns the value of each field. `job` may hold other things too, but a launch's own fields may not."""
        unknown = [name for name in [*own_fields, *self._optional] if name not in self.fields]
        if unknown:
            raise KeyError(f"the job of {self.path.name} has no field {', '.join(unknown)}")
        values = {**dict.fromkeys(self._optional, 0), **job, **own_fields}
        missing = [name for name in self.fields if name not in values]
        if missing:
            raise KeyError(f"the job of {self.path.name} was given no {', '.join(missing)}")
        return [values[name] for name in self.fields]

    @property
    def source(self) -> str:
        """Returns the text, with the compiler's own check that `fields` is the whole job and each of them a word."""
        sizes = [f"sizeof(Job) == {8 * len(self.fields)}", *(f"sizeof(Job::{name}) == 8" for name in self.fields)]
        return f"{self._text}static_assert({' && '.join(sizes)});\n"


class Launch(NamedTuple):
    """One launch of a kernel, by its name."""

    kernel: str
    blocks: Int  # none is launched if this is 0
    threads: Int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False  # every block is resident at once, or the launch is refused


class RowReading(NamedTuple):
    """How softmax.cuh reads a row of scores."""

    group: int  # the threads that share a row
    unroll: int  # the loads that each has in flight


def row_reading(classes: int) -> RowReading:
    """Returns the quickest way to read rows of that length."""
    if classes <= 32:
        return RowReading(group=8, unroll=4)
    if classes <= 128:
        return RowReading(group=8, unroll=16)
    if classes <= 512:
        return RowReading(group=32, unroll=16)
    return RowReading(group=32, unroll=32)


def row_constants(dtype: str, reading: RowReading) -> Constants:
    """Returns what a program that includes softmax.cuh must define."""
    return ("DTYPE", dtype), ("GROUP", reading.group), ("UNROLL", reading.unroll)
