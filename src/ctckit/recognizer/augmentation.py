"""Random distortions that stand in for other books, typefaces and scanners."""

import torch
from torch import Tensor
from torch.nn import functional

from ctckit.recognizer.images import FRAME_COLUMNS
from ctckit.recognizer.network import WIDTH_STEP
from ctckit.runtime.arrays import round_up

# Each is the most that is drawn either way; shifts are fractions of the height.
_ZOOM, _STRETCH, _SLANT, _SHIFT, _WOBBLE, _WEIGHT = 0.18, 0.12, 0.15, 0.07, 0.025, 0.8


def distort(ink: Tensor, frames: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Scales, slants, shifts and warps each line of `(B, width, height)`, and thickens or thins its strokes."""
    lines, width, height = ink.shape

    def uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(shape, generator=generator) - 1

    zoom, slant, shift, weight = uniform(4, lines, 1, 1)
    zoom = torch.exp(_ZOOM * zoom)
    # One stretch for the batch, whose lines are of like width: that leaves little padding.
    stretch = float(torch.exp((_ZOOM / 2 + _STRETCH) * uniform()))
    frames = torch.ceil(frames * stretch).long()
    new_width = round_up(int(frames.max()) * FRAME_COLUMNS, WIDTH_STEP)

    # The map is drawn on a coarse mesh, in pixels of the source, and interpolated.
    mesh = 2 + 3 * new_width // height, 4
    columns = torch.linspace(0, new_width - 1, mesh[0])[:, None]
    rows = torch.linspace(-0.5, 0.5, mesh[1]) * (height - 1)
    wobble = _WOBBLE * height * uniform(2, lines, *mesh)
    across = columns / stretch + _SLANT * slant * rows + wobble[0]
    down = rows / zoom + _SHIFT * height * shift + wobble[1]
    coarse = torch.stack([2 * down / (height - 1), 2 * across / (width - 1) - 1], 1).to(ink.device)
    grid = functional.interpolate(coarse, (new_width, height), mode="bilinear", align_corners=True)
    moved = functional.grid_sample(ink[:, None], grid.permute(0, 2, 3, 1), align_corners=True)[:, 0]
    # Bending the grey edges of strokes towards ink or paper changes their weight.
    bias = torch.exp(2 * _WEIGHT * weight).to(ink.device)
    return moved / torch.lerp(bias, torch.ones_like(bias), moved), frames
