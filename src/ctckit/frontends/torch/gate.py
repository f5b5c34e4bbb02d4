"""The gate that every tensor passes before a kernel is given its address.

A call is *direct* if its tensors are plain memory and nothing is watching. Any other goes through a registered
operator, where torch's dispatcher records it, or turns each tensor into plain memory, and `admit` checks that it did.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from ctckit.frontends.torch.internals import SEES_WATCHERS, in_forward_mode, is_watched

Context: TypeAlias = Any  # autograd's `ctx`, which takes any attribute
T = TypeVar("T")
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_WIDEST_ELEMENT = 16  # bytes; a bound is quicker than asking for `itemsize`


def is_exported() -> bool:
    """Says whether torch.onnx.export is running, in either of its two ways, and needs standard operators."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def is_plain(tensor: Tensor) -> bool:
    """Says whether its values are what its memory holds.

    Sparse and wrapped tensors have no address. That of a meta, zero or freed one, as FSDP leaves, counts from null.
    """
    try:
        has_memory = tensor.data_ptr() > tensor.itemsize * tensor.storage_offset()
        if not has_memory and (tensor.numel() > 0 or tensor.is_meta):  # an empty tensor needs none
            return False
    except RuntimeError:
        return False
    return not (tensor.is_neg() or tensor.is_nested)


def is_direct(*tensors: Tensor | None) -> bool:
    """Says whether a kernel may be given these tensors' addresses.

    The first is never None, and the others are on its device.
    """
    if is_watched() or in_forward_mode():
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _PLAIN_TYPES and is_plain(tensor)):
            return False
    return not lacks_kernels(tensors[0])  # type: ignore[arg-type]


def dense_addresses(tensors: Sequence[Tensor | None]) -> list[int] | None:
    """Returns the tensors' addresses, with 0 for None, if the call is direct and all of them are contiguous.

    It is one quick pass, which returns None for anything unusual. `is_direct` may still say yes then.
    """
    return None if is_watched() or in_forward_mode() else addresses_if_dense(tensors)


def addresses_if_dense(tensors: Sequence[Tensor | None]) -> list[int] | None:
    """Returns what `dense_addresses` does, within a call that is known to have nothing watching it."""
    addresses = []
    try:
        for each in tensors:
            if each is None:
                addresses.append(0)
            elif type(each) in _PLAIN_TYPES and each.is_contiguous() and not (each.is_neg() or each.is_nested):
                address = each.data_ptr()
                if address <= _WIDEST_ELEMENT * each.storage_offset():
                    return None
                addresses.append(address)
            else:
                return None
    except RuntimeError:
        return None
    return addresses


def dense(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor, and raises if it is a sparse or a nested one."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is a {kind} tensor; make it an ordinary one with to_dense() or to_padded_tensor()")
    return tensor


def admit(name: str, tensor: Tensor) -> Tensor:
    """Returns the same values as plain memory."""
    if is_plain(tensor):
        return tensor
    resolved = dense(name, tensor).resolve_neg()
    if not is_plain(resolved) and _has_sized_storage(resolved):  # as autograd's zero tensors do, with no address
        resolved = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) + resolved
    if is_plain(resolved):
        return resolved
    raise NotImplementedError(
        f"{name} has no values in memory to read: it is a meta, fake or wrapped tensor, or has been freed"
    )


def _has_sized_storage(tensor: Tensor) -> bool:
    """Says whether torch's own operations can read it. A freed tensor's storage has no size."""
    try:
        return type(tensor) is Tensor and tensor.untyped_storage().nbytes() > 0
    except RuntimeError:  # a transform's wrapper has none
        return False


def lacks_kernels(tensor: Tensor) -> bool:
    """Says whether a tensor's device is one without kernels. ROCm calls its devices cuda too."""
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return not (is_nvidia or tensor.is_cpu or tensor.is_meta)


def is_autocast_enabled(kind: str) -> bool:
    """Says whether autocast is on.

    torch's own function raises for a kind of device that has no autocast, such as meta.
    """
    has_autocast = kind in ("cpu", "cuda") or (kind != "meta" and torch.amp.is_autocast_available(kind))
    return has_autocast and torch.is_autocast_enabled(kind)


@functools.cache
def _warn_of_detour(kind: str) -> None:
    warnings.warn(f"ctckit has no kernels for {kind} devices and computes on the CPU instead", stacklevel=4)


def via_cpu(tensor: Tensor) -> Tensor:
    """Returns the tensor on a device that has kernels. Warns, once for each kind that has none."""
    if not lacks_kernels(tensor):
        return tensor
    if not torch.compiler.is_compiling():
        _warn_of_detour("ROCm" if tensor.is_cuda else tensor.device.type)
    return tensor.cpu()


def _is_recorded() -> bool:
    """Says whether a tracer would take what the host reads for a constant. Dynamo breaks the graph instead."""
    if torch.compiler.is_dynamo_compiling() or not is_watched():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.jit.is_tracing() or get_proxy_mode() is not None


def to_numpy(name: str, tensor: Tensor) -> np.ndarray:
    """Returns the values on the host. bfloat16, which NumPy lacks, becomes float32."""
    if _is_recorded():
        raise NotImplementedError(f"{name} is read on the host here, which a trace cannot record")
    if not torch.compiler.is_compiling() and not is_plain(tensor):
        if lacks_kernels(tensor):
            tensor = dense(name, tensor).cpu()
        tensor = admit(name, tensor)
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


class _Tangentless(torch.autograd.Function):
    """Raises if its argument has a tangent. Just then torch asks for `jvp`, under however many transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, operation: str) -> Tensor:
        return tensor.new_empty(0)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, str], output: Tensor) -> None:
        _, ctx.operation = inputs

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(f"forward-mode derivatives of {ctx.operation} are not implemented")


def refuse_tangents(operation: str, values: Sequence[object]) -> None:
    """Raises if a tensor among the values has a tangent, which the operation would silently lose."""
    if not in_forward_mode():
        return
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point():
            _Tangentless.apply(value, operation)


def directly(operation: str, function: Callable[..., T], *tensors: Tensor | None) -> T:
    """Calls an operation that has no operator, on the same values as plain memory on a device with kernels."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(directly)(operation, function, *tensors)
    is_seen = is_watched() if SEES_WATCHERS else _is_recorded()  # `admit` refuses what a transform has wrapped
    if is_seen or any(tensor is not None and tensor.is_meta for tensor in tensors):
        raise NotImplementedError(f"{operation} cannot be traced or transformed, or run on the meta device")
    refuse_tangents(operation, tensors)
    name = f"an argument of {operation}"
    plain = [None if tensor is None else admit(name, via_cpu(tensor)) for tensor in tensors]
    return function(*plain)


def in_place(
    operation: str, buffers: Mapping[str, Tensor], written: Sequence[str], run: Callable[[Mapping[str, Tensor]], None]
) -> None:
    """Has `run` write to some of the caller's buffers: to themselves if it can, and else by way of copies."""

    def on_plain(*tensors: Tensor) -> None:
        plain = dict(zip(buffers, tensors, strict=True))
        run(plain)
        for name in written:
            if plain[name] is not buffers[name]:
                buffers[name].copy_(plain[name])
            torch.autograd.graph.increment_version(buffers[name])

    directly(operation, on_plain, *buffers.values())
