"""The layers against recorded vectors, closed forms and the float64 reference."""

import itertools

import numpy as np
import pytest
import torch

from ctckit.nn import GRU, LSTM
from ctckit.rnn.layer import ACTIVATIONS
from tests.helpers import FLOATS, Target, assert_recorded, each_vector, relative_error, same_bits
from tests.rnn.cases import assert_exact, call, count_states, each_kind, exact, float32_precision, make, problem, run


@each_vector("torch_lstm")
def test_recorded_from_torch(on, case):
    x = on.put(case["in_input"], grad=True)
    module = LSTM(**case["attrs"], device=on.device, dtype=x.dtype)
    module.load_state_dict({name: torch.tensor(case[f"in_{name}"]) for name in module.state_dict()})
    state = {name: on.put(case[f"in_{name}"], grad=True) for name in ("h0", "c0") if f"in_{name}" in case}
    with float32_precision("ieee"):
        output, (h, c) = module(x, tuple(state.values()) or None, case.get("in_lengths"))
        results = {"output": output, "h_n": h, "c_n": c}
        torch.autograd.backward(list(results.values()), [on.put(case[f"in_d{name}"]) for name in results])
    for name, result in results.items():
        assert_recorded(result, case, f"out_{name}")
    for name, leaf in {"input": x, **state, **dict(module.named_parameters())}.items():
        assert_recorded(leaf.grad, case, f"grad_{name}")


@each_vector("onnx_lstm", without=("clip", "hard_sigmoid", "input_forget"))  # options that we do not have
def test_recorded_from_onnx_runtime(on, case):
    attributes, x = case["attrs"], on.put(case["in_X"])
    units, direction = attributes["hidden_size"], attributes["direction"]
    gate, candidate, state = map(str.lower, attributes.get("activations", ["Sigmoid", "Tanh", "Tanh"]))
    options = {"gate_activation": gate, "candidate_activation": candidate, "state_activation": state}
    options |= {"bidirectional": direction == "bidirectional", "reverse": direction == "reverse"}
    module = LSTM(x.shape[2], units, bias="in_B" in case, peepholes="in_P" in case, device=on.device, **options)
    order, parameters = np.arange(4 * units).reshape(4, units)[[0, 2, 3, 1]].ravel(), {}
    for index, suffix in enumerate(["l0", "l0_reverse"][: len(case["in_W"])]):
        parameters |= {
            f"weight_ih_{suffix}": case["in_W"][index, order],
            f"weight_hh_{suffix}": case["in_R"][index, order],
        }
        for name, bias in zip(("ih", "hh"), case["in_B"][index].reshape(2, -1) if module.bias else [], strict=False):
            parameters[f"bias_{name}_{suffix}"] = bias[order]
        if module.peepholes:
            parameters[f"weight_peephole_{suffix}"] = case["in_P"][index].reshape(3, units)[[0, 2, 1]]
    module.load_state_dict({name: torch.tensor(value) for name, value in parameters.items()})
    initial = (on.put(case["in_initial_h"]), on.put(case["in_initial_c"])) if "in_initial_h" in case else None
    with float32_precision("ieee"):
        output, final = module(x, initial, case.get("in_sequence_lens"))
    assert_recorded(output.unflatten(2, (-1, units)).transpose(1, 2), case, "out_Y")
    for got, name in zip(final, "hc", strict=True):
        want = case[f"out_Y_{name}"]
        if case["name"] == "zero_length":  # ONNX Runtime gives zeros there, and we the initial state
            want = np.where(case["in_sequence_lens"][:, None] == 0, case[f"in_initial_{name}"], want)
        assert_recorded(got, case, f"out_Y_{name}", want)


