"""Reads a transducer's torch modules as the network and the weights that its search takes."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ctckit.frontends.torch import device_of, gate
from ctckit.frontends.torch.devices import NAMES
from ctckit.nn.gru import GRU
from ctckit.nn.lstm import LSTM
from ctckit.rnn import layer as recurrent
from ctckit.rnn.layer import Activations
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.runtime.devices import Device
from ctckit.transducer_search import plan
from ctckit.transducer_search.beam import Call, Searches
from ctckit.transducer_search.network import (
    CONVOLUTION,
    LONGEST_CONTEXT,
    Found,
    LayerWeights,
    Network,
    Rules,
    State,
    Weights,
)

T = TypeVar("T")
_OPERATION = "a transducer's search"
_MOST_WEIGHTS = 2**31 - 1  # of one matrix; the GPU's kernels count them in 32 bits
_EMBEDDING_ALIGNMENT = 16  # bytes, which the GPU reads at once
_RECURRENT_STEMS = LayerWeights("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_peephole")
_KINDS: dict[str, tuple[type[nn.Module], ...]] = {
    "embedding": (nn.Embedding,),
    "predictor": (nn.LSTM, nn.GRU, nn.Conv1d, LSTM, GRU),
    "projection": (nn.Linear,),
    "joint": (nn.Linear,),
}


class Modules(NamedTuple):
    """A transducer's modules, which its searches read afresh at each call.

    The logits at a frame are `joint(activation(frame + projection(predictor(embedding(labels so far)))))`.
    """

    embedding: nn.Module
    predictor: nn.Module
    projection: nn.Module | None
    joint: nn.Module
    activation: int  # its place in JOINT_ACTIVATIONS
    durations: tuple[int, ...]

    def search(self, rules: Rules, encoded: Tensor, lengths: Integers, state: State | None = None) -> Found:
        """Searches `(B, T, J)` frames greedily, with the weights as they are now."""

        def run(device: Device, network: Network, weights: Weights, frames: Tensor) -> Found:
            moved_state = None if state is None else State(*[each.to(frames.device) for each in state])
            return plan.search(device, network, weights, rules, frames, lengths, moved_state)

        return self._on_plain_memory(rules, encoded, run)

    def search_beams(
        self, rules: Rules, searches: Searches, name: str, encoded: Tensor, lengths: np.ndarray | None
    ) -> None:
        """Takes beam searches through their next `(B, T, J)` frames, which errors call `name`."""

        def run(device: Device, network: Network, weights: Weights, frames: Tensor) -> None:
            if searches.states is not None:
                searches.states = searches.states.to(frames.device)
            view = checks.scores_view(name, frames, device, batch_first=True)
            searches.advance(Call(device, network, weights, rules, view, name), lengths)

        self._on_plain_memory(rules, encoded, run)

    def _on_plain_memory(
        self, rules: Rules, encoded: Tensor, run: Callable[[Device, Network, Weights, Tensor], T]
    ) -> T:
        """Reads the modules, and calls `run` with weights and frames whose addresses a kernel may be given."""
        with torch.no_grad():
            network, weights = self.read(rules)
            if encoded.shape[2] != network.joint_size:
                raise ValueError(f"encoded has {encoded.shape[2]} values a frame, but joint takes {network.joint_size}")
            if encoded.device != weights.joint.device:
                raise ValueError(f"encoded is on {encoded.device}, but the weights are on {weights.joint.device}")

            def on_dense_weights(frames: Tensor, *tensors: Tensor | None) -> T:
                dense_weights = _gathered([None if tensor is None else tensor.contiguous() for tensor in tensors])
                if dense_weights.embedding.data_ptr() % _EMBEDDING_ALIGNMENT:
                    dense_weights = dense_weights._replace(embedding=dense_weights.embedding.clone())
                return run(device_of(frames), network, dense_weights, frames)

            return gate.directly(_OPERATION, on_dense_weights, encoded.to(weights.joint.dtype), *_listed(weights))

    def read(self, rules: Rules) -> tuple[Network, Weights]:
        """Checks the modules, and that they fit one another and the rules."""
        for name, kinds in _KINDS.items():
            module = getattr(self, name)
            if name == "projection" and module is None:
                continue
            _check_kind(name, module, kinds)
            _refresh_weights(module)
        if self.embedding.max_norm is not None:
            raise ValueError("embedding has a max_norm, which the search cannot apply")

        weights = self._weights()
        _check_types(weights)
        network = self._network(weights)
        _check_shapes(network, weights)
        _check_labels(network, len(weights.embedding), rules)
        return network, weights

    def _weights(self) -> Weights:
        if isinstance(self.predictor, nn.Conv1d):
            layers = [_convolution(self.predictor)]
            output_size = self.predictor.out_channels
        else:
            assert isinstance(self.predictor, nn.RNNBase)
            layers = _recurrent_layers(self.predictor)
            output_size = self.predictor.proj_size or self.predictor.hidden_size

        joint = _parameter(self.joint, "weight")
        if self.projection is None:
            projection = torch.eye(output_size, dtype=joint.dtype, device=joint.device)
            projection_bias = None
        else:
            projection = _parameter(self.projection, "weight")
            projection_bias = _parameter(self.projection, "bias")
        if projection.shape != (joint.shape[1], output_size):
            between = "there is no projection" if self.projection is None else f"projection is {self.projection}"
            raise ValueError(f"predictor gives {output_size} values and joint takes {joint.shape[1]}, but {between}")

        embedding = _parameter(self.embedding, "weight")
        weights = Weights(embedding, layers, projection, projection_bias, joint, _parameter(self.joint, "bias"))
        if getattr(self.predictor, "proj_size", 0):
            return _with_h_unprojected(weights, self.predictor)
        return weights

    def _network(self, weights: Weights) -> Network:
        predictor = self.predictor
        first_layer = weights.layers[0]
        if isinstance(predictor, nn.Conv1d):
            cell = CONVOLUTION
            context = first_layer.input.shape[2]
            groups = predictor.groups
        else:
            cell = recurrent.GRU if isinstance(predictor, nn.GRU) else recurrent.LSTM
            context = 1
            groups = 1
        activations = Activations()
        if isinstance(predictor, LSTM):
            names = predictor.gate_activation, predictor.candidate_activation, predictor.state_activation
            activations = Activations.named(*names, predictor.output_gate_activation)
        return Network(
            dtype=NAMES[weights.joint.dtype],
            cell=cell,
            cell_activations=activations,
            peepholes=first_layer.peepholes is not None,
            layers=len(weights.layers),
            embedding_size=weights.embedding.shape[1],
            context=context,
            groups=groups,
            units=weights.projection.shape[1],
            joint_size=weights.joint.shape[1],
            joint_activation=self.activation,
            classes=weights.joint.shape[0] - len(self.durations),
            durations=self.durations,
        )


def _parameter(module: nn.Module, name: str) -> Tensor:
    """Returns a module's parameter, or None if it has none of that name."""
    return getattr(module, name, None)  # type: ignore[return-value]


