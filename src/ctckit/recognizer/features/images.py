"""Turns a picture of a line of text into the columns that the network reads."""

import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ctckit.runtime.arrays import is_tensor
from ctckit.runtime.sizes import round_up

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
LARGEST_PIXELS = 50_000_000
LARGEST_ASPECT = 500  # width over height: about 1,500 characters
FRAME_COLUMNS = 4  # of the scaled image
MARGIN_COLUMNS = 4  # of paper, added at each end


def line_columns(source: Any, height: int) -> np.ndarray:
    """`(width, height)` uint8, with 0 for paper and 255 for ink. The width is a whole number of frames.

    `source` is a path, a file's bytes, a PIL image, or an `(H, W)` or `(H, W, channels)` array in any range.
    """
    grey = _grey(_open(source))
    width = max(round(grey.width * height / grey.height), 1)
    # Clipping the filter's overshoot would need the range first, so the filter is one that has none.
    levels = np.asarray(grey.resize((width, height), Image.Resampling.HAMMING), np.float32).T
    if not np.isfinite(levels).all():
        raise ValueError("the image holds NaN or infinite values")
    dark, light = float(levels.min()), float(levels.max())
    paper = float(np.median(levels))
    border = np.concatenate([levels[:, [0, -1]].ravel(), levels[[0, -1]].ravel()])
    if max(paper, float(np.median(border))) < (dark + light) / 2:  # light writing on a dark ground
        ink = (levels - paper) / (light - paper)
    else:
        paper = paper if paper >= (dark + light) / 2 else light
        ink = (paper - levels) / (paper - dark or 1)
    return with_margins(ink)


def with_margins(ink: np.ndarray) -> np.ndarray:
    """`(width, height)` ink in 0..1 as uint8, with paper at each end and up to a whole number of frames."""
    width, height = ink.shape
    columns = np.zeros((round_up(width + 2 * MARGIN_COLUMNS, FRAME_COLUMNS), height), np.uint8)
    columns[MARGIN_COLUMNS : MARGIN_COLUMNS + width] = np.rint(255 * ink.clip(0, 1))
    return columns


def _open(source: Any) -> Image.Image:
    if is_tensor(source):
        source = source.detach().cpu().float().numpy()
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        _check_size(*source.size)
        return ImageOps.exif_transpose(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"an input must be a path, an image or an array, not {type(source).__name__}")
    with (
        io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Pillow's own warning about size comes after our limit
        try:
            image = Image.open(file, formats=_FORMATS)
            _check_size(*image.size)
            return ImageOps.exif_transpose(image)
        except Image.UnidentifiedImageError:
            raise ValueError("not a PNG, JPEG, TIFF, BMP, GIF, WebP or PNM image") from None
        except Image.DecompressionBombError:
            raise ValueError(f"the image is over the limit of {LARGEST_PIXELS:,} pixels") from None
        except (OSError, SyntaxError, EOFError) as error:
            raise ValueError(f"the image is damaged ({error})") from None


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)):
        raise ValueError(f"an image must be numbers shaped (H, W) or (H, W, 1 to 4), not {array.dtype} {array.shape}")
    _check_size(array.shape[1], array.shape[0])
    if array.ndim == 2 or array.shape[2] == 1:
        return Image.fromarray(array.reshape(array.shape[:2]).astype(np.float32))
    if array.dtype != np.uint8:
        array = np.rint(255 * (array / (array.max() or 1)).clip(0, 1)).astype(np.uint8)
    return Image.fromarray(array)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= LARGEST_PIXELS:
        raise ValueError(f"the image is {width} x {height}; it must have 1 to {LARGEST_PIXELS:,} pixels")


def _grey(image: Image.Image) -> Image.Image:
    if image.width > LARGEST_ASPECT * image.height:
        raise ValueError(f"the image is {image.width} x {image.height}, over {LARGEST_ASPECT} times as wide as high")
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(np.asarray(image, np.float32))
    if image.mode == "LAB":
        return image.getchannel("L").convert("F")
    if not image.has_transparency_data:
        return image.convert("L").convert("F")
    shade, opacity = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA"), np.float32), 2, 0)
    # The ground is white, unless all that shows is light and would vanish on it.
    ground = 0 if shade[opacity > 127].min(initial=255) > 191 and opacity.min() < 128 else 255
    return Image.fromarray(ground + (shade - ground) * opacity / 255)
