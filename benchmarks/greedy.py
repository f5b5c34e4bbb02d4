"""Greedy decoding of ragged batches, against the same ids from torch operations and from OpenVINO's operator."""

import importlib.util
import sys

import torch

import ctckit
from benchmarks import timing
from benchmarks.loss import SHAPES

NAMES = "asr-char", "asr-bpe", "ocr-cjk"


def tables(device):
    yield "Greedy decoding", (measure(name, device) for name in NAMES)


def problem(name, device):
    frames, sequences, classes, _ = SHAPES[name]
    return torch.randn(frames, sequences, classes, device=device), timing.ragged_lengths(frames, sequences).to(device)


def times(functions, device):
    """Device time on a GPU, and wall time on the CPU."""
    return list(map(timing.device_time, functions)) if device.type == "cuda" else timing.wall_times(functions, device)


def with_torch(scores, lengths):
    winners = scores.argmax(-1)
    frames = len(winners)
    kept = (winners != 0) & (torch.arange(frames, device=scores.device)[:, None] < lengths)
    kept[1:] &= winners[1:] != winners[:-1]
    slots = torch.where(kept, kept.cumsum(0) - 1, frames)
    return winners.new_full((frames + 1, winners.shape[1]), -1).scatter_(0, slots, winners)[:-1].T


def with_openvino(scores, lengths):
    sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then uses a stub that reports nothing
    import openvino
    from openvino import opset6

    inputs = [scores.transpose(0, 1).contiguous().numpy(), lengths.int().numpy()]
    parameters = [opset6.parameter(array.shape, array.dtype) for array in inputs]
    decoder = opset6.ctc_greedy_decoder_seq_len(*parameters, opset6.constant([0], openvino.Type.i32))
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(
        openvino.Model(decoder.outputs(), parameters), "CPU", settings
    ).create_infer_request()
    return lambda: torch.from_numpy(request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def measure(name, device):
    scores, lengths = problem(name, device)
    routes = [lambda: ctckit.greedy_decode(scores, lengths).ids, lambda: with_torch(scores, lengths)]
    if device.type == "cpu" and importlib.util.find_spec("openvino"):
        routes.append(with_openvino(scores, lengths))
    timing.require(all(torch.equal(routes[0](), route().long()) for route in routes[1:]), f"the ids of {name} differ")
    own, peer, *openvino = times(routes, device)
    row = {"shape": name, "µs": own, "torch µs": peer, "torch ×": peer / own}
    if openvino:
        row |= {"OpenVINO µs": openvino[0], "OpenVINO ×": openvino[0] / own}
    moved = int(lengths.sum()) * scores[0, 0].nbytes
    return row | {"% of bandwidth": 100 * moved / own / timing.bytes_a_microsecond(device)}
