"""Finds where the writing of a line lies, and cuts it out straight, centred and at a size that follows from its ink.

So margins, skew, the colour of the paper and the tool that found the line make little difference to what a model sees.
All images here are 8-bit grey.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Frame, Guide, Outline, guides

# A frame's height, in mean distances of the ink from its middle; but at most so many times the ink's whole height.
_SPREADS = 8.0
_EXTENTS = 1.4
_STEEPEST = 0.09  # five degrees
_MEASURED_HEIGHT = 32  # pixels of a line that are enough to measure it
_MOST_POINTS = 2500
_WIDEST = 500  # heights
_FAINTEST = 0.35  # of the darkest ink, for what is measured


class Cut(NamedTuple):
    """A straight line, dark on white if this module cut it, and where it came from."""

    image: Image.Image
    frame: Frame
    is_doubtful: bool = False  # it may be upside down

    def turned_over(self) -> "Cut":
        return Cut(self.image.transpose(Image.Transpose.ROTATE_180), self.frame.turned_over())


class _Fit(NamedTuple):
    """Where the writing lies in a strip, in its pixels. The writing's middle is at `middle + slope * x`."""

    left: float
    right: float
    middle: float
    slope: float
    height: float


class _Measured(NamedTuple):
    """A line of a page, in a piece of the page that begins at `origin`."""

    near: Image.Image
    origin: np.ndarray
    guide: Frame
    fit: _Fit
    is_doubtful: bool


def cut_line(image: Image.Image, height: int) -> Cut:
    """Cuts the writing out of a picture of one line."""
    image = _dark_on_light(image)
    whole = Frame.of_box(0, 0, *image.size)
    return _cut(image, whole, _fit(image, mask=None, steepest=_STEEPEST), height)


def cut_lines(page: Image.Image, outlines: Sequence[Outline], height: int) -> list[Cut]:
    """Cuts each line out along its baseline, or else within its polygon."""
    bands = guides(outlines, usual_height=page.height / 50)
    lines = [_measured(page, outline, guide) for outline, guide in zip(outlines, bands, strict=True)]
    if not lines:
        return []
    # Most lines of a page are of one size, which all of them together show better than each alone.
    usual_height = float(np.median([line.fit.height for line in lines]))
    cuts = []
    for line in lines:
        ratio = line.fit.height / usual_height
        trust = min(0.25 + math.log(ratio) ** 2, 1)
        fit = line.fit._replace(height=usual_height * ratio**trust)
        cut = _cut(line.near, line.guide, fit, height)
        on_page = Frame(cut.frame.top + line.origin, cut.frame.bottom + line.origin)
        cuts.append(Cut(cut.image, on_page, line.is_doubtful))
    return cuts


def _measured(page: Image.Image, outline: Outline, guide: Guide) -> _Measured:
    """Takes the piece of the page around a line, and finds where the writing lies in the line's band."""
    points = np.concatenate(guide.frame)
    _, reach = guide.frame.size
    origin = (points.min(0) - reach).clip(0, page.size).astype(int)
    end = (points.max(0) + reach).clip(0, page.size).astype(int)
    end = np.maximum(end, origin + 1)
    near = _dark_on_light(page.crop((*origin.tolist(), *end.tolist())))
    frame = Frame(guide.frame.top - origin, guide.frame.bottom - origin)
    mask = None
    if len(outline.polygon) > 2:
        mask = Image.new("L", near.size)
        ImageDraw.Draw(mask).polygon((outline.polygon - origin).ravel().tolist(), fill=255)
        mask = _straight(mask, frame, fill=0)
    steepest = 0 if outline.has_baseline else _STEEPEST
    fit = _fit(_straight(near, frame), mask, steepest)
    return _Measured(near, origin, frame, fit, guide.is_doubtful)


def ink(image: Image.Image) -> np.ndarray:
    """Returns a cut's `(height, width)`, from 0 for the paper and its grain to 1 for the darkest ink."""
    darkness = ~np.asarray(image)
    paper, darkest = _quantiles(darkness, 0.4, 0.997)
    return (darkness.astype(np.float32) - paper) / max(darkest - paper, darkness.max() / 2, 1)


def refuse_page(image: Image.Image) -> None:
    """Raises for what is plainly a page, which would be read as a line of nonsense."""
    may_be_page = image.height >= 150 and image.width < 6 * image.height
    if may_be_page and (min(image.size) >= 1000 or _count_rows(images.eight_bits(image)) >= 5):
        raise ValueError(
            "this looks like a page and not one line; pass --page to ctckit recognize, or its PAGE XML or ALTO file"
        )


