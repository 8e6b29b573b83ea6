import io
import wave

import av
import numpy as np
import openai
import pytest
from support import tiny
from support.models import linked_copy, scratch_folder
from support.server import Server


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        voices = linked_copy(tiny.speech(), home / "speech") / "voices"
        voices.mkdir()
        for seed, name in enumerate(("ada", "bob")):
            voice(seed).tofile(voices / f"{name}.bin")
        models = {"speech": {"path": voices.parent}}
        with Server(home, config={"models": models}) as server:
            yield server


def voice(seed):
    return np.random.default_rng(seed).normal(size=(1, 512)).astype(np.float32)


def test_speech_matches_the_bare_pipeline_in_each_voice_speed_and_format(server):
    import openvino
    import openvino_genai

    def speak(**options):
        options = {"voice": "ada", "response_format": "wav", **options}
        return server.openai.audio.speech.create(
            model="speech", input="Hello fox.", **options
        ).content

    def samples(content):
        with wave.open(io.BytesIO(content)) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768

    bare = openvino_genai.Text2SpeechPipeline(tiny.speech(), "CPU")
    ada, bob = (
        bare.generate("Hello fox.", openvino.Tensor(voice(n))).speeches[0].data.ravel().copy()
        for n in (0, 1)
    )
    assert np.abs(ada - bob).max() > 0.003
    for name, expected in ("ada", ada), ("bob", bob), ("alloy", ada):
        assert np.allclose(samples(speak(voice=name)), expected, atol=1e-3)
    assert len(samples(speak(speed=2))) == pytest.approx(len(ada) / 2, rel=0.1)
    assert len(speak(response_format="pcm")) / 2 == pytest.approx(len(ada) * 1.5, rel=0.01)
    for kind in "mp3", "flac", "opus", "aac":
        with av.open(io.BytesIO(speak(response_format=kind))) as file:
            seconds = sum(frame.samples / frame.rate for frame in file.decode(audio=0))
        assert seconds == pytest.approx(len(ada) / 16000, abs=0.2)
    with pytest.raises(openai.BadRequestError, match="ada, bob"):
        speak(voice="eve")
