"""Records what the installed release promises: `python -m tests.release.record tests/release/COMMIT`."""

import dataclasses
import enum
import importlib
import inspect
import io
import json
import pickle
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
import typer

import ctckit
from ctckit.cli.commands import app
from ctckit.compat import torchaudio
from ctckit.compat.pyctcdecode import build_ctcdecoder

SCORES = 3 * np.sin(np.arange(160.0) ** 2).reshape(32, 5)
SENTENCES = ["ab c", "c ab ba", "ba ba c"]


def find(name):
    module, _, last = f"ctckit.{name}".rpartition(".")
    return getattr(importlib.import_module(module), last)


def parameters(function):
    """Name, kind and default of each."""
    every = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in every]


def members(thing):
    """The parameters of each public method, the fields and the properties. What is no function has None."""
    if not inspect.isclass(thing):
        return {"()": parameters(thing)} if callable(thing) else dict.fromkeys(vars(thing))
    own = [name for kind in thing.__mro__ if kind.__module__.startswith("ctckit") for name in vars(kind)]
    names = [name for name in own if name in ("__call__", "__len__", "__contains__") or not name.startswith("_")]
    found = {name: parameters(each) if inspect.isroutine(each := getattr(thing, name)) else None for name in names}
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return {"()": parameters(thing)} | dict.fromkeys(fields) | found


def public_names():
    names = " ".join(runpy.run_path(Path(__file__).parents[2] / "docs" / "make_api.py")["SECTIONS"].values()).split()
    names += [f"nn.{name}" for name in ctckit.nn.__all__]
    for tool in ctckit.compat._TOOLS:
        names += [f"compat.{tool}.{name}" for name in getattr(ctckit.compat, tool).__all__]
    return {name: members(find(name)) for name in sorted(names)}


def commands():
    """Each command's positional arguments in order, and for each flag its default, its choices and how it is used."""

    def use(option):
        return {
            "default": str(option.default),
            "choices": sorted(type(option.default)) if isinstance(option.default, enum.Enum) else [],
            "use": [option.required, option.nargs, option.multiple, getattr(option, "is_flag", False)],
        }

    top = typer.main.get_command(app)
    found = {}
    for name, command in {"": top, **top.commands}.items():
        flags = [each for each in command.params if each.param_type_name == "option"]
        found[name] = {flag: use(each) for each in flags for flag in each.opts + each.secondary_opts}
        found[name] |= {str(at): use(each) for at, each in enumerate(p for p in command.params if p not in flags)}
    return found


def schemas():
    scores = torch.zeros(2, 1, 2)
    for operation in (ctckit.ctc_loss, ctckit.forced_align):  # a first call registers the operators
        operation(scores, [[1]])
    ctckit.greedy_decode(scores), ctckit.sequence_last(scores), ctckit.nn.LSTM(2, 2)(scores)
    every = torch._C._jit_get_all_schemas()
    return {schema.name: str(schema) for schema in sorted(every, key=str) if schema.name.startswith("ctckit::")}


def search_options():
    return {"lm": ctckit.NgramLM.estimate(SENTENCES, 2), "hotwords": {"ba": 3}, "lexicon": ["ab", "ba", "c"]}


