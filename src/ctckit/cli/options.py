"""Options and checks that several commands share."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ctckit.runtime.files import unwritable

Data = Annotated[
    Path, Argument(metavar="DATA", help="A folder, tar or zip of transcribed lines, pages or recordings, or a list.")
]
Model = Annotated[
    Path,
    Argument(metavar="MODEL", help="A folder that `ctckit train` wrote, a Hugging Face speech model, or an ONNX file."),
]
Split = Annotated[str | None, Option(metavar="NAME", help="Use only what lies under a folder of this name.")]
Root = Annotated[
    Path | None, Option(metavar="FOLDER", help="Where a list's relative paths begin. By default the list's folder.")
]
Images = Annotated[
    Path | None, Option(metavar="FOLDER", help="Where the scans of PAGE XML and ALTO files are. By default near them.")
]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
Workers = Annotated[
    int | None,
    Option(min=0, max=256, metavar="N", help="Processes that prepare the data. By default a core each, up to 16."),
]
Strict = Annotated[bool, Option("--strict", help="Finish, but with exit status 2, if any line was skipped.")]
Lm = Annotated[
    Path | None,
    Option(metavar="FILE", help="An n-gram model, ARPA or KenLM's binary. By default the one MODEL carries."),
]
Beam = Annotated[int | None, Option(min=1, metavar="N", help="Texts to keep; 16, or 4 for a transducer.")]
Hotwords = Annotated[list[str] | None, Option("--hotword", metavar="W", help="A word or phrase to favour. Repeatable.")]
HotwordsFile = Annotated[
    Path | None, Option("--hotwords", metavar="FILE", help="One a line, perhaps with a tab and its own weight.")
]
HotwordWeight = Annotated[float | None, Option(metavar="X", help="The bonus for each hotword that is written.")]
LexiconFile = Annotated[
    Path | None, Option(metavar="FILE", help="The only words to write, one a line, perhaps each with its tokens.")
]
LmWeight = Annotated[float | None, Option(metavar="X", help="How much the language model counts.")]
WordBonus = Annotated[float | None, Option(metavar="X", help="Added for each word, with a language model.")]
Greedy = Annotated[bool, Option("--greedy", help="Do not use the language model that MODEL carries.")]
Language = Annotated[str | None, Option(metavar="CODE", help="Which of a multilingual model's languages, such as fin.")]
Channel = Annotated[
    int | None, Option(min=1, metavar="N", help="Read only this channel, from 1. By default all are mixed.")
]
Track = Annotated[
    int | None, Option(min=1, metavar="N", help="Read this sound track, from 1. By default the main one.")
]
LineWidth = Annotated[int | None, Option(min=1, max=1000, metavar="N", help="Characters in a line of subtitles; 42.")]
CueLines = Annotated[int | None, Option(min=1, max=100, metavar="N", help="Lines in a cue of subtitles; 2.")]
CueWords = Annotated[
    int | None, Option(min=1, metavar="N", help="Words in a cue of subtitles. By default all that fit.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Draw the words over the spectrogram, line or page: PNG, SVG or PDF.")
]


class Direction(enum.StrEnum):
    """The way that lines of text run."""

    AUTO = "auto"
    LTR = "ltr"
    RTL = "rtl"


class Format(enum.StrEnum):
    """The formats that results can be written in."""

    TXT = "txt"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"
    CTM = "ctm"
    TEXTGRID = "textgrid"
    ALTO = "alto"
    PAGE = "page"
    HOCR = "hocr"
    PDF = "pdf"

    @property
    def is_layout(self) -> bool:
        return self in (Format.ALTO, Format.PAGE, Format.HOCR, Format.PDF)

    @property
    def suffix(self) -> str:
        return {"textgrid": "TextGrid", "alto": "xml", "page": "xml"}.get(self, self)

    @property
    def is_subtitles(self) -> bool:
        return self in (Format.SRT, Format.VTT)


OutputFormat = Annotated[
    Format,
    Option(
        "--format", case_sensitive=False, help="txt and json suit any model; the last four are for recognising images."
    ),
]


def make_folder(folder: Path) -> None:
    """Makes a folder for results, if it is not there, or says why none can be written to it."""
    nearest = unwritable(folder)
    if nearest:
        raise ValueError(f"cannot write to {folder}: {nearest} is not a writable folder")
    folder.mkdir(parents=True, exist_ok=True)


def check_new_file(path: Path, overwrite: bool) -> None:
    """Raises ValueError if the file cannot be written, or if it is there and may not be replaced."""
    is_stream = path.is_fifo() or path.is_char_device()
    if not path.absolute().parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not is_stream and (path.is_dir() or unwritable(path.absolute().parent)):
        raise ValueError(f"cannot write {path}: it must be a file in a writable folder")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} already exists; pass --overwrite to replace it")
