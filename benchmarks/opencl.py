"""The OpenCL kernels against torch's operations on the same processor. Our time is that of the kernels alone."""

import statistics

import numpy as np
import pyopencl
import torch
from pyopencl.array import to_device

import ctckit
from benchmarks import greedy, timing


def tables(device):
    kind = pyopencl.device_type.GPU if device.type == "cuda" else pyopencl.device_type.CPU
    found = [each for platform in pyopencl.get_platforms() for each in platform.get_devices() if each.type & kind]
    if found:
        profiled = pyopencl.command_queue_properties.PROFILING_ENABLE
        queue = pyopencl.CommandQueue(pyopencl.Context(found[:1]), properties=profiled)
        cases = [(name, dtype) for name in greedy.NAMES for dtype in (torch.float32, torch.float16)]
        for title, measure in (("greedy decoding", decoding), ("masking", masking)):
            yield f"OpenCL {title}", (row(queue, name, dtype, device, measure) for name, dtype in cases)


def decoding(scores, lengths):
    moved = int(lengths.sum()) * scores[0, 0].nbytes
    return lambda *ours: ctckit.greedy_decode(*ours).ids, lambda: greedy.with_torch(scores, lengths), moved


def masking(x, lengths):
    padding = (torch.arange(len(x), device=x.device)[:, None] >= lengths)[..., None]
    return ctckit.sequence_mask, lambda: x.masked_fill(padding, 0), x.nbytes + int(lengths.sum()) * x[0, 0].nbytes


def row(queue, name, dtype, device, measure):
    scores, lengths = greedy.problem(name, device)
    scores = scores.to(dtype)
    ours, with_torch, moved = measure(scores, lengths)
    arrays = [to_device(queue, tensor.cpu().numpy()) for tensor in (scores, lengths)]
    times = []
    timing.require(np.array_equal(ours(*arrays).get(), with_torch().cpu()), f"the results of {name} differ")
    for _ in range(9):
        arrays[1].finish()
        result = ours(*arrays)
        queue.finish()
        times.append(sum(event.profile.end - event.profile.start for event in arrays[1].events) / 1e3)  # all read it
        del result
    own = statistics.median(times)
    (peer,) = greedy.times([with_torch], device)
    shape = f"{name}, {str(dtype)[6:]}"
    share = 100 * moved / own / timing.bytes_a_microsecond(device)
    return {"shape": shape, "µs": own, "torch µs": peer, "torch ×": peer / own, "% of bandwidth": share}
