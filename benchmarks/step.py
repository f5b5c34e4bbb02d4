"""A whole training step of `ctckit train`'s model, against the same model on torch's LSTM (packed) and CTC."""

import copy

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ctckit
from benchmarks import timing
from ctckit.recognizer.images import FRAME_COLUMNS
from ctckit.recognizer.network import Architecture, Network

CLASSES = 120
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


def training_step(network, loss_function, ink, targets, frames):
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def step():
        loss = loss_function(network(ink, frames), targets, frames, frames // 3)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def measure(name, lines, frames, device):
    ours = Network(Architecture(), CLASSES)
    stock = StockNetwork(ours).to(device)
    batch = (
        torch.rand(lines, frames * FRAME_COLUMNS, ours.architecture.height, device=device),
        torch.randint(1, CLASSES, (lines, frames // 3), device=device),
        timing.ragged_lengths(frames, lines),
    )
    routes = [
        training_step(ours.to(device), ctckit.ctc_loss, *batch),
        training_step(stock, lambda logits, *rest: functional.ctc_loss(logits.log_softmax(-1), *rest), *batch),
    ]
    for _ in range(2):  # the second loss depends on the first step's gradients
        timing.require(timing.relative_error(routes[0](), routes[1]()) < 2e-3, f"the losses of {name} differ")
    own, peer = timing.wall_times(routes, device, seconds=0.5 if device.type == "cuda" else 3)
    return {"shape": name, "µs": own, "torch µs": peer, "torch ×": peer / own}
