"""Reads a page's regions and lines from PAGE XML or ALTO, of any version."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from lxml import etree
from PIL import Image

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import order
from ctckit.recognizer.pages.markup import Element, name_of, recorded_scan, text_in
from ctckit.text.unicode import normalize_text

LARGEST_XML_BYTES = 64 << 20
MOST_LINES = 20_000
_ROOTS = {"PcGts": "page", "alto": "alto"}
_UNITS_AN_INCH = {"mm10": 254, "inch1200": 1200}
_NO_POINTS = np.zeros((0, 2))
_OVERHANG = 0.2  # of the image's size: how far a line may reach past its edges


class NoLayoutError(ValueError):
    """XML of another kind, such as the METS file of an export."""


class Line(NamedTuple):
    id: str
    outline: Outline
    text: str
    element: Element = None
    fault: str = ""  # why it cannot be cut out

    @property
    def name(self) -> str:
        return self.id or f"at line {self.element.sourceline}"


class Region(NamedTuple):
    id: str
    polygon: np.ndarray
    lines: list[Line]
    cell: order.Cell | None = None


@dataclass
class Page:
    """Regions and lines are in reading order. `root` is the XML that it came from, if any."""

    image_name: str
    size: tuple[float, float] | None
    regions: list[Region]
    format: str = ""
    root: Element = None
    unit: str = "pixel"
    scan_path: str = ""  # from the XML's folder, where ctckit wrote the file

    @property
    def lines(self) -> list[Line]:
        return [line for region in self.regions for line in region.lines]

    @property
    def is_in_pixels(self) -> bool:
        return self.unit not in _UNITS_AN_INCH


def parse(content: bytes) -> Page:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_blank_text=True)
    try:
        root = etree.fromstring(content.removeprefix(b"\xef\xbb\xbf").lstrip(b" \r\n"), parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"it is not well-formed XML ({error.msg})") from None
    form = _ROOTS.get(name_of(root))
    if form is None:
        raise NoLayoutError("it is neither PAGE XML nor ALTO")
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise ValueError("it declares XML entities, which are not read")
    pages = root.findall(".//{*}Page")
    if len(pages) != 1:
        raise ValueError(f"it describes {len(pages)} pages; a file must have one")
    page = _from_page_xml(root, pages[0]) if form == "page" else _from_alto(root, pages[0])
    if len(page.lines) > MOST_LINES:
        raise ValueError(f"it is over the limit of {MOST_LINES:,} lines")
    page.scan_path = recorded_scan(root)
    return page


def in_pixels(
    outlines: list[Outline],
    size: tuple[float, float] | None,
    is_in_pixels: bool,
    image: Image.Image,
    unit: str = "mm10",
) -> tuple[list[Outline], np.ndarray]:
    """Returns the outlines in their image's pixels, and the pixels in a unit of the layout."""
    if is_in_pixels:
        scale = np.ones(2)
    elif size:
        scale = np.divide(image.size, size)
    elif (dots := images.resolution(image)) is not None:
        scale = dots / _UNITS_AN_INCH[unit]
    else:
        raise ValueError(f"its unit is {unit}, but it gives no size of the page, and its image no resolution")
    if size and (abs(scale[0] / scale[1] - 1) > 0.02 or abs(size * scale - image.size).max() > 2):
        stated = f"{size[0]:g} x {size[1]:g}"
        raise ValueError(f"its coordinates are for a page of {stated}, but the image is {image.width} x {image.height}")
    return [Outline(each.baseline * scale, each.polygon * scale, each.turn) for each in outlines], scale


def fault_in_image(outline: Outline, size: tuple[int, int]) -> str:
    """Says why a line cannot be cut out of an image of that size, or nothing if it can."""
    if len(outline.polygon) < 2 and not outline.has_baseline:
        return "it has no outline"
    shares = outline.points / size
    if abs(shares - 0.5).max() > 0.5 + _OVERHANG:
        return f"it reaches far outside its image, which is {size[0]} x {size[1]}"
    if (shares.min(0) >= 1).any() or (shares.max(0) <= 0).any():
        return f"it lies outside its image, which is {size[0]} x {size[1]}"
    return ""


def text_of(element: Element) -> str:
    """Returns the main reading of a PAGE element as it is written, or else that of its words."""
    readings = sorted(element.findall("{*}TextEquiv"), key=order.index)
    own = text_in(readings[0], "{*}Unicode") if readings else ""
    return own or " ".join(map(text_of, element.findall("{*}Word")))


def _numbers(element: Element, text: str | None) -> np.ndarray:
    try:
        numbers = np.array(re.sub("[,()]", " ", text or "").split(), float)
        if np.isfinite(numbers).all():
            return numbers
    except ValueError:
        pass
    raise ValueError(f"line {element.sourceline} has {(text or '')[:40]!r} where numbers belong")


def _points(element: Element, text: str | None) -> np.ndarray:
    numbers = _numbers(element, text)
    if len(numbers) % 2:
        raise ValueError(f"line {element.sourceline} has an odd number of coordinates")
    return numbers.reshape(-1, 2)


def _size(element: Element, *names: str) -> tuple[float, float] | None:
    numbers = _numbers(element, " ".join(element.get(name, "") for name in names))
    return (numbers[0], numbers[1]) if len(numbers) == 2 and numbers.min() > 0 else None


