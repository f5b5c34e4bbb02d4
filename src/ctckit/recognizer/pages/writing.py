"""Writes what was read on a page as ALTO, PAGE XML or hOCR.

A page that came in the same format keeps its whole document, and only its lines' text is replaced. Any other gets a
new document with its regions, ids and reading order, which is then filled in the same way.
"""

import datetime
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from lxml import etree

import ctckit
from ctckit.recognizer.features.framing import Outline
from ctckit.recognizer.pages.boxes import Box, Boxed, box_of, corners
from ctckit.recognizer.pages.layout import Element, Page, name_of
from ctckit.text.unicode import printable

_ALTO = "http://www.loc.gov/standards/alto/ns-v4#"
_PAGE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
_XHTML = "http://www.w3.org/1999/xhtml"
_TAG_OF_LETTERS = re.compile(r"\s?\b[\w-]+ ?\{[^{}]*\boffset:[^{}]*\}")  # Transkribus's, which counts in the old text


class ReadLine(NamedTuple):
    id: str
    outline: Outline  # in pixels
    words: Sequence[Boxed]

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def polygon(self) -> np.ndarray:
        if len(self.outline.polygon) > 2:
            return self.outline.polygon
        return corners(box_of(np.concatenate([*self.outline, *(corners(word.box) for word in self.words)])))


class ReadRegion(NamedTuple):
    id: str
    polygon: np.ndarray
    lines: list[ReadLine]


class ReadPage:
    """`scale` is the pixels in a unit of the page's own coordinates. Every id is one that XML allows, and unique."""

    def __init__(
        self,
        page: Page,
        size: tuple[int, int],
        scale: np.ndarray,
        outlines: Sequence[Outline],
        words: Sequence[Sequence[Boxed]],
        direction: str | None,
    ) -> None:
        self.page, self.size, self.scale, self.direction = page, size, scale, direction
        self._taken, self.regions, found = set[str](), list[ReadRegion](), zip(outlines, words, strict=True)
        for region in page.regions:
            lines = [ReadLine(self.new_id(line.id or "line"), *next(found)) for line in region.lines]
            polygon = region.polygon * scale
            if len(polygon) < 3:
                polygon = corners(box_of(np.concatenate([line.polygon for line in lines] or [np.zeros((1, 2))])))
            self.regions.append(ReadRegion(self.new_id(region.id or "region"), polygon, lines))

    @property
    def lines(self) -> list[ReadLine]:
        return [line for region in self.regions for line in region.lines]

    def new_id(self, wanted: str) -> str:
        stem = re.sub(r"^(?=[\d.-])|[^\w.-]", "_", wanted)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


def _add(parent: Element, name: str, text: str | None = None, /, **attributes: object) -> Element:
    """In its parent's namespace."""
    values = {key.rstrip("_"): printable(str(value)) for key, value in attributes.items()}
    child = etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, name), values)
    child.text = text and printable(text)
    return child


def _root(namespace: str, name: str) -> Element:
    return etree.Element(etree.QName(namespace, name), nsmap={None: namespace})


def _serialized(root: Element, doctype: str | None = None) -> str:
    text = etree.tostring(root.getroottree(), encoding="unicode", pretty_print=True, doctype=doctype)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'


def _points(points: np.ndarray, between: str) -> str:
    return " ".join(f"{x}{between}{y}" for x, y in points.round().clip(0).astype(int).tolist())


def _emptied(line: Element, *names: str) -> Element:
    for child in [child for child in line if name_of(child) in names]:
        line.remove(child)
    return line


def _place(box: Box, scale: np.ndarray | float = 1) -> dict[str, int]:
    left, top, right, bottom = (np.reshape(box, (2, 2)) / scale).round().astype(int).ravel().tolist()
    return {"HPOS": left, "VPOS": top, "WIDTH": right - left, "HEIGHT": bottom - top}


def _new_alto(read: ReadPage) -> Iterator[Element]:
    def shaped(parent: Element, name: str, own: ReadRegion | ReadLine) -> Element:
        element = _add(parent, name, ID=own.id, **_place(box_of(own.polygon)))
        _add(_add(element, "Shape"), "Polygon", POINTS=_points(own.polygon, " "))
        return element

    yield (root := _root(_ALTO, "alto"))
    _add(description := _add(root, "Description"), "MeasurementUnit", "pixel")
    _add(_add(description, "sourceImageInformation"), "fileName", read.page.image_name)
    width, height = read.size
    page = _add(_add(root, "Layout"), "Page", ID=read.new_id("page"), PHYSICAL_IMG_NR=1, WIDTH=width, HEIGHT=height)
    space = _add(page, "PrintSpace", **_place((0, 0, width, height)))
    for region in read.regions:
        block = shaped(space, "TextBlock", region)
        for line in region.lines:
            element = shaped(block, "TextLine", line)
            if len(line.outline.baseline):
                element.set("BASELINE", _points(line.outline.baseline, " "))
            yield element


def alto(read: ReadPage) -> str:
    is_kept = read.page.format == "alto"
    root, *elements = [read.page.root, *(line.element for line in read.page.lines)] if is_kept else _new_alto(read)
    scale, has_glyphs = read.scale if is_kept else 1, "ns-v4" in root.tag
    for element, line in zip(elements, read.lines, strict=True):
        _emptied(element, "String", "SP", "HYP")
        if not line.words:  # the schema wants at least one
            _add(element, "String", CONTENT="", **_place(box_of(line.polygon), scale))
        for number, word in enumerate(line.words, 1):
            if number > 1:
                _add(element, "SP")
            name, confidence = read.new_id(f"{line.id}_w{number}"), f"{word.confidence:.3f}"
            string = _add(element, "String", ID=name, CONTENT=word.text, WC=confidence, **_place(word.box, scale))
            for letter in word.characters if has_glyphs else ():
                if printable(letter.text) == letter.text:
                    _add(
                        string, "Glyph", CONTENT=letter.text, GC=f"{letter.confidence:.3f}", **_place(letter.box, scale)
                    )
    return _serialized(root)


