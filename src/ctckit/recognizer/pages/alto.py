"""Writes a page as ALTO. One that came as ALTO keeps its document, and all that the reading does not contradict."""

import copy
from collections.abc import Iterator

import numpy as np

import ctckit
from ctckit.recognizer.pages import layout, markup
from ctckit.recognizer.pages.boxes import Box, Boxed, box_of
from ctckit.recognizer.pages.markup import Element, add, as_confidence, name_of
from ctckit.recognizer.pages.results import ReadLine, ReadPage, ReadRegion
from ctckit.text.unicode import normalize_text, printable

_NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"
_HYPHENS = "-\u00ac\u00ad\u2010\u2011\u2e17="
_BROKEN = "\0"  # stands for any of those, when words are compared
_OF_WHOLE_STRING = "HPOS", "VPOS", "WIDTH", "HEIGHT", "CC", "SUBS_TYPE", "SUBS_CONTENT"
_EARLIER = "earlier reading of the line"


def document(read: ReadPage) -> Element:
    """Returns the root of the page's ALTO, with what was read filled in."""
    if read.page.format == "alto":
        root = read.page.root
        scale = read.scale
        lines = {line.source.element: line for line in read.lines if line.is_read}
    else:
        root = markup.new_root(_NAMESPACE, "alto")
        scale = np.ones(2)
        lines = dict(zip(_new_lines(root, read), read.lines, strict=True))
    filling = _Filling(read, scale, has_glyphs=layout.alto_version(root) >= 4)
    for element, line in lines.items():
        filling.line(element, line)
    _record_software(root, read)
    return root


def _place(box: Box, scale: np.ndarray | float = 1) -> dict[str, int]:
    """Returns the attributes for a box in pixels, of which `scale` make one of the document's units."""
    in_units = np.reshape(box, (2, 2)) / scale
    left, top, right, bottom = in_units.round().astype(int).ravel().tolist()
    return {"HPOS": left, "VPOS": top, "WIDTH": right - left, "HEIGHT": bottom - top}


def _new_lines(root: Element, read: ReadPage) -> Iterator[Element]:
    """Builds a new document under `root`, and yields each line's element, which has no words yet."""
    description = add(root, "Description")
    add(description, "MeasurementUnit", "pixel")
    image_information = add(description, "sourceImageInformation")
    add(image_information, "fileName", read.page.image_name)
    width, height = read.size
    pages = add(root, "Layout")
    page = add(pages, "Page", ID=read.new_id("page"), PHYSICAL_IMG_NR=1, WIDTH=width, HEIGHT=height)
    space = add(page, "PrintSpace", **_place((0, 0, width, height)))
    for region in read.regions:
        block = _add_shaped(space, "TextBlock", region, ROTATION=region.turn)
        for line in region.lines:
            baseline = markup.listed_points(line.outline.baseline, " ")
            yield _add_shaped(block, "TextLine", line, BASELINE=baseline or None)


def _add_shaped(parent: Element, tag: str, part: ReadRegion | ReadLine, **attributes: object) -> Element:
    """Appends the element of a region or a line, with its box and its polygon."""
    element = add(parent, tag, ID=part.id, **_place(box_of(part.polygon)), **attributes)
    shape = add(element, "Shape")
    add(shape, "Polygon", POINTS=markup.listed_points(part.polygon, " "))
    return element


def _record_software(root: Element, read: ReadPage) -> None:
    description = root.find("{*}Description")
    if description is None:
        description = add(root, "Description")
        root.insert(0, description)
        add(description, "MeasurementUnit", read.page.unit)
    if layout.alto_version(root) >= 4:
        step = add(description, "Processing", ID=read.new_id("ctckit"))
    else:
        processing = add(description, "OCRProcessing", ID=read.new_id("ctckit"))
        step = add(processing, "ocrProcessingStep")
    add(step, "processingDateTime", markup.now())
    software = add(step, "processingSoftware")
    add(software, "softwareName", "ctckit")
    add(software, "softwareVersion", ctckit.__version__)


def _old_words(line: Element) -> list[list[Element]]:
    """Returns each word's Strings, with the HYP or SP after them. A String of several words is split."""
    has_spaces = line.find("{*}SP") is not None
    words = list[list[Element]]()
    for part in list(line.iterchildren("{*}String", "{*}SP", "{*}HYP")):
        if name_of(part) != "String":
            if words:
                words[-1].append(part)
            continue
        for index, string in enumerate(_split(part)):
            # In a line that marks its spaces, Strings with none between them are one word.
            continues_word = index == 0 and has_spaces and words and name_of(words[-1][-1]) != "SP"
            if continues_word:
                words[-1].append(string)
            else:
                words.append([string])
    return words


