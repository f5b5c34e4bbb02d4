"""What makes Parakeet quick on a GPU: its features are worked out there, and its encoder multiplies in bfloat16."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_POWER_FLOOR = 2**-24
_DEVIATION_FLOOR = 1e-5
_SETTINGS = "n_fft", "hop_length", "win_length", "preemphasis", "mel_filters"


def has_settings(extractor: Any) -> bool:
    """Says whether the extractor has all the settings that `features` reads."""
    return all(getattr(extractor, name, None) is not None for name in _SETTINGS)


def features(extractor: Any, samples: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """Returns what the extractor does for `(B, N)` samples, on their device. The extractor works only on the CPU."""
    device = samples.device
    emphasised = samples - extractor.preemphasis * functional.pad(samples, (1, -1))
    emphasised *= torch.arange(samples.shape[1], device=device) < lengths[:, None]
    window = torch.hann_window(extractor.win_length, periodic=False, device=device)
    spectrum = torch.stft(
        emphasised,
        n_fft=extractor.n_fft,
        hop_length=extractor.hop_length,
        win_length=extractor.win_length,
        window=window,
        pad_mode="constant",
        return_complex=True,
    )
    filters = extractor.mel_filters.to(device, non_blocking=True)
    levels = (spectrum.abs().square().mT @ filters.T + _POWER_FLOOR).log()

    counts = (lengths // extractor.hop_length)[:, None, None]
    mask = torch.arange(levels.shape[1], device=device)[:, None] < counts
    mean = (levels * mask).sum(1, keepdim=True) / counts
    centred = (levels - mean) * mask
    deviation = (centred.square().sum(1, keepdim=True) / (counts - 1)).sqrt()
    return {"input_features": centred / (deviation + _DEVIATION_FLOOR), "attention_mask": mask[..., 0]}


def run_in_bfloat16(encoder: torch.nn.Module, device: torch.device) -> None:
    """Makes the encoder multiply in bfloat16. The layers after it stay in float32, so that scores are not coarse.

    That costs Parakeet no word of the tests' utterances. Other models have not been measured, and stay in float32.
    """
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
            layer.bfloat16()  # as autocast would do on every call
    in_float32 = encoder.forward

    def forward(*arguments: Any, **options: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            output = in_float32(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state.float()
        return output

    encoder.forward = forward
