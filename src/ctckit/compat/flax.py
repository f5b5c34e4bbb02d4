"""flax.nnx's recurrent layers, with their parameters as they are. docs/jax.md lists what differs."""

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import numpy as jnp

from ctckit.frontends.jax.rnn import allows_tf32
from ctckit.jax import gru, lstm
from ctckit.runtime.arrays import Array
from ctckit.sequence import sequence_reverse

__all__ = ["RNN", "Bidirectional"]
_ACTIVATIONS = {jax.nn.sigmoid: "sigmoid", jnp.tanh: "tanh", jax.nn.relu: "relu"}


def _kind_of(thing: object) -> str:
    """Names its class with its package, since flax.linen's have the same names as flax.nnx's."""
    return f"{type(thing).__module__}.{type(thing).__name__}"


def _linear_layers(cell: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns those that take the input, and those that take the hidden state, in torch's order of gates."""
    if type(cell) is nnx.LSTMCell:
        return (cell.ii, cell.if_, cell.ig, cell.io), (cell.hi, cell.hf, cell.hg, cell.ho)
    if type(cell) in (nnx.OptimizedLSTMCell, nnx.GRUCell):
        return (cell.dense_i,), (cell.dense_h,)
    advice = "; from flax.linen, call ctckit.jax.lstm or gru" if "linen" in type(cell).__module__ else ""
    known = "flax.nnx's LSTMCell, OptimizedLSTMCell and GRUCell"
    raise NotImplementedError(f"ctckit runs {known}, not {type(cell).__name__} of {type(cell).__module__}{advice}")


def _check_nothing_else(cell: Any, layers: tuple[Any, ...]) -> None:
    """Refuses a cell that holds more than its layers' kernels and biases, or that computes with them differently."""
    for layer in layers:
        if type(layer) is not nnx.Linear or layer.dot_general is not jax.lax.dot_general:
            raise NotImplementedError(
                f"ctckit reads a cell's kernels and biases alone, so it cannot run this {type(layer).__name__}"
            )
    plain = {"promote_dtype": promote_dtype, "preferred_element_type": None, "dtype": cell.dtype}
    for owner, (name, usual) in itertools.product((cell, *layers), plain.items()):
        if getattr(owner, name, usual) != usual:
            raise NotImplementedError(f"ctckit cannot honour the {name} of this cell's {type(owner).__name__}")
    read = [cell, *layers, *[layer.kernel for layer in layers], *[layer.bias for layer in layers]]
    for path, part in nnx.iter_graph(cell):
        is_state = isinstance(part, nnx.Module | nnx.Variable | jax.Array | np.ndarray)
        if is_state and not isinstance(part, nnx.RngState) and not any(part is each for each in read):
            raise NotImplementedError(f"ctckit would pass over {'.'.join(map(str, path))} of this {_kind_of(cell)}")


def _forbids_tf32(cell: Any) -> bool:
    """Says whether one of its linear layers has a `precision` of its own that asks for more."""
    layers = itertools.chain(*_linear_layers(cell))
    precisions = jax.tree.leaves([layer.precision for layer in layers], lambda each: hasattr(each, "_fields"))
    return not all(allows_tf32(str(getattr(each, "name", each))) for each in precisions)


class _Description(NamedTuple):
    """A cell as `ctckit.jax` takes it."""

    weights: dict[str, Array]  # in torch's shapes
    activations: dict[str, Any] | None  # None for a GRU


def _described(cell: Any) -> _Description:
    """Reads a cell, and refuses one that we would not compute as flax does."""
    inputs, hiddens = _linear_layers(cell)
    _check_nothing_else(cell, inputs + hiddens)
    weights = {}
    for side, layers in (("ih", inputs), ("hh", hiddens)):
        kernels = [layer.kernel[...].T for layer in layers]
        biases = [
            jnp.zeros(len(kernel), kernel.dtype) if layer.bias is None else layer.bias[...]
            for layer, kernel in zip(layers, kernels, strict=True)
        ]
        weights[f"w_{side}"] = jnp.concatenate(kernels)
        weights[f"b_{side}"] = jnp.concatenate(biases)
    gate, other = map(_ACTIVATIONS.get, (cell.gate_fn, cell.activation_fn))
    is_gru = type(cell) is nnx.GRUCell
    if gate is None or other is None or (is_gru and (gate, other) != ("sigmoid", "tanh")):
        raise NotImplementedError(
            "ctckit runs an LSTM with sigmoid, tanh or relu, and a GRU with its usual activations"
        )
    activations = {"gate_activation": gate, "candidate_activation": other, "state_activation": other}
    return _Description(weights, None if is_gru else activations)


def _run(
    layers: list[Any], inputs: Array, carries: Any, lengths: Array, rngs: Any, time_major: bool, reverse: bool
) -> tuple[list, Array]:
    """Runs one layer, or two as the two directions. Returns the last carries, and the outputs in the inputs' order."""
    inputs = jnp.asarray(inputs)
    batch, steps = (inputs.shape[1:-1], inputs.shape[0]) if time_major else (inputs.shape[:-2], inputs.shape[-2])
    described = [_described(layer.cell) for layer in layers]
    carries = list(carries)
    sequences = math.prod(batch)
    cell = layers[0].cell
    units = layers[0].cell.hidden_features
    from_zeros = all(
        carry is None and layer.cell.carry_init is None for carry, layer in zip(carries, layers, strict=True)
    )
    for index, layer in enumerate(layers):
        if carries[index] is None:
            carries[index] = layer.cell.initialize_carry(
                (*batch, inputs.shape[-1]), layer.rngs if rngs is None else rngs
            )

    def joined(*parts: Array) -> Array:
        return (jnp.stack(parts) if len(parts) == 2 else parts[0]).astype(cell.dtype or parts[0].dtype)

    state = jax.tree.map(lambda *parts: joined(*[part.reshape(sequences, units) for part in parts]), *carries)
    given = jax.tree.map(joined, *[each.weights for each in described])
    given |= {"lengths": _flat(lengths, batch), "reverse": reverse}
    leading = (steps, sequences) if time_major else (sequences, steps)
    x = joined(inputs.reshape(*leading, inputs.shape[-1]))
    x = x if cell.dtype else x.astype(jnp.result_type(x, given["w_ih"]))
    activations = described[0].activations
    is_exact = any(_forbids_tf32(layer.cell) for layer in layers)
    with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
        if activations is None:
            outputs, last = gru(x, **given, state=None if from_zeros else state, batch_first=not time_major)
        else:
            c, h = state  # flax has them the other way round
            start = None if from_zeros else (h, c)
            outputs, (h, c) = lstm(x, **given, **activations, state=start, batch_first=not time_major)
            last = c, h
    dtype = jnp.result_type(outputs, jax.tree.leaves(carries)[0])  # a wider carry widens what flax's cells return
    last = jax.tree.map(lambda each: each.reshape(len(layers), *batch, units).astype(dtype), last)
    carries = [jax.tree.map(lambda each, index=index: each[index], last) for index in range(len(layers))]
    return carries, outputs.reshape(*inputs.shape[:-1], outputs.shape[-1]).astype(dtype)


def _flat(lengths: Array, batch: tuple[int, ...]) -> Array:
    """Returns one length for each sequence, however many axes the batch has."""
    return None if lengths is None else jnp.broadcast_to(jnp.asarray(lengths), batch or np.shape(lengths)).ravel()


def _chosen(module: object, **given: bool | None) -> list[bool]:
    """Returns each option of a call, or the module's own where the call gives None."""
    return [getattr(module, name) if value is None else value for name, value in given.items()]


class RNN(nnx.RNN):
    """`flax.nnx.RNN` over an `LSTMCell`, an `OptimizedLSTMCell` or a `GRUCell`. Its output is 0 in the padding."""

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        seq_lengths: Array = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: Any = None,
    ) -> Any:
        """Takes and returns what flax's layer does."""
        return_carry, time_major, reverse, keep_order = _chosen(
            self, return_carry=return_carry, time_major=time_major, reverse=reverse, keep_order=keep_order
        )
        (carry,), outputs = _run([self], inputs, [initial_carry], seq_lengths, rngs, time_major, reverse)
        if reverse and not keep_order:
            by_step = outputs if time_major else jnp.moveaxis(outputs, -2, 0)
            steps, *batch, units = by_step.shape
            flat = by_step.reshape(steps, math.prod(batch), units)
            by_step = sequence_reverse(flat, _flat(seq_lengths, tuple(batch))).reshape(by_step.shape)
            outputs = by_step if time_major else jnp.moveaxis(by_step, 0, -2)
        return (carry, outputs) if return_carry else outputs


