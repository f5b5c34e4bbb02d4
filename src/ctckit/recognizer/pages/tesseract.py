"""Finds the lines of a bare page with Tesseract, whichever way up it was scanned."""

import io
import os
import shutil
import subprocess
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import layout
from ctckit.recognizer.pages.layout import Line, Page, Region
from ctckit.recognizer.pages.opening import Scan

_LONGEST_SECONDS = 600  # on one page
_SAMPLED_LINES = 8


def require() -> str:
    """Returns the path of the program, or raises with how to install it."""
    program = shutil.which("tesseract")
    if program is None:
        raise ValueError(
            "--page needs Tesseract to find the lines: apt install tesseract-ocr, brew install tesseract, "
            "or conda install -c conda-forge tesseract"
        )
    return program


def find_lines(scan: Scan, name: str, direction: str | None, are_upside_down: Callable[[list[Outline]], bool]) -> Page:
    """Returns the page with its lines.

    The outlines are in the scan's own pixels. Only the model can tell which way up their writing is.
    """
    turn = 0
    page = _lines(scan, name, direction, turn=0)
    across, down = _extents(page)
    if down >= across:
        turned = _lines(scan, name, direction, turn=90)
        _, turned_down = _extents(turned)
        if turned_down > across:
            turn = 90
            page = turned
    outlines = [line.outline for line in page.lines]
    outlines.sort(key=lambda outline: np.ptp(outline.polygon, axis=0).max(), reverse=True)  # the longest first
    if outlines and are_upside_down(outlines[:_SAMPLED_LINES]):
        return _lines(scan, name, direction, turn=turn + 180)
    return page


def _extents(page: Page) -> tuple[float, float]:
    """Returns the whole length of the lines that run across the scan, and of those that run down it."""
    sizes = np.array([np.ptp(line.outline.polygon, axis=0) for line in page.lines]).reshape(-1, 2)
    widths, heights = sizes.T
    return widths[widths > 2 * heights].sum(), heights[heights > 2 * widths].sum()


def _lines(scan: Scan, name: str, direction: str | None, turn: int) -> Page:
    """Finds writing that is turned anticlockwise by so many degrees."""
    upright = scan.grey.rotate(-turn, expand=True)
    # Tesseract takes the order of columns from its language alone. In a mirror, the right column comes first in any.
    is_mirrored = direction == "rtl"
    found = _run(ImageOps.mirror(upright) if is_mirrored else upright, images.resolution(scan.picture))

    def in_scan(points: np.ndarray) -> np.ndarray:
        x, y = points.T
        width, height = upright.size
        if is_mirrored:
            x = width - x
        for _ in range(turn // 90):
            x, y = y, width - x
            width, height = height, width
        return np.stack([x, y], 1)

    def line_of(line: Line) -> Line:
        polygon = in_scan(line.outline.polygon)
        text = scan.pdf.text_within(polygon) if scan.pdf else ""
        return Line(line.id, Outline(np.zeros((0, 2)), polygon, turn), text)

    regions = []
    for region in found.regions:
        lines = [line_of(line) for line in region.lines if len(line.outline.polygon)]
        if lines:
            regions.append(Region(region.id, in_scan(region.polygon), lines))
    return Page(name, scan.grey.size, regions)


def _run(image: Image.Image, resolution: np.ndarray | None) -> Page:
    """Returns the layout that Tesseract finds in an upright image."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    command = [require(), "stdin", "stdout", "-c", "tessedit_create_alto=1", "-c", "tessedit_create_txt=0"]
    if resolution is not None:
        command += ["-c", f"user_defined_dpi={resolution.mean():.0f}"]
    environment = {"OMP_THREAD_LIMIT": "1"} | dict(os.environ)  # its threads only slow it down
    try:
        done = subprocess.run(
            command, input=file.getvalue(), capture_output=True, timeout=_LONGEST_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"Tesseract took over {_LONGEST_SECONDS} s on a page") from None
    if done.returncode or not done.stdout:
        complaint = " ".join(done.stderr.decode(errors="replace").split())
        raise ValueError(f"Tesseract failed: {complaint[-200:]}")
    return layout.parse(done.stdout)