def _check_kind(name: str, module: object, kinds: tuple[type[nn.Module], ...]) -> None:
    """Checks a module's class, and that it has that class's `forward`, since the search would pass over another."""
    forward = getattr(getattr(module, "forward", None), "__func__", None)
    if not any(isinstance(module, kind) and forward is kind.forward for kind in kinds):
        wanted = " or ".join(dict.fromkeys(kind.__name__ for kind in kinds))
        given = f"{type(module).__module__}.{type(module).__name__}"
        raise TypeError(f"{name} must be torch's {wanted} with its usual forward, not this {given}")


def _refresh_weights(module: nn.Module) -> None:
    """Runs the hooks in which pruning and the older weight norms work a weight out before each call."""
    for hook in getattr(module, "_forward_pre_hooks", {}).values():
        if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
            hook(module, ())


def _convolution(predictor: nn.Conv1d) -> LayerWeights:
    if (predictor.stride, predictor.dilation) != ((1,), (1,)) or predictor.padding not in ((0,), "valid"):
        raise ValueError(f"predictor must have no stride, dilation or padding, but is {predictor}")
    if predictor.kernel_size[0] > LONGEST_CONTEXT:
        raise ValueError(f"predictor reads {predictor.kernel_size[0]} labels, over the limit of {LONGEST_CONTEXT}")
    return LayerWeights(predictor.weight, input_bias=predictor.bias)


