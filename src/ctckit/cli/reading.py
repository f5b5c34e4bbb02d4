"""`ctckit evaluate`, `ctckit recognize` and `ctckit tune`."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import ctckit
from ctckit.cli.options import (
    Beam,
    Channel,
    CueLines,
    CueWords,
    Data,
    Device,
    Format,
    Greedy,
    Hotwords,
    HotwordsFile,
    HotwordWeight,
    Images,
    Language,
    LexiconFile,
    LineWidth,
    Lm,
    LmWeight,
    Model,
    OutputFormat,
    Overwrite,
    Plot,
    Root,
    Split,
    Strict,
    Track,
    WordBonus,
    Workers,
)
from ctckit.cli.searching import Search
from ctckit.cli.status import USER_ERROR

if TYPE_CHECKING:
    from ctckit.cli.inputs import Source
    from ctckit.cli.output import Reading, Writer
    from ctckit.cli.pages import PageReader
    from ctckit.recognizer.recognizer import Decoder, Recognizer
    from ctckit.recognizer.training.cluster import Cluster

_IMAGES_AT_ONCE = 256


def evaluate(
    model: Model,
    data: Data,
    split: Split = None,
    as_json: Annotated[bool, Option("--json", help="Print the rates, as fractions, and their counts.")] = False,
    listed: Annotated[
        int, Option("--list", min=0, max=10_000, metavar="N", help="List this many confusions and worst lines.")
    ] = 5,
    loose: Annotated[bool, Option("--loose", help="Pass over letter case and punctuation.")] = False,
    lm: Lm = None,
    beam: Beam = None,
    hotwords: Hotwords = None,
    lm_weight: LmWeight = None,
    word_bonus: WordBonus = None,
    hotwords_file: HotwordsFile = None,
    hotword_weight: HotwordWeight = None,
    lexicon: LexiconFile = None,
    nbest: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Count the best of so many readings.")] = 1,
    greedy: Greedy = False,
    language: Language = None,
    workers: Workers = None,
    device: Device = None,
    strict: Strict = False,
    root: Root = None,
    images: Images = None,
) -> None:
    """Print a model's error rates, its commonest confusions and its worst lines."""
    from ctckit.cli import output, progress
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.training import evaluation

    with progress.processes(device) as cluster:
        recognizer = Recognizer.load(model, cluster.device, language=language)
        skipped = progress.Skipped()
        search = Search(
            lm, beam, hotwords, hotwords_file, hotword_weight, lexicon, lm_weight, word_bonus, nbest, greedy
        )
        decoder = search.decoder(recognizer, model)
        lines = progress.read(
            data, split, [recognizer._model.input], skipped, workers, (cluster.rank, cluster.size), root, images
        )
        with progress.bar("reading") as update:
            tally = evaluation.evaluate(recognizer, lines, cluster, decoder, listed, loose, update, nbest)
        skips = sum(cluster.gather(skipped.count))
    if not tally.lines:
        raise ValueError(f"none of the lines in {data} can be used")
    if cluster.is_first and as_json:
        confusions = [{"reference": a, "hypothesis": b, "count": count} for a, b, count in tally.commonest()]
        more = {"confusions": confusions, "worst": [line._asdict() for line in tally.worst]}
        print(json.dumps(dataclasses.asdict(tally.rates) | {"lines": tally.lines, "skipped": skips} | more))
    elif cluster.is_first:
        print(output.report(tally, skips))
    raise typer.Exit(USER_ERROR if strict and skips else 0)


