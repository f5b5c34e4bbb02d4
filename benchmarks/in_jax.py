"""The JAX front end against optax's loss and flax's layers: jitted, value and gradient, from float32."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax
import numpy as np
import optax
import torch
from flax import nnx

import ctckit.compat.flax
import ctckit.compat.optax
from benchmarks import timing

LOSS_SHAPES = {"characters": (150, 64, 28, 40), "bpe": (400, 32, 1024, 80), "ocr-cjk": (80, 256, 6625, 25)}  # T B C L
CELLS = {"LSTM": nnx.OptimizedLSTMCell, "GRU": nnx.GRUCell}
STEPS = 256
SEQUENCES = 32
UNITS = (256, 512)


def tables(device):
    with jax.default_device(jax.devices(device.type)[0]):
        yield "CTC loss in JAX", (loss(*item) for item in LOSS_SHAPES.items())
        yield "Recurrent layers in JAX", (layer(kind, units) for kind in CELLS for units in UNITS)


def compared(name, functions, peer_name, largest_difference, *arguments):
    """Ours first. Each function gives a scalar, whose gradient is taken for the first argument."""
    arguments = jax.tree.map(jax.numpy.asarray, arguments)
    steps = [jax.jit(jax.value_and_grad(function)) for function in functions]
    with jax.default_matmul_precision("highest"):  # or optax's loss rounds the log-probabilities to TF32
        exact = steps[1](*arguments)
    pairs = zip(*map(jax.tree.leaves, (steps[0](*arguments), exact)), strict=True)
    difference = max(float(jax.numpy.linalg.norm(own - peer) / jax.numpy.linalg.norm(peer)) for own, peer in pairs)
    timing.require(difference < largest_difference, f"{name} differs by {difference:.1e}")
    calls = [lambda step=step: jax.block_until_ready(step(*arguments)) for step in steps]
    own, peer = timing.wall_times(calls, torch.device("cpu"), seconds=0.3)
    return {"shape": name, "µs": own, f"{peer_name} µs": peer, "speed ×": peer / own}


def loss(name, shape):
    frames, sequences, classes, labels = shape
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((sequences, frames, classes), "f")
    targets = rng.integers(1, classes, shape[1::2])
    paddings = np.zeros((sequences, frames), "f"), np.zeros((sequences, labels), "f")
    functions = [lambda *given, f=f: f(*given).mean() for f in (ctckit.compat.optax.ctc_loss, optax.ctc_loss)]
    return compared(name, functions, "optax", 5e-3, logits, paddings[0], targets, paddings[1])


def layer(kind, units):
    """One direction, with an input as wide as the state. The gradients are the weights' and the input's."""
    uniform = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    rngs = nnx.Rngs(0)
    cell = CELLS[kind](units, units, kernel_init=uniform, recurrent_kernel_init=uniform, rngs=rngs)
    definition, weights, rest = nnx.split(cell, nnx.Param, ...)

    def mean_square(module):
        def function(given):
            return (module(nnx.merge(definition, given[0], rest), time_major=True)(given[1]) ** 2).mean()

        return function

    x = np.random.default_rng(0).standard_normal((STEPS, SEQUENCES, units), "f")
    return compared(f"{kind}-{units}", map(mean_square, (ctckit.compat.flax.RNN, nnx.RNN)), "flax", 5e-3, (weights, x))
