"""Second and forward derivatives, which come from the definition in torch's own operations."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import ctckit
from ctckit.compat.paddle import lstm_layer
from ctckit.nn import GRU, LSTM
from ctckit.rnn.layer import ACTIVATIONS
from tests.helpers import relative_error
from tests.rnn.cases import call, each_kind, exact, make, problem, run


@pytest.mark.parametrize("kind, turn", [*[(LSTM, turn) for turn in range(len(ACTIVATIONS))], (GRU, 1), (GRU, 2)])
def test_the_definition_matches_the_reference(on_hardware, kind, turn):
    roles = ("gate", "candidate", "state", "output_gate") if kind is LSTM else ()
    options = {f"{role}_activation": ACTIVATIONS[(turn + at) % len(ACTIVATIONS)] for at, role in enumerate(roles)}
    options |= {"bidirectional": True} if turn % 2 else {"reverse": turn > 0, "bias": turn != 2}
    module = make(on_hardware, 3, 4, torch.float64, kind, peepholes=turn < 4, **options)
    arguments = problem(on_hardware, module, 4, 3)
    with forward_ad.dual_level():
        got = run(module, *arguments)
    assert all(relative_error(got[name], want) < 1e-12 for name, want in exact(module, *arguments).items())


@each_kind
def test_finite_differences(on, kind):
    module = make(on, 2, 2, torch.float64, bidirectional=True, peepholes=True, kind=kind)
    names, (x, state, *_) = list(dict(module.named_parameters())), problem(on, module, 3, 3)

    def function(x, *rest):
        weights = dict(zip(names, rest[len(state) :], strict=True))
        return call(module, x, rest[: len(state)], [3, 0, 2], parameters=weights)

    leaves = x.detach().nan_to_num().add(torch.rand_like(x)).requires_grad_(), *state, *module.parameters()
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "make_stock",
    [
        lambda: torch.nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True),
        lambda: torch.nn.LSTMCell(3, 4),
        lambda: torch.nn.GRU(3, 4, 2, bidirectional=True),
        lambda: torch.nn.GRUCell(3, 4),
    ],
)
def test_gradient_penalty_and_hessians_are_torchs(on_hardware, make_stock, frozen):
    module, x = make_stock().double().requires_grad_(not frozen), torch.randn(4, 3, dtype=torch.float64)

    def results(x):
        def total(x):
            return module(x)[0].sin().sum()

        leaves = [x.clone().requires_grad_(), *([] if frozen else module.parameters())]
        penalty = sum(each.square().sum() for each in torch.autograd.grad(total(leaves[0]), leaves, create_graph=True))
        found = torch.autograd.grad(penalty, leaves), torch.func.hessian(total)(x)
        return *found, torch.func.jacrev(torch.func.grad(total))(x), torch.func.jvp(total, (x,), (x,))

    want = results(x)
    ctckit.accelerate(module).to(on_hardware.device)
    assert_close(results(x.to(on_hardware.device)), want, check_device=False)


def test_paddles_layer_has_a_second_derivative(on):
    leaves = [on.put(torch.randn(shape), torch.float64, grad=True) for shape in ((4, 8), (2, 8), (14,))]
    assert torch.autograd.gradgradcheck(lambda x, *rest: lstm_layer(x, [0, 3, 4], *rest)[0], leaves, fast_mode=True)
