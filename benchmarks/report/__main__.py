"""Rewrites the docs' tables and their picture from the files in `benchmarks/results`."""

from benchmarks import report
from benchmarks.report import chart

for page in report.PAGES:
    text = report.with_current_tables(page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
chart.draw(report.ROOT / "docs" / "speed.png")
