"""Writes a trained recogniser as an ONNX model. docs/onnx.md describes its inputs, outputs and metadata."""

import copy
import json
import logging
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor

import ctckit
from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.recognizer.models.model import Model
from ctckit.recognizer.models.network import Network
from ctckit.recognizer.models.storage import describe_input
from ctckit.runtime.files import replacing

OPSET = 18


class _Deployed(torch.nn.Module):
    """The network with its axes as other tools expect them: the batch first, and images upright."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, images: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        frames = torch.div(widths, FRAME_COLUMNS, rounding_mode="trunc")
        return self.network(images.transpose(1, 2), frames).transpose(0, 1), frames


def export(trained: Model, path: Path) -> None:
    """Writes the network to an ONNX file, with its vocabulary and its kind of input as metadata."""
    model = _traced(trained.network, trained.input.height)
    model.producer_name = "ctckit"
    model.producer_version = ctckit.__version__
    logits = model.graph.output[0]
    logits.type.tensor_type.shape.dim[1].dim_param = "frames"
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        del part.metadata_props[:]  # the exporter's stack traces, which name the user's folders

    metadata = {
        "tokens": json.dumps(trained.vocabulary.tokens),
        "blank": str(trained.vocabulary.blank),
        "height": str(trained.input.height),
    }
    for name, value in describe_input(trained.input).items():
        metadata[name] = str(value)
    onnx.helper.set_model_props(model, metadata)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _traced(network: Network, height: int) -> onnx.ModelProto:
    """Returns what torch's exporter makes of the network, for any batch and width."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the optional packages that it did not find
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(network).eval(),
                (torch.zeros(3, height, 64), torch.tensor([64, 32, 48])),
                input_names=["images", "widths"],
                output_names=["logits", "lengths"],
                dynamic_shapes=({0: "batch", 2: "width"}, {0: "batch"}),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto
