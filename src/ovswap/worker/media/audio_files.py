"""Encode audio files."""

import io

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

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
