"""Reads a page's regions and lines from PAGE XML or ALTO, of any version."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from lxml import etree
from PIL import Image

from ctckit.recognizer.features import images
from ctckit.recognizer.features.framing import Outline
from ctckit.text.unicode import normalize_text

LARGEST_XML_BYTES = 64 << 20
MOST_LINES = 20_000
_ROOTS = {"PcGts": "page", "alto": "alto"}
Element = Any


class NoLayoutError(ValueError):
    """XML of another kind, such as the METS file of an export."""


class Line(NamedTuple):
    id: str
    outline: Outline
    text: str
    element: Element = None


class Region(NamedTuple):
    id: str
    polygon: np.ndarray
    lines: list[Line]


@dataclass
class Page:
    """Regions and lines are in reading order. `root` is the XML that it came from, if any."""

    image_name: str
    size: tuple[float, float] | None
    regions: list[Region]
    format: str = ""
    root: Element = None
    is_in_pixels: bool = True

    @property
    def lines(self) -> list[Line]:
        return [line for region in self.regions for line in region.lines]


def parse(content: bytes) -> Page:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_blank_text=True)
    try:
        root = etree.fromstring(content.removeprefix(b"\xef\xbb\xbf").lstrip(b" \r\n"), parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"it is not well-formed XML ({error.msg})") from None
    if (form := _ROOTS.get(name_of(root))) is None:
        raise NoLayoutError("it is neither PAGE XML nor ALTO")
    if (declarations := root.getroottree().docinfo.internalDTD) is not None and declarations.entities():
        raise ValueError("it declares XML entities, which are not read")
    if len(pages := root.findall(".//{*}Page")) != 1:
        raise ValueError(f"it describes {len(pages)} pages; a file must have one")
    page = _from_page_xml(root, pages[0]) if form == "page" else _from_alto(root, pages[0])
    if len(page.lines) > MOST_LINES:
        raise ValueError(f"it is over the limit of {MOST_LINES:,} lines")
    return page


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def image_of(page: Page, xml_name: str, exists: Callable[[str], bool]) -> str:
    """Beside the XML, or a folder up as Transkribus has it: by the name that it gives, or else by its own."""
    written, (folder, own) = page.image_name.replace("\\", "/"), posixpath.split(xml_name)
    names = [posixpath.basename(written), unquote(posixpath.basename(written)), written] if written else []
    names += [own.rpartition(".")[0] + suffix for each in images.SUFFIXES for suffix in (each, each.upper())]
    places = (posixpath.normpath(posixpath.join(folder, up, name)) for name in names for up in ("", ".."))
    if (found := next(filter(exists, places), None)) is None:
        raise ValueError(f"its image {names[0]!r} is neither beside it nor in the folder above")
    return found


def in_pixels(
    outlines: list[Outline], size: tuple[float, float] | None, is_in_pixels: bool, image: Image.Image
) -> tuple[list[Outline], np.ndarray]:
    """The outlines, checked against their image, and the pixels in a unit of the layout."""
    scale = np.divide(image.size, size) if size and not is_in_pixels else np.ones(2)
    if size and (abs(scale[0] / scale[1] - 1) > 0.02 or abs(size * scale - image.size).max() > 2):
        stated = f"{size[0]:g} x {size[1]:g}"
        raise ValueError(f"its coordinates are for a page of {stated}, but the image is {image.width} x {image.height}")
    scaled = [Outline(outline.baseline * scale, outline.polygon * scale) for outline in outlines]
    for points in (np.concatenate(outline) for outline in scaled):
        if abs(points / image.size - 0.5).max() > 0.7:
            raise ValueError(f"it has a line far outside its image, which is {image.width} x {image.height}")
    return scaled, scale


def _numbers(element: Element, text: str | None) -> np.ndarray:
    try:
        numbers = np.array(re.sub("[,()]", " ", text or "").split(), float)
        if np.isfinite(numbers).all():
            return numbers
    except ValueError:
        pass
    raise ValueError(f"line {element.sourceline} has {(text or '')[:40]!r} where numbers belong")


def _points(element: Element, text: str | None) -> np.ndarray:
    if len(numbers := _numbers(element, text)) % 2:
        raise ValueError(f"line {element.sourceline} has an odd number of coordinates")
    return numbers.reshape(-1, 2)


def _size(element: Element, *names: str) -> tuple[float, float] | None:
    numbers = _numbers(element, " ".join(element.get(name, "") for name in names))
    return (numbers[0], numbers[1]) if len(numbers) == 2 and numbers.min() > 0 else None


def _regions(
    page: Element,
    key: str,
    order: list[str],
    line_of: Callable[[Element], Line],
    shape: Callable[[Element], np.ndarray],
) -> list[Region]:
    """Whatever holds lines is a region. Those that `order` leaves out come last, as they stand in the file."""
    holders: dict[Element, list[Element]] = {}
    for element in page.iter("{*}TextLine"):
        holders.setdefault(element.getparent(), []).append(element)
    ranks = {name: rank for rank, name in reversed(list(enumerate(order)))}

    def rank(element: Element) -> int:
        names = (each.get(key) for each in (element, *element.iterancestors(), *holders.get(element, ())))
        return next((ranks[name] for name in names if name in ranks), len(order))

    regions = []
    for holder in sorted(holders, key=rank):
        lines = [line_of(each) for each in sorted(holders[holder], key=lambda each: (rank(each), _index(each)))]
        lines = [
            line for line in lines if len(line.outline.polygon) > 1 or np.diff(line.outline.baseline, axis=0).any()
        ]
        regions.append(Region(holder.get(key, ""), shape(holder), lines))
    return regions


def _index(element: Element) -> int:
    """Its own, or the one that Transkribus keeps among its custom marks."""
    custom = re.search(r"readingOrder *\{index: *(\d+)", element.get("custom", ""))
    index = element.get("index", custom[1] if custom else "")
    return int(index) if index.isdecimal() else 0


def _from_page_xml(root: Element, page: Element) -> Page:
    def shape(element: Element, name: str = "Coords") -> np.ndarray:
        if (own := element.find("{*}" + name)) is None:
            return np.zeros((0, 2))
        return _points(
            own, own.get("points") or " ".join(f"{at.get('x')} {at.get('y')}" for at in own.iter("{*}Point"))
        )

    def text(element: Element) -> str:
        readings = sorted(element.findall("{*}TextEquiv"), key=_index)
        return readings[0].findtext("{*}Unicode") or "" if readings else ""

    def line_of(element: Element) -> Line:
        written = text(element) or " ".join(map(text, element.findall("{*}Word")))
        outline = Outline(shape(element, "Baseline"), shape(element))
        return Line(element.get("id", ""), outline, normalize_text(written), element)

    def ordered(group: Element) -> Iterator[str]:
        for member in sorted(group.iterchildren("{*}*"), key=_index):
            yield from [member.get("regionRef")] if member.get("regionRef") else []
            yield from ordered(member)

    order = [name for group in page.findall("{*}ReadingOrder") for name in ordered(group)]
    regions = _regions(page, "id", order, line_of, shape)
    return Page(page.get("imageFilename", ""), _size(page, "imageWidth", "imageHeight"), regions, "page", root)


def _from_alto(root: Element, page: Element) -> Page:
    def shape(element: Element) -> np.ndarray:
        if (own := element.find("{*}Shape/{*}Polygon")) is not None and own.get("POINTS"):
            return _points(own, own.get("POINTS"))
        box = _numbers(element, " ".join(element.get(name, "") for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT")))
        return box[:2] + box[2:] * [[0, 0], [1, 0], [1, 1], [0, 1]] if len(box) == 4 else np.zeros((0, 2))

    def line_of(element: Element) -> Line:
        # Before version 4.2 a baseline is one height, which says nothing of the line's slope.
        baseline = element.get("BASELINE", "") if len(_numbers(element, element.get("BASELINE"))) > 1 else ""
        gap = " " * (element.find("{*}SP") is None)
        parts = {"String": gap + "{}", "SP": " ", "HYP": "{}"}
        text = "".join(parts.get(name_of(part), "").format(part.get("CONTENT", "")) for part in element)
        outline = Outline(_points(element, baseline), shape(element))
        return Line(element.get("ID", ""), outline, normalize_text(text), element)

    order = [
        name for each in root.iterfind("{*}ReadingOrder/*[1]//{*}ElementRef") for name in each.get("REF", "").split()
    ]
    name, unit = (root.findtext(".//{*}" + each, "").strip() for each in ("fileName", "MeasurementUnit"))
    regions = _regions(page, "ID", order, line_of, shape)
    return Page(name, _size(page, "WIDTH", "HEIGHT"), regions, "alto", root, unit not in ("mm10", "inch1200"))
