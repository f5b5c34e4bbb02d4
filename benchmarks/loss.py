"""The CTC loss and its gradient, from logits and through autograd, against log_softmax + F.ctc_loss."""

import functools
import itertools
import statistics

import torch
from torch.nn import functional

import ctckit
from benchmarks import timing
from ctckit.frontends.torch import device_of
from ctckit.runtime.cuda.gpu import UPLOAD, UPLOAD_CONSTANTS
from ctckit.runtime.cuda.program import Launch
from ctckit.runtime.loop import Instructions
from ctckit.runtime.steps import Steps

SHAPES = {  # T, B, C, L
    "warpctc-28": (150, 64, 28, 40),
    "warpctc-5000": (150, 64, 5000, 20),
    "ocr": (128, 256, 100, 30),
    "ocr-cjk": (80, 256, 6625, 25),
    "asr-char": (800, 32, 32, 200),
    "asr-bpe": (400, 32, 1024, 80),
    "long": (4000, 8, 32, 1000),
}
SMALL_SHAPES = {"lines": (170, 12, 40, 35), "words": (100, 50, 110, 20), "few-words": (100, 16, 80, 20)}


def tables(device):
    yield "CTC loss, wall time", (wall_time(name, device) for name in SHAPES)
    yield "CTC loss, lengths that change at every step", (changing(name, device) for name in ("warpctc-28", "asr-bpe"))
    yield "CTC loss on small batches, wall time", (wall_time(name, device) for name in SMALL_SHAPES)
    if device.type == "cpu":
        yield "CTC loss inside a training step", (in_a_step(name, device) for name in SHAPES | SMALL_SHAPES)
    else:
        # The profiler slows every later launch a little, so what it measures comes last.
        yield "CTC loss on a tiny input, host µs", map(host_time, [device])
        yield "CTC loss, what the host costs, wall µs", map(host_costs, [device])
        yield "CTC loss past the memory budget", map(very_long, [device])
        yield "CTC loss, device time and memory", (device_time(name, device) for name in SHAPES)
        yield "CTC loss in other forms, device µs", (other_forms(name, shape, device) for name, shape in SHAPES.items())


def problem(shape, device, dtype=torch.float32, ragged=False):
    frames, sequences, classes, labels = shape
    logits = torch.randn(frames, sequences, classes, device=device).to(dtype).requires_grad_()
    lengths = timing.ragged_lengths(frames, sequences) if ragged else torch.full((sequences,), frames)
    return (
        logits,
        torch.randint(1, classes, (sequences, labels), device=device),
        lengths,
        lengths * labels // frames,
    )


def ours(logits, *rest, **options):
    return torch.autograd.grad(ctckit.ctc_loss(logits, *rest, reduction="sum", **options), logits)[0]


def theirs(logits, *rest):
    return torch.autograd.grad(functional.ctc_loss(logits.log_softmax(-1), *rest, reduction="sum"), logits)[0]


def checked_routes(name, device):
    """Ours and then torch's, and the first two's errors against float64."""
    logits, targets, *lengths = problem((SHAPES | SMALL_SHAPES)[name], device)
    exact = theirs(logits.detach().double().requires_grad_(), targets, *lengths)
    routes = [lambda: ours(logits, targets, *lengths), lambda: theirs(logits, targets, *lengths)]
    errors = [timing.relative_error(route(), exact) for route in routes]
    timing.require(errors[0] <= 5e-6, f"the gradient of {name} is off by {errors[0]:.1e}")
    if device.type == "cuda":
        for_cudnn = [tensor.int().cpu() for tensor in (targets.flatten(), *lengths)]  # what sends torch there
        routes.append(lambda: theirs(logits, *for_cudnn))
    return routes, {"error": errors[0], "torch error": errors[1]}


def wall_time(name, device):
    routes, errors = checked_routes(name, device)
    own, *peers = timing.wall_times(routes, device)
    return {"shape": name, "µs": own, "torch µs": min(peers), "speed ×": min(peers) / own} | errors


def device_time(name, device):
    routes, _ = checked_routes(name, device)
    own, *peers = map(timing.device_time, routes)
    row = {"shape": name, "µs": own, "torch µs": min(peers), "speed ×": min(peers) / own}
    own, *peers = map(timing.peak_megabytes, routes)
    return row | {"MB": own, "torch MB": min(peers), "memory ×": min(peers) / own}


def other_forms(name, shape, device):
    """The floor is two reads and a write of the logits, or T steps of 56 dependent cycles if that is longer."""

    def microseconds(logits, *rest, **options):
        return timing.device_time(lambda: ours(logits, *rest, **options))

    logits, *rest = problem(shape, device)
    megahertz = torch.cuda.get_device_properties(device).clock_rate / 1000
    return {
        "shape": name,
        "floor": max(3 * logits.nbytes / timing.bytes_a_microsecond(device), 56 * shape[0] / megahertz),
        "plain": microseconds(logits, *rest),
        "ragged": microseconds(*problem(shape, device, ragged=True)),
        "odd sizes": microseconds(*problem([size - 1 for size in shape], device)),
        "batch_first": microseconds(
            logits.detach().transpose(0, 1).contiguous().requires_grad_(), *rest, batch_first=True
        ),
        "bfloat16": microseconds(*problem(shape, device, torch.bfloat16)),
    }


