"""A plan is all that an operation does on a device, worked out once from types and options, and run in one call."""

import functools
from collections.abc import Callable, Hashable, Mapping

from ctckit.runtime import huge_pages
from ctckit.runtime.arrays import Array
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.loop import Instructions
from ctckit.runtime.sizes import Job, Size, as_python
from ctckit.runtime.steps import Steps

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
    """`options` choose the plan, so whatever changes from batch to batch belongs in the job."""

    def __init__(self, device: Device, build: Builder, *options: Hashable) -> None:
        self.device = device
        self.build = build
        self.options = options
        self.run: Callable[..., dict[str, Array]] = self._first_run
        if device.is_traced:
            self.run = functools.partial(device.record, self)

    def write(self, steps: Steps, job: Job, gpu: Gpu | None) -> None:
        with gpu.issuing(steps) if gpu else huge_pages.for_outputs(steps):
            self.build(steps, job, gpu, *self.options)

    def _first_run(self, job: Mapping[str, int], uploads: bytes = b"") -> dict[str, Array]:
        """Allocates the outputs, runs the steps, and returns the outputs by name. Later jobs have the same fields."""
        steps = Steps()
        device = self.device
        fields = {name: Size() for name in job}
        self.write(steps, dict(fields), device.gpu)
        given = [*fields.values(), *steps.context, steps.upload_bytes]
        instructions = Instructions([*given, *steps.addresses.values()], steps)
        names, lines, shapes = as_python(given, [output.shape for output in steps.outputs.values()])
        # torch allocates from a number in two thirds of the time that it takes from a tuple.
        ranks = [len(output.shape) for output in steps.outputs.values()]
        shapes = [shape.strip("(, )") if rank == 1 else shape for shape, rank in zip(shapes, ranks, strict=True)]
        source = _RUN.format(
            given="".join(f"{name}, " for name in names),
            fields="".join(f"job[{name!r}], " for name in fields),
            sizes="; ".join(lines),
            outputs=f"[{', '.join(steps.outputs)}]",
            allocations=f"[{', '.join(map('new_{}({})'.format, steps.outputs, shapes))}]",
            addresses=", ".join(f"address_of({name})" for name in steps.outputs),
            results=", ".join(f"{name!r}: {name}" for name in steps.outputs if name != "workspace"),
        )
        scope: dict = {f"new_{name}": device.allocator(output.dtype) for name, output in steps.outputs.items()}
        scope |= {
            "new_workspace": device.workspace_allocator(),
            "context": device.context,
            "address_of": device.address_of,
        }
        scope = scope | {"pack": instructions.pack, "execute": instructions.run}
        exec(source, scope)
        self.run = scope["run"]
        return self.run(job, uploads)


plan_for = functools.lru_cache(maxsize=MOST_PLANS)(Plan)
