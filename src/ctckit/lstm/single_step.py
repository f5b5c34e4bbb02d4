"""One fused step of Paddle's cell over the caller's buffers: checks them, and picks the launcher.

A row of gates is four blocks of H: candidate, input, forget, output. `single_step.cu` has the equations.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ctckit.lstm.layer import Activations
from ctckit.runtime.arrays import FLOAT_BYTES, device_of, is_tensor, lacks_kernels

_PEEPHOLES = "check_ig", "check_fg", "check_og"
_PEEPHOLE_GRADIENTS = tuple(f"{name}_grad" for name in _PEEPHOLES)
_VALUES = "gate_value", "state_value", "state_active_value", "output_value"
_GRADIENTS = "gate_grad", "state_grad", "prev_state_grad"
_ROWS = *_VALUES, "prev_state_value", *_GRADIENTS, "output_grad"
_OPTIONAL = "prev_state_value", "prev_state_grad", *_PEEPHOLE_GRADIENTS
_BLANK_JOB = dict.fromkeys([*_ROWS, *[f"{name}_stride" for name in _ROWS], *_PEEPHOLES, *_PEEPHOLE_GRADIENTS], 0)


def run(buffers: Mapping[str, Any], activations: Activations, one_row: bool, backward: bool) -> None:
    """`buffers` holds the fields of `LstmValue` and, for `backward`, those of `LstmGrad`."""
    present = {name: buffer for name, buffer in buffers.items() if buffer is not None or name not in _OPTIONAL}
    written = [name for name in ((*_GRADIENTS, *_PEEPHOLE_GRADIENTS) if backward else _VALUES) if name in present]
    rows, units = _check(present, written, one_row)
    gates = present["gate_value"]
    if lacks_kernels(gates):
        copies = {name: buffer.cpu() for name, buffer in present.items()}
        run(copies, activations, one_row, backward)
        for name in written:
            present[name].copy_(copies[name])
        return
    device = device_of(gates)
    job = _BLANK_JOB | {"rows": rows, "units": units} | activations._asdict()
    for name, buffer in present.items():
        job[name] = device.address(buffer)
        if name in _ROWS and buffer.ndim == 2:
            job[f"{name}_stride"] = device.view(buffer).strides[0]
    if is_tensor(gates):
        import torch

        torch.autograd.graph.increment_version([present[name] for name in written])
    sums = backward and any(name in present for name in _PEEPHOLE_GRADIENTS)
    if rows and units:
        _launcher(device.gpu is not None).run(device, device.dtype(gates), job, backward, sums)


def _launcher(on_gpu: bool) -> Any:
    if on_gpu:
        import ctckit.lstm.cuda_single_step as cuda

        return cuda
    import ctckit.lstm.cpu_single_step as cpu

    return cpu


def _check(buffers: Mapping[str, Any], written: list[str], one_row: bool) -> tuple[int, int]:
    """B and H. Nothing is copied or converted, since results must land in the caller's own memory."""
    for name, buffer in buffers.items():
        if not (isinstance(buffer, np.ndarray) or is_tensor(buffer)):
            raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(buffer).__name__}")
    gates = buffers["gate_value"]
    device = device_of(gates)
    dtype, leading = device.dtype(gates), tuple(gates.shape[:-1])
    if dtype not in FLOAT_BYTES:
        raise TypeError(f"gate_value must be float16, bfloat16, float32 or float64, not {dtype}")
    if not (leading in ((), (1,)) if one_row else len(leading) == 1) or gates.ndim == 0 or gates.shape[-1] % 4:
        raise ValueError(f"gate_value must be shaped {'(4H,)' if one_row else '(B, 4H)'}, not {tuple(gates.shape)}")
    units = gates.shape[-1] // 4
    for name, buffer in buffers.items():
        if device_of(buffer) is not device or device.dtype(buffer) != dtype:
            raise TypeError(f"{name} must be of the same kind, device and dtype ({dtype}) as gate_value")
        shape = (*leading, 4 * units if name.startswith("gate") else units) if name in _ROWS else (units,)
        if tuple(buffer.shape) != shape:
            raise ValueError(f"{name} must be shaped {shape}, not {tuple(buffer.shape)}")
        strides, in_numpy = device.view(buffer).strides, isinstance(buffer, np.ndarray)
        if in_numpy and not (buffer.dtype.isnative and buffer.flags.aligned):
            raise ValueError(f"{name} must be aligned, and in this machine's byte order")
        if all(shape) and shape[-1] > 1 and strides[-1] != 1:
            raise ValueError(f"{name} must be dense along its last axis")
        if name not in written:
            continue
        overlaps = len(shape) == 2 and shape[0] > 1 and abs(strides[0]) < shape[1]
        if overlaps or (in_numpy and not buffer.flags.writeable):
            raise ValueError(f"{name} is written to, so it must be neither read-only nor broadcast")
        if not in_numpy and buffer.requires_grad:
            raise ValueError(f"{name} is written to behind autograd's back, so it must not require a gradient")
    return (leading or (1,))[0], units
