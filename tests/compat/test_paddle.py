import dataclasses
import itertools

import numpy as np
import pytest
import torch

from ctckit.compat.paddle import LstmCompute, LstmGrad, LstmValue, lstm_layer, to_lstm
from tests.compat.replay import replay
from tests.helpers import array, assert_recorded, each_vector, relative_error, same_bits
from tests.rnn.cases import float32_precision


@each_vector("paddle_lstm", quirks="paddle")
def test_layer(on, case):
    replay(on, case, lstm_layer, ["hidden", "cell"])


def sequences_of(case):
    starts = case["in_seq_starts"]
    rows = [list(range(start, end)) for start, end in itertools.pairwise(starts)]
    return [sequence[::-1] if case["attrs"]["reversed"] else sequence for sequence in rows]


@each_vector("paddle_lstm", quirks="paddle")
def test_a_layer_made_of_single_steps(on, case):
    compute = LstmCompute(**{name: mode for name, mode in case["attrs"].items() if name != "reversed"})
    gates, weight, bias = (on.put(case[f"in_{name}"]) for name in ("input", "weight", "bias"))
    units = len(weight)
    bias = torch.cat([bias, bias.new_zeros(7 * units - len(bias))])
    cell, active, hidden = gates.new_full((3, len(gates), units), torch.nan)
    dz, d_weight, d_peepholes = torch.full_like(gates, torch.nan), torch.zeros_like(weight), bias.new_zeros(3, units)
    for index, rows in enumerate(sequences_of(case)):
        h, c = (on.put(case[name][index]) if name in case else None for name in ("in_h0", "in_c0"))
        h, history = weight.new_zeros(units) if h is None else h, []
        for row in rows:
            gates[row] += bias[: 4 * units] + h @ weight
            value = LstmValue(gates[row], cell[row], active[row], hidden[row], *bias[4 * units :].view(3, -1), c)
            compute.forward_one_sequence(value)
            history.append((row, value, h))
            h, c = hidden[row], cell[row]
        dh, dc = weight.new_zeros(2, units)
        for row, value, h in history[::-1] if "grad_input" in case else []:
            grad = LstmGrad(dz[row], dc, dh + on.put(case["in_dhidden"][row]), torch.empty_like(dc), *d_peepholes)
            compute.backward_one_sequence(value, grad)
            d_weight += torch.outer(h, dz[row])
            dh, dc = weight @ dz[row], grad.prev_state_grad
        if "grad_c0" in case:
            assert_recorded(dc, case, "grad_c0", case["grad_c0"][index])
    for name, result in {"gates": gates, "cell": cell, "state_active": active, "hidden": hidden}.items():
        assert_recorded(result, case, f"out_{name}")
    if "grad_input" in case:
        d_bias = torch.cat([dz.sum(0), d_peepholes.flatten()])[: len(case["in_bias"])]
        for name, gradient in {"input": dz, "weight": d_weight, "bias": d_bias}.items():
            assert_recorded(gradient, case, f"grad_{name}")


def buffers(put, rows, units):
    """Random ones, whose rows are strided, inside a border that nothing may write to."""
    memory = put(torch.randn(13, rows + 2, 4 * units + 2).half())
    wide, narrow = memory[:2, 1:-1, 1:-1], memory[2:10, 1:-1, 1 : units + 1]
    peepholes, sums = memory[10:, 0, 1 : units + 1], memory[10:, 1, 1 : units + 1]
    value = LstmValue(wide[0], *narrow[:3], *peepholes, narrow[3])
    return value, LstmGrad(wide[1], *narrow[4:7], *sums), memory


@pytest.mark.parametrize("rows, units", [(1, 1), (70, 37)])  # the second is more than one task, block and strip
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_a_batch_step_matches_autograd_and_touches_nothing_else(on, rows, units, dtype, tolerance):
    value, grad, memory = buffers(lambda values: on.put(values, dtype), rows, units)
    before = memory.clone()
    names = "gate_value", "prev_state_value", "check_ig", "check_fg", "check_og"
    z, old, pi, pf, po = leaves = [getattr(value, name).double().clone().requires_grad_() for name in names]
    za, zi, zf, zo = z.chunk(4, 1)
    a, i, f = za.tanh(), (zi + old * pi).sigmoid(), (zf + old * pf).sigmoid()
    c = a * i + old * f
    o = (zo + c * po).sigmoid()
    h = o * c.tanh()
    dz, d_old, *sums, dc = torch.autograd.grad(
        [h, c], [*leaves, c], [grad.output_grad.double(), grad.state_grad.double()]
    )
    wanted = {"gate_value": torch.cat([a, i, f, o], 1), "state_value": c, "state_active_value": c.tanh()}
    wanted |= {"output_value": h, "gate_grad": dz, "prev_state_grad": d_old, "state_grad": dc}
    wanted |= {f"{name}_grad": getattr(grad, f"{name}_grad") + part for name, part in zip(names[2:], sums, strict=True)}
    LstmCompute().forward_batch(value)
    LstmCompute().backward_batch(value, grad)
    for name, want in wanted.items():
        buffer = (vars(value) | vars(grad))[name]
        assert relative_error(buffer, want) < tolerance, name
        buffer.copy_(before.as_strided(buffer.shape, buffer.stride(), buffer.storage_offset()))
    assert same_bits(memory, before)


