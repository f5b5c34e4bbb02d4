"""Replays a recorded call through an adapter, with the arguments under their recorded names."""

import numpy as np
import torch

from tests.helpers import assert_recorded


def replay(on, case, function, outputs, attributes=None):
    """On tensors, with every recorded gradient, and then on NumPy arrays."""
    fed = {f"in_d{name}" for name in outputs}
    arrays = {key[3:]: value for key, value in case.items() if key.startswith("in_") and key not in fed}
    tensors = {name: on.put(value, grad=f"grad_{name}" in case) for name, value in arrays.items()}
    for inputs, kind in ((tensors, torch.Tensor), (arrays, np.ndarray)):
        results = function(**inputs, **(case["attrs"] if attributes is None else attributes))
        results = results if isinstance(results, tuple) else (results,)
        for name, result in zip(outputs, results, strict=True):
            assert isinstance(result, kind) and str(result.dtype).endswith(case[f"out_{name}"].dtype.name)
            assert_recorded(result, case, f"out_{name}")
        if leaves := [name for name, tensor in inputs.items() if getattr(tensor, "requires_grad", False)]:
            results[0].backward(torch.as_tensor(case[f"in_d{outputs[0]}"], device=results[0].device))
            for name in leaves:
                assert_recorded(inputs[name].grad, case, f"grad_{name}")
