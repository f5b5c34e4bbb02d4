"""The definition of a transducer's greedy search: slow, obvious, float64."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.output_layer.options import JOINT_ACTIVATIONS, LEAKY_SLOPE
from ctckit.rnn import reference as recurrent
from ctckit.rnn.layer import ACTIVATIONS, GRU
from ctckit.rnn.layer import Weights as RecurrentWeights
from ctckit.transducer_search.network import Network, Rules, Weights

_JOINT_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "leaky_relu": lambda x: np.where(x < 0, LEAKY_SLOPE * x, x),
}


class Step(NamedTuple):
    """One choice of the search, which may be the blank."""

    label: int
    frame: int
    duration: int  # as the joint chose it; 0 for RNN-T
    probability: float  # of the label
    log_probability: float  # of the label and the duration together
    margin: float  # by how much the closer of the two choices was won


def search(network: Network, weights: Weights, rules: Rules, encoded: np.ndarray) -> list[Step]:
    """Returns every step through one sequence's `(T, J)` frames."""
    steps: list[Step] = []
    labels = [rules.start]
    predicted = predict(network, weights, labels)
    frame = labels_on_frame = 0
    while frame < len(encoded):
        class_scores, duration_scores = joint(network, weights, encoded[frame], predicted)
        label = int(class_scores.argmax())
        duration_index = int(duration_scores.argmax())
        duration = network.durations[duration_index] if network.durations else 0
        log_probability = class_scores[label] + duration_scores[duration_index]
        margin = min(_lead(class_scores), _lead(duration_scores))
        steps.append(Step(label, frame, duration, math.exp(class_scores[label]), log_probability, margin))

        if label != rules.blank:
            labels.append(label)
            predicted = predict(network, weights, labels)
            labels_on_frame += 1
        must_move = label == rules.blank or labels_on_frame == rules.max_symbols
        move = max(duration, 1) if must_move else duration
        if move:
            frame = frame + move
            labels_on_frame = 0
    return steps


def predict(network: Network, weights: Weights, labels: Sequence[int]) -> np.ndarray:
    """Returns the projected output of the predictor after these labels, of which the first primes it."""
    values = weights.embedding[list(labels)]
    zeros = np.zeros(network.units)
    activations = [ACTIVATIONS[index] for index in network.cell_activations]
    for layer in weights.layers:
        if not network.is_recurrent:
            convolved = _convolve(network, layer.input, values) + _or_zero(layer.input_bias)
            values = [np.maximum(convolved, 0)]
        elif network.cell == GRU:
            values, *_ = recurrent.run_gru(values, RecurrentWeights(*layer), zeros)
        else:
            values, *_ = recurrent.run(values, RecurrentWeights(*layer), zeros, zeros, activations)
    return weights.projection @ values[-1] + _or_zero(weights.projection_bias)


def joint(network: Network, weights: Weights, frame: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the log-probabilities of the classes and of the durations. RNN-T has one duration, which is certain."""
    activate = _JOINT_ACTIVATIONS[JOINT_ACTIVATIONS[network.joint_activation]]
    logits = weights.joint @ activate(frame + predicted) + _or_zero(weights.joint_bias)
    class_logits = logits[: network.classes]
    duration_logits = logits[network.classes :] if network.durations else np.zeros(1)
    return _log_softmax(class_logits), _log_softmax(duration_logits)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits)


def _convolve(network: Network, kernel: np.ndarray, embedded: np.ndarray) -> np.ndarray:
    """Applies the kernel to the last labels' embeddings, with zeros before the first."""
    padded = np.concatenate([np.zeros((network.context, network.embedding_size)), embedded])
    channels = np.split(padded[-network.context :].T, network.groups)
    pairs = zip(np.split(kernel, network.groups), channels, strict=True)
    return np.concatenate(
        [np.einsum("oik,ik->o", group_kernel, group_channels) for group_kernel, group_channels in pairs]
    )


def _or_zero(bias: np.ndarray | None) -> np.ndarray | float:
    return 0.0 if bias is None else bias


def _lead(scores: np.ndarray) -> float:
    """Returns by how much the best score beats the next."""
    best_first = np.sort(scores)[::-1]
    return best_first[0] - best_first[1] if len(scores) > 1 else math.inf
