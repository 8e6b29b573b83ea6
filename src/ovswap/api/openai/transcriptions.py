"""POST /v1/audio/transcriptions and /v1/audio/translations, and whisper.cpp's /inference"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import asdict, replace
from starlette.responses import PlainTextResponse, Response

from ovswap.api.http.replies import EventStream, event, json_reply
from ovswap.api.openai.envelope import error_event
from ovswap.api.openai.transcription_input import TranscriptionRequest
from ovswap.inference.request_context import RequestContext
from ovswap.protocol.transcription import Transcribe, Transcript

_NOT_MEASURED = {"avg_logprob": 0.0, "no_speech_prob": 0.0}
"""OpenAI's SDK requires them, and GenAI gives neither. At 0, no client's filter drops a segment."""


async def transcriptions(ctx: RequestContext, body: TranscriptionRequest) -> Response:
    return await _transcribe(ctx, body, body.job(translate=False))


async def translations(ctx: RequestContext, body: TranscriptionRequest) -> Response:
    return await _transcribe(ctx, body, body.job(translate=True))


async def _transcribe(ctx: RequestContext, body: TranscriptionRequest, job: Transcribe) -> Response:
    if body.stream:
        return EventStream(_events(ctx, body, job), error_event)
    result = _joined([part async for part in _parts(ctx, job)])
    if body.response_format == "text":
        return PlainTextResponse(_text(result).strip() + "\n")
    if body.response_format in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(result, web=body.response_format == "vtt"))
    return json_reply(_document(result, body, job))


async def _parts(ctx: RequestContext, job: Transcribe) -> AsyncGenerator[Transcript, None]:
    async with ctx.runtime.jobs(ctx.model, ctx.state) as jobs:
        jobs.submit(job)
        while jobs.open:
            yield await jobs.next(Transcript)


async def _events(
    ctx: RequestContext, body: TranscriptionRequest, job: Transcribe
) -> AsyncGenerator[bytes, None]:
    heard: list[Transcript] = []
    async with contextlib.aclosing(_parts(ctx, job)) as parts:
        async for part in parts:
            heard.append(part)
            if delta := _text(part) if ctx.state.has_sent_output else _text(part).lstrip():
                ctx.state.has_sent_output = True
                yield event({"type": "transcript.text.delta", "delta": delta})
    yield event({"type": "transcript.text.done", **_document(_joined(heard), body, job)})


def _joined(parts: list[Transcript]) -> Transcript:
    segments = [segment for part in parts for segment in part.segments]
    return replace(parts[-1], segments=segments, words=[w for part in parts for w in part.words])


def _text(result: Transcript) -> str:
    """Whisper begins a phrase with a space, in the languages that have them."""
    return "".join(segment.text.rstrip() for segment in result.segments)


def _document(result: Transcript, body: TranscriptionRequest, job: Transcribe) -> dict[str, Any]:
    reply: dict[str, Any] = {"text": _text(result).strip()}
    if body.response_format == "verbose_json" or body.timestamp_granularities:
        reply |= {
            "task": "translate" if job.translate else "transcribe",
            "language": result.language,
            "duration": result.seconds,
            "segments": [
                {"id": number, **asdict(each), "temperature": job.temperature, **_NOT_MEASURED}
                for number, each in enumerate(result.segments)
            ],
        }
    if job.words:
        reply["words"] = [{"word": w.text, "start": w.start, "end": w.end} for w in result.words]
    return reply


def _subtitles(result: Transcript, *, web: bool) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        time = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{time}{'.' if web else ','}{milliseconds:03}"

    cues = (
        ("" if web else f"{number}\n")
        + f"{clock(each.start)} --> {clock(each.end)}\n{each.text.strip()}\n\n"
        for number, each in enumerate(result.segments, start=1)
    )
    return ("WEBVTT\n\n" if web else "") + "".join(cues)
