"""What the reading commands print and write."""

import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ctckit.align.spelling import Speller
from ctckit.align.text import align_words
from ctckit.cli import progress
from ctckit.cli.inputs import Source
from ctckit.cli.options import Format, check_new_file, make_folder
from ctckit.recognizer.data.subtitles import Cue
from ctckit.recognizer.data.transcripts import units
from ctckit.recognizer.features.audio import Clip
from ctckit.recognizer.output import formats
from ctckit.recognizer.output.cues import Limits, TimedWord, Transcript
from ctckit.recognizer.pages.boxes import Boxed
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.speech.hearing import Heard
from ctckit.recognizer.training.evaluation import Confusion, Tally
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import replacing
from ctckit.text.results import Hypothesis, Word
from ctckit.text.unicode import printable

UNSPELLED = "the model can spell too little of it (for another script, try --romanize)"
_ONE_A_FILE = Format.SRT, Format.VTT, Format.TEXTGRID


class Reading(NamedTuple):
    """What was read in one line or recording, or aligned to it."""

    fields: dict[str, Any]  # of its JSON object, but for the words
    words: Sequence[Word]
    frames: int
    is_alignment: bool = False
    joined: Sequence[bool] = ()  # for each word, whether no space comes before it
    cues: Sequence[Cue] = ()
    boxes: Sequence[Boxed] = ()  # of an image's words

    @classmethod
    def of(cls, hypotheses: list[Hypothesis], frames: int = 0, boxes: Sequence[Boxed] = ()) -> "Reading":
        """Makes a reading of the first hypothesis, with the others as its alternatives."""
        best, *others = hypotheses
        fields = _json_fields(best)
        if others:
            fields["alternatives"] = [_json_fields(other) for other in others]
        return cls(fields, best.words, frames, boxes=boxes)

    def by_letters(self, heard: Heard, recognizer: Recognizer) -> "Reading":
        """Returns the reading with a time for each letter of scripts without spaces, where subtitles may break."""
        parts, joined = units(" ".join(word.text for word in self.words))
        if not any(joined):
            return self
        if heard.tokens is None:
            words = align_words(heard.scores, parts, Speller(recognizer.vocabulary), joined)
            words = recognizer._covering(words, heard.frames)
        else:
            words = recognizer.vocabulary._timed_parts(heard.tokens, parts)
        return self._replace(words=words, joined=joined)

    def timed(self, recognizer: Recognizer) -> list[TimedWord]:
        """Returns the words, timed in seconds for speech and in frames for an image."""
        time: Any = recognizer.seconds if recognizer.sample_rate else int
        timed = []
        for word, is_joined in itertools.zip_longest(self.words, self.joined):
            confidence = _finite(word.confidence)
            timed.append(
                TimedWord(word.text, time(word.start), time(word.end), confidence, word.wildcard, bool(is_joined))
            )
        return timed

    def as_json(self, recognizer: Recognizer) -> dict[str, Any]:
        words = [word._asdict() for word in self.timed(recognizer)]
        for word in words:
            del word["joined"]
        for word, boxed in zip(words, self.boxes, strict=False):
            word["box"] = boxed.box
            word["characters"] = [
                {"text": character.text, "confidence": character.confidence, "box": character.box}
                for character in boxed.characters
            ]
        return self.fields | {"words": words}

    def as_line(self) -> str:
        """Returns the text as it is, or else the best few as a row of cells."""
        alternatives = self.fields.get("alternatives")
        if not alternatives:
            return self.fields["text"] + "\n"
        cells = [formats.as_cell(fields["text"]) for fields in (self.fields, *alternatives)]
        return "\t".join(cells) + "\n"


