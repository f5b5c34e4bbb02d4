"""The joint loss against the loss of the whole network's logits."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from ctckit import joint_transducer_loss, transducer_loss
from ctckit.frontends.torch import joint
from tests.helpers import relative_error
from tests.transducer.cases import each_kind, ragged

CLASSES, UNITS = 5, 6


def network(on, durations, dtype=torch.float64):
    rows = CLASSES + len(durations or ())
    shapes = (4, 9, UNITS), (4, 5, UNITS), (rows, UNITS), (rows,)
    return [on.put(torch.randn(shape), dtype, True) for shape in shapes], ragged(4, 9, 4, CLASSES)[1:4]


def whole(encoder, predictor, weight, bias, *labelling, activation="tanh", durations=None, **options):
    logits = functional.linear(getattr(torch, activation)(encoder[:, :, None] + predictor[:, None]), weight, bias)
    timing = {"duration_logits": logits[..., CLASSES:], "durations": durations} if durations else {}
    return transducer_loss(logits[..., :CLASSES], *labelling, **timing, **options)


def with_gradients(function, leaves, *arguments, **options):
    loss = function(*leaves, *arguments, **options)
    return loss, *torch.autograd.grad(loss.square().sum(), [leaf for leaf in leaves if leaf is not None])


@each_kind
@pytest.mark.parametrize("tile_bytes", [1, 2500, 12000, 10**6], ids=["a frame", "frames", "sequences", "all"])
def test_tiles_give_the_whole_networks_results(on, durations, tile_bytes, monkeypatch):
    monkeypatch.setitem(joint.TILE_BYTES, on.device.type, (tile_bytes, tile_bytes))
    leaves, labelling = network(on, durations)
    labelling[1][2] = labelling[2][2] = 0
    options = {"durations": durations, "reduction": "none", "sigma": 0.1, "delay_penalty": 0.1, "fastemit": 0.1}
    want = with_gradients(whole, leaves, *labelling, **options)
    for index, (frames, length) in enumerate(zip(*labelling[1:], strict=True)):
        leaves[0].data[index, frames:] = leaves[1].data[index, length + 1 :] = torch.nan
    for given in (labelling, map(on.put, labelling)):
        assert_close(with_gradients(joint_transducer_loss, leaves, *given, **options), want, atol=1e-11, rtol=1e-11)


def test_relu_with_no_bias_and_no_lengths(on):
    leaves, targets = [*network(on, None)[0][:3], None], [[1, 2, 3, 4], [1], [], [2, 2]]
    assert_close(*[with_gradients(f, leaves, targets, activation="relu") for f in (joint_transducer_loss, whole)])


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_nothing_to_read(on, shape):
    leaves = [on.put(torch.randn(size), grad=True) for size in ((*shape, 3), (shape[0], 2, 3), (4, 3), (4,))]
    found = with_gradients(joint_transducer_loss, leaves, np.ones((shape[0], 1), int), zero_infinity=True)
    assert not any(each.any() for each in found)


@each_kind
def test_autocast_and_compiling(on_hardware, durations):
    leaves, labelling = network(on_hardware, durations, torch.float32)
    labelling = list(map(on_hardware.put, labelling))
    want = with_gradients(whole, leaves, *labelling, durations=durations)
    compiled = torch.compile(joint_transducer_loss, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, leaves, *labelling, durations=durations), want, atol=1e-4, rtol=1e-4)
    with torch.autocast(on_hardware.device.type, torch.bfloat16):
        got = with_gradients(joint_transducer_loss, leaves, *labelling, durations=durations)
    assert all(own.dtype == torch.float32 for own in got) and 1e-4 < max(map(relative_error, got, want)) < 5e-2


def test_in_a_graph_and_with_no_wait(on_cuda):
    leaves, on_host = network(on_cuda, None)
    labelling = list(map(on_cuda.put, on_host))
    want = [each.detach() for each in with_gradients(joint_transducer_loss, leaves, *labelling)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for given in (on_host, labelling):
            with_gradients(joint_transducer_loss, leaves, *given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for given in (on_host, labelling):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = [each.detach() for each in with_gradients(joint_transducer_loss, leaves, *given)]
        graph.replay()
        assert_close(got, want)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"encoder": np.zeros((2, 4, 3))}, TypeError, "encoder must be a torch tensor"),
        ({"weight": [[0]]}, TypeError, "weight must be a torch tensor"),
        ({"encoder": torch.zeros(2, 4, 1, 3)}, ValueError, r"encoder must be shaped \(B, T, J\)"),
        ({"predictor": torch.zeros(2, 3, 4)}, ValueError, r"predictor must be shaped \(2, U \+ 1, 3\)"),
        ({"predictor": torch.zeros(2, 2, 3)}, ValueError, "at least 3 entries"),
        ({"weight": torch.zeros(3, 5)}, ValueError, "weight must be shaped"),
        ({"weight": torch.zeros(5, 3).double()}, ValueError, "weight is torch.float64"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must be shaped \(5,\)"),
        ({"durations": [0, 1]}, ValueError, r"outside 0\.\.2"),
        ({"activation": "gelu"}, ValueError, "activation must be"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    given = {"encoder": torch.zeros(2, 4, 3), "predictor": torch.zeros(2, 3, 3), "weight": torch.zeros(5, 3)}
    with pytest.raises(error, match=message):
        joint_transducer_loss(**given | {"bias": None, "targets": [[1, 2], [3]]} | changes)
