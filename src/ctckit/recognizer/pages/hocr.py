"""Writes a page as hOCR."""

import math
import re

import numpy as np

from ctckit.recognizer.pages import markup
from ctckit.recognizer.pages.boxes import Box, Boxed, box_of
from ctckit.recognizer.pages.markup import Element, add
from ctckit.recognizer.pages.results import BASELINE_DEPTH, ReadLine, ReadPage

_NAMESPACE = "http://www.w3.org/1999/xhtml"
_CAPABILITIES = "ocr_page ocr_carea ocr_par ocr_line ocrx_word ocrp_dir ocrp_wconf"


def document(read: ReadPage, image: str) -> Element:
    """Returns the page's document. `image` is the path by which a viewer finds the scan."""
    root = markup.new_root(_NAMESPACE, "html")
    head = add(root, "head")
    add(head, "title", read.page.image_name)
    add(head, "meta", content="text/html; charset=utf-8", **{"http-equiv": "Content-Type"})
    add(head, "meta", name="ocr-system", content=markup.SOFTWARE)
    add(head, "meta", name="ocr-capabilities", content=_CAPABILITIES)
    quoted = re.sub(r'["\\]', r"\\\g<0>", image)
    title = f'image "{quoted}"; bbox {_listed((0, 0, *read.size))}'
    if read.resolution is not None:
        title += "; scan_res {:.0f} {:.0f}".format(*read.resolution)
    direction = read.direction or "ltr"
    body = add(root, "body")
    page = add(body, "div", class_="ocr_page", id=read.new_id("page"), title=title, dir=direction)
    for region in read.regions:
        title = f"bbox {_listed(box_of(region.polygon))}"
        area = add(page, "div", class_="ocr_carea", id=region.id, title=title)
        paragraph = add(area, "p", class_="ocr_par", id=read.new_id(f"{region.id}_p"), title=title, dir=direction)
        for line in region.lines:
            row = add(paragraph, "span", "", class_="ocr_line", id=line.id, title=_line_title(line))
            for number, word in enumerate(line.words, 1):
                name = read.new_id(f"{line.id}_w{number}")
                span = add(row, "span", word.text, class_="ocrx_word", id=name, title=_word_title(word))
                span.tail = " "
    for element in root.iter("{*}div", "{*}p"):
        if len(element) == 0:
            element.text = ""  # an HTML parser takes <div/> for an opening tag
    return root


def _listed(*boxes: Box) -> str:
    return " ".join(str(max(number, 0)) for box in boxes for number in box)


def _line_title(line: ReadLine) -> str:
    """Returns a line's properties.

    A baseline is its slope and its height from the box's lower left corner. Turned writing has an angle instead.
    """
    box = box_of(line.polygon)
    left, _, _, bottom = box
    (x, y), (end_x, end_y) = line.frame.points(np.array([0.0, 1.0]), BASELINE_DEPTH)
    quarters = round(math.atan2(y - end_y, end_x - x) / (math.pi / 2)) % 4
    if quarters:
        return f"bbox {_listed(box)}; textangle {90 * quarters}"
    slope = (end_y - y) / max(end_x - x, 1)
    offset = round(y + slope * (left - x) - bottom)
    return f"bbox {_listed(box)}; baseline {slope:.4f} {offset}"


def _word_title(word: Boxed) -> str:
    title = f"bbox {_listed(word.box)}"
    if word.confidence is None:
        return title
    boxes = _listed(*(letter.box for letter in word.characters))
    confidences = " ".join(f"{100 * (letter.confidence or 0):.0f}" for letter in word.characters)
    return f"{title}; x_wconf {100 * word.confidence:.0f}; x_bboxes {boxes}; x_confs {confidences}"
