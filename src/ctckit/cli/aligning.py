"""`ctckit align` and `ctckit segment`."""

import json
import os
import warnings
import wave
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ctckit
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
)
from ctckit.runtime.files import replacing, unwritable

if TYPE_CHECKING:
    import numpy as np

    from ctckit.align.fit import Misfit
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.features.audio import Clip

Text = Annotated[
    str, Argument(metavar="TEXT", help="A text file, SubRip or WebVTT subtitles, or the words themselves.")
]
Romanize = Annotated[bool, Option("--romanize", help="Spell other scripts in Latin letters, for a multilingual model.")]
_UNSPELLED = "the model can spell too little of it (for another script, try --romanize)"
_LONGEST_STRETCH_SECONDS = 2  # over which a line is scored; in a longer one a wrong word would hardly show
_MARGIN_SECONDS = 0.25  # a model writes a letter for only a moment of its sound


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
    from ctckit.recognizer.data import transcripts
    from ctckit.recognizer.output.cues import Limits
    from ctckit.recognizer.recognizer import Recognizer, named

    lines, cues = transcripts.read(text)
    limits = Limits.chosen(line_width, cue_lines, cue_words)
    writer = output.Writer(
        [output.Source.of(file)], output_format, None, plot, limits=limits, channel=channel, track=track
    )
    writer.check_destinations(overwrite)
    recognizer = Recognizer.load(model, device, language=language)
    text = " ".join(filter(None, lines))
    recognizer._require_ctc("align")
    if output_format.is_layout:
        raise ValueError(f"--format {output_format} is only for recognize")
    writer.check_model(recognizer)
    speller = Speller(recognizer.vocabulary, text, romanize)
    parts, joined = transcripts.units(text) if output_format.is_subtitles else (text.split(), [])
    if not speller.is_checkable(speller.target(parts, joined)[0]):
        warnings.warn(f"the text's times are guesses, as {_UNSPELLED}", stacklevel=1)
    with named(file), progress.bar(file.name) as update:
        scores = recognizer._scores_to_align(writer.clip(file), update)
        if any(joined):
            words = recognizer._covering(align_words(scores, parts, speller, joined, skip_ends), len(scores))
        else:
            words = recognizer._aligned(scores, text, skip_ends, romanize)
    if recognizer.sample_rate:
        _warn_of(misfit(scores, words, speller), skip_ends, recognizer)
    writer.write(
        recognizer, output.Source.of(file), output.Reading({"text": text}, words, len(scores), True, joined, cues)
    )


