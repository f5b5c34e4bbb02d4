"""What the reading commands print and write."""

import itertools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctckit.align.spelling import Speller
from ctckit.align.text import align_words
from ctckit.cli import progress
from ctckit.cli.inputs import Source
from ctckit.cli.options import Format, check_new_file
from ctckit.recognizer.data.subtitles import Cue
from ctckit.recognizer.data.transcripts import units
from ctckit.recognizer.features.audio import Clip
from ctckit.recognizer.output import formats
from ctckit.recognizer.output.cues import Limits, TimedWord, Transcript
from ctckit.recognizer.pages.boxes import Boxed
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.speech.hearing import Heard
from ctckit.recognizer.training.evaluation import Tally
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import replacing, unwritable
from ctckit.text.results import Hypothesis, Word
from ctckit.text.unicode import printable

_ONE_A_FILE = Format.SRT, Format.VTT, Format.TEXTGRID
_HYPOTHESIS_FIELDS = "text", "ids", "score", "acoustic_score", "lm_score"
_WORD_FIELDS = "text", "start", "end", "confidence", "wildcard"


class Reading(NamedTuple):
    fields: dict[str, Any]  # of its JSON object, but for the words
    words: Sequence[Word]
    frames: int
    is_alignment: bool = False
    joined: Sequence[bool] = ()  # for each word, whether no space comes before it
    cues: Sequence[Cue] = ()
    boxes: Sequence[Boxed] = ()  # of an image's words

    @classmethod
    def of(cls, found: list[Hypothesis], frames: int = 0) -> "Reading":
        best, *others = ({name: _finite(getattr(each, name)) for name in _HYPOTHESIS_FIELDS} for each in found)
        return cls(best | {"alternatives": others} if others else best, found[0].words, frames)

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
        return [
            TimedWord(
                word.text, time(word.start), time(word.end), _finite(word.confidence), word.wildcard, bool(joined)
            )
            for word, joined in itertools.zip_longest(self.words, self.joined)
        ]

    def as_json(self, recognizer: Recognizer) -> dict[str, Any]:
        words: list[dict[str, Any]] = [dict(zip(_WORD_FIELDS, word, strict=False)) for word in self.timed(recognizer)]
        for word, own in zip(words, self.boxes, strict=False):
            characters = [
                {"text": each.text, "confidence": each.confidence, "box": each.box} for each in own.characters
            ]
            word |= {"box": own.box, "characters": characters}
        return self.fields | {"words": words}

    def as_line(self) -> str:
        """Returns the text as it is, or else the best few as a row of cells."""
        texts = [each["text"] for each in (self.fields, *self.fields.get("alternatives", []))]
        return (texts[0] if len(texts) == 1 else "\t".join(map(formats.as_cell, texts))) + "\n"


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Writer:
    """`pages` counts the pages of those files that give a numbered result for each."""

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
        self._names = [name for source in sources for name in self.page_names(source) or [source.name]]
        files = [source.file for source in sources]
        if len(files) > 1 and plot:
            raise ValueError("--plot draws one file; pass only one")
        if len(self._names) > 1 and (form in _ONE_A_FILE or form.is_layout) and folder is None:
            what = "input" if form is Format.PDF else "page" if form.is_layout else "recording"
            raise ValueError(f"--format {form} holds one {what}; pass only one, or pass --out-dir")
        if form is Format.PDF and folder is None and sys.stdout.isatty():
            raise ValueError("a PDF cannot be shown on a terminal; pass --out-dir, or redirect the output to a file")
        if plot and (str(files[0]) == "-" or files[0].is_fifo()):
            raise ValueError("--plot reads its input a second time, so that must be a file")
        if plot:
            with needs_extra("plot", "--plot"):
                from ctckit.recognizer.output import plotting
            if plot.suffix.lower() not in plotting.SUFFIXES:
                raise ValueError(f"--plot must end in {', '.join(plotting.SUFFIXES)}")
            self.plotting = plotting

    def page_names(self, source: Source) -> list[Path]:
        return [Path(f"{source.name}-{index + 1:04}") for index in range(self._pages.get(source.file, 0))]

    def path(self, name: Path, suffix: str | None = None) -> Path:
        assert self.folder is not None
        return self.folder / f"{name}.{suffix or self.format.suffix}"

    def clip(self, file: Path) -> Clip:
        """Returns the sound of a file that the results are of."""
        return Clip(file, channel=self._channel, track=self._track)

    def check_destinations(self, overwrite: bool) -> None:
        """Checks that every result can be written, before any work is done."""
        paths = [self.plot] if self.plot else []
        if self.folder:
            nearest = unwritable(self.folder)
            if nearest:
                raise ValueError(f"cannot write to {self.folder}: {nearest} is not a writable folder")
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in self._names:
                (self.folder / name.parent).mkdir(parents=True, exist_ok=True)
                paths.append(self.path(name))
            if self.format.is_layout:
                paths += [self.path(name, "png") for source in self._sources for name in self.page_names(source)]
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
        recognizer._check_choice(self._channel, self._track)
        if recognizer.sample_rate is None and self.format in formats.WRITERS:
            raise ValueError(f"--format {self.format} needs times, but this model reads images; use txt or json")
        if recognizer.sample_rate and self.format.is_layout:
            raise ValueError(f"--format {self.format} is for images, but this model reads speech")

    def write(self, recognizer: Recognizer, source: Source, reading: Reading | str) -> None:
        """Writes a file's result. A string is the reason that the file could not be read."""
        file = source.file
        if isinstance(reading, str):  # an empty line for a bad file keeps the others beside their inputs
            if self.folder is None and self.format in (Format.TXT, Format.JSON):
                error = json.dumps({"file": str(file), "error": reading}, ensure_ascii=False)
                print(error if self.format is Format.JSON else "")
            return
        words = reading.timed(recognizer)
        if self.format in formats.WRITERS:
            seconds = recognizer.seconds(reading.frames)
            transcript = Transcript(file.stem, seconds, words, reading.cues, self._limits, self._channel or 1)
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
        if self.folder is None:
            sys.stdout.write(text)
            sys.stdout.flush()
        else:
            with replacing(self.path(name)) as out:
                out.write(text.encode("utf-8", "backslashreplace"))


def report(tally: Tally, skipped: int) -> str:
    lines = [f"{tally.lines} lines{f', {skipped} skipped' if skipped else ''}: {progress.rates(tally.rates)}"]
    if tally.worst:
        lines += ["", "Commonest confusions"]
        for written, read, count in tally.commonest():
            what = (
                f"{written!r} read as {read!r}"
                if written and read
                else f"{written or read!r} {'missed' if written else 'added'}"
            )
            lines.append(f"{count:6}  {what}")
        lines += ["", "Worst lines, by character errors"]
        for line in tally.worst:
            lines += [
                f"{line.errors:6}  {line.name}",
                f"        text: {line.reference}",
                f"        read: {line.hypothesis}",
            ]
    return "\n".join(map(printable, lines))
