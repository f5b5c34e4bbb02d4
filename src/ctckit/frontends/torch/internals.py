"""Every private name of torch's that the front end uses, each with what stands in for it if torch drops it.

A stand-in may cost speed, but gives the same results. Names are looked up once, here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(path: str) -> Any:
    """Returns what a dotted name under `torch` stands for, or None if it is gone."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_dispatch_modes = _private("_C._len_torch_dispatch_stack")
_has_transforms = _private("_C._are_functorch_transforms_active")
_is_tracing = _private("_C._is_tracing") or torch.jit.is_tracing
_has_dispatch_key = _private("_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _private("DispatchKey.PreDispatch")
SEES_WATCHERS = None not in (_dispatch_modes, _has_transforms, _has_dispatch_key, _PRE_DISPATCH)

_transforms = _private("_C._functorch.get_interpreter_stack")
_GRAD = _private("_C._functorch.TransformType.Grad")
_precision_of = _private("_C._get_fp32_precision_getter")
SEES_VIEWS = _private("Tensor._base") is not None


def is_watched() -> bool:
    """Says whether a compiler, a tracer, a torch.func transform or a dispatch mode may be looking on."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or not SEES_WATCHERS
        or _dispatch_modes()
        or _has_transforms()
        or _is_tracing()
        or _has_dispatch_key(_PRE_DISPATCH)
    )


def in_forward_mode() -> bool:
    """Says whether tensors may carry tangents."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_under_func_grad(tensors: Sequence[Tensor]) -> bool:
    """Says whether a transform of torch.func's is taking a gradient through a call on these tensors."""
    if torch.compiler.is_compiling():
        return False
    if _transforms is None or _GRAD is None:
        return any(map(_has_wrapper_with_gradient, tensors))
    return any(transform.key() == _GRAD for transform in _transforms() or ())


def _has_wrapper_with_gradient(tensor: Tensor) -> bool:
    """Says whether one of torch.func's wrappers around the tensor needs a gradient."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and (tensor.requires_grad or _has_wrapper_with_gradient(inner))


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or else itself. Call it only if `SEES_VIEWS` is true."""
    return tensor if tensor._base is None else tensor._base


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns a Function's `apply`, less the Python wrapper that only torch.func needs. It is for direct calls."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def current_stream(device_index: int) -> int:
    """Returns the handle of torch's stream. The public spelling costs more than a launch."""
    try:
        return torch._C._cuda_getCurrentRawStream(device_index)
    except AttributeError:
        return torch.cuda.current_stream(device_index).cuda_stream


def allows_tf32(operation: str) -> bool:
    """Reads `fp32_precision` for "matmul" or cuDNN's "rnn", with what it inherits. The public one calls the same."""
    return _precision_of is not None and _precision_of("cuda", operation) == "tf32"
