"""What was read on a page, ready to be written in any format."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Frame, Outline
from ctckit.recognizer.pages.boxes import Boxed, box_of, corners
from ctckit.recognizer.pages.layout import Line, Page
from ctckit.recognizer.pages.opening import Scan
from ctckit.recognizer.pages.order import Cell

BASELINE_DEPTH = 0.72  # how far down its frame a line's letters stand


class ReadLine(NamedTuple):
    """A line that lies on its scan. One that was left alone has its earlier text as a single word."""

    source: Line
    outline: Outline  # in pixels
    frame: Frame
    words: Sequence[Boxed]
    is_read: bool
    id: str = ""

    @classmethod
    def left_alone(cls, source: Line, outline: Outline, frame: Frame) -> "ReadLine":
        box = box_of(np.concatenate(frame))
        whole = Boxed(source.text, box, confidence=None, frame=frame.between(0.0, 1.0))
        return cls(source, outline, frame, [whole], is_read=False)

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def polygon(self) -> np.ndarray:
        """Returns its own polygon, or else the box around its outline and its words."""
        if len(self.outline.polygon) > 2:
            return self.outline.polygon
        return _rectangle_around([self.outline.points, *(corners(word.box) for word in self.words)])


class ReadRegion(NamedTuple):
    """A region with those of its lines that lie on the scan, in pixels."""

    id: str
    polygon: np.ndarray
    lines: list[ReadLine]
    cell: Cell | None

    @property
    def turn(self) -> float | None:
        """Returns the degrees by which its writing is turned anticlockwise, from -180 to 180, if it is."""
        degrees = self.lines[0].outline.turn if self.lines else 0
        wrapped = 180 - (180 - degrees) % 360
        return wrapped if wrapped else None


class ReadPage:
    """A page's regions and lines as they were read. Every id is one that XML allows, and unique.

    `scale` is the pixels in a unit of the page's own coordinates. `lines` has an entry for each of the page's, which is
    None for one that does not lie on the scan.
    """

    def __init__(
        self, page: Page, scan: Scan, scale: np.ndarray, lines: Sequence[ReadLine | None], direction: str | None
    ) -> None:
        self.page = page
        self.scale = scale
        self.direction = direction
        self.size = scan.picture.size
        self.resolution = images.resolution(scan.picture)
        self._taken = set[str]()
        self.regions = list[ReadRegion]()
        remaining = iter(lines)
        for region in page.regions:
            placed = [line for line in itertools.islice(remaining, len(region.lines)) if line is not None]
            named = [line._replace(id=self.new_id(line.source.id or "line")) for line in placed]
            polygon = region.polygon * scale
            if len(polygon) < 3:
                polygon = _rectangle_around([line.polygon for line in named])
            self.regions.append(ReadRegion(self.new_id(region.id or "region"), polygon, named, region.cell))
        if page.root is not None:
            self._taken.update(page.root.xpath("//@id | //@ID"))

    @property
    def lines(self) -> list[ReadLine]:
        return [line for region in self.regions for line in region.lines]

    def new_id(self, wanted: str) -> str:
        """Returns an id like `wanted` that XML allows, and that the page does not have yet."""
        stem = re.sub(r"^(?=[\d.-])|[^\w.-]", "_", wanted)
        name = stem
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


def _rectangle_around(shapes: list[np.ndarray]) -> np.ndarray:
    """Returns the corners of the box around all their points. With no shapes, all four are at the origin."""
    points = np.concatenate(shapes) if shapes else np.zeros((1, 2))
    return corners(box_of(points))
