"""What `ctckit recognize` does with a page."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctckit.cli import progress
from ctckit.cli.inputs import Source
from ctckit.cli.options import Format
from ctckit.cli.output import Reading, Writer
from ctckit.recognizer.features import line_normalization
from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.features.line_normalization import Cut
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import alto, boxes, hocr, layout, markup, opening, page_xml, tesseract
from ctckit.recognizer.pages.layout import Page
from ctckit.recognizer.pages.opening import Scan
from ctckit.recognizer.pages.results import ReadLine, ReadPage
from ctckit.recognizer.pages.scans import Scans, place
from ctckit.recognizer.readings import Decoder, read_boxed, sureness
from ctckit.recognizer.recognizer import Recognizer
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import replacing

# How much surer the model must be of lines that are turned over, as a factor and in tokens.
_SURER_FACTOR = 1.1
_SURER_TOKENS = 0.5


class _Result(NamedTuple):
    """A page that has been read."""

    scan: Scan
    page: ReadPage
    readings: list[Reading]  # of its lines


class PageReader(NamedTuple):
    """Reads the pages of PAGE XML and ALTO files, of PDFs and of scans, and writes their results."""

    recognizer: Recognizer
    decoder: Decoder | None
    nbest: int
    finds_lines: bool
    only_empty: bool
    scans: Scans
    writer: Writer
    skipped: progress.Skipped

    def read(self, source: Source) -> None:
        """Writes each page as soon as it is read, or a PDF once it is whole."""
        if self.writer.format is Format.PDF:
            self._write_pdf(source)
            return
        names = self.writer.page_names(source)
        for index, result in enumerate(self._results(source.file)):
            page_name = names[index] if names else None
            self.writer.put(page_name or source.name, self._formatted(source, index, result, page_name))

    @property
    def _kind(self) -> LineImages:
        kind = self.recognizer._model.input
        assert isinstance(kind, LineImages)
        return kind

    def _results(self, path: Path) -> Iterator[_Result]:
        """Yields the file's pages as they are read, and plots the first."""
        for index, result in enumerate(self._read_pages(path)):
            yield result
            if self.writer.plot and index == 0:
                self.writer.plotting.draw_page(result.scan.grey, result.page, self.writer.plot)

    def _read_pages(self, path: Path) -> Iterator[_Result]:
        if opening.is_xml(path):
            page, scan = opening.described(path, self.scans)
            yield self._read_page(str(path), page, scan)
        elif self.finds_lines or opening.is_pdf(path):
            for number, scan in enumerate(opening.bare(path), 1):
                label = str(path) if scan.file else f"{path}, page {number}"
                yield self._read_bare(label, path.name, scan)
        else:
            page, scan = opening.as_one_line(path)
            yield self._read_page(str(path), page, scan, is_line=True)

    def _read_bare(self, label: str, name: str, scan: Scan) -> _Result:
        """Reads a scan whose lines Tesseract must first find. `label` names it in messages."""

        def are_upside_down(outlines: list[Outline]) -> bool:
            return self._are_upside_down(line_normalization.cut_lines(scan.grey, outlines, self._kind.height))

        try:
            page = tesseract.find_lines(scan, name, self._kind.direction, are_upside_down)
        except ValueError as error:  # which must not cost a book its other pages
            self.skipped(label, str(error))
            empty = ReadPage(Page(name, None, []), scan, scale=np.ones(2), lines=[], direction=None)
            return _Result(scan, empty, readings=[])
        return self._read_page(label, page, scan)

    def _are_upside_down(self, cuts: list[Cut]) -> bool:
        as_they_are = sureness(self.recognizer._model, cuts).sum()
        turned_over = sureness(self.recognizer._model, [cut.turned_over() for cut in cuts]).sum()
        return bool(turned_over > _SURER_FACTOR * as_they_are + _SURER_TOKENS)

    def _read_page(self, label: str, page: Page, scan: Scan, is_line: bool = False) -> _Result:
        """Reads those of the page's lines that lie on the scan. With `is_line`, the whole scan is its one line."""
        lines = page.lines
        size = scan.picture.size
        outlines, scale = layout.in_pixels(
            [line.outline for line in lines], page.size, page.is_in_pixels, scan.picture, page.unit
        )
        faults = []
        for line, outline in zip(lines, outlines, strict=True):
            faults.append(line.fault or layout.fault_in_image(outline, size))
        self._name_unread(label, page, faults)
        placed = [at for at, fault in enumerate(faults) if not fault]
        if is_line:
            cuts = {0: self._kind.cut(scan.picture)}
        else:
            cut_out = line_normalization.cut_lines(scan.grey, [outlines[at] for at in placed], self._kind.height)
            cuts = {at: self._upright(cut) for at, cut in zip(placed, cut_out, strict=True)}

        wanted = [at for at in placed if not (self.only_empty and lines[at].text)]
        wanted_cuts = [cuts[at] for at in wanted]
        boxed = read_boxed(self.recognizer._model, wanted_cuts, [size] * len(wanted), self.decoder, self.nbest)
        boxed_by_line = dict(zip(wanted, boxed, strict=True))
        read_lines: list[ReadLine | None] = [None] * len(lines)
        readings = []
        for at in placed:
            if at in boxed_by_line:
                hypotheses, words = boxed_by_line[at]
                read_lines[at] = ReadLine(lines[at], outlines[at], cuts[at].frame, words, is_read=True)
                readings.append(Reading.of(hypotheses, boxes=words))
            else:
                read_lines[at] = ReadLine.left_alone(lines[at], outlines[at], cuts[at].frame)
                readings.append(Reading({"text": lines[at].text, "kept": True}, words=(), frames=0))
        return _Result(scan, ReadPage(page, scan, scale, read_lines, self._kind.direction), readings)

    def _upright(self, cut: Cut) -> Cut:
        if cut.is_doubtful and self._are_upside_down([cut]):
            return cut.turned_over()
        return cut

    def _name_unread(self, label: str, page: Page, faults: list[str]) -> None:
        """Reports a page or a region with no lines, and each line that has a fault."""
        if not faults:
            self.skipped(label, "it marks no line" if page.format else "no line was found on it")
            return
        for line, fault in zip(page.lines, faults, strict=True):
            if fault:
                self.skipped(f"{label}, text line {line.name}", fault)
        for region in page.regions:
            if not region.lines:
                self.skipped(f"{label}, region {region.id}", "it has no lines")

    def _write_pdf(self, source: Source) -> None:
        with needs_extra("pdf", "--format pdf"):
            from ctckit.recognizer.pages import pdf
        with pdf.searchable(source.file) as document, progress.bar(source.file.name) as update:
            count = opening.numbered_pages(source.file) or 1
            for index, result in enumerate(self._results(source.file)):
                document.add(index, result.scan, result.page)
                update((index + 1) / count)
            if self.writer.folder is None:
                document.save(sys.stdout.buffer)
                return
            with replacing(self.writer.path(source.name)) as file:
                document.save(file)

    def _formatted(self, source: Source, index: int, result: _Result, page_name: Path | None) -> str:
        """Returns a page in the chosen format. It has a `page_name` if it is one of a file's numbered pages."""
        if self.writer.format is Format.JSON:
            whole = {"file": str(source.file), "page": index + 1} | self._as_json(result)
            return json.dumps(whole, ensure_ascii=False) + "\n"
        if self.writer.format.is_layout:
            return self._as_markup(source, result, page_name)
        return "".join(reading.as_line() for reading in result.readings)

    def _as_markup(self, source: Source, result: _Result, page_name: Path | None) -> str:
        """Returns a page as ALTO, PAGE XML or hOCR. A numbered page's scan is saved too, as the coordinates need it."""
        page = result.page.page
        scan_file = result.scan.file
        if page_name:
            page.image_name = f"{page_name.name}.png"
        if page_name and self.writer.folder:
            scan_file = self.writer.path(page_name, "png")
            with replacing(scan_file) as file:
                result.scan.grey.save(file, "PNG", dpi=result.scan.picture.info.get("dpi"))
        path_to_scan = None
        if self.writer.folder and scan_file:
            path_to_scan = _path_from(self.writer.path(source.name).parent, scan_file)

        if self.writer.format is Format.HOCR:
            return markup.serialized(hocr.document(result.page, path_to_scan or page.image_name), "<!DOCTYPE html>")
        document = alto.document if self.writer.format is Format.ALTO else page_xml.document
        root = document(result.page)
        if path_to_scan:
            markup.record_scan(root, path_to_scan)
        return markup.serialized(root)

    def _as_json(self, result: _Result) -> dict[str, Any]:
        lines: list[dict[str, Any]] = []
        for region in result.page.regions:
            cell = region.cell._asdict() if region.cell else {}
            for line in region.lines:
                lines.append({"id": line.id, "region": region.id, **cell, "box": boxes.box_of(line.polygon)})
        for fields, reading in zip(lines, result.readings, strict=True):
            fields.update(reading.as_json(self.recognizer))
        return {"text": "\n".join(fields["text"] for fields in lines), "lines": lines}


def _path_from(folder: Path, file: Path) -> str:
    """Returns the path from a folder to a file, which is absolute if they are on different drives."""
    if Path(place(folder)).drive != Path(place(file)).drive:
        return place(file)
    return Path(os.path.relpath(file, folder)).as_posix()
