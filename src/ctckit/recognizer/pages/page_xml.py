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
_TAG_OF_LETTERS = re.compile(
    r"\s?\b[\w-]+ ?\{[^{}]*\boffset: *(\d+)[^{}]*\}"
)  # Transkribus's, which counts in the text


def document(read: ReadPage) -> Element:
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
    year = re.search(r"/(20\d\d)-", element.tag)
    return int(year[1]) if year else _STEPS_SINCE


def _new_lines(root: Element, read: ReadPage) -> Iterator[Element]:
    metadata = add(root, "Metadata")
    for name, text in (("Creator", SOFTWARE), ("Created", markup.now()), ("LastChange", markup.now())):
        add(metadata, name, text)
    page = add(root, "Page", imageFilename=read.page.image_name, imageWidth=read.size[0], imageHeight=read.size[1])
    if read.direction == "rtl":
        page.set("readingDirection", "right-to-left")
    group = add(add(page, "ReadingOrder"), "OrderedGroup", id=read.new_id("order")) if read.regions else None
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
    comments.text = "\n".join(filter(None, (comments.text, f"Read by {SOFTWARE}")))


def _fill(element: Element, line: ReadLine, read: ReadPage) -> None:
    earlier = layout.text_of(element)
    old_words = element.findall("{*}Word")
    if "custom" in element.attrib:
        element.set("custom", _with_moved_tags(element.get("custom"), earlier, line.text))
    if not line.is_read:
        add(add(element, "TextEquiv"), "Unicode", line.text)
        return
    old_texts = [normalize_text(layout.text_of(word)) for word in old_words]
    if not old_words or normalize_text(earlier) != line.text or not all(old_texts):
        kept = markup.unchanged(old_texts, [word.text for word in line.words])
        for word in old_words:
            element.remove(word)
        for at, word in enumerate(line.words):
            if at in kept:
                element.append(old_words[kept[at]])
            else:
                _add_part(element, "Word", f"{line.id}_w{at + 1}", word, read)
    if normalize_text(earlier) != line.text or element.find("{*}TextEquiv") is None:
        _put_first(element, line.text, earlier, fmean([word.confidence or 0 for word in line.words] or [0]))
    _sort_children(element)


def _add_part(parent: Element, kind: str, name: str, own: Boxed, read: ReadPage) -> None:
    element = add(parent, kind, id=read.new_id(name))
    add(element, "Coords", points=listed_points(corners(own.box), ","))
    for number, letter in enumerate(own.characters, 1):
        _add_part(element, "Glyph", f"{name}_g{number}", letter, read)
    add(add(element, "TextEquiv", conf=as_confidence(own.confidence)), "Unicode", own.text)


def _put_first(element: Element, text: str, earlier: str, confidence: float | None = None) -> None:
    """Makes `text` the main reading, under our name. The others follow it, each with its own labels."""
    for reading in element.findall("{*}TextEquiv"):
        if not (text_in(reading, "{*}Unicode") or text_in(reading, "{*}PlainText")):
            element.remove(reading)
    if earlier.strip() and earlier != text and element.find("{*}TextEquiv") is None:  # only its words held it
        add(add(element, "TextEquiv"), "Unicode", earlier)
    others = sorted(element.findall("{*}TextEquiv"), key=order.index)
    own = add(element, "TextEquiv", conf=as_confidence(confidence))
    add(own, "Unicode", text)
    if _version(element) >= _READINGS_SINCE:
        own.set("comments", SOFTWARE)
        for index, reading in enumerate([own, *others] if others else []):
            reading.set("index", str(index))
            element.append(reading)
        return
    for reading in others:
        element.remove(reading)
        remark = f"Before {SOFTWARE}: {text_in(reading, '{*}Unicode')}"
        element.set("comments", "\n".join(filter(None, (element.get("comments"), remark))))


def _sort_children(element: Element) -> None:
    """Puts what was appended where the schema wants it."""
    last = ["TextEquiv", "TextStyle"]
    if markup.name_of(element) == "TextLine":
        last += ["UserDefined", "Labels"]
    for name in last:
        element.extend(element.findall("{*}" + name))


def _update_regions(changed: list[Element], lines: list[Element]) -> None:
    """Gives each region around a changed line its lines' text in reading order, if it has a text of its own."""
    regions: dict[Element, list[str]] = {
        region: [] for line in changed for region in line.iterancestors() if region.find("{*}TextEquiv") is not None
    }
    for line in lines:
        for region in filter(regions.__contains__, line.iterancestors()):
            regions[region].append(layout.text_of(line))
    for region, texts in regions.items():
        _put_first(region, "\n".join(texts), "")
        _sort_children(region)


def _with_moved_tags(custom: str, earlier: str, text: str) -> str:
    """Returns the custom marks for a new text.

    A tag on letters moves with their words, and goes if one of those has changed.
    """
    old, new = (list(re.finditer(r"\S+", each)) for each in (earlier, text))
    kept = markup.unchanged([word[0] for word in old], [word[0] for word in new])
    shifts = {before: new[after].start() - old[before].start() for after, before in kept.items()}

    def moved(tag: re.Match[str]) -> str:
        start = int(tag[1])
        length = re.search(r"\blength: *(\d+)", tag[0])
        end = start + (int(length[1]) if length else 0)
        own = {
            shifts.get(at) for at, word in enumerate(old) if word.start() <= max(end - 1, start) and word.end() > start
        }
        if len(own) != 1 or (shift := own.pop()) is None:
            return ""
        return re.sub(r"(?<=\boffset:) *\d+", str(start + shift), tag[0])

    return custom if earlier == text else _TAG_OF_LETTERS.sub(moved, custom).strip()