def _warn_of(found: "Misfit", skip_ends: bool, recognizer: "Recognizer") -> None:
    advice = "ctckit segment finds the lines that do fit"
    if found.doubtful_from is not None:
        minutes, seconds = divmod(int(recognizer.seconds(found.doubtful_from.start)), 60)
        place = f"{found.doubtful_from.text[:30]!r}, at {minutes}:{seconds:02}"
        warnings.warn(f"the text does not fit the sound from {place}, so times may be wrong; {advice}", stacklevel=1)
    if found.has_speech_at_ends and not skip_ends:
        warnings.warn("there is speech before or after the text; pass --skip-ends to pass over it", stacklevel=1)
    if found.has_speech_between:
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
    from ctckit.align.segments import STRETCH_FRAMES
    from ctckit.align.spelling import Speller
    from ctckit.cli import progress
    from ctckit.recognizer.data import transcripts
    from ctckit.recognizer.features.audio import Clip
    from ctckit.recognizer.recognizer import Recognizer, named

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
    names = [clips / f"{file.stem}-{number:05}.wav" for number in range(1, len(lines) + 1)] if clips else []
    if clips:
        nearest = unwritable(clips)
        if nearest:
            raise ValueError(f"cannot write to {clips}: {nearest} is not a writable folder")
        clips.mkdir(parents=True, exist_ok=True)
    for name in names:
        check_new_file(name, overwrite)
    recognizer = Recognizer.load(model, device, language=language)
    recognizer._require_ctc("segment")
    if recognizer.sample_rate is None:
        raise ValueError(f"{model} reads images, and segment needs a model of speech")
    sound = Clip(file, channel=channel, track=track)
    with named(file), progress.bar(file.name) as update:
        scores = recognizer._scores(sound, update)
    with progress.bar("finding the lines") as update:
        stretch = min(max(round(_LONGEST_STRETCH_SECONDS / recognizer._frame_seconds), 1), STRETCH_FRAMES)
        found = ctckit.align_segments(
            scores, lines, recognizer.vocabulary, romanize=romanize, progress=update, stretch_frames=stretch
        )

    rows: list[dict[str, Any]] = []
    for index, (start, end) in _bounds(recognizer, found, scores.argmax(1).cpu().numpy()).items():
        if found[index].score < min_score:
            continue
        place: dict[str, Any] = {"audio_filepath": _relative(names[index] if clips else file, out)}
        if not clips:
            chosen = {"audio_channel": channel, "audio_track": track}
            place |= {name: number for name, number in chosen.items() if number} | {"offset": start}
        rows.append(place | {"duration": round(end - start, 3), "text": lines[index], "line": index + 1})
        rows[-1]["score"] = round(found[index].score, 3)
        if clips:
            _write_clip(names[index], sound._replace(offset=start, duration=end - start), recognizer.sample_rate)
    speller = Speller(recognizer.vocabulary, " ".join(lines), romanize)
    for number, each in enumerate(found, 1):
        if each.text and not (each.spoken and each.score >= min_score):
            why = f"it scores {each.score:.2f}" if each.spoken else "it is not spoken"
            why = why if speller.is_checkable(speller.target(each.text.split())[0]) else _UNSPELLED
            progress.say(f"left out line {number}, as {why}: {each.text[:60]}")
    if not rows:
        raise ValueError("no line fits the recording; check the model's language, or lower --min-score")
    with replacing(out) as manifest:
        manifest.writelines(
            f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace") for row in rows
        )
    progress.say(f"Kept {len(rows)} of {sum(map(bool, lines))} lines, {sum(row['duration'] for row in rows):.0f} s")
    print(out)


def _bounds(
    recognizer: "Recognizer", found: "list[ctckit.Segment]", best: "np.ndarray"
) -> dict[int, tuple[float, float]]:
    """Returns each spoken line's seconds, with a margin that reaches at most halfway to the nearest other speech."""
    vocabulary = recognizer.vocabulary
    speech = (best != vocabulary.blank) & (best != vocabulary._ids.get(vocabulary.separator or "", -1))
    for each in found:
        speech[each.start : each.end] = True
    frames = speech.nonzero()[0]
    seconds = recognizer.seconds
    bounds = {}
    reached = 0.0
    for index, each in enumerate(found):
        if each.spoken:
            before, after = frames.searchsorted([each.start, each.end]).tolist()
            following = int(frames[after]) if after < len(frames) else len(best)
            start = seconds(each.start)
            end = seconds(recognizer._covering(each.words, following)[-1].end)
            earliest = (start + seconds(int(frames[before - 1]) + 1)) / 2 if before else 0
            latest = (end + seconds(following)) / 2 if after < len(frames) else seconds(len(best))
            bounds[index] = (
                round(max(start - _MARGIN_SECONDS, earliest, reached), 3),
                min(end + _MARGIN_SECONDS, latest),
            )
            reached = bounds[index][1]
    return bounds


def _relative(path: Path, manifest: Path) -> str:
    """Gives a path from the manifest's folder if it lies under that, so that the two can be moved together."""
    path = path.parent.resolve() / path.name
    folder = manifest.parent.resolve()
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _write_clip(path: Path, sound: "Clip", rate: int) -> None:
    from ctckit.recognizer.features import audio

    samples = audio.read(sound, rate)
    with replacing(path) as file, wave.open(file, "wb") as clip:
        clip.setparams((1, 2, rate, len(samples), "NONE", ""))
        clip.writeframes((32768 * samples).round().clip(-32768, 32767).astype("i2").tobytes())
