"""Writes api.md from the signatures and docstrings: `python docs/make_api.py`."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import ctckit

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Loss": "ctc_loss linear_ctc_loss ctc_loss_and_grad ctc_posteriors explain Problem nn.CTCLoss",
    "Transducer losses": "transducer_loss transducer_loss_and_grad joint_transducer_loss nn.TransducerLoss",
    "Decoding a transducer": "TransducerDecoder nn.transducer_streams.TransducerStream",
    "Greedy decoding and sequences": "greedy_decode Tokens sequence_mask sequence_last sequence_reverse",
    "Recurrent layers": "nn.LSTM nn.LSTMCell nn.GRU nn.GRUCell",
    "Recurrent layers in JAX": "jax.lstm jax.gru",
    "Switching a model over": "accelerate restore patch_torch",
    "Beam search": "BeamDecoder beam.BeamStream Hypothesis NgramLM",
    "Alignment": "forced_align Alignment align_text align_segments Segment",
    "Text": "Vocabulary Word error_rates ErrorRates",
    "Recognisers": "Recognizer",
}
INTRODUCTION = """# API reference

Generated from the docstrings by `python docs/make_api.py`. T is frames, B sequences, C classes and L a target's length.
NumPy arrays give NumPy arrays, and tensors give tensors on the same device. Names that are not listed here are private.
"""
PAGES = {"flax": "jax", "optax": "jax"}
MADE_BY_METHODS = {"NgramLM", "Recognizer", "BeamStream", "TransducerStream", "BeamSearchDecoderCTC"}


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def prose(thing):
    """The docstring as Markdown, without its example."""
    text = inspect.cleandoc(thing.__doc__ or "").partition("\nExample:")[0]
    if dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}("):
        return ""
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return (
        re.sub(r"^(Args|Attributes|Returns|Raises):\n *", r"\1:\n\n", text, flags=re.M)
        .replace("\n        ", "\n  ")
        .strip()
    )


def entry(name, thing):
    call = name if name.split(".")[-1] in MADE_BY_METHODS else name + signature(thing)
    parts = [f"### `{name}`", "```text\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```", prose(thing)]
    for member_name, member in vars(thing).items() if inspect.isclass(thing) else ():
        if member_name == "__call__" or not member_name.startswith("_"):
            member = getattr(thing, member_name)
            if isinstance(member, property) or (callable(member) and member_name != "extra_repr"):
                arguments = "" if isinstance(member, property) else signature(member)
                parts.append(f"**`.{member_name}{arguments}`** {prose(member)}".strip())
    return "\n\n".join(filter(None, parts))


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            module, _, last = f"ctckit.{name}".rpartition(".")
            parts.append(entry(name, getattr(importlib.import_module(module), last)))
    for tool in ctckit.compat._TOOLS:
        module = importlib.import_module(f"ctckit.compat.{tool}")
        parts += [f"## `compat.{tool}`", f"See [moving from it]({PAGES.get(tool, f'from-{tool}')}.md)."]
        own = {name: getattr(module, name) for name in module.__all__}
        parts += [
            entry(f"{tool}.{name}", thing) for name, thing in own.items() if getattr(thing, "__name__", "") == name
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
