"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from typing import Any, Literal

from msgspec.structs import asdict
from pydantic import Field, StrictBytes
from starlette.responses import PlainTextResponse, Response

from ovswap.api.http.replies import event, json_reply
from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.sampling import LOWEST_TEMPERATURE
from ovswap.inference.requests.validation import Body
from ovswap.protocol.transcription import Transcribe, Transcript

_NOT_MEASURED = {"avg_logprob": 0.0, "no_speech_prob": 0.0}
"""OpenAI's SDK requires them, and GenAI gives neither. At 0, no client's filter drops a segment."""


class TranscriptionRequest(Body):
    model: str
    file: StrictBytes = Field(min_length=1)
    language: str = ""
    prompt: str = ""
    temperature: float = Field(0, ge=0, le=2)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] | Literal["word", "segment"] = []
    stream: bool = False


async def transcriptions(ctx: RequestContext, body: TranscriptionRequest) -> Response:
    return await _transcribe(ctx, body, translate=False)


async def translations(ctx: RequestContext, body: TranscriptionRequest) -> Response:
    return await _transcribe(ctx, body, translate=True)


async def _transcribe(
    ctx: RequestContext, body: TranscriptionRequest, *, translate: bool
) -> Response:
    words = "word" in body.timestamp_granularities
    if words and not ctx.model.spec.worker.options.word_timestamps:
        raise BadRequest(
            "word times need wordTimestamps in the model's config", "timestamp_granularities"
        )
    job = Transcribe(
        audio=body.file,
        translate=translate,
        language=body.language.lower().partition("-")[0] or None,
        prompt=body.prompt[-4000:] or None,  # The worker keeps what fits Whisper's context.
        temperature=body.temperature if body.temperature >= LOWEST_TEMPERATURE else 0,
        words=words,
    )
    result = await ctx.run_job(job, Transcript)
    if body.stream:
        events = event({"type": "transcript.text.delta", "delta": result.text})
        events += event({"type": "transcript.text.done", "text": result.text})
        return Response(events, media_type="text/event-stream")
    if body.response_format == "text":
        return PlainTextResponse(result.text + "\n")
    if body.response_format in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(result, web=body.response_format == "vtt"))
    reply: dict[str, Any] = {"text": result.text}
    if body.response_format == "verbose_json" or body.timestamp_granularities:
        reply |= {
            "task": "translate" if translate else "transcribe",
            "language": result.language,
            "duration": result.seconds,
            "segments": [
                {"id": number, **asdict(each), "temperature": job.temperature, **_NOT_MEASURED}
                for number, each in enumerate(result.segments)
            ],
        }
    if words:
        reply["words"] = [{"word": w.text, "start": w.start, "end": w.end} for w in result.words]
    return json_reply(reply)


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
