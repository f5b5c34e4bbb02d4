"""The order in which a page's regions and lines are read, and the places of its tables' cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.pages.markup import Element, name_of


class Cell(NamedTuple):
    """Rows and columns count from 0."""

    table: str
    row: int
    column: int


def index(element: Element) -> int:
    """Returns an element's own index, or the one that Transkribus keeps among its custom marks."""
    custom = re.search(r"readingOrder *\{index: *(\d+)", element.get("custom", ""))
    written = element.get("index", custom[1] if custom else "")
    return int(written) if written.isdecimal() else 0


def of_page_xml(page: Element) -> list[str]:
    def ordered(group: Element) -> Iterator[str]:
        for member in sorted(group.iterchildren("{*}*"), key=index):
            yield from [member.get("regionRef")] if member.get("regionRef") else []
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
    own = [each.get("ID") for each in blocks if each.get("IDNEXT") or name_of(each.getparent()) != "ComposedBlock"]
    later = set(following.values())
    order = dict[str, None]()
    for name in sorted(own, key=later.__contains__):
        while name is not None and name not in order:
            order[name] = None
            name = following.get(name)
    return list(order)


def table_of(region: Element) -> Element | None:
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
        places = _stated_places(cells) or _measured_places([*map(shape, cells)])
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
    polygons = [polygon if len(polygon) else np.zeros((1, 2)) for polygon in polygons]
    columns, rows = (_tracks([(each[:, axis].min(), each[:, axis].max()) for each in polygons]) for axis in (0, 1))
    return list(zip(rows, columns, strict=True))


def _tracks(spans: list[tuple[float, float]]) -> list[int]:
    """Numbers rows or columns. The next begins with a cell that starts near or past the end of the shortest one."""
    numbers = [0] * len(spans)
    number = -1
    limit = -np.inf
    for at, (start, end) in sorted(enumerate(spans), key=lambda pair: pair[1]):
        if start > limit:
            number = number + 1
            limit = np.inf
        numbers[at], limit = number, min(limit, start + 0.8 * (end - start))
    return numbers
