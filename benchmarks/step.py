"""A whole training step of `ctckit train`'s model, against the same model on torch's LSTM (packed) and CTC."""

import copy

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks import timing
from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.recognizer.models.network import Architecture, Network
from ctckit.recognizer.training.step import TrainingStep

CLASSES = 120
RATE = 1e-3
DECAY = 0.05
SHAPES = {"8 lines of 128 frames": (8, 128), "32 lines of 256 frames": (32, 256)}


class StockNetwork(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.strokes, self.shapes, self.classifier = map(copy.deepcopy, (ours.strokes, ours.shapes, ours.classifier))
        self.lstm = torch.nn.LSTM(ours.lstm.input_size, ours.lstm.hidden_size, bidirectional=True)
        self.lstm.load_state_dict(ours.lstm.state_dict())

    def forward(self, ink, frames):
        x = self.strokes(ink[..., None].permute(0, 3, 1, 2))
        padding = torch.arange(x.shape[2], device=x.device) >= frames.to(x.device)[:, None]
        x = self.shapes(x.masked_fill(padding[:, None, :, None], 0)).permute(2, 0, 3, 1).flatten(2)
        return self.classifier(
            pad_packed_sequence(self.lstm(pack_padded_sequence(x, frames, enforce_sorted=False))[0])[0]
        )


def tables(device):
    yield "Training step", (measure(name, *shape, device) for name, shape in SHAPES.items())


def stock_step(network, ink, frames, targets):
    """Packing needs its lengths on the host, so this step cannot be a CUDA graph."""
    optimizer = torch.optim.AdamW(network.parameters(), RATE, (0.9, 0.98), weight_decay=DECAY, fused=True)

    def step():
        loss = functional.ctc_loss(network(ink, frames).log_softmax(-1), targets, frames, frames // 3)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def measure(name, lines, longest, device):
    network = Network(Architecture(), CLASSES)
    ink = torch.rand(lines, longest * FRAME_COLUMNS, network.architecture.height, device=device)
    frames = timing.ragged_lengths(longest, lines)
    targets = torch.randint(1, CLASSES, (lines, longest // 3))
    rows = [row[: count // 3].tolist() for row, count in zip(targets, frames, strict=True)]
    theirs = stock_step(StockNetwork(network).to(device), ink, frames, targets.to(device))
    step = TrainingStep(network.to(device), DECAY)
    routes = [lambda: step(ink, frames, rows, RATE)[0], theirs]
    for _ in range(3):  # each loss depends on the gradients of the steps before
        timing.require(timing.relative_error(routes[0](), routes[1]()) < 2e-3, f"the losses of {name} differ")
    own, peer = timing.wall_times(routes, device, seconds=0.5 if device.type == "cuda" else 3)
    return {"shape": name, "µs": own, "torch µs": peer, "speed ×": peer / own}