@pytest.mark.parametrize("options", [{"bidirectional": True, "peepholes": True}, {"reverse": True, "bias": False}])
@each_kind
def test_gradcheck(on, options, kind):
    module = make(on, 2, 2, torch.float64, **options, kind=kind)
    names, count = [name for name, _ in module.named_parameters()], count_states(module)
    leaves = [torch.randn(3, 3, 2), *torch.randn(count, 1 + module.bidirectional, 3, 2), *module.parameters()]

    def function(x, *rest):
        return call(module, x, rest[:count], [3, 0, 2], parameters=dict(zip(names, rest[count:], strict=True)))

    leaves = [on.put(leaf, torch.float64, grad=True) for leaf in leaves]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=on.name == "shim")


@pytest.mark.parametrize("dtype", [*FLOATS, "tf32"], ids=str)
@each_kind
def test_every_precision(on, dtype, kind):
    module = make(on, 9, 37, torch.float32 if dtype == "tf32" else dtype, bidirectional=True, peepholes=True, kind=kind)
    assert_exact(on, module, 7, 11, tf32=dtype == "tf32")


@pytest.mark.parametrize(
    "steps, sequences, inputs, units",
    [
        (0, 2, 3, 5),
        (1, 1, 1, 1),
        (1, 3, 3, 5),
        (130, 1, 5, 64),
        (40, 2, 300, 65),
        (5, 7, 16, 100),
        (3, 101, 7, 17),
    ],
)
@each_kind
def test_sizes(on, steps, sequences, inputs, units, kind):
    assert_exact(on, make(on, inputs, units, bidirectional=sequences > 1, kind=kind), steps, sequences)


@pytest.mark.parametrize("units", [1, 100, 128, 200, 256, 320, 384, 512, 640, 768, 1024, 1536, 2500])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@each_kind
def test_every_size_on_tensor_cores(on_cuda, units, dtype, kind):
    module = make(on_cuda, 24, units, dtype, bidirectional=units < 1500, kind=kind)
    # One unit's bias gradient is three or four sums. Of terms around 0 they can all cancel, and leave only rounding.
    assert_exact(on_cuda, module, 6, 50 if units < 700 else 11, True, mean=float(units == 1))


@pytest.mark.parametrize("shift", range(5))
def test_every_activation_in_every_role(on, shift):
    roles = "gate_activation", "candidate_activation", "state_activation", "output_gate_activation"
    activations = dict(zip(roles, itertools.islice(itertools.cycle(ACTIVATIONS), shift, None), strict=False))
    assert_exact(on, make(on, 4, 21, torch.float64, peepholes=True, reverse=shift % 2, **activations), 3, 4)


@pytest.mark.parametrize("scale", [1e-8, 1e4])
@each_kind
def test_tiny_and_huge_gradients_in_float32(on, scale, kind):
    assert_exact(
        on, make(on, 9, 37, bidirectional=True, peepholes=True, kind=kind), 6, 4, tf32=on.gpu is not None, scale=scale
    )


@each_kind
def test_error_stays_small_over_two_thousand_steps_on_the_cpu(kind):
    on = Target("cpu", torch.device("cpu"), None)
    assert_exact(on, make(on, 9, 37, bidirectional=True, peepholes=True, kind=kind), 2000, 3)


@each_kind
def test_saturated_gates(on, kind):
    module = make(on, 9, 37, bidirectional=True, peepholes=True, kind=kind)
    output = module(on.put(1e30 * torch.randn(4, 2, 9)))[0]
    assert output.abs().max() <= 1 and output.abs().max() > 0.7


def one_unit(on, values, **options):
    module = LSTM(1, 1, device=on.device, dtype=torch.float64, **options)
    state = {name: torch.tensor(values.get(name.split("_l0")[0], 0.0)) for name in module.state_dict()}
    module.load_state_dict({name: value.expand_as(module.state_dict()[name]) for name, value in state.items()})
    return module


