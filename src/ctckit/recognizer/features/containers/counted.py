"""Finds the time that damage has cost a file with no timestamps: MP3, and bare AAC or AC-3.

FFmpeg times their frames by counting them, so all that follows a damaged stretch would be early.
"""

import functools
import os
from typing import NamedTuple

from ctckit.recognizer.features.containers.view import TAGS, FileView


class _Frame(NamedTuple):
    """What a format's frames look like."""

    first_byte: int
    most_bytes: int  # for each channel


FRAMES = {"mp3": _Frame(0xFF, 1729), "aac": _Frame(0xFF, 777), "ac3": _Frame(0x0B, 3840), "eac3": _Frame(0x0B, 4096)}
_HEADER_BYTES = 2048  # at most, of the frame that holds an MP3's count
_COMPARED_BYTES = 16
_SLACK_FRAMES = 2  # encoders differ on whether they count the frame that holds the count


class Losses(NamedTuple):
    """What damage has cost a file, and whether it ends before its header says."""

    stretches: tuple[tuple[float, float], ...] = ()  # FFmpeg's time of the frame after each, and the seconds lost there
    is_cut: bool = False


class _Survey(NamedTuple):
    """What a pass over a file's packets found."""

    frames: int
    frame_bytes: int  # of all frames together
    frame_ticks: int  # of the first
    tick_seconds: float
    first_frame_start: int
    rubbish: list[tuple[float, int]]  # the time of the frame after each stretch, and its bytes


def losses(view: FileView) -> Losses:
    """Returns what a file has lost, without decoding it.

    A data set may cut many clips from one file, so the answer is remembered.
    """
    if not view.name:
        return _measured(view)
    status = os.stat(view.name)
    return _remembered(view.name, view.start, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=64)
def _remembered(path: str, start: int, version: tuple[int, ...]) -> Losses:
    """Measures a file once for each `version` of it, which serves only as the cache's key."""
    with open(path, "rb") as file:
        return _measured(FileView(file, path, start))


def _measured(view: FileView) -> Losses:
    """Works out how many frames the rubbish stands for, and shares their time out among its stretches."""
    survey = _surveyed(view)
    rubbish_bytes = sum(size for _, size in survey.rubbish)
    lost_frames = rubbish_bytes * survey.frames / max(survey.frame_bytes, 1)
    is_cut = False
    stated = _stated_frames(view, survey.first_frame_start)
    if stated is not None:
        # The bit rate may vary, so a stated count is exacter. But it is too low if files were joined.
        if -_SLACK_FRAMES <= stated - survey.frames <= 2 * lost_frames:
            lost_frames = max(stated - survey.frames, 0)
        is_cut = stated > survey.frames + lost_frames + _SLACK_FRAMES
    seconds_a_byte = lost_frames * survey.frame_ticks * survey.tick_seconds / max(rubbish_bytes, 1)
    stretches = tuple((time, size * seconds_a_byte) for time, size in survey.rubbish if size)
    return Losses(stretches, is_cut)


def _surveyed(view: FileView) -> _Survey:
    """Follows the packets through the file's bytes, to find those that are neither frames nor tags."""
    import av

    rubbish = []
    frames = 0
    frame_bytes = 0
    frame_ticks = 0
    first_frame_start = 0
    end = 0  # of the packet before
    tag_end = 0
    with view.container() as container:
        form = FRAMES[container.format.name]
        stream = container.streams.audio[0]
        most_bytes = form.most_bytes * (stream.codec_context.layout.nb_channels or 2)
        tick_seconds = float(stream.time_base)
        try:
            for packet in container.demux(stream):
                if not packet.size or packet.pts is None or packet.pos is None:
                    continue
                if frames == 0:
                    first_frame_start = packet.pos
                    end = packet.pos
                    frame_ticks = packet.duration
                # FFmpeg either skips rubbish and does not say so, or hands it over in one packet with a frame.
                head = bytes(memoryview(packet)[:_COMPARED_BYTES])
                start = end
                packet_start = start
                if view.bytes_at(start, len(head)) != head:
                    packet_start = max(view.find(head, start), start)
                end = packet_start + packet.size
                is_one_frame = head[0] == form.first_byte and packet.size <= most_bytes
                good_bytes = packet.size if is_one_frame else frame_bytes // max(frames, 1)
                frames += 1
                frame_bytes += good_bytes
                if end - start > good_bytes:
                    tag_end = max(tag_end, _tag_end(view, start, end))
                    bad_bytes = max(end - good_bytes - max(start, tag_end), 0)
                    rubbish.append((packet.pts * tick_seconds, bad_bytes))
        except av.FFmpegError:
            pass  # decoding meets the same error, and tells of it
    return _Survey(frames, frame_bytes, frame_ticks, tick_seconds, first_frame_start, rubbish)


def _tag_end(view: FileView, start: int, packet_end: int) -> int:
    """Returns where the tags end that begin at `start`, as between files that were joined; 0 if none does."""
    head = view.bytes_at(start, 12)
    if head.startswith(b"TAG") and view.bytes_at(start + 128, 3) == b"ID3":
        return _tag_end(view, start + 128, packet_end)
    if head.startswith(b"ID3"):  # a picture in it can look like frames
        size = 0
        for byte in head[6:10]:
            size = (size << 7) + byte  # seven bits a byte
        return max(start + 10 + size, packet_end)
    return packet_end if head.startswith(TAGS) else 0


def _stated_frames(view: FileView, first_frame: int) -> int | None:
    """Reads the count from the Xing or VBRI header that an MP3 may have before its first frame."""
    start = max(first_frame - _HEADER_BYTES, _tag_end(view, start=0, packet_end=0))
    before = view.bytes_at(start, max(first_frame - start, 0))
    for mark, count_offset in ((b"Xing", 8), (b"Info", 8), (b"VBRI", 14)):
        place = before.rfind(mark)
        if place < 0:
            continue
        header = before[place:]
        flags = int.from_bytes(header[4:8], "big")
        has_count = mark == b"VBRI" or flags & 1
        if has_count:
            return int.from_bytes(header[count_offset : count_offset + 4], "big") or None
    return None
