"""The tables of the CTC and transducer losses."""

from benchmarks.report.layout import on_cpu, on_gpu, stacked, table


def ctc_times():
    device = on_gpu("loss", "CTC loss, device time and memory")
    wall = on_gpu("loss", "CTC loss, wall time")
    cpu = on_cpu("loss", "CTC loss, wall time")
    return table(
        "shape",
        ("GPU device µs", device.column("µs", "torch µs")),
        ("ratio", device.column("speed ×")),
        ("GPU wall µs", wall.column("µs", "torch µs")),
        ("ratio", wall.column("speed ×")),
        ("CPU ms", cpu.column("µs", "torch µs", divisor=1000)),
        ("ratio", cpu.column("speed ×")),
    )


def ctc_memory_and_errors():
    return table(
        "shape",
        ("GPU MB", on_gpu("loss", "CTC loss, device time and memory").column("MB", "torch MB")),
        ("GPU error", on_gpu("loss", "CTC loss, wall time").column("error", "torch error")),
        ("CPU error", on_cpu("loss", "CTC loss, wall time").column("error", "torch error")),
    )


def ctc_small_batches():
    columns = []
    for heading, on_device in (("GPU wall µs", on_gpu), ("CPU µs", on_cpu)):
        results = on_device("loss", "CTC loss on small batches, wall time")
        columns += [(heading, results.column("µs", "torch µs")), ("ratio", results.column("speed ×"))]
    return table("shape", *columns)


def transducer_small_batches():
    results = on_gpu("transducer", "Transducer loss on small batches")
    return table("shape", ("GPU µs", results.column("µs", "torchaudio µs")), ("ratio", results.column("speed ×")))


def ctc_in_a_step():
    results = on_cpu("loss", "CTC loss inside a training step")
    return table("shape", ("CPU µs", results.column("µs", "torch µs")), ("ratio", results.column("speed ×")))


def ctc_very_long():
    results = on_gpu("loss", "CTC loss past the memory budget")
    return table(
        "shape", ("ms", results.column("wall ms")), ("MB", results.column("MB")), ("error", results.column("error"))
    )


def ctc_forms():
    results = on_gpu("loss", "CTC loss in other forms, device µs")
    forms = "floor", "plain", "ragged", "odd sizes", "batch_first", "bfloat16"
    return table("shape", *[(form, results.column(form)) for form in forms])


def ctc_host():
    calls = {
        "an `autograd.Function` with our allocations and launches, and no other work": "floor",
        "`ctc_loss`": "ctc_loss",
        "torch's": "torch",
    }
    return table("call", ("host µs", on_gpu("loss", "CTC loss on a tiny input, host µs").transposed(calls)))


def ctc_without_the_hand_over():
    ways = {
        "under `torch.autograd.set_multithreading_enabled(False)`": "ctc_loss, backward on the calling thread",
        "through `ctc_loss_and_grad`": "ctc_loss_and_grad",
        "as a CUDA graph": "ctc_loss as a CUDA graph",
    }
    results = on_gpu("loss", "CTC loss, what the host costs, wall µs")
    return table("both passes on warpctc-28", ("wall µs", results.transposed(ways)))


def transducer():
    gpu = on_gpu("transducer", "Transducer loss")
    cpu = on_cpu("transducer", "Transducer loss, with a quarter of the sequences")
    return table(
        "shape",
        ("GPU µs", gpu.column("µs", "torchaudio µs")),
        ("ratio", gpu.column("speed ×")),
        ("three passes", gpu.column("three passes µs")),
        ("TDT", gpu.column("TDT µs")),
        ("CPU ms", cpu.column("µs", "log_softmax µs", divisor=1000)),
        ("ratio", cpu.column("speed ×")),
        ("TDT", cpu.column("TDT µs", divisor=1000)),
    )


def joint_real():
    title = "Joint transducer loss of the real Parakeet"
    gpu = on_gpu("output_layer", title)
    cpu = on_cpu("output_layer", title)

    def of_both(name):
        return stacked({"GPU, 32, with lengths ": gpu.column(name), "CPU, 4, with lengths ": cpu.column(name)})

    return table(
        "utterances",
        ("ms", of_both("ms")),
        ("products", of_both("products")),
        ("% more with dropout", of_both("% more with dropout")),
        ("MB", of_both("MB")),
    )


def joint_untrained():
    results = on_gpu("output_layer", "Joint transducer loss, untrained")
    return table(
        "B, T, U, C, J",
        ("ms", results.column("ms")),
        ("products", results.column("products")),
        ("% more with dropout", results.column("% more with dropout")),
        ("MB", results.column("MB", "its MB")),
        ("over the joint in torch and torchaudio", results.column("torchaudio ×")),
    )


def linear_ctc():
    results = on_gpu("output_layer", "Linear CTC loss")
    return table(
        "T, B, C, L, J",
        ("ms", results.column("ms", "torch ms")),
        ("over torch", results.column("torch ×")),
        ("products", results.column("products")),
        ("MB", results.column("MB", "torch MB")),
        ("`linear` and our `ctc_loss`: ms", results.column("ctc_loss ms")),
        ("its MB", results.column("ctc_loss MB")),
    )
