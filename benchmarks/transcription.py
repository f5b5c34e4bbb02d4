"""`Recognizer.recognize` on many FLAC files, against the rate of its encoder alone in full batches.

The model has the size of Parakeet's published ones and random weights, which take the same time. Its head is CTC's.
"""

import tempfile
from pathlib import Path

import av
import numpy as np
import tokenizers
import torch
import transformers

import ctckit
from benchmarks import timing

RATE = 16_000
CLASSES = 1025
BATCH = 32
BATCH_SECONDS = 20


def tables(device):
    if device.type == "cuda":
        yield "Transcribing 600 files of 2 to 20 s, in seconds of sound a second", transcribing(device, 600)


def save_model(folder, device):
    tokens = {"▁" * (index % 2) + chr(0x4E00 + index): index for index in range(CLASSES - 1)} | {"<pad>": CLASSES - 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(tokens, []))
    with device:
        network = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig()).bfloat16()
    extractor = transformers.ParakeetFeatureExtractor()
    for part in (
        network,
        extractor,
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>"),
    ):
        part.save_pretrained(folder)
    return network.eval(), extractor


def write_flac(path, samples):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("flac", rate=RATE, layout="mono", options={"frame_size": "4096"})  # as libFLAC
        frame = av.AudioFrame.from_ndarray((32767 * samples[None]).astype(np.int16), format="s16", layout="mono")
        frame.rate = RATE
        file.mux([*stream.encode(frame), *stream.encode()])


@torch.no_grad()
def transcribing(device, count):
    rng = np.random.default_rng(0)
    sound = rng.normal(0, 0.05, BATCH_SECONDS * RATE).astype(np.float32)
    seconds = rng.uniform(2, 20, count)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.flac") for index in range(count)]
        for file, length in zip(files, seconds, strict=True):
            write_flac(file, sound[: round(length * RATE)])
        network, extractor = save_model(folder, device)
        recognizer = ctckit.Recognizer.load(folder, device)
        first = timing.once(lambda: recognizer.recognize(files), device)

        features = extractor([sound] * BATCH, sampling_rate=RATE, return_tensors="pt").to(device, torch.bfloat16)
        routes = [lambda: recognizer.recognize(files), lambda: [recognizer.recognize(file) for file in files[:10]]]
        together, singly, encoder = timing.wall_times([*routes, lambda: network(**features)], device, 1, rounds=2)
    rates = {"first call": seconds.sum() / first, "later calls": seconds.sum() / together}
    rates |= {"a call for each file": seconds[:10].sum() / singly, "the encoder alone": BATCH * BATCH_SECONDS / encoder}
    share = rates["later calls"] / rates["the encoder alone"]
    yield {name: 1e6 * rate for name, rate in rates.items()} | {"share of the encoder's rate": share}
