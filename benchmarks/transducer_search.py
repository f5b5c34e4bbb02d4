"""Greedy decoding of a transducer: the real predictor and joint of Parakeet TDT v3, on real utterances.

The peer is label looping (Bataev et al., 2024), which is NeMo's search, in torch's operations. On a GPU its two loop
bodies are CUDA graphs, replayed in the order that a first run needed, so the host tests nothing.
"""

import copy
import functools
from typing import NamedTuple

import torch
from torch import nn

import ctckit
from benchmarks import parakeet, timing

DURATIONS = 0, 1, 2, 3, 4
MAX_SYMBOLS = 10
RNNT_CLASSES = 1025


class Model(NamedTuple):
    modules: nn.ModuleDict
    durations: tuple
    tokens: list

    @property
    def blank(self):
        return self.modules.embedding.num_embeddings - 1

    def decoder(self, **options):
        options |= {"activation": "relu", "durations": self.durations or None}
        return ctckit.TransducerDecoder(ctckit.Vocabulary(self.tokens, blank=self.blank), **self.modules, **options)


def tables(device):
    if device.type == "cpu":
        yield "Greedy TDT, float32", (measure(tdt, size, device, torch.float32) for size in (1, 16))
        return
    kinds = ("TDT, bfloat16", tdt, torch.bfloat16), ("TDT, float32", tdt, torch.float32)
    for title, model, dtype in (*kinds, (f"RNN-T of {RNNT_CLASSES:,} classes, bfloat16", rnnt, torch.bfloat16)):
        yield f"Greedy {title}", (measure(model, size, device, dtype) for size in (1, 32, 256))
    yield "Greedy TDT, the floor of a label", (floor(layers, device) for layers in (1, 2, 3))


@functools.cache
def tdt():
    return Model(parakeet.modules(), DURATIONS, parakeet.tokens())


@functools.cache
def rnnt():
    """Keeps the classes that these utterances use and then the lowest others, and drops the durations."""
    used = {label for row in tdt().decoder().tokens(parakeet.frames()).tolist() for label in row}
    others = [label for label in range(tdt().blank) if label not in used]
    kept = torch.tensor([*[*used, *others][: RNNT_CLASSES - 1], tdt().blank])
    modules = copy.deepcopy(tdt().modules)
    modules.embedding = nn.Embedding.from_pretrained(modules.embedding.weight[kept])
    joint = nn.Linear(modules.joint.in_features, RNNT_CLASSES)
    joint.load_state_dict({name: values[kept] for name, values in modules.joint.state_dict().items()})
    modules.joint = joint
    return Model(modules, (), [tdt().tokens[label] for label in kept])


def batch_of(size, device, dtype):
    """The longest utterance, and then all of them in turn."""
    utterances = parakeet.frames()
    chosen = [max(utterances, key=len), *utterances * size][:size]
    lengths = torch.tensor([len(each) for each in chosen], device=device)
    return nn.utils.rnn.pad_sequence(chosen, batch_first=True).to(device, dtype), lengths