def _recurrent_layers(predictor: nn.RNNBase) -> list[LayerWeights]:
    if predictor.bidirectional or getattr(predictor, "reverse", False):
        raise ValueError("predictor must run forwards only, since it cannot see labels that are not written yet")
    layers = []
    for layer in range(predictor.num_layers):
        parameters = [_parameter(predictor, f"{stem}_l{layer}") for stem in _RECURRENT_STEMS]
        layers.append(LayerWeights(*parameters))
    return layers


def _with_h_unprojected(weights: Weights, predictor: nn.Module) -> Weights:
    """Folds each layer's own projection into the matrices that read its h."""

    def folded(matrix: Tensor, layer: int) -> Tensor:
        # In float64, which neither autocast nor TF32 cuts short.
        return (matrix.double() @ _parameter(predictor, f"weight_hr_l{layer}").double()).to(matrix.dtype)

    layers = []
    for index, layer in enumerate(weights.layers):
        from_below = layer.input if index == 0 else folded(layer.input, index - 1)
        layers.append(layer._replace(input=from_below, hidden=folded(layer.hidden, index)))
    return weights._replace(layers=layers, projection=folded(weights.projection, len(layers) - 1))


def _listed(weights: Weights) -> list[Tensor | None]:
    """Returns all the weights in one flat list."""
    outer = [weights.embedding, weights.projection, weights.projection_bias, weights.joint, weights.joint_bias]
    return outer + [tensor for layer in weights.layers for tensor in layer]


def _gathered(tensors: list[Tensor | None]) -> Weights:
    """Undoes `_listed`."""
    embedding, projection, projection_bias, joint, joint_bias, *rest = tensors
    size = len(LayerWeights._fields)
    layers = [LayerWeights(*rest[first : first + size]) for first in range(0, len(rest), size)]
    return Weights(embedding, layers, projection, projection_bias, joint, joint_bias)


def _check_types(weights: Weights) -> None:
    """Checks that all weights have the joint's type and device, and a size that the kernels can count."""
    dtype = weights.joint.dtype
    device = weights.joint.device
    checks.check_floats("joint", NAMES[dtype])
    for tensor in _listed(weights):
        if tensor is None:
            continue
        if tensor.dtype != dtype or tensor.device != device:
            raise ValueError(f"joint is {dtype} on {device}, but another weight is {tensor.dtype} on {tensor.device}")
        if not 0 < tensor.numel() <= _MOST_WEIGHTS:
            raise ValueError(f"a weight is shaped {tuple(tensor.shape)}; it must have 1 to {_MOST_WEIGHTS:,} values")


def _check_shapes(network: Network, weights: Weights) -> None:
    """Checks every weight's shape, since a parameter can be replaced by any other and the kernels trust these."""

    def check(name: str, tensor: Tensor | None, *shape: int) -> None:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be shaped {shape} to fit the other modules, not {tuple(tensor.shape)}")

    rows = network.cell.gates * network.units
    units = network.units
    if network.embedding_size % network.groups:
        raise ValueError(f"embedding gives {network.embedding_size} values, which predictor cannot split into groups")
    for index, layer in enumerate(weights.layers):
        taps = () if network.is_recurrent else (network.context,)
        inputs = units if index else network.embedding_size // network.groups
        check("predictor's input weights", layer.input, rows, inputs, *taps)
        check("predictor's hidden weights", layer.hidden, rows, units)
        check("predictor's biases", layer.input_bias, rows)
        check("predictor's biases", layer.hidden_bias, rows)
        check("predictor's peepholes", layer.peepholes, network.cell.peephole_rows, units)
    check("projection's bias", weights.projection_bias, network.joint_size)
    check("joint's bias", weights.joint_bias, network.outputs)


def _check_labels(network: Network, embeddings: int, rules: Rules) -> None:
    """Checks that the blank is a class, and that the embedding has a row for each label that it can be given."""
    if not 0 <= rules.blank < network.classes:
        raise ValueError(f"the blank is class {rules.blank}, but joint scores only {network.classes} classes")
    last_label = network.classes - 2 if rules.blank == network.classes - 1 else network.classes - 1
    if last_label >= embeddings:
        raise ValueError(f"embedding has {embeddings} rows, but joint can choose the label {last_label}")
    if not 0 <= rules.start < embeddings:
        raise ValueError(f"start is {rules.start}, but embedding has only {embeddings} rows")
