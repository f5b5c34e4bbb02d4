"""The operations on JAX arrays and tracers. Each run of a plan is one custom call in XLA's program."""

from ctckit.frontends.jax.arguments import dense, to_numpy
from ctckit.frontends.jax.decoding import forced_align, greedy_decode, move
from ctckit.frontends.jax.losses import ctc_loss, ctc_loss_and_grad, transducer_loss, transducer_loss_and_grad
from ctckit.frontends.jax.output_layer import joint_transducer_loss, linear_ctc_loss

__all__ = [
    "ctc_loss",
    "ctc_loss_and_grad",
    "dense",
    "forced_align",
    "greedy_decode",
    "joint_transducer_loss",
    "linear_ctc_loss",
    "move",
    "to_numpy",
    "transducer_loss",
    "transducer_loss_and_grad",
]
