"""Decode and encode audio files."""

import io

import av
import numpy as np
from numpy.typing import NDArray

from ovswap.worker.engines.base import BadJob

Samples = NDArray[np.float32]

MAX_SECONDS = 4 * 3600

# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "wav,w64,aiff,mp3,mov,aac,ogg,matroska,flac,mpeg"
_ENCODERS = {  # Container and codec.
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
}
_RAW_PCM_RATE = 24_000
"""Clients assume it, since the format has no header to say."""


def decode_audio(content: bytes, rate: int) -> Samples:
    resampler = av.AudioResampler("flt", "mono", rate)
    pieces, length = [np.zeros(0, np.float32)], 0
    try:
        with av.open(io.BytesIO(content), "r", options={"format_whitelist": _CONTAINERS}) as file:
            if not file.streams.audio:
                raise BadJob("the file has no sound")
            for frame in file.decode(audio=0):
                pieces += (each.to_ndarray()[0] for each in resampler.resample(frame))
                length += frame.samples / frame.sample_rate  # type: ignore[assignment]
                if length > MAX_SECONDS:
                    raise BadJob(f"the sound is longer than {MAX_SECONDS // 3600} hours")
        pieces += (each.to_ndarray()[0] for each in resampler.resample(None))
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadJob(f"the file is not wav, mp3, m4a, ogg, webm or flac audio: {cause}") from None
    return np.nan_to_num(np.concatenate(pieces))


def encode_audio(samples: Samples, rate: int, audio_format: str) -> bytes:
    container, codec = _ENCODERS[audio_format]
    output = io.BytesIO()
    with av.open(output, "w", container) as file:
        target_rate = _RAW_PCM_RATE if audio_format == "pcm" else rate
        stream = file.add_stream(codec, target_rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for frame in _frame(samples, rate), None:
            file.mux(stream.encode(frame))
    return output.getvalue()


def change_tempo(samples: Samples, rate: int, speed: float) -> Samples:
    """Speed up or slow down, keeping the pitch."""
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono")
    stages = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]  # Each takes 0.5 or more.
    graph.link_nodes(source, *stages, graph.add("abuffersink")).configure()
    graph.push(_frame(samples, rate))
    graph.push(None)
    pieces = [samples[:1]]
    while True:
        try:
            pieces.append(graph.pull().to_ndarray()[0])
        except av.EOFError:
            return np.concatenate(pieces)


def _frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.clip(samples, -1, 1)[np.newaxis], "flt", "mono")
    frame.sample_rate, frame.pts = rate, 0
    return frame