def _json_fields(hypothesis: Hypothesis) -> dict[str, Any]:
    return {
        "text": hypothesis.text,
        "ids": hypothesis.ids,
        "score": _finite(hypothesis.score),
        "acoustic_score": _finite(hypothesis.acoustic_score),
        "lm_score": _finite(hypothesis.lm_score),
    }


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Writer:
    """Prints each file's result in the chosen format, or writes it to a folder, and draws the plot.

    `pages` counts the pages of those files that give a numbered result for each.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        form: Format,
        folder: Path | None,
        plot: Path | None,
        pages: dict[Path, int] | None = None,
        *,
        limits: Limits | None,
        channel: int | None,
        track: int | None,
    ) -> None:
        if limits is not None and not form.is_subtitles:
            raise ValueError("--line-width, --cue-lines and --cue-words are for --format srt and vtt")
        self._limits = limits
        self._channel = channel
        self._track = track
        self._sources = sources
        self.format = form
        self.folder = folder
        self.plot = plot
        self._pages = pages or {}
        self._names: list[Path] = []  # of all results
        for source in sources:
            self._names += self.page_names(source) or [source.name]

        if len(sources) > 1 and plot:
            raise ValueError("--plot draws one file; pass only one")
        if folder is None:
            self._check_printable()
        if plot:
            self.plotting = _plotting_module(sources[0].file, plot)

    def _check_printable(self) -> None:
        """Checks that the results can all go to standard output."""
        if len(self._names) > 1 and (self.format in _ONE_A_FILE or self.format.is_layout):
            if self.format is Format.PDF:
                what = "input"
            elif self.format.is_layout:
                what = "page"
            else:
                what = "recording"
            raise ValueError(f"--format {self.format} holds one {what}; pass only one, or pass --out-dir")
        if self.format is Format.PDF and sys.stdout.isatty():
            raise ValueError("a PDF cannot be shown on a terminal; pass --out-dir, or redirect the output to a file")

    def page_names(self, source: Source) -> list[Path]:
        """Returns the names of a file's numbered results. A file with a single result has none."""
        count = self._pages.get(source.file, 0)
        return [Path(f"{source.name}-{number:04}") for number in range(1, count + 1)]

    def path(self, name: Path, suffix: str | None = None) -> Path:
        """Returns where the result of that name goes in the folder."""
        assert self.folder is not None
        return self.folder / f"{name}.{suffix or self.format.suffix}"

    def clip(self, file: Path) -> Clip:
        """Returns the sound of a file that the results are of."""
        return Clip(file, channel=self._channel, track=self._track)

    def check_destinations(self, overwrite: bool) -> None:
        """Checks that every result can be written, before any work is done."""
        paths = [self.plot] if self.plot else []
        if self.folder:
            make_folder(self.folder)
            for name in self._names:
                (self.folder / name.parent).mkdir(parents=True, exist_ok=True)
                paths.append(self.path(name))
            if self.format.is_layout:
                for source in self._sources:
                    paths += [self.path(name, "png") for name in self.page_names(source)]
        inputs = {source.file.resolve() for source in self._sources}
        taken = set()
        for path in paths:
            if path.resolve() in inputs:
                raise ValueError(f"{path} is an input; choose another place for the results")
            if path.resolve() in taken:
                raise ValueError(f"two inputs would both be written to {path}; rename one, or read them separately")
            taken.add(path.resolve())
            check_new_file(path, overwrite)

    def check_model(self, recognizer: Recognizer) -> None:
        """Checks that the format, the channel and the track suit what the model reads."""
        recognizer._check_choice(self._channel, self._track)
        if recognizer.sample_rate is None and self.format in formats.WRITERS:
            raise ValueError(f"--format {self.format} needs times, but this model reads images; use txt or json")
        if recognizer.sample_rate and self.format.is_layout:
            raise ValueError(f"--format {self.format} is for images, but this model reads speech")

    def write_failure(self, source: Source, reason: str) -> None:
        """Prints a line for a file that could not be read, so that the other lines stay beside their inputs."""
        if self.folder is not None:
            return
        if self.format is Format.JSON:
            print(json.dumps({"file": str(source.file), "error": reason}, ensure_ascii=False))
        elif self.format is Format.TXT:
            print()

    def write(self, recognizer: Recognizer, source: Source, reading: Reading) -> None:
        """Writes a line's or a recording's result, and its plot."""
        file = source.file
        words = reading.timed(recognizer)
        if self.format in formats.WRITERS:
            seconds = recognizer.seconds(reading.frames)
            transcript = Transcript(file.stem, seconds, words, reading.cues, self._limits, channel=self._channel or 1)
            text = formats.WRITERS[self.format](transcript)
        elif self.format is Format.JSON:
            text = json.dumps({"file": str(file)} | reading.as_json(recognizer), ensure_ascii=False) + "\n"
        elif reading.is_alignment:
            text = formats.labels(words)
        else:
            text = reading.as_line()
        self.put(source.name, text)
        if self.plot and recognizer.sample_rate:
            self.plotting.draw_recording(self.clip(file), words, self.plot)
        elif self.plot:
            self.plotting.draw_line(file, recognizer._model.input, reading.words, self.plot)

    def put(self, name: Path, text: str) -> None:
        """Prints a finished result, or writes it to the folder under that name."""
        if self.folder is None:
            sys.stdout.write(text)
            sys.stdout.flush()
        else:
            with replacing(self.path(name)) as out:
                out.write(text.encode("utf-8", "backslashreplace"))


def _plotting_module(file: Path, plot: Path) -> ModuleType:
    """Checks that the file can be drawn to `plot`, and imports what draws it."""
    if str(file) == "-" or file.is_fifo():
        raise ValueError("--plot reads its input a second time, so that must be a file")
    with needs_extra("plot", "--plot"):
        from ctckit.recognizer.output import plotting
    if plot.suffix.lower() not in plotting.SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(plotting.SUFFIXES)}")
    return plotting


def report(tally: Tally, skipped: int) -> str:
    """Returns what `ctckit evaluate` prints."""
    counts = f"{tally.lines} lines"
    if skipped:
        counts += f", {skipped} skipped"
    lines = [f"{counts}: {progress.rates(tally.rates)}"]
    if tally.worst:
        lines += ["", "Commonest confusions"]
        for confusion in tally.commonest():
            lines.append(f"{confusion.times:6}  {_in_words(confusion)}")
        lines += ["", "Worst lines, by character errors"]
        for line in tally.worst:
            lines += [
                f"{line.errors:6}  {line.name}",
                f"        text: {line.reference}",
                f"        read: {line.hypothesis}",
            ]
    return "\n".join(map(printable, lines))


def _in_words(confusion: Confusion) -> str:
    if not confusion.reference:
        return f"{confusion.hypothesis!r} added"
    if not confusion.hypothesis:
        return f"{confusion.reference!r} missed"
    return f"{confusion.reference!r} read as {confusion.hypothesis!r}"


def json_report(tally: Tally, skipped: int) -> str:
    """Returns what `ctckit evaluate --json` prints."""
    fields = dataclasses.asdict(tally.rates)
    fields["lines"] = tally.lines
    fields["skipped"] = skipped
    fields["confusions"] = [
        {"reference": confusion.reference, "hypothesis": confusion.hypothesis, "count": confusion.times}
        for confusion in tally.commonest()
    ]
    fields["worst"] = [line._asdict() for line in tally.worst]
    return json.dumps(fields)
