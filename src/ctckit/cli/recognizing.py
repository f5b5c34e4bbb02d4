"""How `ctckit recognize` goes through its files: lines and recordings in batches, and pages one by one."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from ctckit.cli import progress
from ctckit.cli.inputs import Source
from ctckit.cli.options import Format
from ctckit.cli.output import Reading, Writer
from ctckit.cli.pages import PageReader
from ctckit.recognizer.data.preparing import reason
from ctckit.recognizer.features import images
from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.pages import opening, tesseract
from ctckit.recognizer.readings import Decoder, read_boxed
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.training.cluster import Cluster

Outcome = Reading | str  # a string says why the file cannot be read
_IMAGES_AT_ONCE = 256


def count_bare_pages(sources: list[Source], form: Format, finds_lines: bool) -> dict[Path, int]:
    """Counts the numbered results of each file whose lines Tesseract must find, and checks that Tesseract is there."""
    files = [source.file for source in sources if _is_bare_page(source.file, finds_lines)]
    if files:
        tesseract.require()
    if form is Format.PDF:  # all of a file's pages go into one result
        return {}
    return {file: opening.numbered_pages(file) for file in files}


def _is_bare_page(file: Path, finds_lines: bool) -> bool:
    """Says whether the file holds pages whose lines are not marked."""
    return not opening.is_xml(file) and (finds_lines or opening.is_pdf(file))


class FileReader(NamedTuple):
    """Reads files in order, and writes their results. The processes share out lines and recordings, but not pages."""

    recognizer: Recognizer
    decoder: Decoder | None
    nbest: int
    page_reader: PageReader
    writer: Writer
    skipped: progress.Skipped
    cluster: Cluster

    def read(self, sources: list[Source]) -> None:
        for are_pages, group in itertools.groupby(sources, self._is_page):
            if not are_pages:
                self._read_together(list(group))
            elif self.cluster.is_first:
                self._read_pages(list(group))

    def _is_page(self, source: Source) -> bool:
        if self.recognizer.sample_rate:
            return False
        has_layout = self.writer.format.is_layout or opening.is_xml(source.file)
        return _is_bare_page(source.file, self.page_reader.finds_lines) or has_layout

    def _read_pages(self, sources: list[Source]) -> None:
        for source in sources:
            try:
                self._refuse_folder(source.file)
                self.page_reader.read(source)
            except (ValueError, FileNotFoundError) as error:
                self._skip(source, reason(error))

    def _read_together(self, sources: list[Source]) -> None:
        """Reads this process's share of the lines or recordings. The first process writes everyone's results."""
        cluster = self.cluster
        share = [source.file for source in sources[cluster.rank :: cluster.size]]
        if self.recognizer.sample_rate:
            outcomes = self._read_recordings(share)
            at_once = 1
        else:
            outcomes = self._read_lines(share)
            at_once = _IMAGES_AT_ONCE
        with contextlib.closing(outcomes):
            for source, outcome in zip(sources, _gathered(outcomes, len(sources), at_once, cluster), strict=True):
                if isinstance(outcome, str):
                    self._skip(source, outcome)
                elif cluster.is_first:
                    self.writer.write(self.recognizer, source, outcome)

    def _read_recordings(self, paths: list[Path]) -> Generator[Outcome, None, None]:
        clips = [self.writer.clip(path) for path in paths if not path.is_dir()]
        with self.recognizer._hearing(clips, self.decoder, self.nbest) as hearing:
            for path in paths:
                try:
                    self._refuse_folder(path)
                    with progress.bar(path.name) as update:
                        heard = hearing.next(update)
                    reading = Reading.of(heard.hypotheses, heard.frames)
                    if self.writer.format.is_subtitles:
                        reading = reading.by_letters(heard, self.recognizer)
                    yield reading
                except (ValueError, OSError) as error:
                    yield reason(error)

    def _read_lines(self, paths: list[Path]) -> Generator[Outcome, None, None]:
        for first in range(0, len(paths), _IMAGES_AT_ONCE):
            yield from self._read_some_lines(paths[first : first + _IMAGES_AT_ONCE])

    def _read_some_lines(self, paths: list[Path]) -> list[Outcome]:
        kind = self.recognizer._model.input
        assert isinstance(kind, LineImages)
        outcomes: dict[int, Outcome] = {}
        cuts = {}
        sizes = []
        for index, path in enumerate(paths):
            try:
                self._refuse_folder(path)
                image = images.open_line(path)
                cuts[index] = kind.cut(image)
                sizes.append(image.size)
            except (ValueError, OSError) as error:
                outcomes[index] = reason(error)
        if cuts and self.writer.format is Format.JSON:
            boxed = read_boxed(self.recognizer._model, list(cuts.values()), sizes, self.decoder, self.nbest)
            for index, (hypotheses, boxes) in zip(cuts, boxed, strict=True):
                outcomes[index] = Reading.of(hypotheses, boxes=boxes)
        elif cuts:
            rows = [kind.features(cut) for cut in cuts.values()]
            readings = self.recognizer._read_several(rows, self.decoder, self.nbest)
            for index, hypotheses in zip(cuts, readings, strict=True):
                outcomes[index] = Reading.of(hypotheses)
        return [outcomes[index] for index in range(len(paths))]

    def _refuse_folder(self, path: Path) -> None:
        """Raises ValueError for a folder, which is among the files only if it holds nothing to read."""
        if path.is_dir():
            raise ValueError(f"the folder holds no {self.recognizer._model.input.noun}s")

    def _skip(self, source: Source, why: str) -> None:
        self.skipped(str(source.file), why)
        if self.cluster.is_first:
            self.writer.write_failure(source, why)


def _gathered(outcomes: Iterator[Outcome], count: int, at_once: int, cluster: Cluster) -> Iterator[Outcome]:
    """Yields the `count` outcomes of all processes, which took the files in turn. Each hands in `at_once` at a time."""
    round_size = at_once * cluster.size
    for first in range(0, count, round_size):
        shares = cluster.gather(list(itertools.islice(outcomes, at_once)))
        for index in range(min(round_size, count - first)):
            turn, rank = divmod(index, cluster.size)
            yield shares[rank][turn]
