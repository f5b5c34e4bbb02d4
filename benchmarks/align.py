"""Forced alignment against torchaudio on a GPU, and ctc-forced-aligner's kernel on the CPU; one utterance a call.

The peer must be installed: `pip install --no-deps ctc-forced-aligner` is enough for the CPU.
"""

import importlib.util
import runpy
import tracemalloc
from pathlib import Path

import torch

import ctckit
from benchmarks import timing

SHAPES = {"asr-char": (800, 32, 32, 200), "long": (20_000, 1, 32, 5000), "one hour": (180_000, 1, 32, 50_000)}


def tables(device):
    if importlib.util.find_spec("torchaudio" if device.type == "cuda" else "ctc_forced_aligner"):
        yield "Forced alignment", (measure(name, device) for name in ("asr-char", "long"))
    yield "Forced alignment of an hour", (hour(device) for _ in range(1))


def problem(name, device):
    frames, sequences, classes, size = SHAPES[name]
    scores = torch.randn(sequences, frames, classes, device=device).log_softmax(2)
    return scores, torch.randint(1, classes, (sequences, size), device=device)


def peer(device):
    if device.type == "cuda":
        from torchaudio.functional import forced_align

        return lambda scores, targets: forced_align(scores, targets)[0]
    folder = Path(importlib.util.find_spec("ctc_forced_aligner").origin).parent  # the package itself needs much more
    kernel = runpy.run_path(str(folder / "ctc_aligner.py"))["align_sequences"]
    return lambda scores, targets: torch.from_numpy(kernel(scores.numpy(), targets.numpy(), 0)[0])


def measure(name, device):
    (scores, targets), align = problem(name, device), peer(device)
    routes = [
        lambda: ctckit.forced_align(scores, targets, batch_first=True).path,
        lambda: torch.cat([align(*each) for each in zip(scores.split(1), targets.split(1), strict=True)]),
    ]
    own, theirs = (scores.gather(2, route()[..., None]).double().sum((1, 2)) for route in routes)
    timing.require(bool(((own >= theirs - 1e-6) & (own < theirs + 1)).all()), f"the paths of {name} differ")
    own, theirs = timing.wall_times(routes, device, seconds=0.5)
    return {"shape": name, "ms": own / 1e3, "peer ms": theirs / 1e3, "peer ×": theirs / own}


def hour(device):
    scores, targets = problem("one hour", device)
    if device.type == "cpu":  # tracemalloc sees NumPy's memory
        scores, targets = scores.numpy(), targets.numpy()

    def align():
        return ctckit.forced_align(scores, targets, batch_first=True)

    timing.require(align().tokens.tolist() == targets.tolist(), "the hour was not aligned")
    (time,) = timing.wall_times([align], device, rounds=1)
    if device.type == "cuda":
        return {"shape": "one hour", "ms": time / 1e3, "peak MB": timing.peak_megabytes(align)}
    tracemalloc.start()
    align()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"shape": "one hour", "ms": time / 1e3, "peak MB": peak / 2**20}
