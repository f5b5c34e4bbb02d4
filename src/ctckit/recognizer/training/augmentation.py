"""Random distortions that stand in for other books, typefaces and scanners, or for other voices and rooms.

`ink` `(B, width, height)` is one process's `share` of a batch, and `frames` has the lengths of all of it. The same is
drawn however the batch is shared out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ctckit.recognizer.features.images import FRAME_COLUMNS
from ctckit.recognizer.models.network import WIDTH_STEP
from ctckit.runtime.sizes import round_up

# Each is the most that is drawn either way; shifts are fractions of the height.
_ZOOM = 0.1
_STRETCH = 0.05
_SLANT = 0.08
_SHIFT = 0.03
_WOBBLE = 0.01
_WEIGHT = 0.5
_FADING = 0.35
_HAZE = 0.08
_PITCH = 0.06
_SPEED = 0.15
_LOUDNESS = 0.12
_TILT = 0.1
_MASKED_BANDS = 0.15
_MASKED_COLUMNS = 10
_COLUMNS_A_MASK = 100


def distort(ink: Tensor, frames: Tensor, generator: torch.Generator, share: slice) -> tuple[Tensor, Tensor]:
    """Scales, slants, shifts and warps each line, thickens or thins its strokes, and fades it."""
    uniform = _uniform(generator, len(frames), share)
    zoom, slant, shift, weight, fading, haze = uniform(6, 1, 1)
    stretch, frames, new_width = _draw_stretch(frames, _ZOOM / 2 + _STRETCH, generator)
    height = ink.shape[2]

    # The map is drawn on a coarse mesh, in pixels of the source.
    mesh_columns = 2 + 3 * new_width // height
    mesh_rows = 4
    columns = torch.linspace(0, new_width - 1, mesh_columns)[:, None]
    rows = torch.linspace(-0.5, 0.5, mesh_rows) * (height - 1)
    wobble_across, wobble_down = _WOBBLE * height * uniform(2, mesh_columns, mesh_rows)
    across = columns / stretch + _SLANT * slant * rows + wobble_across
    down = rows / torch.exp(_ZOOM * zoom) + _SHIFT * height * shift + wobble_down
    moved = _sampled(ink, across, down, new_width)

    # Bending the grey edges of strokes towards ink or paper changes their weight.
    bias = torch.exp(2 * _WEIGHT * weight).to(ink.device)
    paper = (_HAZE * haze.clamp(min=0)).to(ink.device)
    darkest = (1 - _FADING * fading.clamp(min=0)).to(ink.device)
    bent = moved / torch.lerp(bias, torch.ones_like(bias), moved)
    return torch.lerp(paper, darkest, bent), frames[share]


def distort_sound(ink: Tensor, frames: Tensor, generator: torch.Generator, share: slice) -> tuple[Tensor, Tensor]:
    """Changes each log-mel recording's speed, pitch and timbre, and masks some bands and moments (SpecAugment)."""
    uniform = _uniform(generator, len(frames), share)
    pitch, loudness, tilt, band, band_size = uniform(5, 1, 1)
    stretch, frames, new_width = _draw_stretch(frames, _SPEED, generator)
    height = ink.shape[2]

    # The mesh has only the four corners.
    lowest_and_highest = torch.tensor([0, height - 1]) * torch.exp(_PITCH * pitch)
    down = (lowest_and_highest - (height - 1) / 2).expand(-1, 2, 2)
    across = torch.tensor([[0], [(new_width - 1) / stretch]]).expand_as(down)
    moved = _sampled(ink, across, down, new_width)

    moments, sizes = uniform(2, 1, 1 + new_width // _COLUMNS_A_MASK)
    mask_middles = (moments + 1) / 2 * new_width
    mask_reaches = (sizes + 1) / 4 * _MASKED_COLUMNS
    distances = (torch.arange(new_width)[:, None] - mask_middles).abs()
    is_column_heard = (distances >= mask_reaches).all(2, keepdim=True)

    bands = torch.linspace(-1, 1, height)
    is_band_heard = (bands - band).abs() >= (band_size + 1) / 2 * _MASKED_BANDS
    gains = (1 + _LOUDNESS * loudness + _TILT * tilt * bands) * is_band_heard
    return moved * gains.to(ink.device) * is_column_heard.to(ink.device), frames[share]


def _uniform(generator: torch.Generator, lines: int, share: slice) -> Callable[..., Tensor]:
    """Returns a function that draws `(count, lines of the share, *shape)` from -1..1."""

    def draw(count: int, *shape: int) -> Tensor:
        for_all_lines = torch.rand(count, lines, *shape, generator=generator)
        return 2 * for_all_lines[:, share] - 1

    return draw


class _Stretch(NamedTuple):
    """A factor for a batch's widths, and the lengths and the padded width that follow from it."""

    factor: float
    frames: Tensor
    width: int


def _draw_stretch(frames: Tensor, most: float, generator: torch.Generator) -> _Stretch:
    """Draws one stretch for the whole batch. Its lines are of like widths, so that leaves little padding."""
    drawn = 2 * torch.rand((), generator=generator).item() - 1
    factor = math.exp(most * drawn)
    frames = torch.ceil(frames * factor).long()
    return _Stretch(factor, frames, round_up(int(frames.max()) * FRAME_COLUMNS, WIDTH_STEP))


def _sampled(ink: Tensor, across: Tensor, down: Tensor, new_width: int) -> Tensor:
    """Samples through an interpolated mesh of source columns, and of source rows counted from the middle."""
    _, width, height = ink.shape
    coarse = torch.stack([2 * down / (height - 1), 2 * across / (width - 1) - 1], 1).to(ink.device)
    grid = functional.interpolate(coarse, (new_width, height), mode="bilinear", align_corners=True)
    return functional.grid_sample(ink[:, None], grid.permute(0, 2, 3, 1), align_corners=True)[:, 0]