class LabelLooping:
    """Every sequence looks for its next label, and then the predictor takes one step for them all."""

    def __init__(self, model, encoded, lengths):
        self.model = model
        self.encoded = encoded
        self.lengths = lengths
        sequences, frames, width = encoded.shape
        self.rows = torch.arange(sequences, device=encoded.device)
        self.frame, self.count, self.label, self.duration, self.on_frame = lengths.new_zeros(5, sequences)
        self.ids = lengths.new_zeros(sequences, MAX_SYMBOLS * frames + 1)
        self.is_looking = lengths.new_zeros(sequences, dtype=torch.bool)
        self.predicted = encoded.new_zeros(sequences, width)
        predictor = model.modules.predictor
        self.state = tuple(encoded.new_zeros(2, predictor.num_layers, sequences, predictor.hidden_size))
        self.bodies = {"advance": self.advance, "look": self.look}
        if encoded.is_cuda:
            self.bodies = {name: timing.as_graph(body) for name, body in self.bodies.items()}

    def advance(self):
        has_label = self.label != self.model.blank
        self.ids.scatter_(1, self.count[:, None], self.label[:, None])
        self.count += has_label
        self.on_frame += 1
        move = torch.maximum(self.duration, self.on_frame // MAX_SYMBOLS) * has_label
        self.frame += move
        self.on_frame *= move == 0

        modules = self.model.modules
        output, state = modules.predictor(modules.embedding(self.label[None]), self.state)
        for old, new in zip(self.state, state, strict=True):
            old.copy_(new)
        self.predicted.copy_(modules.projection(output[0]))
        self.label.fill_(self.model.blank)
        torch.lt(self.frame, self.lengths, out=self.is_looking)
        self.look()

    def look(self):
        frames = self.encoded[self.rows, self.frame.clamp(max=self.encoded.shape[1] - 1)]
        logits = self.model.modules.joint((frames + self.predicted).relu())
        classes = self.model.blank + 1
        torch.where(self.is_looking, logits[:, :classes].argmax(1), self.label, out=self.label)
        if self.model.durations:  # each of which is its own index
            torch.where(self.is_looking, logits[:, classes:].argmax(1), self.duration, out=self.duration)
        self.is_looking &= self.label == self.model.blank
        self.frame += self.duration.clamp(min=1) * self.is_looking if self.model.durations else self.is_looking
        self.on_frame *= ~self.is_looking
        self.is_looking &= self.frame < self.lengths

    def reset(self):
        for each in (self.frame, self.count, self.duration, *self.state):
            each.zero_()
        self.label.fill_(self.model.blank)
        self.on_frame.fill_(-1)  # the start label does not count

    def search(self):
        """Returns each sequence's labels, and notes which bodies that took."""
        self.reset()
        self.order = []
        while not self.order or (self.label != self.model.blank).any():
            self.bodies["advance"]()
            self.order.append("advance")
            while self.is_looking.any():
                self.bodies["look"]()
                self.order.append("look")
        return [row[:count] for row, count in zip(self.ids.tolist(), self.count.tolist(), strict=True)]

    def replay(self):
        self.reset()
        for name in self.order:
            self.bodies[name]()


def errors(found, wanted):
    """The share of labels that are wrong, missing or extra."""
    return ctckit.error_rates(*[[" ".join(map(str, row)) for row in rows] for rows in (wanted, found)]).wer


@torch.no_grad()
def measure(make_model, size, device, dtype):
    exact = make_model()._replace(modules=copy.deepcopy(make_model().modules).to(device))
    model = exact._replace(modules=copy.deepcopy(exact.modules).to(dtype))
    model.modules.predictor.flatten_parameters()
    encoded, lengths = batch_of(size, device, dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = LabelLooping(exact, *batch_of(size, device, torch.float32)).search()
    decoder = model.decoder()
    peer = LabelLooping(model, encoded, lengths)
    own_errors = errors(decoder.tokens(encoded, lengths).tolist(), wanted)
    peer_errors = errors(peer.search(), wanted)
    timing.require(own_errors <= (0 if dtype == torch.float32 else 0.05), f"{own_errors:.1%} of the labels differ")

    seconds = 0.3 if device.type == "cuda" else 4
    own, peers = timing.wall_times([lambda: decoder.tokens(encoded, lengths), peer.replay], device, seconds)
    row = {"sequences": str(size), "ms": own / 1e3, "label looping ms": peers / 1e3, "label looping ×": peers / own}
    row["µs a label of the longest"] = own / max(map(len, wanted))
    return row | {"% of labels unlike float32's": 100 * own_errors, "the peer's": 100 * peer_errors}


@torch.no_grad()
def floor(layers, device, labels=2000):
    """A network so small that a label takes only its exchanges. It writes one on every frame."""
    parts = {"embedding": nn.Embedding(11, 16), "predictor": nn.LSTM(16, 16, layers), "projection": nn.Linear(16, 16)}
    modules = nn.ModuleDict(parts | {"joint": nn.Linear(16, 11 + len(DURATIONS))}).to(device, torch.bfloat16)
    modules.joint.bias[10] = -100
    modules.joint.bias[12] = 100
    decoder = Model(modules, DURATIONS, [*"abcdefghij_"]).decoder()
    encoded = torch.randn(labels, 16, device=device).bfloat16()
    timing.require(decoder.tokens(encoded).lengths == labels, "a frame has no label")
    (took,) = timing.wall_times([lambda: decoder.tokens(encoded)], device)
    exchanges = layers + 3
    return {"layers": str(layers), "exchanges": str(exchanges), "µs a label": took / labels}
