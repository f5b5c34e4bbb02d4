"""XLA's devices. While JAX traces, an array's address is a symbol, and running a plan records a custom call."""

import ctypes
import functools
import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import handler
from ctckit.runtime import threads
from ctckit.runtime.arrays import View
from ctckit.runtime.cuda.gpu import Gpu, function_address
from ctckit.runtime.devices import Device
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.loop import Instructions
from ctckit.runtime.plan import Plan
from ctckit.runtime.sizes import ADD, ALIGNMENT, Int, Job, Size, values_of
from ctckit.runtime.steps import Output, Steps

_BLAS = Size()  # stands for each GPU's own handle


class _Address(Size):
    def __init__(self, array: Array) -> None:
        super().__init__()
        self.array = array


def _addresses_in(value: Int) -> Iterator[_Address]:
    if isinstance(value, _Address):
        yield value
    for operand in value.operands if isinstance(value, Size) else ():
        yield from _addresses_in(operand)


def _described(value: Int, addresses: list[_Address]) -> object:
    if isinstance(value, _Address):
        return [*map(id, addresses)].index(id(value)), value.array.shape, value.array.dtype.name
    return (
        (value.operation, *[_described(each, addresses) for each in value.operands])
        if isinstance(value, Size)
        else int(value)
    )


def varying_as(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Returns the same values, which shard_map then knows to differ between shards wherever one of the others does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    flags = [jnp.full_like(each, True, bool, ()) for each in others if each is not None]
    return [
        None if each is None else jnp.where(functools.reduce(jnp.logical_and, flags), each, each) for each in arrays
    ]


class XlaDevice(Device):
    address_of = staticmethod(_Address)  # type: ignore[assignment]
    is_host = False
    is_traced = True

    def __init__(self, platform: str, gpus: dict[int, Gpu]) -> None:
        self.target = handler.target(platform)
        self._gpus = gpus
        self.gpu = next(iter(gpus.values()), None)
        self._has_streams = platform == "cuda"
        self._outputs: dict[int, dict[str, Output]] = {}  # of each program that the handler has

    def blas_handle(self) -> Any:
        return _BLAS

    def view(self, array: Array) -> View:
        strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
        return View(self.address(array), array.shape, tuple(strides), array.dtype.name, array)

    def holds(self, values: object) -> bool:
        return isinstance(values, Array)

    def dense_integers(self, name: str, values: Array) -> Array:
        return values  # arguments.py has made them int32

    def zeroed(self, array: Array) -> Array:
        return jnp.zeros_like(array)

    def place(self, job: dict[str, Any], integers: dict[str, Any]) -> bytes:
        """JAX may have no 64-bit types, so the CPU's are pairs of int32."""
        for name, values in integers.items():
            if values is None:
                job[name] = 0
                continue
            values = jnp.asarray(values, "int32")
            job[name] = _Address(values) | 1 if self.gpu else _Address(jnp.stack([values, values >> 31], -1))
        return b""

    def record(self, plan: Plan, job: Job, uploads: bytes = b"") -> dict[str, Array]:
        addresses = [*dict.fromkeys(address for value in job.values() for address in _addresses_in(value))]
        known = (
            plan.build.__module__,
            plan.build.__name__,
            plan.options,
            [(name, _described(job[name], addresses)) for name in job],
        )
        digest = hashlib.sha256(repr((known, bool(self.gpu), threads.available())).encode()).digest()
        key = int.from_bytes(digest[:7]) << 1 | self._has_streams  # the same in every process, for JAX's own cache
        if key not in self._outputs:
            for ordinal in self._gpus or [0]:
                outputs = _add(key, ordinal, plan, job, addresses, self._gpus.get(ordinal))
            self._outputs[key] = outputs
        outputs = self._outputs[key]
        operands = [address.array for address in addresses]
        types = [
            jax.ShapeDtypeStruct((*shape, 2), "int32") if dtype == "int64" else jax.ShapeDtypeStruct(shape, dtype)
            for shape, dtype in outputs.values()
        ]
        call = jax.custom_jvp(
            lambda *given: jax.ffi.ffi_call(self.target, types, vmap_method="sequential")(*given, key=np.int64(key))
        )
        call.defjvp(_no_derivative)
        results = varying_as(call(*varying_as(operands, operands)), operands)
        return {
            name: result[..., 0].astype(int) if output.dtype == "int64" else result
            for (name, output), result in zip(outputs.items(), results, strict=True)
            if name != "workspace"
        }


def _no_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("in JAX, ctckit's losses and layers have one derivative, in reverse mode, and no other")


def _add(key: int, ordinal: int, plan: Plan, job: Job, addresses: list[_Address], gpu: Gpu | None) -> dict[str, Output]:
    """Gives the handler a program for this one job, and returns what XLA must allocate."""
    steps = Steps()
    handle = 0
    if gpu is not None and job.get("blas") is _BLAS:
        handle = _blas_handle(gpu)
        steps.call(function_address(gpu.cublas, "cublasSetStream_v2"), handle, steps.stream)
    plan.write(steps, {name: Size(ADD, value, 0) for name, value in job.items()}, gpu)
    fixed = dict.fromkeys((steps.cuda_context, steps.team, steps.openmp, steps.upload_bytes), 0)
    fixed |= {steps.threads: threads.available(), _BLAS: handle}
    given = dict.fromkeys([steps.stream, *addresses, *steps.addresses.values()], ALIGNMENT) | fixed
    instructions = Instructions(list(given), steps)
    handler.add(
        key,
        ordinal,
        len(addresses),
        len(steps.outputs),
        instructions.code,
        instructions.frame(instructions.pack(*given.values())),
    )
    return {name: Output(values_of(shape, given), dtype) for name, (shape, dtype) in steps.outputs.items()}


@functools.cache
def _blas_handle(gpu: Gpu) -> int:
    """Returns a cuBLAS handle of our own, since XLA lends none."""
    with gpu.current():
        handle = ctypes.c_void_p()
        status = gpu.cublas.cublasCreate_v2(ctypes.byref(handle))
        if status:
            raise RuntimeError(f"cuBLAS failed to start, with status {status}")
    return handle.value or 0


def current() -> XlaDevice:
    """Returns the device for the platform that JAX computes on by default."""
    chosen = jax.default_device.value or jax.default_backend()
    return _open(getattr(chosen, "platform", chosen))


@functools.cache
def _open(platform: str) -> XlaDevice:
    if platform == "cpu":
        return XlaDevice(platform, {})
    majors = [major for major in (13, 12) if importlib.util.find_spec(f"jax_cuda{major}_plugin")]
    if platform not in ("gpu", "cuda") or not majors:
        raise NotImplementedError(
            f"ctckit has kernels for CPUs and NVIDIA GPUs, but JAX is computing on this {platform}"
        )
    with needs_extra(f"cu{majors[0]}", "Running on a GPU"):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        import ctckit.runtime.cuda.nvrtc  # noqa: F401
    load_nvidia_dynamic_lib("cublas")
    ordinals = [device.local_hardware_id for device in jax.local_devices(backend=platform)]
    return XlaDevice("cuda", {ordinal: Gpu(ordinal, majors[0]) for ordinal in ordinals})
