"""Turns a picture of a line of text into the columns that the network reads."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from ctckit.runtime.arrays import is_tensor
from ctckit.runtime.files import content_of
from ctckit.runtime.sizes import round_up

_JPEG_2000 = ".jp2", ".j2k", ".jpx", ".jpf"
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", *_JPEG_2000, ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "TIFF", "JPEG2000", "BMP", "GIF", "WEBP", "PPM")
LARGEST_PIXELS = 50_000_000
LARGEST_PAGE_PIXELS = 170_000_000
LARGEST_ASPECT = 500  # width over height: about 1,500 characters
FRAME_COLUMNS = 4  # of the scaled image
MARGIN_COLUMNS = 4  # of paper, added at each end
_UNKNOWN_DOTS_AN_INCH = 96  # programs write this, 72 or 1 where they know no resolution
_TIFF_SUBFILE_TYPE = 254
_PREVIEW_OR_MASK = 0b101


def line_columns(source: Any, height: int) -> np.ndarray:
    """Returns `(width, height)` uint8, with 0 for paper and 255 for ink. The width is a whole number of frames.

    The whole picture is scaled, as models of version 1 expect. `source` is a path,
    a file's bytes, a PIL image, or an `(H, W)` or `(H, W, channels)` array in any range.
    """
    grey = solid_grey(open_line(source))
    levels = np.asarray(scaled(grey, height), np.float32).T
    dark = float(levels.min())
    light = float(levels.max())
    paper = float(np.median(levels))
    middle = (dark + light) / 2
    if max(paper, float(np.median(border_of(levels)))) < middle:  # light writing on a dark ground
        ink = (levels - paper) / (light - paper)
    else:
        if paper < middle:
            paper = light
        ink = (paper - levels) / (paper - dark or 1)
    return with_margins(ink)


def border_of(levels: np.ndarray) -> np.ndarray:
    """Returns the pixels along a picture's four edges."""
    return np.concatenate([levels[:, [0, -1]].ravel(), levels[[0, -1]].ravel()])


def scaled(image: Image.Image, height: int) -> Image.Image:
    # Clipping the filter's overshoot would need the range first, so the filter is one that has none.
    width = max(round(image.width * height / image.height), 1)
    return image.resize((width, height), Image.Resampling.HAMMING)


def eight_bits(image: Image.Image) -> Image.Image:
    """Returns the image in 8-bit grey, on a solid ground."""
    if image.mode in ("1", "L", "P", "RGB", "CMYK") and not image.has_transparency_data:
        return image.convert("L")
    levels = np.asarray(solid_grey(image))
    stretched = (levels - levels.min()) / (np.ptp(levels) or 1) * 255
    return Image.fromarray(np.rint(stretched).astype(np.uint8))


def with_margins(ink: np.ndarray) -> np.ndarray:
    """Returns `(width, height)` ink in 0..1 as uint8, with paper at each end and up to a whole number of frames."""
    width, height = ink.shape
    columns = np.zeros((round_up(width + 2 * MARGIN_COLUMNS, FRAME_COLUMNS), height), np.uint8)
    columns[MARGIN_COLUMNS : MARGIN_COLUMNS + width] = np.rint(255 * ink.clip(0, 1))
    return columns


def open_line(source: Any) -> Image.Image:
    """Returns the upright picture of a path, a file's bytes, an open file, a PIL image, an array or a tensor."""
    if is_tensor(source):
        source = source.detach().cpu().float().numpy()
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        _check_size(*source.size)
        return ImageOps.exif_transpose(source)
    if hasattr(source, "read"):
        source = content_of(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"an input must be a path, an open file, an image or an array, not {type(source).__name__}")
    with opened(source) as image:
        _seek_only_page(image)
        _check_size(*image.size)
        return ImageOps.exif_transpose(image)


