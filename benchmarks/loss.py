"""The CTC loss and its gradient, from logits and through autograd, against log_softmax + F.ctc_loss."""

import time

import torch
from torch.nn import functional

import ctckit
from benchmarks import timing

SHAPES = {  # T, B, C, L
    "warpctc-28": (150, 64, 28, 40),
    "warpctc-5000": (150, 64, 5000, 20),
    "ocr": (128, 256, 100, 30),
    "ocr-cjk": (80, 256, 6625, 25),
    "asr-char": (800, 32, 32, 200),
    "asr-bpe": (400, 32, 1024, 80),
    "long": (4000, 8, 32, 1000),
}


def tables(device):
    yield "CTC loss, wall time", (wall_time(name, device) for name in SHAPES)
    if device.type == "cuda":
        # The profiler slows every later launch a little, so what it measures comes last.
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
    logits, targets, *lengths = problem(SHAPES[name], device)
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


def spin(microseconds):
    end = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < end:
        pass
    return microseconds


class Nothing(torch.autograd.Function):
    """Allocates a loss and a gradient, and computes neither. Each pass can be made to take some time."""

    @staticmethod
    def forward(ctx, logits, microseconds):
        ctx.save_for_backward(logits)
        ctx.microseconds = spin(microseconds)
        return logits.new_empty(())

    @staticmethod
    def backward(ctx, upstream):
        spin(ctx.microseconds)
        return torch.empty_like(ctx.saved_tensors[0]), None


def host_costs(device):
    logits, *rest = problem(SHAPES["warpctc-28"], device)
    routes = {
        "an empty autograd.Function": lambda: torch.autograd.grad(Nothing.apply(logits, 0), logits),
        "the same, busy for 100 µs a pass": lambda: torch.autograd.grad(Nothing.apply(logits, 100), logits),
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
