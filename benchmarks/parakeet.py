"""The real predictor and joint of NVIDIA's Parakeet TDT v3, and its encoder's frames for the tests' 60 utterances.

The first use fetches the model and runs its encoder, and keeps the results as float16 in build/benchmarks.
"""

import functools
import json
import os
import tarfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

NAME = "nvidia/parakeet-tdt-0.6b-v3"
_ROOT = Path(__file__).parents[1]
_KEPT = _ROOT / "build" / "benchmarks" / "parakeet.safetensors"
_KEPT_TEXTS = _KEPT.with_suffix(".json")
_DATA = Path(os.environ.get("CTCKIT_TEST_DATA", _ROOT.parent / "shared" / "data"))
_WIDTH = 640
_CLASSES = 8193
_DURATIONS = 5


def recordings():
    """Each utterance's FLAC file, as bytes."""
    with tarfile.open(_DATA / "speech" / "librispeech-test-other.tar") as archive:
        names = sorted(name for name in archive.getnames() if name.endswith(".flac"))
        return [archive.extractfile(name).read() for name in names]


@functools.cache
def _tensors():
    if not _KEPT.exists():
        _prepare()
    return load_file(_KEPT)


@torch.no_grad()
def _prepare():
    import transformers

    from ctckit.nn.hugging_face import decoder_arguments
    from ctckit.recognizer.features import audio

    processor = transformers.AutoProcessor.from_pretrained(NAME)
    model = transformers.ParakeetForTDT.from_pretrained(NAME)
    parts = {name: each for name, each in decoder_arguments(model).items() if isinstance(each, nn.Module)}
    tensors = nn.ModuleDict(parts).state_dict()
    for number, recording in enumerate(recordings()):
        features = processor(audio.read(audio.Clip(recording), 16_000), sampling_rate=16_000)
        encoded = model.get_audio_features(**features, output_attention_mask=True)
        tensors[f"frames.{number:02}"] = encoded.pooler_output[0, : encoded.attention_mask.sum()]
    _KEPT.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: values.half().contiguous() for name, values in tensors.items()}, _KEPT)


@functools.cache
def _texts():
    if not _KEPT_TEXTS.exists():
        import transformers

        with tarfile.open(_DATA / "speech" / "librispeech-test-other.tar") as archive:
            lists = [archive.extractfile(each).read().decode() for each in archive if each.name.endswith(".txt")]
            names = [Path(name).stem for name in sorted(archive.getnames()) if name.endswith(".flac")]
        spoken = dict(row.split(" ", 1) for text in lists for row in text.splitlines())
        pieces = transformers.AutoTokenizer.from_pretrained(NAME).convert_ids_to_tokens(range(_CLASSES))
        _KEPT_TEXTS.parent.mkdir(parents=True, exist_ok=True)
        _KEPT_TEXTS.write_text(json.dumps({"tokens": pieces, "transcripts": {name: spoken[name] for name in names}}))
    return json.loads(_KEPT_TEXTS.read_text())


def tokens():
    """Each class's piece, with the blank last."""
    return _texts()["tokens"]


def transcripts():
    """Each utterance's name and text, in the order of `frames`."""
    return _texts()["transcripts"]


def modules():
    """The arguments of a `TransducerDecoder`, in float32."""
    parts = {"embedding": nn.Embedding(_CLASSES, _WIDTH), "predictor": nn.LSTM(_WIDTH, _WIDTH, 2)}
    parts |= {"projection": nn.Linear(_WIDTH, _WIDTH), "joint": nn.Linear(_WIDTH, _CLASSES + _DURATIONS)}
    together = nn.ModuleDict(parts)
    together.load_state_dict({name: values for name, values in _tensors().items() if not name.startswith("frames.")})
    return together.requires_grad_(False)


def frames():
    """Each utterance's `(T, 640)`, in float32."""
    return [values.float() for name, values in sorted(_tensors().items()) if name.startswith("frames.")]
