"""A file from some byte on, with a position of its own, so that several readers can take turns at it."""

import os
from typing import IO, Any

from ctckit.runtime.extras import needs_extra

# Formats that hold their own data. Playlists and the like would make FFmpeg open other files.
_FORMATS = "wav,w64,flac,ogg,mp3,aac,aiff,au,caf,nistsphere,voc,ircam,wv,ape,ac3,eac3,amr"
_FORMATS += ",mov,matroska,asf,avi,flv,mpeg,mpegts"
_READ_BYTES = 1 << 17
TAGS = b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN"  # what may stand between or after the sound of any format


class FileView:
    """A file from its byte `start` on. `path` is the file's, if it has one.

    FFmpeg takes the suffix of a view's name as a hint.
    """

    def __init__(self, file: IO[bytes], path: str | None, start: int = 0) -> None:
        self._file = file
        self.name = path or ""
        self.start = start
        self._position = 0
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - start

    def after(self, start: int) -> "FileView":
        return FileView(self._file, self.name, self.start + start)

    def bytes_at(self, start: int, size: int) -> bytes:
        self._file.seek(self.start + min(max(start, 0), self.size))
        return self._file.read(size)

    def find(self, wanted: bytes, start: int) -> int:
        """Returns where those bytes next stand, or -1 if that is not within 16 MB."""
        for size in (1 << 12, 1 << 18, 1 << 24):
            place = self.bytes_at(start, size).find(wanted)
            if place >= 0:
                return start + place
        return -1

    def read(self, size: int) -> bytes:
        content = self.bytes_at(self._position, size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def container(self) -> Any:
        """Opens it with PyAV, from its start."""
        with needs_extra("speech", "Reading sound"):
            import av
        # Before version 19, PyAV raises on a tag that is not UTF-8 unless it is told not to.
        major_version = int(av.__version__.split(".")[0])
        lenient: Any = {"metadata_errors": "ignore"} if major_version < 19 else {}
        allowed = {"format_whitelist": _FORMATS}
        # If this is passed as `options`, PyAV 17.0 and earlier crash on FLV and MPEG files.
        return av.open(self.after(0), "r", container_options=allowed, buffer_size=_READ_BYTES, **lenient)