def _new_page_xml(read: ReadPage) -> Iterator[Element]:
    yield (root := _root(_PAGE, "PcGts"))
    metadata, now = _add(root, "Metadata"), datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    for name, text in (("Creator", f"ctckit {ctckit.__version__}"), ("Created", now), ("LastChange", now)):
        _add(metadata, name, text)
    page = _add(root, "Page", imageFilename=read.page.image_name, imageWidth=read.size[0], imageHeight=read.size[1])
    if read.direction == "rtl":
        page.set("readingDirection", "right-to-left")
    order = _add(_add(page, "ReadingOrder"), "OrderedGroup", id=read.new_id("order")) if read.regions else None
    for index, region in enumerate(read.regions):
        _add(order, "RegionRefIndexed", index=index, regionRef=region.id)
        _add(holder := _add(page, "TextRegion", id=region.id), "Coords", points=_points(region.polygon, ","))
        for line in region.lines:
            _add(element := _add(holder, "TextLine", id=line.id), "Coords", points=_points(line.polygon, ","))
            if len(line.outline.baseline) > 1:
                _add(element, "Baseline", points=_points(line.outline.baseline, ","))
            yield element


def page_xml(read: ReadPage) -> str:
    def part(parent: Element, kind: str, name: str, own: Boxed) -> None:
        _add(element := _add(parent, kind, id=read.new_id(name)), "Coords", points=_points(corners(own.box), ","))
        for number, letter in enumerate(own.characters, 1):
            part(element, "Glyph", f"{name}_g{number}", letter)
        _add(_add(element, "TextEquiv", conf=f"{own.confidence:.3f}"), "Unicode", own.text)

    # Versions before 2013 have no lists of points.
    is_kept = read.page.format == "page" and not re.search("/20(09|10)-", read.page.root.tag)
    root, *elements = [read.page.root, *(line.element for line in read.page.lines)] if is_kept else _new_page_xml(read)
    for element, line in zip(elements, read.lines, strict=True):
        if "custom" in element.attrib and element.findtext("{*}TextEquiv/{*}Unicode") != line.text:
            element.set("custom", _TAG_OF_LETTERS.sub("", element.get("custom")).strip())
        _emptied(element, "Word", "TextEquiv")
        later = [child for child in element if name_of(child) in ("TextStyle", "UserDefined", "Labels")]
        for number, word in enumerate(line.words, 1):
            part(element, "Word", f"{line.id}_w{number}", word)
        confidence = fmean([word.confidence for word in line.words] or [0])
        _add(_add(element, "TextEquiv", conf=f"{confidence:.3f}"), "Unicode", line.text)
        element.extend(later)
    for holder in {element.getparent() for element in elements}:
        for whole in holder.iterfind("{*}TextEquiv/{*}Unicode"):
            whole.text = "\n".join(each.text or "" for each in holder.iterfind("{*}TextLine/{*}TextEquiv/{*}Unicode"))
    return _serialized(root)


def hocr(read: ReadPage) -> str:
    def listed(*boxes: Box) -> str:
        return " ".join(str(max(number, 0)) for box in boxes for number in box)

    root, name = _root(_XHTML, "html"), re.sub(r'["\\]', r"\\\g<0>", read.page.image_name)
    _add(head := _add(root, "head"), "title", read.page.image_name)
    _add(head, "meta", content="text/html; charset=utf-8", **{"http-equiv": "Content-Type"})
    _add(head, "meta", name="ocr-system", content=f"ctckit {ctckit.__version__}")
    _add(head, "meta", name="ocr-capabilities", content="ocr_page ocr_carea ocr_line ocrx_word ocrp_dir")
    title = f'image "{name}"; bbox {listed((0, 0, *read.size))}'
    page = _add(
        _add(root, "body"), "div", class_="ocr_page", id=read.new_id("page"), title=title, dir=read.direction or "ltr"
    )
    for region in read.regions:
        area = _add(page, "div", class_="ocr_carea", id=region.id, title=f"bbox {listed(box_of(region.polygon))}")
        for line in region.lines:
            row = _add(area, "div", "", class_="ocr_line", id=line.id, title=f"bbox {listed(box_of(line.polygon))}")
            for number, word in enumerate(line.words, 1):
                title = f"bbox {listed(word.box)}; x_wconf {100 * word.confidence:.0f}; "
                title += f"x_bboxes {listed(*(letter.box for letter in word.characters))}; x_confs "
                title += " ".join(f"{100 * letter.confidence:.0f}" for letter in word.characters)
                name = read.new_id(f"{line.id}_w{number}")
                _add(row, "span", word.text, class_="ocrx_word", id=name, title=title).tail = " "
    for empty in root.iter("{*}div"):  # an HTML parser takes <div/> for an opening tag
        empty.text = None if len(empty) else ""
    return _serialized(root, "<!DOCTYPE html>")


WRITERS: dict[str, Callable[[ReadPage], str]] = {"alto": alto, "page": page_xml, "hocr": hocr}
