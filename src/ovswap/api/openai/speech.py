"""POST /v1/audio/speech and GET /v1/audio/voices"""

from pathlib import Path
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from ovswap.api.http.replies import json_reply
from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body
from ovswap.protocol.media import Files, Speak

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"),
    *("sage", "shimmer", "verse", "default"),
)


class VoicesRequest(Body):
    model: str


class SpeechRequest(VoicesRequest):
    unsupported = {"stream_format": ("audio",)}

    input: str = Field(pattern=r"\S", max_length=20_000)
    voice: str = "default"
    language: str | None = None
    speed: float = Field(1, ge=0.25, le=4)
    response_format: Literal["wav", "mp3", "pcm", "flac", "opus", "aac"] | None = None


async def voices(ctx: RequestContext, body: VoicesRequest) -> Response:
    return json_reply({"voices": list(_voices(ctx))})


async def speech(ctx: RequestContext, body: SpeechRequest) -> Response:
    slowest, fastest = ctx.model.spec.options.speed_range
    if not slowest <= body.speed <= fastest:
        raise BadRequest(f"speed must be between {slowest:g} and {fastest:g}", "speed")
    known = _voices(ctx)
    if body.voice not in known and body.voice not in _OPENAI_VOICES:
        raise BadRequest(
            f"the voices are {', '.join(['default', *known])}, not {body.voice!r}", "voice"
        )
    file = known.get(body.voice) or next(iter(known.values()), None)
    default = "wav" if ctx.path.startswith("/v3") else "mp3"  # OVMS's, OpenAI's.
    audio_format = body.response_format or default
    job = Speak(
        text=body.input,
        voice_file=str(file) if file else None,
        language=body.language,
        speed=body.speed,
        audio_format=audio_format,
    )
    (content,) = (await ctx.run_job(job, Files)).contents
    return Response(content, media_type=_MEDIA_TYPES.get(audio_format, f"audio/{audio_format}"))


def _voices(ctx: RequestContext) -> dict[str, Path]:
    own = sorted(ctx.facts.folder.glob("voices/*.bin"))
    return {**{file.stem: file for file in own}, **ctx.model.spec.options.voices}
