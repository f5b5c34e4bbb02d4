"""XLA's devices. While JAX traces, an array's address is a symbol, and running a plan records a custom call."""

import ctypes
import functools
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
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device, int32_at
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.libraries import function_address
from ctckit.runtime.loop import Instructions
from ctckit.runtime.plan import Plan
from ctckit.runtime.sizes import ADD, ALIGNMENT, Int, Job, Size, values_of
from ctckit.runtime.steps import Output, Steps

_BLAS = Size()  # stands for each GPU's own handle


class _Address(Size):
    """A symbol for the address that an array will have when XLA runs the program."""

    def __init__(self, array: Array) -> None:
        super().__init__()
        self.array = array


def _addresses_in(value: Int) -> Iterator[_Address]:
    """Yields the addresses that a job's value is worked out from."""
    if isinstance(value, _Address):
        yield value
    if isinstance(value, Size):
        for operand in value.operands:
            yield from _addresses_in(operand)


def _described(value: Int, addresses: list[_Address]) -> object:
    """Returns a job's value as plain tuples and numbers, which are the same in every process."""
    if isinstance(value, _Address):
        place = next(index for index, address in enumerate(addresses) if address is value)
        return place, value.array.shape, value.array.dtype.name
    if isinstance(value, Size):
        operands = [_described(operand, addresses) for operand in value.operands]
        return value.operation, *operands
    return int(value)


def varying_as(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Returns the same values, which shard_map then knows to differ between shards wherever one of the others does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    flags = [jnp.full_like(each, True, bool, ()) for each in others if each is not None]
    varying_true = functools.reduce(jnp.logical_and, flags)
    return [None if each is None else jnp.where(varying_true, each, each) for each in arrays]


class XlaDevice(Device):
    """All the devices of one of JAX's platforms. It records plans in place of running them."""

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

    def contiguous(self, array: Array) -> Array:
        return array  # XLA hands every operand over dense

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        raise NotImplementedError("under JAX a plan must allocate its own results, with `steps.allocate`")

    def holds(self, values: object) -> bool:
        return isinstance(values, Array)

    def dense_integers(self, name: str, values: Array) -> Array:
        return values  # arguments.py has made them int32

    def zeroed(self, array: Array) -> Array:
        return jnp.zeros_like(array)

    def place(self, job: dict[str, Any], integers: dict[str, Any]) -> bytes:
        """Adds the integers' addresses to the job. JAX may have no int64, so the CPU gets pairs of int32."""
        for name, values in integers.items():
            if values is None:
                job[name] = 0
                continue
            values = jnp.asarray(values, "int32")
            if self.gpu:
                job[name] = int32_at(_Address(values))
            else:
                high_halves = values >> 31
                job[name] = _Address(jnp.stack([values, high_halves], axis=-1))
        return b""

    def record(self, plan: Plan, job: Job, uploads: bytes = b"") -> dict[str, Array]:
        """Adds a custom call that runs the plan to the program that JAX is tracing, and returns its results."""
        every_use = [address for value in job.values() for address in _addresses_in(value)]
        addresses = list(dict.fromkeys(every_use))
        key = self._key_of(plan, job, addresses)
        if key not in self._outputs:
            ordinals = list(self._gpus) if self._gpus else [0]
            for ordinal in ordinals:
                outputs = _add_program(key, ordinal, plan, job, addresses, self._gpus.get(ordinal))
            self._outputs[key] = outputs
        outputs = self._outputs[key]

        operands = [address.array for address in addresses]
        arrays = self._custom_call(key, operands, [_xla_type(output) for output in outputs.values()])
        results = {}
        for (name, output), array in zip(outputs.items(), arrays, strict=True):
            if name == "workspace":
                continue
            if output.dtype == "int64":
                array = array[..., 0].astype(int)  # the low halves
            results[name] = array
        return results

    def _key_of(self, plan: Plan, job: Job, addresses: list[_Address]) -> int:
        """Returns the key of a plan's program for one job. It is the same in every process, for JAX's own cache."""
        fields = [(name, _described(value, addresses)) for name, value in job.items()]
        call = plan.build.__module__, plan.build.__name__, plan.options, fields
        description = repr((call, bool(self.gpu), threads.available()))
        return handler.key_of(description, self._has_streams)

    def _custom_call(self, key: int, operands: list[Array], types: list[jax.ShapeDtypeStruct]) -> list[Array]:
        """Calls the handler's program of that key, in a way that refuses to be differentiated."""

        def run(*arrays: Array) -> Any:
            return jax.ffi.ffi_call(self.target, types, vmap_method="sequential")(*arrays, key=np.int64(key))

        call = jax.custom_jvp(run)
        call.defjvp(_no_derivative)
        results = call(*varying_as(operands, operands))
        return varying_as(results, operands)


def _xla_type(output: Output) -> jax.ShapeDtypeStruct:
    """Returns what XLA allocates for a result. JAX may have no 64-bit types, so an int64 is a pair of int32."""
    if output.dtype == "int64":
        return jax.ShapeDtypeStruct((*output.shape, 2), "int32")
    return jax.ShapeDtypeStruct(output.shape, output.dtype)


def _no_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("in JAX, ctckit's losses and layers have one derivative, in reverse mode, and no other")


def _add_program(
    key: int, ordinal: int, plan: Plan, job: Job, addresses: list[_Address], gpu: Gpu | None
) -> dict[str, Output]:
    """Gives the handler a program for this one job, and returns what XLA must allocate."""
    steps = Steps()
    handle = 0
    if gpu is not None and job.get("blas") is _BLAS:
        handle = _blas_handle(gpu)
        steps.call(function_address(gpu.cublas, "cublasSetStream_v2"), handle, steps.stream)
    as_formulas = {name: Size(ADD, value, 0) for name, value in job.items()}  # a launcher expects no plain numbers
    plan.write(steps, as_formulas, gpu)

    # The handler fills in the stream, the operands and the outputs, in this order. Until then any address will do.
    values = dict.fromkeys([steps.stream, *addresses, *steps.addresses.values()], ALIGNMENT)
    values |= dict.fromkeys([steps.cuda_context, steps.team, steps.openmp, steps.upload_bytes], 0)
    values |= {steps.threads: threads.available(), _BLAS: handle}
    instructions = Instructions(list(values), steps)
    frame = instructions.frame(instructions.pack(*values.values()))
    handler.add(key, ordinal, operands=len(addresses), outputs=len(steps.outputs), code=instructions.code, frame=frame)
    return {name: Output(values_of(shape, values), dtype) for name, (shape, dtype) in steps.outputs.items()}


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
