"""Decode the audio files that clients send."""

import io
from collections.abc import Callable, Iterator

import av
import numpy as np
from av.container import InputContainer

from ovswap.worker.engines.base import BadJob
from ovswap.worker.media.audio_files import Samples

MAX_SECONDS = 4 * 3600

# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "wav,w64,aiff,mp3,mov,aac,ogg,matroska,flac,mpeg"
_MAX_DAMAGED_PACKETS = 8
"""Enough for a file that was cut short or has stray tags. A packet is usually under 0.1 s."""
_MIN_GAP_SECONDS, _MAX_GAP_SECONDS = 0.1, 600
"""A smaller jump in the timestamps is rounding, and a larger one is a broken clock."""
_PROGRESS_SECONDS = 60


def decode_audio(
    content: bytes, rate: int, on_progress: Callable[[], None] = lambda: None
) -> Samples:
    sound = bytearray()  # It grows in place. An hour takes 230 MB, and joining would double that.
    length, step = 0, _PROGRESS_SECONDS * rate
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadJob("the file has no sound")
            for piece in _mono_pieces(file, rate):
                sound += piece.tobytes()
                length += len(piece)
                if length > MAX_SECONDS * rate:
                    raise BadJob(f"the sound is longer than {MAX_SECONDS // 3600} hours")
                if length % step < len(piece):
                    on_progress()
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        if length:
            raise BadJob(f"the file is damaged after {length / rate:.1f} s: {cause}") from None
        raise BadJob(f"the file is not wav, mp3, m4a, ogg, webm or flac audio: {cause}") from None
    samples = np.frombuffer(sound, np.float32)
    for start in range(0, length, step):
        np.nan_to_num(samples[start : start + step], copy=False, posinf=0, neginf=0)
    return samples


def _mono_pieces(file: InputContainer, rate: int) -> Iterator[Samples]:
    """The sound, with silence where the file skips time, as a recording of a call can."""
    resampler, source_format = av.AudioResampler("flt", "mono", rate), None
    clock = (file.start_time or 0) / av.time_base

    def resampled(frame: av.AudioFrame | None) -> list[Samples]:
        return [each.to_ndarray()[0] for each in resampler.resample(frame)]

    for frame in _frames(file):
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != source_format:  # It can change where two files were joined.
            yield from resampled(None) if source_format else ()
            resampler, source_format = av.AudioResampler("flt", "mono", rate), frame_format
        if frame.time is not None and abs(gap := frame.time - clock) > _MIN_GAP_SECONDS:
            if 0 < gap < _MAX_GAP_SECONDS:
                yield np.zeros(round(gap * rate), np.float32)
            clock += gap
        clock += frame.samples / frame.sample_rate
        yield from resampled(frame)
    yield from resampled(None)


def _frames(file: InputContainer) -> Iterator[av.AudioFrame]:
    damaged = 0
    for packet in file.demux(file.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            if (damaged := damaged + 1) > _MAX_DAMAGED_PACKETS:
                raise
