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
        ends = np.array([0.0, 1.0])
        straight = Frame(frame.points(ends, 0), frame.points(ends, 1))
        whole = Boxed(source.text, box_of(np.concatenate(frame)), None, (), straight)
        return cls(source, outline, frame, [whole], False)

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def polygon(self) -> np.ndarray:
        if len(self.outline.polygon) > 2:
            return self.outline.polygon
        return corners(box_of(np.concatenate([self.outline.points, *(corners(word.box) for word in self.words)])))


class ReadRegion(NamedTuple):
    id: str
    polygon: np.ndarray
    lines: list[ReadLine]
    cell: Cell | None

    @property
    def turn(self) -> float | None:
        """Returns the degrees by which its writing is turned anticlockwise, from -180 to 180, if it is."""
        degrees = self.lines[0].outline.turn if self.lines else 0
        return 180 - (180 - degrees) % 360 or None


class ReadPage:
    """`scale` is the pixels in a unit of the page's own coordinates. Every id is one that XML allows, and unique.

    `lines` has an entry for each of the page's, which is None for one that does not lie on the scan.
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
        rest = iter(lines)
        for region in page.regions:
            placed = filter(None, itertools.islice(rest, len(region.lines)))
            own = [line._replace(id=self.new_id(line.source.id or "line")) for line in placed]
            polygon = region.polygon * scale
            if len(polygon) < 3:
                polygon = corners(box_of(np.concatenate([line.polygon for line in own] or [np.zeros((1, 2))])))
            self.regions.append(ReadRegion(self.new_id(region.id or "region"), polygon, own, region.cell))
        if page.root is not None:
            self._taken.update(page.root.xpath("//@id | //@ID"))

    @property
    def lines(self) -> list[ReadLine]:
        return [line for region in self.regions for line in region.lines]

    def new_id(self, wanted: str) -> str:
        stem = re.sub(r"^(?=[\d.-])|[^\w.-]", "_", wanted)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name
