"""A plan is all that an operation does on a device, worked out once from types and options, and run in one call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping

from ctckit.runtime.arrays import Array
from ctckit.runtime.devices import NOTHING_PLACED, Device, Placed
from ctckit.runtime.loop import Instructions
from ctckit.runtime.sizes import Int, Size, as_function, where
from ctckit.runtime.steps import Steps

MOST_PLANS = 1024
Builder = Callable[..., None]  # takes (steps, job, gpu, *options), where each value of the job is a Size


class Plan:
    def __init__(self, device: Device, build: Builder, options: tuple[Hashable, ...], *names: str) -> None:
        """`names` are the job's fields, then an empty one, then those of the placed integers."""
        steps, gpu, split = Steps(), device.gpu, names.index("")
        given = {name: Size() for name in names if name}
        with gpu.issuing(steps) if gpu else contextlib.nullcontext(steps.uploads) as uploaded:
            job: dict[str, Int] = dict(given)
            for name in names[split + 1 :]:
                job[name] = where(job[name] < 0, uploaded - 1 - job[name], job[name])
            build(steps, job, gpu, *options)
        known = [*given.values(), *steps.context, steps.upload_bytes]
        outputs = sorted(steps.outputs, key="workspace".__eq__)
        self.results = [name for name in outputs if name != "workspace"]
        self.allocators = [device.allocator(steps.outputs[name].dtype) for name in outputs]
        self.shapes = as_function(known, [steps.outputs[name].shape for name in outputs])
        self.instructions = Instructions([*known, *map(steps.addresses.__getitem__, outputs)], steps)


cached_plan = functools.lru_cache(maxsize=MOST_PLANS)(Plan)


def run(
    device: Device,
    build: Builder,
    options: tuple[Hashable, ...],
    job: Mapping[str, int],
    placed: Placed = NOTHING_PLACED,
) -> dict[str, Array]:
    """The outputs by name. `options` choose the plan, so whatever changes from batch to batch belongs in `job`."""
    addresses, uploads, _ = placed
    plan = cached_plan(device, build, options, *job, "", *addresses)
    values = [*job.values(), *addresses.values(), *device.context(), len(uploads)]
    outputs = [*map(operator.call, plan.allocators, plan.shapes(*values))]
    values += map(device.address_of, outputs)
    plan.instructions.run(values, uploads)
    return dict(zip(plan.results, outputs))  # noqa: B905 (the workspace comes last, and is dropped)
