"""Writes a page as PAGE XML. One that came so keeps its document, and all that the reading does not contradict."""

import re
from collections.abc import Iterator
from statistics import fmean

from ctckit.recognizer.pages import layout, markup, order
from ctckit.recognizer.pages.boxes import Boxed, corners
from ctckit.recognizer.pages.markup import SOFTWARE, Element, add, as_confidence, listed_points, text_in
from ctckit.recognizer.pages.results import ReadLine, ReadPage
from ctckit.text.unicode import normalize_text

_NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
# The first versions with lists of points, with several readings of a line, and with a list of processing steps.
_POINTS_SINCE = 2013
_READINGS_SINCE = 2016
_STEPS_SINCE = 2018
# One of Transkribus's custom marks that counts letters in the line's text.
_TAG_OF_LETTERS = re.compile(r"\s?\b[\w-]+ ?\{[^{}]*\boffset: *(\d+)[^{}]*\}")


def document(read: ReadPage) -> Element:
    """Returns the root of the page's PAGE XML, with what was read filled in."""
    if read.page.format == "page" and _version(read.page.root) >= _POINTS_SINCE:
        root = read.page.root
        lines = {line.source.element: line for line in read.lines if line.is_read}
    else:
        root = markup.new_root(_NAMESPACE, "PcGts")
        lines = dict(zip(_new_lines(root, read), read.lines, strict=True))
    changed = [element for element, line in lines.items() if normalize_text(layout.text_of(element)) != line.text]
    for element, line in lines.items():
        _fill(element, line, read)
    if root is read.page.root and changed:
        _update_regions(changed, [line.element for line in read.page.lines])
        for mark in root.iterfind("{*}Metadata/{*}TranskribusMetadata[@status]"):
            mark.set("status", "IN_PROGRESS")  # and no longer ground truth, or checked
    _record_software(root)
    return root


def _version(element: Element) -> int:
    """Returns the year of the version of PAGE that an element belongs to."""
    year = re.search(r"/(20\d\d)-", element.tag)
    return int(year[1]) if year else _STEPS_SINCE


def _new_lines(root: Element, read: ReadPage) -> Iterator[Element]:
    """Builds a new document under `root`, and yields each line's element, which has no text yet."""
    metadata = add(root, "Metadata")
    add(metadata, "Creator", SOFTWARE)
    add(metadata, "Created", markup.now())
    add(metadata, "LastChange", markup.now())
    width, height = read.size
    page = add(root, "Page", imageFilename=read.page.image_name, imageWidth=width, imageHeight=height)
    if read.direction == "rtl":
        page.set("readingDirection", "right-to-left")
    if not read.regions:
        return
    reading_order = add(page, "ReadingOrder")
    group = add(reading_order, "OrderedGroup", id=read.new_id("order"))
    for index, region in enumerate(read.regions):
        add(group, "RegionRefIndexed", index=index, regionRef=region.id)
        holder = add(page, "TextRegion", id=region.id, orientation=region.turn)
        add(holder, "Coords", points=listed_points(region.polygon, ","))
        for line in region.lines:
            element = add(holder, "TextLine", id=line.id)
            add(element, "Coords", points=listed_points(line.polygon, ","))
            if len(line.outline.baseline) > 1:
                add(element, "Baseline", points=listed_points(line.outline.baseline, ","))
            yield element


def _record_software(root: Element) -> None:
    metadata = root.find("{*}Metadata")
    if metadata is None:
        metadata = add(root, "Metadata")
        root.insert(0, metadata)
    for change in metadata.iterfind("{*}LastChange"):
        change.text = markup.now()
    if _version(root) >= _STEPS_SINCE:
        add(metadata, "MetadataItem", type="processingStep", name="recognition", value=SOFTWARE, date=markup.now())
        return
    comments = metadata.find("{*}Comments")
    if comments is None:
        comments = add(metadata, "Comments")
        metadata.extend(list(metadata.iterchildren("{*}UserDefined", "{*}TranskribusMetadata")))
    comments.text = _with_remark(comments.text, f"Read by {SOFTWARE}")


def _with_remark(comments: str | None, remark: str) -> str:
    return f"{comments}\n{remark}" if comments else remark


def _add_reading(element: Element, text: str, confidence: float | None = None) -> Element:
    reading = add(element, "TextEquiv", conf=as_confidence(confidence))
    add(reading, "Unicode", text)
    return reading