def _split(string: Element) -> list[Element]:
    """Returns a String for each word of a String. Each word keeps the style and the tags, and the first the id."""
    texts = string.get("CONTENT", "").split()
    if len(texts) == 1:
        return [string]
    words = []
    for index, text in enumerate(texts):
        word = copy.copy(string)
        del word[:]
        for name in _OF_WHOLE_STRING:
            word.attrib.pop(name, None)
        if index > 0:
            word.attrib.pop("ID", None)
        word.set("CONTENT", text)
        words.append(word)
    return words


def _comparable_text(word: list[Element]) -> str:
    """Returns the text by which an old word is compared with the new ones."""
    text = normalize_text("".join(part.get("CONTENT") for part in word if name_of(part) == "String"))
    return text.rstrip(_HYPHENS) + _BROKEN if name_of(word[-1]) == "HYP" else text


def _hand_down_corrected(line: Element) -> None:
    """Takes the mark CS off a line that changes.

    CS says that a person corrected all within an element. It moves inwards, until only old words have it.
    """
    ancestors = list(line.iterancestors())
    for element in [*reversed(ancestors), line]:
        if element.get("CS") in ("true", "1"):
            del element.attrib["CS"]
            for child in element.iterchildren("{*}ComposedBlock", "{*}TextBlock", "{*}TextLine", "{*}String"):
                child.set("CS", child.get("CS", "true"))


class _Filling:
    """Puts words into a line's element."""

    def __init__(self, read: ReadPage, scale: np.ndarray, has_glyphs: bool) -> None:
        self._read = read
        self._scale = scale
        self._has_glyphs = has_glyphs

    def line(self, element: Element, line: ReadLine) -> None:
        """Replaces the words of a line's element. An old word that was read again keeps its own elements."""
        old_texts = [_comparable_text(word) for word in _old_words(element)]
        new_texts = [word.text for word in line.words]
        if old_texts and new_texts and old_texts[-1].endswith(_BROKEN):
            new_texts[-1] = new_texts[-1].rstrip(_HYPHENS) + _BROKEN
        has_changed = old_texts != new_texts
        if has_changed:
            _hand_down_corrected(element)
        # The words are listed again, since those that are split must copy the mark that was handed down.
        old_words = _old_words(element)
        old_strings = element.findall("{*}String")
        for part in list(element.iterchildren("{*}String", "{*}SP", "{*}HYP")):
            element.remove(part)

        kept = markup.unchanged(old_texts, new_texts)
        for at, word in enumerate(line.words):
            if at and name_of(element[-1]) != "SP":
                add(element, "SP")
            if at in kept:
                parts = old_words[kept[at]]
                has_same_successor = kept.get(at + 1) == kept[at] + 1
                if not has_same_successor:  # then the old space after it is no longer in its place
                    parts = [part for part in parts if name_of(part) != "SP"]
                self._keep(element, parts, word)
            else:
                string = add(element, "String", ID=self._read.new_id(f"{line.id}_w{at + 1}"), CONTENT=word.text)
                self._complete(string, word)
        if not line.words:  # the schema wants at least one
            add(element, "String", CONTENT="", **_place(box_of(line.polygon), self._scale))
        earlier = line.source.text if old_texts and has_changed else ""
        self._keep_readings(element, old_strings, earlier)

    def _keep(self, element: Element, parts: list[Element], word: Boxed) -> None:
        """Puts an old word's elements back. If its first String is the whole word, that is completed."""
        element.extend(parts)
        if normalize_text(parts[0].get("CONTENT")) == word.text:
            self._complete(parts[0], word)

    def _complete(self, string: Element, word: Boxed) -> None:
        """Adds what the String lacks of a place, a confidence and glyphs."""
        if "HPOS" not in string.attrib:
            string.attrib.update({name: str(value) for name, value in _place(word.box, self._scale).items()})
        if "WC" not in string.attrib and word.confidence is not None:
            string.set("WC", as_confidence(word.confidence))
        if not self._has_glyphs or string.find("{*}Glyph") is not None:
            return
        for letter in word.characters:
            if printable(letter.text) == letter.text:
                place = _place(letter.box, self._scale)
                add(string, "Glyph", CONTENT=letter.text, GC=as_confidence(letter.confidence), **place)

    def _keep_readings(self, element: Element, old_strings: list[Element], earlier: str) -> None:
        """Keeps what the new words displace.

        The line's earlier text, and the other readings of words that are gone, stand with its first word.
        """
        first = element.find("{*}String")
        readings = [add(first, "ALTERNATIVE", earlier, PURPOSE=_EARLIER)] if earlier else []
        for string in old_strings:
            if string.getparent() is None:  # it was not put back
                readings += string.findall("{*}ALTERNATIVE")
        first.extend(readings)
        first.extend(first.findall("{*}Glyph"))  # which must come last
