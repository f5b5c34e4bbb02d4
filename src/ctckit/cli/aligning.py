"""`ctckit align` and `ctckit segment`."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ctckit.cli.options import (
    Channel,
    CueLines,
    CueWords,
    Device,
    Format,
    Language,
    LineWidth,
    Model,
    OutputFormat,
    Overwrite,
    Plot,
    Track,
    check_new_file,
    make_folder,
)

if TYPE_CHECKING:
    from ctckit.align.fit import Misfit
    from ctckit.recognizer import Recognizer

Text = Annotated[
    str, Argument(metavar="TEXT", help="A text file, SubRip or WebVTT subtitles, or the words themselves.")
]
Romanize = Annotated[bool, Option("--romanize", help="Spell other scripts in Latin letters, for a multilingual model.")]


def align(
    model: Model,
    file: Annotated[Path, Argument(metavar="AUDIO", help="A recording, or an image of one line.")],
    text: Text,
    output_format: OutputFormat = Format.TXT,
    skip_ends: Annotated[bool, Option("--skip-ends", help="Pass over speech before and after the text.")] = False,
    romanize: Romanize = False,
    plot: Plot = None,
    device: Device = None,
    overwrite: Overwrite = False,
    language: Language = None,
    channel: Channel = None,
    track: Track = None,
    line_width: LineWidth = None,
    cue_lines: CueLines = None,
    cue_words: CueWords = None,
) -> None:
    """Print when each word of a known text is spoken."""
    from ctckit.align.fit import misfit
    from ctckit.align.spelling import Speller
    from ctckit.align.text import align_words
    from ctckit.cli import output, progress
    from ctckit.cli.inputs import Source
    from ctckit.recognizer.data import transcripts
    from ctckit.recognizer.output.cues import Limits
    from ctckit.recognizer.recognizer import Recognizer
    from ctckit.recognizer.sources import named

    lines, cues = transcripts.read(text)
    limits = Limits.chosen(line_width, cue_lines, cue_words)
    source = Source.of(file)
    writer = output.Writer([source], output_format, folder=None, plot=plot, limits=limits, channel=channel, track=track)
    writer.check_destinations(overwrite)
    recognizer = Recognizer.load(model, device, language=language)
    recognizer._require_ctc("align")
    if output_format.is_layout:
        raise ValueError(f"--format {output_format} is only for recognize")
    writer.check_model(recognizer)

    text = " ".join(line for line in lines if line)
    speller = Speller(recognizer.vocabulary, text, romanize)
    parts = text.split()
    joined: list[bool] = []
    if output_format.is_subtitles:  # which may break between the letters of a script without spaces
        parts, joined = transcripts.units(text)
    if not speller.is_checkable(speller.target(parts, joined).labels):
        warnings.warn(f"the text's times are guesses, as {output.UNSPELLED}", stacklevel=1)

    with named(file), progress.bar(file.name) as update:
        scores = recognizer._scores_to_align(writer.clip(file), update)
        if any(joined):
            words = align_words(scores, parts, speller, joined, skip_ends)
            words = recognizer._covering(words, len(scores))
        else:
            words = recognizer._aligned(scores, text, skip_ends, romanize)
    if recognizer.sample_rate:
        _warn_of(misfit(scores, words, speller), skip_ends, recognizer)
    reading = output.Reading({"text": text}, words, len(scores), is_alignment=True, joined=joined, cues=cues)
    writer.write(recognizer, source, reading)


def _warn_of(misfit: "Misfit", skip_ends: bool, recognizer: "Recognizer") -> None:
    advice = "ctckit segment finds the lines that do fit"
    if misfit.doubtful_from is not None:
        minutes, seconds = divmod(int(recognizer.seconds(misfit.doubtful_from.start)), 60)
        place = f"{misfit.doubtful_from.text[:30]!r}, at {minutes}:{seconds:02}"
        warnings.warn(f"the text does not fit the sound from {place}, so times may be wrong; {advice}", stacklevel=1)
    if misfit.has_speech_at_ends and not skip_ends:
        warnings.warn("there is speech before or after the text; pass --skip-ends to pass over it", stacklevel=1)
    if misfit.has_speech_between:
        ends = "" if skip_ends else "pass --skip-ends if the rest comes before or after it, and else "
        warnings.warn(f"the text covers only part of the speech, so times may be wrong; {ends}{advice}", stacklevel=1)


def segment(
    model: Model,
    file: Annotated[Path, Argument(metavar="AUDIO", help="A long recording or video.")],
    text: Text,
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="The manifest to write, which `ctckit train` reads.")],
    clips: Annotated[Path | None, Option(metavar="FOLDER", help="Also write each line's sound there, as WAV.")] = None,
    min_score: Annotated[float, Option(metavar="X", help="Leave out lines that score less. 0 is the best.")] = -1.0,
    romanize: Romanize = False,
    device: Device = None,
    overwrite: Overwrite = False,
    language: Language = None,
    channel: Channel = None,
    track: Track = None,
) -> None:
    """Find each line of a rough transcript in a long recording, and write those that fit as a data set."""
    from ctckit.cli import progress, segmenting
    from ctckit.recognizer.data import transcripts
    from ctckit.recognizer.features.audio import Clip
    from ctckit.recognizer.recognizer import Recognizer
    from ctckit.recognizer.sources import named

    if not min_score <= 0:
        raise ValueError(f"--min-score is a log-probability, so it must be 0 or less, not {min_score}")
    if out.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        raise ValueError(f"{out} must end in .jsonl, so that ctckit train knows it for a manifest")
    if str(file) == "-" or file.is_fifo():
        raise ValueError("the manifest must name its recording, so AUDIO must be a file")
    if out.exists() and any(os.path.exists(each) and out.samefile(each) for each in (file, text)):
        raise ValueError(f"{out} is an input; choose another --out")
    check_new_file(out, overwrite)
    lines = transcripts.read(text).lines
    clip_paths = []
    if clips:
        make_folder(clips)
        clip_paths = [clips / f"{file.stem}-{number:05}.wav" for number in range(1, len(lines) + 1)]
    for path in clip_paths:
        check_new_file(path, overwrite)
    recognizer = Recognizer.load(model, device, language=language)
    recognizer._require_ctc("segment")
    if recognizer.sample_rate is None:
        raise ValueError(f"{model} reads images, and segment needs a model of speech")

    sound = Clip(file, channel=channel, track=track)
    with named(file), progress.bar(file.name) as update:
        scores = recognizer._scores(sound, update)
    segments = segmenting.find_lines(recognizer, scores, lines, romanize)
    rows = []
    for index, (start, end) in segmenting.bounds(recognizer, segments, scores).items():
        score = segments[index].score
        if score < min_score:
            continue
        if clips:
            part = sound._replace(offset=start, duration=end - start)
            segmenting.write_clip(clip_paths[index], part, recognizer.sample_rate)
            row = segmenting.place_of_clip(clip_paths[index], out)
        else:
            row = segmenting.place_in_recording(sound, start, out)
        row |= {"duration": round(end - start, 3), "text": lines[index], "line": index + 1, "score": round(score, 3)}
        rows.append(row)
    segmenting.name_left_out(recognizer, segments, min_score, romanize)
    if not rows:
        raise ValueError("no line fits the recording; check the model's language, or lower --min-score")

    segmenting.write_manifest(out, rows)
    line_count = sum(1 for line in lines if line)
    seconds = sum(row["duration"] for row in rows)
    progress.say(f"Kept {len(rows)} of {line_count} lines, {seconds:.0f} s")
    print(out)
