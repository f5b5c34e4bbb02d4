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
    """A line as its page gives it, in the page's own unit."""

    id: str
    outline: Outline
    text: str
    element: Element = None
    fault: str = ""  # why it cannot be cut out

    @property
    def name(self) -> str:
        return self.id or f"at line {self.element.sourceline}"


class Region(NamedTuple):
    """A block of text, or a table's cell, with its lines in reading order."""

    id: str
    polygon: np.ndarray
    lines: list[Line]
    cell: order.Cell | None = None


@dataclass
class Page:
    """A page's layout, with regions and lines in reading order. `root` is the XML that it came from, if any."""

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
    """Reads the bytes of a PAGE XML or ALTO file. It raises `NoLayoutError` for XML of another kind."""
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
    else:
        dots_an_inch = images.resolution(image)
        if dots_an_inch is None:
            raise ValueError(f"its unit is {unit}, but it gives no size of the page, and its image no resolution")
        scale = dots_an_inch / _UNITS_AN_INCH[unit]
    if size:
        is_stretched = abs(scale[0] / scale[1] - 1) > 0.02
        has_other_size = abs(size * scale - image.size).max() > 2
        if is_stretched or has_other_size:
            stated = f"{size[0]:g} x {size[1]:g}"
            actual = f"{image.width} x {image.height}"
            raise ValueError(f"its coordinates are for a page of {stated}, but the image is {actual}")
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
    text = text_in(readings[0], "{*}Unicode") if readings else ""
    return text or " ".join(map(text_of, element.findall("{*}Word")))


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


def _attribute_numbers(element: Element, *names: str) -> np.ndarray:
    return _numbers(element, " ".join(element.get(name, "") for name in names))


def _size(page: Element, width_name: str, height_name: str) -> tuple[float, float] | None:
    """Returns a page's width and height, if it states both."""
    numbers = _attribute_numbers(page, width_name, height_name)
    return (numbers[0], numbers[1]) if len(numbers) == 2 and numbers.min() > 0 else None


def _angle(element: Element, name: str) -> float:
    """Returns the attribute of the nearest element that has it, from this one outwards."""
    for each in (element, *element.iterancestors()):
        numbers = _numbers(each, each.get(name))
        if len(numbers):
            return float(numbers[0])
    return 0.0


class _Dialect(NamedTuple):
    """How to read from one format what both have."""

    id_attribute: str
    region_tags: tuple[str, ...]
    polygon: Callable[[Element], np.ndarray]
    outline: Callable[[Element], Outline]
    text: Callable[[Element], str]

    def line(self, element: Element) -> Line:
        try:
            outline = self.outline(element)
            fault = ""
        except ValueError as error:
            outline = Outline(_NO_POINTS, _NO_POINTS)
            fault = str(error)
        return Line(element.get(self.id_attribute, ""), outline, normalize_text(self.text(element)), element, fault)

    def region_polygon(self, element: Element) -> np.ndarray:
        try:
            return self.polygon(element)
        except ValueError:  # its lines can do without it
            return _NO_POINTS


def _lines_by_holder(page: Element, region_tags: tuple[str, ...]) -> dict[Element, list[Element]]:
    """Returns each element that holds lines with those lines, and each innermost region that is empty with none."""
    holders: dict[Element, list[Element]] = {}
    for element in page.iter("{*}TextLine", *region_tags):
        if name_of(element) == "TextLine":
            holders.setdefault(element.getparent(), []).append(element)
        elif next(element.iterdescendants("{*}TextLine", *region_tags), None) is None:
            holders[element] = []
    return holders


