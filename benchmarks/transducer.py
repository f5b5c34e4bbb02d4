"""The transducer losses and their gradients, eager, through autograd.

The peer is torchaudio on a GPU. On the CPU it is log_softmax and its backward pass alone.
"""

import torch

import ctckit
from benchmarks import timing

SHAPES = {  # B, T, U, C
    "characters": (32, 150, 40, 28),
    "bpe-1k": (32, 188, 45, 1025),
    "bpe-8k": (8, 188, 45, 8193),
    "long": (32, 400, 80, 1024),
}
RAGGED_SHAPES = {"phones": (19, 333, 101, 71), "bpe-500": (21, 257, 63, 500), "many labels": (5, 301, 300, 257)}
SMALL_SHAPES = {"words": (16, 50, 10, 64), "short": (8, 100, 20, 128), "few": (4, 150, 30, 256)}
DURATIONS = [0, 1, 2, 3, 4]


def tables(device):
    if device.type == "cpu":
        yield "Transducer loss, with a quarter of the sequences", (on_cpu(*item, device) for item in SHAPES.items())
        return
    yield "Transducer loss", (on_gpu(*item, device) for item in SHAPES.items())
    yield "Transducer loss, ragged", (on_gpu(*item, device, ragged=True) for item in RAGGED_SHAPES.items())
    yield "Transducer loss on small batches", (on_gpu(*item, device) for item in SMALL_SHAPES.items())


def labelling(shape, device, ragged=False):
    sequences, frames, labels, classes = shape
    lengths = [
        timing.ragged_lengths(size, sequences) if ragged else torch.full((sequences,), size)
        for size in (frames, labels)
    ]
    return [each.to(device, torch.int32) for each in (torch.randint(1, classes, (sequences, labels)), *lengths)]


def torchaudio_loss(logits, *given):
    from torchaudio.functional import rnnt_loss

    return rnnt_loss(logits, *given, blank=0, reduction="sum")


def float64_gradient(logits, target):
    """Of one sequence, by autograd. Along a column the recurrence is a cumulative sum."""
    logits = logits.detach().double().requires_grad_()
    scores = logits.log_softmax(2)
    arriving = torch.full_like(logits[:, 0, 0], -1e4)
    arriving[0] = 0
    blanks = scores[:, :, 0]
    labels = scores[:, torch.arange(len(target)), target.long()]
    for column, waited in enumerate((blanks.cumsum(0) - blanks).T):
        alpha = waited + (arriving - waited).logcumsumexp(0)
        arriving = alpha + labels[:, column] if column < len(target) else None
    return torch.autograd.grad(-(alpha[-1] + blanks[-1, -1]), logits)[0]


class Routes:
    def __init__(self, name, shape, device, ragged=False):
        self.given = labelling(shape, device, ragged)
        nodes = (*shape[:2], shape[2] + 1)
        self.logits, self.timing = (
            torch.randn(*nodes, size, device=device, requires_grad=True) for size in (shape[3], len(DURATIONS))
        )
        self.exact = float64_gradient(self.logits[0], self.given[0][0])
        self.error = timing.relative_error(self.rnnt()[0], self.exact)
        timing.require(self.error <= 5e-6, f"{name} is off by {self.error:.1e}")

    def rnnt(self):
        return torch.autograd.grad(ctckit.transducer_loss(self.logits, *self.given, 0, "sum"), self.logits)[0]

    def tdt(self):
        options = {"duration_logits": self.timing, "durations": DURATIONS}
        loss = ctckit.transducer_loss(self.logits, *self.given, 0, "sum", **options)
        return torch.autograd.grad(loss, (self.logits, self.timing))

    def torchaudio(self):
        return torch.autograd.grad(torchaudio_loss(self.logits, *self.given), self.logits)[0]


def on_gpu(name, shape, device, ragged=False):
    routes = Routes(name, shape, device, ragged)
    own, tdt, peer = timing.wall_times([routes.rnnt, routes.tdt, routes.torchaudio], device)
    three_passes = 3 * routes.logits.nbytes / timing.bytes_a_microsecond(device)
    megabytes = routes.logits.nbytes / 2**20
    return {
        "shape": name,
        "µs": own,
        "torchaudio µs": peer,
        "speed ×": peer / own,
        "three passes µs": three_passes,
        "TDT µs": tdt,
        "memory over the gradient's": timing.peak_megabytes(routes.rnnt) / megabytes,
        "TDT's": timing.peak_megabytes(routes.tdt) / (megabytes + routes.timing.nbytes / 2**20),
        "error": routes.error,
        "torchaudio error": timing.relative_error(routes.torchaudio()[0], routes.exact),
    }


def on_cpu(name, shape, device):
    routes = Routes(name, (shape[0] // 4, *shape[1:]), device)
    upstream = torch.randn_like(routes.logits)

    def softmax():
        return torch.autograd.grad(routes.logits.log_softmax(3), routes.logits, upstream)

    own, tdt, peer = timing.wall_times([routes.rnnt, routes.tdt, softmax], device, seconds=1)
    row = {"shape": name, "µs": own, "log_softmax µs": peer, "speed ×": peer / own}
    return row | {"TDT µs": tdt, "error": routes.error}