def _fill(element: Element, line: ReadLine, read: ReadPage) -> None:
    """Puts a line's text and words into its element."""
    earlier = layout.text_of(element)
    if "custom" in element.attrib:
        element.set("custom", _with_moved_tags(element.get("custom"), earlier, line.text))
    if not line.is_read:
        _add_reading(element, line.text)
        return
    has_changed = normalize_text(earlier) != line.text
    _replace_words(element, line, read, has_changed)
    if has_changed or element.find("{*}TextEquiv") is None:
        confidence = fmean(word.confidence or 0 for word in line.words) if line.words else 0
        _put_first(element, line.text, earlier, confidence)
    _sort_children(element)


def _replace_words(element: Element, line: ReadLine, read: ReadPage, has_changed: bool) -> None:
    """Gives a line's element the words that were read. An old word that was read again keeps its own element."""
    old_words = element.findall("{*}Word")
    old_texts = [normalize_text(layout.text_of(word)) for word in old_words]
    if old_words and all(old_texts) and not has_changed:
        return
    kept = markup.unchanged(old_texts, [word.text for word in line.words])
    for old_word in old_words:
        element.remove(old_word)
    for at, word in enumerate(line.words):
        if at in kept:
            element.append(old_words[kept[at]])
        else:
            _add_part(element, "Word", f"{line.id}_w{at + 1}", word, read)


def _add_part(parent: Element, tag: str, name: str, part: Boxed, read: ReadPage) -> None:
    """Appends a Word with its Glyphs, or one Glyph."""
    element = add(parent, tag, id=read.new_id(name))
    add(element, "Coords", points=listed_points(corners(part.box), ","))
    for number, letter in enumerate(part.characters, 1):
        _add_part(element, "Glyph", f"{name}_g{number}", letter, read)
    _add_reading(element, part.text, part.confidence)


def _put_first(element: Element, text: str, earlier: str, confidence: float | None = None) -> None:
    """Makes `text` the main reading, under our name. The others follow it, each with its own labels."""
    for reading in element.findall("{*}TextEquiv"):
        if not (text_in(reading, "{*}Unicode") or text_in(reading, "{*}PlainText")):
            element.remove(reading)
    if earlier.strip() and earlier != text and element.find("{*}TextEquiv") is None:  # only its words held it
        _add_reading(element, earlier)
    others = sorted(element.findall("{*}TextEquiv"), key=order.index)
    ours = _add_reading(element, text, confidence)
    if _version(element) < _READINGS_SINCE:  # there is room for one reading, so the others become comments
        for reading in others:
            element.remove(reading)
            remark = f"Before {SOFTWARE}: {text_in(reading, '{*}Unicode')}"
            element.set("comments", _with_remark(element.get("comments"), remark))
        return
    ours.set("comments", SOFTWARE)
    if others:
        for index, reading in enumerate([ours, *others]):
            reading.set("index", str(index))
            element.append(reading)


def _sort_children(element: Element) -> None:
    """Puts what was appended where the schema wants it."""
    last = ["TextEquiv", "TextStyle"]
    if markup.name_of(element) == "TextLine":
        last += ["UserDefined", "Labels"]
    for name in last:
        element.extend(element.findall("{*}" + name))


def _update_regions(changed: list[Element], lines: list[Element]) -> None:
    """Gives each region around a changed line its lines' text in reading order, if it has a text of its own."""
    line_texts: dict[Element, list[str]] = {}
    for line in changed:
        for region in line.iterancestors():
            if region.find("{*}TextEquiv") is not None:
                line_texts[region] = []
    for line in lines:
        for region in line.iterancestors():
            if region in line_texts:
                line_texts[region].append(layout.text_of(line))
    for region, texts in line_texts.items():
        _put_first(region, "\n".join(texts), earlier="")
        _sort_children(region)


def _with_moved_tags(custom: str, earlier: str, text: str) -> str:
    """Returns the custom marks for a new text.

    A tag on letters moves with their words, and goes if one of those has changed.
    """
    if earlier == text:
        return custom
    old_words = list(re.finditer(r"\S+", earlier))
    new_words = list(re.finditer(r"\S+", text))
    kept = markup.unchanged([word[0] for word in old_words], [word[0] for word in new_words])
    shifts = {old: new_words[new].start() - old_words[old].start() for new, old in kept.items()}

    def moved(tag: re.Match[str]) -> str:
        start = int(tag[1])
        length_match = re.search(r"\blength: *(\d+)", tag[0])
        length = int(length_match[1]) if length_match else 0
        last = start + max(length - 1, 0)
        tagged = [at for at, word in enumerate(old_words) if word.start() <= last and word.end() > start]
        if not all(at in shifts for at in tagged):
            return ""
        tagged_shifts = {shifts[at] for at in tagged}
        if len(tagged_shifts) != 1:
            return ""
        return re.sub(r"(?<=\boffset:) *\d+", str(start + tagged_shifts.pop()), tag[0])

    return _TAG_OF_LETTERS.sub(moved, custom).strip()
