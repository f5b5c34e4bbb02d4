"""The kinds of output layer, as their plans and kernels share them."""

from typing import NamedTuple

from ctckit.runtime.arrays import real_dtype

JOINT_ACTIVATIONS = "tanh", "relu", "gelu", "silu", "leaky_relu"  # the kernels number them in this order
LEAKY_SLOPE = 0.01  # torch's default
NO_JOINT = -1  # in place of an activation: the hidden values are given as they are


class Layer(NamedTuple):
    """The sizes and options of an output layer, which are all that its plans depend on."""

    dtype: str
    units: int
    classes: int
    extras: int = 0  # rows of the weight after the classes', which are outside the softmax: a TDT's durations
    activation: int = NO_JOINT  # its place in JOINT_ACTIVATIONS
    has_dropout: bool = False
    allow_tf32: bool = False
    is_fused: bool = False  # whether Hopper's own product makes the logits

    @property
    def outputs(self) -> int:
        return self.classes + self.extras

    @property
    def is_joint(self) -> bool:
        return self.activation != NO_JOINT

    @property
    def real(self) -> str:
        return real_dtype(self.dtype)


def read_activation(name: str) -> int:
    """Returns the place of a joint's activation in JOINT_ACTIVATIONS."""
    if name not in JOINT_ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, JOINT_ACTIVATIONS))}, not {name!r}")
    return JOINT_ACTIVATIONS.index(name)
