"""The tables of the decoders, the language models and the aligner."""

from benchmarks.report.layout import on_cpu, on_gpu, stacked, table

_TRANSDUCER_BEAM = "TDT, beam 4 with a word model and hotwords, in ms"
_MANY_CLASSES = "Beam search with many classes, over greedy decoding"


def greedy_transducer():
    titles = {
        "TDT, bfloat16": "Greedy TDT, bfloat16",
        "TDT, float32": "Greedy TDT, float32",
        "TDT, bfloat16, under a T4's plan": "Greedy TDT, bfloat16, as planned for sm_75",
        "as RNN-T with 1,025 classes, bfloat16": "Greedy RNN-T of 1,025 classes, bfloat16",
    }
    times = []
    for heading, title in titles.items():
        results = on_gpu("transducer_search", title)
        times.append((heading, results.column("ms", "label looping ms")))
        times.append(("ratio", results.column("label looping ×")))
    return table("sequences", *times)


def greedy_transducer_on_the_cpu():
    results = on_cpu("transducer_search", "Greedy TDT, float32")
    return table(
        "sequences",
        ("TDT, float32", results.column("ms", "label looping ms")),
        ("ratio", results.column("label looping ×")),
    )


def transcription():
    results = on_gpu("transcription", "Transcribing 600 files of 2 to 20 s, in seconds of sound a second")
    ways = {
        "all files in one call": "later calls",
        "the first such call, which compiles kernels": "first call",
        "a call for each file": "a call for each file",
        "the encoder alone, in full batches": "the encoder alone",
    }
    return table("", ("seconds of sound a second", results.transposed(ways)))


def transducer_word_errors():
    results = on_cpu("transducer_beam", "Word errors of a transducer's beam search")
    return table(
        "word errors",
        ("all", results.column("all")),
        ("those three speakers", results.column("the half that chose the defaults")),
        ("the other three", results.column("the other half")),
    )


def transducer_beam_times():
    gpu = on_gpu("transducer_beam", _TRANSDUCER_BEAM)
    cpu = on_cpu("transducer_beam", _TRANSDUCER_BEAM)
    names = {
        "100 hotwords": "100 hotwords",
        "20,000": "20,000",
        "100 for each sequence, new at each call": "those, new at each call",
        "our greedy search": "our greedy search",
        "greedy label looping": "label looping",
    }
    columns = []
    for heading, name in names.items():
        both = stacked({"GPU, bfloat16, ": gpu.column(name), "CPU, float32, ": cpu.column(name)})
        columns.append((heading, both))
    return table("sequences", *columns)


def beam():
    results = on_cpu("beam", "Beam search, in ms for a second of audio")
    return table(
        "case",
        ("ms", results.column("one thread", "peer")),
        ("ratio", results.column("peer ×")),
        ("as a batch", results.column("as a batch")),
        ("word errors, %", results.column("WER", "peer's WER")),
    )


def beam_settings():
    results = on_cpu("beam", "Beam search by setting")
    return table("setting", ("ms", results.column("ms")), ("word errors, %", results.column("WER")))


def beam_many_classes():
    return table(
        "T, B, C",
        ("GPU ms, search / greedy", on_gpu("beam", _MANY_CLASSES).column("ms", "greedy ms")),
        ("CPU ms, search / greedy", on_cpu("beam", _MANY_CLASSES).column("ms", "greedy ms")),
    )


def beam_stream():
    results = on_cpu("beam", "Beam search on an hour's stream")
    return table(
        "from minute",
        ("µs to feed half a second", results.column("µs to feed 0.5 s")),
        ("µs for `best()`", results.column("µs for best()")),
    )


def beam_hotwords():
    return table("hotwords", ("ms a call", on_cpu("beam", "Hotwords for each call").column("ms a call")))


def language_models():
    results = on_cpu("beam", "Loading language models")
    return table(
        "ARPA file",
        ("ms", results.column("ms", "KenLM ms")),
        ("peak MB", results.column("peak MB", "KenLM MB")),
        ("ms to open it saved", results.column("ms to open it saved")),
        ("ms to map it unchecked", results.column("ms to map it unchecked")),
    )


def kenlm_binaries():
    results = on_cpu("beam", "KenLM binaries")
    return table(
        "arguments of `build_binary`",
        ("ms to open", results.column("ms to open")),
        ("ms to map it unchecked", results.column("ms to map", "KenLM ms")),
        ("decoding time over the ARPA file's", results.column("time over ARPA's")),
    )


def alignment():
    gpu = on_gpu("align", "Forced alignment")
    cpu = on_cpu("align", "Forced alignment")
    return table(
        "shape",
        ("GPU ms", gpu.column("ms", "peer ms")),
        ("ratio", gpu.column("peer ×")),
        ("CPU ms", cpu.column("ms", "peer ms")),
        ("ratio", cpu.column("peer ×")),
    )


def alignment_of_an_hour():
    gpu = on_gpu("align", "Forced alignment of an hour")
    cpu = on_cpu("align", "Forced alignment of an hour")
    return table(
        "shape",
        ("GPU ms", gpu.column("ms")),
        ("MB", gpu.column("peak MB")),
        ("CPU ms", cpu.column("ms")),
        ("MB", cpu.column("peak MB")),
    )


def segments():
    results = on_cpu("align", "Cutting a recording into utterances")
    return table(
        "tool and recording",
        ("lines", results.column("lines")),
        ("wrong lines", results.column("wrong")),
        ("seconds for one transcript", results.column("s")),
    )
