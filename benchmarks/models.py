"""The LSTM as published models configure it, in eager mode, against torch.nn.LSTM (cuDNN or oneDNN)."""

import contextlib
import copy
import os
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ctckit
from benchmarks import timing


class Model(NamedTuple):
    steps: int
    sequences: int
    inputs: int
    units: int
    layers: int = 1
    bidirectional: bool = False
    projection: int = 0
    peepholes: bool = False  # ours only: torch has none, and so does less work
    ragged: bool = False  # torch packs and unpacks
    kind: str = "LSTM"


MODELS = {
    "crnn": Model(26, 256, 512, 256, 2, True),
    "pp-ocr": Model(80, 128, 288, 48, 2, True),
    "kraken": Model(400, 4, 960, 200, 3, True),
    "pylaia": Model(200, 16, 1280, 256, 3, True),
    "deepspeech": Model(400, 32, 1312, 1024, 2, True),
    "predictor": Model(60, 32, 640, 640),
    "one-step": Model(1, 8, 640, 640, 2),
    "chunk": Model(8, 1, 128, 128, 2),
    "word-lm": Model(35, 20, 1500, 1500, 2),
    "projected": Model(100, 64, 512, 2048, projection=512),
    "basecaller": Model(1000, 512, 384, 384),
    "wide-basecaller": Model(500, 256, 1024, 1024),
    "forecast": Model(96, 1024, 7, 64, 2),
}
TOO_LARGE_FOR_A_CPU = "deepspeech", "basecaller", "wide-basecaller"
VARIANTS = {
    f"{name}, {option}": MODELS[name]._replace(**{option: True})
    for option in ("peepholes", "ragged")
    for name in ("pp-ocr", "pylaia", "predictor")
}
CELLS = {"B32-H256": (32, 256), "B1-H128": (1, 128)}
CELL_STEPS = 20
MOST_STEPS_OF_A_SMALLER_CARD = 100


class Mode(NamedTuple):
    dtype: torch.dtype
    largest_error: float
    float32: str = "ieee"
    card: str = ""


TF32 = Mode(torch.float32, 2e-3, "tf32")
TRUE_FLOAT32 = Mode(torch.float32, 1e-5)
GPU_MODES = {
    "TF32": TF32,
    "float16": Mode(torch.float16, 4e-3),
    "bfloat16": Mode(torch.bfloat16, 3e-2),
    "true float32": TRUE_FLOAT32,
    "as planned for sm_75 in true float32": TRUE_FLOAT32._replace(card="sm_75"),
    "as planned for rtx3060 with TF32": TF32._replace(card="rtx3060"),
    "as planned for rtx4060 with TF32": TF32._replace(card="rtx4060"),
}
CPU_MODES = {"float32": TRUE_FLOAT32, "bfloat16": GPU_MODES["bfloat16"]}


def main_tables(device, kind):
    on_gpu = device.type == "cuda"
    models = [
        (name, each._replace(kind=kind)) for name, each in MODELS.items() if on_gpu or name not in TOO_LARGE_FOR_A_CPU
    ]
    for label, mode in (GPU_MODES if on_gpu else CPU_MODES).items():
        yield f"{kind} in published models, {label}", (layers(*item, device, mode) for item in models)
    yield f"{kind}Cell in a loop of {CELL_STEPS}", (cells(name, *sizes, device, kind) for name, sizes in CELLS.items())


def tables(device):
    yield from main_tables(device, "LSTM")
    mode = TF32 if device.type == "cuda" else TRUE_FLOAT32
    yield "LSTM with peepholes or lengths", (layers(*item, device, mode) for item in VARIANTS.items())


@contextlib.contextmanager
def in_mode(mode):
    flags = torch.backends.cudnn.rnn
    before = flags.fp32_precision
    flags.fp32_precision = mode.float32
    with mock.patch.dict(os.environ, CTCKIT_PLAN_FOR=mode.card):
        yield
    flags.fp32_precision = before


def routes(model, device, dtype):
    """Our module and torch's, x, and a function from a module and an input to the output."""
    options = {"bidirectional": model.bidirectional, "device": device, "dtype": dtype}
    options |= {"proj_size": model.projection} if model.kind == "LSTM" else {}
    theirs = getattr(torch.nn, model.kind)(model.inputs, model.units, model.layers, **options)
    options |= {"peepholes": True} if model.peepholes else {}
    ours = getattr(ctckit.nn, model.kind)(model.inputs, model.units, model.layers, **options)
    ours.load_state_dict(theirs.state_dict(), strict=False)
    lengths = timing.ragged_lengths(model.steps, model.sequences)

    def output(module, x):
        if not model.ragged:
            return module(x)[0]
        if module is ours:
            return module(x, lengths=lengths)[0]
        packed = pack_padded_sequence(x, lengths[: x.shape[1]], enforce_sorted=False)
        return pad_packed_sequence(module(packed)[0])[0]

    return ours, theirs, torch.randn(model[:3], device=device, dtype=dtype, requires_grad=True), output


def layers(name, model, device, mode):
    if mode.card:
        model = model._replace(steps=min(model.steps, MOST_STEPS_OF_A_SMALLER_CARD))
    with in_mode(mode):
        return compared(name, *routes(model, device, mode.dtype), mode.largest_error)


def cells(name, sequences, units, device, kind):
    ours, theirs = (getattr(nn, f"{kind}Cell")(units, units, device=device) for nn in (ctckit.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())

    def output(cell, x):
        state = None
        outputs = []
        for row in x.unbind():
            state = cell(row, state)
            outputs.append(state[0] if kind == "LSTM" else state)
        return torch.stack(outputs)

    x = torch.randn(CELL_STEPS, sequences, units, device=device, requires_grad=True)
    return compared(name, ours, theirs, x, output, TRUE_FLOAT32.largest_error)


def compared(name, ours, theirs, x, output, largest_error):
    """The error is the worse of the output's and x's gradient's, against float64, in the first two sequences."""
    upstream = torch.randn_like(got := output(ours, x))
    want = output(copy.deepcopy(theirs).double(), few := x[:, :2].detach().double().requires_grad_())
    pairs = (got, want), (*torch.autograd.grad(got, x, upstream), *torch.autograd.grad(want, few, upstream[:, :2]))
    error = max(timing.relative_error(own[:, :2].detach(), exact.detach()) for own, exact in pairs)
    timing.require(error <= largest_error, f"{name} is off by {error:.1e}")
    del got, want, pairs

    def train(module):
        wanted = [x, *module.parameters()]
        return lambda: torch.autograd.grad(output(module, x), wanted, upstream)

    def infer(module):
        return torch.no_grad()(lambda: output(module, x))

    row = {"shape": name}
    for label, route in (("training", train), ("inference", infer)):
        own, peer = timing.wall_times([route(ours), route(theirs)], x.device, seconds=0.05 if x.is_cuda else 0.3)
        row |= {f"{label} µs": own, f"torch {label} µs": peer, f"{label} ×": peer / own}
    return row | {"error": error}
