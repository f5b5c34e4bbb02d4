"""Allocates the loss's results and picks the launcher for the device."""

from typing import Any

from ctckit.loss.arguments import Batch
from ctckit.runtime.arrays import Array, View, real_dtype


def launcher(on_gpu: bool) -> Any:
    if on_gpu:
        import ctckit.loss.cuda as cuda

        return cuda
    import ctckit.loss.cpu as cpu

    return cpu


def allocate_saved(logits: View, batch: Batch) -> Array | None:
    """Room for what the gradient needs from the loss. None past the memory budget: it is then recomputed."""
    size = launcher(batch.device.gpu is not None).saved_bytes(*logits.shape, batch.width, logits.dtype)
    return batch.device.empty((size,), "uint8") if size else None


def loss(logits: View, batch: Batch, saved: Array | None = None) -> Array:
    device = batch.device
    sequences = logits.shape[1]
    one_each = batch.options.reduction == "none" and not batch.unbatched
    result = device.empty((sequences,) if one_each else (), real_dtype(logits.dtype))
    if sequences == 0:
        result[...] = 0
    else:
        launcher(device.gpu is not None).forward(batch, logits, device.address(result), device.address(saved))
    return result


def gradient(
    logits: View,
    batch: Batch,
    saved: Array | None,
    dtype: Any,
    upstream: Array = None,
    posteriors: bool = False,
    dense: bool = False,
) -> Array:
    """The gradient. Unless `dense`, its axes lie in memory as the logits' do, which saves autograd a copy."""
    device = batch.device
    frames, sequences, classes = logits.shape
    batch_major = bool(batch.options.batch_first) if dense else logits.strides[0] < logits.strides[1]
    if batch.unbatched:
        result = device.empty((frames, classes), dtype)
    else:
        result = device.empty((sequences, frames, classes) if batch_major else logits.shape, dtype)
    if frames and sequences:
        job = {
            "gradient": device.address(result),
            "gradient_frame_stride": classes if batch_major else sequences * classes,
            "gradient_sequence_stride": frames * classes if batch_major else classes,
            "upstream": device.address(upstream),
            "upstream_stride": device.view(upstream).strides[0] if upstream is not None and upstream.ndim else 0,
            "posteriors": posteriors,
        }
        launcher(device.gpu is not None).backward(batch, logits, device.address(saved), job)
    if batch.unbatched or batch_major == bool(batch.options.batch_first):
        return result
    return result.swapaxes(0, 1)
