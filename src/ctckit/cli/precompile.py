"""Fills the kernel cache, by running each operation on a tiny input."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

import ctckit
from ctckit.runtime.arrays import FLOAT_BYTES

_GPU_CLASSES = 32, 128, 512, 1024  # one for each way of reading a row


def warm() -> Iterator[str]:
    """Compiles the kernels. Before each group of them, it yields what they are for."""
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

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for device in ["cpu", *gpus]:
        for dtype in FLOAT_BYTES:
            yield f"{dtype} on {device}"
            place: dict[str, Any] = {"device": device, "dtype": getattr(torch, dtype)}
            if device == "cpu":
                _run_operations(torch.zeros(2, 1, 3, **place))
                _run_layers(place)
            else:  # on a GPU, a layer's kernels depend on its sizes
                for classes in _GPU_CLASSES:
                    _run_operations(torch.zeros(2, 1, classes, **place))


def _run_layers(place: dict[str, Any]) -> None:
    """Runs an LSTM, whose kernels serve the GRU too, and a transducer's search, on that device and in that dtype."""
    import torch

    outputs, _ = ctckit.nn.LSTM(1, 1, **place)(torch.zeros(2, 1, 1, **place))
    outputs.sum().backward()
    decoder = ctckit.TransducerDecoder(
        ["_"],
        embedding=torch.nn.Embedding(1, 1, **place),
        predictor=torch.nn.LSTM(1, 1, **place),
        joint=torch.nn.Linear(1, 1, **place),
    )
    decoder.tokens(torch.zeros(1, 1, **place))


def _run_operations(scores: Any) -> None:
    ctckit.ctc_loss(scores, [[1]])
    ctckit.ctc_loss_and_grad(scores, [[1]])
    ctckit.transducer_loss_and_grad(scores[None], [[]])
    ctckit.forced_align(scores, [[1]])
    ctckit.greedy_decode(scores)
    ctckit.sequence_mask(scores, [1])
