"""A layer of one direction whose input is already projected, on NumPy arrays or tensors, with each step's cell.

Arrays come as `projected` (T, B, 4H), the initial h and c (B, H), the hidden weights (4H, H), the bias (4H,) and the
peepholes (3, H). They are dense, in torch's gate order, and of one dtype but for c, which is never a half.
"""

from collections.abc import Sequence

import numpy as np

from ctckit.lstm.layer import INPUTS, UNPROJECTED, VECTORS, Layer, launcher
from ctckit.runtime.arrays import FLOAT_BYTES, Array, real_dtype

_ARRAYS = "projected", "initial_hidden", "initial_cell", "hidden_weights", "input_bias", "peepholes"


def _job(layer: Layer, arrays: Sequence[Array | None], **others: Array) -> dict[str, int]:
    named = dict(zip(_ARRAYS, arrays, strict=True)) | others
    return dict.fromkeys(INPUTS, 0) | UNPROJECTED | {name: layer.device.address(array) for name, array in named.items()}


def forward(layer: Layer, arrays: Sequence[Array | None]) -> tuple[Array, Array, Array]:
    """The output (T, B, H), the final c (B, H), and what `backward` and `run` need."""
    steps, sequences, _, units, _ = layer.sizes
    empty, kernels, real = layer.device.empty, launcher(layer.device.gpu is not None), real_dtype(layer.dtype)
    results = {
        "output": empty((steps, sequences, units), layer.dtype),
        "final_cell": empty((sequences, units), layer.dtype),
        "saved": empty((kernels.saved_bytes(steps, sequences, units, 1, layer.dtype) // FLOAT_BYTES[real],), real),
    }
    final_hidden, no_bias = empty((sequences, units), layer.dtype), empty((4 * units,), layer.dtype)
    no_bias[...] = 0
    kernels.forward(layer, _job(layer, arrays, final_hidden=final_hidden, hidden_bias=no_bias, **results))
    return results["output"], results["final_cell"], results["saved"]


def backward(layer: Layer, arrays: Sequence[Array | None], output: Array, saved: Array, d_output: Array) -> list[Array]:
    """The gradient of each of the arrays. That of the padding is undefined."""
    steps, sequences, _, units, _ = layer.sizes
    empty = layer.device.empty
    results = {
        "d_projected": empty((steps, sequences, 4 * units), layer.dtype),
        "d_initial_hidden": empty((sequences, units), layer.dtype),
        "d_initial_cell": empty((sequences, units), real_dtype(layer.dtype)),
        "d_hidden_weights": empty((4 * units, units), layer.dtype),
        "d_vectors": empty((VECTORS, units), layer.dtype),
    }
    job = _job(layer, arrays, output=output, saved=saved, d_output=d_output, **results)
    job |= dict.fromkeys(("d_final_hidden", "d_final_cell", "dx", "d_input_weights", "input_bias"), 0)
    launcher(layer.device.gpu is not None).backward(layer, job)
    *gradients, vectors = results.values()
    return [*gradients, vectors[:4].reshape(-1), vectors[8:]]


def run(layer: Layer, arrays: Sequence[Array | None], steps: np.ndarray, sequences: np.ndarray) -> tuple[Array, Array]:
    """h and c after each of those steps of those sequences. Only h has a gradient."""
    if isinstance(arrays[0], np.ndarray):
        output, final_cell, saved = forward(layer, arrays)
    else:
        from ctckit.lstm.projected_autograd import Projected

        output, final_cell, saved = Projected.apply(layer, *arrays)
    following = steps + (-1 if layer.reverse else 1)
    is_last = (following < 0) | (following >= layer.lengths[sequences])
    kernels = launcher(layer.device.gpu is not None)
    cells = kernels.starting_cells(layer, saved, np.where(is_last, steps, following), sequences)
    cells = cells if isinstance(cells, np.ndarray) else cells.to(output.dtype)
    cells[np.flatnonzero(is_last)] = final_cell[sequences[is_last]]
    return output[steps, sequences], cells