def changing(name, device):
    """Shapes of which none comes twice, against each of them again at once."""
    frames, sequences, classes, labels = SHAPES[name]
    shapes = list(itertools.product(range(frames - 15, frames + 1), [sequences], [classes], range(labels - 15, labels)))
    ours(*problem(SHAPES[name], device))
    times = []
    for index in torch.randperm(len(shapes)).tolist():
        warm = problem(SHAPES[name], device)
        new = problem(shapes[index], device)
        times.append([timing.once(lambda each=each: ours(*each), device) for each in (warm, new, new)])
    _, first, again = map(statistics.median, zip(*times, strict=True))
    return {"shape": name, "a new shape µs": first, "the same again µs": again}


def in_a_step(name, device):
    """The loss's own time between a layer and its optimiser, whose operations use all of torch's threads."""
    routes, _ = checked_routes(name, device)
    layer = torch.nn.Linear(256, 256)
    x = torch.randn(2048, 256)
    optimizer = torch.optim.AdamW(layer.parameters())

    def rest_of_the_step():
        layer(x).relu().sum().backward()
        optimizer.step()

    own, peer = timing.wall_times(routes, device, seconds=0.5, before=rest_of_the_step)
    return {"shape": name, "µs": own, "torch µs": peer, "speed ×": peer / own}


def empty_launches(count, device):
    """One native call that launches so many kernels which do nothing."""
    own = device_of(torch.empty(0, device=device))
    steps = Steps()
    job = {"destination": 0, "count": 0}
    with own.gpu.issuing(steps):
        own.gpu.launch(steps, UPLOAD, UPLOAD_CONSTANTS, job, *[Launch("placeholder", 1, 32)] * count)
    instructions = Instructions([*steps.context, steps.upload_bytes, *steps.addresses.values()], steps)
    return functools.partial(instructions.run, instructions.pack(*own.context(), 0, 0), b"")


class Floor(torch.autograd.Function):
    """The least that an operation can do: two allocations and five launches, and then one of each."""

    @staticmethod
    def forward(ctx, logits, launches):
        result = logits.new_empty(())
        saved = logits.new_empty(1024)
        ctx.launch = launches[1]
        launches[0]()
        ctx.save_for_backward(logits, saved)
        return result

    @staticmethod
    def backward(ctx, upstream):
        gradient = torch.empty_like(ctx.saved_tensors[0])
        ctx.launch()
        return gradient, None


def host_time(device):
    """Calls follow one another, and the GPU is not waited for between them."""
    logits, *rest = problem((8, 2, 5, 2), device)
    one = torch.ones((), device=device)
    launches = [empty_launches(count, device) for count in (5, 1)]
    losses = {
        "floor": lambda: Floor.apply(logits, launches),
        "ctc_loss": lambda: ctckit.ctc_loss(logits, *rest),
        "torch": lambda: functional.ctc_loss(logits.log_softmax(-1), *rest),
    }
    routes = [lambda f=f: [torch.autograd.grad(f(), logits, one) for _ in range(20)] for f in losses.values()]
    row = {name: total / 20 for name, total in zip(losses, timing.wall_times(routes, device, 0.6, 12), strict=True)}
    return row | {"ctc_loss over the floor": row["ctc_loss"] / row["floor"]}


def host_costs(device):
    logits, *rest = problem(SHAPES["warpctc-28"], device)
    launches = [empty_launches(count, device) for count in (5, 1)]
    routes = {
        "floor": lambda: torch.autograd.grad(Floor.apply(logits, launches), logits),
        "ctc_loss": lambda: ours(logits, *rest),
        "ctc_loss_and_grad": lambda: ctckit.ctc_loss_and_grad(logits, *rest),
        "torch": lambda: theirs(logits, *rest),
    }
    row = {"shape": "warpctc-28"} | dict(zip(routes, timing.wall_times(list(routes.values()), device), strict=True))
    with torch.autograd.set_multithreading_enabled(False):
        own, peer = timing.wall_times([routes["ctc_loss"], routes["torch"]], device)
    row |= {"ctc_loss, backward on the calling thread": own, "torch, likewise": peer}
    return row | {"ctc_loss as a CUDA graph": timing.wall_times([timing.as_graph(routes["ctc_loss"])], device)[0]}


def very_long(device):
    """No peer fits this in memory, so it is checked against our own float64."""
    logits, *rest = problem((100_000, 1, 32, 20_000), device)
    error = timing.relative_error(ours(logits, *rest), ours(logits.detach().double().requires_grad_(), *rest))
    timing.require(error < 2e-5, f"the long gradient is off by {error:.1e}")
    return {
        "shape": "T = 100,000, L = 20,000",
        "wall ms": timing.wall_times([lambda: ours(logits, *rest)], device)[0] / 1000,
        "MB": timing.peak_megabytes(lambda: ours(logits, *rest)),
        "error": error,
    }
