"""The docs' tables are those of the committed results. Nothing is timed here."""

import pytest

from benchmarks import report, stored
from benchmarks.__main__ import summaries
from benchmarks.report import layout


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_are_current(page):
    text = page.read_text("utf-8")
    assert text.count("<!-- table: ") == text.count("<!-- end -->") > 0
    assert text == report.with_current_tables(text), "run python -m benchmarks.report"


def test_an_edited_table_would_be_noticed():
    text = "<!-- table: losses.ctc_times -->\n| long | 1000× |\n<!-- end -->"
    assert "1000×" not in report.with_current_tables(text)


def test_results_go_from_rows_through_a_file_to_markdown(tmp_path, monkeypatch):
    rows = [{"shape": "a", "µs": 1500.0, "speed ×": 2.0}, {"shape": "b", "µs": 25.04, "speed ×": 8.0}]
    stored.save("toy", "cpu", "first", stored.Table("one core, torch 2", rows + summaries(rows)), tmp_path)
    stored.save("toy", "cpu", "second", stored.Table("another", rows), tmp_path)
    tables = stored.load("toy", "cpu", tmp_path)
    monkeypatch.setattr(stored, "load", lambda benchmark, device: tables)

    results = layout.on_cpu("toy", "first")
    assert results.worst("speed ×") == 2
    text = layout.table("shape", ("ms", results.column("µs", divisor=1000)), ("ratio", results.column("speed ×")))
    assert text.splitlines() == [
        "| shape | ms | ratio |",
        "|---|---|---|",
        "| a | 1.5 | 2× |",
        "| b | 0.025 | 8× |",
        "| mean |  | **4×** |",
        "",
        "*Measured on: one core.*",
    ]
