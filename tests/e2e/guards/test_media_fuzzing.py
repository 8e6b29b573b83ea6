"""Schemathesis's bytes are never a sound or a picture, so these get further, into the engines."""

import base64
import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import models, tiny
from support.fuzzing import SCALE
from support.server import Server, ask

from ovswap.worker.media.audio_files import AudioEncoder

TEXTS = st.lists(
    st.sampled_from(
        ["a", "Hi. ", "é", "語" * 200, "\0", "\n", "<|en|>", "<|image_pad|>", "🙂" * 300]
    ),
    max_size=3,
).map("".join)

STATUSES = []

pytestmark = pytest.mark.timeout(600 * SCALE)


@pytest.fixture(scope="module")
def server():
    with models.scratch_folder() as home:
        entries = {
            "whisper": {"path": models.pulled(models.WHISPER), "wordTimestamps": True},
            "speech": {"path": tiny.speech()},
            "draw": {"path": tiny.diffusion()},
            "vision": {"path": tiny.qwen_vision()},
        }
        with Server(home, config={"models": entries}) as server:
            yield server


def damaged(draw, content):
    changes = st.tuples(st.integers(0, 200), st.sampled_from([0, 1, 127, 255]))
    content = bytearray(content)
    for at, value in draw(st.just([]) | st.lists(changes, max_size=3)):
        content[at % len(content)] = value
    return bytes(content[: draw(st.sampled_from([None, None, None, 40, 300]))])


def encode_audio(samples, rate, kind):
    encoder = AudioEncoder(kind, rate, 1, is_streamed=False)
    return encoder.add(samples) + encoder.finish()


@st.composite
def sounds(draw):
    samples = np.sin(np.arange(draw(st.sampled_from([1, 300, 8000])), dtype=np.float32))
    kind = draw(st.sampled_from(["wav", "mp3", "flac", "opus", "aac"]))
    return damaged(draw, encode_audio(samples, draw(st.sampled_from([8000, 48000])), kind))


@st.composite
def pictures(draw):
    kinds = ["RGB JPEG", "CMYK JPEG", "RGBA PNG", "I;16 PNG", "1 PNG", "LA PNG", "P GIF", "L BMP"]
    mode, kind = draw(st.sampled_from([*kinds, "RGBA WEBP"])).split()
    sides, file = st.sampled_from([32, 56, 1, 7, 300]), io.BytesIO()
    Image.new(mode, (draw(sides), draw(sides))).save(file, kind)
    return damaged(draw, file.getvalue())


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def post(server, path, **request):
    reply = server.http.post(path, **request)
    assert reply.status_code in (200, 400), reply.text
    STATUSES.append(reply.status_code)


@pytest.fixture(autouse=True)
def many_requests_reach_the_engine():
    STATUSES.clear()
    yield
    assert STATUSES.count(200) >= len(STATUSES) / 4, STATUSES


DRAWING = some(
    n=st.integers(1, 2),
    steps=st.integers(1, 3),
    size=st.sampled_from(["8x8", "24x40", "64x8", "32x32"]),
    strength=st.sampled_from([1, 0.5, 1e-9]),
    guidance_scale=st.sampled_from([0, 1, 100]),
    max_sequence_length=st.sampled_from([1, 512]),
    negative_prompt=TEXTS,
    prompt_2=TEXTS,
    negative_prompt_3=TEXTS,
    output_format=st.sampled_from(["jpeg", "webp"]),
)


@settings(max_examples=8 * SCALE)
@example(
    sound=encode_audio(np.ones(1, np.float32), 16000, "wav"),
    route="transcriptions",
    fields={"temperature": 1e-300},
)
@given(
    sounds(),
    st.sampled_from(["transcriptions", "translations"]),
    some(
        prompt=TEXTS,
        language=st.sampled_from(["en", "ZH-cn", "|>", ""]),
        temperature=st.sampled_from([1e-300, 0.2]),
        timestamp_granularities=st.just("word"),
        response_format=st.sampled_from(["srt", "verbose_json"]),
    ),
)
def test_transcription(server, sound, route, fields):
    post(server, f"/v1/audio/{route}", data={"model": "whisper", **fields}, files={"file": sound})


@settings(max_examples=10 * SCALE)
@given(
    TEXTS,
    some(
        language=st.sampled_from(["en", "\0"]),
        speed=st.sampled_from([0.25, 4]),
        response_format=st.sampled_from(["wav", "pcm", "flac", "opus", "aac"]),
    ),
)
def test_speech(server, text, fields):
    post(server, "/v1/audio/speech", json={"model": "speech", "input": text[:40], **fields})


@settings(max_examples=30 * SCALE)
@given(TEXTS, DRAWING, some(image=pictures(), mask=pictures()))
def test_images(server, prompt, fields, files):
    fields = {"model": "draw", "prompt": prompt, "steps": 2, **fields}
    if "image" in files:
        post(server, "/v1/images/edits", data=fields, files=files)
    else:
        post(server, "/v1/images/generations", json=fields)


@settings(max_examples=30 * SCALE)
@given(st.lists(TEXTS | pictures(), min_size=1, max_size=3))
def test_chat_with_images(server, parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": "data:," + base64.b64encode(part).decode()}}
        for part in parts
    ]
    body = {"model": "vision", "messages": ask(content), "max_tokens": 2}
    post(server, "/v1/chat/completions", json=body)