def recognize(
    model: Model,
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Line images, PAGE XML, ALTO, PDFs, recordings, or folders of them."),
    ],
    output_format: OutputFormat = Format.TXT,
    out_dir: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write a file there for each, and print none.")
    ] = None,
    lm: Lm = None,
    beam: Beam = None,
    hotwords: Hotwords = None,
    lm_weight: LmWeight = None,
    word_bonus: WordBonus = None,
    hotwords_file: HotwordsFile = None,
    hotword_weight: HotwordWeight = None,
    lexicon: LexiconFile = None,
    nbest: Annotated[
        int, Option(min=1, max=10_000, metavar="N", help="Give so many readings: in txt with tabs between.")
    ] = 1,
    greedy: Greedy = False,
    language: Language = None,
    plot: Plot = None,
    device: Device = None,
    overwrite: Overwrite = False,
    page: Annotated[
        bool, Option("--page", help="Images are pages, in which, as in a PDF, Tesseract finds the lines.")
    ] = False,
    channel: Channel = None,
    track: Track = None,
    line_width: LineWidth = None,
    cue_lines: CueLines = None,
    cue_words: CueWords = None,
    images: Images = None,
    only_empty: Annotated[
        bool, Option("--only-empty", help="Of a page's lines, read only those that have no text yet.")
    ] = False,
) -> None:
    """Print the text of each line, page or recording, in order."""
    if nbest > 1 and output_format not in (Format.TXT, Format.JSON):
        raise ValueError(f"--format {output_format} holds one reading; use txt or json with --nbest")
    from ctckit.cli import inputs, output, pages, progress
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.output.cues import Limits
    from ctckit.recognizer.pages import opening, tesseract
    from ctckit.recognizer.pages.scans import Scans

    with progress.processes(device) as cluster:
        recognizer = Recognizer.load(model, cluster.device, language=language)
        for option, is_given in (("--page", page), ("--only-empty", only_empty), ("--images", images)):
            if is_given and recognizer.sample_rate:
                raise ValueError(f"{option} is for images, but {model} reads speech")
        scans = Scans(images)
        skipped = progress.Skipped(cluster.is_first)
        finder = inputs.Finder(recognizer._model.input, page, output_format, out_dir, scans, skipped, cluster.is_first)
        sources = finder.sources(files)

        def is_bare_page(file: Path) -> bool:
            return not (recognizer.sample_rate or opening.is_xml(file)) and (page or opening.is_pdf(file))

        def is_page(source: inputs.Source) -> bool:
            has_layout = output_format.is_layout or opening.is_xml(source.file)
            return is_bare_page(source.file) or (has_layout and not recognizer.sample_rate)

        bare = [source.file for source in sources if is_bare_page(source.file)]
        if bare:
            tesseract.require()
        numbered = {file: opening.numbered_pages(file) for file in bare if output_format is not Format.PDF}
        limits = Limits.chosen(line_width, cue_lines, cue_words)
        writer = output.Writer(
            sources, output_format, out_dir, plot, numbered, limits=limits, channel=channel, track=track
        )
        writer.check_model(recognizer)
        cluster.on_first(lambda: writer.check_destinations(overwrite))
        search = Search(
            lm, beam, hotwords, hotwords_file, hotword_weight, lexicon, lm_weight, word_bonus, nbest, greedy
        )
        decoder = search.decoder(recognizer, model)
        page_reader = pages.PageReader(recognizer, decoder, nbest, page, only_empty, scans, writer, skipped)

        for are_pages, group in itertools.groupby(sources, is_page):
            if are_pages:
                _read_pages(page_reader, list(group) if cluster.is_first else [])
                continue
            members = list(group)
            paths = [source.file for source in members]
            read = _read_recordings if recognizer.sample_rate else _read_lines
            own = read(recognizer, paths[cluster.rank :: cluster.size], decoder, nbest, writer)
            with contextlib.closing(own):
                at_once = 1 if recognizer.sample_rate else _IMAGES_AT_ONCE
                for source, reading in zip(members, _everyones(own, len(paths), at_once, cluster), strict=True):
                    if isinstance(reading, str):
                        skipped(str(source.file), reading)
                    if cluster.is_first:
                        writer.write(recognizer, source, reading)
        if skipped.count > 1 and cluster.is_first:
            progress.say(f"{skipped.count} skipped in all")
    raise typer.Exit(USER_ERROR if skipped.count else 0)


def _read_pages(reader: "PageReader", sources: "list[Source]") -> None:
    from ctckit.recognizer.data.preparing import reason

    for source in sources:
        try:
            _refuse_folder(source.file, reader.recognizer)
            reader.read(source)
        except (ValueError, FileNotFoundError) as error:
            reader.skipped(str(source.file), reason(error))
            reader.writer.write(reader.recognizer, source, reason(error))


def _refuse_folder(path: Path, recognizer: "Recognizer") -> None:
    if path.is_dir():
        raise ValueError(f"the folder holds no {recognizer._model.input.noun}s")