def open_page(source: str | os.PathLike[str] | bytes, size: tuple[float, float] | None) -> Image.Image:
    """Returns a file's only page. It is turned as its EXIF says, unless only the unturned one has `size`."""
    with opened(source) as image:
        _seek_only_page(image)
        _check_size(*image.size, LARGEST_PAGE_PIXELS)
        upright = ImageOps.exif_transpose(image)
        fits_only_unturned = image.size == size and upright.size != size
        return image if fits_only_unturned else upright


def open_pages(source: str | os.PathLike[str]) -> Iterator[Image.Image]:
    with opened(source) as image:
        for number in page_frames(image):
            image.seek(number)
            _check_size(*image.size, LARGEST_PAGE_PIXELS)
            yield ImageOps.exif_transpose(image)


def page_frames(image: Any) -> list[int]:
    """Returns which of a file's frames are pages. A TIFF may also hold smaller copies of them."""
    if image.format != "TIFF":
        return [0]
    frames: Any = ImageSequence.Iterator(image)
    pages = []
    for number, frame in enumerate(frames):
        if not frame.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            pages.append(number)
    return pages or [0]


def _seek_only_page(image: Image.Image) -> None:
    frames = page_frames(image)
    if len(frames) > 1:
        raise ValueError(f"the TIFF has {len(frames)} pages; ctckit recognize --page reads them all")
    image.seek(frames[0])


def resolution(image: Image.Image) -> np.ndarray | None:
    """Returns the dots an inch across and down, if its file states them."""
    dots = np.array(image.info.get("dpi", (0, 0)), float)
    is_known = np.isfinite(dots).all() and dots.min() > 1 and dots.max() > _UNKNOWN_DOTS_AN_INCH + 1
    return dots.round(1) if is_known else None


@contextlib.contextmanager
def opened(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    """Opens an image file. Damage that shows while it is open is raised as a ValueError."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            yield Image.open(file, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise ValueError("not a PNG, JPEG, JPEG 2000, TIFF, BMP, GIF, WebP or PNM image") from None
        except Image.DecompressionBombError:
            raise ValueError(f"the image is over the limit of {LARGEST_PAGE_PIXELS:,} pixels") from None
        except (OSError, SyntaxError, EOFError) as error:
            raise ValueError(f"the image is damaged ({error})") from None


def _from_array(array: np.ndarray) -> Image.Image:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    if array.dtype.kind not in "buif" or not has_image_shape:
        raise ValueError(f"an image must be numbers shaped (H, W) or (H, W, 1 to 4), not {array.dtype} {array.shape}")
    _check_size(array.shape[1], array.shape[0])
    if array.ndim == 2 or array.shape[2] == 1:
        return Image.fromarray(array.reshape(array.shape[:2]).astype(np.float32))
    if array.dtype != np.uint8:
        shares = (array / (array.max() or 1)).clip(0, 1)
        array = np.rint(255 * shares).astype(np.uint8)
    return Image.fromarray(array)


def _check_size(width: int, height: int, most_pixels: int = LARGEST_PIXELS) -> None:
    if not 0 < width * height <= most_pixels:
        raise ValueError(f"the image is {width} x {height}; it must have 1 to {most_pixels:,} pixels")
    if width > LARGEST_ASPECT * height:
        raise ValueError(f"the image is {width} x {height}, over {LARGEST_ASPECT} times as wide as high")


def solid_grey(image: Image.Image) -> Image.Image:
    """Returns the image in float grey. What is transparent is laid on white, or on black."""
    if image.mode == "F" or image.mode.startswith("I"):
        levels = np.asarray(image, np.float32)
        if not np.isfinite(levels).all():
            raise ValueError("the image holds NaN or infinite values")
        return Image.fromarray(levels)
    if image.mode == "LAB":
        return image.getchannel("L").convert("F")
    if not image.has_transparency_data:
        return image.convert("L").convert("F")
    shade, opacity = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA"), np.float32), 2, 0)
    # The ground is white, unless all that shows is light and would vanish on it.
    half = opacity.max() / 2
    is_all_light = shade[opacity > half].min(initial=255) > 191
    ground = 0 if is_all_light and opacity.min() <= half else 255
    return Image.fromarray(ground + (shade - ground) * opacity / 255)