def test_with_no_previous_state(on):
    for put in (lambda values: on.put(values, torch.float32), lambda values: values.float().numpy()):
        value, grad, _ = buffers(put, 3, 5)
        value.prev_state_value, grad.check_og_grad = None, None
        sums, d_old = array(grad.check_ig_grad), array(grad.prev_state_grad)
        LstmCompute().forward_batch(value)
        LstmCompute().backward_batch(value, grad)
        assert not grad.gate_grad[:, 10:15].any() and (array(grad.check_ig_grad) == sums).all()
        assert (array(grad.prev_state_grad) != d_old).all()
        LstmCompute().backward_batch(value, dataclasses.replace(grad, prev_state_grad=None))


@pytest.mark.parametrize("dtype, options", [(torch.float16, {}), (torch.float32, {"allow_tf32": True})], ids=str)
def test_the_layer_on_tensor_cores_with_an_empty_sequence(on, dtype, options):
    exact = [(0.3 * torch.randn(shape)).half().double() for shape in ((12, 64), (16, 64), (1, 112), (3, 16), (3, 16))]
    results = []
    for kind in (torch.float64, dtype):
        x, *others = leaves = [on.put(tensor, kind, grad=True) for tensor in exact]
        hidden, cell = lstm_layer(x, [0, 5, 5, 12], *others, reversed=True, **options)
        assert hidden.dtype == cell.dtype == kind and not cell.requires_grad
        results.append([hidden, cell, *torch.autograd.grad(hidden.square().sum(), leaves)])
    assert all(relative_error(got, want) < 5e-3 for want, got in zip(*results, strict=True))


@each_vector("paddle_lstm", without=["saturated"])  # the module's sigmoid is not clamped
def test_weights_load_into_the_module(case):
    rng, width = np.random.default_rng(0), case["in_input"].shape[1]
    rotation, shift = np.linalg.qr(rng.normal(size=(width, width)))[0], rng.normal(size=width)
    lengths = np.diff(case["in_seq_starts"]).tolist()
    state = (torch.tensor(case["in_h0"])[None], torch.tensor(case["in_c0"])[None]) if "in_h0" in case else None
    for x, projection in ((case["in_input"], ()), ((case["in_input"] - shift) @ rotation.T, (rotation, shift))):
        module = to_lstm(case["in_weight"], case["in_bias"], *projection, **case["attrs"])
        padded = torch.nn.utils.rnn.pad_sequence(torch.tensor(x, dtype=module.weight_hh_l0.dtype).split(lengths))
        with float32_precision("ieee"):
            output = module(padded, state, lengths)[0]
        assert_recorded(torch.cat([output[:length, n] for n, length in enumerate(lengths)]), case, "out_hidden")


def test_from_config():
    compute = LstmCompute.from_config({"name": "lstm", "active_type": "relu", "active_state_type": ""})
    assert vars(compute) == {"active_node": "relu", "active_gate": "sigmoid", "active_state": ""}


def step(**changes):
    value = buffers(lambda values: values.float().numpy(), 2, 3)[0]
    LstmCompute().forward_batch(dataclasses.replace(value, **changes))


X, WEIGHT, BIAS = np.zeros((3, 8)), np.zeros((2, 8)), np.zeros(14)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: LstmCompute("softmax"), "active_node must be 'sigmoid' or 'relu' or 'tanh' or 'linear'"),
        (lambda: LstmCompute.from_config({"active_gate": "tanh"}), "keys are active_type, active_gate_type"),
        (lambda: LstmCompute().backward_batch(LstmValue(*[X] * 7), None), "grad must be an LstmGrad"),
        (lambda: LstmCompute().forward_one_sequence(LstmValue(*[X] * 7)), r"gate_value must be shaped \(4H,\)"),
        (lambda: step(gate_value=np.zeros((2, 13), "f4")), r"gate_value must be shaped \(B, 4H\)"),
        (lambda: step(state_value=np.zeros((2, 4), "f4")), r"state_value must be shaped \(2, 3\), not \(2, 4\)"),
        (lambda: step(state_value=np.zeros((2, 3))), r"same kind, device and dtype \(float32\)"),
        (lambda: step(state_value=np.zeros((3, 2), "f4").T), "dense along its last axis"),
        (lambda: step(output_value=np.broadcast_to(np.zeros(3, "f4"), (2, 3))), "neither read-only nor broadcast"),
        (lambda: step(check_og=None), "check_og must be a NumPy array or a torch tensor"),
        (lambda: lstm_layer(X, [0, 2], WEIGHT, BIAS), "seq_starts must rise from 0 to the input's 3 rows"),
        (lambda: lstm_layer(X, [0, 3], WEIGHT.T, BIAS), r"weight must be shaped \[H, 4H\]"),
        (lambda: lstm_layer(X, [0, 3], WEIGHT, BIAS[1:]), "bias must have 7H = 14 entries"),
        (lambda: lstm_layer(X[:, 1:], [0, 3], WEIGHT, BIAS), r"input must be shaped \[M, 8\]"),
        (lambda: lstm_layer(X, [0, 3], WEIGHT, BIAS, X), r"h0 must be shaped \[1, 2\]"),
        (lambda: lstm_layer(X, [0, 3], torch.tensor(WEIGHT), BIAS), "weight must be the same kind of array"),
    ],
)
def test_a_mistake_says_what_was_expected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
