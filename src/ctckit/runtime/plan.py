"""A plan is all that an operation does on a device, worked out once from types and options, and run in one call."""

import functools
from collections.abc import Callable, Hashable, Mapping

from ctckit.runtime import huge_pages
from ctckit.runtime.arrays import Array
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.loop import Instructions
from ctckit.runtime.sizes import Job, Size, as_python
from ctckit.runtime.steps import Output, Steps

MOST_PLANS = 1024
Builder = Callable[..., None]  # takes (steps, job, gpu, *options), where each value of the job is a Size

# Small calls are bound by the host, and this takes a third of the time of loops over the same names.
_RUN = """
def run(job, uploads=b""):
    {given} = {fields}*context(), len(uploads)
    {sizes}
    {outputs} = {allocations}
    execute(pack({given} {addresses}), uploads)
    return {{{results}}}
"""


class Plan:
    """What `build` writes down for a device. `run(job, uploads)` runs it, and returns the outputs by name.

    `options` choose the plan, so whatever changes from batch to batch belongs in the job.
    """

    def __init__(self, device: Device, build: Builder, *options: Hashable) -> None:
        self.device = device
        self.build = build
        self.options = options
        self.run: Callable[..., dict[str, Array]] = self._first_run
        if device.is_traced:
            self.run = functools.partial(device.record, self)

    def write(self, steps: Steps, job: Job, gpu: Gpu | None) -> None:
        """Writes down the plan's steps, with those that every plan on its device begins and ends with."""
        with gpu.issuing(steps) if gpu else huge_pages.for_outputs(steps):
            self.build(steps, job, gpu, *self.options)

    def _first_run(self, job: Mapping[str, int], uploads: bytes = b"") -> dict[str, Array]:
        """Builds the plan, makes `run` a function for it, and calls that. Later jobs must have the same fields."""
        steps = Steps()
        device = self.device
        fields = {name: Size() for name in job}
        self.write(steps, dict(fields), device.gpu)
        given = [*fields.values(), *steps.context, steps.upload_bytes]
        instructions = Instructions([*given, *steps.addresses.values()], steps)
        scope: dict = {f"new_{name}": device.allocator(output.dtype) for name, output in steps.outputs.items()}
        scope["new_workspace"] = device.workspace_allocator()
        scope |= {"context": device.context, "address_of": device.address_of}
        scope |= {"pack": instructions.pack, "execute": instructions.run}
        exec(_source_of_run(list(fields), given, steps.outputs, device.takes_bare_sizes), scope)
        self.run = scope["run"]
        return self.run(job, uploads)


def _source_of_run(fields: list[str], given: list[Size], outputs: dict[str, Output], takes_bare_sizes: bool) -> str:
    """Fills in `_RUN` for a plan."""
    source = as_python(given, [output.shape for output in outputs.values()])
    allocations = []
    for (name, output), shape in zip(outputs.items(), source.shapes, strict=True):
        axes = len(output.shape)
        # Bare sizes are quicker than a tuple. Every allocator takes a single one.
        if axes == 1 or (axes > 1 and takes_bare_sizes):
            shape = shape.removeprefix("(").removesuffix(")")
        allocations.append(f"new_{name}({shape})")
    return _RUN.format(
        given="".join(f"{name}, " for name in source.names),
        fields="".join(f"job[{name!r}], " for name in fields),
        sizes="; ".join(source.statements),
        outputs=f"[{', '.join(outputs)}]",
        allocations=f"[{', '.join(allocations)}]",
        addresses=", ".join(f"address_of({name})" for name in outputs),
        results=", ".join(f"{name!r}: {name}" for name in outputs if name != "workspace"),
    )


plan_for = functools.lru_cache(maxsize=MOST_PLANS)(Plan)
