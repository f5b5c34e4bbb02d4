"""What the readers and writers of a page's XML share."""

import datetime
import difflib
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from lxml import etree

import ctckit
from ctckit.text.unicode import printable

SOFTWARE = f"ctckit {ctckit.__version__}"
Element = Any


def name_of(element: Element) -> str:
    """Returns an element's tag without its namespace, or nothing for a comment or an instruction."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def text_in(parent: Element, path: str) -> str:
    """Returns all the text of the first element at `path`, past any comments within it."""
    element = parent.find(path)
    return "" if element is None else str(element.xpath("string()"))


def add(parent: Element, name: str, text: str | None = None, /, **attributes: object) -> Element:
    """Appends a child in its parent's namespace. Attributes that are None are left out."""
    values = {key.rstrip("_"): printable(str(value)) for key, value in attributes.items() if value is not None}
    namespace = etree.QName(parent).namespace
    child = etree.SubElement(parent, etree.QName(namespace, name), values)
    if text is not None:
        child.text = "\n".join(printable(line) for line in text.split("\n"))
    return child


def new_root(namespace: str, name: str) -> Element:
    return etree.Element(etree.QName(namespace, name), nsmap={None: namespace})


def serialized(root: Element, doctype: str | None = None) -> str:
    text = etree.tostring(root.getroottree(), encoding="unicode", pretty_print=True, doctype=doctype)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'


def listed_points(points: np.ndarray, between: str) -> str:
    """Returns the points as whole numbers in an attribute's text, with `between` after each x."""
    return " ".join(f"{x}{between}{y}" for x, y in points.round().clip(0).astype(int).tolist())


def as_confidence(confidence: float | None) -> str | None:
    return None if confidence is None else f"{confidence:.3f}"


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def unchanged(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Returns, for each new word that was there before, its place among the old ones."""
    runs = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return {run.b + step: run.a + step for run in runs for step in range(run.size)}


def recorded_scan(root: Element) -> str:
    """Returns the path that `record_scan` left in the document, or nothing."""
    notes = root.xpath("/processing-instruction('ctckit')")
    return unquote(notes[-1].get("scan", ""), errors="surrogateescape") if notes else ""


def record_scan(root: Element, path: str) -> None:
    """Writes the path from the file to its scan into an instruction of our own, after the document.

    The image's name cannot hold it, since eScriptorium finds a page by that very name.
    """
    text = f'scan="{quote(path, errors="surrogateescape")}"'
    notes = root.xpath("/processing-instruction('ctckit')")
    if notes:
        notes[-1].text = text
    else:
        root.addnext(etree.ProcessingInstruction("ctckit", text))
