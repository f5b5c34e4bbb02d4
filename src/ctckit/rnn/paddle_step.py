"""One fused step of Paddle's cell over the caller's buffers: its checks and its plan.

A row of gates is four blocks of H: candidate, input, forget, output. `paddle_step.cu` has the equations.
"""

from collections.abc import Mapping

import numpy as np

from ctckit.rnn.cpu import paddle_step as cpu
from ctckit.rnn.cuda import paddle_step as cuda
from ctckit.rnn.layer import Activations
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.frontends import as_array, device_of, frontend_of
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Steps

_PEEPHOLES = "check_ig", "check_fg", "check_og"
_PEEPHOLE_GRADIENTS = tuple(f"{name}_grad" for name in _PEEPHOLES)
_VALUES = "gate_value", "state_value", "state_active_value", "output_value"
_GRADIENTS = "gate_grad", "state_grad", "prev_state_grad"
_ROWS = *_VALUES, "prev_state_value", *_GRADIENTS, "output_grad"
_OPTIONAL = "prev_state_value", "prev_state_grad", *_PEEPHOLE_GRADIENTS
_BLANK_JOB = dict.fromkeys([*_ROWS, *[f"{name}_stride" for name in _ROWS], *_PEEPHOLES, *_PEEPHOLE_GRADIENTS], 0)


def run(buffers: Mapping[str, Array], activations: Activations, one_row: bool, backward: bool) -> None:
    """Takes one step in place. `buffers` holds the fields of `LstmValue` and, for `backward`, those of `LstmGrad`."""
    present = {name: buffer for name, buffer in buffers.items() if buffer is not None or name not in _OPTIONAL}
    results = (*_GRADIENTS, *_PEEPHOLE_GRADIENTS) if backward else _VALUES
    written = [name for name in results if name in present]
    for name, buffer in present.items():
        if not (isinstance(buffer, np.ndarray) or frontend_of(buffer)):
            raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(buffer).__name__}")
        if frontend_of(as_array(name, buffer)) is not frontend_of(present["gate_value"]):
            raise TypeError(f"{name} must be the same kind of array as gate_value")

    def launch(arrays: Mapping[str, Array]) -> None:
        rows, units = _check(arrays, written, one_row)
        device = device_of(arrays["gate_value"])
        sums = backward and rows > 0 and any(name in arrays for name in _PEEPHOLE_GRADIENTS)
        job = _BLANK_JOB | {"rows": rows, "units": units, "sums": sums}
        for name, array in arrays.items():
            job[name] = device.address(array)
            if name in _ROWS and array.ndim == 2:
                job[f"{name}_stride"] = device.view(array).strides[0]
        plan_for(device, _build, device.dtype(arrays["gate_value"]), activations, backward).run(job)

    frontend = frontend_of(present["gate_value"])
    if frontend is not None:
        frontend.in_place("LstmCompute", present, written, launch)
    else:
        launch(present)


def _build(steps: Steps, job: Job, gpu: Gpu | None, dtype: str, activations: Activations, backward: bool) -> None:
    if gpu is None:
        cpu.step(steps, {**job, **activations._asdict()}, dtype, backward)
    else:
        cuda.step(steps, gpu, job, dtype, activations, backward)


def _check(buffers: Mapping[str, Array], written: list[str], one_row: bool) -> tuple[int, int]:
    """Checks the buffers, and returns B and H.

    Nothing is copied or converted, since results must land in the caller's own memory.
    """
    gates = buffers["gate_value"]
    device = device_of(gates)
    dtype = device.dtype(gates)
    leading = tuple(gates.shape[:-1])
    checks.check_floats("gate_value", dtype)
    has_right_rows = leading in ((), (1,)) if one_row else len(leading) == 1
    if not has_right_rows or gates.ndim == 0 or gates.shape[-1] % 4:
        raise ValueError(f"gate_value must be shaped {'(4H,)' if one_row else '(B, 4H)'}, not {tuple(gates.shape)}")
    units = gates.shape[-1] // 4
    for name, buffer in buffers.items():
        if device_of(buffer) is not device or device.dtype(buffer) != dtype:
            raise TypeError(f"{name} must be of the same kind, device and dtype ({dtype}) as gate_value")
        width = 4 * units if name.startswith("gate") else units
        shape = (*leading, width) if name in _ROWS else (width,)
        if tuple(buffer.shape) != shape:
            raise ValueError(f"{name} must be shaped {shape}, not {tuple(buffer.shape)}")
        strides = device.view(buffer).strides
        in_numpy = isinstance(buffer, np.ndarray)
        if in_numpy and not (buffer.dtype.isnative and buffer.flags.aligned):
            raise ValueError(f"{name} must be aligned, and in this machine's byte order")
        if all(shape) and shape[-1] > 1 and strides[-1] != 1:
            raise ValueError(f"{name} must be dense along its last axis")
        if name not in written:
            continue
        overlaps = len(shape) == 2 and shape[0] > 1 and abs(strides[0]) < shape[1]
        if overlaps or (in_numpy and not buffer.flags.writeable):
            raise ValueError(f"{name} is written to, so it must be neither read-only nor broadcast")
        if getattr(buffer, "requires_grad", False):
            raise ValueError(f"{name} is written to behind autograd's back, so it must not require a gradient")
    rows = leading[0] if leading else 1
    return rows, units
