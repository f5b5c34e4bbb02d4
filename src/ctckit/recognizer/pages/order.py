"""The order in which a page's regions and lines are read, and the places of its tables' cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.pages.markup import Element, name_of


class Cell(NamedTuple):
    """A cell's place in the table with that id. Rows and columns count from 0."""

    table: str
    row: int
    column: int


def index(element: Element) -> int:
    """Returns an element's own index, or the one that Transkribus keeps among its custom marks."""
    custom = re.search(r"readingOrder *\{index: *(\d+)", element.get("custom", ""))
    written = element.get("index", custom[1] if custom else "")
    return int(written) if written.isdecimal() else 0


def of_page_xml(page: Element) -> list[str]:
    """Returns the ids in a PAGE file's ReadingOrder, with its groups flattened."""

    def ordered(group: Element) -> Iterator[str]:
        for member in sorted(group.iterchildren("{*}*"), key=index):
            if member.get("regionRef"):
                yield member.get("regionRef")
            yield from ordered(member)

    return [name for group in page.findall("{*}ReadingOrder") for name in ordered(group)]


def of_alto(root: Element) -> list[str]:
    """Returns the ids in the ReadingOrder, or else in the chains of IDNEXT, each where its first block stands."""
    references = root.iterfind("{*}ReadingOrder/*[1]//{*}ElementRef")
    listed = [name for each in references for name in each.get("REF", "").split()]
    if listed:
        return listed
    blocks = list(root.iter("{*}TextBlock", "{*}ComposedBlock", "{*}Illustration", "{*}GraphicalElement"))
    following = {block.get("ID"): block.get("IDNEXT") for block in blocks if block.get("IDNEXT")}
    if not following:
        return []
    # A block inside another goes with that one, unless it is chained itself.
    names = [each.get("ID") for each in blocks if each.get("IDNEXT") or name_of(each.getparent()) != "ComposedBlock"]
    successors = set(following.values())
    order = dict[str, None]()
    for name in sorted(names, key=lambda name: name in successors):  # the chains' heads come first
        while name is not None and name not in order:
            order[name] = None
            name = following.get(name)
    return list(order)


def table_of(region: Element) -> Element | None:
    """Returns the table of which a region is a cell, if it is one."""
    parent = region.getparent()
    is_table = name_of(parent) == "TableRegion" or parent.get("TYPE", "").lower() == "table"
    return parent if is_table else None


def row_by_row(
    regions: Sequence[Element], key: str, shape: Callable[[Element], np.ndarray]
) -> dict[Element, Cell | None]:
    """Returns the regions in their order, but with each table's cells together, where the first of them stood."""
    groups: dict[Element, list[Element]] = {}
    for region in regions:
        table = table_of(region)
        groups.setdefault(region if table is None else table, []).append(region)
    ordered: dict[Element, Cell | None] = {}
    for group, members in groups.items():
        if group in members:
            ordered[group] = None
        cells = [member for member in members if member is not group]
        places = _stated_places(cells) or _measured_places([shape(cell) for cell in cells])
        for (row, column), cell in sorted(zip(places, cells, strict=True), key=lambda pair: pair[0]):
            ordered[cell] = Cell(group.get(key, ""), row, column)
    return ordered


def _stated_places(cells: list[Element]) -> list[tuple[int, int]]:
    """Returns each cell's row and column as PAGE's roles or Transkribus's cells give them, if every cell has one."""
    places = []
    for cell in cells:
        role = cell.find("{*}Roles/{*}TableCellRole")
        row = cell.get("row", "") if role is None else role.get("rowIndex", "")
        column = cell.get("col", "") if role is None else role.get("columnIndex", "")
        if not (row.isdecimal() and column.isdecimal()):
            return []
        places.append((int(row), int(column)))
    return places


def _measured_places(polygons: list[np.ndarray]) -> list[tuple[int, int]]:
    """Returns each cell's row and column, by where it lies on the page."""
    x_spans = []
    y_spans = []
    for polygon in polygons:
        x, y = polygon.T if len(polygon) else np.zeros((2, 1))
        x_spans.append((x.min(), x.max()))
        y_spans.append((y.min(), y.max()))
    return list(zip(_tracks(y_spans), _tracks(x_spans), strict=True))


def _tracks(spans: list[tuple[float, float]]) -> list[int]:
    """Numbers rows or columns. The next begins with a cell that starts near or past the end of the shortest one."""
    numbers = [0] * len(spans)
    number = -1
    limit = -np.inf
    for at, (start, end) in sorted(enumerate(spans), key=lambda pair: pair[1]):
        if start > limit:
            number += 1
            limit = np.inf
        numbers[at] = number
        limit = min(limit, start + 0.8 * (end - start))
    return numbers
