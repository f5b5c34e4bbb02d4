"""Runs one LSTM layer and its float64 reference on the same numbers."""

import contextlib

import numpy as np
import torch

from ctckit.nn import LSTM
from ctckit.rnn import reference
from ctckit.rnn.layer import Weights
from tests.helpers import array, relative_error

NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_peephole"
ERROR = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-6, torch.float64: 1e-13, "tf32": 2e-3}


@contextlib.contextmanager
def float32_precision(name):
    before = torch.backends.cudnn.rnn.fp32_precision
    torch.backends.cudnn.rnn.fp32_precision = name
    try:
        yield
    finally:
        torch.backends.cudnn.rnn.fp32_precision = before


def make(on, inputs, units, dtype=torch.float32, **options):
    module = LSTM(inputs, units, device=on.device, dtype=dtype, **options)
    for name, parameter in module.named_parameters():
        if "peephole" in name:
            torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return module


def run(module, x, state, lengths, upstream):
    """The three results, then the gradients of x, h, c and each parameter."""
    output, (h, c) = module(x, state, lengths)
    gradients = torch.autograd.grad((output, h, c), (x, *state, *module.parameters()), upstream)
    names = "output", "h_n", "c_n", "x", "h_0", "c_0", *dict(module.named_parameters())
    return dict(zip(names, (output, h, c, *gradients), strict=True))


def exact(module, x, state, lengths, upstream):
    x, h_0, c_0, d_output, d_h, d_c = map(array, (x, *state, *upstream))
    parameters = {name: array(parameter) for name, parameter in module.named_parameters()}
    like = {"output": d_output, "h_n": h_0, "c_n": c_0, "x": x, "h_0": h_0, "c_0": c_0, **parameters}
    results = {name: np.zeros_like(value) for name, value in like.items()}
    activations = module.gate_activation, module.candidate_activation, module.state_activation
    activations += (module.output_gate_activation or module.gate_activation,)
    for direction, suffix in enumerate(["_l0", "_l0_reverse"][: len(h_0)]):
        weights = Weights(*[parameters.get(name + suffix) for name in NAMES])
        units = slice(direction * module.hidden_size, (direction + 1) * module.hidden_size)
        for sequence, length in enumerate(lengths):
            steps, at = np.arange(length)[:: -1 if direction or module.reverse else 1], (direction, sequence)
            results["output"][steps, sequence, units], results["h_n"][at], results["c_n"][at], backward = reference.run(
                x[steps, sequence], weights, h_0[at], c_0[at], activations
            )
            dx, d_weights, results["h_0"][at], results["c_0"][at] = backward(
                d_output[steps, sequence, units], d_h[at], d_c[at]
            )
            results["x"][steps, sequence] += dx
            for name, gradient in zip(NAMES, d_weights, strict=True):
                if name + suffix in results:
                    results[name + suffix] += gradient
    return results


def problem(on, module, steps, sequences, scale=1.0, h_scale=1.0):
    """Ragged, with one sequence full, one empty, and NaN in the padding of x and of the upstream gradient."""
    dtype, directions = module.weight_ih_l0.dtype, 1 + module.bidirectional
    lengths = [steps, 0, *torch.randint(steps + 1, (sequences,)).tolist()][:sequences]
    x, d_output = (
        torch.randn(steps, sequences, module.input_size),
        torch.randn(steps, sequences, directions * module.hidden_size),
    )
    for sequence, length in enumerate(lengths):
        x[length:, sequence] = d_output[length:, sequence] = torch.nan
    h, c, d_h, d_c = torch.randn(4, directions, sequences, module.hidden_size)
    state = on.put(h_scale * h / 2, dtype, grad=True), on.put(c, dtype, grad=True)
    return (
        on.put(x, dtype, grad=True),
        state,
        lengths,
        [on.put(scale * d, dtype) for d in (d_output, d_h, d_c)],
    )


def assert_exact(on, module, steps, sequences, tf32=False, scale=1.0, h_scale=1.0):
    arguments = problem(on, module, steps, sequences, scale, h_scale)
    dtype = module.weight_ih_l0.dtype
    with float32_precision("tf32" if tf32 else "ieee"):
        got = run(module, *arguments)
        with torch.no_grad():
            assert torch.equal(module(*arguments[:3])[0], got["output"])
    for name, want in exact(module, *arguments).items():
        assert got[name].dtype == dtype
        assert relative_error(got[name], want) < ERROR["tf32" if tf32 and dtype == torch.float32 else dtype], name
    for sequence, length in enumerate(arguments[2]):
        assert not got["output"][length:, sequence].any() and not got["x"][length:, sequence].any()
    return got
