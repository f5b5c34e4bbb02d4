"""The other tests' cases, through JAX: the results must have the bits of torch's, which those tests check."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp

import ctckit
from tests.helpers import FLOATS, array, relative_error, same_bits
from tests.loss.cases import ragged
from tests.rnn import cases as rnn
from tests.transducer import cases as transducer


def to_jax(value):
    if isinstance(value, torch.Tensor):
        return jnp.asarray(array(value), str(value.dtype).removeprefix("torch."))
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def leaves(result):
    if dataclasses.is_dataclass(result):
        result = [value for value in vars(result).values() if value is not None]
    return [leaf for each in result for leaf in leaves(each)] if isinstance(result, list | tuple) else [result]


def assert_same(got, want):
    for own, other in zip(leaves(got), leaves(want), strict=True):
        assert isinstance(own, jax.Array) and f"torch.{own.dtype}" == str(other.dtype)
        np.testing.assert_array_equal(np.asarray(own, np.float64), array(other), strict=True)


def assert_like_torch(function, *arguments):
    """With everything traced, and then with the integers on the host."""
    want = function(*arguments)
    assert_same(jax.jit(function)(*map(to_jax, arguments)), want)
    assert_same(function(*[to_jax(each) if each.is_floating_point() else each.tolist() for each in arguments]), want)


def assert_gradients_like_torch(function, floats, integers):
    want = function(*floats, *integers)
    upstream = torch.randn_like(want)

    def both(upstream, floats, integers):
        result, pull_back = jax.vjp(lambda *given: function(*given, *integers), *floats)
        return result, pull_back(upstream)

    got = jax.jit(both)(*jax.tree.map(to_jax, (upstream, floats, integers)))
    assert_same(got, (want, torch.autograd.grad(want, floats, upstream)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_losses_in_each_precision(on, dtype):
    logits, *labelling = ragged(14, 3, 5, 4, dtype).on(on, grad=True)
    assert_gradients_like_torch(ctckit.ctc_loss, [logits], labelling)
    case = transducer.ragged(3, 6, 4, 5, dtype, transducer.DURATIONS)

    def tdt(logits, timing, *labelling):
        return ctckit.transducer_loss(
            logits, *labelling, 0, "none", duration_logits=timing, durations=case.durations, sigma=0.1
        )

    logits, *labelling = case.on(on, grad=True)
    assert_gradients_like_torch(tdt, [logits, on.put(case.duration_logits, grad=True)], labelling)


def test_the_losses_other_forms(on):
    logits, targets, frames, lengths = ragged(14, 3, 5, 4).on(on)
    options = {"batch_first": True, "normalize": False, "delay_penalty": 0.1}
    assert_like_torch(
        functools.partial(ctckit.ctc_loss_and_grad, **options), logits.transpose(0, 1), targets, frames, lengths
    )
    assert_like_torch(ctckit.ctc_posteriors, logits[:, 0], targets[0])
    joined = torch.cat([row[:length] for row, length in zip(targets, lengths, strict=True)])
    assert_like_torch(ctckit.ctc_loss, logits, joined, frames, lengths)
    assert_like_torch(ctckit.ctc_loss, logits[:, :0], targets[:0].flatten(), frames[:0], lengths[:0])
    assert_like_torch(ctckit.transducer_loss_and_grad, *transducer.ragged(3, 6, 4, 5).on(on))
    assert_same(
        ctckit.ctc_loss(to_jax(logits), [[1, 2], [], [3]], to_jax(frames)),
        ctckit.ctc_loss(logits, [[1, 2], [], [3]], frames),
    )


def test_decoding_and_alignment(on):
    scores, targets, frames, lengths = ragged(14, 3, 5, 4).on(on)
    assert_like_torch(functools.partial(ctckit.greedy_decode, confidence=True), scores, frames)
    assert_like_torch(lambda x, allowed: ctckit.greedy_decode(x, allowed=allowed), scores[:, 0], on.put([1, 3]))
    assert_like_torch(ctckit.forced_align, scores, targets, frames, lengths)
    assert_like_torch(functools.partial(ctckit.forced_align, wildcard=True), scores[:, 0], on.put([1, 5, 2]))


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_sequence_functions(on, batch_first):
    x, lengths = on.put(torch.randn(4, 4, 2, 3), grad=True), on.put([4, 0, 1, 3])
    for function in (
        functools.partial(ctckit.sequence_mask, value=-2.5),
        ctckit.sequence_last,
        ctckit.sequence_reverse,
    ):
        function = functools.partial(function, batch_first=batch_first)
        assert_gradients_like_torch(function, [x], [lengths])
        assert_like_torch(function, (9 * x[..., 0, 0]).detach().double(), lengths)


@rnn.each_kind
@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float32, {"bidirectional": True, "peepholes": True}),
        (torch.float64, {"reverse": True, "bias": False}),
        (torch.float16, {}),
        (torch.bfloat16, {"bidirectional": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_resets", [False, True])
def test_the_layers(on, kind, dtype, options, has_resets):
    module = rnn.make(on, 5, 24, dtype, kind, **options)
    x, state, lengths, upstream = problem = rnn.problem(on, module, 9, 4)
    resets = torch.rand(9, 4) < 0.3 if has_resets else None
    ends = ["_l0", "_l0_reverse"][: 1 + module.bidirectional]
    names = dict(zip(("w_ih", "w_hh", "b_ih", "b_hh", "peepholes"), rnn.NAMES, strict=False))

    def by_direction(values):
        return values if module.bidirectional else values[0]

    def weights_in(named):
        present = {key: name for key, name in names.items() if f"{name}_l0" in named}
        return {
            key: by_direction(torch.stack([torch.as_tensor(named[name + end]) for end in ends]))
            for key, name in present.items()
        }

    def layer(x, state, weights):
        function, state = (ctckit.jax.gru, state[0]) if len(state) == 1 else (ctckit.jax.lstm, state)
        bounds = {"lengths": jnp.array(lengths), "resets": jnp.array(resets.numpy()) if has_resets else None}
        return jax.tree.leaves(function(x, **weights, state=state, **bounds, reverse=module.reverse))

    given = x, [*map(by_direction, state)], weights_in(dict(module.named_parameters()))
    with jax.default_matmul_precision("highest"), rnn.float32_precision("ieee"):
        results, pull_back = jax.vjp(jax.jit(layer), *jax.tree.map(to_jax, given))
        gradients = pull_back([to_jax(upstream[0]), *[to_jax(by_direction(each)) for each in upstream[1:]]])
        jax.block_until_ready(gradients)  # the shim runs one kernel at a time
        found = rnn.run(module, *problem, resets=resets)
    states = [[by_direction(found[f"{letter}_{end}"]) for letter in "hc"[: len(state)]] for end in "n0"]
    want = [found["output"], *states[0]], (found["x"], states[1], weights_in(found))
    for own, other in zip(jax.tree.leaves((results, gradients)), jax.tree.leaves(want), strict=True):
        own = np.array(own, np.float64)
        # On a GPU, cuBLAS may choose otherwise with a handle of our own.
        assert relative_error(own, other) < rnn.ERROR[dtype] if on.name == "cuda" else same_bits(own, other)


@pytest.mark.parametrize("argument, value", [(1, 0), (1, 5), (1, -(2**40)), (2, 15), (2, -1), (3, 5), (3, 2**32 + 1)])
def test_a_bad_traced_value_marks_its_sequence_alone(on, argument, value):
    good = [*map(to_jax, ragged(14, 2, 5, 4).on(on))]
    bad = [*good[:argument], good[argument].at[(0,) * good[argument].ndim].set(value), *good[argument + 1 :]]

    @jax.jit
    def everything(logits, targets, frames, lengths):
        joined = logits.swapaxes(0, 1)[:, :, None] + jnp.zeros((5, 1))
        losses, gradient = ctckit.ctc_loss_and_grad(logits, targets, frames, lengths)
        alignment, total = (
            ctckit.forced_align(logits, targets, frames, lengths),
            ctckit.ctc_loss(logits, targets, frames, lengths),
        )
        others = ctckit.transducer_loss(joined, targets, frames, lengths, reduction="none")
        output, h = ctckit.jax.gru(logits, jnp.ones((6, 5)), jnp.ones((6, 2)), lengths=frames)
        by_sequence = losses, others, abs(gradient).sum((0, 2)), alignment.scores, alignment.tokens.lengths
        return total, jnp.stack(
            [*by_sequence, ctckit.greedy_decode(logits, frames).lengths, output.sum((0, 2)), h.sum(1)], 1
        )

    (total, got), (_, want) = everything(*bad), everything(*good)
    expected = [np.nan, np.nan, 0, -np.inf, -1, *([-1, np.nan, np.nan] if argument == 2 else want[0, 5:])]
    np.testing.assert_array_equal(got, [expected, want[1]])
    assert np.isnan(total) and np.isfinite(want).all()
