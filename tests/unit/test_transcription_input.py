"""What clients send to be transcribed: their fields, and their files."""

import io
import tracemalloc

import av
import numpy as np
import pytest
from support.recordings import RATE, recoded, wav

from ovswap.api.openai.transcription_input import TranscriptionRequest
from ovswap.errors import BadRequest
from ovswap.inference.requests.validation import validate
from ovswap.protocol.transcription import Detection
from ovswap.worker.engines.base import BadJob
from ovswap.worker.media.recordings import decode_audio
from ovswap.worker.media.voice_activity import VoiceDetector

TONE = 0.3 * np.sin(np.arange(4 * RATE) * 0.17)
CODINGS = [
    ("wav", "pcm_s24le", 37800, "mono"),
    ("mp3", "libmp3lame", 44100, "stereo"),
    ("adts", "aac", 32000, "mono"),
    ("ogg", "libopus", 24000, "mono"),
    ("webm", "libopus", 48000, "stereo"),
    ("flac", "flac", 96000, "mono"),
    ("ipod", "aac", 32000, "mono"),
]


def job(fields, defaults=None):
    body = validate(TranscriptionRequest, {"model": "m", "file": b"x", **fields}, defaults)
    return body.job(translate=False)


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        *(({"language": each}, "languages", ()) for each in ("", "auto", "Auto")),
        *(
            ({"language": each}, "languages", ("en",))
            for each in ("EN", "en-US", "en_US.UTF-8", "English", "<|en|>")
        ),
        ({"language": "Haitian Creole"}, "languages", ("ht",)),
        ({"language": "nb-NO"}, "languages", ("no",)),
        ({"languages": ["de", "de-AT", "fr"]}, "languages", ("de", "fr")),
        ({"temperature": "", "repetition_penalty": "1.0", "diarize": "False"}, "temperature", 0),
        ({"initial_prompt": "Hi.", "keywords": ["Ada", "Bo"]}, "prompt", "Hi. Ada, Bo."),
        ({"timestamp_granularities": '["word", "segment"]'}, "words", True),
        (
            {"timestamp_granularities[0]": "word", "timestamp_granularities[1]": "segment"},
            "words",
            True,
        ),
        ({"timestamp_granularities": "segment"}, "words", False),
        ({"word_timestamps": "true"}, "words", True),
        ({"task": "translate"}, "translate", True),
        ({"top_p": "1e-300"}, "top_p", 1e-6),
        ({"beam_size": "-1"}, "beams", 1),
        ({"vad": "0"}, "detection", None),
        ({}, "detection", Detection()),
        ({"chunking_strategy": '{"threshold": 0.8}'}, "detection", Detection(threshold=0.8)),
        ({"chunking_strategy[prefix_padding_ms]": "0"}, "detection", Detection(padding_seconds=0)),
    ],
)
def test_each_clients_spelling_is_understood(fields, name, expected):
    assert getattr(job(fields), name) == expected


def test_a_models_defaults_yield_to_the_request():
    defaults = {"vad_filter": False, "language": "de"}
    assert (job({}, defaults).detection, job({}, defaults).languages) == (None, ("de",))
    given = job({"vad": "true", "language": "auto"}, defaults)
    assert given.detection and not given.languages
    assert job({"languages": ["en", "fr"]}, defaults).languages == ("en", "fr")
    assert job({"language": "fr"}, {"languages": ["de", "en"]}).languages == ("fr",)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("include", ["logprobs"]),
        ("diarize", "true"),
        ("offset_t", "500"),
        ("repetition_penalty", "1.2"),
        ("to_language", "fr"),
        ("response_format", "diarized_json"),
        ("timestamp_granularities", "char"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(BadRequest, match=name):
        job({name: value})


@pytest.mark.parametrize("coding", CODINGS, ids=lambda coding: coding[0])
def test_every_format_at_any_rate(coding):
    samples = decode_audio(recoded(wav(TONE), *coding), RATE)
    assert len(samples) / RATE == pytest.approx(4, abs=0.1)
    spectrum = np.abs(np.fft.rfft(samples))
    assert spectrum.argmax() * 2 * np.pi / len(samples) == pytest.approx(0.17, abs=0.001)


@pytest.mark.parametrize("coding", CODINGS[:-1], ids=lambda coding: coding[0])
def test_a_file_that_was_cut_short_gives_what_it_has(coding):
    content = recoded(wav(TONE), *coding)
    assert 1.9 < len(decode_audio(content[: len(content) * 3 // 4 + 1], RATE)) / RATE < 3.3


def test_an_m4a_that_lost_its_index_is_refused():
    with pytest.raises(BadJob, match="m4a"):
        decode_audio(recoded(wav(TONE), *CODINGS[-1])[:-2000], RATE)


def test_joined_files_may_differ_in_rate():
    parts = (recoded(wav(TONE), "mp3", "libmp3lame", rate, "mono") for rate in (44100, 22050))
    assert len(decode_audio(b"".join(parts), RATE)) / RATE == pytest.approx(8, abs=0.3)


def test_time_that_a_file_skips_is_silence():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as target:
        stream = target.add_stream("pcm_s16le", RATE, layout="mono")
        for second in 0, 5:
            frame = av.AudioFrame.from_ndarray(np.full((1, RATE), 9999, "i2"), "s16", "mono")
            frame.sample_rate, frame.pts = RATE, second * RATE
            target.mux(stream.encode(frame))
    seconds = decode_audio(file.getvalue(), RATE).reshape(-1, RATE).mean(axis=1)
    assert (seconds > 0.1).tolist() == [True, False, False, False, False, True]


def test_a_long_file_reports_progress_while_it_is_decoded():
    reports = []
    decode_audio(wav(np.zeros(150 * RATE)), RATE, lambda: reports.append(None))
    assert len(reports) == 2


def test_a_long_recording_is_held_only_once():
    content, detector = wav(np.zeros(600 * RATE)), VoiceDetector()
    tracemalloc.start()
    try:
        activity = detector.analyse(decode_audio(content, RATE), None, lambda: None)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * activity.samples.nbytes
    finally:
        tracemalloc.stop()
