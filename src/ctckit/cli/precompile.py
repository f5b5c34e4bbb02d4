"""Fills the kernel cache, by running each operation on a tiny input."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

import ctckit
from ctckit.runtime.arrays import FLOAT_BYTES

_GPU_CLASSES = 32, 128, 512, 1024  # one for each way of reading a row


def warm() -> Iterator[str]:
    """Says what it is about to compile."""
    yield "language models and beam search"
    decoder = ctckit.BeamDecoder("_ ab", lm=ctckit.NgramLM.estimate(["ab ba"], 2), hotwords=["ab"])
    for dtype in ("float32", "float64"):
        decoder.decode(np.zeros((2, 4), dtype))
    ctckit.align_segments(np.zeros((2, 4)), ["a"], decoder.vocabulary)
    if importlib.util.find_spec("torch") is None:
        for dtype in ("float16", "float32", "float64"):
            yield f"{dtype} on the CPU"
            _run_operations(np.zeros((2, 1, 3), dtype))
        return
    import torch

    for index in range(-1, torch.cuda.device_count()):
        for dtype in FLOAT_BYTES:
            place: dict[str, Any] = {"device": "cpu" if index < 0 else f"cuda:{index}", "dtype": getattr(torch, dtype)}
            yield f"{dtype} on {place['device']}"
            for classes in [3] if index < 0 else _GPU_CLASSES:
                _run_operations(torch.zeros(2, 1, classes, **place))
            if index < 0:  # these serve the GRU too; on a GPU a layer's kernels depend on its sizes
                ctckit.nn.LSTM(1, 1, **place)(torch.zeros(2, 1, 1, **place))[0].sum().backward()
                layers: dict[str, Any] = {"embedding": torch.nn.Embedding(1, 1, **place)}
                layers |= {"predictor": torch.nn.LSTM(1, 1, **place), "joint": torch.nn.Linear(1, 1, **place)}
                ctckit.TransducerDecoder(["_"], **layers).tokens(torch.zeros(1, 1, **place))


def _run_operations(scores: Any) -> None:
    ctckit.ctc_loss(scores, [[1]])
    ctckit.ctc_loss_and_grad(scores, [[1]])
    ctckit.transducer_loss_and_grad(scores[None], [[]])
    ctckit.forced_align(scores, [[1]])
    ctckit.greedy_decode(scores)
    ctckit.sequence_mask(scores, [1])
