"""Encode audio files."""

import io
from fractions import Fraction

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
_STREAMING_OPTIONS = {"flush_packets": "1", "page_duration": "100000"}
"""Left alone, Ogg holds a second of sound back. The duration is in microseconds."""


class _Unseekable(io.BytesIO):
    """Tells FFmpeg that it cannot come back to a header, which has been sent by then."""

    def seekable(self) -> bool:
        return False


class AudioEncoder:
    """Makes one file from pieces of sound, so that nothing can be heard where they join.

    `tempo` changes the speed and keeps the pitch. A file that `is_streamed` is given out as it
    grows, and so its header cannot state its length.
    """

    def __init__(self, audio_format: str, rate: int, tempo: float, *, is_streamed: bool) -> None:
        container, codec = _ENCODERS[audio_format]
        self._rate, self._is_streamed = rate, is_streamed
        self._output = _Unseekable() if is_streamed else io.BytesIO()
        options = _STREAMING_OPTIONS if is_streamed else {}
        self._file = av.open(self._output, "w", container, container_options=options)
        file_rate = _RAW_PCM_RATE if audio_format == "pcm" else _supported_rate(codec, rate)
        stream = self._file.add_stream(codec, file_rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._tempo = _tempo_filter(rate, tempo)
        self._samples_in = 0

    def add(self, samples: Samples) -> bytes:
        """Gives the bytes that can be sent already."""
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.clip(samples, -1, 1)[np.newaxis], "flt", "mono")
            frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
            frame.pts = self._samples_in
            self._samples_in += len(samples)
            self._encode(frame)
        return self._take() if self._is_streamed else b""

    def finish(self) -> bytes:
        """Gives the rest of the file."""
        self._encode(None)
        self._file.mux(self._stream.encode(None))
        self._file.close()
        return self._take()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        self._tempo.push(frame)
        while True:
            try:
                filtered = self._tempo.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(filtered, av.AudioFrame)
            self._file.mux(self._stream.encode(filtered))

    def _take(self) -> bytes:
        content = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return content


def _supported_rate(codec: str, rate: int) -> int:
    """Opus has no 22,050 Hz, for one."""
    rates = av.Codec(codec, "w").audio_rates or [rate]
    return min((each for each in rates if each >= rate), default=max(rates))


def _tempo_filter(rate: int, tempo: float) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = graph.add_abuffer(
        sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)
    )
    # Two stages, since each takes 0.5 or more.
    stages = [graph.add("atempo", str(tempo**0.5)) for _ in range(2 if tempo != 1 else 0)]
    graph.link_nodes(source, *stages, graph.add("abuffersink")).configure()
    return graph
