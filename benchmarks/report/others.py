"""The tables of JAX, the small operations, and whole runs."""

from benchmarks.report.layout import on_cpu, on_gpu, table

_BANDWIDTH = "% of bandwidth"


def jax_loss():
    return _on_both("in_jax", "CTC loss in JAX", "optax")


def jax_layers():
    return _on_both("in_jax", "Recurrent layers in JAX", "flax")


def training_step():
    return _on_both("step", "Training step", "torch")


def greedy():
    over_openvino = on_cpu("greedy", "Greedy decoding").column("OpenVINO ×")
    return table("shape", *_with_bandwidth("greedy", "Greedy decoding"), ("CPU, over OpenVINO", over_openvino))


def masking():
    return table("shape", *_with_bandwidth("mask", "Masking"))


def masking_in_place():
    return table("shape", *_with_bandwidth("mask", "Masking in place"))


def opencl():
    decoding = on_gpu("opencl", "OpenCL greedy decoding")
    masks = on_gpu("opencl", "OpenCL masking")
    return table(
        "shape",
        ("greedy µs", decoding.column("µs", "torch µs")),
        ("bandwidth", decoding.column(_BANDWIDTH)),
        ("mask µs", masks.column("µs", "torch µs")),
        ("bandwidth", masks.column(_BANDWIDTH)),
    )


def data_sets():
    results = on_cpu("data", "Data sets")
    names = "s to start and prepare", "s an epoch", "peak MB"
    return table("lines", *[(name, results.column(name)) for name in names])


def starting():
    return table("a whole process", ("s", on_cpu("start", "Starting").column("s")))


def first_calls():
    results = on_cpu("start", "First calls")
    return table("call", *[(name, results.column(name)) for name in ("s, empty cache", "s, warm cache")])


def _on_both(benchmark, title, peer):
    """Returns a table of milliseconds and ratios, on the GPU and on the CPU."""
    columns = []
    for device, results in (("GPU", on_gpu(benchmark, title)), ("CPU", on_cpu(benchmark, title))):
        columns.append((f"{device} ms", results.column("µs", f"{peer} µs", divisor=1000)))
        columns.append(("ratio", results.column("speed ×")))
    return table("shape", *columns)


def _with_bandwidth(benchmark, title):
    """Returns columns of microseconds, ratios and bandwidths, on the GPU and on the CPU."""
    columns = []
    for device, results in (("GPU", on_gpu(benchmark, title)), ("CPU", on_cpu(benchmark, title))):
        columns.append((f"{device} µs", results.column("µs", "torch µs")))
        columns.append(("ratio", results.column("torch ×")))
        columns.append(("bandwidth", results.column(_BANDWIDTH)))
    return columns
