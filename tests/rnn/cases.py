"""Runs an LSTM or a GRU and its float64 reference on the same numbers."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch

from ctckit.nn import GRU, LSTM
from ctckit.rnn import reference
from ctckit.rnn.layer import Weights
from tests.helpers import array, relative_error

NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_peephole", "weight_hr"
ERROR = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-6, torch.float64: 1e-13, "tf32": 2e-3}
each_kind = pytest.mark.parametrize("kind", [LSTM, GRU], ids=["lstm", "gru"])


@contextlib.contextmanager
def float32_precision(name):
    before = torch.backends.cudnn.rnn.fp32_precision
    torch.backends.cudnn.rnn.fp32_precision = name
    try:
        yield
    finally:
        torch.backends.cudnn.rnn.fp32_precision = before


def make(on, inputs, units, dtype=torch.float32, kind=LSTM, **options):
    """A GRU goes without the options that it lacks."""
    options = {name: value for name, value in options.items() if kind is LSTM or name not in ("peepholes", "proj_size")}
    module = kind(inputs, units, device=on.device, dtype=dtype, **options)
    for name, parameter in module.named_parameters():
        if "peephole" in name:
            torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return module


def misalign(module):
    """Moves each parameter one element off its alignment, as in a flat buffer of all of them."""
    for parameter in module.parameters():
        room = parameter.new_empty(parameter.numel() + 1)
        parameter.data = room[1:].view_as(parameter).copy_(parameter.detach())
    return module


def count_states(module):
    return 2 if isinstance(module, torch.nn.LSTM | torch.nn.LSTMCell) else 1


def call(module, x, state=None, *lengths, parameters=None, **options):
    """The output and each final state. `state` is a sequence for a GRU too."""
    arguments = x, (state[0] if count_states(module) == 1 else tuple(state)) if state else None, *lengths
    if parameters:
        output, final = torch.func.functional_call(module, parameters, arguments, options)
    else:
        output, final = module(*arguments, **options)
    return (output, final) if count_states(module) == 1 else (output, *final)


def run(module, x, state, lengths, upstream, **options):
    """The results, then the gradients of x, of the states if they are given, and of each parameter."""
    results = call(module, x, state, lengths, **options)
    leaves = {"x": x, **dict(zip(("h_0", "c_0"), state or (), strict=False)), **dict(module.named_parameters())}
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    return dict(zip(("output", "h_n", "c_n"), results, strict=False)) | dict(zip(leaves, gradients, strict=True))


def in_episodes(definition, rows, weights, states, starts):
    """The reference, run anew from zeros at each of the steps in `starts`."""
    outputs, passes, edges = [], [], sorted({0, *starts, len(rows)})
    for first, end in itertools.pairwise(edges if len(rows) else [0, 0]):
        states = [*map(np.zeros_like, states)] if first in starts else states
        output, *states, backward = definition(rows[first:end], weights, *states)
        outputs.append(output)
        passes.append((first, end, backward))

    def gradients(d_output, *d_states):
        dx, totals = [], None
        for first, end, backward in reversed(passes):
            own_dx, d_weights, *d_states = backward(d_output[first:end], *d_states)
            d_states = [*map(np.zeros_like, d_states)] if first in starts else d_states
            totals = [
                own if total is None else total + own
                for total, own in zip(totals or [None] * 6, d_weights, strict=True)
            ]
            dx.insert(0, own_dx)
        return np.concatenate(dx), totals, *d_states

    return np.concatenate(outputs), *states, gradients


def exact(module, x, state, lengths, upstream, resets=None):
    x, d_output, *d_final = map(array, (x, *upstream))
    initial, letters = [*map(array, state)] if state else [*map(np.zeros_like, d_final)], "hc"[: len(d_final)]
    parameters = {name: array(parameter) for name, parameter in module.named_parameters()}
    like = {"output": d_output, "x": x, **parameters}
    like |= {f"{letter}_{end}": each for letter, each in zip(letters, initial, strict=True) for end in "n0"}
    results = {name: np.zeros_like(value) for name, value in like.items()}
    activations = module.gate_activation, module.candidate_activation, module.state_activation
    activations += (module.output_gate_activation or module.gate_activation,)
    directions = range(1 + module.bidirectional)
    definition = functools.partial(reference.run, activations=activations) if len(initial) == 2 else reference.run_gru

    def put(end, at, states):
        for letter, each in zip(letters, states, strict=True):
            results[f"{letter}_{end}"][at] = each

    def from_layer(layer, rows, sequence):
        """Runs one sequence up the stack and back. Returns the gradient of `rows`."""
        if layer == module.num_layers:
            results["output"][: len(rows), sequence] = rows
            return d_output[: len(rows), sequence]
        outputs, passes, d_rows = [], [], 0
        for direction in directions:
            order, suffix = -1 if direction or module.reverse else 1, f"_l{layer}{'_reverse' * direction}"
            at = layer * len(directions) + direction, sequence
            weights = Weights(*[parameters.get(name + suffix) for name in NAMES])
            begun = [] if resets is None else np.flatnonzero(resets[: len(rows), sequence].cpu()).tolist()
            starts = begun if order == 1 else [len(rows) - step for step in begun if step]
            output, *final, backward = in_episodes(
                definition, rows[::order], weights, [each[at] for each in initial], starts
            )
            put("n", at, final)
            outputs.append(output[::order])
            passes.append((order, suffix, at, backward))
        d_outputs = np.split(from_layer(layer + 1, np.hstack(outputs), sequence), len(directions), 1)
        for (order, suffix, at, backward), given in zip(passes, d_outputs, strict=True):
            dx, d_weights, *d_initial = backward(given[::order], *[each[at] for each in d_final])
            put("0", at, d_initial)
            d_rows = d_rows + dx[::order]
            for name, gradient in zip(NAMES, d_weights, strict=True):
                if name + suffix in results:
                    results[name + suffix] += gradient
        return d_rows

    for sequence in range(x.shape[1]):
        length = len(x) if lengths is None else lengths[sequence]
        results["x"][:length, sequence] = from_layer(0, x[:length, sequence], sequence)
    return {name: value for name, value in results.items() if state or name not in ("h_0", "c_0")}


def problem(on, module, steps, sequences, scale=1.0, h_scale=1.0, ragged=True, has_state=True, mean=0.0):
    """If ragged, one sequence is full, one empty, and the padding of x and of the upstream gradient is NaN."""
    dtype, directions = module.weight_ih_l0.dtype, 1 + module.bidirectional
    lengths = [steps, 0, *torch.randint(steps + 1, (sequences,)).tolist()][:sequences] if ragged else None
    hidden, rows = module.proj_size or module.hidden_size, module.num_layers * directions
    x, d_output = torch.randn(steps, sequences, module.input_size), torch.randn(steps, sequences, directions * hidden)
    for sequence, length in enumerate(lengths or ()):
        x[length:, sequence] = d_output[length:, sequence] = torch.nan
    (h, d_h), (c, d_c) = torch.randn(2, rows, sequences, hidden), torch.randn(2, rows, sequences, module.hidden_size)
    state = (on.put(h_scale * h / 2, dtype, grad=True), on.put(c, dtype, grad=True)) if has_state else None
    upstream, count = [on.put(scale * (d + mean), dtype) for d in (d_output, d_h, d_c)], count_states(module)
    return on.put(x, dtype, grad=True), state and state[:count], lengths, upstream[: 1 + count]


def assert_exact(on, module, steps, sequences, tf32=False, scale=1.0, h_scale=1.0, resets=0, **kinds):
    """`resets` is the share of steps that have one."""
    arguments = problem(on, module, steps, sequences, scale, h_scale, **kinds)
    options = {"resets": (torch.rand(steps, sequences) < resets).to(on.device)} if resets else {}
    dtype = module.weight_ih_l0.dtype
    with float32_precision("tf32" if tf32 else "ieee"):
        got = run(module, *arguments, **options)
        with torch.no_grad():
            assert torch.equal(call(module, *arguments[:3], **options)[0], got["output"])
    for name, want in exact(module, *arguments, **options).items():
        assert got[name].dtype == dtype
        error = relative_error(got[name], want) / module.num_layers  # the bounds are for a layer
        assert error < ERROR["tf32" if tf32 and dtype == torch.float32 else dtype], (name, error, module)
    for sequence, length in enumerate(arguments[2] or ()):
        assert not got["output"][length:, sequence].any() and not got["x"][length:, sequence].any()
    return got
