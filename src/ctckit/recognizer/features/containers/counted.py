"""Finds the time that damage has cost a file with no timestamps: MP3, and bare AAC or AC-3.

FFmpeg times their frames by counting them, so all that follows a damaged stretch would be early.
"""

import functools
import os
from typing import NamedTuple

from ctckit.recognizer.features.containers.view import TAGS, FileView


class _Frame(NamedTuple):
    first_byte: int
    most_bytes: int  # for each channel


FRAMES = {"mp3": _Frame(0xFF, 1729), "aac": _Frame(0xFF, 777), "ac3": _Frame(0x0B, 3840), "eac3": _Frame(0x0B, 4096)}
_HEADER_BYTES = 2048  # at most, of the frame that holds an MP3's count
_COMPARED_BYTES = 16
_SLACK_FRAMES = 2  # encoders differ on whether they count the frame that holds the count


class Losses(NamedTuple):
    stretches: tuple[tuple[float, float], ...]  # FFmpeg's time of the frame after each, and the seconds lost there
    is_cut: bool


def losses(view: FileView) -> Losses:
    """Goes through the file without decoding it. A data set may cut many clips from one file, so that is remembered."""
    if not view.name:
        return _measured(view)
    status = os.stat(view.name)
    return _remembered(view.name, view.start, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=64)
def _remembered(path: str, start: int, version: tuple[int, ...]) -> Losses:
    with open(path, "rb") as file:
        return _measured(FileView(file, path, start))


def _measured(view: FileView) -> Losses:
    import av

    rubbish: list[tuple[float, int]] = []  # the time of the frame after each stretch, and its bytes
    frames = frame_bytes = tag_end = 0
    first_start = end = None
    with view.container() as container:
        form = FRAMES[container.format.name]
        stream = container.streams.audio[0]
        most_bytes = form.most_bytes * (stream.layout.nb_channels or 2)
        tick = float(stream.time_base)
        frame_ticks = 0
        try:
            for packet in container.demux(stream):
                if not packet.size or packet.pts is None or packet.pos is None:
                    continue
                if end is None:
                    first_start = packet.pos
                    end = packet.pos
                    frame_ticks = packet.duration
                # FFmpeg either skips rubbish and does not say so, or hands it over in one packet with a frame.
                head = bytes(memoryview(packet)[:_COMPARED_BYTES])
                start = end
                skips = view.bytes_at(start, len(head)) != head
                end = packet.size + (max(view.find(head, start), start) if skips else start)
                is_one_frame = head[0] == form.first_byte and packet.size <= most_bytes
                own_bytes = packet.size if is_one_frame else frame_bytes // max(frames, 1)
                frames = frames + 1
                frame_bytes = frame_bytes + own_bytes
                if end - start > own_bytes:
                    tag_end = max(tag_end, _tag_end(view, start, end))
                    rubbish.append((packet.pts * tick, max(end - own_bytes - max(start, tag_end), 0)))
        except av.FFmpegError:
            pass  # decoding meets the same error, and tells of it

    rubbish_bytes = sum(size for _, size in rubbish)
    lost_frames = rubbish_bytes * frames / max(frame_bytes, 1)
    stated = _stated_frames(view, first_start or 0)
    # The bit rate may vary, so a stated count is exacter. But it is too low if files were joined.
    if stated is not None and -_SLACK_FRAMES <= stated - frames <= 2 * lost_frames:
        lost_frames = max(stated - frames, 0)
    seconds_a_byte = lost_frames * frame_ticks * tick / max(rubbish_bytes, 1)
    stretches = tuple((time, size * seconds_a_byte) for time, size in rubbish if size)
    return Losses(stretches, stated is not None and stated > frames + lost_frames + _SLACK_FRAMES)


def _tag_end(view: FileView, start: int, packet_end: int) -> int:
    """Returns where the tags end that begin at `start`, as between files that were joined; 0 if none does."""
    head = view.bytes_at(start, 12)
    if head.startswith(b"TAG") and view.bytes_at(start + 128, 3) == b"ID3":
        return _tag_end(view, start + 128, packet_end)
    if head.startswith(b"ID3"):  # a picture in it can look like frames. Its size has seven bits a byte.
        return max(start + 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])), packet_end)
    return packet_end if head.startswith(TAGS) else 0


def _stated_frames(view: FileView, first_frame: int) -> int | None:
    """Reads the count from the Xing or VBRI header that an MP3 may have before its first frame."""
    start = max(first_frame - _HEADER_BYTES, _tag_end(view, 0, 0))
    before = view.bytes_at(start, max(first_frame - start, 0))
    for mark, count_offset in ((b"Xing", 8), (b"Info", 8), (b"VBRI", 14)):
        place = before.rfind(mark)
        if place >= 0 and (mark == b"VBRI" or int.from_bytes(before[place + 4 : place + 8], "big") & 1):
            return int.from_bytes(before[place + count_offset :][:4], "big") or None
    return None
