"""A plan is all that an operation does on a device, worked out once from types and options, and run in one call."""

import functools
from collections.abc import Callable, Hashable, Mapping

from ctckit.runtime.arrays import Array
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.loop import Instructions
from ctckit.runtime.sizes import Size, as_function
from ctckit.runtime.steps import Steps

MOST_PLANS = 1024
Builder = Callable[..., None]  # takes (steps, job, gpu, *options), where each value of the job is a Size


class Plan:
    def __init__(self, build: Builder, gpu: Gpu | None, options: tuple[Hashable, ...], names: tuple[str, ...]) -> None:
        steps, job = Steps(), {name: Size() for name in names}
        given = [*job.values(), *steps.context]
        if gpu is None:
            build(steps, job, None, *options)
        else:
            with gpu.issuing(steps):
                build(steps, job, gpu, *options)
        self.dtypes = {name: output.dtype for name, output in steps.outputs.items()}
        self.shapes = as_function(given, [output.shape for output in steps.outputs.values()])
        self.instructions = Instructions([*given, *steps.addresses.values(), steps.upload_bytes], steps)


cached_plan = functools.lru_cache(maxsize=MOST_PLANS)(Plan)


def run(
    device: Device, build: Builder, options: tuple[Hashable, ...], job: Mapping[str, int], uploads: bytes = b""
) -> dict[str, Array]:
    """The outputs by name. `options` choose the plan, so whatever changes from batch to batch belongs in `job`."""
    plan, values = cached_plan(build, device.gpu, options, tuple(job)), [*job.values(), *device.context()]
    outputs = list(map(device.empty, plan.shapes(*values), plan.dtypes.values()))
    plan.instructions.run([*values, *map(device.address, outputs), len(uploads)], uploads)
    results = dict(zip(plan.dtypes, outputs))  # noqa: B905 (a keyword doubles its time)
    results.pop("workspace", None)
    return results
