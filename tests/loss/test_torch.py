"""The loss inside torch: autograd, mixed precision, compilation, transforms, streams and graphs."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ctckit import ctc_loss, ctc_loss_and_grad
from tests.helpers import relative_error, run_python, same_bits
from tests.loss.cases import ragged

CASE = ragged(14, 3, 6, 4)
CASE.logits.nan_to_num_()


def loss_and_gradient(function, logits, *arguments):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *arguments)
    return loss.detach(), torch.autograd.grad(2 * loss.sum(), logits)[0]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("normalize", [True, False])
def test_gradcheck(on, reduction, normalize):
    logits, *rest = ragged(6, 2, 4, 2, torch.float64).on(on)
    logits = logits.nan_to_num().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: ctc_loss(x, *rest, reduction=reduction, normalize=normalize), logits)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_drop_in_for_torch(on, reduction):
    def through(loss):
        return lambda logits, *rest: loss(logits.log_softmax(-1), *rest, 0, reduction)

    theirs = loss_and_gradient(through(functional.ctc_loss), CASE.logits.double(), *map(torch.tensor, CASE[1:]))
    for got, want in zip(loss_and_gradient(through(ctc_loss), *CASE.on(on)), theirs, strict=True):
        assert relative_error(got, want) < 1e-6


def test_retain_graph_and_activation_checkpointing(on):
    logits, *rest = CASE.on(on, grad=True)
    loss = ctc_loss(2 * logits, *rest)
    first = torch.autograd.grad(loss, logits, retain_graph=True)[0].clone()
    assert same_bits(torch.autograd.grad(loss, logits)[0], first)
    for reentrant in (False, True):
        logits.grad = None
        checkpoint(lambda x: ctc_loss(2 * x, *rest), logits, use_reentrant=reentrant).backward()
        assert same_bits(logits.grad, first)


def test_labels_changed_before_backward_never_give_a_wrong_gradient(on):
    logits, targets, *lengths = CASE.on(on, grad=True)
    want = ctc_loss_and_grad(logits, targets, *lengths)[1]
    loss = ctc_loss(logits, targets, *lengths, reduction="sum")
    targets.fill_(1)
    if on.gpu is None:
        assert same_bits(torch.autograd.grad(loss, logits)[0], want)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_second_derivative_raises(on):
    logits, *rest = CASE.on(on, grad=True)
    (gradient,) = torch.autograd.grad(ctc_loss(logits, *rest), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (gradient.square().sum() + logits.sum()).backward()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.func.grad(lambda x: torch.func.grad(ctc_loss)(x, *rest).square().sum())(logits)


@pytest.mark.parametrize("scale, overflows", [(2.0**10, False), (2.0**30, True)])
def test_autocast_and_gradient_scaler(on_hardware, scale, overflows):
    features, *rest = CASE.on(on_hardware)
    layer = torch.nn.Linear(6, 6, device=on_hardware.device)
    want = torch.autograd.grad(ctc_loss(layer(features), *rest), layer.weight)[0]
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    scaler = torch.amp.GradScaler(on_hardware.device.type, init_scale=scale)
    with torch.autocast(on_hardware.device.type, torch.float16):
        loss = ctc_loss(layer(features), *rest)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert loss.dtype == torch.float32 and (scaler.get_scale() < scale) == overflows
    assert overflows or relative_error(layer.weight.grad, want) < 5e-3


@pytest.mark.parametrize("joined", [False, True])
def test_compiles_as_one_graph_for_any_lengths(on, joined):
    def step(logits, *rest):
        return ctc_loss(2 * logits, *rest)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (frames, labels) in enumerate([(19, 4), (23, 5), (90, 37)]):
        logits, targets, *lengths = ragged(frames, 3, 6, labels).on(on)
        arguments = logits.nan_to_num(), targets[targets < 6] if joined else targets, *lengths
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = loss_and_gradient(compiled, *arguments)
        assert all(map(same_bits, got, loss_and_gradient(step, *arguments)))


def test_inductor_with_lists_and_a_transposed_view(on_hardware):
    def step(logits):
        return ctc_loss(logits.tanh().transpose(0, 1), [[1, 2], [3], []], [14, 9, 2], batch_first=True)

    logits = on_hardware.put(CASE.logits)
    assert_close(loss_and_gradient(torch.compile(step, fullgraph=True), logits), loss_and_gradient(step, logits))


def test_per_sample_gradients(on):
    logits, *rest = CASE.on(on)
    per_sample = torch.func.grad(lambda *arguments: ctc_loss(*arguments, reduction="sum"))
    want = ctc_loss_and_grad(logits, *rest)[1]
    assert same_bits(per_sample(logits, *rest), want)
    assert same_bits(torch.vmap(per_sample, (1, 0, 0, 0), 1)(logits, *rest), want)
    logits.requires_grad_()
    torch.vmap(lambda *arguments: ctc_loss(*arguments, reduction="sum"), (1, 0, 0, 0))(logits, *rest).sum().backward()
    assert same_bits(logits.grad, want)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_opcheck(on_hardware, reduction):
    arguments = *CASE.on(on_hardware, grad=True), 0, reduction, False, False, True, True, None, True
    ctc_loss(*CASE.on(on_hardware))  # registers the operator
    assert set(torch.library.opcheck(torch.ops.ctckit.ctc_loss.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("labels", [4, 700])  # the second are too many to travel as kernel arguments
def test_never_waits_for_the_gpu(on_cuda, labels):
    case = ragged(2 * labels, 8, 6, labels)
    logits, *on_device = case.on(on_cuda)
    joined = on_cuda.put(case.targets[case.targets < 6])
    want = loss_and_gradient(ctc_loss, logits, *on_device)
    torch.cuda.set_sync_debug_mode("error")
    torch.use_deterministic_algorithms(True)
    try:
        results = [
            loss_and_gradient(ctc_loss, logits, *case[1:]),
            loss_and_gradient(ctc_loss, logits, *on_device),
            loss_and_gradient(ctc_loss, logits, joined, *case[2:]),
            loss_and_gradient(lambda *a: ctc_loss(*a, max_target_length=labels), logits, joined, *on_device[1:]),
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(False)
    assert all(same_bits(got[0], want[0]) and same_bits(got[1], want[1]) for got in results)


def test_a_first_backward_pass_through_a_linear_layer_does_not_warn(on_cuda):
    code = """
import warnings, torch, ctckit
layer, x = torch.nn.Linear(8, 5, device="cuda"), torch.randn(6, 1, 8, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    ctckit.ctc_loss(layer(x), [[1, 2]]).backward()
print([str(each.message) for each in caught])
"""
    assert run_python(code) == "[]"


def test_side_stream(on_cuda):
    logits, *rest = CASE.on(on_cuda)
    want, late = loss_and_gradient(ctc_loss, logits, *rest), torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would run before the copy
        got = loss_and_gradient(ctc_loss, late.copy_(logits), *rest)
    torch.cuda.synchronize()
    assert all(map(same_bits, got, want))


def test_cuda_graph_replays_with_new_lengths(on_cuda):
    logits, targets, input_lengths, _ = ragged(300, 3, 6, 140).on(on_cuda)
    target_lengths = np.array([140, 9, 30])  # from the host, and so part of the graph
    loss_and_gradient(ctc_loss, logits, targets, input_lengths, target_lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = loss_and_gradient(ctc_loss, logits, targets, input_lengths, target_lengths)
    for lengths in ([300, 100, 120], [250, 20, 77]):
        input_lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert all(map(same_bits, captured, loss_and_gradient(ctc_loss, logits, targets, lengths, target_lengths)))
