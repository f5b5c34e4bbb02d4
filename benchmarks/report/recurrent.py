"""The tables of the LSTM and the GRU."""

from benchmarks.report.layout import Column, means_and_worst, on_cpu, on_gpu, table
from benchmarks.stored import figure

PRECISIONS = "TF32", "float16", "bfloat16", "true float32"
PASSES = "training", "inference"
_BENCHMARK_OF_MODELS = {"LSTM": "models", "GRU": "gru"}
_SMALLER_CARDS = {
    "T4, true float32, on 40 multiprocessors": "sm_75 in true float32, on 40 multiprocessors",
    "RTX 3060, TF32, on 32": "rtx3060 with TF32, on 32 multiprocessors",
    "RTX 4060, TF32, on 24": "rtx4060 with TF32, on 24 multiprocessors",
}


def gpu_models(kind, precision):
    return on_gpu(_BENCHMARK_OF_MODELS[kind], f"{kind} in published models, {precision}")


def cpu_models(kind):
    return on_cpu(_BENCHMARK_OF_MODELS[kind], f"{kind} in published models, float32")


def gpu_layers():
    """Returns the results of one layer, for each kind and precision."""
    tables = {}
    for kind in ("LSTM", "GRU"):
        for dtype in ("float32", "float16", "bfloat16"):
            tables[f"{kind}, {dtype}"] = on_gpu(kind.lower(), f"{kind} training, {dtype}")
    return tables


def models_by_precision():
    columns = []
    for kind, benchmark in _BENCHMARK_OF_MODELS.items():
        tables = {precision: gpu_models(kind, precision) for precision in PRECISIONS}
        tables["a cell in a loop of 20 steps"] = on_gpu(benchmark, f"{kind}Cell in a loop of 20")
        columns += [(f"{kind} {name}", means_and_worst(tables, f"{name} ×")) for name in PASSES]
    return table("GPU", *columns)


def each_lstm():
    return table("model", *[(precision, _both_passes(gpu_models("LSTM", precision))) for precision in PRECISIONS])


def peepholes_or_lengths():
    return table("TF32", ("training, inference", _both_passes(on_gpu("models", "LSTM with peepholes or lengths"))))


def large_models():
    half = on_gpu("recurrent_cases", "Large layers, torch.float16")
    return table(
        "model",
        ("float16: training, inference", _both_passes(half)),
        ("bfloat16", _both_passes(on_gpu("recurrent_cases", "Large layers, torch.bfloat16"))),
        ("float16 inference, ms", half.column("inference µs", divisor=1000)),
        ("over its floor", half.column("inference over its floor")),
    )


def compiling():
    results = on_gpu("recurrent_cases", "Waits for the compiler, over batch sizes from 1 to 200")
    return table("layer", ("waits", results.column("waits")), ("seconds in all", results.column("seconds in all")))


def smaller_cards():
    tables = {}
    for card, plan in _SMALLER_CARDS.items():
        tables[card] = on_gpu("models", f"LSTM in published models, as planned for {plan}")
    machines = [results.machine for results in tables.values()]
    columns = []
    for name in PASSES:
        cells = {card: figure(results.worst(f"{name} ×")) + "×" for card, results in tables.items()}
        columns.append((name, Column(cells, machines)))
    return table("the worst LSTM, as planned for", *columns)


def models_on_the_cpu():
    peer = on_cpu("recurrent_cases", "Inference against ONNX Runtime, float32")
    return table(
        "float32",
        ("LSTM: training, inference", _both_passes(cpu_models("LSTM"))),
        ("LSTM inference over ONNX Runtime", peer.column("ONNX Runtime ×")),
        ("GRU: training, inference", _both_passes(cpu_models("GRU"))),
    )


def cells_on_the_cpu():
    return table(
        "a cell in a loop of 20 steps",
        ("LSTM: training, inference", _both_passes(on_cpu("models", "LSTMCell in a loop of 20"))),
        ("GRU: training, inference", _both_passes(on_cpu("gru", "GRUCell in a loop of 20"))),
    )


def bfloat16_on_the_cpu():
    results = on_cpu("models", "LSTM in published models, bfloat16, on 2 threads")
    return table("bfloat16, with AMX", ("LSTM: training, inference", _both_passes(results)))


def resets():
    columns = []
    for device, on_device in (("GPU", on_gpu), ("CPU", on_cpu)):
        results = on_device("recurrent_cases", "Training with 1% of steps reset, in ms")
        columns.append((f"{device} ms, with / without", results.column("with resets", "without")))
        columns.append(("over torch", results.column("torch ×")))
    return table("T, B, H", *columns)


def spoken_digits():
    results = on_cpu("digits", "A torch model with GRUs, trained on spoken digits")
    seconds = results.transposed({"torch": "torch s", "after `accelerate`": "s"})
    right = results.transposed({"torch": "torch % right", "after `accelerate`": "% right"})
    return table("model", ("seconds of training", seconds), ("% right", right))


def one_layer():
    tables = gpu_layers()
    return table("GPU", *[(name, means_and_worst(tables, f"{name} ×")) for name in ("graph", "eager", "ragged")])


def one_layer_on_the_cpu():
    columns = []
    for kind in ("LSTM", "GRU"):
        results = on_cpu(kind.lower(), f"{kind}, float32")
        columns.append((f"{kind} inference", results.column("inference ×")))
        columns += [(name, results.column(f"{name} ×")) for name in ("training", "ragged")]
    return table("shape", *columns)


def _both_passes(results):
    return results.column("training ×", "inference ×", separator=", ")
