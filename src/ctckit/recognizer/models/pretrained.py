"""Runs Hugging Face's speech models on recordings, alone or in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.nn import hugging_face
from ctckit.nn.hugging_face import loading
from ctckit.nn.transducer_decoder import TransducerDecoder
from ctckit.recognizer.features.inputs import Waveform
from ctckit.recognizer.models import parakeet
from ctckit.recognizer.models.model import KINDS_THAT_OPEN, Batch, batches_by_length
from ctckit.runtime.hub import is_hub_name

_SHORTEST_SECONDS = 0.1  # shorter sound is padded, as the first convolutions would not fit in it
_PROBE_SECONDS = 0.64  # a whole number of any model's frames
_ROUNDING = 2e-3  # of the largest output, by which padding may change a model's outputs
_CPU_BATCH_SECONDS = 30
_GPU_BATCH_SECONDS = 640
_GPU_BYTES_A_SECOND = 40 << 20  # twice what wav2vec 2.0's first convolutions take


def is_hugging_face_model(model: str) -> bool:
    """Says whether it is a folder with a `config.json`, or `owner/name` where that is no path here."""
    if Path(model).exists():
        return Path(model, "config.json").is_file()
    return is_hub_name(model)


@dataclass(frozen=True)
class Features:
    """What a model's feature extractor makes of one recording, or its samples if a GPU will do that work.

    Its length is that of the sound, in samples.
    """

    arrays: dict[str, np.ndarray]
    samples: int

    def __len__(self) -> int:
        return self.samples


class Pretrained:
    """A CTC model or a transducer. What transformers does not say of it is found by running it on noise."""

    def __init__(self, name: str, device: torch.device, language: str | None = None) -> None:
        self._extractor, tokenizer, network = loading.load(name, language, advice=KINDS_THAT_OPEN)
        self.device = device
        self._network = network.to(device).eval()
        self.is_transducer = hugging_face.is_transducer(network)
        self._extracts_on_device = False

        rate = self._extractor.sampling_rate
        self._shortest = round(_SHORTEST_SECONDS * rate)
        probe_samples = round(_PROBE_SECONDS * rate)
        noise = np.random.default_rng(0).normal(0, 0.1, 2 * probe_samples).astype(np.float32)
        short_probe = self.features(noise[:probe_samples])
        long_probe = self.features(noise)
        short = self._alone(short_probe)
        long = self._alone(long_probe)
        frame_samples = round(len(short_probe) / (len(long) - len(short)))
        self.input = Waveform(rate, frame_samples)
        samples_for_two_frames = len(short_probe) - (len(short) - 2) * frame_samples
        self._shortest = max(self._shortest, samples_for_two_frames)
        self._batch_samples = 0  # which gives each recording a batch of its own
        if self._can_pad([short_probe, long_probe], short):
            self._batch_samples = rate * _batch_seconds(device)

        classes = network.config.vocab_size if self.is_transducer else short.shape[1]
        self.vocabulary = hugging_face.vocabulary_of(
            tokenizer, network.config, classes, writes_unknown=not self.is_transducer
        )
        if network.config.model_type.startswith("parakeet") and device.type == "cuda":
            self._speed_up_parakeet(noise)

    def _speed_up_parakeet(self, noise: np.ndarray) -> None:
        """Turns on bfloat16 if the GPU has it, and our own features if they match the extractor's on the noise."""
        if _has_bfloat16(self.device):
            parakeet.run_in_bfloat16(self._network.encoder, self.device)
        if parakeet.has_settings(self._extractor):
            ours = parakeet.features(self._extractor, torch.from_numpy(noise)[None], torch.tensor([len(noise)]))
            theirs = self.features(noise).arrays
            self._extracts_on_device = ours.keys() == theirs.keys() and all(
                ours[name][0].shape == values.shape and np.allclose(ours[name][0], values, atol=_ROUNDING)
                for name, values in theirs.items()
            )

    def decoder(self, **options: Any) -> TransducerDecoder:
        return TransducerDecoder.from_model(self._network, self.vocabulary, **options)

    def features(self, samples: np.ndarray) -> Features:
        """Returns one recording's features. Threads may call this at once.

        One recording at a time fits the cache, and is five times quicker than a batch.
        """
        lacking = max(self._shortest - len(samples), 0)
        padded = np.pad(samples, (0, lacking))
        if self._extracts_on_device:
            arrays = {"samples": padded.astype(np.float32, copy=False), "lengths": np.array([len(padded)])}
        else:
            extracted = self._extractor(padded, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
            arrays = {name: batch_of_one[0].numpy() for name, batch_of_one in extracted.items()}
        return Features(arrays, len(padded))

    def batches(self, rows: Sequence[Features]) -> Iterator[Batch]:
        for indices in batches_by_length(rows, self._batch_samples):
            outputs, frames = self._outputs([rows[index] for index in indices])
            if frames is None:  # a model that takes no mask reads one recording at a time
                frames = torch.tensor([outputs.shape[1]])
            yield Batch(indices, outputs.transpose(0, 1), frames)

    def _can_pad(self, probes: list[Features], first_alone: Tensor) -> bool:
        """Says whether padding leaves the outputs as they are. Some models take a mask, yet let the padding in."""
        if "attention_mask" not in probes[0].arrays:
            return False
        outputs, frames = self._outputs(probes)
        if frames is None or frames[0] != len(first_alone):
            return False
        difference = outputs[0, : frames[0]] - first_alone
        return bool(difference.abs().max() <= _ROUNDING * first_alone.abs().max())

    def _alone(self, features: Features) -> Tensor:
        """Returns one recording's `(T, C)` outputs, from a batch of its own."""
        outputs, frames = self._outputs([features])
        return outputs[0] if frames is None else outputs[0, : frames[0]]

    @torch.no_grad()
    def _outputs(self, recordings: list[Features]) -> tuple[Tensor, Tensor | None]:
        """Returns `(B, T, C)` logits or encoded frames, and how many each recording has if the model takes a mask."""
        features = {}
        for name in recordings[0].arrays:
            features[name] = _padded([recording.arrays[name] for recording in recordings], self.device)
        if self._extracts_on_device:
            features = parakeet.features(self._extractor, features["samples"], features["lengths"][:, 0])
        if self.is_transducer:
            encoded = self._network.get_audio_features(**features, output_attention_mask=True)
            return encoded.pooler_output, encoded.attention_mask.sum(1)
        logits = self._network(**features).logits
        return logits, hugging_face.frame_counts(self._network, features.get("attention_mask"), logits.shape[1])


def _padded(rows: list[np.ndarray], device: torch.device) -> Tensor:
    """Returns the rows as one batch on the device, padded with zeros.

    NumPy does the copying, since torch's threads would go on spinning, and take the cores of those that read files.
    """
    longest = max(map(len, rows))
    shape = (len(rows), longest, *rows[0].shape[1:])
    dtype = torch.from_numpy(rows[0]).dtype
    batch = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    for target, row in zip(batch.numpy(), rows, strict=True):
        target[: len(row)] = row
        target[len(row) :] = 0
    return batch.to(device, non_blocking=True)


def _batch_seconds(device: torch.device) -> int:
    """Returns how much sound one batch may hold on the device."""
    if device.type != "cuda":
        return _CPU_BATCH_SECONDS
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(free_bytes // _GPU_BYTES_A_SECOND, _GPU_BATCH_SECONDS)


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