def _angle(element: Element, name: str) -> float:
    """Returns the attribute of the nearest element that has it, from this one outwards."""
    for each in (element, *element.iterancestors()):
        numbers = _numbers(each, each.get(name))
        if len(numbers):
            return float(numbers[0])
    return 0.0


class _Dialect(NamedTuple):
    """Where a format keeps what both have."""

    key: str
    region_tags: tuple[str, ...]
    polygon: Callable[[Element], np.ndarray]
    outline: Callable[[Element], Outline]
    text: Callable[[Element], str]


def _regions(page: Element, listed: list[str], dialect: _Dialect) -> list[Region]:
    """Returns the regions in reading order.

    Whatever holds lines, or should, is a region. Those that are not `listed` come last, in the file's order.
    """
    holders: dict[Element, list[Element]] = {}
    for element in page.iter("{*}TextLine", *dialect.region_tags):
        if name_of(element) == "TextLine":
            holders.setdefault(element.getparent(), []).append(element)
        elif next(element.iterdescendants("{*}TextLine", *dialect.region_tags), None) is None:
            holders[element] = []
    ranks = {name: rank for rank, name in reversed(list(enumerate(listed)))}

    def rank(element: Element) -> int:
        names = (each.get(dialect.key) for each in (element, *element.iterancestors(), *holders.get(element, ())))
        return next((ranks[name] for name in names if name in ranks), len(listed))

    def polygon(element: Element) -> np.ndarray:
        try:
            return dialect.polygon(element)
        except ValueError:  # its lines can do without it
            return _NO_POINTS

    def line_of(element: Element) -> Line:
        try:
            outline = dialect.outline(element)
            fault = ""
        except ValueError as error:
            outline = Outline(_NO_POINTS, _NO_POINTS)
            fault = str(error)
        return Line(element.get(dialect.key, ""), outline, normalize_text(dialect.text(element)), element, fault)

    regions = []
    tables_with_lines = {order.table_of(holder) for holder, lines in holders.items() if lines}
    for holder, cell in order.row_by_row(sorted(holders, key=rank), dialect.key, polygon).items():
        elements = sorted(holders[holder], key=lambda each: (rank(each), order.index(each)))
        if elements or cell is None or order.table_of(holder) not in tables_with_lines:  # some cells may be empty
            regions.append(Region(holder.get(dialect.key, ""), polygon(holder), [*map(line_of, elements)], cell))
    return regions


def _from_page_xml(root: Element, page: Element) -> Page:
    def shape(element: Element, name: str = "Coords") -> np.ndarray:
        own = element.find("{*}" + name)
        if own is None:
            return _NO_POINTS
        return _points(
            own, own.get("points") or " ".join(f"{at.get('x')} {at.get('y')}" for at in own.iter("{*}Point"))
        )

    def outline(line: Element) -> Outline:
        turn = _angle(line, "orientation") + _angle(line, "readingOrientation")
        return Outline(shape(line, "Baseline"), shape(line), turn)

    dialect = _Dialect("id", ("{*}TextRegion", "{*}TableRegion", "{*}TableCell"), shape, outline, text_of)
    regions = _regions(page, order.of_page_xml(page), dialect)
    return Page(page.get("imageFilename", ""), _size(page, "imageWidth", "imageHeight"), regions, "page", root)


def _from_alto(root: Element, page: Element) -> Page:
    def shape(element: Element) -> np.ndarray:
        own = element.find("{*}Shape/{*}Polygon")
        if own is not None and own.get("POINTS"):
            return _points(own, own.get("POINTS"))
        box = _numbers(element, " ".join(element.get(name, "") for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT")))
        has_box = len(box) == 4 and box[2:].any()
        return box[:2] + box[2:] * [[0, 0], [1, 0], [1, 1], [0, 1]] if has_box else _NO_POINTS

    def outline(line: Element) -> Outline:
        # Before version 4.2 a baseline is one height, which says nothing of the line's slope.
        baseline = line.get("BASELINE", "") if len(_numbers(line, line.get("BASELINE"))) > 1 else ""
        return Outline(_points(line, baseline), shape(line), _angle(line, "ROTATION"))

    def text(line: Element) -> str:
        gap = " " * (line.find("{*}SP") is None)
        parts = {"String": gap + "{}", "SP": " ", "HYP": "{}"}
        return "".join(parts.get(name_of(part), "").format(part.get("CONTENT", "")) for part in line)

    usual_unit = "pixel" if alto_version(root) >= 3 else "mm10"
    unit = text_in(root, ".//{*}MeasurementUnit").strip().lower() or usual_unit
    if unit != "pixel" and unit not in _UNITS_AN_INCH:
        raise ValueError(f"its unit is {unit[:20]!r}, not pixel, mm10 or inch1200")
    regions = _regions(page, order.of_alto(root), _Dialect("ID", ("{*}TextBlock",), shape, outline, text))
    return Page(text_in(root, ".//{*}fileName").strip(), _size(page, "WIDTH", "HEIGHT"), regions, "alto", root, unit)


def alto_version(root: Element) -> int:
    """Returns the major version. The first version's namespace, where it has one, holds no number."""
    found = re.search(r"ns-v(\d)", root.tag)
    return int(found[1]) if found else 1
