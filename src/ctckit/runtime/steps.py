"""What a launcher writes down when a plan is built: results, scratch memory, and calls of native functions."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ctckit.runtime.sizes import ALIGNMENT, LOAD, Int, Job, Size, carve, larger, room_for, round_up, where

UPLOAD_BYTES = 2048  # uploads are read in parts of this size, the last one whole too


class Output(NamedTuple):
    """An array that each run allocates."""

    shape: tuple[Int, ...]
    dtype: str


class Call(NamedTuple):
    """A step that calls a native function."""

    function: Int
    arguments: tuple[Int, ...]
    explain: Callable[[int], str] | None  # says what a status other than 0 means; None if there is no status


class Repeat(NamedTuple):
    """A step that runs other steps a number of times."""

    turns: Int
    turn: Size
    body: "list[Call | Repeat | Evaluate]"


class Evaluate(NamedTuple):
    """A step that works a size out here, and not where it is first used."""

    size: Size


class Steps:
    """The steps of a plan that is being built."""

    def __init__(self) -> None:
        # What each run is told, in the order of `Device.context`, and the uploads that it brings.
        self.stream = Size()
        self.cuda_context = Size()
        self.threads = Size()
        self.team = Size()
        self.openmp = Size()
        self.context = [self.stream, self.cuda_context, self.threads, self.team, self.openmp]
        self.upload_bytes = Size()
        self.uploads = Size()
        self.uploaded: Int = self.uploads  # where kernels find them
        self.outputs: dict[str, Output] = {}
        self.addresses: dict[str, Size] = {}
        self.body: list[Call | Repeat | Evaluate] = []
        self._scratch_in_use: Int = 0

    def allocate(self, outputs: Mapping[str, Output]) -> dict[str, Int]:
        """Returns the addresses of results that each run allocates."""
        self.outputs |= outputs
        return {name: self.addresses.setdefault(name, Size()) for name in outputs}

    def scratch(self, parts: Job) -> dict[str, Int]:
        """Returns the addresses of parts of the workspace, from their sizes in bytes."""
        most = self.outputs["workspace"].shape[0] if "workspace" in self.outputs else 0
        used = self._scratch_in_use
        self._scratch_in_use = self._scratch_in_use + room_for(parts)
        size = self._scratch_in_use if most is used else larger(most, self._scratch_in_use)
        start = self.allocate({"workspace": Output((size,), "uint8")})["workspace"]
        return carve(round_up(start + used, ALIGNMENT), parts)

    @contextlib.contextmanager
    def temporarily(self) -> Iterator[None]:
        """Frees for later steps the scratch memory that is taken inside."""
        before = self._scratch_in_use
        yield
        self._scratch_in_use = before

    def placed(self, job: Job, *names: str) -> dict[str, Int]:
        """Returns the job, with real addresses for those fields, which `Device.place` gave."""
        resolved = dict(job)
        for name in names:
            offset = -1 - job[name]  # undoes `uploaded_at`
            resolved[name] = where(job[name] < 0, self.uploaded + offset, job[name])
        return resolved

    def use_threads(self, threads: Int, team: Int, openmp: Int) -> None:
        """Gives later CPU kernels those threads, as `Device.context` would. A GPU's context says nothing of them."""
        self.threads, self.team, self.openmp = threads, team, openmp  # type: ignore[assignment]

    def call(self, function: Int, *arguments: Int, explain: Callable[[int], str] | None = None) -> None:
        """Calls a native function. After one has failed, only those with no status are still called."""
        self.body.append(Call(function, arguments, explain))

    def now(self, size: Size) -> Size:
        """Returns the size as it is at this step. A block then serves all later steps, whatever writes to it."""
        self.body.append(Evaluate(size))
        return size

    def load(self, address: Int) -> Size:
        """Returns the int64 that is at that address of the host at this step. It cannot size a result or scratch."""
        return self.now(Size(LOAD, address))

    @contextlib.contextmanager
    def repeat(self, count: Int) -> Iterator[Size]:
        """Runs what is written down inside `count` times, and yields the turn's number from 0."""
        outer = self.body
        loop = Repeat(count, Size(), [])
        self.body = loop.body
        yield loop.turn
        self.body = outer
        outer.append(loop)

    def when(self, condition: Int) -> contextlib.AbstractContextManager[Size]:
        """Runs what is written down inside only if `condition` is above 0."""
        return self.repeat(condition > 0)