def _everyones(
    own: "Iterator[Reading | str]", count: int, at_once: int, cluster: "Cluster"
) -> "Iterator[Reading | str]":
    """Yields the readings of all processes, which took the files in turn."""
    for first in range(0, count, at_once * cluster.size):
        shares = cluster.gather(list(itertools.islice(own, at_once)))
        for index in range(min(at_once * cluster.size, count - first)):
            yield shares[index % cluster.size][index // cluster.size]


def _read_recordings(
    recognizer: "Recognizer", paths: list[Path], decoder: "Decoder | None", nbest: int, writer: "Writer"
) -> "Generator[Reading | str, None, None]":
    """Yields each recording's reading. A string says why a file cannot be read."""
    from ctckit.cli import output, progress
    from ctckit.recognizer.data.preparing import reason

    with recognizer._hearing([writer.clip(path) for path in paths if not path.is_dir()], decoder, nbest) as hearing:
        for path in paths:
            try:
                _refuse_folder(path, recognizer)
                with progress.bar(path.name) as update:
                    heard = hearing.next(update)
                reading = output.Reading.of(heard.hypotheses, heard.frames)
                yield reading.by_letters(heard, recognizer) if writer.format.is_subtitles else reading
            except (ValueError, OSError) as error:
                yield reason(error)


def _read_lines(
    recognizer: "Recognizer", paths: list[Path], decoder: "Decoder | None", nbest: int, writer: "Writer"
) -> "Generator[Reading | str, None, None]":
    """Yields each line's reading. A string says why a file cannot be read."""
    for first in range(0, len(paths), _IMAGES_AT_ONCE):
        yield from _read_some_lines(recognizer, paths[first : first + _IMAGES_AT_ONCE], decoder, nbest, writer.format)


def _read_some_lines(
    recognizer: "Recognizer", paths: list[Path], decoder: "Decoder | None", nbest: int, form: Format
) -> "list[Reading | str]":
    from ctckit.cli import output
    from ctckit.recognizer.data.preparing import reason
    from ctckit.recognizer.features import images
    from ctckit.recognizer.features.inputs import LineImages

    results: dict[int, Reading | str] = {}
    kind = recognizer._model.input
    cuts = {}
    sizes = []
    assert isinstance(kind, LineImages)
    for index, path in enumerate(paths):
        try:
            _refuse_folder(path, recognizer)
            image = images.open_line(path)
            cuts[index] = kind.cut(image)
            sizes.append(image.size)
        except (ValueError, OSError) as error:
            results[index] = reason(error)
    if cuts and form is Format.JSON:
        boxed = recognizer._read_boxed([*cuts.values()], sizes, decoder, nbest)
        for index, (found, boxes) in zip(cuts, boxed, strict=True):
            results[index] = output.Reading.of(found)._replace(boxes=boxes)
    elif cuts:
        readings = recognizer._read_several(list(map(kind.features, cuts.values())), decoder, nbest)
        results.update(zip(cuts, map(output.Reading.of, readings), strict=True))
    return [results[index] for index in range(len(paths))]


def tune(
    model: Model,
    data: Data,
    lm: Lm = None,
    split: Split = None,
    beam: Beam = None,
    hotwords: Hotwords = None,
    hotwords_file: HotwordsFile = None,
    hotword_weight: HotwordWeight = None,
    lexicon: LexiconFile = None,
    language: Language = None,
    workers: Workers = None,
    device: Device = None,
    root: Root = None,
    images: Images = None,
) -> None:
    """Print the --lm-weight and --word-bonus with the fewest errors on DATA, which neither model should have seen."""
    import torch

    from ctckit.cli import progress
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.training import evaluation

    recognizer = Recognizer.load(model, device, language=language)
    decoder = Search(lm, beam, hotwords, hotwords_file, hotword_weight, lexicon).decoder(recognizer, model)
    if decoder is None or decoder.lm is None:
        raise ValueError(f"{model} carries no language model; pass one with --lm")
    lines = progress.read(data, split, [recognizer._model.input], progress.Skipped(), workers, root=root, images=images)
    with progress.bar("reading") as update:
        scores, texts = evaluation.scores_and_texts(recognizer, lines, update)
    inputs: Any
    if isinstance(decoder, ctckit.BeamDecoder):
        inputs, vocabulary = scores, recognizer.vocabulary
        greedy = [vocabulary.decode(ctckit.greedy_decode(each, blank=vocabulary.blank).ids) for each in scores]
    else:
        inputs = [torch.from_numpy(each).to(recognizer.device) for each in scores]
        greedy = [best.text for (best,) in recognizer.decoder().decode(inputs)]
    tuned = decoder.tune(inputs, texts)
    print(f"--lm-weight {tuned.lm_weight:g} --word-bonus {tuned.word_bonus:g}")
    before, after = ([found[0].text for found in each.decode(inputs)] for each in (decoder, tuned))
    compared = decoder._scoring.comparison_with(texts)
    for name, read in (("greedy", greedy), ("before", before), ("tuned", after)):
        rates = ctckit.error_rates(map(compared, texts), map(compared, read))
        print(f"{name + ':':<8}{progress.rates(rates)}")
