"""New sequences that begin within a row. The sweep and the tiers' tests draw them for every size and tier."""

import io

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from tests.helpers import optional, same_bits
from tests.rnn.cases import assert_exact, call, each_kind, make, problem, run

OPTIONS = {"num_layers": 2, "bidirectional": True, "peepholes": True}


def marks(on, *rows):
    """Each row of the batch is text, with a bar where a sequence begins."""
    return on.put([[letter == "|" for letter in row] for row in rows], torch.bool).T


@each_kind
@pytest.mark.parametrize("proj_size", [0, 3])
def test_packed_sequences_give_what_they_give_alone(on, kind, proj_size):
    module = make(on, 3, 5, torch.float64, kind=kind, proj_size=proj_size, **OPTIONS)
    parts = [on.put(torch.randn(length, 3), torch.float64) for length in (3, 1, 4)]
    output, *final = call(module, torch.cat(parts), resets=[False, False, False, True, True, False, False, False])
    alone = [call(module, part) for part in parts]
    assert_close(output, torch.cat([each[0] for each in alone]))
    for place, state in enumerate(final, 1):
        assert_close(state[0::2], alone[-1][place][0::2])
        assert_close(state[1::2], alone[0][place][1::2])


@each_kind
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("options", [OPTIONS, {"reverse": True}, {"proj_size": 4, "bidirectional": True}], ids=str)
def test_gradients_with_lengths_and_an_initial_state(on, kind, steps, options):
    assert_exact(on, make(on, 4, 19, kind=kind, **options), steps, 7, resets=0.4)


@each_kind
def test_nothing_crosses_a_reset(on, kind):
    module, resets = make(on, 3, 20, kind=kind), marks(on, "|..|..", "...|..")
    x, state, _, upstream = problem(on, module, 6, 2, ragged=False)
    wanted = run(module, x, state, None, upstream, resets=resets)
    with torch.no_grad():
        for each in state:
            each[:, 0] = torch.nan
    assert all(map(same_bits, run(module, x, state, None, upstream, resets=resets).values(), wanted.values()))
    with torch.no_grad():
        x[:3] = torch.nan
    got = run(module, x, state, None, upstream, resets=resets)
    assert all(same_bits(got[name][3:], wanted[name][3:]) for name in ("output", "x"))


def test_an_overflow_before_a_reset_does_not_reach_the_weights_gradient(on):
    module = make(on, 1, 1, bias=False, candidate_activation="relu", state_activation="relu")
    with torch.no_grad():
        module.weight_ih_l0.fill_(1)
        module.weight_hh_l0.fill_(0)
    module = module.half()
    x = on.put(torch.tensor([[4e4], [4e4], [1], [1]]), torch.float16)
    output = module(x, resets=[False, False, True, False])[0]
    assert output[1].isinf()
    (got,) = torch.autograd.grad(output[2:].sum(), module.weight_hh_l0)
    (alone,) = torch.autograd.grad(module(x[2:])[0].sum(), module.weight_hh_l0)
    assert_close(got, alone)


@each_kind
def test_every_form_of_resets(on_hardware, kind):
    module, resets = make(on_hardware, 3, 5, kind=kind, **OPTIONS), marks(on_hardware, ".|..", "..||", "....")
    x = on_hardware.put(torch.randn(4, 3, 3))
    wanted = module(x, resets=resets)[0]
    assert not torch.allclose(wanted, module(x)[0])
    for form in (resets.tolist(), resets.cpu().numpy(), resets.cpu(), resets.contiguous()):
        assert torch.equal(module(x, resets=form)[0], wanted)
    assert_close(module(x, resets=resets & False)[0], module(x)[0])
    module.batch_first = True
    assert torch.equal(module(x.transpose(0, 1), resets=resets.T)[0].transpose(0, 1), wanted)
    module.dropout = 1e-12  # so that the layers run one by one
    assert_close(module(x.transpose(0, 1), resets=resets.T)[0].transpose(0, 1), wanted)
    assert module(x[:0].transpose(0, 1), resets=[[], [], []])[0].shape == (3, 0, 10)


@each_kind
@pytest.mark.parametrize("proj_size", [0, 2])
def test_derivatives_of_every_order(on_hardware, kind, proj_size):
    module = make(on_hardware, 2, 3, torch.float64, kind=kind, bidirectional=True, proj_size=proj_size)
    x, state, _, _ = problem(on_hardware, module, 4, 2, ragged=False)
    resets = marks(on_hardware, "|.|.", ".|.|")

    def results(x, *state):
        return call(module, x, state, [4, 3], resets=resets)

    assert torch.autograd.gradcheck(results, (x, *state), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(results, (x, *state), fast_mode=True)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_and_mapped(on_hardware, kind, dtype):
    module = make(on_hardware, 3, 6, dtype, kind=kind, **OPTIONS)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (7, 30):
        x, resets = on_hardware.put(torch.randn(steps, 2, 3), dtype, grad=True), torch.rand(3, steps, 2) < 0.3
        resets = resets.to(on_hardware.device)
        with torch.compiler.set_stance("default" if steps == 7 else "fail_on_recompile"):
            outputs = [each(x, resets=resets[0].clone())[0] for each in (compiled, module)]
        gradients = [torch.autograd.grad(output.sum(), [x, *module.parameters()]) for output in outputs]
        assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]))
    mapped = torch.func.vmap(lambda own: module(x, resets=own)[0])(resets)
    assert_close(mapped, torch.stack([module(x, resets=own)[0] for own in resets]))


@each_kind
def test_a_cuda_graph_replays_with_new_resets(on_cuda, kind):
    module = make(on_cuda, 24, 64, torch.float16, bidirectional=True, kind=kind)
    x = on_cuda.put(torch.randn(9, 11, 24), torch.float16, grad=True)
    resets = on_cuda.put(torch.zeros(9, 11), torch.bool)

    def step():
        output = module(x, resets=resets)[0]
        return output.detach(), *torch.autograd.grad(output.sum(), [x, *module.parameters()])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    resets.bernoulli_(0.3)
    graph.replay()
    assert all(map(same_bits, captured, step()))


def test_mistakes_are_named(on_hardware):
    module, x = make(on_hardware, 3, 5), on_hardware.put(torch.randn(4, 2, 3), grad=True)
    with pytest.raises(ValueError, match=r"resets must be shaped \(4, 2\), as the input is, not \(2, 4\)"):
        module(x, resets=np.zeros((2, 4), bool))
    with pytest.raises(TypeError, match=r"resets must hold booleans, not torch\.float32"):
        module(x, resets=torch.zeros(4, 2))
    with pytest.raises(ValueError, match="resets cannot be given with a PackedSequence"):
        module(pack_sequence([x[:, 0]]), resets=[False] * 4)
    resets = on_hardware.put(torch.zeros(4, 2), torch.bool)
    output = module(x, resets=resets)[0]
    resets[1] = True
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_refuses_them():
    optional("onnx")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = optional("ctckit.nn").GRU(3, 4)

        def forward(self, x, resets):
            return self.layer(x, resets=resets)[0]

    with pytest.raises(NotImplementedError, match="ONNX's recurrent layers have no resets"):
        torch.onnx.export(Model(), (torch.randn(4, 2, 3), torch.zeros(4, 2).bool()), io.BytesIO(), dynamo=False)