class Bidirectional(nnx.Bidirectional):
    """`flax.nnx.Bidirectional` over two `RNN`s, flax's or ours. If their cells are alike, both run at once."""

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        rngs: Any = None,
        seq_lengths: Array = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """Takes and returns what flax's layer does, which also ignores `reverse` and `keep_order`."""
        return_carry, time_major = _chosen(self, return_carry=return_carry, time_major=time_major)
        layers: list[Any] = [self.forward_rnn, self.backward_rnn]
        carries = initial_carry or (None, None)
        rngs = self.rngs if rngs is None else rngs
        for layer in layers:
            if type(layer) not in (nnx.RNN, RNN):
                raise NotImplementedError(f"ctckit's Bidirectional takes two RNNs of flax.nnx, not a {_kind_of(layer)}")
        kinds = [(_described(each.cell).activations, each.cell.hidden_features, each.cell.dtype) for each in layers]
        if kinds[0] == kinds[1]:
            carries, both = _run(layers, inputs, carries, seq_lengths, rngs, time_major, reverse=False)
            outputs = jnp.split(both, 2, -1)
        else:
            starts = carries
            carries = []
            outputs = []
            for layer, start, is_reversed in zip(layers, starts, (False, True), strict=True):
                (carry,), output = _run([layer], inputs, [start], seq_lengths, rngs, time_major, is_reversed)
                carries.append(carry)
                outputs.append(output)
        merged = self.merge_fn(*outputs)
        return (tuple(carries), merged) if return_carry else merged
