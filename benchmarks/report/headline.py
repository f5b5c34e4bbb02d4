"""The README's table of kernels."""

from benchmarks.report import recurrent
from benchmarks.report.layout import markdown, on_cpu, on_gpu


def kernels():
    rows = [*_losses(), *_recurrent_layers(), *_in_jax(), *_decoders()]
    return markdown(["", "against", "H100 or H200", "two CPU cores"], rows)


def _losses():
    device = on_gpu("loss", "CTC loss, device time and memory").mean("speed ×")
    titles = "CTC loss, wall time", "CTC loss on small batches, wall time"
    wall = _range([on_gpu("loss", title).mean("speed ×") for title in titles])
    yield [
        "CTC loss and gradient",
        "PyTorch",
        f"{wall} in eager wall time and {_ratio(device)} in device time, with under half the memory",
        _range([on_cpu("loss", title).mean("speed ×") for title in titles]),
    ]
    titles = "Transducer loss", "Transducer loss on small batches"
    rnnt = _range([on_gpu("transducer", title).mean("speed ×") for title in titles])
    yield ["RNN-T loss and gradient", "torchaudio", f"{rnnt}, with half the memory", ""]
    joint = _each_shape(on_gpu("output_layer", "Joint transducer loss, untrained"), "torchaudio ×")
    name = "the same with the joint network, exact"
    yield [name, "torch and torchaudio", f"{joint}, with a nineteenth of the memory or less", ""]
    linear = _each_shape(on_gpu("output_layer", "Linear CTC loss"), "torch ×")
    name = "CTC loss with a last layer of about 10,000 classes or more"
    yield [name, "PyTorch", f"{linear}, with a thirteenth of the memory or less", ""]


def _recurrent_layers():
    names = {
        "LSTM": "LSTM training in published models, 13 on the GPU and 10 on the CPU",
        "GRU": "GRU training in the same",
    }
    for kind, name in names.items():
        tables = [recurrent.gpu_models(kind, precision) for precision in recurrent.PRECISIONS]
        means = _range([results.mean("training ×") for results in tables])
        worst = _ratio(min(results.worst("training ×") for results in tables))
        cpu = recurrent.cpu_models(kind)
        yield [
            name,
            "PyTorch, cuDNN",
            f"{means} by precision; the worst model {worst}",
            f"{_ratio(cpu.mean('training ×'))}; the worst {_ratio(cpu.worst('training ×'))}",
        ]
    gpu_means = [results.mean("ragged ×") for results in recurrent.gpu_layers().values()]
    cpu_means = [on_cpu(kind.lower(), f"{kind}, float32").mean("ragged ×") for kind in names]
    yield ["one such layer on ragged batches", "PyTorch, cuDNN", _range(gpu_means), _range(cpu_means)]


def _in_jax():
    for name, peer, title in (
        ("CTC loss in JAX", "optax", "CTC loss in JAX"),
        ("LSTM and GRU training in JAX", "flax", "Recurrent layers in JAX"),
    ):
        gpu = _each_shape(on_gpu("in_jax", title), "speed ×")
        cpu = _each_shape(on_cpu("in_jax", title), "speed ×")
        yield [name, peer, gpu, cpu]


def _decoders():
    half = _each_shape(on_gpu("transducer_search", "Greedy TDT, bfloat16"), "label looping ×")
    full = _each_shape(on_gpu("transducer_search", "Greedy TDT, float32"), "label looping ×")
    yield [
        "greedy decoding of Parakeet TDT",
        "NeMo's algorithm in torch, as CUDA graphs on a GPU",
        f"{half} in bfloat16, {full} in float32",
        _each_shape(on_cpu("transducer_search", "Greedy TDT, float32"), "label looping ×"),
    ]
    aligning = on_gpu("align", "Forced alignment").measured("peer ×")
    yield [
        "forced alignment",
        "torchaudio, ctc-forced-aligner",
        f"{_ratio(aligning['asr-char'])} for a batch, {_ratio(aligning['long'])} for a long recording",
        _each_shape(on_cpu("align", "Forced alignment"), "peer ×"),
    ]
    searching = _each_shape(on_cpu("beam", "Beam search, in ms for a second of audio"), "peer ×")
    yield ["beam search, on one thread", "ctc-beam-decoder", "", searching]


def _each_shape(results, name):
    return _range(results.measured(name).values())


def _range(ratios):
    least = _ratio(min(ratios))
    most = _ratio(max(ratios))
    return least if least == most else f"{least} to {most}"


def _ratio(value):
    """Writes a ratio with two digits or so. A loss keeps two decimals, so that it is not rounded up to 1."""
    if value < 1:
        return f"{value:.2f}×"
    return f"{value:.1f}×" if value < 10 else f"{value:.0f}×"