def _regions(page: Element, listed: list[str], dialect: _Dialect) -> list[Region]:
    """Returns the regions in reading order.

    Whatever holds lines, or should, is a region. Those whose ids are not `listed` come last, in the file's order.
    """
    holders = _lines_by_holder(page, dialect.region_tags)
    ranks: dict[str, int] = {}
    for position, name in enumerate(listed):
        ranks.setdefault(name, position)

    def rank(element: Element) -> int:
        """Returns where it is listed, or else what lies around it, or else one of its lines."""
        for relative in (element, *element.iterancestors(), *holders.get(element, ())):
            name = relative.get(dialect.id_attribute)
            if name in ranks:
                return ranks[name]
        return len(listed)

    regions = []
    tables_with_lines = {order.table_of(holder) for holder, lines in holders.items() if lines}
    cells = order.row_by_row(sorted(holders, key=rank), dialect.id_attribute, dialect.region_polygon)
    for holder, cell in cells.items():
        elements = sorted(holders[holder], key=lambda line: (rank(line), order.index(line)))
        if not elements and cell is not None and order.table_of(holder) in tables_with_lines:
            continue  # some of a table's cells may be empty
        lines = [dialect.line(element) for element in elements]
        regions.append(Region(holder.get(dialect.id_attribute, ""), dialect.region_polygon(holder), lines, cell))
    return regions


def _from_page_xml(root: Element, page: Element) -> Page:
    region_tags = "{*}TextRegion", "{*}TableRegion", "{*}TableCell"
    dialect = _Dialect("id", region_tags, _page_xml_points, _page_xml_outline, text_of)
    regions = _regions(page, order.of_page_xml(page), dialect)
    size = _size(page, "imageWidth", "imageHeight")
    return Page(page.get("imageFilename", ""), size, regions, format="page", root=root)


def _page_xml_points(element: Element, child_name: str = "Coords") -> np.ndarray:
    child = element.find("{*}" + child_name)
    if child is None:
        return _NO_POINTS
    written = child.get("points")
    if not written:  # the first versions have an element for each point
        written = " ".join(f"{point.get('x')} {point.get('y')}" for point in child.iter("{*}Point"))
    return _points(child, written)


def _page_xml_outline(line: Element) -> Outline:
    turn = _angle(line, "orientation") + _angle(line, "readingOrientation")
    return Outline(_page_xml_points(line, "Baseline"), _page_xml_points(line), turn)


def _from_alto(root: Element, page: Element) -> Page:
    usual_unit = "pixel" if alto_version(root) >= 3 else "mm10"
    unit = text_in(root, ".//{*}MeasurementUnit").strip().lower() or usual_unit
    if unit != "pixel" and unit not in _UNITS_AN_INCH:
        raise ValueError(f"its unit is {unit[:20]!r}, not pixel, mm10 or inch1200")
    dialect = _Dialect("ID", ("{*}TextBlock",), _alto_polygon, _alto_outline, _alto_text)
    regions = _regions(page, order.of_alto(root), dialect)
    image_name = text_in(root, ".//{*}fileName").strip()
    return Page(image_name, _size(page, "WIDTH", "HEIGHT"), regions, format="alto", root=root, unit=unit)


def _alto_polygon(element: Element) -> np.ndarray:
    """Returns an element's polygon, or else the corners of its box."""
    polygon = element.find("{*}Shape/{*}Polygon")
    if polygon is not None and polygon.get("POINTS"):
        return _points(polygon, polygon.get("POINTS"))
    box = _attribute_numbers(element, "HPOS", "VPOS", "WIDTH", "HEIGHT")
    if len(box) != 4:
        return _NO_POINTS
    corner, size = box.reshape(2, 2)
    return corner + size * [[0, 0], [1, 0], [1, 1], [0, 1]] if size.any() else _NO_POINTS


def _alto_outline(line: Element) -> Outline:
    baseline = line.get("BASELINE", "")
    # Before version 4.2 a baseline is one height, which says nothing of the line's slope.
    if len(_numbers(line, baseline)) <= 1:
        baseline = ""
    return Outline(_points(line, baseline), _alto_polygon(line), _angle(line, "ROTATION"))


def _alto_text(line: Element) -> str:
    """Returns a line's text. If it marks no spaces, each String is a word."""
    gap = " " if line.find("{*}SP") is None else ""
    text = ""
    for part in line:
        name = name_of(part)
        if name == "String":
            text += gap + part.get("CONTENT", "")
        elif name == "HYP":
            text += part.get("CONTENT", "")
        elif name == "SP":
            text += " "
    return text


def alto_version(root: Element) -> int:
    """Returns the major version. The first version's namespace, where it has one, holds no number."""
    found = re.search(r"ns-v(\d)", root.tag)
    return int(found[1]) if found else 1
