"""The layers as torch modules: torch's options, state dicts, mixed precision, compilation and graphs."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import ctckit
from ctckit.nn import GRU, LSTM, CTCLoss
from ctckit.nn.recurrent import OneStep
from tests.helpers import HALVES, output_of, relative_error, same_bits, start_python
from tests.rnn.cases import call, count_states, each_kind, make, problem


def stock(kind):
    return getattr(torch.nn, kind.__name__)


def with_gradients(module, results, leaves):
    total = sum(result.sin().sum() for result in results)
    return [tensor.cpu() for tensor in (*results, *torch.autograd.grad(total, [*leaves, *module.parameters()]))]


@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "bidirectional": True, "batch_first": True},
        {"bias": False, "proj_size": 2},
        {"num_layers": 2, "bidirectional": True, "proj_size": 3},
    ],
    ids=str,
)
@each_kind
def test_same_as_torch(on, options, given_state, form, kind):
    options = {name: value for name, value in options.items() if kind is LSTM or name != "proj_size"}
    theirs, ours = stock(kind)(3, 5, **options, dtype=torch.float64), make(on, 3, 5, torch.float64, kind, **options)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    batch, rows = () if form == "unbatched" else (4,), theirs.num_layers * (1 + theirs.bidirectional)
    shapes = [(4, *batch, 3), (rows, *batch, theirs.proj_size or 5), (rows, *batch, 5)]
    shapes = shapes[: 1 + given_state * count_states(theirs)]
    values = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def results(module, device):
        x, *state = leaves = [value.to(device).requires_grad_() for value in values]
        if form == "packed":
            x = pack_padded_sequence(x, [2, 4, 1, 3], theirs.batch_first, enforce_sorted=False)
        output, *final = call(module, x, state)
        return with_gradients(module, (pad_packed_sequence(output)[0] if form == "packed" else output, *final), leaves)

    assert_close(results(ours, on.device), results(theirs, "cpu"), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("proj_size", [0, 2])
@each_kind
def test_empty_sequence_keeps_its_initial_state(on, proj_size, kind):
    module = make(on, 3, 5, torch.float64, kind, bidirectional=True, proj_size=proj_size)
    x, state, *_ = problem(on, module, 6, 3, ragged=False)
    output, *final = call(module, x, state, [3, 0, 5])
    assert output.shape[0] == 6 and not output[:, 1].any()
    assert all(torch.equal(got[:, 1], want[:, 1]) for got, want in zip(final, state, strict=True))


@each_kind
def test_a_stack_is_one_autograd_node(on, kind):
    output, *final = call(
        make(on, 3, 5, torch.float64, kind, num_layers=3), on.put(torch.randn(4, 2, 3), torch.float64)
    )
    assert all(state.grad_fn is output.grad_fn for state in final)
    assert {node.name() for node, _ in output.grad_fn.next_functions if node} == {"torch::autograd::AccumulateGrad"}


@each_kind
def test_a_repeated_call_sees_every_change(on, kind):
    """Checked calls are remembered, which must not outlast anything that they checked."""
    ours, x = make(on, 3, 3, torch.float64, kind=kind), on.put(torch.randn(3, 3, 3), torch.float64)
    theirs = stock(kind)(3, 3, dtype=torch.float64)
    changes = [lambda: x, lambda: x.transpose(0, 1), lambda: torch._neg_view(x), lambda: x[1:]]
    changes += [lambda: (ours.weight_hh_l0.data.mul_(2), x)[1], lambda: ours.float().double() and x]
    for change in changes:
        given = change()
        theirs.load_state_dict(ours.state_dict())
        assert_close(ours(given)[0].cpu(), theirs(given.cpu())[0])


@each_kind
def test_empty_batch(on, kind):
    module = make(on, 3, 5, torch.float64, kind=kind)
    output, _ = module(on.put(torch.zeros(4, 0, 3), torch.float64))
    output.sum().backward()
    assert output.shape == (4, 0, 5) and not any(parameter.grad.any() for parameter in module.parameters())


def test_initialised_as_torch_is_with_peepholes_at_zero():
    torch.manual_seed(1)
    theirs = torch.nn.LSTM(3, 5, 2, bidirectional=True).state_dict()
    torch.manual_seed(1)
    ours = LSTM(3, 5, 2, bidirectional=True, peepholes=True)
    assert all(torch.equal(ours.state_dict()[name], value) for name, value in theirs.items())
    ours.reset_parameters()
    ours.flatten_parameters()
    extra = {name: value for name, value in ours.state_dict().items() if name not in theirs}
    assert list(extra) == [f"weight_peephole_l{layer}{suffix}" for layer in (0, 1) for suffix in ("", "_reverse")]
    assert all(torch.equal(value, torch.zeros(3, 5)) for value in extra.values())
    assert isinstance(ours, torch.nn.LSTM) and repr(ours).endswith("bidirectional=True, peepholes=True)")
    assert ctckit.nn.LSTMCell(3, 5, peepholes=True).weight_peephole.shape == (3, 5)


@pytest.mark.parametrize("batch, may_hand_over", [((), True), ((4,), True), ((4,), False)])
@each_kind
def test_cell(on, batch, may_hand_over, kind, monkeypatch):
    if not may_hand_over:
        monkeypatch.setattr(OneStep, "_by_torch", lambda *_: None)
    kind = getattr(ctckit.nn, f"{kind.__name__}Cell")
    theirs, ours = stock(kind)(3, 5).double(), kind(3, 5, device=on.device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(*batch, 3, dtype=torch.float64)

    def two_steps(cell, x):
        state = cell(x, cell(x))
        return with_gradients(cell, state if count_states(cell) == 2 else [state], [x])

    assert_close(two_steps(ours, on.put(x, grad=True)), two_steps(theirs, x.requires_grad_()))


@pytest.mark.parametrize(
    "rows, units, mode, is_torchs",
    [
        (1, 256, torch.no_grad, True),
        (7, 256, torch.no_grad, True),
        (8, 256, torch.no_grad, False),
        (64, 256, torch.no_grad, False),
        (65, 256, torch.no_grad, True),
        (8, 255, torch.no_grad, True),
        (8, 256, torch.enable_grad, True),
        (1, 4, lambda: torch.autocast("cpu"), False),
    ],
)
@each_kind
def test_a_plain_cell_on_the_cpu_hands_over_the_steps_that_torch_does_sooner(rows, units, mode, is_torchs, kind):
    cell, x = getattr(ctckit.nn, f"{kind.__name__}Cell")(3, units), torch.randn(rows, 3)
    want, name = stock(type(cell)).forward(cell, x), f"{kind.__name__.lower()}_cell"
    with mode(), mock.patch.object(torch, name, wraps=getattr(torch, name)) as theirs:
        got = cell(x)
    assert theirs.called == is_torchs
    torch.testing.assert_close(got[0].float(), want[0], rtol=0, atol=1e-5 if got[0].itemsize == 4 else 1e-2)


@pytest.mark.parametrize("shape", [(1, 5), (4, 1), (4, 5, 1), (1, 4, 5), (5,)])
@each_kind
def test_a_cells_state_is_never_broadcast(on_hardware, shape, kind):
    cell = getattr(ctckit.nn, f"{kind.__name__}Cell")(3, 5, device=on_hardware.device)
    x, good, bad = (on_hardware.put(torch.zeros(size)) for size in ((4, 3), (4, 5), shape))
    for state in [(good, bad), (bad, good)] if count_states(cell) == 2 else [bad]:
        with pytest.raises(ValueError, match=r"_0 must be shaped \(4, 5\)"):
            cell(x, state)


@each_kind
def test_dropout_acts_between_layers_and_repeats_with_the_seed(on_hardware, kind):
    module, x = (
        make(on_hardware, 4, 16, num_layers=2, dropout=0.5, kind=kind),
        on_hardware.put(torch.randn(5, 3, 4), grad=True),
    )
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(with_gradients(module, module(x)[:1], [x]))
    assert all(map(same_bits, runs[0], runs[1])) and not torch.equal(runs[0][0], runs[2][0]) and runs[0][0].all()
    assert torch.equal(module.eval()(x)[0], module(x)[0])


@each_kind
def test_gradients_are_separate_and_only_where_wanted(on, kind):
    module = make(on, 3, 5, torch.float64, bidirectional=True, kind=kind)
    x = on.put(torch.randn(4, 2, 3), torch.float64, grad=True)
    loss = call(module, x)[-1].sum()
    loss.backward(retain_graph=True)
    want = [tensor.grad.clone() for tensor in (x, *module.parameters())]
    loss.backward()
    assert_close([tensor.grad for tensor in (x, *module.parameters())], [2 * gradient for gradient in want])
    assert_close(torch.autograd.grad(call(module.requires_grad_(False), x)[-1].sum(), x)[0], want[0])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_keeps_the_cell_state_in_float32(on_hardware, dtype):
    # The cell gains 2^-12 a step from 1, which neither kind of half could add.
    module = LSTM(1, 1, gate_activation="hard_sigmoid", candidate_activation="linear", device=on_hardware.device)
    zeros = {name: torch.zeros_like(value) for name, value in module.state_dict().items()}
    module.load_state_dict(zeros | {"bias_ih_l0": torch.tensor([3, 3, 2.0**-12, 3])})
    x, one = on_hardware.put(torch.zeros(1024, 1, 1)), on_hardware.put(torch.ones(1, 1, 1))
    with torch.autocast(on_hardware.device.type, dtype):
        output, (_, c) = module(x, (one, one))
    output.sum().backward()
    assert output.dtype == dtype and c.item() == 1.25 and module.bias_ih_l0.grad.dtype == torch.float32


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_keeps_a_grus_state_in_float32(on_hardware, dtype):
    # h loses 2^-13 of itself a step, which neither kind of half could take off.
    module = GRU(1, 1, device=on_hardware.device)
    zeros = {name: torch.zeros_like(value) for name, value in module.state_dict().items()}
    module.load_state_dict(zeros | {"bias_ih_l0": torch.tensor([0, 9.0, 0])})
    x, one = on_hardware.put(torch.zeros(1024, 1, 1)), on_hardware.put(torch.ones(1, 1, 1))
    with torch.autocast(on_hardware.device.type, dtype):
        output, h = module(x, one)
    output.sum().backward()
    assert output.dtype == dtype and module.bias_ih_l0.grad.dtype == torch.float32
    assert h.item() == pytest.approx(torch.tensor(9.0).sigmoid().item() ** 1024, abs=0.02)


@each_kind
def test_copies_and_pickles(on_hardware, kind):
    module = make(on_hardware, 3, 5, peepholes=True, reverse=True, kind=kind)
    module.state_activation = "relu" if kind is LSTM else "tanh"
    x = on_hardware.put(torch.randn(4, 2, 3))
    want = module(x)[0]
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x)[0], want)


@each_kind
def test_accelerate_keeps_parameters_and_optimisers(on_hardware, kind):
    class Custom(stock(kind)):
        pass

    model = torch.nn.ModuleList([stock(kind)(3, 5, 2), torch.nn.CTCLoss(4, "sum"), Custom(1, 1)])
    model.to(on_hardware.device, torch.float64)
    optimizer, x = (
        torch.optim.SGD(model.parameters(), 0.01),
        on_hardware.put(torch.randn(6, 1, 3), torch.float64),
    )

    def loss():
        return model[1](model[0](x)[0].log_softmax(-1), on_hardware.put([[1, 2]]), [6], [2])

    before = loss()
    assert ctckit.accelerate(model) is model and list(map(type, model)) == [kind, CTCLoss, Custom]
    assert_close(loss(), before)
    loss().backward()
    optimizer.step()
    assert loss() < before


@each_kind
def test_compiles_as_one_graph_for_any_length(on_hardware, kind):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 4)
            self.layers = make(on_hardware, 4, 6, kind=kind, num_layers=2, bidirectional=True, peepholes=True)

        def forward(self, x, lengths):
            output, state = self.layers(self.linear(x), lengths=lengths)
            return output, state[0]

    torch.compiler.reset()
    model = Model().to(on_hardware.device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (7, 300):
        x, lengths = on_hardware.put(torch.randn(steps, 2, 3), grad=True), on_hardware.put([steps, 3])
        with torch.compiler.set_stance("default" if steps == 7 else "fail_on_recompile"):
            got = with_gradients(model, compiled(x, lengths), [x])
        assert_close(got, with_gradients(model, model(x, lengths), [x]))


@each_kind
def test_per_sample_gradients(on_hardware, kind):
    module, x = make(on_hardware, 3, 5, torch.float64, kind=kind), on_hardware.put(torch.randn(2, 4, 3), torch.float64)
    gradient = torch.func.grad(lambda weights, x: torch.func.functional_call(module, weights, x)[0].sum())
    got = torch.vmap(gradient, (None, 0))(dict(module.named_parameters()), x)
    module(x[1])[0].sum().backward()
    assert all(relative_error(got[name][1], weight.grad) < 1e-12 for name, weight in module.named_parameters())


@pytest.mark.parametrize("units", [256, 1024])
@each_kind
def test_cuda_graph_replays_with_new_lengths(on_cuda, units, kind):
    module = make(on_cuda, 24, units, torch.float16, bidirectional=True, kind=kind)
    x, lengths = on_cuda.put(torch.randn(9, 11, 24), torch.float16, grad=True), on_cuda.put([9] * 11)

    def step():
        output = module(x, lengths=lengths)[0]
        return output.detach(), *torch.autograd.grad(output.sum(), [x, *module.parameters()])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        lengths.random_(10)
        graph.replay()
        assert all(map(same_bits, captured, step()))


@each_kind
def test_never_calls_torchs_own_operators(on_hardware, kind):
    module, x = make(on_hardware, 3, 5, kind=kind), on_hardware.put(torch.randn(4, 2, 3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CTCLoss()(module(x)[0], [[1], [2]]).backward()
    names = {event.key for event in profile.key_averages() if event.key.startswith("aten::")}
    assert names and not [name for name in names if any(word in name for word in ("lstm", "gru", "rnn", "ctc"))]


@pytest.mark.parametrize(
    "options, arguments, error, message",
    [
        ({"reverse": True, "bidirectional": True}, {}, ValueError, "cannot both"),
        ({"gate_activation": "gelu"}, {}, ValueError, "gate_activation must be one of 'sigmoid'"),
        ({}, {"lengths": [6, 7]}, ValueError, "lengths of sequence 1 is 7, outside 0..6"),
        ({}, {"input": torch.zeros(6, 2, 4)}, ValueError, "the last of size 3"),
        ({}, {"input": torch.zeros(6, 2, 3).double()}, ValueError, "input is torch.float64"),
        (
            {},
            {"hx": (torch.zeros(1, 2, 5), torch.zeros(2, 5))},
            ValueError,
            r"c_0 must be shaped \(1, 2, 5\)",
        ),
        ({}, {"hx": torch.zeros(2, 1, 2, 5)}, TypeError, "pair of tensors"),
        ({}, {"hx": [6, 5]}, TypeError, "pass lengths as lengths="),
        ({}, {"input": [[0.0] * 3]}, TypeError, "input must be a torch tensor"),
        (
            {},
            {"input": pack_padded_sequence(torch.zeros(2, 1, 3), [2]), "lengths": [2]},
            ValueError,
            "its own",
        ),
    ],
)
def test_bad_arguments(options, arguments, error, message):
    with pytest.raises(error, match=message):
        LSTM(3, 5, **options)(**{"input": torch.zeros(6, 2, 3), **arguments})


@pytest.mark.parametrize(
    "hx, error, message",
    [
        ([6, 5], TypeError, "pass lengths as lengths="),
        ((torch.zeros(1, 2, 5),) * 2, TypeError, "hx must be a tensor"),
        (torch.tensor([6, 5]), ValueError, r"h_0 must be shaped \(1, 2, 5\)"),
    ],
)
def test_bad_states_of_a_gru(hx, error, message):
    with pytest.raises(error, match=message):
        GRU(3, 5)(torch.zeros(6, 2, 3), hx)


def test_replaced_weights_of_the_wrong_shape_are_refused():
    module = LSTM(3, 5, bidirectional=True)
    module.weight_hh_l0_reverse = torch.nn.Parameter(torch.zeros(20, 4))
    with pytest.raises(ValueError, match=r"hidden weights must be shaped \(20, 5\)"):
        module(torch.zeros(2, 1, 3))


@pytest.mark.parametrize("name", ["bias_ih_l0", "bias_hh_l0", "bias_hh_l0_reverse", "weight_peephole_l0_reverse"])
def test_parameters_removed_singly_are_refused(name):
    module = LSTM(3, 5, bidirectional=True, peepholes=True)
    setattr(module, name, None)
    with pytest.raises(ValueError, match="both biases or neither"):
        module(torch.zeros(2, 1, 3))


DISTRIBUTED = """
import os, sys, torch, ctckit
rank, meeting, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
torch.manual_seed(0)
lstm = ctckit.nn.LSTM(3, 5, bidirectional=True, peepholes=True, device=device, dtype=torch.float64)
x, lengths = torch.randn(6, 2, 3, dtype=torch.float64).to(device), [6, 4]
want = torch.autograd.grad(lstm(x, lengths=lengths)[0].sum() / 2, list(lstm.parameters()))
shared = torch.nn.parallel.DistributedDataParallel(lstm)
shared(x[:, rank : rank + 1], lengths=[lengths[rank]])[0].sum().backward()
torch.testing.assert_close([parameter.grad for parameter in lstm.parameters()], list(want))
torch.distributed.barrier()
print("equal", flush=True)
os._exit(0)  # a thread of torch's that frees a tensor while Python shuts down aborts the process
"""


def test_two_processes_get_the_joint_batchs_gradient(on_hardware, tmp_path):
    arguments = (tmp_path / "meeting").as_uri(), on_hardware.name
    processes = [start_python("-c", DISTRIBUTED, rank, *arguments, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    assert list(map(output_of, processes)) == ["equal"] * 2


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("units, steps, scale", [(128, 2000, 1), (384, 2000, 1), (100, 50, 1e-8), (384, 50, 1e4)])
@each_kind
def test_error_is_at_most_twice_cudnns(on_cuda, dtype, units, steps, scale, kind):
    theirs = stock(kind)(32, units, bidirectional=True, device=on_cuda.device, dtype=dtype)
    ours, exact = ctckit.accelerate(copy.deepcopy(theirs)), copy.deepcopy(theirs).double()
    x = on_cuda.put(torch.randn(steps, 4, 32), dtype)
    upstream = on_cuda.put(torch.randn(steps, 4, 2 * units) * (scale if dtype == torch.float32 else 1), dtype)

    def results(module):
        leaf = x.to(module.weight_ih_l0.dtype, copy=True).requires_grad_()
        output = module(leaf)[0]
        return output, *torch.autograd.grad(output, [leaf, *module.parameters()], upstream.to(leaf.dtype))

    # For a small GRU cuDNN's bias gradients are as exact as if its recurrence used no TF32. Ours does use it.
    floor = 2**-12 if (stock(kind), units, dtype) == (torch.nn.GRU, 128, torch.float32) else 0
    for own, peer, want in zip(*map(results, (ours, theirs, exact)), strict=True):
        assert relative_error(own, want) <= max(2 * relative_error(peer, want), floor * (want.dim() == 1))
