"""CPU kernels, and their launches as steps of a plan.

A kernel is a function `(job, task, worker)`. `job` is a NamedTuple of integers, floats, typed pointers and
other such tuples. Threads draw task numbers from a shared counter, and `worker` numbers the thread, for its
scratch memory. A task's result must not depend on who runs it, and tasks never wait for one another,
except as crew.py lets them.
"""

import functools
import inspect
import itertools
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctckit.runtime import compiler
from ctckit.runtime.arrays import real_dtype
from ctckit.runtime.compiler import I64, BaseContext, Pointer, Signature, Values
from ctckit.runtime.cpu.memory import PointerType, count_up
from ctckit.runtime.cpu.records import RecordsType
from ctckit.runtime.cpu.spawning import spawner
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.numba_pipeline import Helper
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Int, Job, block, larger, smaller, where
from ctckit.runtime.steps import Steps

# The pointer fields of a job. The first two follow the dtype that the kernel is run with.
Scores = Annotated[Pointer, "score"]
Reals = Annotated[Pointer, "real"]
Float32s = Annotated[Pointer, "float32"]
Float64s = Annotated[Pointer, "float64"]
Int32s = Annotated[Pointer, "int32"]
Int64s = Annotated[Pointer, "int64"]
Bytes = Annotated[Pointer, "uint8"]
Hint: TypeAlias = Any  # one of those, int, float, or a NamedTuple of them

inline = functools.partial(Helper, inline=True)
noinline = functools.partial(Helper, inline=False)  # LLVM may still inline it

_NEXT_WORKER, _NEXT_TASK, _WORKERS, _TASKS, _HEADER_WORDS = range(5)
# The least work that pays for a thread: torch's are usually spinning, and our own have to be started.
_NANOSECONDS_A_TEAM_THREAD = 15_000
_NANOSECONDS_A_NEW_THREAD = 60_000


def workers_for(steps: Steps, tasks: Int, nanoseconds: Int) -> Int:
    """Returns how many threads to give a job of about that duration."""
    least_work = where(steps.openmp > 0, _NANOSECONDS_A_TEAM_THREAD, _NANOSECONDS_A_NEW_THREAD)
    usable = smaller(steps.threads, tasks)
    return larger(smaller(usable, nanoseconds // least_work), 1)


def task_elements(steps: Steps, elements: Int) -> Int:
    """Returns how many elements of a result a task gets.

    Threads that fault on the same huge page each clear one, so a large one has tasks of that size.
    """
    return smaller(larger(elements // (3 * steps.threads), 1 << 12), 1 << 20)


def _hints(job_type: Hint) -> dict[str, Hint]:
    return typing.get_type_hints(job_type, include_extras=True)


def _field_names(job_type: Hint, job: Job, outer: str = "") -> list[str]:
    """Lists the fields in order.

    A nested tuple's stand in its place, as `tuple.field` if the job has that, else as `field`.
    """
    names = []
    for field, hint in _hints(job_type).items():
        if hasattr(hint, "_fields"):
            names += _field_names(hint, job, outer=field)
        elif f"{outer}.{field}" in job:
            names.append(f"{outer}.{field}")
        else:
            names.append(field)
    return names


def _numba_type(hint: Hint, dtype: str) -> types.Type:
    """Returns Numba's type for a job or one of its fields, in a kernel that is run with `dtype`."""
    if hint is int:
        return types.int64
    if hint is float:
        return types.float64
    if hasattr(hint, "_fields"):
        fields = [_numba_type(field, dtype) for field in _hints(hint).values()]
        return types.BaseTuple.from_types(fields, hint)
    element = hint.__metadata__[0]
    if not isinstance(element, str):
        return RecordsType(element)
    if element == "score":
        return PointerType(dtype)
    if element == "real":
        return PointerType(real_dtype(dtype))
    return PointerType(element)


def _job_reader(job: types.BaseTuple) -> Callable[[Pointer], object]:
    """Returns an intrinsic that reads a job from a launch's words, in which each field has one after the header."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values) -> ir.Value:
        indices = itertools.count(_HEADER_WORDS)

        def read(field: types.Type) -> ir.Value:
            if isinstance(field, types.BaseTuple):
                return context.make_tuple(builder, field, [read(item) for item in field])
            word = builder.load(builder.gep(values[0], [I64(next(indices))]))
            cast = builder.bitcast if isinstance(field, types.Number) else builder.inttoptr
            return cast(word, context.get_value_type(field))

        return read(job)

    return intrinsic(lambda _, words: (job(words), lower))


class Kernel:
    """Decorates a kernel function, which is then compiled for each dtype that it is launched with."""

    def __init__(self, function: Callable[[Hint, int, int], None]) -> None:
        self._function = function
        self._address = functools.cache(self._load)

    @functools.cached_property
    def _job_type(self) -> Hint:
        """The annotation of the function's first parameter."""
        return next(iter(typing.get_type_hints(self._function).values()))

    def launch(self, steps: Steps, dtype: str, tasks: Int, workers: Int, job: Job) -> None:
        """Writes a step that runs the tasks on `workers` threads at most. `job` has the fields by name."""
        names = _field_names(self._job_type, job)
        assert len(set(names)) == len(names), "a job's fields are given by name, nested ones too"
        workers = smaller(workers, tasks)
        on_team = (workers > 1) * (steps.openmp > 0)
        with steps.when(tasks):
            header = 0, 0, workers, tasks  # at _NEXT_WORKER, _NEXT_TASK, _WORKERS and _TASKS
            words = block(*header, *[job[name] for name in names])
            threads = where(on_team, steps.team, workers)
            run_in_parallel = where(on_team, steps.openmp, spawner())  # both are called as GOMP_parallel is
            steps.call(run_in_parallel, self._address(dtype), words, threads, 0)

    def run(
        self, job: Mapping[str, int], dtype: str = "float32", tasks: int = 1, workers: int = 1, nanoseconds: int = 0
    ) -> None:
        """Runs a plan of this launch alone, on NumPy's memory.

        `workers` is the most that there is scratch memory for.
        """
        counts = {"#tasks": tasks, "#workers": workers, "#nanoseconds": nanoseconds}  # no field can have these names
        plan_for(NUMPY, self._alone, dtype).run({**job, **counts})

    def _alone(self, steps: Steps, job: Job, gpu: None, dtype: str) -> None:
        """Builds the plan of `run`."""
        workers = workers_for(steps, job["#workers"], job["#nanoseconds"])
        self.launch(steps, dtype, job["#tasks"], workers, job)

    def _load(self, dtype: str) -> int:
        """Returns the address of the kernel's machine code for that dtype."""
        name = f"cpu-{self._function.__name__}-{dtype}"
        file = inspect.getfile(self._function)
        return compiler.load(name, file, lambda: self._worker(dtype), types.void(PointerType("int64")))

    def _worker(self, dtype: str) -> Callable[[Pointer], None]:
        """Returns the function that each thread runs, which draws tasks until there are none left."""
        run_task = inline(self._function)
        read_job = _job_reader(_numba_type(self._job_type, dtype))

        def work(words: Pointer) -> None:
            job = read_job(words)
            worker = count_up(words + _NEXT_WORKER)
            while worker < words[_WORKERS]:  # the rest of a team has no scratch memory, and leaves at once
                task = count_up(words + _NEXT_TASK)
                if task >= words[_TASKS]:
                    break
                run_task(job, task, worker)

        return work
