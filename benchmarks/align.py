"""Forced alignment against torchaudio on a GPU, and ctc-forced-aligner's kernel on the CPU; one utterance a call.

The peer must be installed: `pip install --no-deps ctc-forced-aligner` is enough for the CPU. Segments are compared
with ctc-segmentation's, if that is installed.
"""

import functools
import importlib.util
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import ctckit
from benchmarks import DATA, timing
from tests.align.transcripts import faulty, mistakes

SHAPES = {"asr-char": (800, 32, 32, 200), "long": (20_000, 1, 32, 5000), "one hour": (180_000, 1, 32, 50_000)}
EMISSIONS = DATA / "speech" / "wav2vec2-emissions.npz"


def tables(device):
    if importlib.util.find_spec("torchaudio" if device.type == "cuda" else "ctc_forced_aligner"):
        yield "Forced alignment", (measure(name, device) for name in ("asr-char", "long"))
    yield "Forced alignment of an hour", (hour(device) for _ in range(1))
    if device.type == "cpu" and EMISSIONS.exists():
        yield "Cutting a recording into utterances", segments(device)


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
    scores, targets = problem(name, device)
    align = peer(device)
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
        scores = scores.numpy()
        targets = targets.numpy()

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


def own_segments(scores, texts, tokens):
    found = ctckit.align_segments(scores, texts, ctckit.Vocabulary(tokens))
    return [(each.start, each.end, each.score) for each in found]


def peers_segments(scores, texts, tokens):
    import ctc_segmentation as peer

    # Free blanks between lines are its own way to pass over speech that no line covers.
    settings = peer.CtcSegmentationParameters(char_list=tokens, index_duration=1.0, blank_transition_cost_zero=True)
    ids = [np.array(ctckit.Vocabulary(tokens).encode(text.upper().strip("."))) for text in texts]
    truth, starts = peer.prepare_token_list(settings, ids)
    timings, probabilities, _ = peer.ctc_segmentation(settings, scores, truth)
    return peer.determine_utterance_segments(settings, starts, probabilities, timings, texts)


def segments(device):
    """Lines that are misplaced or misjudged in faulty transcripts. The peer is given its best threshold for each."""
    with np.load(EMISSIONS) as file:
        scores = torch.tensor(file["logits"]).float().log_softmax(1).numpy()
        tokens = file["vocab"].tolist()
        references = file["references"].tolist()
        lengths = file["lengths"].tolist()
    tools = {"ctckit": (own_segments, [-1])}
    if importlib.util.find_spec("ctc_segmentation"):
        tools["ctc-segmentation"] = peers_segments, -np.arange(0.25, 10, 0.25)
    for copies, seeds in ((1, 10), (9, 1)):
        cases = [faulty(references * copies, seed) for seed in range(seeds)]
        joined = np.tile(scores, (copies, 1))
        for name, (find, thresholds) in tools.items():
            routes = [functools.partial(find, joined, [text for text, _ in lines], tokens) for lines in cases]
            wrong = [
                min(
                    mistakes(lines, [own[:2] if own[2] >= least else None for own in found], lengths * copies, 25)
                    for least in thresholds
                )
                for lines, found in zip(cases, (route() for route in routes), strict=True)
            ]
            row = {"case": f"{name}, {len(joined) / 3000:.0f} minutes", "lines": str(sum(map(len, cases)))}
            seconds = timing.wall_times(routes[:1], device, rounds=1)[0] / 1e6
            yield row | {"wrong": str(sum(wrong)), "most in one": str(max(wrong)), "s": seconds}
