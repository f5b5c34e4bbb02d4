"""Every operation under every kind of tracing, and on every kind of tensor that is not plain memory."""

import io
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import ctckit
from ctckit.compat import mxnet, paddle
from ctckit.nn import GRU, LSTM, CTCLoss, GRUCell, LSTMCell, TransducerLoss
from tests.helpers import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TARGETS = [[1, 2], [3]]


def layer(kind, **options):
    torch.manual_seed(1)
    module = kind(4, 3, **options).requires_grad_(False)
    return lambda x, *rest: module.to(x.device, x.dtype)(x, *rest)


def joined(x):
    return x.transpose(0, 1).unsqueeze(2) * x[:3].transpose(0, 1).unsqueeze(1)


def joint_inputs(x):
    return x.transpose(0, 1), x[:3].transpose(0, 1), x[:4, 0], x[0, 1]


def operations():
    """Each takes (T, 2, 4) scores and their lengths, and returns one tensor."""
    lstm, cell = layer(LSTM, bidirectional=True, peepholes=True), layer(LSTMCell)
    gru, gru_cell = layer(GRU, bidirectional=True), layer(GRUCell)
    tdt = TransducerLoss(durations=[0, 1, 2])
    return {
        "loss": lambda x, n: CTCLoss(reduction="none")(x, TARGETS, n),
        "transducer": lambda x, n: ctckit.transducer_loss(joined(x), TARGETS, n, reduction="none"),
        "tdt": lambda x, n: tdt(joined(x), TARGETS, n, duration_logits=joined(x)[..., 1:]),
        "joint": lambda x, n: ctckit.joint_transducer_loss(*joint_inputs(x), TARGETS, n),
        "linear": lambda x, n: ctckit.linear_ctc_loss(x, *joint_inputs(x)[2:], TARGETS, n),
        "lstm": lambda x, n: lstm(x, None, n)[0],
        "cell": lambda x, n: cell(x[0])[1],
        "unbatched cell": lambda x, n: cell(x[0, 0])[1],  # which torch is never handed
        "gru": lambda x, n: gru(x, None, n)[0],
        "gru cell": lambda x, n: gru_cell(x[0], x[1, :, 1:]),
        "mask": lambda x, n: ctckit.sequence_mask(x, n, 7),
        "mask in place": lambda x, n: ctckit.sequence_mask(x.clone(), n, 7, inplace=True),
        "last": ctckit.sequence_last,
        "reverse": ctckit.sequence_reverse,
        "gradient": lambda x, n: ctckit.ctc_loss_and_grad(x, TARGETS, n)[1],
        "transducer gradient": lambda x, n: ctckit.transducer_loss_and_grad(joined(x), TARGETS, n)[1],
        "posteriors": lambda x, n: ctckit.ctc_posteriors(x, TARGETS, n),
        "greedy": lambda x, n: ctckit.greedy_decode(x, n).ids,
        "confidences": lambda x, n: ctckit.greedy_decode(x, n, confidence=True).confidences,
        "align": lambda x, n: ctckit.forced_align(x, TARGETS, n).scores,
    }


NAMES = list(operations())
WITHOUT_GRADIENT = "gradient", "transducer gradient", "posteriors", "greedy", "confidences", "align"
DIFFERENTIABLE = [name for name in NAMES if name not in WITHOUT_GRADIENT]
RECURRENT = "lstm", "cell", "unbatched cell", "gru", "gru cell"
INDEXING = (
    "cell",
    "unbatched cell",
    "gru cell",
    "mask in place",
    "transducer",
    "tdt",
    "joint",
    "linear",
    "transducer gradient",
)  # x, before the call
each_operation = pytest.mark.parametrize("name", NAMES)
each_differentiable = pytest.mark.parametrize("name", DIFFERENTIABLE)


def problem(on, frames=5, grad=False):
    return on.put(torch.randn(frames, 2, 4), torch.float64, grad), on.put([frames, frames - 2])


def gradient_of(function, x, lengths):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, lengths).sin().sum(), x)[0]


@each_operation
def test_jit_trace_serves_other_values_and_lengths(on, name):
    needs_torchscript()
    function, example = operations()[name], problem(on)
    function(*example)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", "torch.tensor results are registered as constants")
        traced = torch.jit.trace(function, example)
    for other in (problem(on), problem(on, 9)):
        assert_close(traced(*other), function(*other))
        if name in DIFFERENTIABLE:
            assert_close(gradient_of(traced, *other), gradient_of(function, *other))


