"""`ctckit evaluate`, `ctckit recognize` and `ctckit tune`."""

from pathlib import Path
from typing import Annotated, Any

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
    from ctckit.cli.data_sets import DataReader
    from ctckit.recognizer.recognizer import Recognizer, pick_device
    from ctckit.recognizer.training import evaluation
    from ctckit.recognizer.training.cluster import joined

    with joined(pick_device(device)) as cluster:
        recognizer = Recognizer.load(model, cluster.device, language=language)
        search = Search(
            lm, beam, hotwords, hotwords_file, hotword_weight, lexicon, lm_weight, word_bonus, nbest, greedy
        )
        decoder = search.decoder(recognizer, model)
        reader = DataReader(progress.Skipped(), workers, root, images)
        lines = reader.read(data, split, [recognizer._model.input], share=(cluster.rank, cluster.size))
        with progress.bar("reading") as update:
            tally = evaluation.evaluate(
                recognizer, lines, cluster, decoder, listed=listed, loosely=loose, listener=update, nbest=nbest
            )
        skipped = sum(cluster.gather(reader.skipped.count))
    if not tally.lines:
        raise ValueError(f"none of the lines in {data} can be used")
    if cluster.is_first:
        print(output.json_report(tally, skipped) if as_json else output.report(tally, skipped))
    raise typer.Exit(USER_ERROR if strict and skipped else 0)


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
    from ctckit.cli import inputs, output, pages, progress, recognizing
    from ctckit.recognizer.output.cues import Limits
    from ctckit.recognizer.pages.scans import Scans
    from ctckit.recognizer.recognizer import Recognizer, pick_device
    from ctckit.recognizer.training.cluster import joined

    with joined(pick_device(device)) as cluster:
        recognizer = Recognizer.load(model, cluster.device, language=language)
        for option, is_given in (("--page", page), ("--only-empty", only_empty), ("--images", images)):
            if is_given and recognizer.sample_rate:
                raise ValueError(f"{option} is for images, but {model} reads speech")
        scans = Scans(images)
        skipped = progress.Skipped(aloud=cluster.is_first)
        finder = inputs.Finder(
            kind=recognizer._model.input,
            finds_lines=page,
            output_format=output_format,
            out_dir=out_dir,
            scans=scans,
            skipped=skipped,
            aloud=cluster.is_first,
        )
        sources = finder.sources(files)

        page_counts = {}
        if not recognizer.sample_rate:
            page_counts = recognizing.count_bare_pages(sources, output_format, finds_lines=page)
        limits = Limits.chosen(line_width, cue_lines, cue_words)
        writer = output.Writer(
            sources, output_format, out_dir, plot, page_counts, limits=limits, channel=channel, track=track
        )
        writer.check_model(recognizer)
        cluster.on_first(lambda: writer.check_destinations(overwrite))

        search = Search(
            lm, beam, hotwords, hotwords_file, hotword_weight, lexicon, lm_weight, word_bonus, nbest, greedy
        )
        decoder = search.decoder(recognizer, model)
        page_reader = pages.PageReader(
            recognizer,
            decoder,
            nbest,
            finds_lines=page,
            only_empty=only_empty,
            scans=scans,
            writer=writer,
            skipped=skipped,
        )
        recognizing.FileReader(recognizer, decoder, nbest, page_reader, writer, skipped, cluster).read(sources)
        if skipped.count > 1 and cluster.is_first:
            progress.say(f"{skipped.count} skipped in all")
    raise typer.Exit(USER_ERROR if skipped.count else 0)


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
    from ctckit.cli.data_sets import DataReader
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.training import evaluation

    recognizer = Recognizer.load(model, device, language=language)
    decoder = Search(lm, beam, hotwords, hotwords_file, hotword_weight, lexicon).decoder(recognizer, model)
    if decoder is None or decoder.lm is None:
        raise ValueError(f"{model} carries no language model; pass one with --lm")
    lines = DataReader(progress.Skipped(), workers, root, images).read(data, split, [recognizer._model.input])
    with progress.bar("reading") as update:
        scores, texts = evaluation.scores_and_texts(recognizer, lines, update)

    inputs: Any
    if isinstance(decoder, ctckit.BeamDecoder):
        inputs = scores
        vocabulary = recognizer.vocabulary
        greedy = [vocabulary.decode(ctckit.greedy_decode(logits, blank=vocabulary.blank).ids) for logits in scores]
    else:
        inputs = [torch.from_numpy(frames).to(recognizer.device) for frames in scores]
        greedy = _best_texts(recognizer.decoder(), inputs)
    tuned = decoder.tune(inputs, texts)
    print(f"--lm-weight {tuned.lm_weight:g} --word-bonus {tuned.word_bonus:g}")

    readings = {"greedy:": greedy, "before:": _best_texts(decoder, inputs), "tuned:": _best_texts(tuned, inputs)}
    compared = decoder._scoring.comparison_with(texts)
    for name, read in readings.items():
        rates = ctckit.error_rates(map(compared, texts), map(compared, read))
        print(f"{name:<8}{progress.rates(rates)}")


def _best_texts(decoder: Any, inputs: Any) -> list[str]:
    return [hypotheses[0].text for hypotheses in decoder.decode(inputs)]
