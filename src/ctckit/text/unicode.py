"""The one way in which text is normalised, and how text files are read."""

import codecs
import unicodedata

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def normalize_text(text: str) -> str:
    """NFC, with each run of white space as one space and none at the ends.

    >>> normalize_text(" cafe\\u0301 \\t noir\\r\\n") == "caf\\u00e9 noir"
    True
    """
    return " ".join(unicodedata.normalize("NFC", text).split())


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. Anything else is refused: a guess could change letters unseen."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid {error.encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, as UTF-16 with no byte-order mark does; save it as UTF-8")
    return text.lstrip("\ufeff").removesuffix("\x1a")
