"""One LSTM layer, its input as wide as its state, against torch's (cuDNN or oneDNN). gru.py uses the same shapes."""

import copy
import os
from unittest import mock

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ctckit
from benchmarks import timing
from ctckit.rnn.cuda.division import CARDS

SHAPES = {  # T, B, H, directions
    "bi-128": (256, 32, 128, 2),
    "bi-256": (256, 32, 256, 2),
    "bi-512": (256, 32, 512, 2),
    "bi-1024": (256, 32, 1024, 2),
    "bi-256-wide": (256, 256, 256, 2),
    "uni-384": (720, 64, 384, 1),
    "uni-768": (1024, 16, 768, 1),
    "one-256": (500, 1, 256, 2),
}
ODD_SHAPES = {
    f"B{b}-H{h}": (256, b, h, 2) for b, h in [(32, 100), (32, 200), (32, 320), (32, 640), (3, 256), (50, 256)]
}
CPU_SHAPES = {f"B{b}-H{h}": (256, b, h, 2) for b, h in [(1, 128), (16, 128), (16, 256), (64, 256)]}
LARGEST_ERROR = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def main_tables(device, kind):
    if device.type == "cpu":
        yield f"{kind}, float32", (on_cpu(*item, device, kind) for item in CPU_SHAPES.items())
    for dtype in LARGEST_ERROR if device.type == "cuda" else ():
        yield f"{kind} training, {str(dtype)[6:]}", (on_gpu(*item, device, dtype, kind) for item in SHAPES.items())


def tables(device):
    yield from main_tables(device, "LSTM")
    if device.type == "cpu":
        yield "LSTM, what lengths cost", map(cost_of_lengths, [device])
        return
    yield (
        "LSTM training at odd sizes, float16",
        (on_gpu(*item, device, torch.float16) for item in ODD_SHAPES.items()),
    )
    yield "LSTM options against our plain layer, float16", (options(*item, device) for item in SHAPES.items())
    yield "LSTM on other cards' plans, float16 graph µs", (other_cards(*item, device) for item in SHAPES.items())


class Pair:
    """The same layer twice, ours first, and the calls that are timed."""

    def __init__(self, shape, device, dtype, kind="LSTM", **options):
        steps, sequences, units, directions = shape
        common = {"bidirectional": directions == 2, "device": device, "dtype": dtype}
        self.theirs = getattr(torch.nn, kind)(units, units, **common)
        self.ours = getattr(ctckit.nn, kind)(units, units, **common, **options)
        self.ours.load_state_dict(self.theirs.state_dict(), strict=False)
        self.x = torch.randn(steps, sequences, units, device=device, dtype=dtype, requires_grad=True)
        self.upstream = torch.randn(steps, sequences, directions * units, device=device, dtype=dtype)
        self.lengths = timing.ragged_lengths(steps, sequences)
        self.training = [lambda: self.train(self.ours), lambda: self.train(self.theirs)]
        self.ragged = [lambda: self.train(self.ours, True), lambda: self.train(self.theirs, True)]

    def train(self, module, ragged=False, x=None):
        x = self.x if x is None else x
        if not ragged:
            output = module(x)[0]
        elif module is self.ours:
            output = module(x, lengths=self.lengths)[0]
        else:
            output = pad_packed_sequence(module(pack_padded_sequence(x, self.lengths, enforce_sorted=False))[0])[0]
        return output.detach(), *torch.autograd.grad(output, [x, *module.parameters()], self.upstream.to(x.dtype))

    def errors(self, name, largest):
        """Against float64: our worst error, and its worst ratio to torch's, over the output and every gradient."""
        double = copy.deepcopy(self.theirs).double()
        x = self.x.detach().double().requires_grad_()
        pairs = []
        for ragged, routes in ((False, self.training), (True, self.ragged)):
            exact = self.train(double, ragged, x)
            pairs += zip(*[map(timing.relative_error, route(), exact) for route in routes], strict=True)
        worst = max(own for own, _ in pairs)
        timing.require(all(own <= largest for own, _ in pairs), f"{name} is off by {worst:.1e}")
        return {"error": worst, "over torch's": max(own / peer for own, peer in pairs)}


def compared(label, functions, device):
    own, peer = timing.wall_times(functions, device, seconds=0.06 if device.type == "cuda" else 1)
    return {f"{label} µs": own, f"torch {label} µs": peer, f"{label} ×": peer / own}


def on_cpu(name, shape, device, kind):
    pair = Pair(shape, device, torch.float32, kind)
    errors = pair.errors(name, 1e-5)
    with torch.no_grad():
        inference = compared("inference", [lambda: pair.ours(pair.x), lambda: pair.theirs(pair.x)], device)
    return (
        {"shape": name}
        | inference
        | compared("training", pair.training, device)
        | compared("ragged", pair.ragged, device)
        | errors
    )


def cost_of_lengths(device):
    pair = Pair((1000, 16, 64, 2), device, torch.float32)
    errors = pair.errors("T1000-B16-H64", 1e-5)
    full, ragged = timing.wall_times([pair.training[0], pair.ragged[0]], device, seconds=2)
    return {"shape": "T1000-B16-H64", "full µs": full, "ragged µs": ragged} | errors


def on_gpu(name, shape, device, dtype, kind="LSTM"):
    pair = Pair(shape, device, dtype, kind)
    errors = pair.errors(name, LARGEST_ERROR[dtype])
    row = {"shape": name} | compared("eager", pair.training, device) | compared("ragged", pair.ragged, device)
    row |= compared("graph", [timing.as_graph(route) for route in pair.training], device)
    return row | dict(zip(("MB", "torch MB"), map(timing.peak_megabytes, pair.training), strict=True)) | errors


def options(name, shape, device):
    variants = {
        "plain": {},
        "peepholes": {"peepholes": True},
        "other activations": {"gate_activation": "hard_sigmoid", "candidate_activation": "relu"},
    }
    pairs = [Pair(shape, device, torch.float16, **settings) for settings in variants.values()]
    times = timing.wall_times([timing.as_graph(pair.training[0]) for pair in pairs], device, seconds=0.03)
    return {"shape": name} | {f"{label} µs": time for label, time in zip(variants, times, strict=True)}


def other_cards(name, shape, device):
    """This card, held to each of the others' instructions, shared memory and number of multiprocessors."""
    pair = Pair(shape, device, torch.float16)
    row = {"shape": name}
    want = pair.training[0]()
    for card in CARDS:
        with mock.patch.dict(os.environ, CTCKIT_PLAN_FOR=card):
            errors = map(timing.relative_error, pair.training[0](), (result.double() for result in want))
            timing.require(all(error < 4e-3 for error in errors), f"{name} differs on {card}'s plan")
            row[card] = timing.wall_times([timing.as_graph(pair.training[0])], device, seconds=0.01)[0]
    return row
