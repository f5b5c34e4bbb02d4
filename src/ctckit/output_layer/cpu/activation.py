"""The activation between a joint's sum and its output layer, on SIMD vectors."""

import math

import numpy as np

from ctckit.output_layer.options import JOINT_ACTIVATIONS, LEAKY_SLOPE
from ctckit.runtime.cpu.exponential import exp_negative, tanh
from ctckit.runtime.cpu.kernel import inline
from ctckit.runtime.cpu.simd import Vector, fma, full_like, is_double, maximum, minimum, where

_TANH, _RELU, _GELU, _SILU, _ = range(len(JOINT_ACTIVATIONS))
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_FARTHEST = 12.0  # from 0, for the normal distribution's tail; beyond that it is below 1e-32


def _tail_polynomial(degree: int) -> tuple[float, ...]:
    """Fits the normal distribution's tail at x over exp(-x² / 2), as a polynomial in (4 - x) / (4 + x)."""

    def ratio(variable: np.ndarray) -> np.ndarray:
        distances = 4 * (1 - variable) / (1 + variable)
        return np.array([math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in distances])

    fitted = np.polynomial.Chebyshev.interpolate(ratio, degree, [(4 - _FARTHEST) / (4 + _FARTHEST), 1])
    return tuple(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


_FLOAT_TAIL = _tail_polynomial(9)
_DOUBLE_TAIL = _tail_polynomial(20)


@inline
def _polynomial(coefficients: tuple[float, ...], variable: Vector) -> Vector:
    value = full_like(variable, 0)
    for power in range(len(coefficients) - 1, -1, -1):
        value = fma(value, variable, coefficients[power])
    return value


@inline
def _normal_distribution(x: Vector) -> Vector:
    """Returns the probability that a standard normal variable is below x."""
    size = maximum(0 - x, x)
    near = minimum(_FARTHEST, size)
    variable = (4 - near) / (4 + near)
    ratio = _polynomial(_DOUBLE_TAIL, variable) if is_double(x) else _polynomial(_FLOAT_TAIL, variable)
    tail = ratio * exp_negative(-0.5 * size * size)
    return where(x < 0, tail, 1 - tail)


@inline
def _sigmoid(x: Vector) -> Vector:
    decay = exp_negative(minimum(0 - x, x))
    return where(x < 0, decay, 1) / (1 + decay)


@inline
def activate_joint(kind: int, x: Vector) -> Vector:
    """Applies the activation of that number. NaN stays NaN."""
    if kind == _TANH:
        return tanh(x)
    if kind == _RELU:
        return maximum(0, x)
    if kind == _GELU:
        return x * _normal_distribution(x)
    if kind == _SILU:
        return x * _sigmoid(x)
    return where(x < 0, LEAKY_SLOPE * x, x)


@inline
def joint_slope(kind: int, x: Vector) -> Vector:
    """Returns the derivative of that activation at x."""
    if kind == _TANH:
        value = tanh(x)
        return 1 - value * value
    if kind == _GELU:
        return _normal_distribution(x) + x * _NORMAL_PEAK * exp_negative(-0.5 * x * x)
    if kind == _SILU:
        value = _sigmoid(x)
        return value + x * value * (1 - value)
    return where(x > 0, full_like(x, 1), 0.0 if kind == _RELU else LEAKY_SLOPE)
