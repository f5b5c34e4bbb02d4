"""The committed results: a JSON file in `benchmarks/results` for each benchmark and kind of device.

A file maps each table's title to the machine that it was measured on, and to its rows.
"""

import json
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("results")


class Table(NamedTuple):
    """What one benchmark measured. A column whose name ends in × is the peer's figure over ours.

    A row's first value is its label. Ratios are summed up in two last rows, which are labelled "mean" and "worst".
    """

    machine: str
    rows: list[dict]


def load(benchmark, device, folder=FOLDER):
    """Returns a benchmark's tables by their titles."""
    path = folder / f"{benchmark}-{device}.json"
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {title: Table(**table) for title, table in stored.items()}


def save(benchmark, device, title, table, folder=FOLDER):
    """Replaces one table, and keeps the benchmark's others. Each row gets a line, so that changes are easy to read."""
    entries = []
    for its_title, (machine, rows) in (load(benchmark, device, folder) | {title: table}).items():
        lines = ",\n".join(f"  {_as_json({name: _rounded(value) for name, value in row.items()})}" for row in rows)
        entries.append(f'{_as_json(its_title)}: {{"machine": {_as_json(machine)}, "rows": [\n{lines}\n]}}')
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{benchmark}-{device}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


def figure(value):
    """Writes a number with about three digits, and no zeros at the end of its decimals."""
    if isinstance(value, str):
        return value
    size = abs(value)
    if 0 < size < 0.001:
        return f"{value:.1e}"
    decimals = sum(size < limit for limit in (0.01, 0.1, 10, 100))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def _rounded(value):
    return value if isinstance(value, str) else float(f"{value:.4g}")


def _as_json(value):
    return json.dumps(value, ensure_ascii=False)
