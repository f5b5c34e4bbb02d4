"""One file as FFmpeg opens it: its frames with their times, and whether it ended where it should."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ctckit.recognizer.features.containers import counted
from ctckit.recognizer.features.containers.timeline import TimedFrame
from ctckit.recognizer.features.containers.view import TAGS, FileView
from ctckit.runtime.extras import needs_extra

UNKNOWN = "not a WAV, FLAC, OGG, MP3, M4A or other known recording or video"
_CUT = "the recording is damaged: it stops before its end"
# How far short of its stated length a whole file may end, in seconds. Only the first kind state it exactly.
_EXACT_SLACK = dict.fromkeys(["flac", "aiff", "caf", "nistsphere", "wv", "ape"], 0.05) | {"mov": 0.25, "matroska": 0.25}
_ROUGH_SLACK = {"asf": 4, "avi": 2, "flv": 2}
_BARE_SAMPLES = "wav", "w64", "aiff", "caf", "au"  # formats whose samples lie in one stretch
_READ_ON_WHEN_JOINED = *counted.FRAMES, "amr", "flac", "ogg", "mpeg", "mpegts"
_LEAD_IN_SECONDS = 0.5  # after a seek, a lossy decoder needs some frames to settle
# By how much a video's sound may begin after its pictures.
_LEAST_DELAY_SECONDS = 0.05
_MOST_DELAY_SECONDS = 3600
_MOST_FAILURES = 100  # in a row, of finding the next packet
_OGG_PAGE_BYTES = 1 << 16
_OGG_HEADER_BYTES = 27
_PACKET_SAMPLES = 4096
_NEGLIGIBLE_BYTES = 1024


class _SizeField(NamedTuple):
    """Where a header states how many bytes of samples there are."""

    offset: int
    length: int
    byte_order: Literal["little", "big"]


class Part:
    """One sound track of a file: the one numbered `track`, from 1, or else the main one."""

    def __init__(self, view: FileView, track: int | None) -> None:
        with needs_extra("speech", "Reading sound"):
            import av
        self._av = av
        self._view = view
        try:
            self._container = view.container()
        except (av.FFmpegError, OSError):
            is_mp4 = view.bytes_at(4, 4) == b"ftyp"  # whose index may be last, and so be cut off
            raise ValueError(_CUT if is_mp4 else UNKNOWN) from None
        self._format = self._container.format.name.partition(",")[0]
        streams = self._container.streams.audio
        self.tracks = [
            f"{number} ({each.language})" if each.language else str(number) for number, each in enumerate(streams, 1)
        ]
        try:
            self._stream = self._chosen_stream(track)
        except ValueError:
            self.close()
            raise
        self.track = [each.index for each in streams].index(self._stream.index) + 1
        self.seconds = (self._container.duration or 0) / 1e6
        codec = self._stream.codec_context
        if self._format == "caf" and codec.name.startswith("pcm_"):
            # FFmpeg's duration is a guess from the file's size.
            self.seconds = self._stream.frames / (codec.sample_rate or 1)
        self._start = (self._container.start_time or 0) / 1e6
        self._losses = counted.losses(view) if self._format in counted.FRAMES else counted.Losses()
        self._first_byte: int | None = None  # of the first packet
        self._last_packets: dict[int, Any] = {}  # by stream
        self._others_reach = 0.0  # in seconds, of the other streams
        self._has_failed = False  # since the last good frame

    def close(self) -> None:
        self._container.close()

    def _chosen_stream(self, track: int | None) -> Any:
        streams = self._container.streams
        if track is not None and track > len(streams.audio):
            listed = ", ".join(self.tracks) or "none"
            raise ValueError(f"there is no track {track}; the file's sound tracks are {listed}")
        stream = streams.best("audio") if track is None else streams.audio[track - 1]
        if stream is None or stream.codec_context is None:
            raise ValueError("the file holds no sound that can be decoded")
        return stream

    def frames(self, offset: float) -> Iterator[TimedFrame]:
        """Yields the frames from a little before `offset` on, with times that count from the file's start."""
        frames: Iterator[TimedFrame] = self._decoded()
        first = next(frames, None)
        if first is None:
            if self._has_failed:
                raise ValueError("the file holds no sound that can be decoded")
            return
        first_time, _, follows_damage = first
        origin = first_time or 0
        delay = origin - self._start
        is_late = self._container.streams.video and _LEAST_DELAY_SECONDS < delay < _MOST_DELAY_SECONDS
        if is_late or follows_damage:
            origin = self._start

        loss_times = [time for time, _ in self._losses.stretches]
        lost_before = [0, *itertools.accumulate(seconds for _, seconds in self._losses.stretches)]
        target = min(offset, self.seconds or math.inf)
        if target > 2 * _LEAD_IN_SECONDS and not loss_times:  # a seek past such damage misses its place
            frames = self._decoded_from(origin + target)
        else:
            frames = itertools.chain([first], frames)
        losses_passed = 0
        for time, frame, follows_damage in frames:
            if time is not None and loss_times:
                passed = bisect.bisect(loss_times, time + 1e-6)
                time += lost_before[passed]
                follows_damage = follows_damage or passed > losses_passed
                losses_passed = passed
            yield None if time is None else time - origin, frame, follows_damage

    def _decoded_from(self, time: float) -> Iterator[TimedFrame]:
        """Returns the frames from a little before `time` on.

        It starts again from the beginning if seeking fails or goes too far, as it can in a damaged file.
        """
        with contextlib.suppress(self._av.FFmpegError):
            self._container.seek(int((time - _LEAD_IN_SECONDS) / self._stream.time_base), stream=self._stream)
            frames = self._decoded()
            first = next(frames, None)
            if first is not None:
                first_time, _, _ = first
                if first_time is not None and first_time <= time:
                    return itertools.chain([first], frames)
        index = self._stream.index
        self._last_packets = {}
        self._has_failed = False
        self.close()
        self._container = self._view.container()
        self._stream = self._container.streams[index]
        return self._decoded()

    def _decoded(self) -> Iterator[TimedFrame]:
        """Yields the frames from where the file stands, with FFmpeg's own times."""
        decode = self._stream.codec_context.decode
        tick = float(self._stream.time_base)
        for packet in itertools.chain(self._packets(), self._unlisted_packets(), [None]):  # None drains the decoder
            try:
                frames = decode(packet)
            except self._av.FFmpegError:
                if packet is not None:
                    self._has_failed = True
                continue
            for frame in frames:
                ticks = frame.pts
                yield None if ticks is None else ticks * tick, frame, self._has_failed
                self._has_failed = False

    def _packets(self) -> Iterator[Any]:
        """Yields the track's packets, going on past damage. It notes how far each stream has come."""
        track_index = self._stream.index
        failures = 0
        while failures < _MOST_FAILURES:
            try:
                for packet in self._container.demux():
                    if not packet.size:
                        continue
                    failures = 0
                    index = packet.stream_index
                    self._last_packets[index] = packet
                    if index == track_index:
                        if self._first_byte is None:
                            self._first_byte = packet.pos
                        yield packet
                    elif packet.pts is not None:
                        self._others_reach = max(self._others_reach, _end_seconds(packet))
                return
            except self._av.FFmpegError:
                self._has_failed = True
                failures += 1

    def _unlisted_packets(self) -> Iterator[Any]:
        """Yields the samples past the size that a header states, which a recorder that was stopped leaves too small."""
        codec = self._stream.codec_context
        start = self._bytes_read()
        if self._format not in _BARE_SAMPLES or not codec.name.startswith("pcm_") or not codec.bit_rate:
            return
        if not start or self._view.size - start < _NEGLIGIBLE_BYTES or self._begins_a_chunk(start):
            return
        size = _PACKET_SAMPLES * codec.bit_rate // (8 * codec.sample_rate)
        for place in range(start, self._view.size, size):
            yield self._av.Packet(self._view.bytes_at(place, size))

    def _begins_a_chunk(self, place: int) -> bool:
        """Says whether a chunk of metadata, a tag or another file begins there, or after a byte of padding."""
        signature = self._view.bytes_at(0, 4)
        for padding in (0, 1):
            head = self._view.bytes_at(place + padding, 12)
            has_name = all(32 <= byte < 127 for byte in head[:4])
            size = min(int.from_bytes(head[4:8], "little"), int.from_bytes(head[4:8], "big"))
            is_chunk = has_name and (size < self._view.size or self._format == "w64")
            if is_chunk or head.startswith((*TAGS, signature)):
                return True
        return False

    def _bytes_read(self) -> int:
        return max([(packet.pos or 0) + packet.size for packet in self._last_packets.values()], default=0)

    def check_end(self, seconds_read: float) -> Iterator[str]:
        """Raises if the file is surely cut short, and else yields any doubt. FFmpeg says nothing of either."""
        last = self._last_packets.get(self._stream.index)
        track_reach = 0 if last is None or last.pts is None else _end_seconds(last)
        packets_reach = max(track_reach, self._others_reach) - min(self._start, 0)
        reach = max(seconds_read, packets_reach)
        missing = self.seconds - reach
        if self._losses.is_cut or missing > _EXACT_SLACK.get(self._format, math.inf) or self._lacks_stated_bytes():
            raise ValueError(_CUT)
        if missing > _ROUGH_SLACK.get(self._format, math.inf):
            yield f"it ends after {reach:.1f} s, though its header says {self.seconds:.1f} s"
        elif self._format == "ogg" and not self._has_last_page():
            yield f"it has no last page, so it may have been cut short after {seconds_read:.1f} s"
        elif self._has_failed and (last is None or not bytes(last).startswith(TAGS)):
            yield f"what follows {seconds_read:.1f} s cannot be decoded"

    def _lacks_stated_bytes(self) -> bool:
        """Says whether a file of bare samples is shorter than its header states.

        For these formats FFmpeg shortens the length to fit the file, so their headers are read here.
        """
        start = self._first_byte or 0
        fields = {
            b"RIFF": _SizeField(start - 4, 4, "little"),
            b"RIFX": _SizeField(start - 4, 4, "big"),
            b"riff": _SizeField(start - 8, 8, "little"),
            b"RF64": _SizeField(28, 8, "little"),
            b".snd": _SizeField(8, 4, "big"),
        }
        field = fields.get(self._view.bytes_at(0, 4))
        if field is None or self._format not in _BARE_SAMPLES or not start:
            return False
        stated = int.from_bytes(self._view.bytes_at(field.offset, field.length), field.byte_order)
        # What is written to a pipe states about the largest size there is, signed or not.
        largest = 256**field.length
        is_unknown = min(abs(stated - largest // 2), largest - stated) <= 1 << 16
        return not is_unknown and start + stated > self._view.size + _NEGLIGIBLE_BYTES

    def _has_last_page(self) -> bool:
        """Says whether an Ogg file ends with a whole page that is marked as the last."""
        tail = self._view.bytes_at(self._view.size - _OGG_PAGE_BYTES, _OGG_PAGE_BYTES)
        page = tail[tail.rfind(b"OggS\0") :].ljust(_OGG_HEADER_BYTES, b"\0")
        is_marked = bool(page[5] & 4)
        segment_count = page[_OGG_HEADER_BYTES - 1]
        body_start = _OGG_HEADER_BYTES + segment_count
        body_size = sum(page[_OGG_HEADER_BYTES:body_start])
        return is_marked and len(page) >= body_start + body_size

    def joined_file(self) -> FileView | None:
        """Returns another file of the same kind that follows this one's last packet, if there is one."""
        if self._format in _READ_ON_WHEN_JOINED:
            return None
        skipped = 4 if self._format == "mov" else 0  # its first box's size
        signature = self._view.bytes_at(skipped, 4)
        if self._format == "mov" and signature != b"ftyp":
            return None
        place = self._view.find(signature, max(self._bytes_read(), 12))
        return self._view.after(place - skipped) if place >= 0 else None


def _end_seconds(packet: Any) -> float:
    return (packet.pts + (packet.duration or 0)) * float(packet.time_base)