def test_the_reset_gate_acts_on_the_hidden_bias_alone(on):
    module = GRU(1, 1, device=on.device, dtype=torch.float64)
    values = {"bias_ih_l0": [0.0, 1, 0.25], "bias_hh_l0": [0.0, 0, 1], "weight_hh_l0": [[0.0], [0], [1]]}
    module.load_state_dict({"weight_ih_l0": torch.zeros(3, 1)} | {name: torch.tensor(v) for name, v in values.items()})
    update, zero = 1 / (1 + np.exp(-1)), on.put([[0]], torch.float64)
    assert module(zero, zero + 3)[1].item() == pytest.approx((1 - update) * np.tanh(0.25 + (3 + 1) / 2) + update * 3)


def test_reverse_direction_starts_at_the_last_real_step(on):
    module = one_unit(on, {"weight_ih": 1.0}, bidirectional=True)
    output, (h, _) = module(on.put([[1], [2], [99]], torch.float64), lengths=2)
    assert output.T.flatten().tolist() == pytest.approx([0.369606, 0.767664, 0, 0.604343, 0.608283, 0], abs=1e-6)
    assert h.flatten().tolist() == [output[1, 0].item(), output[0, 1].item()]


@pytest.mark.parametrize("output_gate, want", [(None, 0.672919), ("linear", 1.105674)])
def test_output_gate_looks_at_the_new_cell(on, output_gate, want):
    values = {"weight_peephole": 1.0, "bias_ih": [0.0, 0, 1, 0]}
    module = one_unit(on, values, peepholes=True, output_gate_activation=output_gate)
    zero = on.put([[0]], torch.float64)
    _, (h, c) = module(zero, (zero, zero + 1))
    assert (h.item(), c.item()) == pytest.approx((want, 1.287829), abs=1e-6)


@each_kind
def test_padding_spoils_no_weights_gradient_when_x_wants_none(on, kind):
    module = make(on, 3, 5, torch.float64, bidirectional=True, kind=kind)
    x, state, lengths, upstream = problem(on, module, 4, 3)
    torch.autograd.backward(call(module, x.detach(), state, lengths), upstream)
    want = exact(module, x, state, lengths, upstream)
    assert all(relative_error(parameter.grad, want[name]) < 1e-12 for name, parameter in module.named_parameters())


@float32_precision("ieee")  # with TF32, each tier rounds in its own way
@each_kind
def test_chunks_equal_one_call(on, kind):
    module, x = make(on, 5, 20, num_layers=2, peepholes=True, kind=kind), on.put(torch.randn(12, 3, 5))
    whole, state, parts = module(x)[0], None, []
    for chunk in x.split([5, 0, 1, 6]):
        output, state = module(chunk, state)
        parts.append(output)
    assert relative_error(torch.cat(parts), whole) < 1e-6


@each_kind
def test_same_bits_on_every_run_and_thread_count(on_hardware, threads, kind):
    module = make(on_hardware, 64, 96, bidirectional=True, peepholes=True, kind=kind)
    arguments = problem(on_hardware, module, 40, 21)
    threads(1)
    first = run(module, *arguments)
    for count in (2, 5, 8):
        threads(count)
        assert all(map(same_bits, run(module, *arguments).values(), first.values()))


@each_kind
def test_bad_lengths_on_the_gpu_mark_their_sequence(on_gpu, kind):
    for dtype in (torch.float32, torch.float64):
        module, x = (
            make(on_gpu, 9, 37, dtype, bidirectional=True, peepholes=True, kind=kind),
            on_gpu.put(torch.randn(4, 4, 9), dtype, True),
        )
        output, *final = call(module, x, None, on_gpu.put([5, 3, -1, 2**32 + 1]))
        assert all(result[:, [0, 2, 3]].isnan().all() for result in (output, *final))
        assert torch.equal(output[:, 1], module(x, lengths=[3] * 4)[0][:, 1])
        (dx,) = torch.autograd.grad(output, x, torch.ones_like(output))
        assert dx[:3, 1].all() and not dx[:, [0, 2, 3]].any()
