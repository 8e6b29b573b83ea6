"""Recordings of espeak-ng's speech, with known words at known times."""

import functools
import io
import re
import shutil
import subprocess
import wave

import av
import numpy as np
import pytest

from ovswap.worker.media.recordings import decode_audio
from support.models import scratch_folder

RATE = 16_000
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not on PATH")


@functools.cache
def spoken(text, language="en-us"):
    """Samples, from the first sound to the last."""
    with scratch_folder() as folder:
        subprocess.run(
            ["espeak-ng", "-v", language, "-s", "130", "-w", folder / "a.wav", text], check=True
        )
        samples = decode_audio((folder / "a.wav").read_bytes(), RATE)
    audible = np.flatnonzero(np.abs(samples) > 0.01)
    return samples[audible[0] : audible[-1]]


def silence(seconds):
    return np.zeros(round(seconds * RATE))


def hiss(seconds, level=0.002):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


def wav(*parts):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes((np.concatenate(parts).clip(-1, 1) * 32767).round().astype("<i2"))
    return file.getvalue()


def recoded(content, container, codec, rate, layout, **options):
    output = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(output, "w", container, options) as target:
        stream = target.add_stream(codec, rate, layout=layout)
        for frame in *source.decode(audio=0), None:
            target.mux(stream.encode(frame))
    return output.getvalue()


def words_in(text):
    return re.findall(r"\w+", text.lower())