@each_operation
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
def test_make_fx_records_the_kernels(on_hardware, name, options):
    function, example, other = operations()[name], problem(on_hardware), problem(on_hardware)
    function(*example)
    recorded = make_fx(lambda x, n: function(x, n), _allow_non_fake_inputs=True, **options)(*example)
    assert_close(recorded(*other), function(*other))


@each_differentiable
def test_a_backward_pass_alone_is_recorded(on_hardware, name):
    x, lengths = problem(on_hardware, grad=True)
    result = operations()[name](x, lengths)

    def backward(upstream):
        return torch.autograd.grad(result, x, upstream, retain_graph=True)[0]

    upstreams = torch.randn(3, *result.shape, dtype=x.dtype, device=x.device)
    want = torch.stack(list(map(backward, upstreams)))
    assert_close(make_fx(backward)(upstreams[0])(upstreams[1]), want[1])
    assert_close(torch.autograd.grad(result, x, upstreams, is_grads_batched=True)[0], want)


@each_operation
def test_meta_device_and_transforms(on_hardware, name):
    function, (x, lengths) = operations()[name], problem(on_hardware)
    want = function(x, lengths)
    with FlopCounterMode(display=False):
        assert_close(function(x, lengths), want)
    assert_close(torch.func.functionalize(function)(x, lengths), want)
    assert_close(torch.vmap(function, (0, None))(torch.stack([-x, x]), lengths)[1], want)
    assert_close(function(TwoTensor(x, -x), lengths).a, want)
    with torch.inference_mode():
        assert_close(function(x.clone(), lengths.clone()), want)
    for given in (lengths.to("meta"), lengths.tolist()):
        got = operations()[name](x.to("meta"), given)
        assert got.is_meta and (got.shape, got.dtype) == (want.shape, want.dtype)


@each_operation
def test_negated_views_and_zero_tensors(on, name):
    function, (x, lengths) = operations()[name], problem(on)
    negated, zeros = torch._neg_view(-x), torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)
    assert_close(function(negated, lengths), function(x, lengths))
    assert_close(function(x, torch._neg_view(-lengths)), function(x, lengths))
    assert_close(function(zeros, lengths), function(torch.zeros_like(x), lengths))


def test_masking_a_negated_view_in_place(on):
    stored = on.put(torch.ones(2, 2))
    ctckit.sequence_mask(torch._neg_view(stored), [2, 1], 7, inplace=True)
    assert stored.tolist() == [[1, 1], [1, -7]]


@each_differentiable
def test_upstream_gradients_that_are_not_plain(on, name):
    x, lengths = problem(on, grad=True)
    result = operations()[name](x, lengths)
    assert not torch.autograd.grad(result.sgn().sum(), x, retain_graph=True)[0].any()
    upstream = torch.randn_like(result)
    want = torch.autograd.grad(result, x, upstream, retain_graph=True)
    assert_close(torch.autograd.grad(result, x, torch._neg_view(-upstream)), want)


def test_negated_weights_and_states(on):
    module, (x, _) = LSTM(4, 3, device=on.device, dtype=torch.float64), problem(on)
    state = on.put(torch.randn(2, 1, 2, 3), torch.float64)
    negated = {name: torch._neg_view(-weight) for name, weight in module.named_parameters()}
    got = torch.func.functional_call(module, negated, (x, tuple(torch._neg_view(-state))))
    assert_close(got, module(x, tuple(state)))


def freed(x):
    view = torch.cat([x, x])[len(x) :]  # its address is not null even then
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in INDEXING])
@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (torch.Tensor.to_sparse, TypeError, "sparse_coo tensor"),
        (lambda x: torch.nested.as_nested_tensor(list(x)), TypeError, "nested tensor"),
        (freed, NotImplementedError, "no values in memory"),
    ],
)
def test_tensors_with_no_dense_memory_are_refused(on, name, spoil, error, message):
    function, (x, lengths) = operations()[name], problem(on)
    for arguments in ((spoil(x), lengths), (x, spoil(lengths))):
        with pytest.raises(error, match=message):
            function(*arguments)


@pytest.mark.parametrize("spoiled", range(3))
def test_a_cell_refuses_a_freed_input_or_state(spoiled):
    x, h, c = [freed(torch.ones(2, 4)) if index == spoiled else torch.ones(2, 4) for index in range(3)]
    with pytest.raises(RuntimeError, match=r"no values in memory|storage of size 0"):
        LSTMCell(4, 4)(x, (h, c))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*RECURRENT, "greedy")])
