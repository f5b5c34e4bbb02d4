"""Draws the docs' chart from saved results: `python -m benchmarks.chart docs/speed.png RESULTS.json...`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = [  # heading, whether it is a GPU's, table, column
    ("CTC loss, GPU device time", True, "CTC loss, device time and memory", "speed ×"),
    ("CTC loss, CPU", False, "CTC loss, wall time", "speed ×"),
    ("LSTM training, GPU, float16, as CUDA graphs", True, "LSTM training, float16", "graph ×"),
    ("LSTM training, CPU, full lengths", False, "LSTM, float32", "training ×"),
]


def main(picture, *files):
    results = [item for file in files for item in json.loads(Path(file).read_text(encoding="utf-8")).items()]
    figure, panels = plt.subplots(2, 2, figsize=(10, 5.4), layout="constrained")
    for axes, (heading, on_gpu, table, column) in zip(panels.flat, PANELS, strict=True):
        machine, rows = next((name, t[table]) for name, t in results if ("cuDNN" in name) == on_gpu and table in t)
        bars = axes.barh([row["shape"] for row in rows], [row[column] for row in rows], color="#2a7ab0")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(heading, loc="left", fontsize=11)
        axes.set_xlabel(f"torch's time over ours; {machine}", fontsize=8)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
