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
from ctckit.cli.options import Format, check_new_file
from ctckit.recognizer.data.transcripts import Cue, units
from ctckit.recognizer.output import formats
from ctckit.recognizer.recognizer import Recognizer
from ctckit.recognizer.training.evaluation import Tally
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.files import replacing, unwritable
from ctckit.text.results import Hypothesis, Word
from ctckit.text.unicode import printable

_ONE_A_FILE = Format.SRT, Format.VTT, Format.TEXTGRID
_WORD_FIELDS = "text", "start", "end", "confidence", "wildcard"


class Reading(NamedTuple):
    fields: dict[str, Any]  # of its JSON object, but for the words
    words: Sequence[Word]
    frames: int
    is_alignment: bool = False
    joined: Sequence[bool] = ()  # for each word, whether no space comes before it
    cues: Sequence[Cue] = ()

    @classmethod
    def of(cls, found: list[Hypothesis], frames: int = 0) -> "Reading":
        best, *others = (
            {name: _finite(value) for name, value in vars(each).items() if name != "words"} for each in found
        )
        return cls(best | {"alternatives": others} if others else best, found[0].words, frames)

    def by_letters(self, scores: Any, recognizer: Recognizer) -> "Reading":
        """With a time for each letter of the scripts that have no spaces, where subtitles may break."""
        parts, joined = units(" ".join(word.text for word in self.words))
        if not any(joined):
            return self
        return self._replace(words=align_words(scores, parts, Speller(recognizer.vocabulary), joined), joined=joined)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Writer:
    def __init__(self, files: Sequence[Path], form: Format, folder: Path | None, plot: Path | None) -> None:
        self._files, self._format, self._folder, self._plot = files, form, folder, plot
        if len(files) > 1 and plot:
            raise ValueError("--plot draws one file; pass only one")
        if len(files) > 1 and form in _ONE_A_FILE and folder is None:
            raise ValueError(f"--format {form} holds one recording; pass only one, or pass --out-dir")
        if plot and (str(files[0]) == "-" or files[0].is_fifo()):
            raise ValueError("--plot reads its input a second time, so that must be a file")
        if plot:
            with needs_extra("plot", "--plot"):
                from ctckit.recognizer.output import plotting
            if plot.suffix.lower() not in plotting.SUFFIXES:
                raise ValueError(f"--plot must end in {', '.join(plotting.SUFFIXES)}")
            self._plotting = plotting

    def check_destinations(self, overwrite: bool) -> None:
        """Before any work is done."""
        paths = [self._plot] if self._plot else []
        if self._folder:
            if nearest := unwritable(self._folder):
                raise ValueError(f"cannot write to {self._folder}: {nearest} is not a writable folder")
            self._folder.mkdir(parents=True, exist_ok=True)
            paths += [self._destination(self._folder, file) for file in self._files]
        taken = {file.resolve() for file in self._files}
        for path in paths:
            if path.resolve() in taken:
                raise ValueError(f"{path} is an input, or two inputs would both be written to it")
            taken.add(path.resolve())
            check_new_file(path, overwrite)

    def check_model(self, recognizer: Recognizer) -> None:
        if recognizer.sample_rate is None and self._format in formats.WRITERS:
            raise ValueError(f"--format {self._format} needs times, but this model reads images; use txt or json")

    def write(self, recognizer: Recognizer, file: Path, reading: Reading | str) -> None:
        """A string is the reason that the file could not be read."""
        if isinstance(reading, str):  # an empty line for a bad file keeps the others beside their inputs
            if self._folder is None and self._format not in formats.WRITERS:
                print(
                    ""
                    if self._format is Format.TXT
                    else json.dumps({"file": str(file), "error": reading}, ensure_ascii=False)
                )
            return
        words: Sequence[Any] = [
            formats.TimedWord(word.text, word.start, word.end, _finite(word.confidence), word.wildcard, bool(joined))
            for word, joined in itertools.zip_longest(reading.words, reading.joined)
        ]
        if recognizer.sample_rate:
            words = [
                word._replace(start=recognizer.seconds(word.start), end=recognizer.seconds(word.end)) for word in words
            ]
        if self._format in formats.WRITERS:
            text = formats.WRITERS[self._format](
                formats.Transcript(file.stem, recognizer.seconds(reading.frames), words, reading.cues)
            )
        elif self._format is Format.JSON:
            fields = {
                "file": str(file),
                **reading.fields,
                "words": [dict(zip(_WORD_FIELDS, word, strict=False)) for word in words],
            }
            text = json.dumps(fields, ensure_ascii=False) + "\n"
        elif reading.is_alignment:  # as Audacity reads labels
            text = "".join(f"{round(word.start, 3)}\t{round(word.end, 3)}\t{word.text}\n" for word in words)
        else:
            text = "\t".join(each["text"] for each in (reading.fields, *reading.fields.get("alternatives", []))) + "\n"
        if self._folder is None:
            sys.stdout.write(text)
            sys.stdout.flush()
        else:
            with replacing(self._destination(self._folder, file)) as out:
                out.write(text.encode("utf-8", "backslashreplace"))
        if self._plot and recognizer.sample_rate:
            self._plotting.draw_recording(file, words, self._plot)
        elif self._plot:
            self._plotting.draw_line(recognizer._model.input.features(file), reading.words, self._plot)

    def _destination(self, folder: Path, file: Path) -> Path:
        return folder / f"{file.stem}.{'TextGrid' if self._format is Format.TEXTGRID else self._format}"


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