def test_a_tangent_is_never_dropped(on_hardware, name):
    function, (x, lengths) = operations()[name], problem(on_hardware)
    with forward_ad.dual_level():
        assert_close(function(x, lengths), function(x.clone(), lengths))  # with no tangent it runs
        with pytest.raises(NotImplementedError, match="forward-mode"):
            function(forward_ad.make_dual(x, x), lengths)
    mapped = torch.vmap(lambda x: function(x, lengths))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(mapped, (x[None],), (x[None],))


def test_what_reads_on_the_host_or_writes_in_place_refuses_tracing(on_hardware):
    needs_torchscript()
    x, weight = on_hardware.put(torch.randn(5, 8)), on_hardware.put(torch.randn(2, 8))

    def step(x):
        rows, peepholes = torch.zeros(3, 5, 2, device=x.device), weight.T[:3].contiguous()
        paddle.LstmCompute().forward_batch(paddle.LstmValue(x.clone(), *rows, *peepholes))
        return rows[2]

    def lstm_layer(x):
        return paddle.lstm_layer(x, [0, 5], weight, weight[0])[0]

    for function in (step, lstm_layer):
        assert_close(torch.compile(function, backend="eager")(x), function(x))
    for function in (step, lstm_layer, lambda x: mxnet.CTCLoss(x[:, None], x[:1, :2].abs().ceil())):
        for trace in (lambda f: torch.jit.trace(f, x), lambda f: make_fx(f)(x), lambda f: f(x.to("meta"))):
            with warnings.catch_warnings(action="ignore"), pytest.raises((NotImplementedError, TypeError)):
                trace(function)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
    assert_close(lstm_layer(torch._neg_view(-x)), lstm_layer(x))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.loss = (
            LSTM(4, 3, 2, bidirectional=True, proj_size=2, batch_first=True),
            CTCLoss(batch_first=True),
        )
        self.gru = GRU(4, 4, batch_first=True)

    def forward(self, x, targets, lengths):
        state = x.new_ones(4, x.shape[0], 2), x.new_ones(4, x.shape[0], 3)
        return self.loss(self.lstm(self.gru(x)[0], state, lengths)[0], targets, lengths)


def test_a_model_is_traced_saved_exported_and_drawn(on_hardware, tmp_path):
    needs_torchscript()

    def batch(size, frames):
        return tuple(map(on_hardware.put, (torch.randn(size, frames, 4), [[1, 2]] * size, [frames - 1] * size)))

    model, example, other = Model().to(on_hardware.device), batch(2, 5), batch(3, 8)
    torch.jit.save(torch.jit.trace(model, example), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*other), model(*other))
    torch.export.save(torch.export.export(model, example), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(*example), model(*example))
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, example)
    assert b"ctckit::lstm" in b"".join(path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("shapes", [[(5, 2, 9), (1, 2, 3)], [(5, 7, 4), (1, 2, 3)], [(5, 2, 4), (1, 2, 2)]])
def test_a_traced_layer_checks_what_it_is_given(shapes):
    needs_torchscript()
    x, h = torch.zeros(5, 2, 4), torch.zeros(1, 2, 3)
    traced, (other_x, other_h) = torch.jit.trace(LSTM(4, 3), (x, (h, h))), map(torch.zeros, shapes)
    with pytest.raises(RuntimeError, match="must be shaped"):
        traced(other_x, (other_h, other_h))
    with pytest.raises(RuntimeError, match="float64"):
        traced(x.double(), (h, h))


def test_backward_operators_check_their_buffers(on):
    x, lengths = problem(on)
    rest = x, on.put([[1], [2]]), lengths, None, 0, "none", False, False, True, True, None
    result, saved = torch.ops.ctckit.ctc_loss(*rest, True)
    for upstream, kept in ((result[:1], saved), (result.float(), saved), (result, saved[:-1])):
        with pytest.raises(ValueError, match=r"(upstream|saved) must be"):
            torch.ops.ctckit.ctc_loss_backward(upstream, kept, *rest)


@pytest.mark.parametrize(
    "call",
    [
        lambda packed: ctckit.ctc_loss(packed, [[1]]),
        lambda packed: ctckit.ctc_loss(torch.zeros(2, 1, 3), packed),
        lambda packed: ctckit.sequence_last(torch.zeros(2, 1), packed),
        lambda packed: ctckit.BeamDecoder("_ab").decode(packed),
        ctckit.greedy_decode,
        ctckit.sequence_reverse,
        LSTMCell(3, 2),
    ],
)
def test_a_packed_sequence_is_named(call):
    with pytest.raises(TypeError, match="is a PackedSequence"):
        call(pack_padded_sequence(torch.zeros(2, 1, 3), [2]))
