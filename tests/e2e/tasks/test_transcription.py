"""Whisper behind the voice detector, on espeak-ng's speech."""

import difflib
import itertools
import json
import re
import zlib
from unittest import mock

import numpy as np
import openai
import pytest
import tokenizers
from support.models import WHISPER, linked_copy, pulled, scratch_folder
from support.recordings import RATE, hiss, needs_espeak, recoded, silence, spoken, wav, words_in
from support.server import Server, eventually, needs_parking

from ovswap.protocol.base import Progress
from ovswap.protocol.loading import Load
from ovswap.protocol.transcription import Transcribe, Transcript
from ovswap.worker.loading import build_engine

pytestmark = [needs_espeak, pytest.mark.starts_first]

SENTENCE = "It is important to drink water when you climb a mountain."
STORY = (
    SENTENCE,
    "Remember to turn off the lights before you go to bed.",
    "You can find the answer at the bottom of the page.",
    "Please remember to read the next chapter at home.",
    "I would like a cup of tea with milk and sugar.",
    "The police found the stolen car behind the market.",
    "We should leave early because the roads will be busy.",
    "The doctor said that she needs more sleep and less coffee.",
    "Our train was late so we missed the beginning of the film.",
)
SPANISH = "Buenos días. Muchas gracias por todo, mi amigo."
TIMES = np.arange(5 * RATE) / RATE
TONE = 0.3 * np.sin(3000 * TIMES)


@pytest.fixture(scope="module")
def server():
    config = {"models": {"whisper": {"path": pulled(WHISPER)}}}
    with scratch_folder() as home, Server(home, config=config) as server:
        yield server


def transcribe(server, audio, model="whisper", **options):
    return server.openai.audio.transcriptions.create(model=model, file=("sound", audio), **options)