class Losses(torch.nn.Module):
    """Calls both kinds of layer and the three losses, so that a program made of it holds their operators."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.joint = ctckit.nn.LSTM(5, 5), ctckit.nn.GRU(5, 5), torch.nn.Linear(5, 5)

    def forward(self, scores):
        x, targets = self.gru(self.lstm(scores[:, None])[0])[0].transpose(0, 1), torch.tensor([[1, 2]])
        losses = [
            ctckit.ctc_loss(x, targets, batch_first=True),
            ctckit.transducer_loss(x[:, :, None] + x[:, None, :3], targets),
            ctckit.joint_transducer_loss(x, x[:, :3], self.joint.weight, self.joint.bias, targets),
        ]
        return torch.stack(losses)


def saved(save, program):
    """The file's content, less the stack traces, which name the folders of whoever recorded it."""
    for node in program.graph.nodes if isinstance(program, torch.export.ExportedProgram) else ():
        node.meta.pop("stack_trace", None)
    save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(result := io.BytesIO(), "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
    return {"kind": save.__module__, "content": result.getvalue()}


def opened(program):
    file = io.BytesIO(program["content"])
    return torch.jit.load(file) if "jit" in program["kind"] else torch.export.load(file).module()


def objects():
    torch.manual_seed(0)
    scores = torch.tensor(SCORES, dtype=torch.float32)
    vocabulary, lm = ctckit.Vocabulary("_|abc"), ctckit.NgramLM.estimate(SENTENCES, 2)
    used = ctckit.BeamDecoder(vocabulary, **search_options())
    stream = used.stream()
    stream.feed(SCORES)
    lstm = ctckit.nn.LSTM(5, 3, 2, bidirectional=True, peepholes=True, state_activation="relu")
    for parameter in lstm.parameters():
        torch.nn.init.uniform_(parameter, -1, 1)
    return {
        "vocabulary": vocabulary,
        "language model": lm,
        "new decoder": ctckit.BeamDecoder(vocabulary, lm=ctckit.NgramLM.estimate(SENTENCES, 3, chars=True)),
        "used decoder": used,
        "stream": stream,
        "pyctcdecode": build_ctcdecoder(["", " ", "a", "b", "c"]),
        "lstm": lstm,
        "accelerated lstm": ctckit.accelerate(torch.nn.LSTM(5, 3, proj_size=2)),
        "cell": ctckit.nn.LSTMCell(5, 3, peepholes=True),
        "loss": ctckit.nn.CTCLoss(4, "sum", merge_repeated=False),
        "accelerated loss": ctckit.accelerate(torch.nn.CTCLoss(4)),
        "gru": ctckit.nn.GRU(5, 3, 2, reverse=True),
        "gru cell": ctckit.nn.GRUCell(5, 3),
        "transducer loss": ctckit.nn.TransducerLoss(4, "sum", fastemit=0.1, delay_penalty=0.01),
        "torchaudio's loss": torchaudio.RNNTLoss(reduction="sum"),
        "torchaudio's decoder": torchaudio.ctc_decoder(None, ["-", "|", "a", "b", "c"], nbest=2),
        "exported program": saved(torch.export.save, torch.export.export(Losses(), (scores,))),
        "traced program": saved(torch.jit.save, torch.jit.trace(Losses(), scores)),
    }


def behaviour(thing):
    """Texts and numbers that depend on all that the object holds."""
    scores = torch.tensor(SCORES, dtype=torch.float32)
    if isinstance(thing, ctckit.Vocabulary):
        return [thing.decode([2, 3, 1, 4]), *thing.encode("c ab")]
    if isinstance(thing, ctckit.NgramLM):
        return [thing.score(text) for text in ("ab c", "c cab")]
    if isinstance(thing, dict):
        return opened(thing)(scores).tolist()
    if isinstance(thing, ctckit.nn.TransducerLoss | torchaudio.RNNTLoss):
        return [thing(scores.view(1, 8, 4, 5), *map(torch.tensor, ([[1, 1, 2]], [8], [3]))).item()]
    if hasattr(thing, "idxs_to_tokens"):
        found = thing(scores.log_softmax(1)[None])[0]
        return [value for each in found for value in ("".join(thing.idxs_to_tokens(each.tokens)), each.score)]
    if isinstance(thing, torch.nn.CTCLoss):
        return [thing(scores, [1, 1, 2]).item()]
    if isinstance(thing, torch.nn.Module):
        return thing(scores)[0][-1].flatten().tolist()
    if hasattr(thing, "decode_beams"):
        return [thing.decode(SCORES)]
    if hasattr(thing, "feed"):
        thing.feed(SCORES)
    found = thing.finish(2) if hasattr(thing, "feed") else thing.decode(SCORES, nbest=2)
    return [value for each in found for value in (each.text, each.score)]


if __name__ == "__main__":
    folder, things = Path(sys.argv[1]), objects()
    folder.mkdir()
    with zipfile.ZipFile(folder / "pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, thing in things.items():
            archive.writestr(name, pickle.dumps(thing))
    surface = {"names": public_names(), "commands": commands(), "schemas": schemas()}
    surface["behaviour"] = {name: behaviour(thing) for name, thing in things.items()}
    for part, entries in surface.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        (folder / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")
