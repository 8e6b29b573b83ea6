"""Decode the audio files that clients send."""

import io

import av
import numpy as np

from ovswap.worker.engines.base import BadJob
from ovswap.worker.media.audio_files import Samples

MAX_SECONDS = 4 * 3600

# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "wav,w64,aiff,mp3,mov,aac,ogg,matroska,flac,mpeg"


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
