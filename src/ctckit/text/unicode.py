"""The one way in which text is normalised, and how text files are read."""

import codecs
import contextlib
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LONGEST_LINE = 16 << 20  # characters
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def normalize_text(text: str) -> str:
    """Returns the text in NFC, with each run of white space as one space and none at the ends.

    >>> normalize_text(" cafe\\u0301 \\t noir\\r\\n") == "caf\\u00e9 noir"
    True
    """
    return " ".join(unicodedata.normalize("NFC", text).split())


def printable(text: str) -> str:
    """Returns the text with escapes for control characters, and for what else a terminal or XML cannot hold."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _marked_encoding(data: bytes) -> str | None:
    """Returns UTF-16 or UTF-32, if the data begins with the byte-order mark of one."""
    return next((name for mark, name in _MARKS if data.startswith(mark)), None)


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or what a byte-order mark says. Anything else is refused: a guess could change letters unseen."""
    try:
        text = data.decode(_marked_encoding(data) or "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid {error.encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, as UTF-16 with no byte-order mark does; save it as UTF-8")
    return text.lstrip("\ufeff").removesuffix("\x1a")


@contextlib.contextmanager
def as_text(raw: Any) -> Iterator[io.TextIOWrapper]:
    """Opens a buffered file, plain or gzipped, as text.

    Line ends are kept, and bytes that are not UTF-8 become surrogates.
    """
    is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
    file: Any = gzip.GzipFile(fileobj=raw, mode="rb") if is_gzipped else raw
    encoding = _marked_encoding(file.peek(4)) or "utf-8-sig"
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
    try:
        yield text
    finally:
        if not raw.closed:
            text.detach()  # or it would close `raw`


def text_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file of any size, plain or gzipped, by `decode_text`'s rules. Each keeps its line end."""
    try:
        with path.open("rb") as raw, as_text(raw) as text:
            lines = iter(lambda: text.readline(LONGEST_LINE), "")
            for number, line in enumerate(lines, 1):
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"{path}: line {number} is over the limit of {LONGEST_LINE:,} characters")
                if "\0" in line:
                    raise ValueError(f"{path}: line {number} holds NUL bytes; save the file as UTF-8 text")
                if _UNDECODED.search(line):
                    raise ValueError(f"{path}: line {number} is not UTF-8 text; save the file as UTF-8")
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error})") from None
