"""The steps of `ctckit segment`, from a recording's scores to a manifest and clips."""

import json
import wave
from pathlib import Path
from typing import Any

from torch import Tensor

from ctckit.align.segments import STRETCH_FRAMES, align_segments
from ctckit.align.spelling import Speller
from ctckit.cli import progress
from ctckit.cli.output import UNSPELLED
from ctckit.recognizer.features import audio
from ctckit.recognizer.recognizer import Recognizer
from ctckit.runtime.files import replacing
from ctckit.text.results import Segment

_LONGEST_STRETCH_SECONDS = 2  # over which a line is scored; in a longer one a wrong word would hardly show
_MARGIN_SECONDS = 0.25  # a model writes a letter for only a moment of its sound


def find_lines(recognizer: Recognizer, scores: Tensor, lines: list[str], romanize: bool) -> list[Segment]:
    """Does `align_segments` under a progress bar."""
    longest_stretch = max(round(_LONGEST_STRETCH_SECONDS / recognizer._frame_seconds), 1)
    stretch = min(longest_stretch, STRETCH_FRAMES)
    with progress.bar("finding the lines") as update:
        return align_segments(
            scores, lines, recognizer.vocabulary, romanize=romanize, progress=update, stretch_frames=stretch
        )


def bounds(recognizer: Recognizer, segments: list[Segment], scores: Tensor) -> dict[int, tuple[float, float]]:
    """Returns each spoken line's seconds, with a margin that reaches at most halfway to the nearest other speech."""
    vocabulary = recognizer.vocabulary
    separator = vocabulary._ids.get(vocabulary.separator or "", -1)
    best = scores.argmax(1).cpu().numpy()
    is_speech = (best != vocabulary.blank) & (best != separator)
    for segment in segments:
        is_speech[segment.start : segment.end] = True
    speech_frames = is_speech.nonzero()[0]

    by_line = {}
    reached = 0.0
    for index, segment in enumerate(segments):
        if not segment.spoken:
            continue
        speech_before = speech_frames[: speech_frames.searchsorted(segment.start)]
        speech_after = speech_frames[speech_frames.searchsorted(segment.end) :]

        start = recognizer.seconds(segment.start)
        earliest: float = 0
        if len(speech_before):
            earliest = (start + recognizer.seconds(int(speech_before[-1]) + 1)) / 2

        next_frame = int(speech_after[0]) if len(speech_after) else len(best)
        last_word = recognizer._covering(segment.words, next_frame)[-1]
        end = recognizer.seconds(last_word.end)
        latest = recognizer.seconds(next_frame)
        if len(speech_after):
            latest = (end + latest) / 2

        start = round(max(start - _MARGIN_SECONDS, earliest, reached), 3)
        reached = min(end + _MARGIN_SECONDS, latest)
        by_line[index] = start, reached
    return by_line


def name_left_out(recognizer: Recognizer, segments: list[Segment], min_score: float, romanize: bool) -> None:
    """Says which lines do not go into the manifest, and why."""
    speller = Speller(recognizer.vocabulary, " ".join(segment.text for segment in segments), romanize)
    for number, segment in enumerate(segments, 1):
        is_kept = segment.spoken and segment.score >= min_score
        if is_kept or not segment.text:
            continue
        if not speller.is_checkable(speller.target(segment.text.split()).labels):
            why = UNSPELLED
        elif segment.spoken:
            why = f"it scores {segment.score:.2f}"
        else:
            why = "it is not spoken"
        progress.say(f"left out line {number}, as {why}: {segment.text[:60]}")


def place_of_clip(path: Path, manifest: Path) -> dict[str, Any]:
    """Returns the manifest's fields for a line that has a file of its own."""
    return {"audio_filepath": _relative(path, manifest)}


def place_in_recording(sound: audio.Clip, start: float, manifest: Path) -> dict[str, Any]:
    """Returns the manifest's fields for a line that begins at that second of the recording."""
    place: dict[str, Any] = {"audio_filepath": _relative(sound.source, manifest)}
    if sound.channel:
        place["audio_channel"] = sound.channel
    if sound.track:
        place["audio_track"] = sound.track
    place["offset"] = start
    return place


def _relative(path: Path, manifest: Path) -> str:
    """Returns a path from the manifest's folder if it lies under that, so that the two can be moved together."""
    path = path.parent.resolve() / path.name
    folder = manifest.parent.resolve()
    if path.is_relative_to(folder):
        path = path.relative_to(folder)
    return path.as_posix()


def write_manifest(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as file:
        for row in rows:
            line = json.dumps(row, ensure_ascii=False) + "\n"
            file.write(line.encode(errors="backslashreplace"))


def write_clip(path: Path, sound: audio.Clip, rate: int) -> None:
    """Writes the sound as a WAV file of one channel and 16 bits."""
    samples = audio.read(sound, rate)
    integers = (32768 * samples).round().clip(-32768, 32767).astype("i2")
    with replacing(path) as file, wave.open(file, "wb") as clip:
        clip.setnchannels(1)
        clip.setsampwidth(2)
        clip.setframerate(rate)
        clip.setnframes(len(samples))
        clip.writeframes(integers.tobytes())