def timed(server, audio, **options):
    options |= {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    return transcribe(server, audio, **options)


def post(server, audio, path="/v1/audio/transcriptions", **fields):
    return server.http.post(path, data=fields, files={"file": audio})


def likeness(text, expected=SENTENCE):
    """Falls with each word that is lost, wrong or added."""
    return difflib.SequenceMatcher(None, words_in(text), words_in(expected), False).ratio()


@pytest.mark.parametrize(
    "sound",
    [silence(4), hiss(4), hiss(4, 0.1), TONE, TONE * (TIMES % 1 < 0.3), silence(0.001)],
    ids=["silence", "hiss", "noise", "tone", "beeps", "instant"],
)
def test_a_sound_without_speech_has_no_words_in_any_format(server, sound):
    reply = timed(server, wav(sound))
    assert (reply.text, reply.segments, reply.words) == ("", [], [])
    assert reply.duration == len(sound) / RATE
    for kind, empty in ("text", "\n"), ("srt", ""), ("vtt", "WEBVTT\n\n"), ("json", '{"text":""}'):
        assert post(server, wav(sound), response_format=kind).text == empty
    events = transcribe(server, wav(sound), stream=True)
    assert [(each.type, each.text) for each in events] == [("transcript.text.done", "")]


def test_a_request_can_turn_the_detector_off_or_tune_it(server):
    assert post(server, wav(silence(4)), vad_filter="False").json()["text"]  # Whisper invents it.
    strategy = {"type": "server_vad", "threshold": 0, "silence_duration_ms": 500}
    assert transcribe(server, wav(silence(4)), chunking_strategy=strategy).text
    assert not transcribe(server, wav(silence(4)), chunking_strategy="auto").text
    reply = post(server, wav(spoken(SENTENCE)), vad="true", vad_min_speech_duration_ms="9000")
    assert reply.json() == {"text": ""}


@pytest.mark.parametrize("volume", [0.1, 0.01])
def test_soft_speech_is_heard_after_loud_speech(server, volume):
    audio = wav(spoken(STORY[1]), silence(0.5), volume * spoken(SENTENCE))
    assert likeness(transcribe(server, audio).text, f"{STORY[1]} {SENTENCE}") > 0.9


@pytest.mark.parametrize("volume", [1, 0.01])
def test_one_short_word_is_heard_where_it_is(server, volume):
    word = np.concatenate([silence(40), spoken("No."), silence(5)])
    reply = timed(server, wav(volume * (word + hiss(len(word) / RATE))), language="en")
    assert words_in(reply.text) == ["no"]
    for each in *reply.segments, *reply.words:
        assert 39.8 < each.start < each.end < 40.8


def test_times_are_true_across_minutes_of_pauses(server):
    sound, truth = hiss(300), []
    for text, start in zip(STORY, (41, 47.2, 118, 290), strict=False):
        speech = spoken(text)
        sound[round(start * RATE) :][: len(speech)] += speech
        truth.append((text, start, start + len(speech) / RATE))
    reply = timed(server, wav(sound))
    assert reply.language == "en" and [each.word for each in reply.words] == reply.text.split()
    for items in reply.segments, reply.words:
        groups = [[i for i in items if start - 1 < i.start < end] for _, start, end in truth]
        assert list(itertools.chain(*groups)) == items
        for group, (_, start, end) in zip(groups, truth, strict=True):
            assert (group[0].start, group[-1].end) == pytest.approx((start, end), abs=0.35)
    assert likeness(reply.text, " ".join(STORY[:4])) > 0.9


def test_unbroken_speech_is_cut_between_words_and_streamed_by_the_window(server):
    audio = wav(*(part for text in STORY for part in (spoken(text), silence(0.2))))
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    *deltas, done = transcribe(server, audio, stream=True, **options)
    assert len(deltas) == 2 and "".join(each.delta for each in deltas) == done.text
    assert likeness(done.text, " ".join(STORY)) > 0.93
    before, after = (words_in(each.delta) for each in deltas)
    assert (before[-1], after[0]) in itertools.pairwise(words_in(" ".join(STORY)))
    assert "".join(each["word"] for each in done.words) == done.text.replace(" ", "")

    tokenizer = tokenizers.Tokenizer.from_file(str(pulled(WHISPER) / "tokenizer.json"))
    assert all(tokenizer.decode(each["tokens"]) == each["text"] for each in done.segments)
    windows = [list(run) for _, run in itertools.groupby(done.segments, lambda each: each["seek"])]
    assert len(windows) == 2 and done.segments[-1]["end"] > 30
    for window in windows:
        text = "".join(each["text"] for each in window).encode()
        ratio = len(text) / len(zlib.compress(text))
        assert {each["compression_ratio"] for each in window} == {ratio}
        assert window[0]["seek"] == round(100 * window[0]["start"])


def test_subtitles(server):
    audio = wav(silence(61), spoken(SENTENCE))
    srt, vtt = (transcribe(server, audio, response_format=kind) for kind in ("srt", "vtt"))
    assert re.match(r"1\n00:01:0[01],\d{3} --> 00:01:0\d,\d{3}\nIt is important", srt)
    assert re.match(r"WEBVTT\n\n00:01:0[01]\.\d{3} --> 00:01:0\d\.\d{3}\nIt is important", vtt)


def test_the_language_comes_from_the_speech_rather_than_silence_or_a_first_word(server):
    audio = wav(hiss(35), spoken("Okay."), hiss(5), spoken(SPANISH, "es"))
    reply = transcribe(server, audio, response_format="verbose_json")
    assert reply.language == "es" and "gracias" in reply.text.lower()
    audio = wav(spoken(SPANISH, "es"))
    among = transcribe(server, audio, response_format="verbose_json", languages=["it", "German"])
    assert among.language == "it"


def test_translation_by_openais_route_and_by_whisper_cpps(server):
    audio = wav(spoken(SPANISH, "es"))
    text = server.openai.audio.translations.create(model="whisper", file=audio).text
    assert "thank" in text.lower()
    fields = {"temperature": "0.0", "temperature_inc": "0.2", "diarize": "false", "offset_t": "0"}
    reply = post(server, audio, "/inference", translate="true", language="auto", **fields)
    assert reply.json() == {"text": text}


def test_a_browsers_recording_with_no_filename_for_openais_model(server):
    audio = recoded(wav(spoken(SENTENCE)), "webm", "libopus", 48000, "stereo", live="1")
    fields = {
        "model": "whisper-1",
        "language": "en_US",
        "timestamp_granularities": ["word", "segment"],
    }
    reply = server.http.post("/v1/audio/transcriptions", data=fields, files={"file": (None, audio)})
    assert likeness(reply.json()["text"]) > 0.8 and reply.json()["words"]
    with pytest.raises(openai.NotFoundError):
        transcribe(server, audio, model="whispr")


def test_hotwords_reach_every_window_and_a_long_prompt_is_cut(server):
    audio = wav(*[spoken("It is important to remember the colour."), silence(3)] * 2)
    assert post(server, audio, language="en", hotwords="colour, theatre").text.count("colour") == 2
    assert transcribe(server, wav(spoken(SENTENCE)), prompt="河流和石桥" * 160, language="en").text


@pytest.mark.long
def test_beams_and_seeds(server):
    audio = wav(spoken(SENTENCE))
    reply = timed(server, audio, extra_body={"beam_size": 3})
    assert likeness(reply.text) > 0.9 and len(reply.words) == len(reply.text.split())
    first, again, other = (
        post(server, audio, temperature="1.5", top_k="20", seed=seed).json()["text"]
        for seed in "112"
    )
    assert first == again != other


@pytest.mark.long
def test_a_model_without_alignment_heads_refuses_only_word_times(serve):
    with scratch_folder() as folder:
        file = linked_copy(pulled(WHISPER), folder / "tuned") / "generation_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"alignment_heads": [[31, 0]]}))
        server = serve(config={"models": {"whisper": {"path": file.parent}}})
        with pytest.raises(openai.BadRequestError, match="alignment_heads"):
            timed(server, wav(spoken(SENTENCE)))
        assert likeness(transcribe(server, wav(spoken(SENTENCE))).text) > 0.9


@needs_parking
def test_bad_audio_and_a_dropped_stream_leave_the_same_worker_which_then_parks(server):
    audio = wav(spoken(SENTENCE))
    expected, pid = transcribe(server, audio).text, server.models()["whisper"]["pid"]
    for content, options in (
        (b"not sound", {}),
        (b"not sound", {"stream": True}),
        (b"#EXTM3U\nother.wav", {}),
        (audio, {"language": "xx"}),
        (audio, {"include": ["logprobs"]}),
    ):
        with pytest.raises(openai.BadRequestError):
            transcribe(server, content, **options)
    with transcribe(server, wav(*[spoken(SENTENCE), silence(2.5)] * 20), stream=True) as events:
        assert next(events).type == "transcript.text.delta"
    assert (transcribe(server, audio).text, server.models()["whisper"]["pid"]) == (expected, pid)
    eventually(lambda: not server.models()["whisper"]["running"], 10)
    parked = server.change("park", "whisper")
    assert (parked["state"], transcribe(server, audio).text) == ("parked", expected)
    assert transcribe(server, wav(hiss(4))).text == ""
    assert server.models()["whisper"]["pid"] == pid


@pytest.fixture(scope="module")
def engine():
    path, task = str(pulled(WHISPER)), "transcription"
    return build_engine(Load(path=path, task=task, engine=task, device="CPU", kv_tokens=0))


def reports_of(engine, *parts):
    engine.submit(Transcribe(job=1, audio=wav(*parts), languages=("en",)))
    while engine.busy:
        yield from engine.step()


def test_a_long_silence_shows_progress_and_a_cancelled_job_stops(engine):
    *progress, last = reports_of(engine, silence(130))
    assert progress == [Progress()] * 4 and last.is_finished  # Twice decoding, twice detecting.
    windows = 0
    for report in reports_of(engine, *[spoken(SENTENCE), silence(2.5)] * 20):
        if isinstance(report, Transcript) and report.segments:
            windows += 1
            engine.cancel(1)
    assert 0 < windows < 20


def test_speech_that_whisper_skips_is_heard_again(engine):
    first, pipeline = spoken(SENTENCE), engine._pipeline
    deaf = mock.Mock(wraps=pipeline)
    deaf.generate = lambda sound, *rest: pipeline.generate(sound[: len(first) + RATE], *rest)
    with mock.patch.object(engine, "_pipeline", deaf):
        reports = list(reports_of(engine, first, silence(1.2), spoken("Please remember to read.")))
    text = "".join(s.text for each in reports for s in getattr(each, "segments", ()))
    assert likeness(text, f"{SENTENCE} Please remember to read.") > 0.9
