"""Clocks, memory and error measures. Times are in microseconds."""

import functools
import gc
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

LONGEST_GPU_TURN = 0.003  # seconds; a host's speed changes within hundredths of a second


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def once(function, device):
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return 1e6 * (time.perf_counter() - start)


def wall_times(functions, device, seconds=0.15, rounds=3, before=lambda: None):
    """Each function's median time for one call that is waited for. They take turns, so noise hits all alike.

    Each has about `seconds` in all, and at least `rounds` turns.
    """
    turn = seconds / rounds
    if device.type == "cuda":
        turn = min(turn, LONGEST_GPU_TURN)
    times = [[] for _ in functions]

    def take_turns():
        for function, samples in zip(functions, times, strict=True):
            function()
            deadline = time.perf_counter() + turn
            while True:
                before()
                samples.append(once(function, device))
                if time.perf_counter() > deadline:
                    break

    take_turns()  # off the clock, since a first call may compile
    end = time.perf_counter() + (seconds - turn) * len(functions)
    taken = 1
    while taken < rounds or time.perf_counter() < end:
        take_turns()
        taken += 1
    return [statistics.median(samples) for samples in times]


def kernel_times(function, calls=5):
    """The GPU's time in each kernel and copy, for one call."""
    function()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / calls for event in recording.key_averages() if event.device_time_total}


def device_time(function):
    return sum(kernel_times(function).values())


def as_graph(function):
    """The same work as a CUDA graph, which costs no launches."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def peak_megabytes(function):
    """Of GPU memory, above what is already held."""
    function()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - held) / 2**20


@functools.cache
def bytes_a_microsecond(device):
    """Read plus written, in a copy far larger than the caches."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**27, device=device)
    # Not by the profiler, which would slow every later launch.
    copies = 8 if device.type == "cuda" else 1
    copy = torch.zeros_like(source).copy_
    return 2 * copies * source.nbytes / wall_times([lambda: [copy(source) for _ in range(copies)]], device)[0]


def relative_error(got, want):
    return float((got.double() - want).norm() / want.norm())


def require(condition, message):
    if not condition:
        raise SystemExit(f"wrong result, so nothing is timed: {message}")


def ragged_lengths(steps, sequences):
    """From half the steps to all of them, with one sequence full."""
    lengths = torch.randint(steps // 2, steps + 1, (sequences,))
    lengths[0] = steps
    return lengths
