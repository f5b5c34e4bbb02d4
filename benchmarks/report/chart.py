"""Draws the docs' picture from the stored results."""

from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.report import recurrent
from benchmarks.report.layout import Results, on_cpu, on_gpu


class Panel(NamedTuple):
    """One bar chart, with a bar for each shape."""

    heading: str
    results: Results
    column: str


def panels():
    return [
        Panel("CTC loss, GPU device time", on_gpu("loss", "CTC loss, device time and memory"), "speed ×"),
        Panel("CTC loss, CPU", on_cpu("loss", "CTC loss, wall time"), "speed ×"),
        Panel("LSTM training, GPU, float16", recurrent.gpu_models("LSTM", "float16"), "training ×"),
        Panel("LSTM training, CPU, float32", recurrent.cpu_models("LSTM"), "training ×"),
    ]


def draw(path):
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    grid = figure.subplots(2, 2, height_ratios=[2, 3])
    for axes, panel in zip(grid.flat, panels(), strict=True):
        ratios = panel.results.measured(panel.column)
        bars = axes.barh(list(ratios), list(ratios.values()), color="#2a7ab0")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(panel.heading, loc="left", fontsize=11)
        axes.set_xlabel(f"torch's time over ours; {panel.results.machine}", fontsize=8)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
