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
from ctckit.recognizer.recognizer import Decoder, Recognizer
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import replacing

# How much surer the model must be of lines that are turned over, as a factor and in tokens.
_SURER_FACTOR = 1.1
_SURER_TOKENS = 0.5


class _Result(NamedTuple):
    scan: Scan
    page: ReadPage
    readings: list[Reading]  # of its lines


class PageReader(NamedTuple):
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
            self.writer.put(names[index] if names else source.name, self._text(source, index, result, names))

    @property
    def _kind(self) -> LineImages:
        kind = self.recognizer._model.input
        assert isinstance(kind, LineImages)
        return kind

    def _results(self, path: Path) -> Iterator[_Result]:
        for index, result in enumerate(self._read_pages(path)):
            yield result
            if self.writer.plot and index == 0:
                self.writer.plotting.draw_page(result.scan.grey, result.page, self.writer.plot)

    def _read_pages(self, path: Path) -> Iterator[_Result]:
        if opening.is_xml(path):
            yield self._read_page(str(path), *opening.described(path, self.scans))
        elif self.finds_lines or opening.is_pdf(path):
            for number, scan in enumerate(opening.bare(path), 1):
                label = str(path) if scan.file else f"{path}, page {number}"
                yield self._read_bare(label, path.name, scan)
        else:
            yield self._read_page(str(path), *opening.as_one_line(path), is_line=True)

    def _read_bare(self, label: str, name: str, scan: Scan) -> _Result:
        def are_upside_down(outlines: list[Outline]) -> bool:
            return self._are_upside_down(line_normalization.cut_lines(scan.grey, outlines, self._kind.height))

        try:
            page = tesseract.find_lines(scan, name, self._kind.direction, are_upside_down)
        except ValueError as error:  # which must not cost a book its other pages
            self.skipped(label, str(error))
            return _Result(scan, ReadPage(Page(name, None, []), scan, np.ones(2), [], None), [])
        return self._read_page(label, page, scan)

    def _are_upside_down(self, cuts: list[Cut]) -> bool:
        upright, over = (self.recognizer._sureness(own).sum() for own in (cuts, [*map(Cut.turned_over, cuts)]))
        return bool(over > _SURER_FACTOR * upright + _SURER_TOKENS)

    def _read_page(self, label: str, page: Page, scan: Scan, is_line: bool = False) -> _Result:
        lines, size = page.lines, scan.picture.size
        outlines, scale = layout.in_pixels(
            [line.outline for line in lines], page.size, page.is_in_pixels, scan.picture, page.unit
        )
        faults = [line.fault or layout.fault_in_image(own, size) for line, own in zip(lines, outlines, strict=True)]
        self._name_unread(label, page, faults)
        placed = [at for at, fault in enumerate(faults) if not fault]
        if is_line:
            cuts = {0: self._kind.cut(scan.picture)}
        else:
            cut_out = line_normalization.cut_lines(scan.grey, [outlines[at] for at in placed], self._kind.height)
            cuts = {at: self._upright(cut) for at, cut in zip(placed, cut_out, strict=True)}

        wanted = [at for at in placed if not (self.only_empty and lines[at].text)]
        boxed = self.recognizer._read_boxed([cuts[at] for at in wanted], [size] * len(wanted), self.decoder, self.nbest)
        found = dict(zip(wanted, boxed, strict=True))
        read_lines = dict[int, ReadLine]()
        readings = []
        for at in placed:
            if at in found:
                hypotheses, words = found[at]
                read_lines[at] = ReadLine(lines[at], outlines[at], cuts[at].frame, words, True)
                readings.append(Reading.of(hypotheses)._replace(boxes=words))
            else:
                read_lines[at] = ReadLine.left_alone(lines[at], outlines[at], cuts[at].frame)
                readings.append(Reading({"text": lines[at].text, "kept": True}, (), 0))
        read = ReadPage(page, scan, scale, [*map(read_lines.get, range(len(lines)))], self._kind.direction)
        return _Result(scan, read, readings)

    def _upright(self, cut: Cut) -> Cut:
        return cut.turned_over() if cut.is_doubtful and self._are_upside_down([cut]) else cut

    def _name_unread(self, label: str, page: Page, faults: list[str]) -> None:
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

    def _text(self, source: Source, index: int, result: _Result, names: list[Path]) -> str:
        if self.writer.format is Format.JSON:
            whole = {"file": str(source.file), "page": index + 1} | self._as_json(result)
            return json.dumps(whole, ensure_ascii=False) + "\n"
        if not self.writer.format.is_layout:
            return "".join(reading.as_line() for reading in result.readings)

        scan_file, page = result.scan.file, result.page.page
        if names:
            page.image_name = f"{names[index].name}.png"
        if names and self.writer.folder:  # its coordinates need an image to belong to
            scan_file = self.writer.path(names[index], "png")
            with replacing(scan_file) as file:
                result.scan.grey.save(file, "PNG", dpi=result.scan.picture.info.get("dpi"))
        way = _way(self.writer.path(source.name).parent, scan_file) if self.writer.folder and scan_file else None
        if self.writer.format is Format.HOCR:
            return markup.serialized(hocr.document(result.page, way or page.image_name), "<!DOCTYPE html>")
        root = (alto if self.writer.format is Format.ALTO else page_xml).document(result.page)
        if way:
            markup.record_scan(root, way)
        return markup.serialized(root)

    def _as_json(self, result: _Result) -> dict[str, Any]:
        places = []
        for region in result.page.regions:
            cell = region.cell._asdict() if region.cell else {}
            places += [
                {"id": line.id, "region": region.id, **cell, "box": boxes.box_of(line.polygon)} for line in region.lines
            ]
        lines = [own | reading.as_json(self.recognizer) for own, reading in zip(places, result.readings, strict=True)]
        return {"text": "\n".join(line["text"] for line in lines), "lines": lines}


def _way(folder: Path, file: Path) -> str:
    """Returns the path from a folder to a file."""
    if Path(place(folder)).drive != Path(place(file)).drive:
        return place(file)
    return Path(os.path.relpath(file, folder)).as_posix()