def _count_rows(image: Image.Image) -> int:
    """Returns roughly how many lines of writing there are. In narrow strips, slanted ones stay apart."""
    small = _dark_on_light(image.reduce(math.ceil(image.height / 1000)))
    darkness = _darkness(np.asarray(small), window=15)
    is_ink = darkness > _FAINTEST * darkness.max()
    counts = []
    for strip in np.array_split(is_ink, math.ceil(4 * small.width / small.height), axis=1):
        profile = strip.sum(1)
        _, heights = np.unique(_bands(profile)[profile > profile.max() / 4], return_counts=True)
        if len(heights) == 0:
            continue
        if heights.max() < small.height / 8:  # a single line's letters are taller
            counts.append(int((heights > heights.max() / 3).sum()))
        else:
            counts.append(1)
    return int(np.percentile(counts or [0], 75))


def _bands(profile: np.ndarray) -> np.ndarray:
    """Returns for each row, a number that changes at every row with next to no ink."""
    return (profile <= profile.max() / 12).cumsum()


def _fit(strip: Image.Image, mask: Image.Image | None, steepest: float) -> _Fit:
    """Measures the line at a small size, and again at a larger one if it turns out to fill little of the strip."""
    factor = max(strip.height // _MEASURED_HEIGHT, 1)
    fit = _fit_reduced(strip, mask, steepest, factor)
    finer = max(int(fit.height / _MEASURED_HEIGHT), factor // 12, 1)
    return _fit_reduced(strip, mask, steepest, finer) if finer <= factor * 2 / 3 else fit


def _fit_reduced(strip: Image.Image, mask: Image.Image | None, steepest: float, factor: int) -> _Fit:
    """Measures the line in a copy of the strip that is `factor` times smaller."""
    darkness = _darkness(np.asarray(strip.reduce(factor)))
    if mask is not None:
        darkness = darkness * (np.asarray(mask.reduce(factor)) > 127)
    (darkest,) = _quantiles(darkness[darkness >= int(darkness.max() * _FAINTEST)], 0.9)
    is_ink = darkness > max(int(darkest * _FAINTEST), 3)
    rows, columns = np.divmod(np.flatnonzero(is_ink), darkness.shape[1])
    if len(rows) < 4:
        return _Fit(left=0, right=strip.width, middle=strip.height / 2, slope=0, height=strip.height)

    step = len(rows) // _MOST_POINTS + 1
    sampled_rows = rows[::step]
    sampled_columns = columns[::step]
    x = sampled_columns + 0.5
    # A pixel's row is blurred, or rounding would favour no slope at all.
    y = sampled_rows + (np.arange(len(sampled_rows)) * 0.618) % 1
    weights = darkness[sampled_rows, sampled_columns].clip(max=darkest) - darkest * _FAINTEST / 2
    slope = _slope(x, y, weights, steepest) if steepest else 0.0
    y -= slope * x

    # An edge with this much ink cuts through a neighbouring line. Tall letters' tips have less ink there.
    profile = np.bincount(rows, minlength=len(darkness))
    cutting_edges = [edge for edge in (0, len(darkness) - 1) if profile[edge] > profile.max() / 7]
    middle, height = _middle_and_height(y, weights, is_cut=np.isin(sampled_rows, cutting_edges))
    inside = columns[abs(rows + 0.5 - slope * columns - middle) < height / 2]
    left = inside.min() - height / 10
    right = inside.max() + 1 + height / 10
    return _Fit(left * factor, right * factor, (middle - height / 32) * factor, slope, height * factor)


def _middle_and_height(y: np.ndarray, weights: np.ndarray, is_cut: np.ndarray) -> tuple[float, float]:
    """Measures level writing from the heights of its ink. `is_cut` marks the points on an edge that cuts writing."""
    # It starts from the band with most of the ink, so that bits of the neighbouring lines drop out.
    levels = (y - y.min()).astype(int)
    bands = _bands(np.bincount(levels, weights))[levels]
    is_main = bands == np.bincount(bands, weights).argmax()
    # A lesser band that an edge cuts through is a neighbour, however near.
    may_join = is_main | ~np.isin(bands, bands[is_cut])
    in_line = is_main if weights[is_main].sum() >= 0.45 * weights[may_join].sum() else may_join
    for _ in range(3):
        middle = float(np.average(y[in_line], weights=weights[in_line]))
        spread = float(np.average(abs(y[in_line] - middle), weights=weights[in_line])) + 0.01
        in_line = may_join & (abs(y - middle) <= 4 * spread)
    height = min(_SPREADS * spread, _EXTENTS * float(np.ptp(y[in_line])))
    return middle, max(height, 8)


def _slope(x: np.ndarray, y: np.ndarray, weights: np.ndarray, steepest: float) -> float:
    """Returns the slope along which the ink lies in the fewest rows. A short line shows none."""
    if np.ptp(x) < 12 * y.std():
        return 0.0
    row_height = max(float(y.std()) / 12, 0.5)

    def sharpness(slope: float) -> float:
        levelled = y - slope * x
        rows = ((levelled - levelled.min()) / row_height).astype(int)
        profile = np.convolve(np.bincount(rows, weights), [1, 2, 3, 2, 1])
        return float(profile @ profile) * (1 - abs(slope) / 4)

    best = 0.0
    for reach, tries in ((steepest, 11), (steepest / 7, 5), (steepest / 28, 5)):
        best = max(best + reach * np.linspace(-1, 1, tries), key=sharpness)
    return float(best)


def _cut(image: Image.Image, guide: Frame, fit: _Fit, new_height: int) -> Cut:
    """Cuts out the writing that `fit` has found in the band `guide`, straight and at `new_height`."""
    frame = _fitted_frame(guide, fit)
    length, _ = frame.size
    scale = new_height / fit.height
    new_width = min(max(round(scale * length), 1), _WIDEST * new_height)
    smaller_size = [max(round(min(scale, 1) * side), 1) for side in image.size]
    smaller = image.resize(smaller_size, Image.Resampling.HAMMING)
    scales = np.divide(smaller.size, image.size)
    smaller_frame = Frame(frame.top * scales, frame.bottom * scales)
    white = _on_white_paper(smaller, window=max(int(min(fit.height, new_height) / 2), 5))
    return Cut(_straight(white, smaller_frame, fill=255, size=(new_width, new_height)), frame)


def _fitted_frame(guide: Frame, fit: _Fit) -> Frame:
    """Returns the band in the image that `fit` describes in the straightened strip of `guide`."""
    width, height = guide.size
    x = np.linspace(fit.left, fit.right, len(guide.top))
    middles = fit.middle + fit.slope * x

    def edge(below_middle: float) -> np.ndarray:
        return guide.points((x - below_middle * fit.slope) / width, (middles + below_middle) / height)

    return Frame(edge(-fit.height / 2), edge(fit.height / 2))


def _on_white_paper(image: Image.Image, window: int) -> Image.Image:
    """Returns the image with its paper white, however it is shaded."""
    levels = np.asarray(image)
    darkness = _darkness(levels, window)
    paper = np.maximum(levels + darkness, 1)
    return Image.fromarray(~(darkness * np.float32(255) / paper).astype(np.uint8))


def _straight(
    image: Image.Image, frame: Frame, fill: int | None = None, size: tuple[int, int] | None = None
) -> Image.Image:
    """Returns what a frame holds as a straight strip. What lies outside the image is as light as its lightest paper."""
    width, height = size or (max(round(each), 1) for each in frame.size)
    edges = np.linspace(0, width, len(frame.top)).round().astype(int).tolist()
    quads = np.concatenate([frame.top[:-1], frame.bottom[:-1], frame.bottom[1:], frame.top[1:]], 1).tolist()
    mesh = []
    for left, right, quad in zip(edges, edges[1:], quads, strict=False):
        if right > left:
            mesh.append(((left, 0, right, height), quad))
    if fill is None:
        fill = int(np.asarray(image).max())
    filter_ = Image.Resampling.BICUBIC if size else Image.Resampling.NEAREST  # which is enough for measuring
    return image.transform((width, height), Image.Transform.MESH, mesh, filter_, fillcolor=fill)


def _dark_on_light(image: Image.Image) -> Image.Image:
    """Returns the image with dark ink on light paper.

    Ink is the rarer shade, in the picture and along its border. Where those disagree, it is the thinner one.
    """
    levels = np.asarray(image)
    darkest, usual, lightest = _quantiles(levels[::2, ::2], 0.002, 0.5, 0.998)
    (usual_on_border,) = _quantiles(images.border_of(levels), 0.5)
    lightness = [(level - darkest) / max(lightest - darkest, 1) for level in (usual, usual_on_border)]
    if min(lightness) >= 0.5:
        return image
    if max(lightness) < 0.25:
        has_light_ink = lightest > darkest
    else:
        depth_as_is = _darkness(levels, window=len(levels)).sum()
        depth_inverted = _darkness(~levels, window=len(levels)).sum()
        has_light_ink = depth_inverted < depth_as_is
    return ImageOps.invert(image) if has_light_ink else image


def _quantiles(levels: np.ndarray, *shares: float) -> list[int]:
    """Returns, for each share, the level that so many of the pixels do not exceed."""
    pixels_up_to = np.bincount(levels.ravel()).cumsum()
    return pixels_up_to.searchsorted(np.multiply(shares, levels.size)).tolist()


def _darkness(levels: np.ndarray, window: int = 0) -> np.ndarray:
    """Returns how much darker each pixel is than the paper, which is what remains when thin dark marks are closed."""
    reach = (window or max(len(levels) * 2 // 5, 9)) // 2
    side = 2 * reach + 1
    paper = np.pad(levels, 2 * reach, "edge")
    for pick in (np.maximum, np.minimum):
        for _axis in range(2):
            covered = 1  # how many rows each row now stands for, which doubles until it is the window's side
            while covered < side:
                shift = min(covered, side - covered)
                paper = pick(paper[:-shift], paper[shift:])
                covered += shift
            paper = paper.T.copy()
    return paper - levels
