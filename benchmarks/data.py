"""How `ctckit train` grows with its data set: one epoch on rendered lines, and on ten times as many."""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image

from ctckit.recognizer.data.rendering import demo_lines
from ctckit.recognizer.features.inputs import LineImages

SIZES = 4000, 40_000
MEASURED = """
import resource, sys
from ctckit.cli.commands import run
run()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def tables(device):
    yield "Data sets", rows(device)


def write_archive(path, lines, count):
    with tarfile.open(path, "w") as archive:
        for index in range(count):
            for suffix, content in zip((".png", ".gt.txt"), lines[index % len(lines)], strict=True):
                member = tarfile.TarInfo(f"{index}{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def rows(device):
    lines = []
    for line in demo_lines(1000, 0, LineImages(40, True))[0]:
        Image.fromarray(255 - line.columns.T).save(file := io.BytesIO(), "PNG")
        lines.append((file.getvalue(), line.text.encode()))
    for count in (16, *SIZES):  # the first only fills the kernel cache
        with tempfile.TemporaryDirectory() as folder:
            write_archive(archive := Path(folder, "lines.tar"), lines, count)
            options = "--out", os.path.join(folder, "model"), "--epochs", "1", "--device", str(device)
            start = time.perf_counter()
            command = [sys.executable, "-c", MEASURED, "train", archive, *options]
            result = subprocess.run(command, capture_output=True, text=True, check=True)
            seconds = time.perf_counter() - start
            epoch = float(re.search(r"(\d+) s\n", result.stderr)[1])
        if count in SIZES:
            peak = int(result.stdout.split()[-1]) / 1024
            yield {
                "lines": f"{count:,}",
                "s to start and prepare": seconds - epoch,
                "s an epoch": epoch,
                "peak MB": peak,
            }
